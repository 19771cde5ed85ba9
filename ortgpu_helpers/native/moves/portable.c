// Compiles the kernels of kernels.h for any processor. The compiler maps the 16-byte vectors to
// SSE2, NEON or whatever else the target has.
#include "internal.h"

#define LANES 1
#define TARGET
typedef long long Vector __attribute__((vector_size(LANE_BYTES)));

// There is only one lane, so these two functions ignore their second address.
INLINE Vector load_lanes(uintptr_t from, uintptr_t unused) {
  Vector v;
  memcpy(&v, (const void*)from, LANE_BYTES);
  return v;
}

INLINE void store_lanes(void* to, void* unused, Vector v) { memcpy(to, &v, LANE_BYTES); }

#ifdef __x86_64__
#include <emmintrin.h>
INLINE void store_streaming(void* to, Vector v) { _mm_stream_si128(to, v); }
#else
INLINE void store_streaming(void* to, Vector v) { memcpy(to, &v, LANE_BYTES); }
#endif

#include "kernels.h"

const struct Kernels portable_kernels = {
    .name = "portable",
    .vector_bytes = VECTOR_BYTES,
    .squares = squares,
    .interleave = interleave,
    .deinterleave = deinterleave,
    .by_items = by_items,
    .strided_row = strided_row,
    .stream = stream,
};
