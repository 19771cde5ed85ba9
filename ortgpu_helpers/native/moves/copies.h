// The kernels that copy items one by one, or whole cache lines. A part of kernels.h.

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
      const int64_t head = p.along.extent > 8 * BYTES ? -(uintptr_t)dst % BYTES / word : 0;    \
      for (; i < head; i++) to[i] = from[i * (step)];                                          \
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
#pragma GCC unroll 2
    for (int64_t left = p.along.extent / each; left--; from += each * p.along.src, to += each * step)
      UNROLLED for (int k = 0; k < each; k++) {
        copy(to + k * step, from + k * p.along.src, item, word);
        __asm__("" ::: "memory");  // Gathering them into a vector would be slower.
      }
    for (int64_t left = p.along.extent % each; left--; from += p.along.src, to += step) copy(to, from, item, word);
  }
}

PART void line_of(const struct Pane p, uintptr_t src, char* dst, int64_t item, int word) {
  if (!__builtin_constant_p(item) || item != word || word > LANE || p.along.dst != item)
    return each_item(p, src, dst, item, word, p.along.dst);
  if (p.along.extent * item >= BYTES) {
    STEPS(uint8_t) STEPS(uint16_t) STEPS(uint32_t) STEPS(uint64_t)
  }
  each_item(p, src, dst, item, word, item);
}
static TARGET void line(const struct Pane* p, uintptr_t src, char* dst) { BY_SIZE(line_of) }

// Streams each run's whole lines, and keeps the rest of its last in `waiting`. If the runs are
// `joined` to the ones before, what waits completes their first. Each line that goes out asks for
// one to come in, which keeps both directions busy.
PART void stream_runs(const struct Runs runs, const char* buffer, char* dst, bool joined, char* waiting,
                      const struct Ahead ahead) {
  static const int64_t masks[2 * LINE / 8] = {-1, -1, -1, -1, -1, -1, -1, -1};
  const int64_t* line = ahead.lines;
  const int64_t *place = runs.places, *last = place + runs.count;
  for (; place < last; place++, buffer += runs.pitch, waiting += LINE) {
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

static TARGET void stream(const struct Runs* runs, const char* buffer, char* dst, bool joined, char* waiting,
                          const struct Ahead* ahead) {
  if (joined) stream_runs(*runs, buffer, dst, true, waiting, *ahead);
  else stream_runs(*runs, buffer, dst, false, waiting, *ahead);
}
