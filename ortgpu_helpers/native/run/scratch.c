// Allocates and frees the temporary memory of a fused node's run. scratch.h describes the interface.
//
// ONNX Runtime (ORT) has one call that allocates for a kernel's stream, KernelContext_GetScratchBuffer, but that
// ends the process when memory runs out. So we ask the allocator itself, which then knows of no stream.
//
// ORT's arena offers such a block to every stream as soon as it is freed. So before freeing one, the host waits for
// the kernels that use it. Slabs spare short runs that wait.
#include "scratch.h"

#include <pthread.h>

#include "../standalone/standalone.h"

enum { PER_THREAD_STREAM = 2 };  // cudaStreamPerThread: one handle, which means another stream in each thread

static pthread_mutex_t slabs_lock = PTHREAD_MUTEX_INITIALIZER;  // guards the slabs of all sessions

// Marks a slab as in use, and returns it. That is an idle one of this stream if possible, and else one that no stream
// has had. Returns null if there is neither.
static struct Slab* claim_slab(struct Slab* slabs, word stream) {
  struct Slab* chosen = NULL;
  pthread_mutex_lock(&slabs_lock);
  for (struct Slab* slab = slabs; slab < slabs + SLABS; slab++) {
    if (slab->in_use) continue;
    if (slab->address && slab->stream == stream) chosen = slab;
    if (!slab->address && !chosen) chosen = slab;
  }
  if (chosen) {
    chosen->in_use = true;
    chosen->stream = stream;
  }
  pthread_mutex_unlock(&slabs_lock);
  return chosen;
}

// Makes a slab the run's buffer, if one can be had.
static void borrow_slab(struct Scratch* scratch) {
  struct Slab* slabs = scratch->slabs;
  scratch->slabs = NULL;  // A run tries only once.
  if ((word)scratch->stream == PER_THREAD_STREAM) return;
  struct Slab* slab = claim_slab(slabs, (word)scratch->stream);
  if (!slab) return;
  scratch->slab = slab;
  if (!slab->address) slab->address = allocate_block(scratch->link, SLAB_BYTES);
  if (!slab->address) return;
  scratch->buffer = slab->address;
  scratch->buffer_bytes = SLAB_BYTES;
}

static Error allocate_from_session(struct Scratch* scratch, size_t bytes, word* address) {
  if (!scratch->allocator)
    TRY(error_of(ortgpu_api.KernelContext_GetAllocator(scratch->context, scratch->memory_info, &scratch->allocator)));
  struct StreamHint hint = {.handle = scratch->stream};
  stream_hint = &hint;
  void* status = ortgpu_api.AllocatorAlloc(scratch->allocator, bytes, address);
  stream_hint = NULL;
  scratch->is_stream_ordered = hint.was_read;
  if (!status && *address) return NULL;

  const char* cause = status ? ortgpu_api.GetErrorMessage(status) : "the allocator gave none";
  const Error error = fail("there is no memory for %zu bytes of scratch: %s", bytes, cause);
  if (status) ortgpu_api.ReleaseStatus(status);
  return error;
}

Error allocate_scratch(struct Scratch* scratch, size_t bytes, word* address) {
  if (scratch->slabs && bytes <= SLAB_BYTES) borrow_slab(scratch);
  if (bytes > scratch->buffer_bytes - scratch->buffer_used) return allocate_from_session(scratch, bytes, address);
  *address = scratch->buffer + scratch->buffer_used;
  scratch->buffer_used += (bytes + SCRATCH_ALIGNMENT - 1) / SCRATCH_ALIGNMENT * SCRATCH_ALIGNMENT;
  return NULL;
}

void free_scratch(struct Scratch* scratch, word address) {
  const bool is_in_buffer = scratch->buffer <= address && address < scratch->buffer + scratch->buffer_bytes;
  if (is_in_buffer) return;  // The buffer is reused only by the next run.
  if (*scratch->link->has_queued_work && !scratch->is_stream_ordered) {
    const Error error = wait_for_stream(scratch->link, scratch->stream);
    if (!scratch->wait_status) scratch->wait_status = status_of(error);
  }
  void* status = ortgpu_api.AllocatorFree(scratch->allocator, address);
  if (status) ortgpu_api.ReleaseStatus(status);
}

void* end_scratch(struct Scratch* scratch) {
  if (scratch->allocator) ortgpu_api.ReleaseAllocator(scratch->allocator);
  if (scratch->slab) {
    pthread_mutex_lock(&slabs_lock);
    scratch->slab->in_use = false;
    pthread_mutex_unlock(&slabs_lock);
  }
  return scratch->wait_status;
}
