// Launches, copies, waits and allocates through a device's table of functions. run.h describes each function.
//
// Each call makes the device's context current, counts the work for the session's report, and turns a failure into
// a message. The functions in the `cpu` device's table are at the end.
#include <string.h>

#include "../standalone/standalone.h"

void count_event(const struct Link* link, enum Event event) {
  if (link->counts) atomic_fetch_add_explicit(&link->counts[event], 1, memory_order_relaxed);
}

// The calling thread is ONNX Runtime's or the user's, so it may have any context current, and must get it back.
// Returns the driver's error code, which is 0 for success. Only after a success is `pop_context` called.
static int push_context(const struct Driver* driver) { return driver->context ? driver->push(driver->context) : 0; }

static void pop_context(const struct Driver* driver) {
  word popped;
  if (driver->context) driver->pop(&popped);
}

// Converts a driver's error code to an Error that names the action.
static Error error_from_code(const struct Driver* driver, const char* action, int code) {
  if (code == 0) return NULL;
  const char* text = NULL;
  driver->explain(code, &text);
  return fail("%s: %s failed with error %d: %s", driver->name, action, code, text ? text : "unknown");
}

// Tells those who decide when memory may be reused that the stream has unfinished work.
static void note_queued(const struct Link* link, void* stream) {
  if (link->streams) ortgpu_note_queued(link->streams, stream);
  if (link->has_queued_work) *link->has_queued_work = true;
}

Error queue_launch(const struct Link* link, const struct Launch* launch, void** arguments, void* stream) {
  const struct Driver* driver = link->driver;
  count_event(link, EVENT_LAUNCHES);
  int code = push_context(driver);
  if (code == 0) {
    const unsigned blocks = launch->blocks, threads = launch->threads, shared_bytes = launch->shared_bytes;
    if (launch->cooperative)
      code = driver->launch_cooperative(launch->kernel, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, arguments);
    else
      code = driver->launch(launch->kernel, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, arguments, NULL);
    pop_context(driver);
  }
  note_queued(link, stream);
  return error_from_code(driver, "a launch", code);
}

Error queue_copy(const struct Link* link, word to, word from, size_t bytes, void* stream) {
  const struct Driver* driver = link->driver;
  int code = push_context(driver);
  if (code == 0) {
    code = driver->copy(to, from, bytes, stream);
    pop_context(driver);
  }
  note_queued(link, stream);
  return error_from_code(driver, "a copy", code);
}

Error wait_for_stream(const struct Link* link, void* stream) {
  const struct Driver* driver = link->driver;
  if (!has_streams(driver)) return NULL;
  count_event(link, EVENT_SYNCS);
  if (link->has_queued_work) *link->has_queued_work = false;
  int code = push_context(driver);
  if (code == 0) {
    code = driver->wait(stream);
    pop_context(driver);
  }
  return error_from_code(driver, "work on a stream", code);
}

word allocate_block(const struct Link* link, size_t bytes) {
  const struct Driver* driver = link->driver;
  if (!driver->allocate || push_context(driver) != 0) return 0;
  word address;
  const int code = driver->allocate(&address, bytes);
  // Other libraries share CUDA's runtime, and would take its last error for their own.
  if (code != 0 && driver->clear_error) driver->clear_error();
  pop_context(driver);
  return code == 0 ? address : 0;
}

// The `cpu` device's `launch`, which runs the kernel at once. The kernel divides its own work, and its "stream" is
// a `struct ThreadPool` (node.c), or null for one thread.
EXPORT int ortgpu_host_launch(void (*kernel)(void** arguments, void* thread_pool), unsigned grid_x, unsigned grid_y,
                              unsigned grid_z, unsigned block_x, unsigned block_y, unsigned block_z,
                              unsigned shared_bytes, void* stream, void** arguments, void** extra) {
  kernel(arguments, stream);
  return 0;
}

// The `cpu` device's `copy`.
EXPORT int ortgpu_host_copy(void* to, const void* from, size_t bytes, void* stream) {
  memmove(to, from, bytes);
  return 0;
}
