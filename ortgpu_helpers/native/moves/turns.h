// The kernels that turn matrices in vector registers. A part of kernels.h.

// Shuffles of two vectors, lane by lane. A lane has n items.
#define ZIP(i, n, half) ((i) % 2 * LANES * n + (i) / n * n + half * n / 2 + (i) % n / 2)
#define UNZIP(i, n, odd) (((i) % n * 2 + odd) / n * LANES * n + (i) / n * n + ((i) * 2 + odd) % n)
#define EACH2(F, i, ...) F(i, __VA_ARGS__), F(i + 1, __VA_ARGS__)
#define EACH4(F, i, ...) EACH2(F, i, __VA_ARGS__), EACH2(F, i + 2, __VA_ARGS__)
#define EACH8(F, i, ...) EACH4(F, i, __VA_ARGS__), EACH4(F, i + 4, __VA_ARGS__)
#define EACH16(F, i, ...) EACH8(F, i, __VA_ARGS__), EACH8(F, i + 8, __VA_ARGS__)
#if LANES == 1
#define INDICES(F, n, k) EACH##n(F, 0, n, k)
#else
#define INDICES(F, n, k) EACH##n(F, 0, n, k), EACH##n(F, n, n, k)
#endif
#ifdef __clang__
#define SHUFFLE(...) (Vector) __builtin_shufflevector((Items)a, (Items)b, __VA_ARGS__)
#else
#define SHUFFLE(...) (Vector) __builtin_shuffle((Items)a, (Items)b, (Items){__VA_ARGS__})
#endif
#define PAIR(type, n)                                                     \
  if (item == sizeof(type)) {                                             \
    typedef type Items __attribute__((vector_size(BYTES)));               \
    *x = zip ? SHUFFLE(INDICES(ZIP, n, 0)) : SHUFFLE(INDICES(UNZIP, n, 0)); \
    *y = zip ? SHUFFLE(INDICES(ZIP, n, 1)) : SHUFFLE(INDICES(UNZIP, n, 1)); \
  }

PART void pair(Vector a, Vector b, Vector* x, Vector* y, int item, bool zip) {
  PAIR(uint8_t, 16) PAIR(uint16_t, 8) PAIR(uint32_t, 4) PAIR(uint64_t, 2)
}

// Turns the matrix that an even `count` of vectors holds in each lane. A perfect shuffle doubles
// each item's place, modulo the last, so log2(rows) of them turn it, and so do log2(columns) of
// their inverses. One of the two must be a power of two.
PART void turn(Vector* v, int count, int item, int rows) {
  const int columns = count * LANE / item / rows, half = count / 2;
  const bool zip = !(rows & (rows - 1)) && (rows <= 2 * columns || columns & (columns - 1));
  const int rounds = __builtin_ctz(zip ? rows : columns);
  UNROLLED for (int round = 0; round < rounds; round++) {
    Vector t[2 * LANE];
    UNROLLED for (int i = 0; i < half; i++) {
      if (zip) pair(v[i], v[i + half], &t[2 * i], &t[2 * i + 1], item, true);
      else pair(v[2 * i], v[2 * i + 1], &t[i], &t[i + half], item, false);
    }
    UNROLLED for (int i = 0; i < count; i++) v[i] = t[i];
  }
}

PART void square(uintptr_t src, const int64_t* row, char* dst, const int64_t* column, int item, int64_t columns) {
  const int side = LANE / item;
  Vector v[LANE];
  UNROLLED for (int i = 0; i < side; i++) v[i] = load_lanes(src + row[i], src + row[i + (LANES - 1) * side]);
  turn(v, side, item, side);
  UNROLLED for (int i = 0; i < side; i++) if (i < columns) store(dst + column[i], v[i]);
}

PART void squares_of(const struct Pane p, uintptr_t src, char* dst, int item) {
  const int side = LANE / item;
  int64_t held[BYTES];  // in registers, as far as they go
  if (item < 8 && p.along.extent < side) {  // Each row is read on into what follows it.
    BATCH(p) {
      if (src + p.reach + LANE > p.end) items(&(struct Pane){item, p.rows, p.along, {1}, p.row, p.column}, src, dst);
      else BLOCKS(r, p.rows, LANES * side) square(src, p.row + r, dst + r * item, p.column, item, p.along.extent);
    }
  } else if (p.downwards) {
    BATCH(p) BLOCKS(c, p.along.extent, side) {
      UNROLLED for (int i = 0; i < side; i++) held[i] = p.column[c + i];
      BLOCKS(r, p.rows, LANES * side) square(src + c * item, p.row + r, dst + r * item, held, item, side);
    }
  } else {
    BATCH(p) BLOCKS(r, p.rows, LANES * side) {
      UNROLLED for (int i = 0; i < LANES * side; i++) held[i] = p.row[r + i];
      BLOCKS(c, p.along.extent, side) square(src + c * item, held, dst + r * item, p.column + c, item, side);
    }
  }
}

static TARGET void squares(const struct Pane* p, uintptr_t src, char* dst) {
  switch (p->item) {
    case 1: return squares_of(*p, src, dst, 1);
    case 2: return squares_of(*p, src, dst, 2);
    case 4: return squares_of(*p, src, dst, 4);
    case 8: return squares_of(*p, src, dst, 8);
  }
}

// Between `k` planes and one run that takes an item from each in turn.
PART void skinny(const struct Pane p, uintptr_t src, char* dst, int item, int k, bool joins) {
  const int each = 1 + k % 2, step = each * LANE / item;  // An odd `k` takes two vectors a plane.
  const int64_t length = joins ? p.along.extent : p.rows;
  int64_t plane[LANE];
  UNROLLED for (int i = 0; i < k; i++) plane[i] = (joins ? p.row : p.column)[i];
  BATCH(p) for (int64_t at = 0; at < length; at += LANES * step) {
    const int64_t a = MIN(at, length - step) * item, b = MIN(at + step, length - step) * item;
    Vector v[2 * LANE];
    UNROLLED for (int i = 0; i < k * each; i++) {
      const uintptr_t from = src + (joins ? plane[i / each] + i % each * LANE : i * LANE);
      v[i] = load_lanes(from + (joins ? a : a * k), from + (joins ? b : b * k));
    }
    turn(v, k * each, item, joins ? k : step);
    UNROLLED for (int i = 0; i < k * each; i++) {
      char* to = dst + (joins ? i * LANE : plane[i / each] + i % each * LANE);
      store_lanes(to + (joins ? a * k : a), to + (joins ? b * k : b), v[i]);
    }
  }
}

#define SKINNY(item, k) case item * LANE + k: return skinny(*p, src, dst, item, k, joins);
#define TO3(item) SKINNY(item, 2) SKINNY(item, 3)
#define TO7(item) TO3(item) SKINNY(item, 4) SKINNY(item, 5) SKINNY(item, 6) SKINNY(item, 7)
PART void any_skinny(const struct Pane* p, uintptr_t src, char* dst, bool joins) {
  switch (p->item * LANE + (joins ? p->rows : p->along.extent)) {
    TO3(4) TO7(2) TO7(1) SKINNY(1, 8) SKINNY(1, 9) SKINNY(1, 10) SKINNY(1, 11) SKINNY(1, 12)
    SKINNY(1, 13) SKINNY(1, 14) SKINNY(1, 15)
  }
}
static TARGET void interleave(const struct Pane* p, uintptr_t src, char* dst) { any_skinny(p, src, dst, true); }
static TARGET void deinterleave(const struct Pane* p, uintptr_t src, char* dst) { any_skinny(p, src, dst, false); }
