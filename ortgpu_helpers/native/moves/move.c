// Walks a move's panels in the output's order, and their tiles in the source's. A tile of a large
// output is put together in a buffer, and streamed out while the next one's source is fetched.
#include "parts.h"

enum { MOST_LINES = 4096 };

// What serves all tiles of one shape. At most two axes are cut, so there are at most four.
struct Shape {
  bool ready;
  struct Runs runs;
  struct Route route;
};

struct Place {
  int64_t at[RANK];
  uintptr_t src;
  char* dst;
};

struct Walker {
  const struct Tiling* t;
  size_t cuts, cut[2];       // the axes whose last tile is short
  size_t loops, loop[RANK];  // those that a panel's tiles step along
  // Each place in a panel has an outlet, which places along one run of the output share.
  int64_t outlet_steps[RANK], outlet_count, runs, line_count, lines_each;
  struct Outlet* outlets;
  int64_t *lines, *places;
  char* buffer;
  struct Shape shapes[4];
};

static int64_t pitch_of(int64_t bytes) { return (ceil_div(bytes, LINE) | 1) * LINE; }  // Odd, to use every cache set.

static struct Walker* new_walker(const struct Tiling* t) {
  const int64_t runs = t->streams ? volume(t->tile, t->run_rank, t->rank) : 0;
  int64_t outlets = t->streams, tiles = 1;
  for (size_t i = 0; i < t->rank; i++) tiles *= ceil_div(t->panel[i], t->tile[i]);
  for (size_t i = t->run_rank; i < t->rank; i++) outlets *= ceil_div(t->panel[i], t->tile[i]);
  const int64_t buffer = runs * pitch_of(volume(t->tile, 0, t->run_rank));
  const int64_t lines = runs ? MOST_LINES + buffer / LINE : 0;
  struct Walker* w = malloc(sizeof *w + outlets * sizeof *w->outlets + (lines + 4 * runs) * sizeof *w->lines + buffer +
                            (outlets * runs + 3) * LINE);
  if (!w) return NULL;
  w->t = t, w->runs = runs, w->outlet_count = outlets, w->cuts = w->loops = 0;
  w->outlets = (struct Outlet*)(w + 1), w->lines = (int64_t*)(w->outlets + outlets), w->places = w->lines + lines;
  w->buffer = (char*)(((uintptr_t)(w->places + 4 * runs) + 2 * LINE) & -LINE);
  for (int64_t k = 0; k < outlets; k++) w->outlets[k] = (struct Outlet){w->buffer + buffer + (k * runs + 1) * LINE};
  for (int k = 0; k < 4; k++) w->shapes[k].ready = false;
  memset(w->lines, 0, lines * sizeof *w->lines);
  w->line_count = runs ? list_lines(t, w->lines, MOST_LINES) : 0;
  w->lines_each = t->by_tile ? w->line_count : ceil_div(w->line_count, tiles);
  for (size_t k = 0, step = 1; k < t->rank; k++) {
    const size_t i = t->by_source[k];
    if (t->tile[i] > 1 && t->axes[i].extent % t->tile[i]) w->cut[w->cuts++] = i;
    if (t->panel[i] > t->tile[i]) w->loop[w->loops++] = i;
    w->outlet_steps[i] = i < t->run_rank ? 0 : step;
    if (i >= t->run_rank) step *= ceil_div(t->panel[i], t->tile[i]);
  }
  return w;
}

static const struct Shape* shape_at(struct Walker* w, const int64_t* at) {
  const struct Tiling* t = w->t;
  size_t kind = 0;
  for (size_t k = 0; k < w->cuts; k++) kind |= (at[w->cut[k]] + t->tile[w->cut[k]] > t->axes[w->cut[k]].extent) << k;
  struct Shape* shape = &w->shapes[kind];
  if (shape->ready) return shape;
  struct Axis axes[RANK];
  int64_t* places = w->places + kind * w->runs;
  struct Runs runs = {.count = 1, .bytes = 1, .places = places};
  for (size_t i = 0; i < t->rank; i++) {
    const int64_t extent = MIN(t->tile[i], t->axes[i].extent - at[i]);
    axes[i] = t->axes[i], axes[i].extent = extent;
    if (!t->streams) continue;
    if (i < t->run_rank) {
      runs.bytes *= extent, runs.pitch = pitch_of(runs.bytes), places[0] = 0;
      continue;
    }
    for (int64_t k = runs.count; k < runs.count * extent; k++) places[k] = places[k - runs.count] + axes[i].dst;
    axes[i].dst = runs.count * runs.pitch, runs.count *= extent;
  }
  choose_route(&shape->route, axes, t->rank, !t->streams, t->end);
  shape->runs = runs, shape->ready = true;
  return shape;
}

static void step(const struct Tiling* t, struct Place* place, size_t i, int64_t items) {
  place->at[i] += items, place->src += items * t->axes[i].src, place->dst += items * t->axes[i].dst;
}

// `place` goes round the panel's tiles, and ends where it began.
static void move_panel(struct Walker* w, struct Place* place, uintptr_t next_panel) {
  const struct Tiling* t = w->t;
  struct Outlet* next_outlet = w->outlets;
  int64_t taken[RANK], fetched = 0;
  for (size_t k = 0; k < w->loops; k++) taken[k] = 0;
  for (bool more = true; more;) {
    const struct Shape* shape = shape_at(w, place->at);
    struct Outlet* outlet = next_outlet;
    char* dst = place->dst;
    if (t->streams) announce(outlet, &shape->runs, dst);
    follow(&shape->route, place->src, t->streams ? w->buffer : dst);
    more = false;
    for (size_t k = 0; k < w->loops && !more; k++) {
      const size_t i = w->loop[k];
      more = (taken[k] + 1) * t->tile[i] < t->panel[i] && place->at[i] + t->tile[i] < t->axes[i].extent;
      const int64_t tiles = more ? 1 : -taken[k];
      taken[k] += tiles, next_outlet += tiles * w->outlet_steps[i], step(t, place, i, tiles * t->tile[i]);
    }
    const int64_t left = w->line_count - fetched;
    const struct Ahead ahead = {t->by_tile && more ? place->src : next_panel, w->lines + fetched,
                                more ? MIN(w->lines_each, left) : left};
    if (!t->by_tile) fetched += ahead.count;
    if (t->streams) pour(outlet, &shape->runs, w->buffer, dst, ahead);
  }
}

static bool move_panels(const void* job, int64_t first, int64_t last) {
  const struct Tiling* t = job;
  struct Walker* w = new_walker(t);
  if (!w) return false;
  struct Place next = {.src = t->src, .dst = t->dst};
  for (size_t i = 0, rest = first; rest; i++) {
    const size_t count = ceil_div(t->axes[i].extent, t->panel[i]);
    step(t, &next, i, rest % count * t->panel[i]), rest /= count;
  }
  while (first++ < last) {
    struct Place place = next;
    bool moved = false;
    for (size_t i = 0; i < t->rank && !moved; i++) {
      moved = next.at[i] + t->panel[i] < t->axes[i].extent;
      step(t, &next, i, moved ? t->panel[i] : -next.at[i]);
    }
    move_panel(w, &place, next.src);
  }
  for (int64_t k = 0; k < w->outlet_count; k++) drain(&w->outlets[k]);
  free(w);
  return true;
}

bool ortgpu_move(const struct Axis* axes, size_t rank, size_t item, const void* src, void* dst, int threads) {
  struct Tiling t;
  t.rank = 1, t.axes[0] = (struct Axis){item, 1, 1}, t.src = (uintptr_t)src, t.dst = dst;
  size_t bytes = item;
  for (const struct Axis* axis = axes; axis < axes + rank; bytes *= axis++->extent) {
    if (t.rank == 1 && axis->src == t.axes[0].extent && axis->dst == axis->src) t.axes[0].extent *= axis->extent;
    else if (axis->extent != 1) t.axes[t.rank++] = *axis;
  }
  if (t.rank == 1 || !bytes) return ortgpu_stack(&src, 1, bytes, dst, threads);
  t.streams = t.axes[0].extent < LINE ? bytes >= ortgpu_settings.stream_bytes : long_runs_stream(dst, bytes);
  const bool reuses_lines = t.rank > 2 && t.axes[0].extent < LINE;
  if (!t.streams &&
      bytes <= (reuses_lines ? CACHED_TILES * ortgpu_settings.tile_bytes : ortgpu_settings.thread_bytes)) {
    struct Route* route = malloc(sizeof *route);
    if (!route) return false;
    choose_route(route, t.axes, t.rank, true, 0), follow(route, t.src, dst), free(route);
    return true;
  }
  choose_tiling(&t);
  int64_t panels = 1;
  for (size_t i = 0; i < t.rank; i++) panels *= ceil_div(t.axes[i].extent, t.panel[i]);
  return share(move_panels, &t, panels, bytes, threads);
}
