// Matrices side by side. The output is written in order, a window of it at a time.
#include "parts.h"

enum {
  THIN = 2 * LINE,    // Narrower pieces move input by input, and wider ones row by row.
  BUFFER = 64 << 10,  // the most that a window may hold
  MOST_SPANS = 256,
  MOST_LINES = 2 * BUFFER / LINE,
  LIBRARY_BYTES = 8 << 20,  // The C library's copy is tuned for such a piece, and streams too.
};

struct Span {
  uintptr_t start;
  int64_t bytes;
};

struct Join {
  const struct Group *groups, *end;
  const void* const* srcs;
  int64_t inputs, pitch;
  int64_t window;  // in bytes for wide pieces, and in rows for thin ones
  bool streams;
  char* dst;
};

struct Scratch {
  char waiting[LINE], buffer[BUFFER + LINE];
  struct Span spans[2][MOST_SPANS];
  int64_t lines[MOST_LINES];
  struct Outlet outlet;
};

static struct Scratch* new_scratch(void) {
  struct Scratch* s = aligned_alloc(LINE, ceil_div(sizeof *s, LINE) * LINE);
  if (s) s->outlet = (struct Outlet){s->waiting}, memset(s->lines, 0, sizeof s->lines);
  return s;
}

static int64_t add_lines(struct Scratch* s, int64_t count, struct Span span) {
  for (uintptr_t at = span.start & -LINE; at < span.start + span.bytes && count < MOST_LINES; at += LINE)
    s->lines[count++] = at;
  return count;
}

static void pour_run(struct Scratch* s, const char* from, char* to, int64_t bytes, int64_t lines) {
  static const int64_t place = 0;
  pour(&s->outlet, &(struct Runs){1, bytes, 0, &place}, from, to, (struct Ahead){0, s->lines, lines});
}

// A place in the output, as a place in an input.
struct Cursor {
  const struct Group* group;
  const void* const* src;
  int64_t left, row, offset;  // `left` counts the group's inputs from this one on.
};

static struct Cursor seek(const struct Join* j, int64_t at) {
  struct Cursor c = {j->groups, j->srcs, 0, 0, 0};
  if (at) c.row = at / j->pitch, at %= j->pitch;
  for (; at >= c.group->count * c.group->bytes; c.group++)
    at -= c.group->count * c.group->bytes, c.src += c.group->count;
  c.left = c.group->count;
  if (at) c.src += at / c.group->bytes, c.left -= at / c.group->bytes, c.offset = at % c.group->bytes;
  return c;
}

// The next bytes, up to `most`, that lie together in one input.
INLINE struct Span advance(const struct Join* j, struct Cursor* c, int64_t most) {
  const struct Span span = {(uintptr_t)*c->src + c->row * c->group->pitch + c->offset,
                            MIN(c->group->bytes - c->offset, most)};
  if ((c->offset += span.bytes) < c->group->bytes) return span;
  c->offset = 0, c->src++;
  if (--c->left) return span;
  if (++c->group == j->end) c->group = j->groups, c->src = j->srcs, c->row++;
  c->left = c->group->count;
  return span;
}

static bool copy_bytes(const void* job, int64_t first, int64_t last) {
  const struct Join* j = job;
  for (struct Cursor c = seek(j, first); first < last;) {
    const struct Span span = advance(j, &c, last - first);
    memcpy(j->dst + first, (const void*)span.start, span.bytes);
    first += span.bytes;
  }
  return true;
}

static bool stream_bytes(const void* job, int64_t first, int64_t last) {
  const struct Join* j = job;
  struct Scratch* s = new_scratch();
  if (!s) return false;
  struct Cursor c = seek(j, first);
  // Each turn lists the next window's spans, to be fetched while this window is written.
  for (int64_t listed = first, count = 0, turn = 0; first < last; turn ^= 1) {
    const struct Span* now = s->spans[turn];
    struct Span *next = s->spans[!turn], *end = next;
    char* to = j->dst + first;
    const int64_t bytes = listed - first, rest = MIN(c.group->bytes - c.offset, last - listed);
    const int64_t stop = MIN(listed + j->window - (int64_t)((uintptr_t)(j->dst + listed) % LINE), last);
    int64_t lines = 0;
    if (rest >= LIBRARY_BYTES) *end++ = advance(j, &c, rest), listed += rest;
    for (; listed < stop && end < next + MOST_SPANS; listed += end++->bytes) {
      *end = advance(j, &c, stop - listed);
      lines = add_lines(s, lines, *end);
    }
    if (bytes >= LIBRARY_BYTES) {
      memcpy(to, (const void*)now->start, bytes);
    } else if (count == 1 && ((uintptr_t)to | bytes) % LINE == 0) {
      pour_run(s, (const char*)now->start, to, bytes, lines);
    } else {
      for (int64_t i = 0, at = 0; i < count; at += now[i++].bytes)
        memcpy(s->buffer + at, (const void*)now[i].start, now[i].bytes);
      pour_run(s, s->buffer, to, bytes, lines);
    }
    first += bytes, count = end - next;
  }
  drain(&s->outlet), free(s);
  return true;
}

// Fills `rows` rows at `to`. To the kernels, a group's inputs are the rows of a pane.
static void fill_rows(const struct Join* j, int64_t row, int64_t rows, char* to, const int64_t* columns) {
  const void* const* src = j->srcs;
  for (const struct Group* g = j->groups; g < j->end; src += g->count, to += g->count * g->bytes, g++) {
    struct Pane pane = {g->bytes, g->count, {rows, g->pitch, j->pitch}, {1}, (const int64_t*)src, columns};
    const bool dense = g->pitch == g->bytes, alone = g->count > 1 && g->count * g->bytes == j->pitch;
    if (dense && alone && j->pitch < LANE && !(g->bytes & (g->bytes - 1)) && rows * g->bytes >= 2 * LANE) {
      kernels()->interleave(&pane, row * g->pitch, to);
    } else if (g->count >= 4) {
      for (int64_t done = 0; done < rows; done += LINE) {
        pane.along.extent = MIN(rows - done, LINE);
        Kernel* kernel = dense ? squares_for(g->bytes, g->count, pane.along.extent) : NULL;
        (kernel ? kernel : kernels()->items)(&pane, (row + done) * g->pitch, to + done * j->pitch);
      }
    } else {
      for (int64_t i = 0; i < g->count; i++)
        kernels()->line(&pane, (uintptr_t)src[i] + row * g->pitch, to + i * g->bytes);
    }
  }
}

static bool join_rows(const void* job, int64_t first, int64_t last) {
  const struct Join* j = job;
  int64_t columns[LINE];
  for (int64_t i = 0; i < MIN(last - first, LINE); i++) columns[i] = i * j->pitch;
  struct Scratch* s = j->streams ? new_scratch() : NULL;
  if (j->streams && !s) return false;
  for (int64_t row = first, rows; row < last; row += rows) {
    rows = MIN(j->window, last - row);
    char* to = j->dst + row * j->pitch;
    fill_rows(j, row, rows, s ? s->buffer : to, columns);
    if (!s) continue;
    int64_t lines = 0;
    const void* const* src = j->srcs;
    for (const struct Group* g = j->groups; g < j->end; src += g++->count)
      for (int64_t i = 0; i < g->count && g->pitch > 0 && g->pitch < g->bytes + LINE; i++)
        lines = add_lines(s, lines, (struct Span){(uintptr_t)src[i] + (row + rows) * g->pitch, rows * g->pitch});
    pour_run(s, s->buffer, to, rows * j->pitch, lines);
  }
  if (s) drain(&s->outlet), free(s);
  return true;
}

bool ortgpu_join(const struct Group* groups, size_t count, size_t height, const void* const* srcs, void* dst,
                 int threads) {
  struct Join j = {groups, groups + count, srcs, .window = ortgpu_settings.tile_bytes / 2, .dst = dst};
  for (const struct Group* g = groups; g < j.end; g++) j.inputs += g->count, j.pitch += g->count * g->bytes;
  const size_t bytes = height * j.pitch;
  if (!bytes) return true;
  j.streams = long_runs_stream(dst, bytes);
  if (j.pitch >= THIN * j.inputs) return share(j.streams ? stream_bytes : copy_bytes, &j, bytes, bytes, threads);
  j.window = ceil_div(j.window, 2 * LANE * j.pitch) * 2 * LANE;
  j.streams &= j.window * j.pitch <= BUFFER;
  return share(join_rows, &j, height, bytes, threads);
}

bool ortgpu_stack(const void* const* srcs, size_t count, size_t bytes, void* dst, int threads) {
  return ortgpu_join(&(struct Group){count, bytes, 0}, 1, 1, srcs, dst, threads);
}
