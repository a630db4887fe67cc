// Decode attention over the paged cache [blocks, BLOCK, 2, G, D]. Each block is read from memory
// once, for all the queries of its row, under a running softmax.

#include "common.h"

#define BLOCK 16

// One query's softmax so far: its highest score, and the sum of its weights relative to that.
typedef struct { float top, mass; } Softmax;

// Adds the first `count` tokens of a block to `read`, the weighted sum of a query's values.
INLINE void attend(
    float *restrict read, Softmax *softmax, const float *query, const float *keys, i64 count,
    i64 G, i64 D
) {
    float weights[BLOCK], top = softmax->top, scale = 1 / sqrtf(D);
    for (i64 t = 0; t < count; t++) {
        weights[t] = scale * dot(query, keys + t * 2 * G * D, D);
        top = weights[t] > top ? weights[t] : top;
    }
    if (top > softmax->top) {
        float fade = exponential(softmax->top - top);
        for (i64 i = 0; i < D; i++) read[i] *= fade;
        *softmax = (Softmax){top, softmax->mass * fade};
    }
    float mass = 0;
#pragma omp simd reduction(+ : mass)
    for (i64 t = 0; t < count; t++) mass += weights[t] = exponential(weights[t] - top);
    softmax->mass += mass;
    for (i64 t = 0; t < count; t++)
        for (i64 i = 0; i < D; i++) read[i] += weights[t] * keys[(2 * t + 1) * G * D + i];
}

KERNEL attention_step(
    float *out, const float *q, i64 B, i64 T, i64 H, i64 D, const float *cache, i64 blocks, i64 G,
    const i64 *table, i64 requests, i64 columns, const i64 *request_indices, const i64 *lengths
) {
    Softmax softmaxes[T * H];
    for (i64 row = 0; row < B; row++, q += T * H * D, out += T * H * D) {
        if (!within(request_indices[row], requests) || lengths[row] > columns * BLOCK)
            return OUT_OF_RANGE;
        for (i64 at = 0; at < T * H; at++) softmaxes[at] = (Softmax){-INFINITY, 0};
        for (i64 first = 0; first < lengths[row]; first += BLOCK) {
            const i64 *entry = table + request_indices[row] * columns + first / BLOCK;
            i64 block = entry[0], next = entry[first + BLOCK < lengths[row]];
            if (!within(block, blocks) || !within(next, blocks)) return OUT_OF_RANGE;
            // Blocks are scattered, so the processor cannot guess which one comes next.
            prefetch(cache + next * BLOCK * 2 * G * D, BLOCK * 2 * G * D);
            for (i64 t = 0; t < T; t++)
                for (i64 head = 0, at = t * H; head < H; head++, at++) {
                    const float *keys = cache + (block * BLOCK * 2 * G + head / (H / G)) * D;
                    i64 count = lengths[row] - (T - 1 - t) - first;
                    // At the bundled model's head size, known sizes let the sums stay in registers.
                    if (count >= BLOCK && D == 64)
                        attend(out + at * D, softmaxes + at, q + at * D, keys, BLOCK, G, 64);
                    else
                        attend(out + at * D, softmaxes + at, q + at * D, keys,
                               count < BLOCK ? count : BLOCK, G, D);
                }
        }
        for (i64 at = 0; at < T * H; at++)
            if (softmaxes[at].mass != 0)
                for (i64 i = 0; i < D; i++) out[at * D + i] /= softmaxes[at].mass;
    }
    return DONE;
}
