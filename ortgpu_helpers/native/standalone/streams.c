// Standalone mode's streams (OrtSyncStreamImpl) and notifications (OrtSyncNotificationImpl), and the record of their
// unfinished work. standalone.h explains the clock, and describes the functions that other files call.
//
// ONNX Runtime (ORT) orders two streams with a notification: the producer activates it, and then the host or another
// stream waits for it. Each activation raises the producer's "sync id", and ORT remembers the last id for which each
// consumer has waited.
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "standalone.h"

// All our streams on one GPU.
struct Streams {
  pthread_mutex_t lock;  // guards the members below `removal_lock`, and those of each stream that change
  // A thread holds this for reading while it waits for streams that are not its own, so that none is destroyed.
  pthread_rwlock_t removal_lock;
  uint64_t clock;
  void* by_handle;      // a tsearch tree of all streams
  struct Stream* busy;  // a list of the streams that have unfinished work
};

// The fields of one stream. Python fills the first four, whose twin is `Stream` in ort/capi/fields.py.
struct Stream {
  void* handle;  // It comes first, as it is the tree's key.
  const struct Link* link;
  const void* notification_template;  // a notification with its slots filled, of which each new one is a copy
  // Python makes the stream with handle `consumer` wait for the work that is queued on this one.
  void* (*make_wait)(void* self, void* consumer);

  const void* ort_stream;  // the OrtSyncStream that wraps it; null until the allocator has seen that
  uint64_t oldest_work;    // when the first of its unfinished work was queued; 0 if it has none
  uint64_t newest_work;    // when the last was
  word run;                // the run to which all that work belongs; 0 if there are several, or it is not known
  uint64_t activated_at;   // when a notification of this stream was last activated
  uint64_t sync_id;        // ORT's id of that activation; 0 if it is not known
  struct Stream* next_busy;
  char* _Atomic deferred_error;  // a message on the heap, or null
};

// The fields of one notification.
struct Notification {
  void* producer;         // an OrtSyncStreamImpl
  uint64_t activated_at;  // UINT64_MAX until it is activated
};

// Runs

// A run is identified by the thread that called ORT, that is, by the address of this variable in that thread.
// On ORT's own worker threads the run is not known.
static _Thread_local bool is_running;

static word current_run(void) { return is_running ? (word)&is_running : 0; }

// OrtEp.OnRunStart
EXPORT void* ortgpu_on_run_start(void* provider, const void* options) {
  is_running = true;
  return NULL;
}

// OrtEp.OnRunEnd
EXPORT void* ortgpu_on_run_end(void* provider, const void* options, bool sync_stream) {
  is_running = false;
  return NULL;
}

// The set of streams

// Returns an empty set, which is never freed, or null if there is no memory.
EXPORT struct Streams* ortgpu_new_streams(void) {
  struct Streams* streams = calloc(1, sizeof *streams);
  if (!streams) return NULL;
  pthread_mutex_init(&streams->lock, NULL);
  pthread_rwlock_init(&streams->removal_lock, NULL);
  return streams;
}

static int compare_handles(const void* a, const void* b) {
  const word first = *(const word*)a, second = *(const word*)b;
  return first < second ? -1 : first > second;
}

// The caller holds the lock.
static struct Stream* find_stream(struct Streams* streams, void* handle) {
  struct Stream** node = tfind(&handle, &streams->by_handle, compare_handles);
  return node ? *node : NULL;
}

struct Stream* stream_with_handle(struct Streams* streams, void* handle) {
  pthread_mutex_lock(&streams->lock);
  struct Stream* stream = find_stream(streams, handle);
  pthread_mutex_unlock(&streams->lock);
  return stream;
}

// This goes by the handle, because ORT's SyncStream_GetImpl would treat another provider's stream as ours.
struct Stream* stream_inside(struct Streams* streams, const void* ort_stream) {
  if (!ort_stream) return NULL;
  pthread_mutex_lock(&streams->lock);
  struct Stream* stream = find_stream(streams, ortgpu_api.SyncStream_GetHandle(ort_stream));
  if (stream) stream->ort_stream = ort_stream;
  pthread_mutex_unlock(&streams->lock);
  return stream;
}

const struct Link* link_of(const struct Stream* stream) { return stream->link; }

// Adds a new OrtSyncStreamImpl to its set. Returns false if there is no memory.
EXPORT bool ortgpu_add_stream(void* self) {
  struct Stream* stream = fields_of(self);
  struct Streams* streams = stream->link->streams;
  pthread_mutex_lock(&streams->lock);
  const bool added = tsearch(stream, &streams->by_handle, compare_handles) != NULL;
  pthread_mutex_unlock(&streams->lock);
  return added;
}

// Waits for an OrtSyncStreamImpl's work, and takes it out of its set. Python may then destroy it.
EXPORT void ortgpu_remove_stream(void* self) {
  struct Stream* stream = fields_of(self);
  struct Streams* streams = stream->link->streams;
  drain_stream(stream->link, stream);
  pthread_rwlock_wrlock(&streams->removal_lock);
  pthread_mutex_lock(&streams->lock);
  tdelete(stream, &streams->by_handle, compare_handles);
  pthread_mutex_unlock(&streams->lock);
  pthread_rwlock_unlock(&streams->removal_lock);
  free(stream->deferred_error);
}

// Unfinished work

EXPORT void ortgpu_note_queued(struct Streams* streams, void* handle) {
  pthread_mutex_lock(&streams->lock);
  struct Stream* stream = find_stream(streams, handle);
  if (stream) {
    stream->newest_work = ++streams->clock;
    const bool was_idle = stream->oldest_work == 0;
    if (was_idle) {
      stream->oldest_work = stream->newest_work;
      stream->run = current_run();
      stream->next_busy = streams->busy;
      streams->busy = stream;
    } else if (stream->run != current_run()) {
      stream->run = 0;
    }
  }
  pthread_mutex_unlock(&streams->lock);
}

struct Timestamp timestamp_now(struct Streams* streams) {
  pthread_mutex_lock(&streams->lock);
  const struct Timestamp timestamp = {streams->clock, current_run()};
  pthread_mutex_unlock(&streams->lock);
  return timestamp;
}

// Returns whether a busy stream's work could use a block that was freed at `freed`. Work that was queued later
// cannot, and nor can the work of another run. The caller holds the lock.
static bool may_use_block(const struct Stream* stream, struct Timestamp freed) {
  const bool is_other_run = freed.run && stream->run && stream->run != freed.run;
  return stream->oldest_work <= freed.time && !is_other_run;
}

// Returns whether `consumer` has waited for a notification that `producer` activated after `time`.
// The caller holds the lock.
static bool has_waited_since(const struct Stream* consumer, const struct Stream* producer, uint64_t time) {
  if (producer->sync_id == 0 || producer->activated_at <= time) return false;
  return ortgpu_api.GetSyncIdForLastWaitOnSyncStream(producer->ort_stream, consumer->ort_stream) >= producer->sync_id;
}

// Returns a stream that makes `is_safe_to_reuse` false, or null if there is none.
static struct Stream* find_conflict(struct Streams* streams, struct Timestamp freed, const struct Stream* consumer) {
  pthread_mutex_lock(&streams->lock);
  struct Stream* stream = streams->busy;
  for (; stream; stream = stream->next_busy) {
    if (stream == consumer || !may_use_block(stream, freed)) continue;
    if (!consumer || !has_waited_since(consumer, stream, freed.time)) break;
  }
  pthread_mutex_unlock(&streams->lock);
  return stream;
}

bool is_safe_to_reuse(struct Streams* streams, struct Timestamp freed, const struct Stream* consumer) {
  return find_conflict(streams, freed, consumer) == NULL;
}

// Waiting

// Records that a stream's work is over up to `time`. Another thread may have queued more since, or waited too.
static void note_finished(struct Streams* streams, struct Stream* stream, uint64_t time) {
  pthread_mutex_lock(&streams->lock);
  if (stream->oldest_work && stream->oldest_work <= time) stream->oldest_work = time + 1;
  const bool is_now_idle = stream->oldest_work > stream->newest_work;
  if (is_now_idle) {
    struct Stream** link = &streams->busy;
    while (*link != stream) link = &(*link)->next_busy;
    *link = stream->next_busy;
    stream->oldest_work = 0;
  }
  pthread_mutex_unlock(&streams->lock);
}

// Waits for all work on a stream, unless the work that was queued up to `time` is known to be over.
static Error drain_until(const struct Link* link, struct Stream* stream, uint64_t time) {
  struct Streams* streams = link->streams;
  pthread_mutex_lock(&streams->lock);
  const bool must_wait = stream->oldest_work && stream->oldest_work <= time;
  const uint64_t newest_work = stream->newest_work;
  pthread_mutex_unlock(&streams->lock);
  if (!must_wait) return NULL;
  const Error error = wait_for_stream(link, stream->handle);
  note_finished(streams, stream, newest_work);  // After an error, too, nothing is left to run.
  return error;
}

Error drain_stream(const struct Link* link, struct Stream* stream) { return drain_until(link, stream, UINT64_MAX); }

// Keeps a stream's first error for `ortgpu_end_of_run`. ORT would only log an error from most of a stream's slots.
static void defer_error(struct Stream* stream, Error error) {
  if (!error) return;
  char* message = strdup(error);
  char* no_error = NULL;
  if (message && !atomic_compare_exchange_strong(&stream->deferred_error, &no_error, message)) free(message);
}

Error wait_for_timestamp(const struct Link* link, struct Timestamp timestamp, enum OnError on_error) {
  Error error = NULL;
  pthread_rwlock_rdlock(&link->streams->removal_lock);
  while (!error) {
    struct Stream* stream = find_conflict(link->streams, timestamp, NULL);
    if (!stream) break;
    if (on_error == DEFER_ERROR)
      defer_error(stream, drain_stream(link, stream));
    else
      error = drain_stream(link, stream);
  }
  pthread_rwlock_unlock(&link->streams->removal_lock);
  return error;
}

// Waits for all queued work that could use a block that Python is about to free.
EXPORT void ortgpu_wait_before_free(const struct Link* link) {
  wait_for_timestamp(link, timestamp_now(link->streams), DEFER_ERROR);
}

// The slots of a stream

// OrtSyncStreamImpl.Flush
EXPORT void* ortgpu_flush(void* self) {
  struct Stream* stream = fields_of(self);
  defer_error(stream, drain_stream(stream->link, stream));
  return NULL;
}

// OrtSyncStreamImpl.OnSessionRunEnd. It waits for the stream, and reports any error that was deferred.
EXPORT void* ortgpu_end_of_run(void* self) {
  struct Stream* stream = fields_of(self);
  ortgpu_flush(self);
  char* message = atomic_exchange(&stream->deferred_error, NULL);
  void* status = status_of(message);
  free(message);
  return status;
}

// OrtSyncStreamImpl.CreateNotification. ORT makes these in every run, so Python has no part in it.
EXPORT void* ortgpu_create_notification(void* self, void** out) {
  const struct Stream* stream = fields_of(self);
  void* notification = malloc(2 * SLOTS * sizeof(word) + sizeof(struct Notification));  // as shim.h lays it out
  *out = notification;
  if (!notification) return status_of("out of memory");
  memcpy(notification, stream->notification_template, SLOTS * sizeof(word));
  *(struct Notification*)fields_of(notification) = (struct Notification){self, UINT64_MAX};
  return NULL;
}

// The slots of a notification

// OrtSyncNotificationImpl.Release
EXPORT void ortgpu_release_notification(void* self) { free(self); }

// OrtSyncNotificationImpl.Activate. No event is recorded: whoever waits will wait for all that the stream has by then.
EXPORT void* ortgpu_activate(void* self) {
  struct Notification* notification = fields_of(self);
  struct Stream* stream = fields_of(notification->producer);
  struct Streams* streams = stream->link->streams;
  pthread_mutex_lock(&streams->lock);
  stream->activated_at = ++streams->clock;
  notification->activated_at = stream->activated_at;
  // ORT raises the sync id by one when this slot has returned.
  stream->sync_id = stream->ort_stream ? ortgpu_api.SyncStream_GetSyncId(stream->ort_stream) + 1 : 0;
  pthread_mutex_unlock(&streams->lock);
  return NULL;
}

// OrtSyncNotificationImpl.WaitOnHost
EXPORT void* ortgpu_wait_on_host(void* self) {
  const struct Notification* notification = fields_of(self);
  struct Stream* stream = fields_of(notification->producer);
  defer_error(stream, drain_until(stream->link, stream, notification->activated_at));
  return NULL;
}

// OrtSyncNotificationImpl.WaitOnDevice. `consumer` is the OrtSyncStream that must wait.
EXPORT void* ortgpu_wait_on_device(void* self, const void* consumer) {
  const struct Notification* notification = fields_of(self);
  void* producer = notification->producer;
  struct Stream* stream = fields_of(producer);
  const Error error = error_of(stream->make_wait(producer, ortgpu_api.SyncStream_GetHandle(consumer)));
  if (!error) return NULL;
  defer_error(stream, error);
  return ortgpu_flush(producer);  // The consumer must still come after the producer, so the host waits instead.
}
