// Reads the type, shape and address of ONNX Runtime's tensors. shim.h describes each function.
//
// Python calls these too: a Loop has a value for each iteration, and reading them through ctypes is far slower.
#include <string.h>

#include "shim.h"

void* read_tensor(const void* value, struct Tensor* tensor) {
  if (!value) return status_of("an OrtValue is null");
  TRY(ortgpu_api.GetTensorElementTypeAndShapeDataReference(value, &tensor->type, &tensor->shape, &tensor->rank));
  return ortgpu_api.GetTensorData(value, &tensor->data);
}

EXPORT void* ortgpu_describe(const void* value, struct Tensor* tensor) {
  TRY(read_tensor(value, tensor));
  return ortgpu_api.GetTensorSizeInBytes(value, &tensor->bytes);
}

static bool same_type_and_shape(const struct Tensor* a, const struct Tensor* b) {
  if (a->type != b->type || a->rank != b->rank) return false;
  return a->rank == 0 || memcmp(a->shape, b->shape, a->rank * sizeof *a->shape) == 0;  // A scalar's may be null.
}

EXPORT void* ortgpu_collect(const void* const* values, size_t count, const void** pointers, size_t* matching) {
  struct Tensor first;
  TRY(read_tensor(values[0], &first));
  *matching = 0;
  for (size_t i = 0; i < count; i++) {
    struct Tensor tensor;
    TRY(read_tensor(values[i], &tensor));
    if (!same_type_and_shape(&tensor, &first)) break;
    pointers[i] = tensor.data;
    *matching = i + 1;
  }
  return NULL;
}
