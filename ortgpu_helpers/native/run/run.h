// What the files of this folder share. Together they replay the launches that Python has planned, so that a warm run
// never enters Python. docs/run-path.md follows such a run from start to end.
//
//   node.c      a fused loop or a switch, as a node of ONNX Runtime (ORT); scratch.c gets its temporary memory
//   slots.c     the two slots of a loop that is not fused
//   cache.c     the plans of one node, by key
//   executor.c  carries out a fused loop's plan
//   driver.c    launches, copies and waits on a device
#pragma once
#include "../shim.h"

// driver.c

// A device, as a table of functions with the signatures of CUDA's driver. Each returns 0 or an error code.
// The twin is `DriverTable` in device/native.py.
struct Driver {
  const char* name;
  int (*launch)(word kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                unsigned block_z, unsigned shared_bytes, void* stream, void** arguments, void** extra);
  int (*launch_cooperative)(word kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                            unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** arguments);
  int (*copy)(word to, word from, size_t bytes, void* stream);
  int (*wait)(void* stream);                     // null on the host, where all work is done at once
  int (*allocate)(word* address, size_t bytes);  // It may be null.
  int (*clear_error)(void);                      // clears the error that a failed `allocate` leaves; it may be null
  int (*explain)(int code, const char** text);
  int (*push)(word context);  // makes a context current on this thread
  int (*pop)(word* context);  // undoes that
  word context;               // 0 for a device that has none
  word zeros;                 // the address of 256 zero bytes in the device's memory
};

static inline bool has_streams(const struct Driver* driver) { return driver->wait != NULL; }

// What a session's report counts, in the order of `NativeCounts` in device/counters.py.
enum Event { EVENT_CONCAT_OUTPUT, EVENT_TRANSPOSE, EVENT_LAUNCHES, EVENT_SYNCS };

// All that is needed to queue one session's work on a device. The twin is `DeviceLink` in device/native.py.
struct Link {
  const struct Driver* driver;
  _Atomic uint64_t* counts;  // one for each Event; null to count nothing
  struct Streams* streams;   // In standalone mode, this is told of all work that is queued. Otherwise it is null.
  // A fused node's run has its own copy of the link, where this says whether it has queued work since its last wait.
  // Otherwise it is null.
  bool* has_queued_work;
};

// A kernel's handle, and the size of a one-dimensional launch of it.
struct Launch {
  word kernel, blocks, threads, shared_bytes, cooperative;
};

void count_event(const struct Link* link, enum Event event);
// `arguments` has the address of each of the kernel's arguments. They are copied before this returns.
Error queue_launch(const struct Link* link, const struct Launch* launch, void** arguments, void* stream);
// Either side may be in the host's memory or the device's.
Error queue_copy(const struct Link* link, word to, word from, size_t bytes, void* stream);
Error wait_for_stream(const struct Link* link, void* stream);
// Returns the address of new memory from the device itself, or 0 if there is none.
word allocate_block(const struct Link* link, size_t bytes);

// cache.c

// A key and its plan. An entry is not freed while it is held, even if it has been evicted.
struct Entry {
  struct Entry* next;          // in its bucket, or in the list of evicted entries
  _Atomic word holders;        // the number of runs that are using it
  _Atomic word recently_used;  // Each look-up sets it, and each attempt to evict clears it.
  word key_words;
  word words[];  // the key, and then the plan
};

struct Cache;

// Returns the entry with this key, which the caller must release, or null if there is none.
EXPORT struct Entry* ortgpu_hold_entry(struct Cache* cache, const word* key, size_t key_words);
static inline void release_entry(struct Entry* entry) { entry->holders--; }
static inline const void* plan_of(const struct Entry* entry) { return entry->words + entry->key_words; }

// executor.c
//
// A fused loop runs as one or more spans, each of which takes some of the loop's steps. A plan describes one span.
// The twins of the enum and the next two structs are in fuse/runtime/plan.py.

// The blocks of memory of a run. Its table of addresses has these, then the inputs, and then the outputs.
enum Area {
  AREA_NONE,     // It is at address 0, so that a plain number is a place too.
  AREA_WORK,     // temporaries, for one span
  AREA_HELD,     // outputs that ORT cannot be asked for yet, for the whole run
  AREA_PIECE,    // this span's part of the outputs whose shapes depend on where the loop stops
  AREA_SAVED,    // the state for the next span
  AREA_RESUMED,  // the state from the last span
  AREA_PACKED,   // weights in the kernels' own layout, which last as long as the node
  AREA_SEED,     // no memory: its "address" is the seed of this run's random numbers
  AREAS,
};
enum { FIRST_SCRATCH_AREA = AREA_WORK, SCRATCH_AREAS = 4 };  // WORK to SAVED, which the executor allocates

// An address that differs from run to run: a position in the run's table of addresses, plus an offset in bytes.
struct Place {
  word base, offset;
};

uint64_t nanoseconds_now(void);  // on the clock of Python's `time.monotonic_ns`

struct Plan {
  word refused;   // The loop is not fused for these shapes.
  word expires;   // If it is not 0: the time, by `nanoseconds_now`, from which Python must be asked again.
  word watched;   // Only Python may launch it, as Python has to be ready to stop the kernel.
  word last;      // the step before which the span ends
  word complete;  // The trip count ends at `last`, so no other span follows.
  word reports;   // The host must read the status.
  word stops;     // The loop may end before `last`. The status then says where.
  word foresees;  // The outputs' shapes follow from the number of steps, as `struct Output` says.
  word alignment;              // in bytes, that the kernels need of inputs and outputs
  _Atomic word* next_seed;     // null if the loop draws no random numbers
  const _Atomic word* packed;  // null if PACKED is not needed; else its address, which is 0 until Python has filled it
  word scratch[SCRATCH_AREAS];  // the bytes of each such area
  struct Place status;          // where the kernels keep their status
  word status_bytes;            // 0 if they keep none
  word output_words, launch_words;
  // The bytes of each input; `output_words` words with a `struct Output` for each output; and `launch_words` words
  // with a `struct Call` for each launch.
  word rest[];
};

// The start of the kernels' status. The twin is in fuse/runtime/executor.py.
struct SpanStatus {
  int64_t steps;    // how many the loop has taken
  int64_t go;       // its condition after those
  int64_t starved;  // An inner loop used up its allowance of iterations, so the span has no result.
  int64_t value;    // the number that caused the fault, such as an index
  int64_t fault;    // which of the program's checks has failed, or 0
};

// One run of a fused loop. The caller fills in the first group of members, and zeroes the second.
// The twin is `Executor` in fuse/runtime/executor.py.
struct Run {
  const struct Link* link;
  void* stream;
  size_t inputs, outputs;  // how many the loop has
  word* addresses;         // the table of addresses, in which the caller fills in the inputs and zeroes the rest
  word* scratch;           // zeroed; for each item of that table, the block that the run has taken for it
  word* targets;           // for each output that is written in place, the address where it has to end up
  // Allocates one of the node's outputs. The address is 0 if nothing reads that output.
  Error (*output)(struct Run* run, size_t number, const int64_t* shape, size_t rank, word* address);
  // These allocate and free scratch. A block may be freed while kernels that use it are still queued.
  Error (*take)(struct Run* run, size_t bytes, word* address);
  void (*give)(struct Run* run, word address);
  struct Entry* entry;  // has the first span's plan; `ortgpu_end` releases it

  word spans;                // how many have been launched
  word nanoseconds;          // how long the last one took; 0 if the host did not wait for it
  struct SpanStatus status;  // after the last one; zeros if the host did not read it
};

// Carries out as much of a run as needs no Python. Unless that sets `*done`, Python must take the run over.
EXPORT Error ortgpu_replay(struct Run* run, bool* done);
// Frees a run's scratch and releases its entry. Call it last, whether or not the run has failed.
EXPORT void ortgpu_end(struct Run* run);
