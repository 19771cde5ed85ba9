// Copies tensors between the host and the GPU for ONNX Runtime (ORT).
//
// ORT asks in two ways: it runs the MemcpyFromHost and MemcpyToHost nodes that it adds to a graph, and in
// standalone mode it calls our OrtDataTransferImpl for a run's inputs and outputs. ort/copies.py builds both structs.
#include "standalone/standalone.h"

// The fields of both structs. The twin is `Copier` in ort/capi/fields.py.
struct Copier {
  const struct Link* link;
  // Returns a status that explains why `source` cannot be copied to `target`.
  void* (*refuse)(void* self, const void* source, const void* target);
  word vendor_id, device_id;  // of our GPU
};

static bool is_host(const void* device) { return ortgpu_api.MemoryDevice_GetDeviceType(device) == ORT_CPU; }

static bool is_our_gpu(const struct Copier* copier, const void* device) {
  return ortgpu_api.MemoryDevice_GetDeviceType(device) == ORT_GPU &&
         ortgpu_api.MemoryDevice_GetVendorId(device) == copier->vendor_id &&
         ortgpu_api.MemoryDevice_GetDeviceId(device) == copier->device_id;
}

// Copies one OrtValue to another, on the stream with this handle.
// On a stream of ours or of the CUDA provider, the copy is only queued. On any other, it is over on return.
static void* start_copy(void* self, const void* source, const void* target, void* handle) {
  const struct Copier* copier = fields_of(self);
  const struct Link* link = copier->link;
  struct Tensor from, to;
  TRY(ortgpu_describe(source, &from));
  TRY(ortgpu_describe(target, &to));
  if (from.bytes != to.bytes || from.type == ORT_STRING) return copier->refuse(self, source, target);
  if (from.bytes == 0) return NULL;

  const bool standalone = link->streams != NULL;
  // The default stream is not ordered with ours, any of which may still be using either tensor.
  if (standalone && !handle) TRY(status_of(wait_for_timestamp(link, timestamp_now(link->streams), RETURN_ERROR)));
  TRY(status_of(queue_copy(link, (word)to.data, (word)from.data, from.bytes, handle)));
  if (standalone && !stream_with_handle(link->streams, handle)) return status_of(wait_for_stream(link, handle));
  return NULL;
}

// In standalone mode, waits for a copy whose target is on the host. Beside the CUDA provider, ORT does the waiting.
static void* finish_copy(const struct Copier* copier, const void* target, void* handle) {
  struct Streams* streams = copier->link->streams;
  if (!streams || !is_host(ortgpu_api.Value_GetMemoryDevice(target))) return NULL;
  struct Stream* stream = stream_with_handle(streams, handle);
  return stream ? status_of(drain_stream(link_of(stream), stream)) : NULL;
}

// OrtKernelImpl.Compute of MemcpyFromHost and MemcpyToHost.
EXPORT void* ortgpu_copy_node(void* self, void* context) {
  const void* input;
  void *output, *handle;
  struct Tensor tensor;
  TRY(ortgpu_api.KernelContext_GetInput(context, 0, &input));
  TRY(ortgpu_describe(input, &tensor));
  TRY(ortgpu_api.KernelContext_GetOutput(context, 0, tensor.shape, tensor.rank, &output));
  TRY(ortgpu_api.KernelContext_GetGPUComputeStream(context, &handle));
  if (!output) return NULL;
  TRY(start_copy(self, input, output, handle));
  return tensor.bytes ? finish_copy(fields_of(self), output, handle) : NULL;
}

// OrtDataTransferImpl.CanCopy. We copy within our GPU, and in both directions between it and the host.
EXPORT bool ortgpu_can_copy(const void* self, const void* from, const void* to) {
  const struct Copier* copier = fields_of(self);
  if (is_our_gpu(copier, from)) return is_host(to) || is_our_gpu(copier, to);
  return is_host(from) && is_our_gpu(copier, to);
}

// Returns the handle of one of an array of OrtSyncStreams. ORT may leave out the array, or any item of it.
static void* handle_at(void* const* ort_streams, size_t i) {
  return ort_streams && ort_streams[i] ? ortgpu_api.SyncStream_GetHandle(ort_streams[i]) : NULL;
}

// OrtDataTransferImpl.CopyTensors. All copies are queued before any wait, so that one wait serves a whole stream.
EXPORT void* ortgpu_copy_tensors(void* self, const void* const* sources, void* const* targets,
                                 void* const* ort_streams, size_t count) {
  for (size_t i = 0; i < count; i++) TRY(start_copy(self, sources[i], targets[i], handle_at(ort_streams, i)));
  for (size_t i = 0; i < count; i++) TRY(finish_copy(fields_of(self), targets[i], handle_at(ort_streams, i)));
  return NULL;
}
