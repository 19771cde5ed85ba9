// What the shim's files share. The shim knows none of ONNX Runtime's struct layouts: Python finds
// the functions that it needs, and puts the shim's functions into the slots where they belong.
#pragma once
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define TRY(call)                  \
  do {                             \
    void* status_ = (call);        \
    if (status_) return status_;   \
  } while (0)

typedef uintptr_t word;

// Each struct that we give to ORT has this many slots, and then as many words of our own.
enum { SLOTS = 64 };
static inline word* tail(const void* self) { return (word*)self + SLOTS; }

enum { ORT_FAIL = 1 };

// Filled by Python, in this order, before ORT can reach anything that uses it.
struct Api {
  void* (*CreateStatus)(int code, const char* message);
  void (*ReleaseStatus)(void* status);
  void* (*GetTensorData)(const void* value, const void** data);
  void* (*GetTensorSizeInBytes)(const void* value, size_t* size);
  void* (*GetTensorElementTypeAndShapeDataReference)(const void* value, int* type, const int64_t** shape, size_t* rank);
  void* (*KernelContext_GetInput)(const void* context, size_t index, const void** value);
  void* (*KernelContext_GetOutput)(void* context, size_t index, const int64_t* shape, size_t rank, void** value);
  void* (*KernelContext_GetGPUComputeStream)(const void* context, void** stream);
};
extern EXPORT struct Api ortgpu_api;

struct Tensor {
  const void* data;
  size_t bytes, rank;
  const int64_t* shape;
  int type;
};

EXPORT void* ortgpu_describe(const void* value, struct Tensor* out);
EXPORT void* ortgpu_collect(const void* const* values, size_t count, const void** pointers, size_t* alike);
