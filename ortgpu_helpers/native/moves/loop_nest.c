// Takes the axes of one tile, and gives a kernel with the loops to run around it.
//
// Every axis starts as a loop. The axes that suit a kernel are then taken out of the loops, and
// become the rows, the columns and the batch of its matrix. For out[c][b][a] = in[a][b][c]:
//
//   before   for a: for b: for c: copy one item
//   after    squares(rows = a and b, columns = c)        if a is short and c is long
//            for b: squares(rows = a, columns = c)       if b is adjacent to neither within the tile
#include "internal.h"

enum {
  MIN_ITEM_KERNEL_SIDE = 4,   // Rows and columns. `by_items` works in bands of this many rows.
  MIN_PIXEL_KERNEL_SIDE = 8,  // Rows and columns, for the `pixels` kernel.
  // Iterations. A loop that is this long repays its setup, so a longer one is no better.
  ENOUGH_ROW_ITERATIONS = 12,
  ENOUGH_BATCH_ITERATIONS = 4,
  // Items of this many bytes gain little from a transposing kernel, if this many form a run of the output.
  LARGE_ITEM_BYTES = 8,
  LONG_RUN_ITEMS = 16,
};

// Axes that follow one another on one side of the move, and so act there as a single axis of `count`
// items that lie `step` apart. On the other side, a table gives the offset of each item.
struct Chain {
  int64_t count, step;
  size_t rank;
  struct Axis axes[MAX_BOX_RANK];
};

// Removes one loop from the nest, and returns its axis.
static struct Axis remove_loop(struct LoopNest* nest, size_t index) {
  const struct Axis axis = nest->loops[index];
  nest->rank--;
  for (; index < nest->rank; index++) nest->loops[index] = nest->loops[index + 1];
  return axis;
}

// The values of the `in_source` parameters below, which select one of the two strides of an axis.
#define SOURCE true
#define OUTPUT false

// Moves the loop that continues the chain on the given side into the chain. Returns false if there is none.
static bool extend_chain(struct Chain* chain, struct LoopNest* nest, bool in_source) {
  for (size_t i = 0; i < nest->rank; i++) {
    if ((in_source ? nest->loops[i].src : nest->loops[i].dst) == chain->count * chain->step) {
      chain->count *= nest->loops[i].extent;
      chain->axes[chain->rank++] = remove_loop(nest, i);
      return true;
    }
  }
  return false;
}

// Keeps the first `rank` axes of the chain, and makes loops of the others again.
static void truncate_chain(struct Chain* chain, struct LoopNest* nest, size_t rank) {
  while (chain->rank > rank) {
    nest->loops[nest->rank++] = chain->axes[--chain->rank];
    chain->count /= chain->axes[chain->rank].extent;
  }
}

// Finds the leading axes of the chain whose items also lie evenly, `step` apart, on the given side.
// If those have at least `min_count` items, this truncates the chain to them and returns true.
static bool keep_evenly_spaced(struct Chain* chain, struct LoopNest* nest, bool in_source, int64_t step,
                               int64_t min_count) {
  size_t rank = 0;
  int64_t count = 1;
  for (; rank < chain->rank && (in_source ? chain->axes[rank].src : chain->axes[rank].dst) == count * step; rank++) {
    count *= chain->axes[rank].extent;
  }
  if (count >= min_count) truncate_chain(chain, nest, rank);
  return count >= min_count;
}

// Fills `table` with the offset of each item of the chain on the given side, and returns the table.
static int64_t* tabulate_offsets(int64_t* table, const struct Chain* chain, bool in_source) {
  int64_t count = 1;
  table[0] = 0;
  for (const struct Axis* axis = chain->axes; axis < chain->axes + chain->rank; count *= axis->extent, axis++) {
    const int64_t step = in_source ? axis->src : axis->dst;
    const int64_t extent = axis->extent;
    if (count == 1) {  // The general loop would wait for each store before its next load.
      for (int64_t k = 0, offset = 0; k < extent; k++, offset += step) table[k] = offset;
    } else {
      for (int64_t i = count; i < count * extent; i++) table[i] = table[i - count] + step;
    }
  }
  return table;
}

// Returns a kernel that transposes such a matrix in registers, or null if there is none. The rows
// must be contiguous. Columns that are too short for the active vectors get the 16-byte kernel.
Kernel* square_kernel_for(int64_t item_bytes, int64_t rows, int64_t columns) {
  if (item_bytes == 3 && MIN(rows, columns) >= MIN_PIXEL_KERNEL_SIDE) return active_kernels()->pixels;
  if (!HAS_ONE_BIT(item_bytes) || item_bytes >= LANE_BYTES || MIN(rows, columns) * item_bytes < LANE_BYTES) return NULL;
  return (rows * item_bytes >= active_kernels()->vector_bytes ? active_kernels() : &portable_kernels)->squares;
}

// Chooses a kernel for a tile whose inner axis in the source, loop `inner`, is not its inner axis in
// the output. It fills in the matrix, and removes the matrix's axes from the loops. If no kernel
// suits, it returns null and leaves every axis as a loop.
static Kernel* choose_transposing_kernel(struct LoopNest* nest, size_t inner) {
  struct Matrix* matrix = &nest->matrix;
  struct Axis* inner_axis = &nest->loops[inner];
  if (inner_axis->src < 0) {  // Kernels read forwards, so walk this axis from its far end.
    const int64_t last = inner_axis->extent - 1;
    nest->start = (struct Axis){.extent = 1, .src = last * inner_axis->src, .dst = last * inner_axis->dst};
    inner_axis->src *= -1;
    inner_axis->dst *= -1;
  }

  // The rows are a chain in the output, and the columns are a chain in the source. An axis might
  // continue either of them, so the shorter chain chooses first.
  const int64_t item_bytes = matrix->item_bytes;
  struct Chain rows, columns;
  rows.count = columns.count = 1;
  rows.rank = columns.rank = 0;
  rows.step = item_bytes;
  columns.step = inner_axis->src;
  extend_chain(&columns, nest, SOURCE);
  for (bool grew = true; grew;) {
    grew = rows.count <= columns.count ? extend_chain(&rows, nest, OUTPUT) || extend_chain(&columns, nest, SOURCE)
                                       : extend_chain(&columns, nest, SOURCE) || extend_chain(&rows, nest, OUTPUT);
  }

  // `side` is the number of items in a lane, or 0 if the items cannot be shuffled. A matrix with a
  // shorter side is skinny. Its long side needs one lane of items, or two if the short side is odd.
  Kernel* kernel = NULL;
  const int64_t side = columns.step == item_bytes && HAS_ONE_BIT(item_bytes) ? LANE_BYTES / item_bytes : 0;
  if (rows.count > 1 && rows.count < side &&
      keep_evenly_spaced(&columns, nest, OUTPUT, rows.count * item_bytes, side << rows.count % 2)) {
    kernel = active_kernels()->interleave;
  } else if (columns.count < side &&
             keep_evenly_spaced(&rows, nest, SOURCE, columns.count * item_bytes, side << columns.count % 2)) {
    kernel = active_kernels()->deinterleave;
  } else if (rows.count < side) {
    // `squares` copes with few columns but not with few rows, so choose again with the rows first.
    truncate_chain(&columns, nest, 1);
    while (extend_chain(&rows, nest, OUTPUT) || extend_chain(&columns, nest, SOURCE)) {
    }
  }

  // The skinny kernels need a table only for their short side. The others need both tables.
  if (kernel == active_kernels()->interleave) {
    matrix->row_offsets = tabulate_offsets(nest->offsets, &rows, SOURCE);
  } else if (kernel) {
    matrix->column_offsets = tabulate_offsets(nest->offsets, &columns, OUTPUT);
  } else if (rows.count + columns.count <= MAX_OFFSETS) {
    if (columns.step == item_bytes) {
      // If the kernel may read past the end of a row, short rows are as good as rows of one lane.
      kernel = square_kernel_for(item_bytes, rows.count, matrix->readable_end && side ? side : columns.count);
    }
    if (!kernel && rows.count >= MIN_ITEM_KERNEL_SIDE && columns.count >= MIN_ITEM_KERNEL_SIDE) {
      kernel = active_kernels()->by_items;
    }
    if (kernel) {
      matrix->row_offsets = tabulate_offsets(nest->offsets, &rows, SOURCE);
      matrix->column_offsets = tabulate_offsets(nest->offsets + rows.count, &columns, OUTPUT);
    }
    matrix->max_row_offset = 0;
    for (size_t i = 0; i < rows.rank; i++) {
      matrix->max_row_offset += MAX(rows.axes[i].src, 0) * (rows.axes[i].extent - 1);
    }
  }
  matrix->rows = rows.count;
  matrix->columns = (struct Axis){.extent = columns.count, .src = columns.step, .dst = 0};
  if (!kernel) {
    truncate_chain(&rows, nest, 0);
    truncate_chain(&columns, nest, 0);
  }
  return kernel;
}

// Removes and returns the loop that is best run inside the kernel: the longest one, where all
// extents from `enough` up count as equal. The smallest stride in the output breaks a tie.
static struct Axis remove_best_inner_loop(struct LoopNest* nest, int64_t enough) {
  if (!nest->rank) return (struct Axis){.extent = 1, .src = 0, .dst = 0};
  size_t best = 0;
  for (size_t i = 1; i < nest->rank; i++) {
    const int64_t gain = MIN(nest->loops[i].extent, enough) - MIN(nest->loops[best].extent, enough);
    if (gain > 0 || (gain == 0 && llabs(nest->loops[i].dst) < llabs(nest->loops[best].dst))) best = i;
  }
  return remove_loop(nest, best);
}

// Builds the nest that moves a tile. `axes` is in the output's order, and starts with the bytes of
// an item. `by_columns` and `readable_end` are passed on to the kernel: see struct Matrix.
void build_loop_nest(struct LoopNest* nest, const struct Axis* axes, size_t rank, bool by_columns,
                     uintptr_t readable_end) {
  const int64_t item_bytes = axes[0].extent;
  nest->matrix.item_bytes = item_bytes;
  size_t inner = 0;  // The loop with the smallest stride in the source, apart from broadcasts.
  nest->matrix.by_columns = by_columns;
  nest->matrix.readable_end = readable_end;
  nest->rank = 0;
  nest->start = (struct Axis){0};
  for (size_t i = 1; i < rank; i++) {
    if (axes[i].extent == 1) continue;
    nest->loops[nest->rank] = axes[i];
    if (axes[i].src && llabs(axes[i].src) < llabs(nest->loops[inner].src)) inner = nest->rank;
    nest->rank++;
  }

  const bool copies_well_in_order =
      item_bytes >= LINE_BYTES ||
      (item_bytes >= LARGE_ITEM_BYTES && by_columns && nest->rank && nest->loops[0].extent >= LONG_RUN_ITEMS);
  nest->kernel = inner && !copies_well_in_order ? choose_transposing_kernel(nest, inner) : NULL;
  // An item of a line or more repays any loop, so such items simply follow the output's order.
  if (!nest->kernel) {
    nest->kernel = active_kernels()->strided_row;
    nest->matrix.columns = remove_best_inner_loop(nest, item_bytes < LINE_BYTES ? ENOUGH_ROW_ITERATIONS : 1);
  }
  nest->matrix.batch = remove_best_inner_loop(nest, item_bytes < LINE_BYTES ? ENOUGH_BATCH_ITERATIONS : 1);
}

// Runs the innermost `rank` loops of the nest.
static void run_loops(const struct LoopNest* nest, size_t rank, uintptr_t src, char* dst) {
  if (!rank--) return nest->kernel(&nest->matrix, src, dst);
  const struct Axis axis = nest->loops[rank];
  for (int64_t i = 0; i < axis.extent; i++) run_loops(nest, rank, src + i * axis.src, dst + i * axis.dst);
}

// Moves the tile whose first item goes from `src` to `dst`.
void run_loop_nest(const struct LoopNest* nest, uintptr_t src, char* dst) {
  run_loops(nest, nest->rank, src + nest->start.src, dst + nest->start.dst);
}
