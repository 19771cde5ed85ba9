// The scratch of one run of a fused node. It comes from the session's allocator, so that the
// session's memory limit holds and other nodes can reuse it, but for a small part.
#pragma once
#include "run.h"

enum { SCRATCH_ALIGNMENT = 256, SLABS = 8, SLAB_BYTES = 1 << 20 };

// ort/slabs.py. GPU memory that a session sets aside for one stream, whose work runs in order.
struct Slab {
  word address, stream, in_use;
};

// Whoever runs the node fills the first part, and zeroes the rest.
struct Scratch {
  const struct Link* link;  // Its `unfinished` is set.
  void *stream, *context;
  const void* memory;  // an OrtMemoryInfo
  struct Slab* slabs;  // SLABS of them beside the CUDA provider, and else null
  word small;          // Requests are served from here while they fit. On the host it is the stack.
  size_t small_bytes;

  size_t small_used;
  struct Slab* slab;
  void* allocator;
  bool knows_streams;  // The allocator is standalone mode's own.
  void* failure;       // an OrtStatus, from the first wait that failed
};

Error take_scratch(struct Scratch* scratch, size_t bytes, word* address);
void give_scratch(struct Scratch* scratch, word address);
void end_scratch(struct Scratch* scratch);  // once all is given back. `failure` is then the caller's.
