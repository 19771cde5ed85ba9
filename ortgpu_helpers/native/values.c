// Work on OrtValues that happens once per iteration, where Python would cost ten times as much.
#include <string.h>

#include "shim.h"

void* read_tensor(const void* value, struct Tensor* out) {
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
