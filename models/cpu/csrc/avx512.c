/* The kernels for x86-64 with AVX-512. */
#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <sched.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512vl,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx512vl,fma")
#endif

#define LANES 16
#define REGISTERS 32
#define EXPORTED(name) name##_avx512
#define WIDEN(from) \
    _mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((void *)(from))), 16)
#define IN_REGISTER "+v"
#define RELAX() _mm_pause()
#include "transformer.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
