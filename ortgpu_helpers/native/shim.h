// What the shim's files share. The shim knows none of ONNX Runtime's struct layouts: Python finds
// the functions that it needs, and puts the shim's functions into the slots where they belong.
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
// For both kinds of failure, an OrtStatus and an Error.
#define TRY(call)                    \
  do {                               \
    __auto_type failure_ = (call);   \
    if (failure_) return failure_;   \
  } while (0)

typedef uintptr_t word;

// Each struct that we give to ORT has this many slots, a constant for each, and as many words of our own.
enum { SLOTS = 64 };
static inline word* constants(const void* self) { return (word*)self + SLOTS; }
static inline void* own(const void* self) { return (word*)self + 2 * SLOTS; }

enum { ORT_FAIL = 1, ORT_CPU = 0, ORT_GPU = 1, ORT_STRING = 8 };

// Filled by Python, in this order, before ORT can reach anything that uses it.
struct Api {
  void* (*CreateStatus)(int code, const char* message);
  void (*ReleaseStatus)(void* status);
  const char* (*GetErrorMessage)(const void* status);
  void* (*GetTensorData)(const void* value, const void** data);
  void* (*GetTensorSizeInBytes)(const void* value, size_t* size);
  void* (*GetTensorElementTypeAndShapeDataReference)(const void* value, int* type, const int64_t** shape, size_t* rank);
  void* (*KernelContext_GetInput)(const void* context, size_t index, const void** value);
  void* (*KernelContext_GetOutput)(void* context, size_t index, const int64_t* shape, size_t rank, void** value);
  void* (*KernelContext_GetGPUComputeStream)(const void* context, void** stream);
  void* (*KernelContext_GetAllocator)(const void* context, const void* memory, void** allocator);
  void* KernelContext_ParallelFor;
  void* (*AllocatorAlloc)(void* allocator, size_t bytes, word* address);
  void* (*AllocatorFree)(void* allocator, word address);
  void (*ReleaseAllocator)(void* allocator);
  void* (*SyncStream_GetHandle)(const void* stream);
  uint64_t (*SyncStream_GetSyncId)(const void* stream);
  uint64_t (*GetSyncIdForLastWaitOnSyncStream)(const void* producer, const void* consumer);
  const void* (*Value_GetMemoryDevice)(const void* value);
  int (*MemoryDevice_GetDeviceType)(const void* device);
  int (*MemoryDevice_GetMemoryType)(const void* device);
  uint32_t (*MemoryDevice_GetVendorId)(const void* device);
  uint32_t (*MemoryDevice_GetDeviceId)(const void* device);
};
extern EXPORT struct Api ortgpu_api;

// What went wrong, or null. The text lasts until this thread's next failure.
typedef const char* Error;
Error fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
Error error_of(void* status);  // releases it
void* status_of(Error error);

// An allocator tells ORT of a failure by throwing: ORT would use a null address like any other.
word out_of_memory(void);

struct Tensor {
  const void* data;
  size_t bytes, rank;
  const int64_t* shape;
  int type;
};

void* read_tensor(const void* value, struct Tensor* out);  // all but its bytes
EXPORT void* ortgpu_describe(const void* value, struct Tensor* out);
EXPORT void* ortgpu_collect(const void* const* values, size_t count, const void** pointers, size_t* alike);

// Calls a Python function on integers, from any thread, with signal handlers kept out of it.
// Returns false if an exception escaped all the same, as it does when the stack is full.
enum { MOST_ARGUMENTS = 8 };
bool call_python(void* function, const word* words, size_t count, word* result);

// The main thread calls these round its outermost call into ORT.
void watch_ctrl_c(void), stop_watching_ctrl_c(void);

// While either is not zero, Python may have a reason to stop a run that ORT knows nothing of.
extern EXPORT atomic_int ortgpu_presses, ortgpu_abandoned;
