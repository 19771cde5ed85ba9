// Standalone mode's streams, and what is known of the work on them.
//
// One clock orders all that happens on a GPU's streams. It ticks when work is queued, and when a
// notification is activated.
#pragma once
#include "../run/run.h"

// A point on that clock, as one of ONNX Runtime's runs sees it. Outside any, `run` is 0.
struct Moment {
  uint64_t time;
  word run;
};

struct Stream;

// Tells our allocator which stream this thread's next plain allocation is for.
struct StreamHint {
  void* handle;
  bool taken;
};
extern _Thread_local struct StreamHint* stream_hint;

EXPORT void ortgpu_queued(struct Streams* streams, void* handle);
struct Moment moment_now(struct Streams* streams);

// Ours with this handle, or within this OrtSyncStream. Null for any other.
struct Stream* stream_of(struct Streams* streams, void* handle);
struct Stream* stream_inside(struct Streams* streams, const void* outer);
const struct Link* link_of(const struct Stream* stream);

// Whether all that `consumer` does from now on comes after the work that may use a run's memory at
// that moment. With no consumer, whether that work is over.
bool precedes(struct Streams* streams, struct Moment moment, const struct Stream* consumer);

// These wait, and count that in `link`. With `keep`, a stream's error waits for the end of its run.
Error drain_stream(const struct Link* link, struct Stream* stream);
Error outwait(const struct Link* link, struct Moment moment, bool keep);
