// The shim is the C library that ONNX Runtime (ORT) loads as a plugin. This header has what all its files share.
//
// The shim includes none of ORT's headers. Python looks up the ORT functions that the shim calls, and stores them
// in `ortgpu_api`. Python also builds the structs that ORT calls through, and fills each slot (a function pointer)
// with a function of the shim or with a gate into Python (gate.c).
//
// Where Python reads or writes a struct that is declared in C, a comment names its ctypes twin.
// tests/ort/test_layouts.py checks that the two agree.
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define LENGTH_OF(array) (sizeof(array) / sizeof *(array))

// Returns from the enclosing function if `call` fails. It serves an OrtStatus* and an Error, as both are null on
// success. Throughout the shim, a function that returns `void*` returns an OrtStatus* unless it says otherwise.
#define TRY(call)                  \
  do {                             \
    __auto_type failure_ = (call); \
    if (failure_) return failure_; \
  } while (0)

// An address or a count, as Python passes it.
typedef uintptr_t word;

// Each struct that we give to ORT is the start of a block with three parts of SLOTS words (ort/capi/native.py):
//   1. the slots, which are all that ORT sees;
//   2. for each slot, the constant that it returns if it is filled with a getter (gate.c);
//   3. the fields that the shim's functions need, such as a `struct Node`.
enum { SLOTS = 64 };  // more than any of those ORT structs has; tools/check_abi.py checks that
static inline word* constants_of(const void* self) { return (word*)self + SLOTS; }
static inline void* fields_of(const void* self) { return (word*)self + 2 * SLOTS; }

enum { ORT_FAIL = 1 };               // an OrtErrorCode
enum { ORT_CPU = 0, ORT_GPU = 1 };   // OrtMemoryInfoDeviceType
enum { ORT_DEFAULT_MEMORY = 0 };     // the OrtDeviceMemoryType of memory that is not pinned
enum { ORT_STRING = 8 };             // an ONNXTensorElementDataType

// The ORT functions that the shim calls. Python fills them in before ORT can reach any code that uses them.
// The twin is `Api` in ort/capi/fields.py.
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
  void* (*KernelContext_GetAllocator)(const void* context, const void* memory_info, void** allocator);
  void* KernelContext_ParallelFor;  // The shim only passes it on to CPU kernels.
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

// errors.c

// The message of a failure, or null for success. The text is valid until the same thread fails again.
typedef const char* Error;

// Formats a message, as printf does.
Error fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
// Converts an OrtStatus to an Error, and releases the status. Null gives null.
Error error_of(void* status);
// Converts an Error to a new OrtStatus. Null gives null.
void* status_of(Error error);

// values.c

// What an OrtValue holds. The pointers are valid as long as the value. The twin is `Tensor` in ort/capi/fields.py.
struct Tensor {
  const void* data;
  size_t bytes, rank;
  const int64_t* shape;
  int type;  // an ONNXTensorElementDataType
};

// Fills in all of `tensor`.
EXPORT void* ortgpu_describe(const void* value, struct Tensor* tensor);
// Fills in all but `tensor->bytes`, which saves a call into ORT.
void* read_tensor(const void* value, struct Tensor* tensor);
// Stores the data pointer of each value, up to the first whose type or shape differs from that of `values[0]`.
// `*matching` becomes the number of pointers stored. `count` must not be 0.
EXPORT void* ortgpu_collect(const void* const* values, size_t count, const void** pointers, size_t* matching);

// gate.c

// Throws std::bad_alloc, and so never returns. That is how an allocator must fail: ORT would use a null address
// like any other.
word throw_out_of_memory(void);

// handlers.c

enum { MAX_ARGUMENTS = 8 };  // of any callback that ORT makes

// Calls a Python function on integers, from any thread, while signal handlers are deferred.
// Returns false if the function raised, as it can when the stack is full.
bool call_python(void* function, const word* arguments, size_t count, word* result);

// interrupt.c

// The main thread calls these before and after its outermost call into ORT.
void watch_ctrl_c(void);
void stop_watching_ctrl_c(void);

// While either of these is not zero, Python may want to stop a run, so fused nodes ask it before they launch.
extern EXPORT atomic_int ortgpu_presses;    // the presses of Ctrl-C for which Python's handler has yet to run
extern EXPORT atomic_int ortgpu_abandoned;  // set by Python while a run that it has given up is under way
