#ifdef __x86_64__
#include <immintrin.h>

#include "parts.h"

#define LANES 2
#define TARGET __attribute__((target("avx2")))
typedef __m256i Vector;

INLINE TARGET Vector load_lanes(uintptr_t low, uintptr_t high) {
  return _mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((void*)low)), _mm_loadu_si128((void*)high), 1);
}

INLINE TARGET void store_lanes(void* low, void* high, Vector v) {
  _mm_storeu_si128(low, _mm256_castsi256_si128(v));
  _mm_storeu_si128(high, _mm256_extracti128_si256(v, 1));
}

INLINE TARGET void put(void* to, Vector v) { _mm256_stream_si256(to, v); }

#include "kernels.h"

// Items of 3 bytes, such as pixels, are widened to 4 for the turn.
static TARGET void pixels(const struct Pane* given, uintptr_t src, char* dst) {
  const struct Pane p = *given;
  const Vector widen = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 8, 0, 9, 10, 11, 0));
  const Vector narrow = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0));
  const Vector abut = _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 0, 0);
  BATCH(p) BLOCKS(r, p.rows, 8) {
    uintptr_t row[8];
    UNROLLED for (int i = 0; i < 8; i++) row[i] = src + p.row[r + i];
    BLOCKS(c, p.along.extent, 4) {
      // A lane has 4 bytes too many. They are those before, or those after at the start of a row.
      const int64_t at = c ? 3 * c - 4 : 0;
      const Vector order = c ? _mm256_add_epi8(widen, _mm256_set1_epi8(4)) : widen;
      Vector v[4];
      UNROLLED for (int i = 0; i < 4; i++) v[i] = _mm256_shuffle_epi8(load_lanes(row[i] + at, row[i + 4] + at), order);
      turn(v, 4, 4, 4);
      UNROLLED for (int i = 0; i < 4; i++) {
        const Vector packed = _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(v[i], narrow), abut);
        char* to = dst + 3 * r + p.column[c + i];
        _mm_storeu_si128((void*)to, _mm256_castsi256_si128(packed));
        _mm_storel_epi64((void*)(to + LANE), _mm256_extracti128_si256(packed, 1));
      }
    }
  }
}

const struct Kernels avx2 = {"avx2", BYTES, squares, interleave, deinterleave, items, line, stream, pixels};
#endif
