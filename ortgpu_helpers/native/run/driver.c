// What a run asks of a device, and the host's own way of doing it.
#include <string.h>

#include "../standalone/standalone.h"

void tally(const struct Link* link, enum Count what) {
  if (link->counts) atomic_fetch_add_explicit(&link->counts[what], 1, memory_order_relaxed);
}

static int enter(const struct Driver* driver) { return driver->context ? driver->push(driver->context) : 0; }

static int leave(const struct Driver* driver, int failure) {
  if (driver->context) driver->pop(&(word){0});
  return failure;
}

static Error explained(const struct Driver* driver, const char* action, int failure) {
  if (!failure) return NULL;
  const char* text = NULL;
  driver->explain(failure, &text);
  return fail("%s: %s failed with error %d: %s", driver->name, action, failure, text ? text : "unknown");
}

static void note_queued(const struct Link* link, void* stream) {
  if (link->streams) ortgpu_queued(link->streams, stream);
  if (link->unfinished) *link->unfinished = true;
}

Error queue_launch(const struct Link* link, const struct Launch* l, void** arguments, void* stream) {
  const struct Driver* d = link->driver;
  tally(link, LAUNCHES);
  int failure = enter(d);
  if (!failure && l->cooperative)
    failure = leave(
        d, d->launch_cooperative(l->kernel, l->blocks, 1, 1, l->threads, 1, 1, l->shared_bytes, stream, arguments));
  else if (!failure)
    failure =
        leave(d, d->launch(l->kernel, l->blocks, 1, 1, l->threads, 1, 1, l->shared_bytes, stream, arguments, NULL));
  note_queued(link, stream);
  return explained(d, "a launch", failure);
}

Error queue_copy(const struct Link* link, word to, word from, size_t bytes, void* stream) {
  const struct Driver* d = link->driver;
  int failure = enter(d);
  if (!failure) failure = leave(d, d->copy(to, from, bytes, stream));
  note_queued(link, stream);
  return explained(d, "a copy", failure);
}

Error wait_for(const struct Link* link, void* stream) {
  const struct Driver* d = link->driver;
  if (!d->wait) return NULL;
  tally(link, SYNCS);
  if (link->unfinished) *link->unfinished = false;
  int failure = enter(d);
  if (!failure) failure = leave(d, d->wait(stream));
  return explained(d, "work on a stream", failure);
}

word allocate_block(const struct Link* link, size_t bytes) {
  const struct Driver* d = link->driver;
  word address;
  if (!d->allocate || enter(d)) return 0;
  const int failure = d->allocate(&address, bytes);
  // Other libraries share CUDA's runtime, and would take its last error for their own.
  if (failure && d->clear_error) d->clear_error();
  return leave(d, failure) ? 0 : address;
}

// On the host, a kernel's stream is its way to ONNX Runtime's threads.
EXPORT int ortgpu_host_launch(void (*kernel)(void**, void*), unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                              unsigned by, unsigned bz, unsigned shared_bytes, void* stream, void** arguments,
                              void** extra) {
  kernel(arguments, stream);
  return 0;
}

EXPORT int ortgpu_host_copy(void* to, const void* from, size_t bytes, void* stream) {
  memmove(to, from, bytes);
  return 0;
}
