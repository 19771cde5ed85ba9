// Transpose, concatenate and stack in host memory. Nothing here knows of Python or ONNX Runtime.
//
// Sizes and strides are in bytes. The output may not overlap a source. `threads` is the most that a
// call may use, and 0 leaves the choice to it. A call returns false if it got no scratch memory.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)

enum { MOST_AXES = 40 };

struct Axis {
  int64_t extent, src, dst;
};

// Up to MOST_AXES axes, in order of `dst`, least first. Merge them beforehand, for speed.
bool ortgpu_move(const struct Axis* axes, size_t rank, size_t item, const void* src, void* dst, int threads);

// Lays `count` buffers end to end.
bool ortgpu_stack(const void* const* srcs, size_t count, size_t bytes, void* dst, int threads);

// `count` inputs, each a matrix with rows of `bytes` that lie `pitch` apart. None is empty.
struct Group {
  int64_t count, bytes, pitch;
};

// Lays matrices of `height` rows side by side. `srcs` has the inputs of each group in turn.
bool ortgpu_join(const struct Group* groups, size_t count, size_t height, const void* const* srcs, void* dst,
                 int threads);

// The instruction sets that this processor can run, best first, and then null.
const char* ortgpu_instruction_set(size_t index);

// Tests and benchmarks may change these between calls.
extern struct Settings {
  size_t instruction_set;  // by index
  size_t tile_bytes;       // what is streamed at a time; from 256 up to the default
  size_t stream_bytes;     // An output of this size goes round the caches.
  size_t thread_bytes;     // the least that is worth a thread; not 0
} ortgpu_settings;

extern size_t ortgpu_threads_started;  // by all calls so far

#pragma GCC visibility pop
