// Carries out the plans of a fused loop: it allocates their memory, turns places into addresses, and launches.
//
// Every run goes through the same stages. `ortgpu_replay` takes them all for a run of one span. For any other run,
// fuse/runtime/executor.py calls them one by one:
//
//   ortgpu_begin    gives each input and output an address that the kernels can use
//   ortgpu_span     launches one span; `ortgpu_resume` comes between two spans
//   ortgpu_deliver  copies an output to ONNX Runtime's (ORT's) tensor, if the kernels did not write it there
//   ortgpu_end      frees the scratch
//
// A span is the steps that one plan launches. run.h defines plans, places, areas and the table of addresses.
#include <string.h>
#include <time.h>

#include "run.h"

static const word SEED_MASK = (1ull << 56) - 1;  // A kernel takes its seed as a size, which has 56 bits.

// The variable parts of a plan. The twins of the next two structs are in fuse/runtime/plan.py.

struct Output {
  struct Place source;  // where the kernels write it
  word in_place;        // Its shape is known beforehand, so ORT's tensor can be that place.
  word itemsize, rank;
  // Three shapes of that rank: `base`, `growth`, and the shape after no step.
  // After n steps, from 1 on, the shape is `base + n * growth`. An output in place has the shape `base`.
  int64_t sizes[];
};

// One launch. Every argument of a fused kernel is a word: an address or a number.
struct Call {
  struct Launch launch;
  word count;  // of its arguments
  struct Place arguments[];
};

// The part of an output that an earlier span wrote.
struct Piece {
  word address, bytes;
};

static const struct Output* first_output(const struct Run* run, const struct Plan* plan) {
  return (const void*)(plan->rest + run->inputs);
}

static const struct Output* next_output(const struct Output* output) {
  return (const void*)(output->sizes + 3 * output->rank);
}

static size_t input_bytes(const struct Run* run, size_t input) {
  const struct Plan* plan = plan_of(run->entry);
  return plan->rest[input];
}

static size_t output_bytes(const struct Output* output, const int64_t* shape) {
  size_t bytes = output->itemsize;
  for (size_t axis = 0; axis < output->rank; axis++) bytes *= shape[axis];
  return bytes;
}

static word address_of(const struct Run* run, struct Place place) { return run->addresses[place.base] + place.offset; }

uint64_t nanoseconds_now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

// Memory

// Frees the block, if any, that the run has taken for one item of its table of addresses.
static void free_base(struct Run* run, size_t base) {
  if (run->scratch[base]) run->give(run, run->scratch[base]);
  run->scratch[base] = 0;
}

// Points one item of the table of addresses at a new block, after freeing its last one.
static Error allocate_base(struct Run* run, size_t base, size_t bytes) {
  free_base(run, base);
  word address = 0;
  if (bytes) TRY(run->take(run, bytes, &address));
  run->addresses[base] = address;
  run->scratch[base] = address;
  return NULL;
}

// Makes the run read a copy of an input from now on.
static Error copy_input(struct Run* run, size_t input) {
  const word original = run->addresses[AREAS + input];
  const size_t bytes = input_bytes(run, input);
  TRY(allocate_base(run, AREAS + input, bytes));
  return queue_copy(run->link, run->addresses[AREAS + input], original, bytes, run->stream);
}

// A caller may bind an output onto the memory of an input, so any output has to be checked with this.
static bool overlaps_input(const struct Run* run, size_t input, word address, size_t bytes) {
  const word start = run->addresses[AREAS + input];
  const size_t size = input_bytes(run, input);
  return bytes && size && address < start + size && start < address + bytes;
}

static bool is_aligned(const struct Plan* plan, word address) { return (address & (plan->alignment - 1)) == 0; }

// Returns whether the kernels may write an output straight to this address.
static bool can_write_to(const struct Run* run, const struct Plan* plan, word address, size_t bytes) {
  if (!address || !is_aligned(plan, address)) return false;
  for (size_t input = 0; input < run->inputs; input++)
    if (overlaps_input(run, input, address, bytes)) return false;
  return true;
}

// The stages of a run

// Draws the run's seed, and gets the outputs whose shapes are known. An input or output that the kernels cannot use
// where it lies is replaced by scratch.
EXPORT Error ortgpu_begin(struct Run* run) {
  const struct Plan* plan = plan_of(run->entry);
  if (plan->next_seed) run->addresses[AREA_SEED] = atomic_fetch_add(plan->next_seed, 1) & SEED_MASK;
  // An input can have any alignment, as when it is one step of a tensor that an outer Scan goes through.
  for (size_t input = 0; input < run->inputs; input++)
    if (input_bytes(run, input) && !is_aligned(plan, run->addresses[AREAS + input])) TRY(copy_input(run, input));

  const struct Output* output = first_output(run, plan);
  for (size_t number = 0; number < run->outputs; number++, output = next_output(output)) {
    if (!output->in_place) continue;
    TRY(run->output(run, number, output->sizes, output->rank, &run->targets[number]));
    const size_t bytes = output_bytes(output, output->sizes);
    if (can_write_to(run, plan, run->targets[number], bytes))
      run->addresses[output->source.base] = run->targets[number];
    else
      TRY(allocate_base(run, output->source.base, bytes));
  }
  return NULL;
}

// Gives a span new scratch areas. HELD is allocated only once: every span writes its part of the same outputs there,
// and they are delivered only when the loop has ended.
static Error allocate_areas(struct Run* run, const struct Plan* plan) {
  for (size_t k = 0; k < SCRATCH_AREAS; k++) {
    const size_t area = FIRST_SCRATCH_AREA + k;
    if (area == AREA_HELD && run->scratch[AREA_HELD]) continue;
    TRY(allocate_base(run, area, plan->scratch[k]));
  }
  return NULL;
}

static Error launch_call(const struct Run* run, const struct Call* call) {
  word values[call->count + 1];  // C has no empty arrays.
  void* arguments[call->count + 1];
  for (size_t i = 0; i < call->count; i++) {
    values[i] = address_of(run, call->arguments[i]);
    arguments[i] = &values[i];
  }
  return queue_launch(run->link, &call->launch, arguments, run->stream);
}

static Error launch_all(const struct Run* run, const struct Plan* plan) {
  const word* next = plan->rest + run->inputs + plan->output_words;
  const word* end = next + plan->launch_words;
  while (next < end) {
    const struct Call* call = (const void*)next;
    TRY(launch_call(run, call));
    next = (const word*)(call->arguments + call->count);
  }
  return NULL;
}

// Launches one span. The host waits for it only to read its status, or if another span may follow: Python then sizes
// the next one by this one's time, and must be able to stop the run between the two.
EXPORT Error ortgpu_span(struct Run* run, const struct Plan* plan) {
  const struct Link* link = run->link;
  const bool reads_status = plan->status_bytes && plan->reports;
  const bool waits = reads_status || !plan->complete;
  const uint64_t began = waits ? nanoseconds_now() : 0;
  run->spans++;
  if (plan->packed) run->addresses[AREA_PACKED] = *plan->packed;
  TRY(allocate_areas(run, plan));

  const word status = address_of(run, plan->status);
  if (plan->status_bytes) TRY(queue_copy(link, status, link->driver->zeros, plan->status_bytes, run->stream));
  TRY(launch_all(run, plan));

  memset(&run->status, 0, sizeof run->status);
  if (reads_status) TRY(queue_copy(link, (word)&run->status, status, sizeof run->status, run->stream));
  if (waits) TRY(wait_for_stream(link, run->stream));
  run->nanoseconds = waits ? nanoseconds_now() - began : 0;
  return NULL;
}

// Lets the next span start from the state that the last one saved.
// Returns the last span's PIECE area, which the caller must free when the outputs have been delivered.
EXPORT word ortgpu_resume(struct Run* run) {
  free_base(run, AREA_RESUMED);
  run->addresses[AREA_RESUMED] = run->scratch[AREA_SAVED];
  run->scratch[AREA_RESUMED] = run->scratch[AREA_SAVED];
  run->scratch[AREA_SAVED] = 0;
  const word piece = run->scratch[AREA_PIECE];
  run->scratch[AREA_PIECE] = 0;
  return piece;
}

// An output's source can be an input that the loop passes through unchanged. Before output `number` is written to
// `target`, this copies each input that the write would destroy, and that this or a later output still needs.
static Error save_needed_inputs(struct Run* run, size_t number, const struct Output* output, word target,
                                size_t bytes) {
  for (size_t later = number; later < run->outputs; later++, output = next_output(output)) {
    const size_t base = output->source.base;
    if (base < AREAS || base >= AREAS + run->inputs) continue;
    const bool is_already_there = later == number && address_of(run, output->source) == target;
    if (!is_already_there && overlaps_input(run, base - AREAS, target, bytes)) TRY(copy_input(run, base - AREAS));
  }
  return NULL;
}

static Error copy_unless_in_place(const struct Run* run, word to, word from, size_t bytes) {
  return bytes && from != to ? queue_copy(run->link, to, from, bytes, run->stream) : NULL;
}

// Fills an output of this shape from the pieces of earlier spans, and then from the last span's source.
static Error deliver(struct Run* run, size_t number, const struct Output* output, const int64_t* shape,
                     const struct Piece* pieces, size_t piece_count) {
  word target = run->targets[number];
  if (!output->in_place) TRY(run->output(run, number, shape, output->rank, &target));
  if (!target) return NULL;  // Nothing reads this output.
  size_t remaining = output_bytes(output, shape);
  TRY(save_needed_inputs(run, number, output, target, remaining));
  for (size_t i = 0; i < piece_count; i++) {
    const size_t bytes = pieces[i].bytes < remaining ? pieces[i].bytes : remaining;
    TRY(copy_unless_in_place(run, target, pieces[i].address, bytes));
    target += bytes;
    remaining -= bytes;
  }
  return copy_unless_in_place(run, target, address_of(run, output->source), remaining);
}

// Delivers one output, after the span of `plan` has ended the loop. Call it for each output, in their order.
EXPORT Error ortgpu_deliver(struct Run* run, const struct Plan* plan, size_t number, const int64_t* shape,
                            const struct Piece* pieces, size_t piece_count) {
  const struct Output* output = first_output(run, plan);
  for (size_t i = 0; i < number; i++) output = next_output(output);
  return deliver(run, number, output, shape, pieces, piece_count);
}

EXPORT void ortgpu_end(struct Run* run) {
  for (size_t base = 0; base < AREAS + run->inputs + run->outputs; base++) free_base(run, base);
  release_entry(run->entry);
}

// A whole run, without Python

// Python must act first if Ctrl-C has been pressed and its handler has yet to run (`ortgpu_presses`, counted in
// interrupt.c), or if some run has been told to stop (`ortgpu_abandoned`), as only Python knows which run that is.
static bool can_start_without_python(const struct Plan* plan) {
  if (plan->refused || plan->watched) return false;
  const bool needs_packing = plan->packed && !*plan->packed;
  return !needs_packing && !ortgpu_presses && !ortgpu_abandoned;
}

// Call this after the first span. Python must take over in four cases:
// - the loop has steps left;
// - the outputs' shapes do not follow from the number of steps by `shape_after` (the plan's `foresees` is 0);
// - a check in the kernels has failed, and needs its error message (`fault`);
// - an inner loop used up the iterations that the launch allowed it, so the span has no result (`starved`).
static bool can_finish_without_python(const struct Run* run, const struct Plan* plan) {
  const bool has_ended = plan->complete || (plan->stops && !run->status.go);
  return has_ended && plan->foresees && !run->status.fault && !run->status.starved;
}

static void shape_after(const struct Output* output, int64_t steps, int64_t* shape) {
  const int64_t* base = output->sizes;
  const int64_t* growth = base + output->rank;
  const int64_t* after_no_step = growth + output->rank;
  for (size_t axis = 0; axis < output->rank; axis++)
    shape[axis] = steps ? base[axis] + steps * growth[axis] : after_no_step[axis];
}

EXPORT Error ortgpu_replay(struct Run* run, bool* done) {
  const struct Plan* plan = plan_of(run->entry);
  *done = false;
  if (!can_start_without_python(plan)) return NULL;
  TRY(ortgpu_begin(run));
  TRY(ortgpu_span(run, plan));
  if (!can_finish_without_python(run, plan)) return NULL;

  const int64_t steps = plan->stops ? run->status.steps : (int64_t)plan->last;
  const struct Output* output = first_output(run, plan);
  for (size_t number = 0; number < run->outputs; number++, output = next_output(output)) {
    int64_t shape[output->rank + 1];
    shape_after(output, steps, shape);
    TRY(deliver(run, number, output, shape, NULL, 0));
  }
  *done = true;
  return NULL;
}
