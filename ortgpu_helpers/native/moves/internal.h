// The types and functions that the files of this folder share.
//
// A transpose passes through the files in this order:
//
//   move.c           ortgpu_move walks over the tiles of the move.
//   tiling.c         chooses the shape of those tiles.
//   loop_nest.c      chooses a kernel for one tile, and the loops around the kernel.
//   kernels.h        holds the kernels. avx2.c and portable.c each compile it once.
//   stream_writer.c  writes a finished tile of a large output to memory.
//
// join.c uses the same kernels and the same writer for concatenate and stack. machine.c deals with
// the processor and with threads, and python.c is the way in from Python.
//
// Terms:
//
//   item     The bytes that stay together in a move. An item may hold many array elements.
//   run      Bytes that are contiguous in the source, or in the output.
//   box      A part of the move, given by an extent along each axis.
//   tile     A box that fits the cache. One loop nest moves it.
//   panel    A box made of whole tiles. Threads divide the work by panels.
//   line     A cache line.
//   lane     16 bytes of a vector register. Shuffles work within a lane.
//   stream   To write with streaming (non-temporal) stores, which bypass the caches.
#pragma once
#include <stdlib.h>
#include <string.h>

#include "moves.h"

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define HAS_ONE_BIT(n) (!((n) & ((n) - 1)))  // For a positive n: whether it is a power of two.
#define PREFETCH(address) __builtin_prefetch((const void*)(address), 0, 2)  // For reading, into L2.

enum {
  LANE_BYTES = 16,
  LINE_BYTES = 64,
  MAX_BOX_RANK = MAX_MOVE_AXES + 1,  // The bytes of an item count as one more axis.
  // The rows and columns of one matrix, together. With more, the tables of offsets would crowd out the data.
  MAX_OFFSETS = 8448,
  // A tile that is written straight to the output may be this many times larger than a streamed one,
  // since it does not have to share the L1 cache with a buffer.
  UNBUFFERED_TILE_FACTOR = 8,
};

INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Kernels (kernels.h)

// The work of one kernel call: a batch of matrices to transpose. Rows run along the source, and
// columns along the output. The item at row r and column c moves as follows:
//
//   from  src + row_offsets[r] + c * columns.src
//   to    dst + column_offsets[c] + r * item_bytes
//
// The tables of offsets let several axes of a tile act as the rows, or as the columns.
struct Matrix {
  int64_t item_bytes, rows;
  struct Axis columns;  // Only the `strided_row` kernel reads `columns.dst`.
  struct Axis batch;    // The kernel repeats its work along this axis.
  const int64_t *row_offsets, *column_offsets;
  bool by_columns;         // Finish a column before starting the next, as writes cost more than reads.
  int64_t max_row_offset;  // The greatest entry of `row_offsets`.
  uintptr_t readable_end;  // If not 0, a kernel may read past the end of a row, up to this address.
};

// `src` is an integer so that it can be an offset while `row_offsets` holds addresses, as in join.c.
typedef void Kernel(const struct Matrix*, uintptr_t src, char* dst);

// Describes a buffer that holds `count` runs of the output. Each has `bytes` bytes, and they start
// `pitch` apart in the buffer. The buffer needs one readable line before it and one after it.
struct Runs {
  int64_t count, bytes, pitch;
  const int64_t* dst_offsets;  // Where each run belongs in the output.
};

// Lines of the source that will be read soon, as offsets from `src`. The `stream` kernel takes one
// entry for each line that it writes, so the array must be readable that far, even beyond `count`.
struct PrefetchList {
  uintptr_t src;
  const int64_t* offsets;
  int64_t count;
};

// The kernels of one instruction set, each with the matrices that it accepts.
struct Kernels {
  const char* name;
  int64_t vector_bytes;
  // Takes items of 1, 2, 4 or 8 bytes in contiguous rows. A column must fill a vector. A row must
  // fill a lane, unless `readable_end` is set.
  Kernel* squares;
  // Takes too few rows to fill a lane, where the columns follow one another in the output.
  Kernel* interleave;
  // Takes too few columns to fill a lane, where the rows follow one another in the source.
  Kernel* deinterleave;
  // Takes any item size and any `columns.src`, and needs at least 4 rows.
  Kernel* by_items;
  // Takes a single row, writes its items `columns.dst` apart, and uses no table of offsets.
  Kernel* strided_row;
  // Streams a buffer to the output, for stream_writer.c.
  void (*stream)(const struct Runs*, const char* buffer, char* dst, bool continues, char* partial_lines,
                 const struct PrefetchList*);
  // Takes items of 3 bytes, and needs at least 8 rows and 8 columns. It is null without AVX2.
  Kernel* pixels;
};
extern const struct Kernels portable_kernels, avx2_kernels;

// The processor and threads (machine.c)

const struct Kernels* active_kernels(void);
int64_t min_streamed_run_bytes(int64_t item_bytes);
bool should_stream_long_runs(const char* dst, size_t bytes);

// Does the units of a job from `first` up to but not including `last`. Returns false on failure.
typedef bool RangeWork(const void* job, int64_t first, int64_t last);
bool parallel_for(RangeWork* work, const void* job, int64_t count, size_t bytes, int threads);

// Moving one tile (loop_nest.c)

// A kernel call inside `rank` loops.
struct LoopNest {
  Kernel* kernel;
  struct Matrix matrix;
  size_t rank;
  struct Axis loops[MAX_BOX_RANK];  // Innermost first.
  struct Axis start;                // Its `src` and `dst` are added to the tile's addresses.
  int64_t offsets[MAX_OFFSETS];     // The storage of the matrix's tables.
};
void build_loop_nest(struct LoopNest*, const struct Axis* axes, size_t rank, bool by_columns, uintptr_t readable_end);
void run_loop_nest(const struct LoopNest*, uintptr_t src, char* dst);
Kernel* square_kernel_for(int64_t item_bytes, int64_t rows, int64_t columns);

// Streaming to the output (stream_writer.c)

// Remembers the latest write, whose runs may have ended in the middle of a line.
struct StreamWriter {
  char* partial_lines;  // One line for each run. It holds the bytes that are not yet in the output.
  struct Runs runs;     // Those of the latest write. `count` starts at 0.
  char* dst;            // That of the latest write.
};
void writer_prefetch(const struct StreamWriter*, const struct Runs*, const char* dst);
void writer_write(struct StreamWriter*, const struct Runs*, const char* buffer, char* dst, struct PrefetchList);
void writer_flush(const struct StreamWriter*);

// Cutting a move into panels and tiles (tiling.c)

struct Tiling {
  // The caller of choose_tiling sets these.
  size_t rank;
  struct Axis axes[MAX_BOX_RANK];  // In the output's order. The first axis is the bytes of an item.
  uintptr_t src;
  char* dst;
  bool streams;  // Whether tiles go through a buffer and are streamed. choose_tiling may clear it.

  // choose_tiling sets these.
  uintptr_t readable_end;                           // The end of the source, or 0 if it has a long gap.
  bool prefetch_by_tile;                            // Prefetch the next tile, and not the next panel.
  size_t source_order[MAX_BOX_RANK];                // Indices of `axes`, by increasing source stride.
  int64_t tile[MAX_BOX_RANK], panel[MAX_BOX_RANK];  // The extents along each axis.
  size_t run_rank;                                  // A tile's first `run_rank` axes form one run of the output.
};
void choose_tiling(struct Tiling*);
int64_t box_volume(const int64_t* box, size_t first, size_t last);
int64_t list_prefetch_offsets(const struct Tiling*, int64_t* offsets, int64_t capacity);
