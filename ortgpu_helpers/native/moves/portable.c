// For any processor: the compiler maps these vectors to SSE2, NEON or whatever it has.
#include "parts.h"

#define LANES 1
#define TARGET
typedef long long Vector __attribute__((vector_size(LANE)));

INLINE Vector load_lanes(uintptr_t from, uintptr_t unused) {
  Vector v;
  memcpy(&v, (const void*)from, LANE);
  return v;
}

INLINE void store_lanes(void* to, void* unused, Vector v) { memcpy(to, &v, LANE); }

#ifdef __x86_64__
#include <emmintrin.h>
INLINE void put(void* to, Vector v) { _mm_stream_si128(to, v); }
#else
INLINE void put(void* to, Vector v) { memcpy(to, &v, LANE); }
#endif

#include "kernels.h"

const struct Kernels portable = {"portable", BYTES, squares, interleave, deinterleave, items, line, stream};
