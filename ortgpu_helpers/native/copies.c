// Copies between host and GPU: the two copy nodes, and standalone mode's OrtDataTransferImpl.
#include "standalone/standalone.h"

// ort/copies.py
struct Copier {
  const struct Link* link;
  void* (*refuse)(void* self, const void* source, const void* target);
  word vendor, index;
};

static bool is_host(const void* place) { return ortgpu_api.MemoryDevice_GetDeviceType(place) == ORT_CPU; }

// On a stream of ours or of the CUDA provider, the copy is only queued. Any other is waited for.
static void* copy(void* self, const void* source, const void* target, void* handle) {
  const struct Copier* copier = own(self);
  struct Tensor from, to;
  TRY(ortgpu_describe(source, &from));
  TRY(ortgpu_describe(target, &to));
  if (from.bytes != to.bytes || from.type == ORT_STRING) return copier->refuse(self, source, target);
  if (!from.bytes) return NULL;
  const struct Link* link = copier->link;
  if (link->streams && !handle) TRY(status_of(outwait(link, moment_now(link->streams), false)));
  TRY(status_of(queue_copy(link, (word)to.data, (word)from.data, from.bytes, handle)));
  return link->streams && !stream_of(link->streams, handle) ? status_of(wait_for(link, handle)) : NULL;
}

// In standalone mode, what goes to the host is there on return. A guest leaves that to ONNX Runtime.
static void* settle(const struct Copier* copier, const void* target, void* handle) {
  if (!copier->link->streams || !is_host(ortgpu_api.Value_GetMemoryDevice(target))) return NULL;
  struct Stream* stream = stream_of(copier->link->streams, handle);
  return stream ? status_of(drain_stream(link_of(stream), stream)) : NULL;
}

// MemcpyFromHost and MemcpyToHost
EXPORT void* ortgpu_copy_node(void* self, void* context) {
  const void* input;
  void *output, *stream;
  struct Tensor from;
  TRY(ortgpu_api.KernelContext_GetInput(context, 0, &input));
  TRY(ortgpu_describe(input, &from));
  TRY(ortgpu_api.KernelContext_GetOutput(context, 0, from.shape, from.rank, &output));
  TRY(ortgpu_api.KernelContext_GetGPUComputeStream(context, &stream));
  if (!output) return NULL;
  TRY(copy(self, input, output, stream));
  return from.bytes ? settle(own(self), output, stream) : NULL;
}

static bool is_ours(const struct Copier* copier, const void* place) {
  return ortgpu_api.MemoryDevice_GetDeviceType(place) == ORT_GPU &&
         ortgpu_api.MemoryDevice_GetVendorId(place) == copier->vendor &&
         ortgpu_api.MemoryDevice_GetDeviceId(place) == copier->index;
}

EXPORT bool ortgpu_can_copy(const void* self, const void* from, const void* to) {
  return is_ours(own(self), from) ? is_host(to) || is_ours(own(self), to) : is_host(from) && is_ours(own(self), to);
}

static void* handle_at(void* const* outers, size_t i) {
  return outers && outers[i] ? ortgpu_api.SyncStream_GetHandle(outers[i]) : NULL;
}

EXPORT void* ortgpu_copy_tensors(void* self, const void* const* sources, void* const* targets, void* const* outers,
                                 size_t count) {
  for (size_t i = 0; i < count; i++) TRY(copy(self, sources[i], targets[i], handle_at(outers, i)));
  for (size_t i = 0; i < count; i++) TRY(settle(own(self), targets[i], handle_at(outers, i)));
  return NULL;
}
