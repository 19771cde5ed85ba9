// ONNX Runtime (ORT) has one call that allocates for a kernel's stream, KernelContext_GetScratchBuffer,
// and that ends the process when memory runs out. So the allocator is asked with no stream.
//
// ORT's arena offers such a block to every stream the moment it is freed, so the host first waits for
// the kernels that use it. A slab spares short runs that wait.
#include "scratch.h"

#include <pthread.h>

#include "../standalone/standalone.h"

enum { PER_THREAD_STREAM = 2 };  // CUDA's one handle for a different stream in each thread

static pthread_mutex_t slabs_lock = PTHREAD_MUTEX_INITIALIZER;

static void borrow_slab(struct Scratch* scratch) {
  struct Slab* slabs = scratch->slabs;
  scratch->slabs = NULL;  // A run tries once.
  if ((word)scratch->stream == PER_THREAD_STREAM) return;
  struct Slab* slab = NULL;
  pthread_mutex_lock(&slabs_lock);
  for (struct Slab* next = slabs; next < slabs + SLABS; next++)
    if (!next->in_use && (next->address ? next->stream == (word)scratch->stream : !slab)) slab = next;
  if (slab) slab->in_use = true, slab->stream = (word)scratch->stream;
  pthread_mutex_unlock(&slabs_lock);
  if (!(scratch->slab = slab)) return;
  if (!slab->address) slab->address = allocate_block(scratch->link, SLAB_BYTES);
  if ((scratch->small = slab->address)) scratch->small_bytes = SLAB_BYTES;
}

Error take_scratch(struct Scratch* scratch, size_t bytes, word* address) {
  if (scratch->slabs && bytes <= SLAB_BYTES) borrow_slab(scratch);
  if (bytes <= scratch->small_bytes - scratch->small_used) {
    *address = scratch->small + scratch->small_used;
    scratch->small_used += (bytes + SCRATCH_ALIGNMENT - 1) / SCRATCH_ALIGNMENT * SCRATCH_ALIGNMENT;
    return NULL;
  }
  if (!scratch->allocator)
    TRY(error_of(ortgpu_api.KernelContext_GetAllocator(scratch->context, scratch->memory, &scratch->allocator)));
  struct StreamHint hint = {scratch->stream};
  stream_hint = &hint;
  void* status = ortgpu_api.AllocatorAlloc(scratch->allocator, bytes, address);
  stream_hint = NULL;
  scratch->knows_streams = hint.taken;
  if (!status && *address) return NULL;
  const char* cause = status ? ortgpu_api.GetErrorMessage(status) : "the allocator gave none";
  const Error error = fail("there is no memory for %zu bytes of scratch: %s", bytes, cause);
  if (status) ortgpu_api.ReleaseStatus(status);
  return error;
}

void give_scratch(struct Scratch* scratch, word address) {
  if (address - scratch->small < scratch->small_bytes) return;
  if (*scratch->link->unfinished && !scratch->knows_streams) {
    const Error error = wait_for(scratch->link, scratch->stream);
    if (!scratch->failure) scratch->failure = status_of(error);
  }
  void* status = ortgpu_api.AllocatorFree(scratch->allocator, address);
  if (status) ortgpu_api.ReleaseStatus(status);
}

void end_scratch(struct Scratch* scratch) {
  if (scratch->allocator) ortgpu_api.ReleaseAllocator(scratch->allocator);
  if (!scratch->slab) return;
  pthread_mutex_lock(&slabs_lock);
  scratch->slab->in_use = false;
  pthread_mutex_unlock(&slabs_lock);
}
