// What the CPU kernels share. `fused.py` calls them, and `reference` documents what they compute.
// All arrays are contiguous fp32 or int64, except that state slots lie `stride` floats apart.
// A kernel that sums into `out` expects it to hold zeros.

#include <math.h>
#include <stdint.h>
#include <string.h>

typedef int64_t i64;

#define NULL_SLOT 0
#define INLINE static inline __attribute__((always_inline))

// On x86, the loader picks the widest of several builds that the processor can run.
#if defined(__x86_64__) && defined(__GLIBC__)
#define KERNEL __attribute__((target_clones("avx512f", "fma", "default"))) int
#else
#define KERNEL int
#endif

// A kernel returns one of these. It checks each index before it uses it.
enum { DONE, OUT_OF_RANGE };

INLINE int within(i64 index, i64 count) { return 0 <= index && index < count; }

INLINE void prefetch(const float *x, i64 size) {
    for (i64 i = 0; i < size; i += 16) __builtin_prefetch(x + i, 0, 2);
}

INLINE float dot(const float *a, const float *b, i64 size) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (i64 i = 0; i < size; i++) sum += a[i] * b[i];
    return sum;
}

// The library's expf would keep a loop from being vectorised. This one is right to 2e-7 of its
// value between -87 and 87, is constant beyond, and passes NaN on.
INLINE float exponential(float x) {
    x = x < -87 ? -87 : x;
    x = x > 87 ? 87 : x;
    // Adding 1.5 * 2^23 rounds x / ln 2 to an integer n, and leaves n in the lowest bits.
    const float rounder = 12582912;
    union { float value; uint32_t bits; } power = {x * 1.44269504f + rounder};
    float n = power.value - rounder;
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 is split, to keep r exact.
    power.bits = (power.bits + 127) << 23;
    float high = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    return power.value * (1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * high))));
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }
