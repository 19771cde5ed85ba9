// The decisions that depend on the machine: which kernels to use, when to stream, and how many threads to start.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "internal.h"

enum {
  // A few cores use up the bandwidth of memory, so more threads than these gain nothing.
  DEFAULT_THREADS = 8,
  MAX_THREADS = 16,
  CHUNKS_PER_THREAD = 4,  // With several chunks each, fast threads can take work over from a slow one.
};

struct Settings ortgpu_settings = {
    .tile_bytes = 8 << 10,    // A tile's buffer and its source fit the L1 cache together.
    .stream_bytes = 4 << 20,  // A smaller output may stay in the cache, where its reader wants it.
    .thread_bytes = 2 << 20,  // Less work does not repay the start of a thread.
};

size_t ortgpu_threads_started;

// Returns the kernels of an instruction set that this processor can run, fastest first, or null after the last.
static const struct Kernels* supported_kernels(size_t index) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    if (index == 0) return &avx2_kernels;
    index--;
  }
#endif
  return index ? NULL : &portable_kernels;
}

const char* ortgpu_instruction_set(size_t index) {
  return supported_kernels(index) ? supported_kernels(index)->name : NULL;
}

const struct Kernels* active_kernels(void) { return supported_kernels(ortgpu_settings.instruction_set); }

// Returns the shortest run of the output that a streamed tile should have. A longer run makes the
// tile read more rows of the source at once. That pays on Zen 4, but not on Ice Lake.
int64_t min_streamed_run_bytes(int64_t item_bytes) {
#ifdef __x86_64__
  if (__builtin_cpu_is("amd")) return 4 * LINE_BYTES;
#endif
  return item_bytes == 1 ? LINE_BYTES : 2 * LINE_BYTES;
}

// Returns whether to stream an output that is written in long runs.
//
// Ordinary stores handle long runs well, so the threshold is twice the usual one. They are also
// faster on pages that were never touched, because the system brings such a page into the cache when
// it clears it. The page in the middle of the output stands for all of them.
bool should_stream_long_runs(const char* dst, size_t bytes) {
  unsigned char resident = 1;
  if (bytes < 2 * ortgpu_settings.stream_bytes) return false;
  const uintptr_t middle_page = ((uintptr_t)dst + bytes / 2) & -sysconf(_SC_PAGESIZE);
  mincore((void*)middle_page, 1, &resident);
  return resident & 1;
}

// The state that the threads of one parallel_for share.
struct WorkQueue {
  RangeWork* work;
  const void* job;
  int64_t count, chunk;  // The units of work in all, and how many of them a thread takes at a time.
  _Atomic int64_t next;  // The first unit that no thread has taken.
  atomic_bool failed;
};

static bool run_chunk(RangeWork* work, const void* job, int64_t first, int64_t last) {
  const bool succeeded = work(job, first, last);
#ifdef __x86_64__
  __builtin_ia32_sfence();  // Without a fence, other threads might not see the streaming stores yet.
#endif
  return succeeded;
}

// The body of each thread. It takes chunks from a WorkQueue until none is left.
static void* run_worker(void* argument) {
  struct WorkQueue* queue = argument;
  for (int64_t first; (first = atomic_fetch_add(&queue->next, queue->chunk)) < queue->count;) {
    if (!run_chunk(queue->work, queue->job, first, MIN(first + queue->chunk, queue->count))) queue->failed = true;
  }
  return NULL;
}

// Calls `work` on ranges that cover the units from 0 to `count`, and returns whether every call
// succeeded. `bytes` is the size of the whole job, which decides how many threads are worth starting.
//
// There is no thread pool. The threads end with the call, so forks and concurrent calls need no care.
bool parallel_for(RangeWork* work, const void* job, int64_t count, size_t bytes, int threads) {
  if (threads == 1 || bytes < 2 * ortgpu_settings.thread_bytes) return run_chunk(work, job, 0, count);

  cpu_set_t allowed[8];  // Enough for 8,192 cores.
  const size_t cores = sched_getaffinity(0, sizeof allowed, allowed) ? 1 : CPU_COUNT_S(sizeof allowed, allowed);
  size_t wanted = threads > 0 ? MIN(threads, MAX_THREADS) : DEFAULT_THREADS;
  size_t started = 0;
  wanted = MIN(MIN(wanted, cores), bytes / ortgpu_settings.thread_bytes);

  // The calling thread is one of the workers, so the job finishes even if no other can be started.
  struct WorkQueue queue = {
      .work = work,
      .job = job,
      .count = count,
      .chunk = wanted > 1 ? ceil_div(count, CHUNKS_PER_THREAD * wanted) : count,
  };
  pthread_t others[MAX_THREADS];
  while (started + 1 < wanted && !pthread_create(&others[started], NULL, run_worker, &queue)) started++;
  __atomic_fetch_add(&ortgpu_threads_started, started, __ATOMIC_RELAXED);
  run_worker(&queue);
  while (started) pthread_join(others[--started], NULL);
  return !queue.failed;
}
