// The decode and verify steps of the convolution and the GDN recurrence. A row reads its slot in
// `sources` [B], and writes the state after each token to its slot in `targets` [B, T].

#include "common.h"

#define TILE 256  // The convolution holds this many channels on the stack at once.

INLINE int all_within(const i64 *indices, i64 count, i64 slots) {
    for (i64 i = 0; i < count; i++)
        if (!within(indices[i], slots)) return 0;
    return 1;
}

// `taps` is [K, C].
KERNEL conv_step(
    float *out, const float *inputs, const float *taps, i64 B, i64 T, i64 C, i64 K,
    float *states, i64 slots, i64 stride, const i64 *sources, const i64 *targets
) {
    if (!all_within(sources, B, slots) || !all_within(targets, B * T, slots)) return OUT_OF_RANGE;
    float seen[K - 1 + T][TILE];  // The old tail comes first, and then the new tokens.
    for (i64 row = 0; row < B; row++)
        for (i64 first = 0; first < C && sources[row] != NULL_SLOT; first += TILE) {
            i64 width = C - first < TILE ? C - first : TILE, bytes = width * sizeof(float);
            for (i64 k = 0; k < K - 1; k++)
                memcpy(seen[k], states + sources[row] * stride + k * C + first, bytes);
            for (i64 t = 0, token = row * T; t < T; t++, token++) {
                memcpy(seen[K - 1 + t], inputs + token * C + first, bytes);
                float *sum = out + token * C + first;
                for (i64 k = 0; k < K; k++)
                    for (i64 c = 0; c < width; c++)
                        sum[c] += seen[t + k][c] * taps[k * C + first + c];
                for (i64 c = 0; c < width; c++) sum[c] *= sigmoid(sum[c]);
                float *tail = states + targets[token] * stride + first;
                for (i64 k = 0; k < K - 1 && targets[token] != NULL_SLOT; k++)
                    memcpy(tail + k * C, seen[t + 1 + k], bytes);
            }
        }
    return DONE;
}

INLINE void normalise(float *out, const float *x, i64 size, float length) {
    float scale = length / sqrtf(dot(x, x, size) + 1e-6f);
    for (i64 i = 0; i < size; i++) out[i] = x[i] * scale;
}

KERNEL gdn_step(
    float *out, const float *q, const float *k, const float *v, const float *g, const float *beta,
    i64 B, i64 T, i64 Hk, i64 dk, i64 Hv, i64 dv,
    float *states, i64 slots, i64 stride, const i64 *sources, const i64 *targets
) {
    if (!all_within(sources, B, slots) || !all_within(targets, B * T, slots)) return OUT_OF_RANGE;
    float query[dk], key[dk], unsaved[dv * dk];
    for (i64 row = 0; row < B; row++)
        for (i64 head = 0; head < Hv && sources[row] != NULL_SLOT; head++) {
            float *matrices = states + head * dv * dk;
            const float *before = matrices + sources[row] * stride;
            for (i64 token = row * T; token < (row + 1) * T; token++) {
                i64 at = token * Hv + head, key_at = token * Hk + head / (Hv / Hk);
                normalise(query, q + key_at * dk, dk, 1 / sqrtf(dk));
                normalise(key, k + key_at * dk, dk, 1);
                i64 target = targets[token];
                float *after = target == NULL_SLOT ? unsaved : matrices + target * stride;
                float decay = expf(g[at]), delta[dv];
                for (i64 i = 0; i < dv; i++)
                    delta[i] = beta[at] * (v[at * dv + i] - decay * dot(before + i * dk, key, dk));
                for (i64 i = 0; i < dv; i++) {
#pragma omp simd  // The two matrices are either the same or apart.
                    for (i64 j = 0; j < dk; j++)
                        after[i * dk + j] = decay * before[i * dk + j] + delta[i] * key[j];
                    out[at * dv + i] = dot(after + i * dk, query, dk);
                }
                before = after;
            }
        }
    return DONE;
}
