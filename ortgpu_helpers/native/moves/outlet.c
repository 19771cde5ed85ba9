// Sends a buffer to the output, past the caches. A line that a run fills in part is stored in the
// ordinary way, which reads it first, unless the next run takes up from there.
#include "parts.h"

INLINE int64_t past_line(const char* address) { return (uintptr_t)address % LINE; }

static bool takes_up(const struct Outlet* o, const struct Runs* runs, const char* dst) {
  return o->runs.count == runs->count && o->dst + o->runs.bytes == dst;
}

// Fetches the partial lines that `pour` will store, while the buffer fills.
void announce(const struct Outlet* o, const struct Runs* runs, const char* dst) {
  if (takes_up(o, runs, dst)) return;
  for (int64_t k = 0; k < runs->count; k++)
    if (past_line(dst + runs->places[k])) PREFETCH(dst + runs->places[k]);
  for (int64_t k = 0; k < o->runs.count; k++) {
    const char* end = o->dst + o->runs.places[k] + o->runs.bytes;
    if (past_line(end)) PREFETCH(end);
  }
}

void drain(const struct Outlet* o) {
  for (int64_t k = 0; k < o->runs.count; k++) {
    char* end = o->dst + o->runs.places[k] + o->runs.bytes;
    if (past_line(end)) memcpy(end - past_line(end), o->waiting + k * LINE, past_line(end));
  }
}

void pour(struct Outlet* o, const struct Runs* runs, const char* buffer, char* dst, struct Ahead ahead) {
  const bool joined = takes_up(o, runs, dst), brief = !joined && runs->bytes < LINE;
  if (!joined) drain(o);
  if (!brief) kernels()->stream(runs, buffer, dst, joined, o->waiting, &ahead);
  for (int64_t k = 0; !joined && k < runs->count; k++) {
    char* start = dst + runs->places[k];
    if (brief || past_line(start))
      memcpy(start, buffer + k * runs->pitch, brief ? runs->bytes : LINE - past_line(start));
  }
  o->runs = *runs, o->dst = dst;
  if (brief) o->runs.count = 0;
}
