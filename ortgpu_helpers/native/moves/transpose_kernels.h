// The kernels that transpose in vector registers: `squares`, `interleave` and `deinterleave`.
// kernels.h includes this file.
//
// All three are built from two shuffles of a pair of vectors. Each is the inverse of the other:
//
//   zip     a0 a1 a2 a3, b0 b1 b2 b3  ->  a0 b0 a1 b1, a2 b2 a3 b3
//   unzip   a0 a1 a2 a3, b0 b1 b2 b3  ->  a0 a2 b0 b2, a1 a3 b1 b3
//
// If a vector has two lanes, each lane is shuffled separately, so two matrices are transposed at once.

// The source of item `i` of result `part` (0 or 1), where a lane has `n` items. The items of `a` are
// numbered first, and then those of `b`. Each formula adds three terms: which vector, which lane,
// and which item of that lane.
#define ZIP_INDEX(i, n, part) ((i) % 2 * LANES * n + (i) / n * n + (part * n / 2 + (i) % n / 2))
#define UNZIP_INDEX(i, n, part) (((i) % n * 2 + part) / n * LANES * n + (i) / n * n + ((i) * 2 + part) % n)

// A shuffle needs its indices as a list of constants. REPEAT4(F, i, ...) is F(i, ...) to F(i + 3, ...).
#define REPEAT2(F, i, ...) F(i, __VA_ARGS__), F(i + 1, __VA_ARGS__)
#define REPEAT4(F, i, ...) REPEAT2(F, i, __VA_ARGS__), REPEAT2(F, i + 2, __VA_ARGS__)
#define REPEAT8(F, i, ...) REPEAT4(F, i, __VA_ARGS__), REPEAT4(F, i + 4, __VA_ARGS__)
#define REPEAT16(F, i, ...) REPEAT8(F, i, __VA_ARGS__), REPEAT8(F, i + 8, __VA_ARGS__)
#if LANES == 1
#define INDICES(F, n, part) REPEAT##n(F, 0, n, part)
#else
#define INDICES(F, n, part) REPEAT##n(F, 0, n, part), REPEAT##n(F, n, n, part)
#endif

#ifdef __clang__
#define SHUFFLE(...) (Vector) __builtin_shufflevector((Items)a, (Items)b, __VA_ARGS__)
#else
#define SHUFFLE(...) (Vector) __builtin_shuffle((Items)a, (Items)b, (Items){__VA_ARGS__})
#endif

// The body of shuffle_pair for items of `type`, of which a lane holds `n`.
#define SHUFFLE_PAIR_AS(type, n)                                                             \
  if (item_bytes == sizeof(type)) {                                                          \
    typedef type Items __attribute__((vector_size(VECTOR_BYTES)));                           \
    *first = zip ? SHUFFLE(INDICES(ZIP_INDEX, n, 0)) : SHUFFLE(INDICES(UNZIP_INDEX, n, 0));  \
    *second = zip ? SHUFFLE(INDICES(ZIP_INDEX, n, 1)) : SHUFFLE(INDICES(UNZIP_INDEX, n, 1)); \
  }

// Zips or unzips `a` and `b` into `*first` and `*second`.
KERNEL_INLINE void shuffle_pair(Vector a, Vector b, Vector* first, Vector* second, int item_bytes, bool zip) {
  SHUFFLE_PAIR_AS(uint8_t, 16)
  SHUFFLE_PAIR_AS(uint16_t, 8)
  SHUFFLE_PAIR_AS(uint32_t, 4)
  SHUFFLE_PAIR_AS(uint64_t, 2)
}

// Transposes, in place, the row-major matrix that one lane of `count` vectors holds. `count` must be
// even, and the number of rows or of columns must be a power of two.
//
// Zipping the first half of the vectors with the second half is a perfect shuffle: among N items, it
// moves the one at position p to 2p modulo N - 1. A transpose moves it to rows * p modulo N - 1. So
// log2(rows) rounds of zips transpose the matrix, and so do log2(columns) rounds of unzips.
KERNEL_INLINE void transpose_registers(Vector* v, int count, int item_bytes, int rows) {
  const int columns = count * LANE_BYTES / item_bytes / rows;
  const int half = count / 2;
  // An unzip takes more instructions than a zip, so it has to save at least two rounds.
  const bool zip = HAS_ONE_BIT(rows) && (rows <= 2 * columns || !HAS_ONE_BIT(columns));
  const int rounds = __builtin_ctz(zip ? rows : columns);
  UNROLLED for (int round = 0; round < rounds; round++) {
    Vector next[2 * LANE_BYTES];
    UNROLLED for (int i = 0; i < half; i++) {
      if (zip) shuffle_pair(v[i], v[i + half], &next[2 * i], &next[2 * i + 1], item_bytes, true);
      else shuffle_pair(v[2 * i], v[2 * i + 1], &next[i], &next[i + half], item_bytes, false);
    }
    UNROLLED for (int i = 0; i < count; i++) v[i] = next[i];
  }
}

// The `squares` kernel

// Transposes one square of items in each lane. A square's side is one lane long, and the squares lie
// one below another, so each column is stored as a whole vector. Only the first `columns` are stored.
KERNEL_INLINE void transpose_square(uintptr_t src, const int64_t* row_offsets, char* dst,
                                    const int64_t* column_offsets, int item_bytes, int64_t columns) {
  const int side = LANE_BYTES / item_bytes;
  Vector v[LANE_BYTES];
  UNROLLED for (int i = 0; i < side; i++) {
    v[i] = load_lanes(src + row_offsets[i], src + row_offsets[i + (LANES - 1) * side]);
  }
  transpose_registers(v, side, item_bytes, side);
  UNROLLED for (int i = 0; i < side; i++) {
    if (i < columns) store(dst + column_offsets[i], v[i]);
  }
}

KERNEL_INLINE void squares_sized(const struct Matrix m, uintptr_t src, char* dst, int item_bytes) {
  const int side = LANE_BYTES / item_bytes;
  int64_t offsets[VECTOR_BYTES];  // A local copy of the offsets that the inner loop reuses can stay in registers.
  if (item_bytes < 8 && m.columns.extent < side) {
    // The rows are shorter than a lane, so each load reads past the end of its row. A matrix that
    // lies too close to the end of the source for that is moved item by item.
    FOR_EACH_IN_BATCH(m) {
      if (src + m.max_row_offset + LANE_BYTES > m.readable_end) {
        by_items(&(struct Matrix){.item_bytes = item_bytes,
                                  .rows = m.rows,
                                  .columns = m.columns,
                                  .batch = {.extent = 1},
                                  .row_offsets = m.row_offsets,
                                  .column_offsets = m.column_offsets},
                 src, dst);
      } else {
        FOR_EACH_BLOCK(r, m.rows, LANES * side) {
          transpose_square(src, m.row_offsets + r, dst + r * item_bytes, m.column_offsets, item_bytes,
                           m.columns.extent);
        }
      }
    }
  } else if (m.by_columns) {
    FOR_EACH_IN_BATCH(m) {
      FOR_EACH_BLOCK(c, m.columns.extent, side) {
        UNROLLED for (int i = 0; i < side; i++) offsets[i] = m.column_offsets[c + i];
        FOR_EACH_BLOCK(r, m.rows, LANES * side) {
          transpose_square(src + c * item_bytes, m.row_offsets + r, dst + r * item_bytes, offsets, item_bytes, side);
        }
      }
    }
  } else {
    FOR_EACH_IN_BATCH(m) {
      FOR_EACH_BLOCK(r, m.rows, LANES * side) {
        UNROLLED for (int i = 0; i < LANES * side; i++) offsets[i] = m.row_offsets[r + i];
        FOR_EACH_BLOCK(c, m.columns.extent, side) {
          transpose_square(src + c * item_bytes, offsets, dst + r * item_bytes, m.column_offsets + c, item_bytes, side);
        }
      }
    }
  }
}

static TARGET void squares(const struct Matrix* matrix, uintptr_t src, char* dst) {
  switch (matrix->item_bytes) {
    case 1: return squares_sized(*matrix, src, dst, 1);
    case 2: return squares_sized(*matrix, src, dst, 2);
    case 4: return squares_sized(*matrix, src, dst, 4);
    case 8: return squares_sized(*matrix, src, dst, 8);
  }
}

// The `interleave` and `deinterleave` kernels

// Transposes a skinny matrix, whose short side has `planes` items and is shorter than a lane. With three planes:
//
//   r0 r1 r2 ...    interleave  ->
//   g0 g1 g2 ...                      r0 g0 b0 r1 g1 b1 r2 g2 b2 ...
//   b0 b1 b2 ...   <- deinterleave
KERNEL_INLINE void transpose_skinny(const struct Matrix m, uintptr_t src, char* dst, int item_bytes, int planes,
                                    bool interleaves) {
  const int per_plane = 1 + planes % 2;  // Vectors, as transpose_registers needs an even number in all.
  const int block = per_plane * LANE_BYTES / item_bytes;  // The items that one lane takes from each plane.
  const int64_t length = interleaves ? m.columns.extent : m.rows;
  int64_t plane_offsets[LANE_BYTES];
  UNROLLED for (int i = 0; i < planes; i++) plane_offsets[i] = (interleaves ? m.row_offsets : m.column_offsets)[i];
  FOR_EACH_IN_BATCH(m) {
    for (int64_t first = 0; first < length; first += LANES * block) {
      // The byte offsets, within a plane, of the blocks of the two lanes. The last block moves back to
      // finish at the end of the plane. In the interleaved run, the offsets are `planes` times as large.
      const int64_t low = MIN(first, length - block) * item_bytes;
      const int64_t high = MIN(first + block, length - block) * item_bytes;
      Vector v[2 * LANE_BYTES];
      UNROLLED for (int i = 0; i < planes * per_plane; i++) {
        const uintptr_t from =
            src + (interleaves ? plane_offsets[i / per_plane] + i % per_plane * LANE_BYTES : i * LANE_BYTES);
        v[i] = load_lanes(from + (interleaves ? low : low * planes), from + (interleaves ? high : high * planes));
      }
      transpose_registers(v, planes * per_plane, item_bytes, interleaves ? planes : block);
      UNROLLED for (int i = 0; i < planes * per_plane; i++) {
        char* to = dst + (interleaves ? i * LANE_BYTES : plane_offsets[i / per_plane] + i % per_plane * LANE_BYTES);
        store_lanes(to + (interleaves ? low * planes : low), to + (interleaves ? high * planes : high), v[i]);
      }
    }
  }
}

// There is one case for each item size and each number of planes that is too small to fill a lane.
#define SKINNY_KEY(item_bytes, planes) ((item_bytes) * LANE_BYTES + (planes))
#define SKINNY_CASE(item_bytes, planes) \
  case SKINNY_KEY(item_bytes, planes): return transpose_skinny(*matrix, src, dst, item_bytes, planes, interleaves);
#define SKINNY_CASES_TO_3(n) SKINNY_CASE(n, 2) SKINNY_CASE(n, 3)
#define SKINNY_CASES_TO_7(n) \
  SKINNY_CASES_TO_3(n) SKINNY_CASE(n, 4) SKINNY_CASE(n, 5) SKINNY_CASE(n, 6) SKINNY_CASE(n, 7)
#define SKINNY_CASES_TO_15(n)                                                                    \
  SKINNY_CASES_TO_7(n) SKINNY_CASE(n, 8) SKINNY_CASE(n, 9) SKINNY_CASE(n, 10) SKINNY_CASE(n, 11) \
  SKINNY_CASE(n, 12) SKINNY_CASE(n, 13) SKINNY_CASE(n, 14) SKINNY_CASE(n, 15)

KERNEL_INLINE void dispatch_skinny(const struct Matrix* matrix, uintptr_t src, char* dst, bool interleaves) {
  switch (SKINNY_KEY(matrix->item_bytes, interleaves ? matrix->rows : matrix->columns.extent)) {
    SKINNY_CASES_TO_3(4)
    SKINNY_CASES_TO_7(2)
    SKINNY_CASES_TO_15(1)
  }
}

static TARGET void interleave(const struct Matrix* matrix, uintptr_t src, char* dst) {
  dispatch_skinny(matrix, src, dst, true);
}

static TARGET void deinterleave(const struct Matrix* matrix, uintptr_t src, char* dst) {
  dispatch_skinny(matrix, src, dst, false);
}
