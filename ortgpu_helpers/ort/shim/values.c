// Work on OrtValues that happens once per iteration, where Python would cost ten times as much.
#include <stdio.h>
#include <string.h>

#include "shim.h"

static void* read_tensor(const void* value, struct Tensor* out) {
  if (!value) return ortgpu_api.CreateStatus(ORT_FAIL, "an OrtValue is null");
  TRY(ortgpu_api.GetTensorElementTypeAndShapeDataReference(value, &out->type, &out->shape, &out->rank));
  return ortgpu_api.GetTensorData(value, &out->data);
}

EXPORT void* ortgpu_describe(const void* value, struct Tensor* out) {
  TRY(read_tensor(value, out));
  return ortgpu_api.GetTensorSizeInBytes(value, &out->bytes);
}

// Collects the data pointers of `values`. `*alike` becomes the number of leading values that have
// the type and shape of the first.
EXPORT void* ortgpu_collect(const void* const* values, size_t count, const void** pointers, size_t* alike) {
  struct Tensor first, next;
  TRY(read_tensor(values[0], &first));
  for (*alike = 0; *alike < count; ++*alike) {
    TRY(read_tensor(values[*alike], &next));
    if (next.type != first.type || next.rank != first.rank) break;
    if (first.rank && memcmp(next.shape, first.shape, first.rank * sizeof *first.shape)) break;
    pointers[*alike] = next.data;
  }
  return NULL;
}

// MemcpyFromHost and MemcpyToHost beside the CUDA provider. ORT does the waiting.
enum { MEMCPY_ASYNC, PUSH_CONTEXT, POP_CONTEXT, CONTEXT };  // the kernel's tail: the driver's, by address

EXPORT void* ortgpu_copy_node(void* self, void* context) {
  const void* input;
  void *output, *stream, *popped;
  struct Tensor from, to;
  TRY(ortgpu_api.KernelContext_GetInput(context, 0, &input));
  TRY(ortgpu_describe(input, &from));
  TRY(ortgpu_api.KernelContext_GetOutput(context, 0, from.shape, from.rank, &output));
  if (!from.bytes) return NULL;
  TRY(read_tensor(output, &to));
  TRY(ortgpu_api.KernelContext_GetGPUComputeStream(context, &stream));
  const word* driver = tail(self);
  int error = ((int (*)(word))driver[PUSH_CONTEXT])(driver[CONTEXT]);
  if (!error) {
    error = ((int (*)(const void*, const void*, size_t, void*))driver[MEMCPY_ASYNC])(to.data, from.data, from.bytes, stream);
    ((int (*)(void**))driver[POP_CONTEXT])(&popped);
  }
  if (!error) return NULL;
  char message[96];
  snprintf(message, sizeof message, "copying %zu bytes failed with CUDA driver error %d", from.bytes, error);
  return ortgpu_api.CreateStatus(ORT_FAIL, message);
}
