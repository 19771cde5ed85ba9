// ortgpu_move: copies a strided array to another layout, tile by tile.
//
// A move that fits the cache is a single tile. Any other is cut up by tiling.c, and runs like this:
//
//   for each panel, in the output's order:         (threads divide this loop)
//     for each tile of the panel, in the source's order:
//       transpose the tile into a buffer
//       stream the buffer to the output, and prefetch the source of later tiles meanwhile
//
// If the output is too small to stream, there is no buffer, and tiles go straight to the output.
#include "internal.h"

enum {
  MAX_PREFETCH_LINES = 4096,  // For one tile or panel. That is 256 KiB, which the L2 cache can hold.
  // Tiles cut at most two axes, one for the output's runs and one for the source's. The last tile
  // along a cut axis may be shorter than the others, so the tiles of a move have at most four shapes.
  MAX_CUT_AXES = 2,
  MAX_TILE_SHAPES = 1 << MAX_CUT_AXES,
};

// How to move the tiles of one shape. It is built when the first such tile is reached.
struct TilePlan {
  bool ready;
  struct Runs runs;  // The layout of the buffer, if the move streams.
  struct LoopNest nest;
};

// The corner of a tile or a panel, as an index along each axis and as two addresses.
struct Position {
  int64_t index[MAX_BOX_RANK];
  uintptr_t src;
  char* dst;
};

// The state of one thread while it moves a range of panels.
struct Walker {
  const struct Tiling* tiling;
  size_t uneven_count, uneven_axes[MAX_CUT_AXES];  // The axes along which the last tile is short.
  size_t loop_count, loop_axes[MAX_BOX_RANK];      // The axes along which a panel has several tiles.
  // The tiles of a panel that lie along the same runs of the output share a writer. One tile further
  // along axis i, the index of the writer grows by writer_steps[i].
  int64_t writer_steps[MAX_BOX_RANK], writer_count;
  int64_t runs_per_tile;
  int64_t prefetch_count, prefetches_per_tile;
  struct StreamWriter* writers;
  int64_t* prefetch_offsets;
  int64_t* dst_offsets;  // The storage of each plan's `runs.dst_offsets`.
  char* buffer;
  struct TilePlan plans[MAX_TILE_SHAPES];
};

// Returns how far apart runs of `bytes` lie in the buffer. An odd number of lines spreads the runs
// over every set of the cache.
static int64_t buffer_pitch(int64_t bytes) { return (ceil_div(bytes, LINE_BYTES) | 1) * LINE_BYTES; }

// Allocates a walker and all its arrays as one block, which the caller frees. Returns null on failure.
//
//   Walker | writers | prefetch_offsets | dst_offsets | padding | buffer | one line | partial lines
static struct Walker* new_walker(const struct Tiling* t) {
  const int64_t runs = t->streams ? box_volume(t->tile, t->run_rank, t->rank) : 0;
  int64_t writers = t->streams ? 1 : 0;
  int64_t tiles = 1;
  for (size_t i = 0; i < t->rank; i++) tiles *= ceil_div(t->panel[i], t->tile[i]);
  for (size_t i = t->run_rank; i < t->rank; i++) writers *= ceil_div(t->panel[i], t->tile[i]);
  const int64_t buffer_bytes = runs * buffer_pitch(box_volume(t->tile, 0, t->run_rank));
  // The `stream` kernel may read one entry beyond the list for each line of the buffer.
  const int64_t prefetches = runs ? MAX_PREFETCH_LINES + buffer_bytes / LINE_BYTES : 0;

  // Of the three extra lines, two pad and align the buffer, and one follows it.
  struct Walker* w = malloc(sizeof *w + writers * sizeof *w->writers +
                            (prefetches + MAX_TILE_SHAPES * runs) * sizeof *w->prefetch_offsets + buffer_bytes +
                            (writers * runs + 3) * LINE_BYTES);
  if (!w) return NULL;
  w->tiling = t;
  w->runs_per_tile = runs;
  w->writer_count = writers;
  w->uneven_count = w->loop_count = 0;
  w->writers = (struct StreamWriter*)(w + 1);
  w->prefetch_offsets = (int64_t*)(w->writers + writers);
  w->dst_offsets = w->prefetch_offsets + prefetches;
  w->buffer = (char*)(((uintptr_t)(w->dst_offsets + MAX_TILE_SHAPES * runs) + 2 * LINE_BYTES) & -LINE_BYTES);
  for (int64_t k = 0; k < writers; k++) {
    w->writers[k] = (struct StreamWriter){.partial_lines = w->buffer + buffer_bytes + (k * runs + 1) * LINE_BYTES};
  }
  for (int k = 0; k < MAX_TILE_SHAPES; k++) w->plans[k].ready = false;

  // The list covers either one tile, or a panel. Each tile prefetches an equal part of a panel's list.
  memset(w->prefetch_offsets, 0, prefetches * sizeof *w->prefetch_offsets);
  w->prefetch_count = runs ? list_prefetch_offsets(t, w->prefetch_offsets, MAX_PREFETCH_LINES) : 0;
  w->prefetches_per_tile = t->prefetch_by_tile ? w->prefetch_count : ceil_div(w->prefetch_count, tiles);

  for (size_t k = 0, writer_step = 1; k < t->rank; k++) {
    const size_t i = t->source_order[k];
    if (t->tile[i] > 1 && t->axes[i].extent % t->tile[i]) w->uneven_axes[w->uneven_count++] = i;
    if (t->panel[i] > t->tile[i]) w->loop_axes[w->loop_count++] = i;
    w->writer_steps[i] = i < t->run_rank ? 0 : writer_step;
    if (i >= t->run_rank) writer_step *= ceil_div(t->panel[i], t->tile[i]);
  }
  return w;
}

// Returns the plan for the tile whose corner is at `index`, and builds it on first use.
static const struct TilePlan* plan_for_tile(struct Walker* w, const int64_t* index) {
  const struct Tiling* t = w->tiling;
  size_t shape = 0;  // Bit k is set if the tile is short along uneven axis k.
  for (size_t k = 0; k < w->uneven_count; k++) {
    const size_t i = w->uneven_axes[k];
    const bool is_short = index[i] + t->tile[i] > t->axes[i].extent;
    shape |= is_short << k;
  }
  struct TilePlan* plan = &w->plans[shape];
  if (plan->ready) return plan;

  struct Axis axes[MAX_BOX_RANK];
  int64_t* dst_offsets = w->dst_offsets + shape * w->runs_per_tile;
  struct Runs runs = {.count = 1, .bytes = 1, .dst_offsets = dst_offsets};
  for (size_t i = 0; i < t->rank; i++) {
    const int64_t extent = MIN(t->tile[i], t->axes[i].extent - index[i]);
    axes[i] = t->axes[i];
    axes[i].extent = extent;
    if (!t->streams) continue;
    if (i < t->run_rank) {  // This axis makes each run longer.
      runs.bytes *= extent;
      runs.pitch = buffer_pitch(runs.bytes);
      dst_offsets[0] = 0;
      continue;
    }
    // This axis makes more runs. The kernel writes to the buffer, so it gets the buffer's stride.
    for (int64_t k = runs.count; k < runs.count * extent; k++) {
      dst_offsets[k] = dst_offsets[k - runs.count] + axes[i].dst;
    }
    axes[i].dst = runs.count * runs.pitch;
    runs.count *= extent;
  }
  build_loop_nest(&plan->nest, axes, t->rank, !t->streams, t->readable_end);
  plan->runs = runs;
  plan->ready = true;
  return plan;
}

// Moves a position along one axis by `distance`, which may be negative.
static void advance(const struct Tiling* t, struct Position* position, size_t axis, int64_t distance) {
  position->index[axis] += distance;
  position->src += distance * t->axes[axis].src;
  position->dst += distance * t->axes[axis].dst;
}

// Moves the tiles of the panel at `position`. The position visits each tile, and ends where it began.
static void move_panel(struct Walker* w, struct Position* position, uintptr_t next_panel_src) {
  const struct Tiling* t = w->tiling;
  struct StreamWriter* next_writer = w->writers;
  int64_t counters[MAX_BOX_RANK];  // The number of the current tile along each of `loop_axes`.
  int64_t prefetched = 0;
  for (size_t k = 0; k < w->loop_count; k++) counters[k] = 0;
  for (bool has_next = true; has_next;) {
    const struct TilePlan* plan = plan_for_tile(w, position->index);
    struct StreamWriter* writer = next_writer;
    char* dst = position->dst;
    if (t->streams) writer_prefetch(writer, &plan->runs, dst);
    run_loop_nest(&plan->nest, position->src, t->streams ? w->buffer : dst);

    // Step to the next tile like an odometer: an axis that is at its end rewinds, and carries into the next.
    has_next = false;
    for (size_t k = 0; k < w->loop_count && !has_next; k++) {
      const size_t i = w->loop_axes[k];
      has_next = (counters[k] + 1) * t->tile[i] < t->panel[i] && position->index[i] + t->tile[i] < t->axes[i].extent;
      const int64_t tiles = has_next ? 1 : -counters[k];
      counters[k] += tiles;
      next_writer += tiles * w->writer_steps[i];
      advance(t, position, i, tiles * t->tile[i]);
    }

    // Write this tile while prefetching the next tile, or a part of the next panel.
    const int64_t remaining = w->prefetch_count - prefetched;
    const struct PrefetchList prefetch = {
        .src = t->prefetch_by_tile && has_next ? position->src : next_panel_src,
        .offsets = w->prefetch_offsets + prefetched,
        .count = has_next ? MIN(w->prefetches_per_tile, remaining) : remaining,
    };
    if (!t->prefetch_by_tile) prefetched += prefetch.count;
    if (t->streams) writer_write(writer, &plan->runs, w->buffer, dst, prefetch);
  }
}

// The RangeWork of a move. Its job is a Tiling, and its units are panels, numbered in the output's order.
static bool move_panels(const void* job, int64_t first, int64_t last) {
  const struct Tiling* t = job;
  struct Walker* w = new_walker(t);
  if (!w) return false;

  // Find the first panel. Its number has one digit for each axis.
  struct Position next = {.src = t->src, .dst = t->dst};
  for (size_t i = 0, number = first; number; i++) {
    const size_t panels = ceil_div(t->axes[i].extent, t->panel[i]);
    advance(t, &next, i, number % panels * t->panel[i]);
    number /= panels;
  }

  // `next` stays one panel ahead, so that its source can be prefetched.
  while (first++ < last) {
    struct Position current = next;
    bool stepped = false;
    for (size_t i = 0; i < t->rank && !stepped; i++) {
      stepped = next.index[i] + t->panel[i] < t->axes[i].extent;
      advance(t, &next, i, stepped ? t->panel[i] : -next.index[i]);
    }
    move_panel(w, &current, next.src);
  }
  for (int64_t k = 0; k < w->writer_count; k++) writer_flush(&w->writers[k]);
  free(w);
  return true;
}

bool ortgpu_move(const struct Axis* axes, size_t rank, size_t item_bytes, const void* src, void* dst, int threads) {
  struct Tiling t;
  t.rank = 1;
  t.axes[0] = (struct Axis){.extent = item_bytes, .src = 1, .dst = 1};
  t.src = (uintptr_t)src;
  t.dst = dst;

  // Inner axes that are contiguous on both sides become part of the item. Axes of extent 1 are dropped.
  size_t bytes = item_bytes;
  for (const struct Axis* axis = axes; axis < axes + rank; bytes *= axis->extent, axis++) {
    if (t.rank == 1 && axis->src == t.axes[0].extent && axis->dst == axis->src) t.axes[0].extent *= axis->extent;
    else if (axis->extent != 1) t.axes[t.rank++] = *axis;
  }
  if (t.rank == 1 || !bytes) return ortgpu_stack(&src, 1, bytes, dst, threads);  // It is a plain copy.

  t.streams =
      t.axes[0].extent < LINE_BYTES ? bytes >= ortgpu_settings.stream_bytes : should_stream_long_runs(dst, bytes);

  // Tiles help if the move comes back to a line for another item. If it does not, the only reason
  // to cut it up is to share it among threads.
  const bool revisits_lines = t.rank > 2 && t.axes[0].extent < LINE_BYTES;
  if (!t.streams &&
      bytes <= (revisits_lines ? UNBUFFERED_TILE_FACTOR * ortgpu_settings.tile_bytes : ortgpu_settings.thread_bytes)) {
    struct LoopNest* nest = malloc(sizeof *nest);
    if (!nest) return false;
    build_loop_nest(nest, t.axes, t.rank, true, 0);
    run_loop_nest(nest, t.src, dst);
    free(nest);
    return true;
  }

  choose_tiling(&t);
  int64_t panels = 1;
  for (size_t i = 0; i < t.rank; i++) panels *= ceil_div(t.axes[i].extent, t.panel[i]);
  return parallel_for(move_panels, &t, panels, bytes, threads);
}
