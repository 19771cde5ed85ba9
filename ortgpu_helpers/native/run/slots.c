// The two slots that ONNX Runtime's (ORT's) Loop and Scan kernels call: ConcatOutput and Transpose.
//
// Each checks that the call is an ordinary one. On the host it then calls the copy routines in moves/, and on a GPU
// it launches the kernels that Python has planned for that size. Any other call goes, untouched, to the Python
// version of the slot in ort/helpers.py, which carries it out or explains what is wrong with it.
#include <stdlib.h>
#include <string.h>

#include "../moves/moves.h"
#include "run.h"

// The fields of both helper structs. The twin is `Helper` in ort/capi/fields.py.
struct Helper {
  const struct Link* link;
  struct Cache* cache;  // null on the host, which needs no plans
  // Python adds the plan for a key to the cache.
  void* (*plan)(void* self, const word* key, size_t key_words);
  void* python_slot;         // It has the same signature as the slot.
  word plain_types;          // Bit n is set if items of ONNX type n can be moved as bytes.
  word threads;              // the most that a call on the host may use; 0 for no limit
  word refuses_host_memory;  // The device is a real GPU, which cannot read ordinary host memory.
};

// One launch of a copy kernel, whose twin is in moves/replay.py. The kernel's arguments are a table of input addresses,
// the output's address, and a struct that describes the copy: its geometry.
struct Step {
  struct Launch launch;
  word table;   // the number of addresses in the kernel's table
  word offset;  // in bytes, of this launch's part of the output
  // A stack's plan serves any number of inputs, so its work, which is counted in units, is filled in for each launch.
  word units_offset;     // the offset in the geometry, in bytes, of the 32-bit number of units
  word units_per_input;  // the units in one input
  word units_per_block;
  word geometry_words;
  word geometry[];
};

// A plan is the number of its steps, followed by those steps.
static size_t step_count(const word* plan) { return plan[0]; }
static const struct Step* first_step(const word* plan) { return (const void*)(plan + 1); }
static const struct Step* next_step(const struct Step* step) {
  return (const void*)(step->geometry + step->geometry_words);
}

enum {
  INLINE_PIECES = 32,        // The addresses of this many iterations' values need no malloc.
  MAX_TENSOR_RANK = 32,      // the package's limit; Python reports a higher rank
  STACK_ALIGNMENT = 16,      // bytes; no greater alignment changes a stack's plan
  TRANSPOSE_ALIGNMENT = 32,  // the same for a transpose's plan
};
static const size_t MAX_STACKED_BYTES = (size_t)1 << 40;  // Python checks a larger size, which no device holds.

// Describes a value, and returns whether this helper can move it as plain bytes.
static bool read_movable(const struct Helper* helper, const void* value, struct Tensor* tensor) {
  if (error_of(ortgpu_describe(value, tensor))) return false;
  const bool is_plain_type = tensor->type < 64 && (helper->plain_types >> tensor->type & 1);
  if (!is_plain_type) return false;
  if (tensor->bytes == 0 || !helper->refuses_host_memory) return true;
  const void* device = ortgpu_api.Value_GetMemoryDevice(value);
  return ortgpu_api.MemoryDevice_GetDeviceType(device) != ORT_CPU ||
         ortgpu_api.MemoryDevice_GetMemoryType(device) != ORT_DEFAULT_MEMORY;
}

// Returns whether two ranges of memory exist and do not overlap.
static bool are_disjoint(const void* a, size_t a_bytes, const void* b, size_t b_bytes) {
  return a && b && ((word)a + a_bytes <= (word)b || (word)b + b_bytes <= (word)a);
}

// Returns the largest power of two that divides `bits`, but at most `limit`, which is a power of two.
static word alignment_of(word bits, word limit) { return (word)1 << __builtin_ctzll(bits | limit); }

// Holds the entry for a key. On a miss, Python makes the plan. Another thread may evict that plan before we hold
// it, hence the loop.
static void* hold_plan(void* self, const word* key, size_t key_words, struct Entry** entry) {
  const struct Helper* helper = fields_of(self);
  while (!(*entry = ortgpu_hold_entry(helper->cache, key, key_words))) TRY(helper->plan(self, key, key_words));
  return NULL;
}

// Launches a copy kernel on `count` inputs. The driver reads the kernel's whole table, so a shorter one is padded.
static Error launch_copy(const struct Link* link, const struct Launch* launch, size_t table_length, const void** inputs,
                         size_t count, word out, const void* geometry, void* stream) {
  const bool needs_padding = count < table_length;
  const void* padded[needs_padding ? table_length : 1];
  if (needs_padding) {
    memset(padded, 0, sizeof padded);
    memcpy(padded, inputs, count * sizeof *inputs);
  }
  void* arguments[] = {needs_padding ? padded : inputs, &out, (void*)geometry};
  return queue_launch(link, launch, arguments, stream);
}

// ConcatOutput

// The steps of a stack's plan are alternatives, in order of their tables' lengths.
// Returns the first whose table holds `count` inputs, or else the last.
static const struct Step* step_for_count(const word* plan, size_t count) {
  const struct Step* step = first_step(plan);
  for (size_t k = 1; k < step_count(plan) && step->table < count; k++) step = next_step(step);
  return step;
}

// Stacks `count` inputs of `bytes` each, with as many launches as the kernels' tables require.
static Error launch_stack(const struct Link* link, const word* plan, const void** inputs, size_t count, size_t bytes,
                          word out, void* stream) {
  size_t done = 0;
  while (done < count) {
    const size_t remaining = count - done;
    const struct Step* step = step_for_count(plan, remaining);
    const size_t batch = remaining < step->table ? remaining : step->table;
    const uint32_t units = batch * step->units_per_input;

    word geometry[step->geometry_words];
    memcpy(geometry, step->geometry, sizeof geometry);
    memcpy((char*)geometry + step->units_offset, &units, sizeof units);
    struct Launch launch = step->launch;
    launch.blocks = (units + step->units_per_block - 1) / step->units_per_block;

    TRY(launch_copy(link, &launch, step->table, inputs + done, batch, out + done * bytes, geometry, stream));
    done += batch;
  }
  return NULL;
}

// Lays `count` inputs of `bytes` each end to end in `out`.
static void* stack(void* self, const void** inputs, size_t count, size_t bytes, void* out, void* stream) {
  const struct Helper* helper = fields_of(self);
  if (!helper->cache)
    return ortgpu_stack(inputs, count, bytes, out, helper->threads) ? NULL : status_of("out of memory");

  word address_bits = (word)out | bytes;
  for (size_t i = 0; i < count; i++) address_bits |= (word)inputs[i];
  const word key[] = {bytes, alignment_of(address_bits, STACK_ALIGNMENT)};
  struct Entry* entry;
  // One input needs no plan, but the look-up loads the kernels now, so that a later, longer run stays in C.
  TRY(hold_plan(self, key, LENGTH_OF(key), &entry));
  Error error;
  if (count == 1)  // A launch costs the host about as much as one copy.
    error = queue_copy(helper->link, (word)out, (word)inputs[0], bytes, stream);
  else
    error = launch_stack(helper->link, plan_of(entry), inputs, count, bytes, (word)out, stream);
  release_entry(entry);
  return status_of(error);
}

// Returns whether a ConcatOutput is ordinary: its pieces have one type and shape, and fit into an output that
// overlaps none of them. If so, `inputs` has their addresses, and `*piece_bytes` the size of each.
static bool read_ordinary_pieces(const struct Helper* helper, const void* const* values, size_t count, const void* out,
                                 size_t capacity, const void** inputs, size_t* piece_bytes) {
  struct Tensor first;
  if (!values || count == 0 || !read_movable(helper, values[0], &first)) return false;
  size_t total_bytes;
  if (__builtin_mul_overflow(count, first.bytes, &total_bytes)) return false;
  if (total_bytes > capacity || total_bytes > MAX_STACKED_BYTES) return false;
  size_t matching;
  if (error_of(ortgpu_collect(values, count, inputs, &matching)) || matching != count) return false;
  *piece_bytes = first.bytes;
  if (total_bytes == 0) return true;
  for (size_t i = 0; i < count; i++)
    if (!are_disjoint(inputs[i], first.bytes, out, total_bytes)) return false;
  return true;
}

// OrtLoopKernelHelper.ConcatOutput. It stacks the `count` values that a scan output had, one for each iteration,
// into the `capacity` bytes at `out`.
EXPORT void* ortgpu_concat_output(void* self, void* stream, const void* const* values, size_t count, char* out,
                                  size_t capacity) {
  const struct Helper* helper = fields_of(self);
  const void* inline_inputs[INLINE_PIECES];
  const void** inputs = count <= INLINE_PIECES ? inline_inputs : calloc(count, sizeof *inputs);
  size_t piece_bytes = 0;
  const bool is_ordinary = inputs && read_ordinary_pieces(helper, values, count, out, capacity, inputs, &piece_bytes);
  void* status = NULL;
  if (is_ordinary && piece_bytes) status = stack(self, inputs, count, piece_bytes, out, stream);
  if (inputs != inline_inputs) free(inputs);
  if (!is_ordinary) {
    __typeof__(&ortgpu_concat_output) python_slot = helper->python_slot;
    return python_slot(self, stream, values, count, out, capacity);
  }
  count_event(helper->link, EVENT_CONCAT_OUTPUT);
  return status;
}

// Transpose

// A transpose seen as one of a matrix, from [rows, columns, item] to [columns, rows, item].
struct Swap {
  size_t rows, columns;
};

// A Scan moves one axis to or from the front, and keeps the order of the others. Either move rotates some leading
// axes, and so swaps two groups of them. For example, axes (2, 0, 1, 3) on shape [a, b, c, d] swap a * b rows with
// c columns, and each item has d elements. Returns whether `axes` is such a rotation, and if so fills in `swap`.
static bool match_swap(const size_t* axes, const int64_t* shape, size_t rank, struct Swap* swap) {
  size_t rotated = rank;  // the number of leading axes, up to the last one that moves
  while (rotated > 1 && axes[rotated - 1] == rotated - 1) rotated--;
  const size_t row_axes = axes[0];
  *swap = (struct Swap){1, 1};
  for (size_t k = 0; k < rotated; k++) {
    if (axes[k] != (row_axes + k) % rotated) return false;
    if (k < row_axes)
      swap->rows *= shape[k];
    else
      swap->columns *= shape[k];
  }
  return true;
}

// Returns whether a Transpose is ordinary: a swap, into a separate output of the right type and shape.
// If so, fills in `in`, `out` and `swap`.
static bool read_ordinary_swap(const struct Helper* helper, const size_t* axes, size_t rank, const void* input,
                               const void* output, struct Tensor* in, struct Tensor* out, struct Swap* swap) {
  if (!axes || rank == 0 || rank > MAX_TENSOR_RANK) return false;
  if (!read_movable(helper, input, in) || !read_movable(helper, output, out)) return false;
  if (in->type != out->type || in->rank != rank || out->rank != rank) return false;
  if (in->bytes && !are_disjoint(in->data, in->bytes, out->data, out->bytes)) return false;
  if (!match_swap(axes, in->shape, rank, swap)) return false;
  for (size_t k = 0; k < rank; k++)
    if (out->shape[k] != in->shape[axes[k]]) return false;
  return true;
}

// Carries out a swap of a tensor that is not empty. `ort_stream` is an OrtSyncStream, or null.
static void* run_swap(void* self, struct Swap swap, const struct Tensor* in, void* out, const void* ort_stream) {
  const struct Helper* helper = fields_of(self);
  const size_t item_bytes = in->bytes / swap.rows / swap.columns;
  if (!helper->cache) {
    const struct Axis axes[] = {
        // the extent, the stride in the input, and the stride in the output
        {swap.rows, swap.columns * item_bytes, item_bytes},
        {swap.columns, item_bytes, swap.rows * item_bytes},
    };
    const bool moved = ortgpu_move(axes, LENGTH_OF(axes), item_bytes, in->data, out, helper->threads);
    return moved ? NULL : status_of("out of memory");
  }

  void* stream = ort_stream ? ortgpu_api.SyncStream_GetHandle(ort_stream) : NULL;
  const word key[] = {swap.rows, swap.columns, item_bytes, alignment_of((word)in->data, TRANSPOSE_ALIGNMENT),
                      alignment_of((word)out, TRANSPOSE_ALIGNMENT)};
  struct Entry* entry;
  TRY(hold_plan(self, key, LENGTH_OF(key), &entry));
  const word* plan = plan_of(entry);
  const struct Step* step = first_step(plan);
  const void* inputs[] = {in->data};
  Error error = NULL;
  for (size_t k = 0; k < step_count(plan) && !error; k++) {
    const word part = (word)out + step->offset;
    error = launch_copy(helper->link, &step->launch, step->table, inputs, 1, part, step->geometry, stream);
    step = next_step(step);
  }
  release_entry(entry);
  return status_of(error);
}

// OrtScanKernelHelper.Transpose. Axis k of the output is axis `axes[k]` of the input.
EXPORT void* ortgpu_transpose(void* self, const size_t* axes, size_t rank, const void* input, void* ort_stream,
                              void* output) {
  const struct Helper* helper = fields_of(self);
  struct Tensor in, out;
  struct Swap swap;
  if (!read_ordinary_swap(helper, axes, rank, input, output, &in, &out, &swap)) {
    __typeof__(&ortgpu_transpose) python_slot = helper->python_slot;
    return python_slot(self, axes, rank, input, ort_stream, output);
  }
  count_event(helper->link, EVENT_TRANSPOSE);
  return in.bytes ? run_swap(self, swap, &in, (void*)out.data, ort_stream) : NULL;
}
