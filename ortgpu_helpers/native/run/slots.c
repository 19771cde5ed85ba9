// ConcatOutput and Transpose. On the host they call the native moves, and on a GPU they launch what
// Python has planned. Whatever is out of the ordinary goes, untouched, to Python, which explains it.
#include <stdlib.h>
#include <string.h>

#include "../moves/moves.h"
#include "run.h"

// ort/helpers.py
struct Helper {
  const struct Link* link;
  struct Cache* cache;  // null on the host
  void* (*plan)(void* self, const word* key, size_t words);
  void* general;
  word plain_types, threads, refuses_host_memory;
};

// moves/replay.py. A plan is a count, and so many of these. Each kernel takes a table of addresses,
// the output's address and its geometry. In a stack, some of that follows from the number of inputs.
struct Step {
  struct Launch launch;
  word table, offset;
  word units_at, units_each, units_per_block;
  word geometry_words, geometry[];
};

enum { FEW = 32, MOST_RANK = 32 };

static const struct Step* next_step(const struct Step* step) {
  return (const void*)(step->geometry + step->geometry_words);
}

static bool is_plain(const struct Helper* helper, const void* value, struct Tensor* out) {
  if (error_of(ortgpu_describe(value, out)) || out->type >= 64 || !(helper->plain_types >> out->type & 1)) return false;
  if (!out->bytes || !helper->refuses_host_memory) return true;
  const void* place = ortgpu_api.Value_GetMemoryDevice(value);
  return ortgpu_api.MemoryDevice_GetDeviceType(place) != ORT_CPU || ortgpu_api.MemoryDevice_GetMemoryType(place);
}

static bool apart(const void* a, size_t a_bytes, const void* b, size_t b_bytes) {
  return a && b && ((word)a + a_bytes <= (word)b || (word)b + b_bytes <= (word)a);
}

// The largest power of two that divides `bits`, up to `most`.
static word alignment(word bits, word most) { return (bits | most) & -(bits | most); }

static void* look_up(void* self, const word* key, size_t words, struct Entry** entry) {
  const struct Helper* helper = own(self);
  while (!(*entry = ortgpu_hold_entry(helper->cache, key, words))) TRY(helper->plan(self, key, words));
  return NULL;
}

// A launch copies its whole table, so that has to be there. `left` inputs are.
static Error launch(const struct Link* link, const struct Step* step, const struct Launch* size, const void** inputs,
                    size_t left, word out, const void* geometry, void* stream) {
  const void* padded[left < step->table ? step->table : 1];
  if (left < step->table) inputs = memcpy(memset(padded, 0, sizeof padded), inputs, left * sizeof *inputs);
  return queue_launch(link, size, (void*[]){inputs, &out, (void*)geometry}, stream);
}

// The steps are alternatives, by the size of their tables, least first.
static Error launch_stack(const struct Link* link, const word* plan, const void** inputs, size_t count, size_t bytes,
                          word out, void* stream) {
  for (size_t first = 0, taken; first < count; first += taken) {
    const struct Step* step = (const void*)(plan + 1);
    for (size_t k = 1; k < plan[0] && step->table < count - first; k++) step = next_step(step);
    taken = count - first < step->table ? count - first : step->table;
    const uint32_t units = taken * step->units_each;
    word geometry[step->geometry_words];
    memcpy((char*)memcpy(geometry, step->geometry, sizeof geometry) + step->units_at, &units, sizeof units);
    struct Launch size = step->launch;
    size.blocks = (units + step->units_per_block - 1) / step->units_per_block;
    TRY(launch(link, step, &size, inputs + first, taken, out + first * bytes, geometry, stream));
  }
  return NULL;
}

static void* stack(void* self, const void** inputs, size_t count, size_t bytes, void* out, void* stream) {
  const struct Helper* helper = own(self);
  if (!helper->cache)
    return status_of(ortgpu_stack(inputs, count, bytes, out, helper->threads) ? NULL : "out of memory");
  word bits = (word)out | bytes;
  for (size_t i = 0; i < count; i++) bits |= (word)inputs[i];
  struct Entry* entry;
  TRY(look_up(self, (word[]){bytes, alignment(bits, 16)}, 2, &entry));
  // A launch costs the host about as much as one copy.
  const Error error = count == 1 ? queue_copy(helper->link, (word)out, (word)inputs[0], bytes, stream)
                                 : launch_stack(helper->link, plan_in(entry), inputs, count, bytes, (word)out, stream);
  drop_entry(entry);
  return status_of(error);
}

EXPORT void* ortgpu_concat_output(void* self, void* stream, const void* const* values, size_t pieces, char* out,
                                  size_t room) {
  const struct Helper* helper = own(self);
  struct Tensor first;
  size_t alike = 0, total;
  const void *few[FEW], **inputs = pieces <= FEW ? few : calloc(pieces, sizeof *inputs);
  bool plain = values && pieces && inputs && is_plain(helper, values[0], &first) &&
               !__builtin_mul_overflow(pieces, first.bytes, &total) && total <= room && total <= 1ull << 40 &&
               !error_of(ortgpu_collect(values, pieces, inputs, &alike)) && alike == pieces;
  for (size_t i = 0; plain && total && i < pieces; i++) plain = apart(inputs[i], first.bytes, out, total);
  void* status = plain && total ? stack(self, inputs, pieces, first.bytes, out, stream) : NULL;
  if (inputs != few) free(inputs);
  if (!plain) return ((__typeof__(&ortgpu_concat_output))helper->general)(self, stream, values, pieces, out, room);
  tally(helper->link, CONCAT_OUTPUTS);
  return status;
}

// Swaps the first two axes of [as, bs, item bytes].
static void* swap_axes(void* self, size_t as, size_t bs, const struct Tensor* in, const void* out, void* stream) {
  const struct Helper* helper = own(self);
  const size_t item = in->bytes / as / bs;
  if (!helper->cache) {
    const struct Axis swapped[] = {{as, bs * item, item}, {bs, item, as * item}};
    return status_of(ortgpu_move(swapped, 2, item, in->data, (void*)out, helper->threads) ? NULL : "out of memory");
  }
  struct Entry* entry;
  TRY(look_up(self, (word[]){as, bs, item, alignment((word)in->data, 32), alignment((word)out, 32)}, 5, &entry));
  const word* plan = plan_in(entry);
  const struct Step* step = (const void*)(plan + 1);
  const void* input = in->data;
  Error error = NULL;
  for (size_t k = 0; k < plan[0] && !error; k++, step = next_step(step))
    error = launch(helper->link, step, &step->launch, &input, 1, (word)out + step->offset, step->geometry, stream);
  drop_entry(entry);
  return status_of(error);
}

// A Scan moves one axis to or from the front, and keeps the order of the others. Both swap two runs
// of leading axes: the first `axes[0]`, and those up to the last that moves.
EXPORT void* ortgpu_transpose(void* self, const size_t* axes, size_t rank, const void* input, void* stream,
                              void* output) {
  const struct Helper* helper = own(self);
  struct Tensor in, out;
  bool plain = axes && rank && rank <= MOST_RANK && is_plain(helper, input, &in) && is_plain(helper, output, &out) &&
               in.type == out.type && in.rank == rank && out.rank == rank &&
               (!in.bytes || apart(in.data, in.bytes, out.data, out.bytes));
  size_t rotated = rank, as = 1, bs = 1;
  while (plain && rotated > 1 && axes[rotated - 1] == rotated - 1) rotated--;
  for (size_t k = 0; plain && k < rank; k++) {
    plain = axes[k] == (k < rotated ? (axes[0] + k) % rotated : k) && out.shape[k] == in.shape[axes[k]];
    if (k < rotated) *(k < axes[0] ? &as : &bs) *= in.shape[k];
  }
  if (!plain) return ((__typeof__(&ortgpu_transpose))helper->general)(self, axes, rank, input, stream, output);
  tally(helper->link, TRANSPOSES);
  if (!in.bytes) return NULL;
  return swap_axes(self, as, bs, &in, out.data,
                   stream && helper->cache ? ortgpu_api.SyncStream_GetHandle(stream) : NULL);
}
