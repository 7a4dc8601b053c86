/* The kernels for x86-64 with AVX2. */
#ifdef __x86_64__
#include <immintrin.h>
#include <math.h>
#include <sched.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

#define LANES 8
#define REGISTERS 16
#define EXPORTED(name) name##_avx2
#define WIDEN(from) _mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((void *)(from))), 16)
#define IN_REGISTER "+x"
#define RELAX() _mm_pause()
#include "transformer.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
