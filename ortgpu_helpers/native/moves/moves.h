// Transpose, concatenate and stack in host memory. Nothing here depends on Python or ONNX Runtime.
// internal.h explains how the work is divided among the files of this folder.
//
// These rules hold for every function below:
// - Sizes and strides are in bytes.
// - The output must not overlap a source.
// - `threads` is the greatest number of threads that the call may use. Zero selects the default.
// - The result is false if scratch memory could not be allocated, and true otherwise.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)

enum { MAX_MOVE_AXES = 40 };  // Callers allow 32 axes, and may add one for the bytes of an item.

// One axis of a move: its length, and its strides in the source and in the output.
struct Axis {
  int64_t extent, src, dst;
};

// Copies items of `item_bytes` bytes from one strided layout to another.
//
// `axes` has at most MAX_MOVE_AXES entries, in increasing order of `dst`. The move is faster if the
// caller has merged the axes that are adjacent on both sides. For example, the transpose of a 2 x 3
// matrix of floats has the axes {2, 12, 4} and {3, 4, 8}.
bool ortgpu_move(const struct Axis* axes, size_t rank, size_t item_bytes, const void* src, void* dst, int threads);

// Copies `count` buffers of `bytes` bytes each to `dst`, end to end.
bool ortgpu_stack(const void* const* srcs, size_t count, size_t bytes, void* dst, int threads);

// A group is `count` consecutive inputs of a join that share a layout. Each input is a matrix whose
// rows have `bytes` bytes and start `pitch` bytes apart. Neither `count` nor `bytes` may be zero.
struct Group {
  int64_t count, bytes, pitch;
};

// Joins matrices of `height` rows side by side. `srcs` lists the inputs of all groups, in order.
bool ortgpu_join(const struct Group* groups, size_t group_count, size_t height, const void* const* srcs, void* dst,
                 int threads);

// Returns the name of an instruction set that this processor can run, or null if `index` is past the
// last one. Index 0 is the fastest.
const char* ortgpu_instruction_set(size_t index);

// Tests and benchmarks may change these between calls. device/host.py mirrors the struct.
extern struct Settings {
  size_t instruction_set;  // An index, as for ortgpu_instruction_set.
  size_t tile_bytes;       // The size of a streamed tile. It may be from 256 up to the default.
  size_t stream_bytes;     // An output of at least this size is written with streaming stores.
  size_t thread_bytes;     // Each thread gets at least this much of the output. It must not be 0.
} ortgpu_settings;

extern size_t ortgpu_threads_started;  // The total over all calls so far, for tests.

#pragma GCC visibility pop
