// The kernels that need no shuffles: `by_items`, `strided_row` and `stream`. kernels.h includes this file.

// From this size on, an item repays the call to the C library's memcpy.
enum { MAX_INLINE_COPY_BYTES = 16 * LINE_BYTES };

// Copies one item. `word` is a constant number of bytes, such that one word or two overlapping words
// cover the item: 7 bytes move as bytes 0 to 3 and bytes 3 to 6. A `word` of LINE_BYTES stands for
// an item of any larger size, which moves in vectors.
KERNEL_INLINE void copy_item(char* to, uintptr_t from, int64_t item_bytes, int word) {
  if (word == LINE_BYTES && item_bytes > MAX_INLINE_COPY_BYTES) {
    memcpy(to, (const void*)from, item_bytes);
    return;
  }
  if (word == LINE_BYTES) {
    FOR_EACH_BLOCK(i, item_bytes, VECTOR_BYTES) store(to + i, load(from + i));
    return;
  }
  memcpy(to, (const void*)from, word);
  if (item_bytes != word) memcpy(to + item_bytes - word, (const void*)(from + item_bytes - word), word);
}

// Calls function(matrix, src, dst, item_bytes, word) with the `word` that copy_item needs. For the
// common sizes, `item_bytes` is a constant too.
#define DISPATCH_ON_ITEM_SIZE(function, matrix)                                     \
  switch (matrix->item_bytes) {                                                     \
    case 1: return function(*matrix, src, dst, 1, 1);                               \
    case 2: return function(*matrix, src, dst, 2, 2);                               \
    case 3: return function(*matrix, src, dst, 3, 2);                               \
    case 4: return function(*matrix, src, dst, 4, 4);                               \
    case 5 ... 7: return function(*matrix, src, dst, matrix->item_bytes, 4);        \
    case 8: return function(*matrix, src, dst, 8, 8);                               \
    case 9 ... 15: return function(*matrix, src, dst, matrix->item_bytes, 8);       \
    case 16: return function(*matrix, src, dst, 16, 16);                            \
    case 17 ... 31: return function(*matrix, src, dst, matrix->item_bytes, 16);     \
    case 32: return function(*matrix, src, dst, 32, 16);                            \
    case LINE_BYTES: return function(*matrix, src, dst, LINE_BYTES, LINE_BYTES);    \
    default: return function(*matrix, src, dst, matrix->item_bytes, LINE_BYTES);    \
  }

// The `by_items` kernel

// Transposes a matrix item by item, in bands of `band_rows` rows (at most 8).
//
// An item whose size lies between two word sizes can move as one word of the larger size: 3 bytes
// move as 4. That is safe if the extra bytes that are read belong to the next column, and the extra
// bytes that are written are overwritten by the next row. So the last column, and the last row of
// each band, are copied exactly.
KERNEL_INLINE void transpose_in_bands(const struct Matrix m, uintptr_t src, char* dst, int64_t item_bytes, int word,
                                      int band_rows) {
  const int64_t widened_columns =
      word < item_bytes && item_bytes < 2 * word && word < LINE_BYTES && m.columns.src == item_bytes
          ? m.columns.extent - 1
          : 0;
  FOR_EACH_IN_BATCH(m) {
    FOR_EACH_BLOCK(r, m.rows, band_rows) {
      uintptr_t rows[8];
      UNROLLED for (int i = 0; i < band_rows; i++) rows[i] = src + m.row_offsets[r + i];
      int64_t c = 0, offset = 0;
      for (; c < widened_columns; c++, offset += item_bytes) {
        char* to = dst + r * item_bytes + m.column_offsets[c];
        UNROLLED for (int i = 0; i < band_rows - 1; i++) {
          memcpy(to + i * item_bytes, (const void*)(rows[i] + offset), 2 * word);
        }
        copy_item(to + (band_rows - 1) * item_bytes, rows[band_rows - 1] + offset, item_bytes, word);
      }
      for (; c < m.columns.extent; c++, offset += m.columns.src) {
        char* to = dst + r * item_bytes + m.column_offsets[c];
        UNROLLED for (int i = 0; i < band_rows; i++) copy_item(to + i * item_bytes, rows[i] + offset, item_bytes, word);
      }
    }
  }
}

// Small items get taller bands, so that each visit to a column writes a longer run.
KERNEL_INLINE void by_items_sized(const struct Matrix m, uintptr_t src, char* dst, int64_t item_bytes, int word) {
  if (word <= 4 && m.rows >= 16) transpose_in_bands(m, src, dst, item_bytes, word, 8);
  else transpose_in_bands(m, src, dst, item_bytes, word, 4);
}

static TARGET void by_items(const struct Matrix* matrix, uintptr_t src, char* dst) {
  DISPATCH_ON_ITEM_SIZE(by_items_sized, matrix)
}

// The `strided_row` kernel

// If the items are of `type` and lie `step` items apart in the source, this copies the row to
// contiguous output and returns from the enclosing function. The constant step lets the compiler
// vectorise the loop. In a long row, the first `head` items bring the stores into alignment.
#define RETURN_IF_STEP_IS(type, step)                                                                           \
  if (word == sizeof(type) && m.columns.src == (step) * word) {                                                 \
    typedef type __attribute__((aligned(1), may_alias)) Item;                                                   \
    FOR_EACH_IN_BATCH(m) {                                                                                      \
      const Item* restrict from = (const Item*)src;                                                             \
      Item* restrict to = (Item*)dst;                                                                           \
      Item first = *from;                                                                                       \
      int64_t i = 0;                                                                                            \
      const int64_t head = m.columns.extent > 8 * VECTOR_BYTES ? -(uintptr_t)dst % VECTOR_BYTES / word : 0;     \
      for (; i < head; i++) to[i] = from[i * (step)];                                                           \
      for (; i < m.columns.extent; i++) to[i] = (step) ? from[i * (step)] : first;                              \
    }                                                                                                           \
    return;                                                                                                     \
  }

// The common steps are those of a broadcast, of x[::-1] and of x[::2].
#define RETURN_IF_STEP_IS_COMMON(type) \
  RETURN_IF_STEP_IS(type, 0) RETURN_IF_STEP_IS(type, -1) RETURN_IF_STEP_IS(type, 2)

// Copies a row one item at a time, to places `dst_step` apart.
KERNEL_INLINE void copy_row_by_items(const struct Matrix m, uintptr_t src, char* dst, int64_t item_bytes, int word,
                                     int64_t dst_step) {
  const int unroll = word < LANE_BYTES ? 4 : 1;
  FOR_EACH_IN_BATCH(m) {
    uintptr_t from = src;
    char* to = dst;
#pragma GCC unroll 2
    for (int64_t left = m.columns.extent / unroll; left--; from += unroll * m.columns.src, to += unroll * dst_step) {
      UNROLLED for (int k = 0; k < unroll; k++) {
        copy_item(to + k * dst_step, from + k * m.columns.src, item_bytes, word);
        __asm__("" ::: "memory");  // This stops the compiler from gathering items into a vector, which is slower.
      }
    }
    for (int64_t left = m.columns.extent % unroll; left--; from += m.columns.src, to += dst_step) {
      copy_item(to, from, item_bytes, word);
    }
  }
}

KERNEL_INLINE void strided_row_sized(const struct Matrix m, uintptr_t src, char* dst, int64_t item_bytes, int word) {
  // The faster paths need items of exactly one word, and a contiguous output.
  if (!__builtin_constant_p(item_bytes) || item_bytes != word || word > LANE_BYTES || m.columns.dst != item_bytes) {
    return copy_row_by_items(m, src, dst, item_bytes, word, m.columns.dst);
  }
  if (m.columns.extent * item_bytes >= VECTOR_BYTES) {
    RETURN_IF_STEP_IS_COMMON(uint8_t)
    RETURN_IF_STEP_IS_COMMON(uint16_t)
    RETURN_IF_STEP_IS_COMMON(uint32_t)
    RETURN_IF_STEP_IS_COMMON(uint64_t)
  }
  copy_row_by_items(m, src, dst, item_bytes, word, item_bytes);
}

static TARGET void strided_row(const struct Matrix* matrix, uintptr_t src, char* dst) {
  DISPATCH_ON_ITEM_SIZE(strided_row_sized, matrix)
}

// The `stream` kernel

// Streams the whole lines of each run in `buffer` to the output. A run may start and end inside a line:
//
//   lines   |........|........|........|........|
//   run          [head|  body  |  body  |tail]
//
// The tail is saved in the run's entry of `partial_line`. If the run `continues` an earlier one, the
// saved tail of that run and the head of this one make a whole line, which is streamed too.
// Otherwise the head is left to the caller.
//
// Each line that is written prefetches one line of the source, which keeps memory busy in both directions.
KERNEL_INLINE void stream_runs(const struct Runs runs, const char* buffer, char* dst, bool continues,
                               char* partial_line, const struct PrefetchList prefetch) {
  // A line of ones and then a line of zeros. A load that starts n bytes before the middle gives a mask of n bytes.
  static const int64_t masks[2 * LINE_BYTES / 8] = {-1, -1, -1, -1, -1, -1, -1, -1};
  const int64_t* next_prefetch = prefetch.offsets;
  const int64_t* dst_offset = runs.dst_offsets;
  const int64_t* end = dst_offset + runs.count;
  for (; dst_offset < end; dst_offset++, buffer += runs.pitch, partial_line += LINE_BYTES) {
    // `to`, `from` and `left` count from the start of the line in which the run begins.
    const uintptr_t start = (uintptr_t)dst + *dst_offset;
    const uintptr_t skew = start % LINE_BYTES;
    char* to = (char*)(start - skew);
    uintptr_t from = (uintptr_t)buffer - skew;
    int64_t left = runs.bytes + skew;
    if (skew) {
      if (continues && __builtin_expect(left < LINE_BYTES, 0)) {
        // The run is too short to complete the line. A call to memcpy here would spill registers.
        for (int64_t i = 0; i < runs.bytes; i++) partial_line[skew + i] = buffer[i];
        continue;
      }
      if (continues) {
        PREFETCH(prefetch.src + *next_prefetch++);
        UNROLLED for (int i = 0; i < LINE_BYTES; i += VECTOR_BYTES) {
          const Vector is_saved = load((uintptr_t)masks + LINE_BYTES - skew + i);
          store_streaming(to + i, (load((uintptr_t)partial_line + i) & is_saved) | (load(from + i) & ~is_saved));
        }
      }
      from += LINE_BYTES;
      to += LINE_BYTES;
      left -= LINE_BYTES;
    }
    for (; left >= LINE_BYTES; from += LINE_BYTES, to += LINE_BYTES, left -= LINE_BYTES) {
      PREFETCH(prefetch.src + *next_prefetch++);
      UNROLLED for (int i = 0; i < LINE_BYTES; i += VECTOR_BYTES) store_streaming(to + i, load(from + i));
    }
    if (left) {
      UNROLLED for (int i = 0; i < LINE_BYTES; i += VECTOR_BYTES) store(partial_line + i, load(from + i));
    }
  }
  while (next_prefetch < prefetch.offsets + prefetch.count) PREFETCH(prefetch.src + *next_prefetch++);
}

static TARGET void stream(const struct Runs* runs, const char* buffer, char* dst, bool continues, char* partial_lines,
                          const struct PrefetchList* prefetch) {
  if (continues) stream_runs(*runs, buffer, dst, true, partial_lines, *prefetch);
  else stream_runs(*runs, buffer, dst, false, partial_lines, *prefetch);
}
