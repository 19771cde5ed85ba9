// The emulator's memory and streams, behind functions that are shaped like those of CUDA's driver.
// Each returns 0, or else a failure that `emu_explain` has the words for. One runs at a time.
//
// The host cannot touch the memory. One file is mapped twice: callers get addresses in a view with
// no access rights, and copies go through a writable alias. Kernels follow pointers that they find
// in tables, so the view itself opens while one runs.
//
// A stream's work waits until something needs it, so a missing wait always shows.
#include <unistd.h>

#include <array>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

namespace device {

using word = size_t;
constexpr word SPAN = 1ull << 38, CAPACITY = 16ull << 30;
constexpr word POISONED_BYTES = 1 << 20;  // Larger blocks give their pages back instead.
enum { REFUSED = 1, NO_MEMORY = 2 };

// This is `_EmulatedKernel` in device/emulator/__init__.py.
struct Kernel {
  const char* name;
  void (*entry)(void**);
  void* (*anchor)();
  const size_t* sizes;  // of its parameters, and then 0
  word static_bytes, shared_limit, multiprocessors;
};

struct Queue {
  std::deque<std::function<void()>> work;
  word queued = 0, finished = 0;
  std::string fault;  // As on a GPU, it surfaces at the next wait.

  void advance(word position) {
    while (finished < position) {
      const auto next = std::move(work.front());
      work.pop_front(), finished++;
      next();
    }
  }
};

// It is never destroyed, as other threads may still be at work when the process ends.
struct State {
  std::mutex lock;
  std::unordered_map<word, std::shared_ptr<Queue>> streams{{0, std::make_shared<Queue>()}};
  word last_handle = 0x1000;
  char *view = nullptr, *alias = nullptr;
  word top = 0, used = 0;
  std::unordered_map<word, std::vector<char*>> free;  // by the capacity of their blocks
  std::unordered_map<char*, word> sizes;
}& state = *new State;

thread_local char explanation[1024];

template <class... A>
int fail(int failure, const char* format, A... arguments) {
  snprintf(explanation, sizeof explanation, format, arguments...);
  return failure;
}

bool holds(const char* address) { return word(address) - word(state.view) < SPAN; }
char* writable(char* address) { return holds(address) ? state.alias + (address - state.view) : address; }
// A block's size: the next power of two above `bytes`, and at least a page.
word capacity_for(word bytes) { return std::max<word>(getpagesize(), bytes ? 2ull << (63 - __builtin_clzll(bytes)) : 0); }

// Frees a block, and poisons it so that a late read shows.
int release(char* address) {
  const auto entry = state.sizes.find(address);
  if (entry == state.sizes.end()) return fail(REFUSED, "%p is not a live allocation", address);
  const word capacity = capacity_for(entry->second);
  state.used -= entry->second, state.sizes.erase(entry);
  if (capacity > POISONED_BYTES)
    madvise(writable(address), capacity, MADV_REMOVE);
  else
    memset(writable(address), POISON, capacity);
  state.free[capacity].push_back(address);
  return 0;
}

// Runs a stream's work up to a position, and reports any fault of a kernel in it.
int synchronize(Queue& queue, word position) {
  queue.advance(position);
  const std::string fault = std::move(queue.fault);
  queue.fault.clear();
  return fault.empty() ? 0 : fail(REFUSED, "%s", fault.c_str());
}

// Queues work. Only the default stream does it at once.
int submit(word stream, Queue& queue, std::function<void()> work) {
  queue.work.push_back(std::move(work)), queue.queued++;
  return stream ? 0 : synchronize(queue, queue.queued);
}

#define LOCKED const std::lock_guard<std::mutex> guard(state.lock)
#define QUEUE_OF(stream)                                                                            \
  LOCKED;                                                                                           \
  if (!state.streams.count(stream)) return fail(REFUSED, "%#zx is not one of its streams", stream); \
  Queue& queue = *state.streams[stream]

// A multiprocessor holds two blocks if both fit, and otherwise one.
word resident_blocks(const Kernel& kernel, word threads, word shared) {
  return kernel.multiprocessors * (2 * (kernel.static_bytes + shared) <= kernel.shared_limit && threads <= 512 ? 2 : 1);
}

// Checks and queues a launch. `n` holds the grid, the block and the dynamic shared bytes.
int launch(const Kernel* kernel, std::array<unsigned, 7> n, word stream, void** arguments, bool cooperative) {
  QUEUE_OF(stream);
  const unsigned limits[] = {0x7fffffff, 65535, 65535, 1024, 1024, 64};
  const word threads = word(n[3]) * n[4] * n[5];
  for (int i = 0; i < 6; i++)
    if (!n[i] || n[i] > limits[i] || threads > 1024)
      return fail(REFUSED, "%s: grid (%u, %u, %u) or block (%u, %u, %u) is out of range", kernel->name, n[0], n[1],
                  n[2], n[3], n[4], n[5]);
  if (kernel->static_bytes / 16 * 16 + n[6] > kernel->shared_limit)
    return fail(REFUSED, "%s: %u bytes of shared memory is too much", kernel->name, n[6]);
  if (cooperative && word(n[0]) * n[1] * n[2] > resident_blocks(*kernel, threads, n[6]))
    return fail(REFUSED, "%s: cooperative grid (%u, %u, %u) cannot be resident at once", kernel->name, n[0], n[1],
                n[2]);
  std::vector<std::vector<char>> copies;
  for (const size_t* size = kernel->sizes; *size; size++, arguments++)
    copies.emplace_back((char*)*arguments, (char*)*arguments + *size);
  return submit(stream, queue, [&queue, kernel, n, cooperative, copies = std::move(copies)]() mutable {
    std::vector<void*> pointers;
    for (auto& copy : copies) pointers.push_back(copy.data());
    mprotect(state.view, SPAN, PROT_READ | PROT_WRITE);
    const char* fault = emu_launch(kernel->entry, kernel->anchor, pointers.data(), n.data(), cooperative);
    mprotect(state.view, SPAN, PROT_NONE);
    if (fault && queue.fault.empty()) queue.fault = std::string(kernel->name) + ": " + fault;
  });
}

extern "C" {

int emu_explain(int, const char** text) { return *text = explanation, 0; }

int emu_open(char** view, char** alias) {
  LOCKED;
  if (!state.view) {
    const int file = memfd_create("ortgpu-emulator", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, SPAN)) return fail(REFUSED, "%s", strerror(errno));
    void *closed = mmap(nullptr, SPAN, PROT_NONE, MAP_SHARED, file, 0),
         *open = mmap(nullptr, SPAN, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (closed == MAP_FAILED || open == MAP_FAILED)
      return fail(REFUSED, "%s", "there is no address space for its memory");
    state.view = (char*)closed, state.alias = (char*)open;
  }
  return *view = state.view, *alias = state.alias, 0;
}

int emu_used(word* bytes) {
  LOCKED;
  return *bytes = state.used, 0;
}

int emu_malloc(char** address, word bytes) {
  LOCKED;
  const word capacity = capacity_for(std::min(bytes, CAPACITY));
  auto& free = state.free[capacity];
  if (bytes > CAPACITY - state.used || (free.empty() && state.top + capacity > SPAN))
    return fail(NO_MEMORY, "out of memory, allocating %zu bytes", bytes);
  if (free.empty())
    *address = state.view + state.top, state.top += capacity;
  else
    *address = free.back(), free.pop_back();
  state.used += state.sizes[*address] = bytes;
  memset(writable(*address), POISON, std::min(capacity, POISONED_BYTES));
  return 0;
}

int emu_free(char* address) {
  LOCKED;
  return release(address);
}

// Frees a block behind the work that is queued on the stream, or now if there is none.
int emu_free_after(char* address, word stream) {
  LOCKED;
  const auto entry = state.streams.find(stream);
  if (entry == state.streams.end() || entry->second->work.empty()) return release(address);
  return submit(stream, *entry->second, [address] { release(address); });
}

int emu_create_stream(word* stream) {
  LOCKED;
  state.streams[*stream = state.last_handle += 0x10] = std::make_shared<Queue>();
  return 0;
}

int emu_destroy_stream(word stream) {
  QUEUE_OF(stream);
  queue.advance(queue.queued), state.streams.erase(stream);
  return 0;
}

int emu_wait(word stream) {
  QUEUE_OF(stream);
  return synchronize(queue, queue.queued);
}

int emu_wait_for_all() {
  LOCKED;
  for (const auto& [stream, queue] : state.streams)
    if (const int failure = synchronize(*queue, queue->queued)) return failure;
  return 0;
}

// An event is a position in a stream. One that has been destroyed is past them all.
int emu_record(word stream, word* position) {
  QUEUE_OF(stream);
  return *position = queue.queued, 0;
}

int emu_reached(word stream, word position, word* reached) {
  LOCKED;
  return *reached = !state.streams.count(stream) || state.streams[stream]->finished >= position, 0;
}

int emu_wait_for_event(word stream, word position) {
  LOCKED;
  return state.streams.count(stream) ? synchronize(*state.streams[stream], position) : 0;
}

int emu_follow(word stream, word producer, word position) {
  QUEUE_OF(stream);
  if (!state.streams.count(producer)) return 0;
  return submit(stream, queue, [other = state.streams[producer], position] { other->advance(position); });
}

int emu_copy(char* to, char* from, word bytes, word stream) {
  QUEUE_OF(stream);
  if (!bytes) return 0;
  const auto staged = stream && !holds(from) ? std::make_shared<std::string>(from, bytes) : nullptr;
  if (const int failure =
          submit(stream, queue, [=] { memmove(writable(to), staged ? staged->data() : writable(from), bytes); }))
    return failure;
  return holds(to) ? 0 : synchronize(queue, queue.queued);
}

int emu_fill(char* to, word byte, word bytes, word stream) {
  QUEUE_OF(stream);
  return submit(stream, queue, [=] { memset(writable(to), byte, bytes); });
}

int emu_measure(Kernel* kernel) {
  LOCKED;
  return kernel->static_bytes = emu_static_shared(kernel->anchor), 0;
}

int emu_resident_blocks(const Kernel* kernel, word threads, word shared, word* blocks) {
  return *blocks = resident_blocks(*kernel, threads, shared), 0;
}

#define SIZES unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared
int emu_launch_plain(const Kernel* kernel, SIZES, word stream, void** arguments) {
  return launch(kernel, {gx, gy, gz, bx, by, bz, shared}, stream, arguments, false);
}

int emu_launch_cooperative(const Kernel* kernel, SIZES, word stream, void** arguments) {
  return launch(kernel, {gx, gy, gz, bx, by, bz, shared}, stream, arguments, true);
}
}

}  // namespace device
