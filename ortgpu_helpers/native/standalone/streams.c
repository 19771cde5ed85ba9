// Standalone mode's OrtSyncStreamImpl and OrtSyncNotificationImpl.
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "standalone.h"

struct Streams {
  pthread_mutex_t lock;    // for the rest of this, and for each stream's changing part
  pthread_rwlock_t alive;  // Its readers wait for streams that are not their own.
  uint64_t clock;
  void* by_handle;
  struct Stream* busy;
};

struct Stream {
  void* handle;  // Python fills these four: ort/standalone/streams.py.
  const struct Link* link;
  const void* notification;  // of which each new one is a copy
  void* (*follow)(void* self, void* consumer);

  const void* outer;            // the OrtSyncStream around it, once seen
  uint64_t oldest, newest;      // when its unfinished work was queued; `oldest` is 0 if it has none
  word run;                     // whose work that is; 0 if not known
  uint64_t activated, sync_id;  // of its last notification; the id is 0 if not known
  struct Stream* next_busy;
  char* _Atomic error;
};

struct Notification {
  void* stream;  // the whole OrtSyncStreamImpl
  uint64_t activated;
};

// A run goes by the thread that called ORT. On ORT's own threads, it is not known.
static _Thread_local bool running;
static word this_run(void) { return running ? (word)&running : 0; }
EXPORT void* ortgpu_on_run_start(void* provider, const void* options) { return running = true, NULL; }
EXPORT void* ortgpu_on_run_end(void* provider, const void* options, bool wait) { return running = false, NULL; }

EXPORT struct Streams* ortgpu_new_streams(void) {
  struct Streams* streams = calloc(1, sizeof *streams);
  if (streams) pthread_mutex_init(&streams->lock, NULL), pthread_rwlock_init(&streams->alive, NULL);
  return streams;
}

static int by_handle(const void* a, const void* b) { return (*(word*)a > *(word*)b) - (*(word*)a < *(word*)b); }

static struct Stream* find(struct Streams* streams, void* handle) {
  struct Stream** found = tfind(&handle, &streams->by_handle, by_handle);
  return found ? *found : NULL;
}

struct Stream* stream_of(struct Streams* streams, void* handle) {
  pthread_mutex_lock(&streams->lock);
  struct Stream* stream = find(streams, handle);
  pthread_mutex_unlock(&streams->lock);
  return stream;
}

// `SyncStream_GetImpl` would cast another provider's blindly.
struct Stream* stream_inside(struct Streams* streams, const void* outer) {
  if (!outer) return NULL;
  pthread_mutex_lock(&streams->lock);
  struct Stream* stream = find(streams, ortgpu_api.SyncStream_GetHandle(outer));
  if (stream) stream->outer = outer;
  pthread_mutex_unlock(&streams->lock);
  return stream;
}

const struct Link* link_of(const struct Stream* stream) { return stream->link; }

EXPORT void ortgpu_queued(struct Streams* streams, void* handle) {
  pthread_mutex_lock(&streams->lock);
  struct Stream* stream = find(streams, handle);
  if (stream) {
    stream->newest = ++streams->clock;
    stream->run = !stream->oldest || stream->run == this_run() ? this_run() : 0;
    if (!stream->oldest) stream->oldest = stream->newest, stream->next_busy = streams->busy, streams->busy = stream;
  }
  pthread_mutex_unlock(&streams->lock);
}

struct Moment moment_now(struct Streams* streams) {
  pthread_mutex_lock(&streams->lock);
  const struct Moment moment = {streams->clock, this_run()};
  pthread_mutex_unlock(&streams->lock);
  return moment;
}

// A stream that stands in the way of `precedes`.
static struct Stream* obstacle(struct Streams* streams, struct Moment moment, const struct Stream* consumer) {
  pthread_mutex_lock(&streams->lock);
  struct Stream* s = streams->busy;
  for (; s; s = s->next_busy) {
    if (s == consumer || s->oldest > moment.time || (moment.run && s->run && s->run != moment.run)) continue;
    const bool awaited = consumer && s->sync_id && s->activated > moment.time &&
                         ortgpu_api.GetSyncIdForLastWaitOnSyncStream(s->outer, consumer->outer) >= s->sync_id;
    if (!awaited) break;
  }
  pthread_mutex_unlock(&streams->lock);
  return s;
}

bool precedes(struct Streams* streams, struct Moment moment, const struct Stream* consumer) {
  return !obstacle(streams, moment, consumer);
}

// Waits only if work that was queued up to `time` is unfinished.
static Error drain_until(const struct Link* link, struct Stream* stream, uint64_t time) {
  struct Streams* streams = link->streams;
  pthread_mutex_lock(&streams->lock);
  const uint64_t newest = stream->oldest && stream->oldest <= time ? stream->newest : 0;
  pthread_mutex_unlock(&streams->lock);
  if (!newest) return NULL;
  const Error error = wait_for(link, stream->handle);  // After a fault, too, nothing is left to run.
  pthread_mutex_lock(&streams->lock);
  if (stream->oldest && stream->oldest <= newest) stream->oldest = newest + 1;
  if (stream->oldest > stream->newest) {
    struct Stream** at = &streams->busy;
    while (*at != stream) at = &(*at)->next_busy;
    *at = stream->next_busy, stream->oldest = 0;
  }
  pthread_mutex_unlock(&streams->lock);
  return error;
}

Error drain_stream(const struct Link* link, struct Stream* stream) { return drain_until(link, stream, UINT64_MAX); }

// ORT only logs what some slots return, so their errors wait for the end of the run.
static void* keep_error(struct Stream* stream, Error error) {
  char *none = NULL, *copy = error ? strdup(error) : NULL;
  if (copy && !atomic_compare_exchange_strong(&stream->error, &none, copy)) free(copy);
  return NULL;
}

Error outwait(const struct Link* link, struct Moment moment, bool keep) {
  Error error = NULL;
  pthread_rwlock_rdlock(&link->streams->alive);
  for (struct Stream* stream; !error && (stream = obstacle(link->streams, moment, NULL));)
    if ((error = drain_stream(link, stream)) && keep) error = keep_error(stream, error);
  pthread_rwlock_unlock(&link->streams->alive);
  return error;
}

EXPORT void ortgpu_outwait(const struct Link* link) { outwait(link, moment_now(link->streams), true); }

EXPORT bool ortgpu_add_stream(void* self) {
  struct Streams* streams = link_of(own(self))->streams;
  pthread_mutex_lock(&streams->lock);
  const bool added = tsearch(own(self), &streams->by_handle, by_handle);
  pthread_mutex_unlock(&streams->lock);
  return added;
}

EXPORT void ortgpu_remove_stream(void* self) {
  struct Stream* stream = own(self);
  struct Streams* streams = stream->link->streams;
  drain_stream(stream->link, stream);
  pthread_rwlock_wrlock(&streams->alive);
  pthread_mutex_lock(&streams->lock);
  tdelete(stream, &streams->by_handle, by_handle);
  pthread_mutex_unlock(&streams->lock);
  pthread_rwlock_unlock(&streams->alive);
  free(stream->error);
}

EXPORT void* ortgpu_flush(void* self) { return keep_error(own(self), drain_stream(link_of(own(self)), own(self))); }

EXPORT void* ortgpu_end_of_run(void* self) {
  ortgpu_flush(self);
  char* error = atomic_exchange(&((struct Stream*)own(self))->error, NULL);
  void* status = status_of(error);
  free(error);
  return status;
}

EXPORT void* ortgpu_create_notification(void* self, void** out) {
  if (!(*out = malloc(2 * SLOTS * sizeof(word) + sizeof(struct Notification)))) return status_of("out of memory");
  memcpy(*out, ((struct Stream*)own(self))->notification, SLOTS * sizeof(word));
  *(struct Notification*)own(*out) = (struct Notification){self, UINT64_MAX};
  return NULL;
}

EXPORT void ortgpu_release_notification(void* self) { free(self); }

// No event is recorded: whoever waits, waits for all that the stream has by then.
EXPORT void* ortgpu_activate(void* self) {
  struct Notification* notification = own(self);
  struct Stream* stream = own(notification->stream);
  struct Streams* streams = stream->link->streams;
  pthread_mutex_lock(&streams->lock);
  notification->activated = stream->activated = ++streams->clock;
  stream->sync_id =
      stream->outer ? ortgpu_api.SyncStream_GetSyncId(stream->outer) + 1 : 0;  // It rises just after this.
  pthread_mutex_unlock(&streams->lock);
  return NULL;
}

EXPORT void* ortgpu_wait_on_host(void* self) {
  const struct Notification* notification = own(self);
  struct Stream* stream = own(notification->stream);
  return keep_error(stream, drain_until(stream->link, stream, notification->activated));
}

EXPORT void* ortgpu_wait_on_device(void* self, const void* consumer) {
  void* producer = ((struct Notification*)own(self))->stream;
  struct Stream* stream = own(producer);
  const Error error = error_of(stream->follow(producer, ortgpu_api.SyncStream_GetHandle(consumer)));
  keep_error(stream, error);
  return error ? ortgpu_flush(producer) : NULL;  // The consumer must still come after.
}
