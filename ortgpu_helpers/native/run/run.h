// Replays what Python has planned. Each struct has a twin there, in the file that is named.
#pragma once
#include "../shim.h"

// device/native.py. The functions have the signatures of CUDA's driver, whatever the device.
struct Driver {
  const char* name;
  int (*launch)(word kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                unsigned shared_bytes, void* stream, void** arguments, void** extra);
  int (*launch_cooperative)(word kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
                            unsigned shared_bytes, void* stream, void** arguments);
  int (*copy)(word to, word from, size_t bytes, void* stream);
  int (*wait)(void* stream);                     // null on the host, which has no streams
  int (*allocate)(word* address, size_t bytes);  // It may be null.
  int (*clear_error)(void);                      // which a failed `allocate` leaves behind; it may be null
  int (*explain)(int failure, const char** text);
  int (*push)(word context), (*pop)(word* context);
  word context;  // 0 for a device that has none
  word zeros;    // 256 bytes of the device's memory
};

enum Count { CONCAT_OUTPUTS, TRANSPOSES, LAUNCHES, SYNCS };

// device/native.py. One session's way to its device.
struct Link {
  const struct Driver* driver;
  _Atomic uint64_t* counts;  // or null
  struct Streams* streams;   // In standalone mode, these hear of all work that is queued.
  bool* unfinished;          // In a run's own copy: whether it has queued work since it last waited.
};

struct Launch {
  word kernel, blocks, threads, shared_bytes, cooperative;
};

void tally(const struct Link* link, enum Count what);
Error queue_launch(const struct Link* link, const struct Launch* launch, void** arguments, void* stream);
Error queue_copy(const struct Link* link, word to, word from, size_t bytes, void* stream);
Error wait_for(const struct Link* link, void* stream);
word allocate_block(const struct Link* link, size_t bytes);  // 0 if that fails

// device/plans.py. An entry lasts for as long as it is held.
struct Entry {
  struct Entry* next;
  _Atomic word holders, wanted;  // The latter is set by each look-up.
  word key_words, words[];       // the key, and then the plan
};

struct Cache;
EXPORT struct Entry* ortgpu_hold_entry(struct Cache* cache, const word* key, size_t words);  // null for a miss
static inline void drop_entry(struct Entry* entry) { entry->holders--; }
static inline const void* plan_in(const struct Entry* entry) { return entry->words + entry->key_words; }

// fuse/runtime/plan.py
enum Area { NOWHERE, WORK, HELD, PIECE, SAVED, RESUMED, PACKED, SEED, AREAS };

struct Place {
  word base, offset;
};

struct Plan {
  word refused;  // Then nothing follows.
  word watched;  // Only Python launches such a plan, as it has to be ready to stop the kernel.
  word last, complete, reports, stops, foresees, alignment;
  _Atomic word* next_seed;     // null if the loop draws no random numbers
  const _Atomic word* packed;  // null if it needs none; the word is 0 until the area is filled
  word scratch[SAVED + 1 - WORK];
  struct Place status;
  word status_bytes, output_words, launch_words;
  word rest[];  // the bytes of each input; the outputs; the launches
};

// fuse/runtime/executor.py. Whoever asks for a run fills the first part, and zeroes the rest.
struct Run {
  const struct Link* link;
  void* stream;
  size_t inputs, outputs;
  word* addresses;  // of the areas, the inputs and the outputs. The inputs' are given.
  word* scratch;    // for each of those, what the run has taken for it
  word* targets;    // where each output that is written in place has to end up
  Error (*output)(struct Run* run, size_t number, const int64_t* shape, size_t rank, word* address);
  Error (*take)(struct Run* run, size_t bytes, word* address);
  void (*give)(struct Run* run, word address);
  struct Entry* entry;  // held until `ortgpu_end`

  word spans, nanoseconds;  // launched so far; how long the last took, if the host waited for it
  struct {
    int64_t steps, go, starved, value, fault;
  } status;
};

// Does the whole run if it can. If not, Python's driver has to take it over. `ortgpu_end` comes last.
EXPORT Error ortgpu_replay(struct Run* run, bool* done);
EXPORT void ortgpu_end(struct Run* run);
