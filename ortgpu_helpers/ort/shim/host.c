// The two slots in host memory, where a call into Python would cost more than a small model's run.
// Whatever is out of the ordinary goes, untouched, to the general version, which explains it.
#include <stdlib.h>

#include "moves/moves.h"
#include "shim.h"

enum { GENERAL_VERSION, CALL_COUNTER, PLAIN_TYPES, THREADS };  // the helper's tail

static int failed(void* status) {
  if (status) ortgpu_api.ReleaseStatus(status);
  return status != NULL;
}

static int is_plain(void* self, const void* value, struct Tensor* out) {
  return !failed(ortgpu_describe(value, out)) && out->bytes && out->type < 64 && tail(self)[PLAIN_TYPES] >> out->type & 1;
}

static int apart(const void* a, size_t a_bytes, const void* b, size_t b_bytes) {
  return (word)a + a_bytes <= (word)b || (word)b + b_bytes <= (word)a;
}

static void* served(void* self) {
  __atomic_fetch_add((uint64_t*)tail(self)[CALL_COUNTER], 1, __ATOMIC_RELAXED);
  return NULL;
}

EXPORT void* ortgpu_concat_on_host(void* self, void* stream, const void* const* values, size_t count, char* out, size_t room) {
  struct Tensor first;
  size_t alike = 0, total;
  const void** pointers = values && out && count ? calloc(count, sizeof *pointers) : NULL;
  int plain = pointers && is_plain(self, values[0], &first) && !__builtin_mul_overflow(count, first.bytes, &total) &&
              total <= room && !failed(ortgpu_collect(values, count, pointers, &alike)) && alike == count;
  for (size_t i = 0; plain && i < count; i++) plain = apart(pointers[i], first.bytes, out, total);
  plain = plain && ortgpu_stack(pointers, count, first.bytes, out, tail(self)[THREADS]);
  free(pointers);
  if (plain) return served(self);
  return ((__typeof__(&ortgpu_concat_on_host))tail(self)[GENERAL_VERSION])(self, stream, values, count, out, room);
}

// A Scan moves one axis to or from the front, which rotates the leading axes and keeps the rest.
EXPORT void* ortgpu_transpose_on_host(void* self, const size_t* axes, size_t rank, const void* input, void* stream, void* output) {
  struct Tensor in, out;
  int plain = axes && rank && is_plain(self, input, &in) && is_plain(self, output, &out) && in.type == out.type &&
              in.rank == rank && out.rank == rank && apart(in.data, in.bytes, out.data, out.bytes);
  size_t rotated = rank, as = 1, bs = 1;
  while (plain && rotated > 1 && axes[rotated - 1] == rotated - 1) rotated--;
  for (size_t k = 0; plain && k < rank; k++) {
    plain = axes[k] == (k < rotated ? (axes[0] + k) % rotated : k) && out.shape[k] == in.shape[axes[k]];
    if (k < rotated) *(k < axes[0] ? &as : &bs) *= in.shape[k];
  }
  if (plain) {
    const size_t item = in.bytes / as / bs;
    const struct Axis swapped[] = {{as, bs * item, item}, {bs, item, as * item}};
    if (ortgpu_move(swapped, 2, item, in.data, (void*)out.data, tail(self)[THREADS])) return served(self);
  }
  return ((__typeof__(&ortgpu_transpose_on_host))tail(self)[GENERAL_VERSION])(self, axes, rank, input, stream, output);
}
