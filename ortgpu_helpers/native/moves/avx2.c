// Compiles the kernels of kernels.h for AVX2, and adds one for items of 3 bytes.
#ifdef __x86_64__
#include <immintrin.h>

#include "internal.h"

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

INLINE TARGET void store_streaming(void* to, Vector v) { _mm256_stream_si256(to, v); }

#include "kernels.h"

// Transposes items of 3 bytes, such as RGB pixels, in blocks of 8 rows and 4 columns. Each item is
// widened to 4 bytes, the block is transposed like any other, and the items are narrowed again.
static TARGET void pixels(const struct Matrix* matrix, uintptr_t src, char* dst) {
  const struct Matrix m = *matrix;
  const Vector widen = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 0, 3, 4, 5, 0, 6, 7, 8, 0, 9, 10, 11, 0));
  const Vector narrow = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0));
  const Vector join_lanes = _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 0, 0);  // Makes one run of the 12 bytes of each lane.
  FOR_EACH_IN_BATCH(m) {
    FOR_EACH_BLOCK(r, m.rows, 8) {
      uintptr_t rows[8];
      UNROLLED for (int i = 0; i < 8; i++) rows[i] = src + m.row_offsets[r + i];
      FOR_EACH_BLOCK(c, m.columns.extent, 4) {
        // Four items have 12 bytes, but a load takes 16. To stay inside the row, the load starts 4
        // bytes early, except in the first block.
        const int64_t offset = c ? 3 * c - 4 : 0;
        const Vector order = c ? _mm256_add_epi8(widen, _mm256_set1_epi8(4)) : widen;
        Vector v[4];
        UNROLLED for (int i = 0; i < 4; i++) {
          v[i] = _mm256_shuffle_epi8(load_lanes(rows[i] + offset, rows[i + 4] + offset), order);
        }
        transpose_registers(v, 4, 4, 4);
        UNROLLED for (int i = 0; i < 4; i++) {
          const Vector packed = _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(v[i], narrow), join_lanes);
          char* to = dst + 3 * r + m.column_offsets[c + i];
          _mm_storeu_si128((void*)to, _mm256_castsi256_si128(packed));
          _mm_storel_epi64((void*)(to + LANE_BYTES), _mm256_extracti128_si256(packed, 1));
        }
      }
    }
  }
}

const struct Kernels avx2_kernels = {
    .name = "avx2",
    .vector_bytes = VECTOR_BYTES,
    .squares = squares,
    .interleave = interleave,
    .deinterleave = deinterleave,
    .by_items = by_items,
    .strided_row = strided_row,
    .stream = stream,
    .pixels = pixels,
};
#endif
