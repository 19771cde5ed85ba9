// Cuts a move into panels, and those into tiles that fit the first cache.
//
// Memory is quick to read in a few dozen long streams, and to stream to in whole cache lines
// anywhere. So the panels of a large move are long in the source and short in the output. Ordinary
// stores want long runs instead, and there a panel is one tile.
#include "parts.h"

enum {
  STREAMS = 32,              // rows of a streamed tile, where those make a long enough run
  MOST_STREAMS = 64,         // More than these,
  SHORTEST_STREAM = 1536,    // or shorter ones, are better fetched one after another,
  FETCHED_BYTES = 96 << 10,  // in panels of up to this size.
  PAGE = 4096,               // the length of a panel
  MOST_RUNS = 3072,          // of a panel, as each may be on a page of its own
  MOST_ROWS = 256,           // of a tile: rows a power of two apart evict one another
  SHORT_SWEEP = 1024,
};

int64_t volume(const int64_t* box, size_t first, size_t last) {
  int64_t product = 1;
  while (first < last) product *= box[first++];
  return product;
}

// Grows a box until its runs on one side have about `goal` bytes. It cuts at most one axis, into
// even parts: of whole `units` if any are given, and otherwise of whole cache lines if it can.
static void grow(const struct Tiling* t, int64_t* box, bool in_source, int64_t goal, const int64_t* units) {
  int64_t run = 1;
  for (size_t k = 0; k < t->rank && run < goal; k++) {
    const size_t i = in_source ? t->by_source[k] : k;
    const int64_t extent = t->axes[i].extent;
    if (in_source && !t->axes[i].src) continue;
    if (in_source) run = MAX(run, MIN(llabs(t->axes[i].src), LINE));  // Gaps are read too.
    const int64_t wanted = ceil_div(goal, run), parts = (extent + (wanted - 1) / 2) / wanted;
    int64_t unit = units ? units[i] : 1;
    while (!units && unit * run % LINE && 2 * unit <= wanted) unit *= 2;
    const int64_t part = parts > 1 ? MAX((extent / parts + unit / 2) / unit, 1) * unit : extent;
    box[i] = MAX(box[i], MIN(part, extent));
    if (box[i] < extent) break;
    run *= extent;
  }
}

// The bytes of a box that lie together in the source, but for short gaps.
struct Stretch {
  int64_t low, bytes;
  size_t rank;
};

static struct Stretch stretch(const struct Tiling* t, const int64_t* box) {
  struct Stretch s = {0, 1, 0};
  for (; s.rank < t->rank; s.rank++) {
    const int64_t step = t->axes[t->by_source[s.rank]].src, steps = box[t->by_source[s.rank]] - 1;
    if (steps && llabs(step) >= s.bytes + LINE) break;
    s.low += MIN(step, 0) * steps, s.bytes += llabs(step) * steps;
  }
  return s;
}

// The bytes that a streamed tile should have in each run of the output.
static int64_t streamed_run(struct Tiling* t) {
  const int64_t item = t->axes[0].extent;
  const int64_t run = MIN(MAX(STREAMS * item, least_streamed_run(item)), (int64_t)ortgpu_settings.tile_bytes / 2);
  // Tiles carry a run on until it meets an axis that a panel spans, and leave partial lines there.
  // Those are slow, so a short sweep is taken whole.
  int64_t sweep = item;
  grow(t, t->panel, true, PAGE, NULL);
  for (size_t i = 1; i < t->rank && t->axes[i].dst == sweep && (t->panel[i] == 1 || sweep < LINE); i++)
    sweep *= t->axes[i].extent;
  return sweep <= MIN(SHORT_SWEEP, MOST_ROWS * item) ? MAX(run, sweep) : run;
}

void choose_tiling(struct Tiling* t) {
  const size_t rank = t->rank;
  for (size_t i = 0, k; i < rank; i++) {
    for (k = i; k > 1 && llabs(t->axes[t->by_source[k - 1]].src) > llabs(t->axes[i].src); k--)
      t->by_source[k] = t->by_source[k - 1];
    t->by_source[k] = i, t->panel[i] = 1, t->tile[i] = t->axes[i].extent;
  }
  const struct Stretch all = stretch(t, t->tile);
  t->end = all.rank == rank ? t->src + all.low + all.bytes : 0;
  const int64_t budget = ortgpu_settings.tile_bytes * (t->streams ? 1 : CACHED_TILES);
  int64_t goals[2] = {t->streams ? streamed_run(t) : MIN(MOST_ROWS * MAX(t->axes[0].extent, 2), budget / 4), LINE};
  for (;; goals[goals[1] < budget] *= 2) {
    for (size_t i = 0; i < rank; i++) t->tile[i] = 1;
    grow(t, t->tile, false, goals[0], NULL), grow(t, t->tile, true, goals[1], NULL);
    if (volume(t->tile, 0, rank) > budget * 5 / 8 || goals[0] > budget) break;
  }
  size_t i = 0;
  for (bool whole = true; whole && i < rank && t->axes[i].dst == volume(t->tile, 0, i); i++)
    whole = t->tile[i] == t->axes[i].extent;
  t->run_rank = i, t->by_tile = false;
  t->streams &= volume(t->tile, 0, i) >= LINE;
  for (int64_t goal = t->streams ? PAGE : 0;; goal /= 2) {
    memcpy(t->panel, t->tile, rank * sizeof *t->tile);
    if (!goal) break;
    grow(t, t->panel, true, goal, t->tile);
    const int64_t length = stretch(t, t->panel).bytes, bytes = volume(t->panel, 0, rank);
    t->by_tile = length >= SHORTEST_STREAM && bytes / length <= MOST_STREAMS;
    if (volume(t->panel, t->run_rank, rank) <= MOST_RUNS && (t->by_tile || bytes <= FETCHED_BYTES)) break;
  }
}

// Lists the source's cache lines that are fetched ahead, as far as there is room.
int64_t list_lines(const struct Tiling* t, int64_t* lines, int64_t room) {
  const int64_t* box = t->by_tile ? t->tile : t->panel;
  const struct Stretch s = stretch(t, box);
  int64_t count = 0;
  if (!t->by_tile) lines[count++] = s.low;  // A tile's first line came with the tile before.
  for (int64_t at = LINE; at < s.bytes + LINE && count < room; at += LINE)
    lines[count++] = s.low + MIN(at, s.bytes) - 1;
  for (size_t k = s.rank; k < t->rank; k++) {
    const int64_t more = MIN(count * box[t->by_source[k]], room);
    for (int64_t i = count; i < more; i++) lines[i] = lines[i - count] + t->axes[t->by_source[k]].src;
    count = more;
  }
  return count;
}
