// The kernels, written once for vectors of LANES times 16 bytes. Each instruction set's file
// includes this, after it has defined `Vector`, TARGET, `load_lanes`, `store_lanes` and `put`.
#define PART INLINE TARGET
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif
#define BATCH(p) for (int64_t n_ = (p).batch.extent; n_--; src += (p).batch.src, dst += (p).batch.dst)

enum { BYTES = sizeof(Vector) };

PART Vector load(uintptr_t from) {
  Vector v;
  memcpy(&v, (const void*)from, BYTES);
  return v;
}

PART void store(char* to, Vector v) { memcpy(to, &v, BYTES); }

// The last block of a loop steps back to end where the loop does, so that none is partial.
#define BLOCKS(i, end, step) for (int64_t n##i = 0, i; i = MIN(n##i, (end) - (step)), n##i < (end); n##i += (step))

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

static TARGET Kernel items;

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

// Copies an item as one or two words of a constant size, or as many if `word` is a LINE.
PART void copy(char* to, uintptr_t from, int64_t item, int word) {
  if (word == LINE && item > 16 * LINE) return (void)memcpy(to, (const void*)from, item);
  if (word == LINE) {
    BLOCKS(i, item, BYTES) store(to + i, load(from + i));
    return;
  }
  memcpy(to, (const void*)from, word);
  if (item != word) memcpy(to + item - word, (const void*)(from + item - word), word);
}

#define BY_SIZE(kernel)                                                 \
  switch (p->item) {                                                    \
    case 1: return kernel(*p, src, dst, 1, 1);                          \
    case 2: return kernel(*p, src, dst, 2, 2);                          \
    case 3: return kernel(*p, src, dst, 3, 2);                          \
    case 4: return kernel(*p, src, dst, 4, 4);                          \
    case 5 ... 7: return kernel(*p, src, dst, p->item, 4);              \
    case 8: return kernel(*p, src, dst, 8, 8);                          \
    case 9 ... 15: return kernel(*p, src, dst, p->item, 8);             \
    case 16: return kernel(*p, src, dst, 16, 16);                       \
    case 17 ... 31: return kernel(*p, src, dst, p->item, 16);           \
    case 32: return kernel(*p, src, dst, 32, 16);                       \
    case LINE: return kernel(*p, src, dst, LINE, LINE);                 \
    default: return kernel(*p, src, dst, p->item, LINE);                \
  }

// `tall` rows at a time. An item of an odd size moves as one longer word, where what that reads is
// the next column's, and what it spoils is written next.
PART void some_items(const struct Pane p, uintptr_t src, char* dst, int64_t item, int word, int tall) {
  const int64_t wide = word < item && item < 2 * word && word < LINE && p.along.src == item ? p.along.extent - 1 : 0;
  BATCH(p) BLOCKS(r, p.rows, tall) {
    uintptr_t row[8];
    UNROLLED for (int i = 0; i < tall; i++) row[i] = src + p.row[r + i];
    int64_t c = 0, at = 0;
    for (; c < wide; c++, at += item) {
      char* to = dst + r * item + p.column[c];
      UNROLLED for (int i = 0; i < tall - 1; i++) memcpy(to + i * item, (const void*)(row[i] + at), 2 * word);
      copy(to + (tall - 1) * item, row[tall - 1] + at, item, word);
    }
    for (; c < p.along.extent; c++, at += p.along.src) {
      char* to = dst + r * item + p.column[c];
      UNROLLED for (int i = 0; i < tall; i++) copy(to + i * item, row[i] + at, item, word);
    }
  }
}

PART void items_of(const struct Pane p, uintptr_t src, char* dst, int64_t item, int word) {
  if (word <= 4 && p.rows >= 16) some_items(p, src, dst, item, word, 8);
  else some_items(p, src, dst, item, word, 4);
}
static TARGET void items(const struct Pane* p, uintptr_t src, char* dst) { BY_SIZE(items_of) }

// The compiler makes vector code of these. A long line's stores are aligned first.
#define STEPPING(type, step)                                                                   \
  if (word == sizeof(type) && p.along.src == (step) * word) {                                  \
    typedef type __attribute__((aligned(1), may_alias)) Item;                                  \
    BATCH(p) {                                                                                 \
      const Item* restrict from = (const Item*)src;                                            \
      Item *restrict to = (Item*)dst, first = *from;                                           \
      int64_t i = 0;                                                                           \
      for (; p.along.extent > 8 * BYTES && i * word < (int64_t)(-(uintptr_t)dst % BYTES); i++) to[i] = from[i * (step)]; \
      for (; i < p.along.extent; i++) to[i] = (step) ? from[i * (step)] : first;               \
    }                                                                                          \
    return;                                                                                    \
  }
#define STEPS(type) STEPPING(type, 0) STEPPING(type, -1) STEPPING(type, 2)

PART void each_item(const struct Pane p, uintptr_t src, char* dst, int64_t item, int word, int64_t step) {
  const int each = word < LANE ? 4 : 1;
  BATCH(p) {
    uintptr_t from = src;
    char* to = dst;
    _Pragma("GCC unroll 2") for (int64_t left = p.along.extent / each; left--; from += each * p.along.src, to += each * step)
      UNROLLED for (int k = 0; k < each; k++) {
        copy(to + k * step, from + k * p.along.src, item, word);
        __asm__("" ::: "memory");  // Gathering them into a vector would be slower.
      }
    for (int64_t left = p.along.extent % each; left--; from += p.along.src, to += step) copy(to, from, item, word);
  }
}

PART void line_of(const struct Pane p, uintptr_t src, char* dst, int64_t item, int word) {
  if (!__builtin_constant_p(item) || item != word || word > LANE || p.along.dst != item) return each_item(p, src, dst, item, word, p.along.dst);
  if (p.along.extent * item >= BYTES) {
    STEPS(uint8_t) STEPS(uint16_t) STEPS(uint32_t) STEPS(uint64_t)
  }
  each_item(p, src, dst, item, word, item);
}
static TARGET void line(const struct Pane* p, uintptr_t src, char* dst) { BY_SIZE(line_of) }

// Streams each run's whole lines, and keeps the rest of its last in `waiting`. If the runs are
// `joined` to the ones before, what waits completes their first. Each line that goes out asks for
// one to come in, which keeps both directions busy.
PART void stream_runs(const struct Runs runs, const char* buffer, char* dst, bool joined, char* waiting, const struct Ahead ahead) {
  static const int64_t masks[2 * LINE / 8] = {-1, -1, -1, -1, -1, -1, -1, -1};
  const int64_t* line = ahead.lines;
  for (const int64_t *place = runs.places, *last = place + runs.count; place < last; place++, buffer += runs.pitch, waiting += LINE) {
    const uintptr_t start = (uintptr_t)dst + *place, past = start % LINE;
    char* to = (char*)(start - past);
    uintptr_t from = (uintptr_t)buffer - past;
    int64_t left = runs.bytes + past;
    if (past) {
      if (joined && __builtin_expect(left < LINE, 0)) {
        for (int64_t i = 0; i < runs.bytes; i++) waiting[past + i] = buffer[i];  // A call would spill registers.
        continue;
      }
      if (joined) {
        PREFETCH(ahead.src + *line++);
        UNROLLED for (int i = 0; i < LINE; i += BYTES) {
          const Vector earlier = load((uintptr_t)masks + LINE - past + i);
          put(to + i, (load((uintptr_t)waiting + i) & earlier) | (load(from + i) & ~earlier));
        }
      }
      from += LINE, to += LINE, left -= LINE;
    }
    for (; left >= LINE; from += LINE, to += LINE, left -= LINE) {
      PREFETCH(ahead.src + *line++);
      UNROLLED for (int i = 0; i < LINE; i += BYTES) put(to + i, load(from + i));
    }
    if (left) UNROLLED for (int i = 0; i < LINE; i += BYTES) store(waiting + i, load(from + i));
  }
  while (line < ahead.lines + ahead.count) PREFETCH(ahead.src + *line++);
}

static TARGET void stream(const struct Runs* runs, const char* buffer, char* dst, bool joined, char* waiting, const struct Ahead* ahead) {
  if (joined) stream_runs(*runs, buffer, dst, true, waiting, *ahead);
  else stream_runs(*runs, buffer, dst, false, waiting, *ahead);
}
