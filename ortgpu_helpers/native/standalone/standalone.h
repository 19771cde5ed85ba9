// Tracks the work on our GPU streams in standalone mode, where a session has no CUDA provider.
//
// There the streams and the allocator that ONNX Runtime (ORT) uses are ours, and the allocator must know when a freed
// block is safe to reuse. No CUDA event is recorded for that. Instead, one logical clock orders all that happens on a
// GPU's streams. It ticks when work is queued, and when ORT activates a notification. streams.c has the functions.
#pragma once
#include "../run/run.h"

// A reading of that clock.
struct Timestamp {
  uint64_t time;
  word run;  // identifies the ORT run during which it was read; 0 if that is not known
};

struct Stream;

// OrtAllocator.Alloc has no parameter for a stream. So a caller that has one names it here for the length of the call.
struct StreamHint {
  void* handle;
  bool was_read;  // Our allocator sets it, which tells the caller that the allocator was ours.
};
extern _Thread_local struct StreamHint* stream_hint;

// Records that work has been queued on the stream with this handle. A stream that is not ours is ignored.
EXPORT void ortgpu_note_queued(struct Streams* streams, void* handle);
struct Timestamp timestamp_now(struct Streams* streams);

// These return our stream with that CUDA handle, or inside that OrtSyncStream, or null if it is not ours.
struct Stream* stream_with_handle(struct Streams* streams, void* handle);
struct Stream* stream_inside(struct Streams* streams, const void* ort_stream);

// Returns the link of the session that made the stream.
const struct Link* link_of(const struct Stream* stream);

// Returns whether `consumer` may use a block that was freed at `freed`: whether all that it queues from now on will
// follow all work that could still use the block. With no consumer, that work must be over.
bool is_safe_to_reuse(struct Streams* streams, struct Timestamp freed, const struct Stream* consumer);

// The next two make the host wait, and count that in the report of `link`'s session.

// Waits for all work on one stream.
Error drain_stream(const struct Link* link, struct Stream* stream);

enum OnError {
  RETURN_ERROR,
  DEFER_ERROR,  // The caller cannot report a stream's error, so it is kept for the end of that stream's run.
};

// Waits for all work that could use memory of the timestamp's run, and was queued up to its time.
Error wait_for_timestamp(const struct Link* link, struct Timestamp timestamp, enum OnError on_error);
