// The kernels, written once for vectors of LANES times 16 bytes. Each instruction set's file
// includes this, after it has defined `Vector`, TARGET, `load_lanes`, `store_lanes` and `put`.
#define PART INLINE TARGET
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif
#define BATCH(p) for (int64_t n_ = (p).batch.extent; n_--; src += (p).batch.src, dst += (p).batch.dst)

enum { BYTES = sizeof(Vector) };

PART Vector load(uintptr_t from) {
  Vector v;
  memcpy(&v, (const void*)from, BYTES);
  return v;
}

PART void store(char* to, Vector v) { memcpy(to, &v, BYTES); }

// The last block of a loop steps back to end where the loop does, so that none is partial.
#define BLOCKS(i, end, step) for (int64_t n##i = 0, i; i = MIN(n##i, (end) - (step)), n##i < (end); n##i += (step))

#include "copies.h"
#include "turns.h"
