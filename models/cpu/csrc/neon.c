/* The kernels for 64-bit ARM. */
#ifdef __aarch64__
#include <arm_neon.h>

#define LANES 4
#define REGISTERS 32
#define EXPORTED(name) name##_neon
#define WIDEN(from) vshll_n_u16(vld1_u16((const uint16_t *)(from)), 16)
#define IN_REGISTER "+w"
#define RELAX() __asm__ volatile("yield")
#include "transformer.h"
#endif
