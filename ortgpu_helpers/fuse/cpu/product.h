// Matrix products, c[m][n] = sum of a[m][k] * b[k][n], in tiles that stay in registers.
//
// However the rows and columns are shared among threads, each sum is taken in one order.
namespace product {
#define UNROLLED _Pragma("GCC unroll 8")
#if defined __AVX512F__ || defined __aarch64__
constexpr int REGISTERS = 32;
#else
constexpr int REGISTERS = 16;
#endif
constexpr int ROWS = REGISTERS == 32 && VECTOR_BYTES == 16 ? 5 : 6;  // of a tile
constexpr i64 DEPTH = 256;  // of a block that is packed on the way
template <class T> using Wide = vec<T, VECTOR_BYTES / sizeof(T)>;
template <class T> constexpr i64 LANES = VECTOR_BYTES / sizeof(T);

template <class T, class B, bool CODED> struct Operands {
  const T* a; i64 am, ak;  // strides, in elements
  const B* b; i64 bk, bn;
  T* c; i64 cm;
  i64 m, n, k;
  const T *zero = nullptr, *scale = nullptr;  // for each column. If b is CODED, it stands for (b - zero) * scale.
  const char* soon = nullptr; i64 soon_k = 0, soon_m = 0;  // what to prefetch, and its strides in bytes
  bool adds = false;  // to what c holds
};

// MR rows of c, by NV vectors of columns. For each k, it prefetches so many LINES.
template <int MR, int NV, int LINES, class T, class B, bool CODED> OUT_OF_LINE void tile(const Operands<T, B, CODED>& p, i64 row, i64 column) {
  using V = Wide<T>;
  const T* a = p.a + row * p.am;
  const B* b = p.b + column;
  T* const c = p.c + row * p.cm + column;
  const char* soon = p.soon + row * p.soon_m;
  const i64 am = p.am, ak = p.ak, bk = p.bk, cm = p.cm, n = p.n - column, soon_k = p.soon_k;
  V sums[MR][NV] = {};
  T spare[MR][NV * LANES<T>];  // stands for c at a ragged edge
  const bool whole = n >= NV * LANES<T>;
  T* const to = whole ? c : spare[0];
  const i64 pitch = whole ? cm : NV * LANES<T>;
  if (p.adds) {
    if (!whole) for (int i = 0; i < MR; ++i) __builtin_memcpy(spare[i], c + i * cm, n * sizeof(T));
    UNROLLED for (int i = 0; i < MR; ++i) UNROLLED for (int j = 0; j < NV; ++j) sums[i][j] = v::load<V>(to + i * pitch + j * LANES<T>);
  }
  V zero[NV], scale[NV];
  if constexpr (CODED) UNROLLED for (int j = 0; j < NV; ++j) {
    const i64 at = column + j * LANES<T>;
    zero[j] = v::load<V>(p.zero + at, p.n - at), scale[j] = v::load<V>(p.scale + at, p.n - at);
  }
  _Pragma("GCC unroll 2") for (i64 k = p.k; k; --k, a += ak, b += bk, soon += soon_k) {
    V right[NV];
    UNROLLED for (int j = 0; j < NV; ++j) right[j] = v::load<V>(b + j * LANES<T>);
    if constexpr (CODED) UNROLLED for (int j = 0; j < NV; ++j) right[j] = (right[j] - zero[j]) * scale[j];
    UNROLLED for (int line = 0; line < LINES; ++line) __builtin_prefetch(soon + 64 * line, 0, 2);
    UNROLLED for (int i = 0; i < MR; ++i) {
      const V left = v::splat<V>(a[i * am]);
      UNROLLED for (int j = 0; j < NV; ++j) sums[i][j] = v::fma(left, right[j], sums[i][j]);
    }
  }
  UNROLLED for (int i = 0; i < MR; ++i) UNROLLED for (int j = 0; j < NV; ++j) v::store(to + i * pitch + j * LANES<T>, sums[i][j]);
  if (!whole) for (int i = 0; i < MR; ++i) __builtin_memcpy(c + i * cm, spare[i], n * sizeof(T));
}

// All rows of one panel, which is NV vectors wide. ONE promises that there is only one row.
template <int NV, bool ONE, int LINES, int MR = ONE ? 1 : ROWS, class T, class B, bool CODED> FUNCTION void rows(const Operands<T, B, CODED>& p, i64 row, i64 count) {
  if constexpr (MR > 1) if (count < MR) return rows<NV, ONE, LINES, MR - 1>(p, row, count);
  constexpr int PART = MR * NV + (MR > 2 ? NV : 0) < REGISTERS ? NV : (NV + 1) / 2;
  for (i64 column = 0; column < NV * LANES<T> && column < p.n; column += PART * LANES<T>) tile<MR, PART, LINES>(p, row, column);
}
template <int NV, bool ONE, int LINES, class T, class B, bool CODED> FUNCTION void panel(const Operands<T, B, CODED>& p) {
  if (p.m <= ROWS) return p.m ? rows<NV, ONE, LINES>(p, 0, p.m) : void();
  for (i64 row = 0, tiles = (p.m + ROWS - 1) / ROWS; tiles; --tiles) {
    const i64 count = (p.m - row + tiles - 1) / tiles;
    rows<NV, ONE, LINES>(p, row, count);
    row += count;
  }
}

// b is laid out as panels, [n / width][k][width]. Going `backwards` in every other step finds the
// panels that the last step left in the cache. If they are FAR, each fetches the next meanwhile.
template <int NV, bool ONE, bool FAR, class T, class B, bool CODED> void packed(const Operands<T, B, CODED>& whole, i64 from, i64 to, bool backwards) {
  constexpr i64 WIDTH = NV * LANES<T>, BYTES = WIDTH * sizeof(B);
  Operands<T, B, CODED> p = whole;
  p.bk = WIDTH;
  if (FAR && p.m) p.soon_m = BYTES * p.k / p.m, p.soon_k = (BYTES * ROWS + p.m - 1) / p.m;
  const i64 count = (to - from + WIDTH - 1) / WIDTH;
  for (i64 j = 0; j < count; ++j) {
    const i64 column = from + (backwards ? count - 1 - j : j) * WIDTH;
    p.b = whole.b + column * p.k, p.c = whole.c + column, p.n = whole.n - column;
    if constexpr (CODED) p.zero = whole.zero + column, p.scale = whole.scale + column;
    p.soon = (const char*)(p.b + (backwards ? -WIDTH : WIDTH) * p.k);
    panel<NV, ONE, FAR ? (BYTES + 127) / 128 : 0>(p);
  }
}

// b is used where it lies. A few rows stream through it, reading 16 of its rows side by side, which
// gets more from memory than one run does. MANY rows are worth packing it, block by block.
template <int NV, bool ONE, bool MANY, class T, class B, bool CODED> void in_place(const Operands<T, B, CODED>& whole, i64 from, i64 to, bool) {
  constexpr i64 WIDTH = NV * LANES<T>, BYTES = WIDTH * sizeof(B);
  alignas(64) B block[DEPTH * WIDTH];
  const bool streams = !MANY && whole.bn == 1;
  const i64 depth = streams && whole.k * whole.bk > 1 << 16 ? 16 : DEPTH, most = streams ? 4096 : 512;
  Operands<T, B, CODED> p = whole;
  p.soon_k = whole.bk * sizeof(B), p.soon_m = MANY ? BYTES / (p.m + 1) + 1 : 0;
  for (i64 start = from, end; end = start + most < to ? start + most : to, start < to; start = end)
    for (i64 k = 0; k < whole.k || !k; k += depth) {
      p.a = whole.a + k * whole.ak, p.k = whole.k - k < depth ? whole.k - k : depth, p.adds = k;
      for (i64 column = start; column < end; column += WIDTH) {
        const B* const b = whole.b + k * whole.bk + column * whole.bn;
        p.b = b, p.bk = whole.bk, p.c = whole.c + column, p.n = whole.n - column;
        if constexpr (CODED) p.zero = whole.zero + column, p.scale = whole.scale + column;
        const i64 ahead = depth == DEPTH ? WIDTH : 512 / sizeof(B);
        p.soon = (const char*)(b + ahead * whole.bn + (column + ahead < end ? 0 : depth * whole.bk - (end - start) * whole.bn));
        if (!streams || p.n < WIDTH) {
          const i64 n = p.n < WIDTH ? p.n : WIDTH;
          for (i64 i = 0; i < p.k; ++i) {
            if (n == WIDTH && whole.bn == 1) __builtin_memcpy(block + i * WIDTH, b + i * whole.bk, BYTES);
            else for (i64 j = 0; j < WIDTH; ++j) block[i * WIDTH + j] = j < n ? b[i * whole.bk + j * whole.bn] : B{};
          }
          p.b = block, p.bk = WIDTH;
        }
        panel<NV, ONE, MANY ? 1 : (BYTES + 63) / 64>(p);
      }
    }
}

// Both operands run along k. MR rows by NC columns of dot products. The columns are `gap` apart, so
// that each reads a long run of its own.
template <int MR, int NC, class T, class B, bool CODED> OUT_OF_LINE void dots_tile(const Operands<T, B, CODED>& p, i64 row, i64 column, i64 gap, i64 end) {
  using V = Wide<T>;
  const T* const a = p.a + row * p.am;
  const B* b[NC];
  const i64 am = p.am, length = p.k;
  T zero[NC], scale[NC];
  UNROLLED for (int j = 0; j < NC; ++j) {
    const i64 at = column + j * gap < end ? column + j * gap : column;
    b[j] = p.b + at * p.bn;
    if constexpr (CODED) zero[j] = p.zero[at], scale[j] = p.scale[at];
  }
  V sums[MR][NC] = {};
  const auto step = [&](i64 k, i64 left) LAMBDA {
    V mine[MR];
    UNROLLED for (int i = 0; i < MR; ++i) mine[i] = v::load<V>(a + i * am + k, left);
    UNROLLED for (int j = 0; j < NC; ++j) {
      V right = v::load<V>(b[j] + k, left);
      if constexpr (CODED) right = (right - zero[j]) * scale[j];
      // A lane past the end must add 0, even where the scale is infinite.
      if (CODED && left < LANES<T>) right = v::choose(v::below<LANES<T>>(left), right, V{});
      __builtin_prefetch((const char*)(b[j] + k) + 1024, 0, 2);
      UNROLLED for (int i = 0; i < MR; ++i) sums[i][j] = v::fma(mine[i], right, sums[i][j]);
    }
  };
  i64 k = 0;
  for (; k + LANES<T> <= length; k += LANES<T>) step(k, LANES<T>);
  if (k < length) step(k, length - k);
  UNROLLED for (int j = 0; j < NC; ++j) if (column + j * gap < end) UNROLLED for (int i = 0; i < MR; ++i)
    p.c[(row + i) * p.cm + column + j * gap] = v::across(sums[i][j], [](auto x, auto y) LAMBDA { return x + y; });
}
template <int, bool ONE, bool, class T, class B, bool CODED> void dots(const Operands<T, B, CODED>& p, i64 from, i64 to, bool) {
  if (ONE || p.m == 1) {
    for (i64 gap = (to - from + 7) / 8, column = from; column < from + gap; ++column) dots_tile<1, 8>(p, 0, column, gap, to);
  } else if constexpr (!ONE) {
    constexpr int MR = REGISTERS == 32 ? 4 : 3;
    const i64 block = ((1 << 16) / (p.k + 1) / MR + 1) * MR, gap = (to - from + 3) / 4;  // rows of a that stay in L2
    for (i64 start = 0; start < p.m; start += block)
      for (i64 column = from, end = start + block < p.m ? start + block : p.m; column < from + gap; ++column) {
        i64 row = start;
        for (; row + MR <= end; row += MR) dots_tile<MR, 4>(p, row, column, gap, to);
        if (row + 2 <= end) dots_tile<2, 4>(p, row, column, gap, to), row += 2;
        if (row < end) dots_tile<1, 4>(p, row, column, gap, to);
      }
  }
}

// b runs along k, and there are many rows. So it is a and c that are turned, as they are the smaller:
// vectors run along m, and b is read an element at a time, where it lies.
template <int, bool, bool> void turned(const Operands<float, float, false>& whole, i64 from, i64 to, bool) {
  constexpr int NV = REGISTERS == 32 ? 4 : 2;
  constexpr i64 WIDTH = NV * LANES<float>, COLUMNS = 768;
  alignas(64) float a[DEPTH * WIDTH] = {}, c[COLUMNS * WIDTH];
  for (i64 column = from; column < to; column += COLUMNS)
    for (i64 row = 0; row < whole.m; row += WIDTH) {
      const i64 m = whole.m - row < WIDTH ? whole.m - row : WIDTH, n = to - column < COLUMNS ? to - column : COLUMNS;
      for (i64 k = 0; k < whole.k || !k; k += DEPTH) {
        Operands<float, float, false> p{nullptr, whole.bn, 1, a, WIDTH, 1, c, WIDTH, n, WIDTH, whole.k - k < DEPTH ? whole.k - k : DEPTH};
        p.a = whole.b + column * whole.bn + k, p.adds = k;
        v::turn(a, WIDTH, whole.a + row * whole.am + k, whole.am, m, p.k);
        for (i64 first = 0; first < n; first += ROWS) {
          for (i64 i = first + ROWS; i < first + 2 * ROWS; ++i)
            for (i64 at = 0; at < 64; at += 16) __builtin_prefetch(p.a + i * p.am + at);
          if (2 * m > WIDTH) rows<NV, false, 0>(p, first, n - first);
          else rows<NV / 2, false, 0>(p, first, n - first);
        }
      }
      v::turn(whole.c + row * whole.cm + column, whole.cm, c, WIDTH, n, m);
    }
}
}  // namespace product
