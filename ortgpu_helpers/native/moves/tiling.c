// Takes the axes of a move, and gives the extents of its tiles and panels.
//
// Memory reads fastest in a few dozen long, sequential runs, which the hardware can prefetch.
// Streaming stores are fast at any address, as long as they fill whole lines. So a streamed move has
// panels that are long in the source and short in the output. For a large matrix of floats, typically:
//
//   tile    32 rows x 64 columns      8 KiB, written in runs of 128 bytes
//   panel   32 rows x 1,024 columns   16 tiles, read in runs of 4 KiB
//
// Ordinary stores need long runs of the output instead. A move that does not stream has larger
// tiles, and each panel is a single tile.
#include "internal.h"

enum {
  STREAMED_TILE_ROWS = 32,  // The rows that a streamed tile reads at once, if that gives long enough output runs.
  PANEL_RUN_BYTES = 4096,   // The source run that a panel aims for. Hardware prefetchers stop at a page's end.
  // If a panel has at most this many source runs, each of at least this many bytes, it is enough to
  // prefetch one tile ahead. Otherwise the whole of the next panel is prefetched, run by run.
  MAX_INTERLEAVED_RUNS = 64,
  MIN_INTERLEAVED_RUN_BYTES = 1536,
  MAX_PREFETCHED_PANEL_BYTES = 96 << 10,  // Such a panel has to stay in the L2 cache until it is used.
  MAX_PANEL_OUTPUT_RUNS = 3072,           // Each run may lie on its own page, and take an entry of the TLB.
  MAX_TILE_ROWS = 256,                    // Rows that lie a power of two apart evict one another from the cache.
  MAX_SHORT_SWEEP_BYTES = 1024,           // See streamed_run_bytes.
};

// The values of `in_source`, and the indices of the two goals in choose_tiling.
enum { OUTPUT, SOURCE };

// Returns the product of box[first] to box[last - 1]. If it includes axis 0, it is a number of bytes.
int64_t box_volume(const int64_t* box, size_t first, size_t last) {
  int64_t product = 1;
  while (first < last) product *= box[first++];
  return product;
}

// Grows a box until its runs on one side of the move have about `goal_bytes`.
//
// It takes whole axes, innermost first, and cuts at most one axis into nearly equal parts. A part is
// a multiple of units[axis] if `units` is given. Otherwise it is a whole number of lines, if possible.
static void grow_box(const struct Tiling* t, int64_t* box, bool in_source, int64_t goal_bytes, const int64_t* units) {
  int64_t run_bytes = 1;
  for (size_t k = 0; k < t->rank && run_bytes < goal_bytes; k++) {
    const size_t i = in_source ? t->source_order[k] : k;
    const int64_t extent = t->axes[i].extent;
    if (in_source && !t->axes[i].src) continue;  // A broadcast axis makes no run longer.
    // A gap within a line is read along with the items, so it counts as part of the run.
    if (in_source) run_bytes = MAX(run_bytes, MIN(llabs(t->axes[i].src), LINE_BYTES));
    const int64_t wanted = ceil_div(goal_bytes, run_bytes);
    const int64_t parts = (extent + (wanted - 1) / 2) / wanted;  // Rounded to the nearest.
    int64_t unit = units ? units[i] : 1;
    while (!units && unit * run_bytes % LINE_BYTES && 2 * unit <= wanted) unit *= 2;
    const int64_t part = parts > 1 ? MAX((extent / parts + unit / 2) / unit, 1) * unit : extent;
    box[i] = MAX(box[i], MIN(part, extent));
    if (box[i] < extent) break;
    run_bytes *= extent;
  }
}

// A run of a box in the source, where gaps shorter than a line count as part of the run.
struct SourceRun {
  int64_t start;  // Its offset from the box's first item. Negative strides make it negative.
  int64_t bytes;
  size_t rank;  // It covers the first `rank` axes of `source_order`.
};

static struct SourceRun first_source_run(const struct Tiling* t, const int64_t* box) {
  struct SourceRun run = {.start = 0, .bytes = 1, .rank = 0};
  for (; run.rank < t->rank; run.rank++) {
    const int64_t stride = t->axes[t->source_order[run.rank]].src;
    const int64_t steps = box[t->source_order[run.rank]] - 1;
    if (steps && llabs(stride) >= run.bytes + LINE_BYTES) break;
    run.start += MIN(stride, 0) * steps;
    run.bytes += llabs(stride) * steps;
  }
  return run;
}

// Returns the bytes that a streamed tile should have in each run of the output. It uses `t->panel` as scratch.
static int64_t streamed_run_bytes(struct Tiling* t) {
  const int64_t item_bytes = t->axes[0].extent;
  const int64_t run_bytes = MIN(MAX(STREAMED_TILE_ROWS * item_bytes, min_streamed_run_bytes(item_bytes)),
                                (int64_t)ortgpu_settings.tile_bytes / 2);
  // Successive panels continue the same runs of the output, until they reach an axis that a panel
  // spans. Call that distance a sweep. Each sweep may begin and end with a partial line, and those
  // are slow. So a tile takes a short sweep whole.
  int64_t sweep = item_bytes;  // In bytes.
  grow_box(t, t->panel, SOURCE, PANEL_RUN_BYTES, NULL);
  for (size_t i = 1; i < t->rank && t->axes[i].dst == sweep && (t->panel[i] == 1 || sweep < LINE_BYTES); i++) {
    sweep *= t->axes[i].extent;
  }
  return sweep <= MIN(MAX_SHORT_SWEEP_BYTES, MAX_TILE_ROWS * item_bytes) ? MAX(run_bytes, sweep) : run_bytes;
}

// Fills in the second half of a Tiling from its first half.
void choose_tiling(struct Tiling* t) {
  const size_t rank = t->rank;

  // 1. Sort the axes by their strides in the source, by insertion. The bytes of an item stay first.
  for (size_t i = 0, k; i < rank; i++) {
    for (k = i; k > 1 && llabs(t->axes[t->source_order[k - 1]].src) > llabs(t->axes[i].src); k--) {
      t->source_order[k] = t->source_order[k - 1];
    }
    t->source_order[k] = i;
    t->panel[i] = 1;
    t->tile[i] = t->axes[i].extent;
  }

  // 2. If the whole source is one run, it has no unmapped page, so kernels may read past a row's end.
  const struct SourceRun source = first_source_run(t, t->tile);
  t->readable_end = source.rank == rank ? t->src + source.start + source.bytes : 0;

  // 3. Choose the tile. Double its runs in the source, and later those in the output, until it fills
  // more than 5/8 of its budget. One more doubling would then overshoot by more than a quarter.
  const int64_t budget = ortgpu_settings.tile_bytes * (t->streams ? 1 : UNBUFFERED_TILE_FACTOR);
  int64_t goals[2] = {
      [OUTPUT] = t->streams ? streamed_run_bytes(t) : MIN(MAX_TILE_ROWS * MAX(t->axes[0].extent, 2), budget / 4),
      [SOURCE] = LINE_BYTES,
  };
  for (;;) {
    for (size_t i = 0; i < rank; i++) t->tile[i] = 1;
    grow_box(t, t->tile, OUTPUT, goals[OUTPUT], NULL);
    grow_box(t, t->tile, SOURCE, goals[SOURCE], NULL);
    if (box_volume(t->tile, 0, rank) > budget * 5 / 8 || goals[OUTPUT] > budget) break;
    goals[goals[SOURCE] < budget ? SOURCE : OUTPUT] *= 2;
  }

  // 4. Find the tile's runs in the output. A run that is shorter than a line cannot be streamed.
  size_t run_rank = 0;
  for (bool uncut = true; uncut && run_rank < rank && t->axes[run_rank].dst == box_volume(t->tile, 0, run_rank);
       run_rank++) {
    uncut = t->tile[run_rank] == t->axes[run_rank].extent;
  }
  t->run_rank = run_rank;
  t->prefetch_by_tile = false;
  t->streams &= box_volume(t->tile, 0, run_rank) >= LINE_BYTES;

  // 5. Choose the panel. Halve its runs in the source until it is within the limits, or is one tile.
  for (int64_t goal = t->streams ? PANEL_RUN_BYTES : 0;; goal /= 2) {
    memcpy(t->panel, t->tile, rank * sizeof *t->tile);
    if (!goal) break;
    grow_box(t, t->panel, SOURCE, goal, t->tile);
    const int64_t run_bytes = first_source_run(t, t->panel).bytes;
    const int64_t panel_bytes = box_volume(t->panel, 0, rank);
    t->prefetch_by_tile = run_bytes >= MIN_INTERLEAVED_RUN_BYTES && panel_bytes / run_bytes <= MAX_INTERLEAVED_RUNS;
    if (box_volume(t->panel, t->run_rank, rank) <= MAX_PANEL_OUTPUT_RUNS &&
        (t->prefetch_by_tile || panel_bytes <= MAX_PREFETCHED_PANEL_BYTES)) {
      break;
    }
  }
}

// Lists an offset in each source line of a tile or of a panel, whichever is prefetched. The offsets
// count from the box's first item. It writes at most `capacity` of them, and returns their number.
int64_t list_prefetch_offsets(const struct Tiling* t, int64_t* offsets, int64_t capacity) {
  const int64_t* box = t->prefetch_by_tile ? t->tile : t->panel;
  const struct SourceRun run = first_source_run(t, box);
  int64_t count = 0;
  // List the first run. A tile can skip the run's first byte, whose line came with the tile before.
  if (!t->prefetch_by_tile) offsets[count++] = run.start;
  for (int64_t end = LINE_BYTES; end < run.bytes + LINE_BYTES && count < capacity; end += LINE_BYTES) {
    offsets[count++] = run.start + MIN(end, run.bytes) - 1;
  }
  // Repeat the list along each of the other axes.
  for (size_t k = run.rank; k < t->rank; k++) {
    const int64_t new_count = MIN(count * box[t->source_order[k]], capacity);
    for (int64_t i = count; i < new_count; i++) offsets[i] = offsets[i - count] + t->axes[t->source_order[k]].src;
    count = new_count;
  }
  return count;
}
