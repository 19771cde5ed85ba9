// Carries out a fused loop's plans: it takes their memory, turns places into addresses, and launches.
// Outputs are written in place, unless ONNX Runtime cannot yet be asked for them or they lie on an input.
#include <string.h>
#include <time.h>

#include "run.h"

static const word SEED_MASK = (1ull << 56) - 1;  // A kernel takes its seed as a size, which has 56 bits.

// After n steps, from 1 on, its shape is `base + n * growth`.
struct Output {
  struct Place source;  // from where it is copied at the end
  word in_place, itemsize, rank;
  int64_t sizes[];  // base; growth; the shape after no step
};

struct Call {
  struct Launch launch;
  word count;
  struct Place arguments[];
};

struct Piece {
  word address, bytes;
};

static const struct Output* first_output(const struct Run* run, const struct Plan* plan) {
  return (const void*)(plan->rest + run->inputs);
}
static const struct Output* next_output(const struct Output* output) {
  return (const void*)(output->sizes + 3 * output->rank);
}
static word address_of(const struct Run* run, struct Place place) { return run->addresses[place.base] + place.offset; }

static size_t bytes_of(const int64_t* shape, size_t rank, size_t itemsize) {
  while (rank) itemsize *= shape[--rank];
  return itemsize;
}

static uint64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static void give_back(struct Run* run, size_t base) {
  if (run->scratch[base]) run->give(run, run->scratch[base]);
  run->scratch[base] = 0;
}

static Error take(struct Run* run, size_t base, size_t bytes) {
  word address = 0;
  give_back(run, base);
  if (bytes) TRY(run->take(run, bytes, &address));
  run->addresses[base] = run->scratch[base] = address;
  return NULL;
}

// From now on the run reads a copy of this input.
static Error copy_input(struct Run* run, size_t k) {
  const word given = run->addresses[AREAS + k], bytes = ((const struct Plan*)plan_in(run->entry))->rest[k];
  TRY(take(run, AREAS + k, bytes));
  return queue_copy(run->link, run->addresses[AREAS + k], given, bytes, run->stream);
}

// A caller may bind an output onto the memory of an input.
static bool overlaps_input(const struct Run* run, size_t k, word address, size_t bytes) {
  const word input = run->addresses[AREAS + k], input_bytes = ((const struct Plan*)plan_in(run->entry))->rest[k];
  return bytes && input_bytes && address < input + input_bytes && input < address + bytes;
}

// Gives each input and output an address that is aligned as the kernels need it, and is its own.
EXPORT Error ortgpu_begin(struct Run* run) {
  const struct Plan* plan = plan_in(run->entry);
  if (plan->next_seed) run->addresses[SEED] = atomic_fetch_add(plan->next_seed, 1) & SEED_MASK;
  for (size_t k = 0; k < run->inputs; k++)  // The steps of a Scan round this node can lie anywhere.
    if (plan->rest[k] && run->addresses[AREAS + k] & (plan->alignment - 1)) TRY(copy_input(run, k));
  const struct Output* output = first_output(run, plan);
  for (size_t k = 0; k < run->outputs; k++, output = next_output(output)) {
    if (!output->in_place) continue;
    TRY(run->output(run, k, output->sizes, output->rank, &run->targets[k]));
    const word given = run->addresses[output->source.base] = run->targets[k];
    const size_t bytes = bytes_of(output->sizes, output->rank, output->itemsize);
    bool usable = given && !(given & (plan->alignment - 1));
    for (size_t i = 0; usable && i < run->inputs; i++) usable = !overlaps_input(run, i, given, bytes);
    if (!usable) TRY(take(run, output->source.base, bytes));
  }
  return NULL;
}

static Error launch(const struct Run* run, const struct Call* call) {
  word values[call->count + 1];
  void* arguments[call->count + 1];
  for (size_t i = 0; i < call->count; i++) values[i] = address_of(run, call->arguments[i]), arguments[i] = &values[i];
  return queue_launch(run->link, &call->launch, arguments, run->stream);
}

// The host waits only if it must read the status, or if more spans may follow.
EXPORT Error ortgpu_span(struct Run* run, const struct Plan* plan) {
  const bool reads = plan->status_bytes && plan->reports, waits = reads || !plan->complete;
  const uint64_t began = waits ? now() : 0;
  run->spans++;
  if (plan->packed) run->addresses[PACKED] = *plan->packed;
  for (size_t area = WORK; area <= SAVED; area++)
    if (area != HELD || !run->scratch[HELD]) TRY(take(run, area, plan->scratch[area - WORK]));
  const word status = address_of(run, plan->status), *at = plan->rest + run->inputs + plan->output_words;
  if (plan->status_bytes) TRY(queue_copy(run->link, status, run->link->driver->zeros, plan->status_bytes, run->stream));
  for (const word* end = at + plan->launch_words; at < end;) {
    const struct Call* call = (const void*)at;
    TRY(launch(run, call));
    at = (const word*)(call->arguments + call->count);
  }
  memset(&run->status, 0, sizeof run->status);
  if (reads) TRY(queue_copy(run->link, (word)&run->status, status, sizeof run->status, run->stream));
  if (waits) TRY(wait_for(run->link, run->stream));
  run->nanoseconds = waits ? now() - began : 0;
  return NULL;
}

// Lets the next span start from the state that the last one saved. The caller gets that span's PIECE.
EXPORT word ortgpu_resume(struct Run* run) {
  const word piece = run->scratch[PIECE];
  give_back(run, RESUMED);
  run->addresses[RESUMED] = run->scratch[RESUMED] = run->scratch[SAVED];
  run->scratch[SAVED] = run->scratch[PIECE] = 0;
  return piece;
}

// An input that passes through to this output, or to a later one, must not be overwritten first.
static Error spare_inputs(struct Run* run, size_t k, const struct Output* output, word to, size_t bytes) {
  for (size_t later = k; later < run->outputs; later++, output = next_output(output)) {
    const size_t input = output->source.base - AREAS;
    const bool stays = later == k && address_of(run, output->source) == to;
    if (input < run->inputs && !stays && overlaps_input(run, input, to, bytes)) TRY(copy_input(run, input));
  }
  return NULL;
}

// Fills an output from the pieces of earlier spans, and then from this plan's source.
static Error deliver(struct Run* run, size_t k, const struct Output* output, const int64_t* shape,
                     const struct Piece* earlier, size_t pieces) {
  word to = run->targets[k];
  if (!output->in_place) TRY(run->output(run, k, shape, output->rank, &to));
  size_t left = to ? bytes_of(shape, output->rank, output->itemsize) : 0;  // Nothing may want it.
  TRY(spare_inputs(run, k, output, to, left));
  for (size_t i = 0; i <= pieces; i++) {
    const word from = i < pieces ? earlier[i].address : address_of(run, output->source);
    const size_t bytes = i < pieces && earlier[i].bytes < left ? earlier[i].bytes : left;
    if (bytes && from != to) TRY(queue_copy(run->link, to, from, bytes, run->stream));
    to += bytes, left -= bytes;
  }
  return NULL;
}

EXPORT Error ortgpu_deliver(struct Run* run, const struct Plan* plan, size_t k, const int64_t* shape,
                            const struct Piece* earlier, size_t pieces) {
  const struct Output* output = first_output(run, plan);
  for (size_t i = 0; i < k; i++) output = next_output(output);
  return deliver(run, k, output, shape, earlier, pieces);
}

EXPORT Error ortgpu_replay(struct Run* run, bool* done) {
  const struct Plan* plan = plan_in(run->entry);
  *done = false;
  if (plan->refused || plan->watched) return NULL;
  if ((plan->packed && !*plan->packed) || ortgpu_presses || ortgpu_abandoned) return NULL;
  TRY(ortgpu_begin(run));
  TRY(ortgpu_span(run, plan));
  const bool ended = plan->complete || (plan->stops && !run->status.go);
  if (run->status.fault || run->status.starved || !ended || !plan->foresees) return NULL;
  const int64_t steps = plan->stops ? run->status.steps : (int64_t)plan->last;
  const struct Output* output = first_output(run, plan);
  for (size_t k = 0; k < run->outputs; k++, output = next_output(output)) {
    const int64_t *base = output->sizes, *growth = base + output->rank, *none = growth + output->rank;
    int64_t shape[output->rank + 1];
    for (size_t i = 0; i < output->rank; i++) shape[i] = steps ? base[i] + steps * growth[i] : none[i];
    TRY(deliver(run, k, output, shape, NULL, 0));
  }
  *done = true;
  return NULL;
}

EXPORT void ortgpu_end(struct Run* run) {
  for (size_t base = 0; base < AREAS + run->inputs + run->outputs; base++) give_back(run, base);
  drop_entry(run->entry);
}
