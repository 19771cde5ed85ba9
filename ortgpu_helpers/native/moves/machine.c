// What this machine offers: instruction sets, memory and cores.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "parts.h"

enum { MOST_THREADS = 16, DEFAULT_THREADS = 8, PARTS = 4 };  // A few cores use up memory's bandwidth.

struct Settings ortgpu_settings = {.tile_bytes = 8 << 10, .stream_bytes = 4 << 20, .thread_bytes = 2 << 20};

size_t ortgpu_threads_started;

static const struct Kernels* nth(size_t index) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && !index--) return &avx2;
#endif
  return index ? NULL : &portable;
}

const char* ortgpu_instruction_set(size_t index) { return nth(index) ? nth(index)->name : NULL; }

const struct Kernels* kernels(void) { return nth(ortgpu_settings.instruction_set); }

// Longer runs of the output take more rows of the source at once. That pays on Zen 4, but not on Ice Lake.
int64_t least_streamed_run(int64_t item) {
#ifdef __x86_64__
  if (__builtin_cpu_is("amd")) return 4 * LINE;
#endif
  return item == 1 ? LINE : 2 * LINE;
}

// Ordinary stores suit long runs well. They are the better on pages that the system has yet to
// supply, since it clears those into the cache.
bool long_runs_stream(const char* dst, size_t bytes) {
  unsigned char present = 1;
  if (bytes < 2 * ortgpu_settings.stream_bytes) return false;
  mincore((void*)(((uintptr_t)dst + bytes / 2) & -sysconf(_SC_PAGESIZE)), 1, &present);
  return present & 1;
}

struct Shared {
  Work* work;
  const void* job;
  int64_t count, part;
  _Atomic int64_t next;
  atomic_bool failed;
};

static bool do_part(Work* work, const void* job, int64_t first, int64_t last) {
  const bool done = work(job, first, last);
#ifdef __x86_64__
  __builtin_ia32_sfence();  // Streaming stores are in no order until then.
#endif
  return done;
}

static void* take_parts(void* given) {
  struct Shared* s = given;
  for (int64_t first; (first = atomic_fetch_add(&s->next, s->part)) < s->count;)
    if (!do_part(s->work, s->job, first, MIN(first + s->part, s->count))) s->failed = true;
  return NULL;
}

// Threads last for one call, so a fork or a concurrent call finds nothing to share or to repair.
bool share(Work* work, const void* job, int64_t count, size_t bytes, int threads) {
  if (threads == 1 || bytes < 2 * ortgpu_settings.thread_bytes) return do_part(work, job, 0, count);
  cpu_set_t allowed[8];  // room for 8,192 cores
  const size_t cores = sched_getaffinity(0, sizeof allowed, allowed) ? 1 : CPU_COUNT_S(sizeof allowed, allowed);
  size_t wanted = threads > 0 ? MIN(threads, MOST_THREADS) : DEFAULT_THREADS, started = 0;
  wanted = MIN(MIN(wanted, cores), bytes / ortgpu_settings.thread_bytes);
  struct Shared shared = {work, job, count, wanted > 1 ? ceil_div(count, PARTS * wanted) : count};
  pthread_t others[MOST_THREADS];
  while (started + 1 < wanted && !pthread_create(&others[started], NULL, take_parts, &shared)) started++;
  __atomic_fetch_add(&ortgpu_threads_started, started, __ATOMIC_RELAXED);
  take_parts(&shared);
  while (started) pthread_join(others[--started], NULL);
  return !shared.failed;
}
