// The temporary memory of one run of a fused node.
//
// Small requests are cut from a buffer: on the host a part of the stack, and beside the CUDA provider a slab. All
// others go to the session's allocator, so that the session's memory limit holds and other nodes can reuse the memory.
#pragma once
#include "run.h"

enum {
  SCRATCH_ALIGNMENT = 256,  // bytes; the same as cudaMalloc's
  SLAB_BYTES = 1 << 20,     // A run that needs more is long enough that one wait adds little to it.
  SLABS = 8,                // in a session, which bounds the memory that it keeps outside its limit
};

// GPU memory that a session keeps for one stream. The work on a stream runs in order, so the next run on that stream
// may reuse the slab without a wait. The twin is `Slab` in ort/slabs.py.
struct Slab {
  word address;  // 0 until it is first used
  word stream;
  word in_use;
};

// The caller fills in the first group of members, and zeroes the second.
struct Scratch {
  const struct Link* link;  // Its `has_queued_work` must not be null.
  void* stream;
  void* context;            // the OrtKernelContext
  const void* memory_info;  // the OrtMemoryInfo of the allocator to use
  struct Slab* slabs;       // an array of SLABS beside the CUDA provider, and otherwise null
  word buffer;              // 0 if there is none, or none yet
  size_t buffer_bytes;

  size_t buffer_used;      // bytes
  struct Slab* slab;       // the one that this run has borrowed, if any
  void* allocator;         // the OrtAllocator, once it has been needed
  bool is_stream_ordered;  // The allocator is standalone mode's, which knows when a freed block is safe to reuse.
  void* wait_status;       // the OrtStatus of the first wait that failed
};

Error allocate_scratch(struct Scratch* scratch, size_t bytes, word* address);

// Frees what `allocate_scratch` gave. Kernels that use it may still be queued on the run's stream.
void free_scratch(struct Scratch* scratch, word address);

// Call this last, when everything has been freed. Returns the status of any wait that failed while freeing.
void* end_scratch(struct Scratch* scratch);
