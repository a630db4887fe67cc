// What a layer does to each token between its matrix products.

#include "common.h"

INLINE float inverse_rms(const float *x, i64 size, float eps) {
    return 1 / sqrtf(dot(x, x, size) / size + eps);
}

KERNEL norm(float *out, const float *x, const float *weight, i64 rows, i64 size, float eps) {
    for (i64 row = 0; row < rows; row++, x += size, out += size) {
        float scale = inverse_rms(x, size, eps);
        for (i64 i = 0; i < size; i++) out[i] = x[i] * scale * (1 + weight[i]);
    }
    return DONE;
}

KERNEL gated_norm(
    float *out, const float *x, const float *z, const float *weight, i64 rows, i64 size, float eps
) {
    for (i64 row = 0; row < rows; row++, x += size, z += size, out += size) {
        float scale = inverse_rms(x, size, eps);
        for (i64 i = 0; i < size; i++) out[i] = x[i] * scale * weight[i] * z[i] * sigmoid(z[i]);
    }
    return DONE;
}

// Turns x in place.
KERNEL rotate(
    float *x, const float *cosines, const float *sines, i64 tokens, i64 heads, i64 size, i64 half
) {
    for (i64 token = 0; token < tokens; token++, cosines += half, sines += half)
        for (i64 head = 0; head < heads; head++, x += size)
            for (i64 i = 0; i < half; i++) {
                float a = x[i], b = x[half + i];
                x[i] = a * cosines[i] - b * sines[i];
                x[half + i] = b * cosines[i] + a * sines[i];
            }
    return DONE;
}
