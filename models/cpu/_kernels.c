/* The two products of a decoding step on an x86-64 CPU, in float32. kernels.py checks all input.
 *
 * A step is bound by reading the weights. BLAS libraries repack them for any product of more than
 * one row, which doubles its time; these loops read each weight once, in place.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>

#define AVX2 __attribute__((target("avx2,fma")))
#define INLINE AVX2 static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))

typedef __m256 Vector;
typedef long long Size;
enum { LANES = 8, WORTH_A_THREAD = 1 << 16 /* multiplications */ };

/* The sum of each of four vectors. */
INLINE __m128 sums(const Vector v[4]) {
    Vector halves = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

#define LINEAR linear_avx2
#define BLOCK block_avx2
#define TARGET AVX2
#define WIDE __m256_u
#define NARROWED(v) (v)
#define COLUMNS 3
#include "_linear.h"

#define LINEAR linear_avx512
#define BLOCK block_avx512
#define TARGET __attribute__((target("avx512f,avx512dq,avx512vl,fma")))
#define WIDE __m512_u
#define NARROWED(v) (_mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1))
#define COLUMNS 6
#include "_linear.h"

/* For x <= 0: 2^n times the series of the rest, to float32's precision. NaN stays NaN. */
INLINE Vector exponential(Vector x) {
    x = _mm256_max_ps(_mm256_set1_ps(-60), x); /* nothing beside the top weight of 1 */
    Vector n = _mm256_round_ps(x * (float)M_LOG2E, _MM_FROUND_TO_NEAREST_INT);
    Vector rest = x - n * (float)M_LN2, series = _mm256_set1_ps(1);
    _Pragma("GCC unroll 7") for (int term = 7; term; term--)
        series = series * (rest * (1.0f / term)) + 1;
    return series * _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtps_epi32(n + 127), 23));
}

/* One head of one token. Slot s has its key, then its value, at pairs + s * stride. */
INLINE void attend_one(const float *query, const float *pairs, const int64_t *slots, Size count,
                       Size size, Size stride, float scale, float *weights, float *output) {
    __m128 tops = _mm_set1_ps(-INFINITY);
    for (Size j = 0; j < count; j += 4) {
        const float *keys[4];
        Vector totals[4] = {0};
        UNROLLED for (int i = 0; i < 4; i++)
            keys[i] = pairs + slots[MIN(j + i, count - 1)] * stride;
        for (Size d = 0; d < size; d += LANES) {
            Vector part = _mm256_loadu_ps(query + d);
            UNROLLED for (int i = 0; i < 4; i++) {
                totals[i] = _mm256_fmadd_ps(part, _mm256_loadu_ps(keys[i] + d), totals[i]);
                __builtin_prefetch(keys[i] + size + d, 0, 2);
            }
        }
        __m128 scores = sums(totals) * scale;
        _mm_storeu_ps(weights + j, scores);
        tops = _mm_max_ps(tops, scores);
    }
    float top = tops[0];
    for (int i = 1; i < 4; i++) top = tops[i] > top ? tops[i] : top;
    _mm256_storeu_ps(weights + count, _mm256_set1_ps(-INFINITY));
    Vector mass[4] = {0};
    for (Size j = 0; j < count; j += LANES) {
        Vector eight = exponential(_mm256_loadu_ps(weights + j) - top);
        _mm256_storeu_ps(weights + j, eight);
        mass[0] += eight;
    }
    const float share = 1 / sums(mass)[0];
    for (Size d = 0; d < size; d += 4 * LANES) {
        Size at[4]; /* past the end of the head, the last part is computed again */
        Vector totals[4] = {0};
        UNROLLED for (int i = 0; i < 4; i++) at[i] = MIN(d + i * LANES, size - LANES);
        for (Size j = 0; j < count; j++) {
            const float *value = pairs + slots[j] * stride + size;
            UNROLLED for (int i = 0; i < 4; i++)
                totals[i] += weights[j] * _mm256_loadu_ps(value + at[i]);
        }
        UNROLLED for (int i = 0; i < 4; i++) _mm256_storeu_ps(output + at[i], totals[i] * share);
    }
}

/* query and output are [tokens, heads, size], and pairs is [slots, shared, 2 * size].
 * Token t sees spans[t][1] slots, from slots[spans[t][0]] on, and none sees more than `most`. */
AVX2 static int attend(const float *query, const float *pairs, const int64_t *slots,
                       const int64_t (*spans)[2], float *output, Size tokens, Size heads,
                       Size shared, Size size, Size most, float scale, int threads) {
    int failures = 0;
#pragma omp parallel num_threads(threads) reduction(+ : failures)
    {
        float *weights = malloc((most + LANES) * sizeof(float));
        failures += !weights;
        /* Head by head, so that the keys that neighbouring tokens share stay in the cache. */
#pragma omp for collapse(2)
        for (Size h = 0; h < heads; h++)
            for (Size t = 0; t < tokens; t++)
                if (weights)
                    attend_one(query + (t * heads + h) * size,
                               pairs + h / (heads / shared) * 2 * size, slots + spans[t][0],
                               spans[t][1], size, shared * 2 * size, scale, weights,
                               output + (t * heads + h) * size);
        free(weights);
    }
    return failures;
}

static PyObject *call_linear(PyObject *self, PyObject *arguments) {
    Size x, weight, y, rows, inner, outer;
    int threads, wide;
    if (!PyArg_ParseTuple(arguments, "LLLLLLip", &x, &weight, &y, &rows, &inner, &outer, &threads,
                          &wide))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    (wide ? linear_avx512 : linear_avx2)((void *)x, (void *)weight, (void *)y, rows, inner, outer,
                                         threads);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *call_attend(PyObject *self, PyObject *arguments) {
    Size query, pairs, slots, spans, output, tokens, heads, shared, size, most;
    float scale;
    int threads, failures;
    if (!PyArg_ParseTuple(arguments, "LLLLLLLLLLfi", &query, &pairs, &slots, &spans, &output,
                          &tokens, &heads, &shared, &size, &most, &scale, &threads))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    failures = attend((void *)query, (void *)pairs, (void *)slots, (void *)spans, (void *)output,
                      tokens, heads, shared, size, most, scale, threads);
    Py_END_ALLOW_THREADS
    return failures ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"linear", call_linear, METH_VARARGS},
    {"attend", call_attend, METH_VARARGS},
    {NULL},
};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_kernels", NULL, -1, functions};

PyMODINIT_FUNC PyInit__kernels(void) { return PyModule_Create(&module); }
