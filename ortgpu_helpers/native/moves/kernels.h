// The copy kernels, written once for every instruction set. `struct Kernels` in internal.h lists them.
//
// A file that includes this one must first define:
//
//   LANES            The number of 16-byte lanes in a vector, 1 or 2.
//   Vector           The vector type.
//   TARGET           The function attribute that enables the instruction set.
//   load_lanes       Loads each lane of a vector from a separate address.
//   store_lanes      Stores each lane of a vector to a separate address.
//   store_streaming  Stores an aligned vector, past the caches if the processor can.
//
// Each kernel is a switch over inlined functions, so that sizes such as that of an item are constants
// in the inner loops. Those functions take the matrix by value. The compiler then knows that stores
// to the output cannot change its fields, and keeps them in registers.
#define KERNEL_INLINE INLINE TARGET

#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif

// Loops over the batch axis of a matrix, and advances the variables `src` and `dst`.
#define FOR_EACH_IN_BATCH(matrix) \
  for (int64_t batch_left = (matrix).batch.extent; batch_left--; src += (matrix).batch.src, dst += (matrix).batch.dst)

// Loops `i` over blocks of `step` that cover 0 to `end`, where end >= step. The last block moves back
// to finish at `end`, so that no block is partial. With end = 10 and step = 4, `i` is 0, 4 and 6.
#define FOR_EACH_BLOCK(i, end, step) \
  for (int64_t next_##i = 0, i; i = MIN(next_##i, (end) - (step)), next_##i < (end); next_##i += (step))

enum { VECTOR_BYTES = sizeof(Vector) };

// Neither `load` nor `store` needs an aligned address.
KERNEL_INLINE Vector load(uintptr_t from) {
  Vector v;
  memcpy(&v, (const void*)from, VECTOR_BYTES);
  return v;
}

KERNEL_INLINE void store(char* to, Vector v) { memcpy(to, &v, VECTOR_BYTES); }

#include "copy_kernels.h"
#include "transpose_kernels.h"
