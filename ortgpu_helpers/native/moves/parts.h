// What the files of this folder share.
#pragma once
#include <stdlib.h>
#include <string.h>

#include "moves.h"

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define PREFETCH(address) __builtin_prefetch((const void*)(address), 0, 2)  // to the second cache

enum { LANE = 16, LINE = 64, RANK = MOST_AXES + 1, TABLE = 8448 };
enum { CACHED_TILES = 8 };  // A tile that needs no buffer may be so many times larger.

INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// A matrix to be turned, `batch.extent` times. A row's items lie `along.src` apart in the source,
// and a column's items are neighbours in the output.
struct Pane {
  int64_t item, rows;
  struct Axis along, batch;     // `along.extent` counts the columns.
  const int64_t *row, *column;  // where each starts: a row in the source, a column in the output
  bool downwards;               // Finish each column in turn, as writing costs more than reading.
  int64_t reach;                // the greatest of `row`
  uintptr_t end;                // All may be read from a row up to here.
};

// `src` is an integer, so that it may be 0 and `row` may hold addresses.
typedef void Kernel(const struct Pane*, uintptr_t src, char* dst);

// Runs of bytes that lie `pitch` apart in a buffer, which has a LINE to spare at either end.
struct Runs {
  int64_t count, bytes, pitch;
  const int64_t* places;  // in the output
};

// Cache lines that will be wanted soon, as offsets from `src`. One is read for each line that goes
// out, even past `count`.
struct Ahead {
  uintptr_t src;
  const int64_t* lines;
  int64_t count;
};

// kernels.h, once for each instruction set
struct Kernels {
  const char* name;
  int64_t bytes;         // of a vector
  Kernel* squares;       // items of 1, 2, 4 or 8 bytes; a vector of rows, and a LANE of columns or else an `end`
  Kernel* interleave;    // fewer rows than fill a LANE, and columns that follow one another
  Kernel* deinterleave;  // as few columns, and rows that follow one another
  Kernel* items;         // any item and any `along.src`; at least 4 rows
  Kernel* line;          // one row, whose items go `along.dst` apart; no tables
  void (*stream)(const struct Runs*, const char* buffer, char* dst, bool joined, char* waiting, const struct Ahead*);
  Kernel* pixels;  // items of 3 bytes, and at least 8 rows and columns; or null
};
extern const struct Kernels portable, avx2;

// machine.c
const struct Kernels* kernels(void);
int64_t least_streamed_run(int64_t item);
bool long_runs_stream(const char* dst, size_t bytes);
typedef bool Work(const void* job, int64_t first, int64_t last);
// Calls `work` on parts of the range up to `count`, which together move `bytes`.
bool share(Work* work, const void* job, int64_t count, size_t bytes, int threads);

// route.c: how to move a box that fits the cache, as a pane repeated along the outer axes.
struct Route {
  Kernel* kernel;
  struct Pane pane;
  size_t rank;
  struct Axis outer[RANK], start;
  int64_t tables[TABLE];
};
void choose_route(struct Route*, const struct Axis* axes, size_t rank, bool downwards, uintptr_t end);
void follow(const struct Route*, uintptr_t src, char* dst);
Kernel* squares_for(int64_t item, int64_t rows, int64_t columns);  // for dense rows; or null

// outlet.c: a streaming store takes a whole cache line, so each run's end waits here for its sequel.
struct Outlet {
  char* waiting;     // a LINE for each run
  struct Runs runs;  // the latest; none at first
  char* dst;
};
void announce(const struct Outlet*, const struct Runs*, const char* dst);
void pour(struct Outlet*, const struct Runs*, const char* buffer, char* dst, struct Ahead);
void drain(const struct Outlet*);

// tiling.c: a move, cut into panels of tiles.
struct Tiling {
  size_t rank;
  struct Axis axes[RANK];  // The first is the bytes of an item.
  uintptr_t src;
  char* dst;
  bool streams;
  uintptr_t end;                    // of a source with no long gap; or else 0
  bool by_tile;                     // whether a tile is fetched ahead, or a panel
  size_t by_source[RANK];           // the axes in their order there
  int64_t tile[RANK], panel[RANK];  // extents
  size_t run_rank;                  // So many of a tile's axes make one run of the output.
};
void choose_tiling(struct Tiling*);
int64_t volume(const int64_t* box, size_t first, size_t last);
int64_t list_lines(const struct Tiling*, int64_t* lines, int64_t room);
