/* Arithmetic on registers of LANES numbers, in the vector extensions of GCC and Clang. */
#include <math.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef float Quad __attribute__((vector_size(16)));

INLINE Vector load(const float *from) { return *(const Unaligned *)from; }
INLINE void store(float *to, Vector v) { *(Unaligned *)to = v; }
INLINE Vector splat(float x) { return x - (Vector){0}; }

/* Keep a value in a register. Left alone, GCC loads it again for every use, or spills a sum. */
INLINE Vector in_register(Vector v) {
    __asm__("" : IN_REGISTER(v));
    return v;
}

/* A bfloat16 is the upper half of a float32, so nothing is rounded. */
INLINE Vector load_weights(const char *row, Size index, int bfloat16) {
    return bfloat16 ? (Vector)WIDEN(row + 2 * index) : load((const float *)row + index);
}

INLINE Vector choose(Integers condition, Vector yes, Vector no) {
    return (Vector)((condition & (Integers)yes) | (~condition & (Integers)no));
}

INLINE Quad fold(Vector v) {
    union { Vector whole; Quad parts[LANES / 4]; } split = {v};
    Quad sum = split.parts[0];
    UNROLLED for (int i = 1; i < LANES / 4; i++) sum += split.parts[i];
    return sum;
}

INLINE float sum_lanes(Vector v) {
    Quad q = fold(v);
    return (q[0] + q[2]) + (q[1] + q[3]);
}

/* The sum of each of four vectors. */
INLINE Quad sum_four(const Vector v[4]) {
    Quad a = fold(v[0]), b = fold(v[1]), c = fold(v[2]), d = fold(v[3]);
    Quad ab = (Quad){a[0], b[0], a[1], b[1]} + (Quad){a[2], b[2], a[3], b[3]};
    Quad cd = (Quad){c[0], d[0], c[1], d[1]} + (Quad){c[2], d[2], c[3], d[3]};
    return (Quad){ab[0], ab[1], cd[0], cd[1]} + (Quad){ab[2], ab[3], cd[2], cd[3]};
}

/* For x <= 0: 2^n times the series of the rest, to float32's precision. NaN stays NaN. Below -60
 * it is 0, since products of smaller numbers are subnormal, which is slow on many processors. */
INLINE Vector exponential(Vector x) {
    const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the last bits */
    Vector shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    Vector rest = x - n * 0.693359375f + n * 2.12194440e-4f, series = splat(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLLED for (int i = 0; i < 7; i++) series = series * rest + terms[i];
    Vector power = (Vector)((((Integers)shifted + 127) & 255) << 23);
    return choose(x < -60, splat(0), series * power);
}
