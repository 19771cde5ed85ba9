// Runs a launch on one host thread. CUDA threads are fibers that run in shuffled order, each until
// it ends or must wait, so a missing barrier gives a wrong result instead of a lucky one.
//
// A kernel's static shared memory is its module's thread-local block. It is poisoned for each CUDA
// block, and swapped out while another block of a cooperative launch runs.
#undef _FORTIFY_SOURCE  // Its longjmp refuses to change stacks.
#include <link.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "abi.h"

emu::State emu_state;

namespace {

// In bytes: a fiber's stack, the guard at its end, and the poison behind dynamic shared memory.
constexpr size_t STACK = 512 << 10, PAGE = 64 << 10, CANARY = 1024;
constexpr size_t GUARDED_STACKS = 16384;  // Each takes two of the 65,530 mappings that Linux allows.
constexpr unsigned char POISON = 0xA5;
constexpr long IDLE_ROUNDS = 1000000;  // So many rounds in which no thread gets further are a deadlock.

struct Fiber {
  jmp_buf at;
};

struct Thread {
  uint3 index;
  unsigned number;
  unsigned long long callers;  // as in `emu::State`
  unsigned mask;               // This and the next two are of the exchange that it waits in.
  int line;
  unsigned long long value;
  Fiber* fiber;
  emu::Exchange* result;
};

struct Block {
  uint3 index;
  std::vector<Thread> threads;
  std::vector<Thread*> ready, at_barrier, asleep;
  std::vector<unsigned> launched, alive, waiting;  // lanes, by warp
  std::vector<unsigned char> saved;
  unsigned running;
  int yes, line;
  emu::Votes votes;
};

struct Span {
  unsigned char* start;
  size_t size;
};

void (*kernel)(void**);
void** arguments;
Span static_shared, dynamic;
std::vector<Fiber*> idle;
std::vector<Block> blocks;
std::minstd_rand random_bits(1);
Block* block;
Thread* thread;
Fiber* new_fiber;
jmp_buf scheduler, abandon;
long progress;
char message[512];

// Makes a thread the one that the kernel's built-in variables describe.
void enter(Thread* next) {
  thread = next;
  emu_state.thread = next->index;
  emu_state.lane = next->number % 32;
  emu_state.callers = next->callers;
}

__attribute__((noinline)) void jump(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

void suspend() {
  thread->callers = emu_state.callers;
  jump(thread->fiber->at, scheduler);
}

// Moves threads to their block's ready list, in random order.
void wake(std::vector<Thread*>& threads) {
  std::shuffle(threads.begin(), threads.end(), random_bits);
  block->ready.insert(block->ready.end(), threads.begin(), threads.end());
  threads.clear();
}

[[noreturn]] void fault_for_lanes(Thread* waiter, unsigned absent, const char* how) {
  char what[160];
  snprintf(what, sizeof what, "the shuffle, vote or __syncwarp in line %d names lanes %#010x, which %s", waiter->line,
           absent, how);
  enter(waiter);
  emu_fault(what);
}

// Ends each exchange of a warp whose lanes have all come. A GPU can hang if a named lane never does.
void complete_exchanges(unsigned warp) {
  Thread* lanes = &block->threads[warp * 32];
  for (unsigned left = block->waiting[warp]; left;) {
    Thread* first = &lanes[__builtin_ctz(left)];
    const unsigned members = first->mask;
    if (unsigned exited = members & ~block->alive[warp]) fault_for_lanes(first, exited, "have exited");
    emu::Exchange outcome;
    memset(&outcome, POISON, sizeof outcome);
    outcome.lanes = 0;
    unsigned elsewhere = 0;
    for (unsigned lane = 0; lane < 32; lane++) {
      if (!((members & block->waiting[warp]) >> lane & 1) || lanes[lane].mask != members) continue;
      outcome.values[lane] = lanes[lane].value, outcome.lanes |= 1u << lane;
      elsewhere |= unsigned(lanes[lane].line != first->line || lanes[lane].callers != first->callers) << lane;
    }
    if (elsewhere) fault_for_lanes(first, elsewhere, "are at another one");
    left &= ~outcome.lanes;
    if (outcome.lanes != members) continue;
    for (unsigned order = random_bits(), i = 0; i < 32; i++)
      if (unsigned lane = (i ^ order) % 32; members >> lane & 1)
        *lanes[lane].result = outcome, block->ready.push_back(&lanes[lane]);
    block->waiting[warp] &= ~members;
  }
}

// A fiber runs one thread after another, and is held only by a thread that waits.
void fiber_main() {
  Fiber* self = new_fiber;
  for (;;) {
    jump(self->at, scheduler);
    for (;;) {
      thread->fiber = self;
      kernel(arguments);
      unsigned warp = thread->number / 32;
      block->running--, progress++;
      block->alive[warp] &= ~(1u << emu_state.lane);
      if (block->waiting[warp]) complete_exchanges(warp);
      if (block->ready.empty() || block->ready.back()->fiber) break;
      enter(block->ready.back());
      block->ready.pop_back();
    }
    idle.push_back(self);
  }
}

// Returns an idle fiber, or makes one.
Fiber* take_fiber() {
  if (idle.empty()) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char* stack = (char*)mmap(nullptr, STACK, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (stack == MAP_FAILED) emu_fault("no memory for a thread's stack");
    static size_t stacks = 0;
    if (stacks++ < GUARDED_STACKS) mprotect(stack, PAGE, PROT_NONE);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = STACK};
    makecontext(&context, fiber_main, 0);
    new_fiber = new Fiber;
    if (!_setjmp(scheduler)) setcontext(&context);
    return new_fiber;
  }
  Fiber* fiber = idle.back();
  idle.pop_back();
  return fiber;
}

// Sets up the block with this linear number, with all its threads ready.
void start(Block& fresh, unsigned long long number) {
  uint3 size = emu_state.block_size, grid = emu_state.grid_size;
  unsigned count = size.x * size.y * size.z;
  block = &fresh;
  fresh.index = {unsigned(number % grid.x), unsigned(number / grid.x % grid.y), unsigned(number / grid.x / grid.y)};
  fresh.threads.resize(count);
  fresh.ready.clear(), fresh.at_barrier.clear(), fresh.asleep.clear();
  fresh.alive.assign((count + 31) / 32, ~0u), fresh.waiting.assign((count + 31) / 32, 0);
  if (count % 32) fresh.alive.back() >>= 32 - count % 32;
  fresh.launched = fresh.alive;
  fresh.running = count, fresh.yes = 0;
  for (unsigned z = 0, i = 0; z < size.z; z++)
    for (unsigned y = 0; y < size.y; y++)
      for (unsigned x = 0; x < size.x; x++, i++) {
        fresh.threads[i] = {{x, y, z}, i};
        fresh.ready.push_back(&fresh.threads[i]);
      }
  std::shuffle(fresh.ready.begin(), fresh.ready.end(), random_bits);
  memset(static_shared.start, POISON, static_shared.size);
  memset(dynamic.start, POISON, dynamic.size + CANARY);
}

// Runs the current block until it ends, or all that is left of it waits for another block.
void advance() {
  emu_state.block = block->index;
  wake(block->asleep);
  while (block->running) {
    if (block->ready.empty()) {
      if (!block->asleep.empty()) break;
      if (block->at_barrier.size() != block->running)
        emu_fault("deadlock: a shuffle, vote or __syncwarp names lanes that wait elsewhere");
      block->votes = {int(block->running), block->yes};
      block->yes = 0, progress++;
      wake(block->at_barrier);
    }
    Thread* next = block->ready.back();
    block->ready.pop_back();
    Fiber* fiber = next->fiber ? next->fiber : take_fiber();
    enter(next);
    jump(scheduler, fiber->at);
  }
  unsigned char* end = dynamic.start + dynamic.size;
  if (std::count(end, end + CANARY, POISON) != CANARY) emu_fault("a write past the end of dynamic shared memory");
}

void save_shared() {
  block->saved.assign(static_shared.start, static_shared.start + static_shared.size);
  block->saved.insert(block->saved.end(), dynamic.start, dynamic.start + dynamic.size);
}

void restore_shared() {
  memcpy(static_shared.start, block->saved.data(), static_shared.size);
  memcpy(dynamic.start, block->saved.data() + static_shared.size, dynamic.size);
}

// Takes turns among blocks that are alive together.
void finish(size_t count) {
  for (long idle_rounds = 0, left = count; left;) {
    long before = progress;
    size_t first = random_bits();
    for (size_t i = 0; i < count; i++) {
      block = &blocks[(first + i) % count];
      if (!block->running) continue;
      if (count > 1) restore_shared();
      advance();
      if (count > 1) save_shared();
      left -= !block->running;
    }
    idle_rounds = progress == before ? idle_rounds + 1 : 0;
    if (idle_rounds > IDLE_ROUNDS) emu_fault("deadlock: every thread spins. Is the launch cooperative?");
  }
}

// A callback of dl_iterate_phdr, which looks for the thread-local block that holds `anchor`.
int find_static_shared(dl_phdr_info* module, size_t, void* anchor) {
  for (int i = 0; i < module->dlpi_phnum && module->dlpi_tls_data; i++) {
    Span span = {(unsigned char*)module->dlpi_tls_data, module->dlpi_phdr[i].p_memsz};
    if (module->dlpi_phdr[i].p_type == PT_TLS && size_t((unsigned char*)anchor - span.start) < span.size)
      return static_shared = span, 1;
  }
  return 0;
}

}  // namespace

extern "C" {

emu::Votes emu_barrier(int vote, int line) {
  if (!block->at_barrier.empty() && block->line != line) emu_fault("threads of a block are at different __syncthreads");
  block->line = line, block->yes += vote != 0;
  block->at_barrier.push_back(thread);
  suspend();
  return block->votes;
}

const emu::Exchange* emu_exchange(unsigned mask, unsigned long long value, int line) {
  static emu::Exchange latest;
  emu::Exchange result;
  if (!(mask >> emu_state.lane & 1)) emu_fault("a thread is missing from its own shuffle mask");
  unsigned warp = thread->number / 32;
  thread->mask = mask & block->launched[warp], thread->line = line, thread->value = value, thread->result = &result;
  block->waiting[warp] |= 1u << emu_state.lane;
  thread->callers = emu_state.callers;
  if (!(mask & block->alive[warp] & ~block->waiting[warp])) complete_exchanges(warp);
  suspend();
  return &(latest = result);
}

void emu_sleep() {
  block->asleep.push_back(thread);
  suspend();
}

void emu_fault(const char* what) {
  uint3 b = emu_state.block, t = emu_state.thread;
  snprintf(message, sizeof message, "%s, in block (%u, %u, %u), thread (%u, %u, %u)", what, b.x, b.y, b.z, t.x, t.y, t.z);
  _longjmp(abandon, 1);
}

// The compiler's alignment checks call these.
void __ubsan_handle_type_mismatch_v1(void*, void*) { emu_fault("misaligned address"); }
void __ubsan_handle_alignment_assumption(void*, void*, void*, void*) { emu_fault("misaligned address"); }

// The size of a kernel's static shared memory, given its module's `emu_anchor`.
size_t emu_static_shared(void* (*anchor)()) {
  dl_iterate_phdr(find_static_shared, anchor());
  return static_shared.size;
}

// Returns null, or what went wrong.
const char* emu_launch(void (*entry)(void**), void* (*anchor)(), void** args, const unsigned* sizes, int cooperative) {
  alignas(1024) static unsigned char shared[(256 << 10) + CANARY];
  kernel = entry, arguments = args;
  emu_state.grid_size = {sizes[0], sizes[1], sizes[2]};
  emu_state.block_size = {sizes[3], sizes[4], sizes[5]};
  emu_state.dynamic_shared = shared;
  dynamic = {shared, sizes[6]};
  emu_static_shared(anchor);
  if (_setjmp(abandon)) return message;  // Fibers in the middle of a thread are given up.
  unsigned long long count = 1ull * sizes[0] * sizes[1] * sizes[2], together = cooperative ? count : 1;
  blocks.resize(std::max<size_t>(blocks.size(), together));
  unsigned long long number = random_bits() % count, step = random_bits();
  while (std::gcd(step, count) != 1) step++;
  for (unsigned long long done = 0; done < count; done += together) {
    for (size_t i = 0; i < together; i++) {
      start(blocks[i], number = (number + step) % count);
      if (together > 1) save_shared();
    }
    finish(together);
  }
  return nullptr;
}
}
