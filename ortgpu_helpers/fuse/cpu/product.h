// The micro-kernels of matrix products: c[m][n] = sum over k of a[m][k] * b[k][n].
//
// Generated code calls one of four functions, which products.py chooses by the layout of b:
//
//   packed     b was laid out in panels beforehand.
//   in_place   b is read where it lies, and usually has its columns side by side.
//   dots       b is contiguous along k, so each element of c is a dot product of two runs of memory.
//   turned     b is contiguous along k, and there are so many rows that a and c are worth transposing.
//
// Each is called as `kernel<NV, ONE_ROW, PREFETCHES>(operands, from, to, backwards)`, and computes the columns from
// `from` up to `to`. A *panel* is a strip of columns that is NV vectors wide. A *tile* is a few rows of a panel, whose
// sums stay in registers. ONE_ROW promises that m is 1, which saves compiling the other cases.
//
// However the rows and columns are shared among threads, each sum is taken in one order.
namespace product {
#define UNROLLED _Pragma("GCC unroll 8")
#if defined __AVX512F__ || defined __aarch64__
constexpr int REGISTERS = 32;
#else
constexpr int REGISTERS = 16;
#endif
// The most rows of a tile. NEON has one fewer, as it keeps the elements of a in registers too.
constexpr int TILE_ROWS = REGISTERS == 32 && VECTOR_BYTES == 16 ? 5 : 6;
// The values of k in a block that is copied on the way. A block of the widest panel then takes 64 KiB.
constexpr i64 BLOCK_DEPTH = 256;
constexpr i64 LINE_BYTES = 64;  // of the cache
template <class T> using FullVector = vec<T, VECTOR_BYTES / sizeof(T)>;
template <class T> constexpr i64 LANES = VECTOR_BYTES / sizeof(T);

// One product. T is the type of a, c and the sums, and B is the type in which b is stored.
// If b is QUANTISED, each element stands for `(b - zero) * scale`. Generated code fills the fields by position.
template <class T, class B, bool QUANTISED> struct Operands {
  const T* a;
  i64 am, ak;  // The strides of a along m and k. All strides of operands are in elements.
  const B* b;
  i64 bk, bn;
  T* c;
  i64 cm;  // The columns of c are always side by side.
  i64 m, n, k;
  const T *zero = nullptr, *scale = nullptr;  // They have one element for each column.

  // The kernels set the rest, in their own copy.
  const char* prefetch = nullptr;      // The start of the memory that tiles prefetch while they work.
  i64 prefetch_k = 0, prefetch_m = 0;  // The bytes by which that address advances with k, and with the row.
  bool accumulates = false;            // Whether the sums start from what c holds, and not from 0.
};

// Computes MR rows of c by NV vectors of columns. For each k, it prefetches so many LINES of the cache.
// It reads whole vectors of b, so the caller must pad a panel that is not full.
template <int MR, int NV, int LINES, class T, class B, bool QUANTISED>
OUT_OF_LINE void tile(const Operands<T, B, QUANTISED>& p, i64 row, i64 column) {
  using V = FullVector<T>;
  const T* a = p.a + row * p.am;
  const B* b = p.b + column;
  T* const c = p.c + row * p.cm + column;
  const char* prefetch = p.prefetch + row * p.prefetch_m;
  const i64 am = p.am, ak = p.ak, bk = p.bk, cm = p.cm, n = p.n - column, prefetch_k = p.prefetch_k;
  V sums[MR][NV] = {};

  // Where c ends inside the tile, the sums go through `edge`, so that whole vectors can be loaded and stored.
  T edge[MR][NV * LANES<T>];
  const bool is_full = n >= NV * LANES<T>;
  T* const out = is_full ? c : edge[0];
  const i64 pitch = is_full ? cm : NV * LANES<T>;
  if (p.accumulates) {
    if (!is_full)
      for (int i = 0; i < MR; ++i) __builtin_memcpy(edge[i], c + i * cm, n * sizeof(T));
    UNROLLED for (int i = 0; i < MR; ++i)
      UNROLLED for (int j = 0; j < NV; ++j) sums[i][j] = v::load<V>(out + i * pitch + j * LANES<T>);
  }

  V zero[NV], scale[NV];
  if constexpr (QUANTISED) {
    UNROLLED for (int j = 0; j < NV; ++j) {
      const i64 at = column + j * LANES<T>;
      zero[j] = v::load<V>(p.zero + at, p.n - at);
      scale[j] = v::load<V>(p.scale + at, p.n - at);
    }
  }

  _Pragma("GCC unroll 2") for (i64 k = p.k; k; --k, a += ak, b += bk, prefetch += prefetch_k) {
    V right[NV];
    UNROLLED for (int j = 0; j < NV; ++j) right[j] = v::load<V>(b + j * LANES<T>);
    if constexpr (QUANTISED) {
      UNROLLED for (int j = 0; j < NV; ++j) right[j] = (right[j] - zero[j]) * scale[j];
    }
    UNROLLED for (int line = 0; line < LINES; ++line) __builtin_prefetch(prefetch + 64 * line, 0, 2);  // into L2
    UNROLLED for (int i = 0; i < MR; ++i) {
      const V left = v::splat<V>(a[i * am]);
      UNROLLED for (int j = 0; j < NV; ++j) sums[i][j] = v::fma(left, right[j], sums[i][j]);
    }
  }

  UNROLLED for (int i = 0; i < MR; ++i)
    UNROLLED for (int j = 0; j < NV; ++j) v::store(out + i * pitch + j * LANES<T>, sums[i][j]);
  if (!is_full)
    for (int i = 0; i < MR; ++i) __builtin_memcpy(c + i * cm, edge[i], n * sizeof(T));
}

// Computes `count` rows of a panel, but at most MR. The recursion finds the `tile` that has exactly so many rows.
template <int NV, bool ONE_ROW, int LINES, int MR = ONE_ROW ? 1 : TILE_ROWS, class T, class B, bool QUANTISED>
FUNCTION void panel_rows(const Operands<T, B, QUANTISED>& p, i64 row, i64 count) {
  if constexpr (MR > 1) {
    if (count < MR) return panel_rows<NV, ONE_ROW, LINES, MR - 1>(p, row, count);
  }
  // If the sums and a row of b do not fit in the registers, the panel is done in two halves.
  constexpr int REGISTERS_NEEDED = MR * NV + (MR > 2 ? NV : 0);
  constexpr int TILE_VECTORS = REGISTERS_NEEDED < REGISTERS ? NV : (NV + 1) / 2;
  for (i64 column = 0; column < NV * LANES<T> && column < p.n; column += TILE_VECTORS * LANES<T>)
    tile<MR, TILE_VECTORS, LINES>(p, row, column);
}

// Computes all rows of the panel at which `p` points, in tiles of nearly equal height: 7 rows are 4 and 3.
template <int NV, bool ONE_ROW, int LINES, class T, class B, bool QUANTISED>
FUNCTION void panel(const Operands<T, B, QUANTISED>& p) {
  if (p.m <= TILE_ROWS) {
    if (p.m) panel_rows<NV, ONE_ROW, LINES>(p, 0, p.m);
    return;
  }
  for (i64 row = 0, tiles_left = (p.m + TILE_ROWS - 1) / TILE_ROWS; tiles_left; --tiles_left) {
    const i64 count = (p.m - row + tiles_left - 1) / tiles_left;
    panel_rows<NV, ONE_ROW, LINES>(p, row, count);
    row += count;
  }
}

// The kernel for a b that is laid out as panels, [n / WIDTH][k][WIDTH].
//
// Every other step goes `backwards`, and so starts with the panels that the last step left in the cache.
// With PREFETCHES, the tiles of each panel fetch the next panel between them.
template <int NV, bool ONE_ROW, bool PREFETCHES, class T, class B, bool QUANTISED>
void packed(const Operands<T, B, QUANTISED>& full, i64 from, i64 to, bool backwards) {
  constexpr i64 WIDTH = NV * LANES<T>, ROW_BYTES = WIDTH * sizeof(B);
  constexpr int LINES = PREFETCHES ? (ROW_BYTES + 2 * LINE_BYTES - 1) / (2 * LINE_BYTES) : 0;  // half a row of b
  Operands<T, B, QUANTISED> p = full;
  p.bk = WIDTH;
  if (PREFETCHES && p.m) {
    p.prefetch_m = ROW_BYTES * p.k / p.m;
    p.prefetch_k = (ROW_BYTES * TILE_ROWS + p.m - 1) / p.m;
  }
  const i64 panels = (to - from + WIDTH - 1) / WIDTH;
  for (i64 j = 0; j < panels; ++j) {
    const i64 column = from + (backwards ? panels - 1 - j : j) * WIDTH;
    p.b = full.b + column * p.k;
    p.c = full.c + column;
    p.n = full.n - column;
    if constexpr (QUANTISED) {
      p.zero = full.zero + column;
      p.scale = full.scale + column;
    }
    p.prefetch = (const char*)(p.b + (backwards ? -WIDTH : WIDTH) * p.k);
    panel<NV, ONE_ROW, LINES>(p);
  }
}

// The kernel for a b that is used where it lies. It goes through b in blocks of `depth` values of k by one panel.
//
// With few rows, tiles read b directly. A large b is then read 16 of its rows at a time, which gets more from memory
// than one run does. With MANY_ROWS, or if the columns of b lie apart, each block is first copied into a panel.
template <int NV, bool ONE_ROW, bool MANY_ROWS, class T, class B, bool QUANTISED>
void in_place(const Operands<T, B, QUANTISED>& full, i64 from, i64 to, bool) {
  constexpr i64 WIDTH = NV * LANES<T>, ROW_BYTES = WIDTH * sizeof(B);
  constexpr i64 LARGE = 1 << 16;  // elements of b, beyond which it is not counted on to be in the cache
  constexpr i64 STREAMS = 16, STREAM_AHEAD_BYTES = 512;
  constexpr int LINES = MANY_ROWS ? 1 : (ROW_BYTES + LINE_BYTES - 1) / LINE_BYTES;
  alignas(64) B block[BLOCK_DEPTH * WIDTH];
  const bool is_direct = !MANY_ROWS && full.bn == 1;
  const i64 depth = is_direct && full.k * full.bk > LARGE ? STREAMS : BLOCK_DEPTH;
  // The columns go in strips, whose part of c stays in the cache while k advances.
  const i64 strip_columns = is_direct ? 4096 : 512;
  Operands<T, B, QUANTISED> p = full;
  p.prefetch_k = full.bk * sizeof(B);
  p.prefetch_m = MANY_ROWS ? ROW_BYTES / (p.m + 1) + 1 : 0;
  for (i64 start = from, end; end = start + strip_columns < to ? start + strip_columns : to, start < to; start = end) {
    for (i64 k = 0; k < full.k || k == 0; k += depth) {  // An empty sum takes one round too, to store its zeros.
      p.a = full.a + k * full.ak;
      p.k = full.k - k < depth ? full.k - k : depth;
      p.accumulates = k != 0;
      for (i64 column = start; column < end; column += WIDTH) {
        const B* const b = full.b + k * full.bk + column * full.bn;
        p.b = b;
        p.bk = full.bk;
        p.c = full.c + column;
        p.n = full.n - column;
        if constexpr (QUANTISED) {
          p.zero = full.zero + column;
          p.scale = full.scale + column;
        }
        // Prefetch some columns ahead. Past the end of the strip, that wraps round to its next values of k.
        const i64 ahead = depth == BLOCK_DEPTH ? WIDTH : STREAM_AHEAD_BYTES / sizeof(B);
        p.prefetch = (const char*)(b + ahead * full.bn +
                                   (column + ahead < end ? 0 : depth * full.bk - (end - start) * full.bn));
        if (!is_direct || p.n < WIDTH) {  // The last panel is copied in any case, to pad it with zeros.
          const i64 n = p.n < WIDTH ? p.n : WIDTH;
          for (i64 i = 0; i < p.k; ++i) {
            if (n == WIDTH && full.bn == 1) {
              __builtin_memcpy(block + i * WIDTH, b + i * full.bk, ROW_BYTES);
            } else {
              for (i64 j = 0; j < WIDTH; ++j) block[i * WIDTH + j] = j < n ? b[i * full.bk + j * full.bn] : B{};
            }
          }
          p.b = block;
          p.bk = WIDTH;
        }
        panel<NV, ONE_ROW, LINES>(p);
      }
    }
  }
}

// Computes MR rows by NC columns of dot products, with vectors along k.
// The columns are `gap` apart, so that each goes on through a long run of b in the calls that follow.
// A column from `end` on repeats the first, and is not stored.
template <int MR, int NC, class T, class B, bool QUANTISED>
OUT_OF_LINE void dots_tile(const Operands<T, B, QUANTISED>& p, i64 row, i64 column, i64 gap, i64 end) {
  using V = FullVector<T>;
  constexpr i64 AHEAD_BYTES = 1024;  // how far ahead b is prefetched
  const T* const a = p.a + row * p.am;
  const B* b[NC];
  const i64 am = p.am, length = p.k;
  T zero[NC], scale[NC];
  UNROLLED for (int j = 0; j < NC; ++j) {
    const i64 at = column + j * gap < end ? column + j * gap : column;
    b[j] = p.b + at * p.bn;
    if constexpr (QUANTISED) {
      zero[j] = p.zero[at];
      scale[j] = p.scale[at];
    }
  }

  V sums[MR][NC] = {};
  const auto add_terms = [&](i64 k, i64 count) LAMBDA {
    V left[MR];
    UNROLLED for (int i = 0; i < MR; ++i) left[i] = v::load<V>(a + i * am + k, count);
    UNROLLED for (int j = 0; j < NC; ++j) {
      V right = v::load<V>(b[j] + k, count);
      if constexpr (QUANTISED) right = (right - zero[j]) * scale[j];
      // A lane past the end must add 0, even where the scale is infinite.
      if (QUANTISED && count < LANES<T>) right = v::choose(v::below<LANES<T>>(count), right, V{});
      __builtin_prefetch((const char*)(b[j] + k) + AHEAD_BYTES, 0, 2);
      UNROLLED for (int i = 0; i < MR; ++i) sums[i][j] = v::fma(left[i], right, sums[i][j]);
    }
  };
  i64 k = 0;
  for (; k + LANES<T> <= length; k += LANES<T>) add_terms(k, LANES<T>);
  if (k < length) add_terms(k, length - k);

  UNROLLED for (int j = 0; j < NC; ++j)
    if (column + j * gap < end)
      UNROLLED for (int i = 0; i < MR; ++i)
        p.c[(row + i) * p.cm + column + j * gap] = v::across(sums[i][j], [](auto x, auto y) LAMBDA { return x + y; });
}

// The kernel for an a and a b that are both contiguous along k. One row takes 8 columns at a time, and more take 4.
template <int, bool ONE_ROW, bool, class T, class B, bool QUANTISED>
void dots(const Operands<T, B, QUANTISED>& p, i64 from, i64 to, bool) {
  if (ONE_ROW || p.m == 1) {
    const i64 gap = (to - from + 7) / 8;
    for (i64 column = from; column < from + gap; ++column) dots_tile<1, 8>(p, 0, column, gap, to);
  } else if constexpr (!ONE_ROW) {
    constexpr int MR = REGISTERS == 32 ? 4 : 3;
    constexpr i64 CACHED = 1 << 16;  // elements of a that stay in L2 while all of b goes by
    const i64 block_rows = (CACHED / (p.k + 1) / MR + 1) * MR;
    const i64 gap = (to - from + 3) / 4;
    for (i64 start = 0; start < p.m; start += block_rows) {
      const i64 end = start + block_rows < p.m ? start + block_rows : p.m;
      for (i64 column = from; column < from + gap; ++column) {
        i64 row = start;
        for (; row + MR <= end; row += MR) dots_tile<MR, 4>(p, row, column, gap, to);
        if (row + 2 <= end) {
          dots_tile<2, 4>(p, row, column, gap, to);
          row += 2;
        }
        if (row < end) dots_tile<1, 4>(p, row, column, gap, to);
      }
    }
  }
}

// The kernel for a b that is contiguous along k, and many rows. It computes the transpose of c, as b' * a'.
// Only a and c, which are the smaller, need transposing for that. Vectors run along m, and b takes the place of a
// tile's left operand, which is read an element at a time where it lies.
template <int, bool, bool> void turned(const Operands<float, float, false>& full, i64 from, i64 to, bool) {
  constexpr int NV = REGISTERS == 32 ? 4 : 2;
  constexpr i64 WIDTH = NV * LANES<float>;
  constexpr i64 COLUMNS = 768;  // of c at a time. Their transpose takes up to 192 KiB of the stack.
  alignas(64) float a[BLOCK_DEPTH * WIDTH] = {}, c[COLUMNS * WIDTH];  // both transposed
  for (i64 column = from; column < to; column += COLUMNS) {
    for (i64 row = 0; row < full.m; row += WIDTH) {
      const i64 m = full.m - row < WIDTH ? full.m - row : WIDTH;
      const i64 n = to - column < COLUMNS ? to - column : COLUMNS;
      for (i64 k = 0; k < full.k || k == 0; k += BLOCK_DEPTH) {
        Operands<float, float, false> p{
            nullptr, full.bn, 1,  // the left operand, whose address follows
            a, WIDTH, 1,          // the right operand
            c, WIDTH,             // the result
            n, WIDTH, full.k - k < BLOCK_DEPTH ? full.k - k : BLOCK_DEPTH};
        p.a = full.b + column * full.bn + k;
        p.accumulates = k != 0;
        v::turn(a, WIDTH, full.a + row * full.am + k, full.am, m, p.k);
        for (i64 first = 0; first < n; first += TILE_ROWS) {
          // Prefetch the first four cache lines of each run of b that the next tile reads.
          for (i64 i = first + TILE_ROWS; i < first + 2 * TILE_ROWS; ++i)
            for (i64 at = 0; at < 64; at += 16) __builtin_prefetch(p.a + i * p.am + at);
          if (2 * m > WIDTH) panel_rows<NV, false, 0>(p, first, n - first);
          else panel_rows<NV / 2, false, 0>(p, first, n - first);
        }
      }
      v::turn(full.c + row * full.cm + column, full.cm, c, WIDTH, n, m);
    }
  }
}
}  // namespace product
