// ortgpu_join and ortgpu_stack: lay matrices side by side. A stack is a join of one row.
//
//   a a a   b   c c        a a a b c c
//   a a a , b , c c   ->   a a a b c c
//
// A piece is one row of one input. The output is written in order, one window at a time, in one of three ways:
//
//   copy_wide_pieces    copies each piece with memcpy.
//   stream_wide_pieces  gathers the pieces of a window in a buffer, and streams it. It is for large outputs.
//   join_thin_pieces    fills the rows of a window input by input, with the transposing kernels.
#include "internal.h"

enum {
  MIN_WIDE_PIECE_BYTES = 2 * LINE_BYTES,  // For a smaller mean size, a call of memcpy costs more than the copy.
  BUFFER_BYTES = 64 << 10,                // The largest window that is streamed.
  MAX_SPANS = 256,                        // A window of wide pieces ends early if it has this many.
  MAX_PREFETCH_LINES = 2 * BUFFER_BYTES / LINE_BYTES,  // A window's source may be misaligned, or have gaps.
  HUGE_PIECE_BYTES = 8 << 20,  // The C library's memcpy is tuned for a piece of this size, and streams it too.
  ROWS_PER_KERNEL_CALL = 64,   // The length of the table of offsets for thin pieces.
  // The rows of a window of thin pieces are a multiple of this, which is what `interleave` needs for single bytes.
  WINDOW_ROW_UNIT = 2 * LANE_BYTES,
};

// Contiguous bytes of one input.
struct Span {
  uintptr_t start;
  int64_t bytes;
};

struct Join {
  const struct Group *groups, *groups_end;
  const void* const* srcs;
  int64_t inputs;
  int64_t row_bytes;  // Of the output.
  int64_t window;     // It counts bytes for wide pieces, and rows for thin ones.
  bool streams;
  char* dst;
};

// What one thread needs for streaming. `partial_line` also serves as the readable line before the buffer.
struct Scratch {
  char partial_line[LINE_BYTES], buffer[BUFFER_BYTES + LINE_BYTES];
  struct Span spans[2][MAX_SPANS];  // For the current window and the next one.
  int64_t prefetch_addresses[MAX_PREFETCH_LINES];
  struct StreamWriter writer;
};

// Returns scratch memory that the caller frees, or null on failure.
static struct Scratch* new_scratch(void) {
  struct Scratch* scratch = aligned_alloc(LINE_BYTES, ceil_div(sizeof *scratch, LINE_BYTES) * LINE_BYTES);
  if (scratch) {
    scratch->writer = (struct StreamWriter){.partial_lines = scratch->partial_line};
    memset(scratch->prefetch_addresses, 0, sizeof scratch->prefetch_addresses);
  }
  return scratch;
}

// Appends the lines of a span to the `count` addresses that are listed for prefetching, and returns the new count.
static int64_t add_prefetches(struct Scratch* scratch, int64_t count, struct Span span) {
  for (uintptr_t line = span.start & -LINE_BYTES; line < span.start + span.bytes && count < MAX_PREFETCH_LINES;
       line += LINE_BYTES) {
    scratch->prefetch_addresses[count++] = line;
  }
  return count;
}

// Streams one run to the output, and prefetches the first `prefetches` listed addresses meanwhile.
static void stream_run(struct Scratch* scratch, const char* from, char* to, int64_t bytes, int64_t prefetches) {
  static const int64_t no_offset = 0;
  writer_write(&scratch->writer, &(struct Runs){.count = 1, .bytes = bytes, .pitch = 0, .dst_offsets = &no_offset},
               from, to, (struct PrefetchList){.src = 0, .offsets = scratch->prefetch_addresses, .count = prefetches});
}

// Wide pieces

// Points to the byte of an input that belongs at some offset of the output.
struct Cursor {
  const struct Group* group;
  const void* const* src;
  int64_t inputs_left;  // In the group, counting the current input.
  int64_t row, offset;  // Within the input.
};

// Returns the cursor for an offset of the output. The tests for zero spare the common case its divisions.
static struct Cursor seek(const struct Join* join, int64_t offset) {
  struct Cursor cursor = {.group = join->groups, .src = join->srcs};
  if (offset) {
    cursor.row = offset / join->row_bytes;
    offset %= join->row_bytes;
  }
  for (; offset >= cursor.group->count * cursor.group->bytes; cursor.group++) {
    offset -= cursor.group->count * cursor.group->bytes;
    cursor.src += cursor.group->count;
  }
  cursor.inputs_left = cursor.group->count;
  if (offset) {
    cursor.src += offset / cursor.group->bytes;
    cursor.inputs_left -= offset / cursor.group->bytes;
    cursor.offset = offset % cursor.group->bytes;
  }
  return cursor;
}

// Returns the rest of the current piece, up to `max_bytes`, and moves the cursor past that span.
INLINE struct Span take_span(const struct Join* join, struct Cursor* cursor, int64_t max_bytes) {
  const struct Span span = {
      .start = (uintptr_t)*cursor->src + cursor->row * cursor->group->pitch + cursor->offset,
      .bytes = MIN(cursor->group->bytes - cursor->offset, max_bytes),
  };
  cursor->offset += span.bytes;
  if (cursor->offset < cursor->group->bytes) return span;

  cursor->offset = 0;  // Go on to the next input.
  cursor->src++;
  cursor->inputs_left--;
  if (cursor->inputs_left) return span;

  cursor->group++;  // Go on to the next group, which may be in the next row.
  if (cursor->group == join->groups_end) {
    cursor->group = join->groups;
    cursor->src = join->srcs;
    cursor->row++;
  }
  cursor->inputs_left = cursor->group->count;
  return span;
}

// A RangeWork whose units are bytes of the output.
static bool copy_wide_pieces(const void* job, int64_t first, int64_t last) {
  const struct Join* join = job;
  for (struct Cursor cursor = seek(join, first); first < last;) {
    const struct Span span = take_span(join, &cursor, last - first);
    memcpy(join->dst + first, (const void*)span.start, span.bytes);
    first += span.bytes;
  }
  return true;
}

// A RangeWork whose units are bytes of the output. Each iteration lists the spans of the next window,
// and then writes the current window while it prefetches those spans. The first current window is empty.
static bool stream_wide_pieces(const void* job, int64_t first, int64_t last) {
  const struct Join* join = job;
  struct Scratch* scratch = new_scratch();
  if (!scratch) return false;
  struct Cursor cursor = seek(join, first);
  // The current window is the output from `first` to `listed`, and has `span_count` spans.
  for (int64_t listed = first, span_count = 0, parity = 0; first < last; parity ^= 1) {
    const struct Span* spans = scratch->spans[parity];
    struct Span* next_spans = scratch->spans[!parity];
    struct Span* next_end = next_spans;
    char* to = join->dst + first;
    const int64_t bytes = listed - first;

    // List the next window. It ends on a line of the output, unless it is a single huge piece.
    const int64_t rest_of_piece = MIN(cursor.group->bytes - cursor.offset, last - listed);
    const int64_t stop = MIN(listed + join->window - (int64_t)((uintptr_t)(join->dst + listed) % LINE_BYTES), last);
    int64_t prefetches = 0;
    if (rest_of_piece >= HUGE_PIECE_BYTES) {
      *next_end++ = take_span(join, &cursor, rest_of_piece);
      listed += rest_of_piece;
    }
    for (; listed < stop && next_end < next_spans + MAX_SPANS; listed += next_end++->bytes) {
      *next_end = take_span(join, &cursor, stop - listed);
      prefetches = add_prefetches(scratch, prefetches, *next_end);
    }

    // Write the current window.
    if (bytes >= HUGE_PIECE_BYTES) {
      memcpy(to, (const void*)spans->start, bytes);
    } else if (span_count == 1 && ((uintptr_t)to | bytes) % LINE_BYTES == 0) {
      // With no partial line, the kernel reads nothing outside the span, so no buffer is needed.
      stream_run(scratch, (const char*)spans->start, to, bytes, prefetches);
    } else {
      for (int64_t i = 0, offset = 0; i < span_count; offset += spans[i++].bytes) {
        memcpy(scratch->buffer + offset, (const void*)spans[i].start, spans[i].bytes);
      }
      stream_run(scratch, scratch->buffer, to, bytes, prefetches);
    }
    first += bytes;
    span_count = next_end - next_spans;
  }
  writer_flush(&scratch->writer);
  free(scratch);
  return true;
}

// Thin pieces

// Writes `rows` rows of the output, from `first_row` on, to `to`. row_starts[i] is i * join->row_bytes.
//
// Joining a group is a transpose whose items are the pieces. The inputs are the rows of the kernel's
// matrix, so their addresses serve as its row offsets, and the output's rows are its columns.
static void fill_rows(const struct Join* join, int64_t first_row, int64_t rows, char* to, const int64_t* row_starts) {
  const void* const* src = join->srcs;
  for (const struct Group* g = join->groups; g < join->groups_end; src += g->count, to += g->count * g->bytes, g++) {
    struct Matrix matrix = {
        .item_bytes = g->bytes,
        .rows = g->count,
        .columns = {.extent = rows, .src = g->pitch, .dst = join->row_bytes},
        .batch = {.extent = 1},
        .row_offsets = (const int64_t*)src,
        .column_offsets = row_starts,
    };
    const bool contiguous = g->pitch == g->bytes;
    const bool fills_row = g->count > 1 && g->count * g->bytes == join->row_bytes;
    if (contiguous && fills_row && join->row_bytes < LANE_BYTES && HAS_ONE_BIT(g->bytes) &&
        rows * g->bytes >= 2 * LANE_BYTES) {
      active_kernels()->interleave(&matrix, first_row * g->pitch, to);
    } else if (g->count >= 4) {  // That is enough for `by_items`.
      for (int64_t done = 0; done < rows; done += ROWS_PER_KERNEL_CALL) {
        matrix.columns.extent = MIN(rows - done, ROWS_PER_KERNEL_CALL);
        Kernel* kernel = contiguous ? square_kernel_for(g->bytes, g->count, matrix.columns.extent) : NULL;
        if (!kernel) kernel = active_kernels()->by_items;
        kernel(&matrix, (first_row + done) * g->pitch, to + done * join->row_bytes);
      }
    } else {
      for (int64_t i = 0; i < g->count; i++) {
        active_kernels()->strided_row(&matrix, (uintptr_t)src[i] + first_row * g->pitch, to + i * g->bytes);
      }
    }
  }
}

// A RangeWork whose units are rows of the output.
static bool join_thin_pieces(const void* job, int64_t first, int64_t last) {
  const struct Join* join = job;
  int64_t row_starts[ROWS_PER_KERNEL_CALL];
  for (int64_t i = 0; i < MIN(last - first, ROWS_PER_KERNEL_CALL); i++) row_starts[i] = i * join->row_bytes;
  struct Scratch* scratch = join->streams ? new_scratch() : NULL;
  if (join->streams && !scratch) return false;
  for (int64_t row = first, rows; row < last; row += rows) {
    rows = MIN(join->window, last - row);
    char* to = join->dst + row * join->row_bytes;
    fill_rows(join, row, rows, scratch ? scratch->buffer : to, row_starts);
    if (!scratch) continue;

    // Prefetch the next window of each input whose rows go forwards, with less than a line between them.
    int64_t prefetches = 0;
    const void* const* src = join->srcs;
    for (const struct Group* g = join->groups; g < join->groups_end; src += g->count, g++) {
      for (int64_t i = 0; i < g->count && g->pitch > 0 && g->pitch < g->bytes + LINE_BYTES; i++) {
        const struct Span next = {.start = (uintptr_t)src[i] + (row + rows) * g->pitch, .bytes = rows * g->pitch};
        prefetches = add_prefetches(scratch, prefetches, next);
      }
    }
    stream_run(scratch, scratch->buffer, to, rows * join->row_bytes, prefetches);
  }
  if (scratch) {
    writer_flush(&scratch->writer);
    free(scratch);
  }
  return true;
}

bool ortgpu_join(const struct Group* groups, size_t group_count, size_t height, const void* const* srcs, void* dst,
                 int threads) {
  struct Join join = {
      .groups = groups,
      .groups_end = groups + group_count,
      .srcs = srcs,
      .window = ortgpu_settings.tile_bytes / 2,
      .dst = dst,
  };
  for (const struct Group* g = groups; g < join.groups_end; g++) {
    join.inputs += g->count;
    join.row_bytes += g->count * g->bytes;
  }
  const size_t bytes = height * join.row_bytes;
  if (!bytes) return true;
  join.streams = should_stream_long_runs(dst, bytes);
  if (join.row_bytes >= MIN_WIDE_PIECE_BYTES * join.inputs) {
    return parallel_for(join.streams ? stream_wide_pieces : copy_wide_pieces, &join, bytes, bytes, threads);
  }
  join.window = ceil_div(join.window, WINDOW_ROW_UNIT * join.row_bytes) * WINDOW_ROW_UNIT;  // From bytes to rows.
  join.streams &= join.window * join.row_bytes <= BUFFER_BYTES;
  return parallel_for(join_thin_pieces, &join, height, bytes, threads);
}

bool ortgpu_stack(const void* const* srcs, size_t count, size_t bytes, void* dst, int threads) {
  return ortgpu_join(&(struct Group){.count = count, .bytes = bytes, .pitch = 0}, 1, 1, srcs, dst, threads);
}
