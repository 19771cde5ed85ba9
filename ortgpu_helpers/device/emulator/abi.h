// What an emulated kernel and the emulator's scheduler share.
#pragma once

struct uint3 {
  unsigned x, y, z;
};

namespace emu {

// The running thread's view of the launch. One launch runs at a time.
struct State {
  uint3 thread, block, block_size, grid_size;
  unsigned lane;
  unsigned long long callers;  // a hash of the lines of the calls that `emu::Caller` has noted
  void* dynamic_shared;
};

// The outcome of a warp-wide exchange: each lane's value, and which lanes took part.
struct Exchange {
  unsigned long long values[32];
  unsigned lanes;
};

// The outcome of a barrier: how many threads came, and how many of them voted yes.
struct Votes {
  int threads, yes;
};

}  // namespace emu

#pragma GCC visibility push(default)
extern "C" {
extern emu::State emu_state;
emu::Votes emu_barrier(int vote, int line);
const emu::Exchange* emu_exchange(unsigned mask, unsigned long long value, int line = __builtin_LINE());
void emu_sleep();
[[noreturn]] void emu_fault(const char* what);
}
#pragma GCC visibility pop
