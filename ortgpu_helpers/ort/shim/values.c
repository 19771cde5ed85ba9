// Work on OrtValues that happens once per iteration, where Python would cost ten times as much.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shim.h"

struct Tensor {
  const void* data;
  size_t bytes, rank;
  const int64_t* shape;
  int type;
};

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

static int failed(void* status) {
  if (status) ortgpu_api.ReleaseStatus(status);
  return status != NULL;
}

// ConcatOutput in host memory. Whatever is out of the ordinary goes, untouched, to the general
// version, which explains it.
typedef void* (*ConcatOutput)(void*, void*, const void* const*, size_t, char*, size_t);
enum { GENERAL_VERSION, CALL_COUNTER, PLAIN_TYPES };  // the helper's tail

EXPORT void* ortgpu_concat_on_host(void* self, void* stream, const void* const* values, size_t count, char* out, size_t room) {
  struct Tensor first;
  size_t alike = 0, total;
  const void** pointers = values && out && count ? calloc(count, sizeof *pointers) : NULL;
  int plain = pointers && !failed(ortgpu_describe(values[0], &first)) && first.type < 64 &&
              tail(self)[PLAIN_TYPES] >> first.type & 1 && !__builtin_mul_overflow(count, first.bytes, &total) &&
              total && total <= room && !failed(ortgpu_collect(values, count, pointers, &alike)) && alike == count;
  for (size_t i = 0; plain && i < count; i++)
    plain = (word)pointers[i] + first.bytes <= (word)out || (word)out + total <= (word)pointers[i];
  for (size_t i = 0; plain && i < count; i++) memcpy(out + i * first.bytes, pointers[i], first.bytes);
  free(pointers);
  if (!plain) return ((ConcatOutput)tail(self)[GENERAL_VERSION])(self, stream, values, count, out, room);
  __atomic_fetch_add((uint64_t*)tail(self)[CALL_COUNTER], 1, __ATOMIC_RELAXED);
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
