/* The kernels with 32 registers of LANES numbers, in whatever instructions this machine has. */
#include <stdint.h>

typedef uint16_t Narrow __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef uint32_t Wide __attribute__((vector_size(4 * LANES)));

#define JOIN(name, set) name##_##set
#define NAMED(name, set) JOIN(name, set)

#define REGISTERS 32
#define EXPORTED(name) NAMED(name, SET)
#define WIDEN(from) (__builtin_convertvector(*(const Narrow *)(from), Wide) << 16)
#define IN_REGISTER "+m"
#define RELAX()
#include "transformer.h"
