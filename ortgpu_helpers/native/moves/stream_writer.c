// Writes buffers to the output with streaming stores.
//
// A streaming store is only fast if it fills a whole line, but a run may start and end anywhere. So
// the writer keeps the last, partial line of each run. If the next write continues the same runs,
// it completes those lines and streams them. Otherwise the partial lines are written with ordinary
// stores, which are slower because the processor must first read each line.
//
// For each tile, call writer_prefetch, fill the buffer, and call writer_write. Call writer_flush once at the end.
#include "internal.h"

INLINE int64_t offset_in_line(const char* address) { return (uintptr_t)address % LINE_BYTES; }

// Returns whether each of these runs starts where the matching run of the latest write ended.
static bool continues_runs(const struct StreamWriter* writer, const struct Runs* runs, const char* dst) {
  return writer->runs.count == runs->count && writer->dst + writer->runs.bytes == dst;
}

// Prefetches the lines of the output that writer_write will need for ordinary stores.
void writer_prefetch(const struct StreamWriter* writer, const struct Runs* runs, const char* dst) {
  if (continues_runs(writer, runs, dst)) return;
  for (int64_t k = 0; k < runs->count; k++) {
    if (offset_in_line(dst + runs->dst_offsets[k])) PREFETCH(dst + runs->dst_offsets[k]);
  }
  for (int64_t k = 0; k < writer->runs.count; k++) {
    const char* end = writer->dst + writer->runs.dst_offsets[k] + writer->runs.bytes;
    if (offset_in_line(end)) PREFETCH(end);
  }
}

// Writes the partial lines that the latest write left, with ordinary stores.
void writer_flush(const struct StreamWriter* writer) {
  for (int64_t k = 0; k < writer->runs.count; k++) {
    char* end = writer->dst + writer->runs.dst_offsets[k] + writer->runs.bytes;
    const int64_t saved_bytes = offset_in_line(end);
    if (saved_bytes) memcpy(end - saved_bytes, writer->partial_lines + k * LINE_BYTES, saved_bytes);
  }
}

// Writes the runs in `buffer` to the output at `dst`, and prefetches the listed lines of the source meanwhile.
void writer_write(struct StreamWriter* writer, const struct Runs* runs, const char* buffer, char* dst,
                  struct PrefetchList prefetch) {
  const bool continues = continues_runs(writer, runs, dst);
  const bool too_short = !continues && runs->bytes < LINE_BYTES;
  if (!continues) writer_flush(writer);
  if (!too_short) active_kernels()->stream(runs, buffer, dst, continues, writer->partial_lines, &prefetch);
  // Ordinary stores write what was not streamed: all of a short run, or else its first, partial line.
  for (int64_t k = 0; !continues && k < runs->count; k++) {
    char* start = dst + runs->dst_offsets[k];
    if (too_short || offset_in_line(start)) {
      memcpy(start, buffer + k * runs->pitch, too_short ? runs->bytes : LINE_BYTES - offset_in_line(start));
    }
  }
  writer->runs = *runs;
  writer->dst = dst;
  if (too_short) writer->runs.count = 0;  // No partial line is pending.
}
