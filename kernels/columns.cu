// Concatenate of thin pieces: many rows, and few bytes from each input in a row. A block takes a
// window of the output's columns and goes down it in passes of a few rows. A thread keeps one
// column, so it searches for its input once. For loading, threads are ordered input by input, and
// for storing, row by row. Shared memory joins the two orders, so both sides fill their sectors.
//
// Constants: WIDTH of a column in bytes; THREADS, the most in a block; PASSES.

#include "common.cuh"

constexpr int BATCH = PASSES < 32 ? PASSES : 32;

template <int Capacity> struct Columns {
  Divisor windows, pass_rows, window;
  u32 count;
  u32 spare;  // items skipped after each line of shared memory, against bank conflicts
  i64 rows, out_pitch;
  i64 pitches[Capacity];
  u32 starts[Capacity + 1];  // each input's first column
};

constexpr u32 LINE = 128 / WIDTH, MOST_SPARE = WIDTH < 4 ? 16 / WIDTH : 4;

template <int N> INLINE void run(const Table<N>& inputs, u64 out, const Columns<N>& g) {
  __shared__ Bits<WIDTH> parked[PASSES][THREADS + THREADS / LINE * MOST_SPARE];
  const auto padded = [&](u32 n) { return n + n / LINE * g.spare; };

  u32 band = blockIdx.x;
  const u32 left = g.windows.split(band) * g.window.value, height = g.pass_rows.value;
  const u32 right = min(left + g.window.value, g.starts[g.count]);
  const i64 top = i64(band) * (height * PASSES);
  const u32 rows = u32(min(g.rows - top, i64(height * PASSES)));
  const bool full = rows == height * PASSES;
  const auto passes = [&](u32 row) { return g.pass_rows.quotient(rows + height - 1 - row); };

  if (threadIdx.x < (right - left) * height) {
    const u32 i = find(g.starts, g.count, left + g.pass_rows.quotient(threadIdx.x));
    const u32 begin = max(g.starts[i], left), width = min(g.starts[i + 1], right) - begin;
    const u32 n = threadIdx.x - (begin - left) * height;
    const u32 row = u32((n + 0.5f) / width);  // exact, as both are at most THREADS
    const u32 column = begin + n - row * width;
    const u32 place = padded(row * g.window.value + column - left);
    const i64 step = height * g.pitches[i];
    u64 src = inputs.at[i] + (top + row) * g.pitches[i] + u64(column - g.starts[i]) * WIDTH;
    if (full) {
#pragma unroll
      for (int first = 0; first < PASSES; first += BATCH) {
        Bits<WIDTH> held[BATCH];
#pragma unroll
        for (int k = 0; k < BATCH; ++k, src += step) held[k] = load<WIDTH>(src);
#pragma unroll
        for (int k = 0; k < BATCH; ++k) parked[first + k][place] = held[k];
      }
    } else {
#pragma unroll 8
      for (u32 k = 0, count = passes(row); k < count; ++k, src += step)
        parked[k][place] = load<WIDTH>(src);
    }
  }
  __syncthreads();

  u32 row = threadIdx.x;
  const u32 column = left + g.window.split(row), place = padded(threadIdx.x);
  if (row >= height || column >= right) return;
  const i64 step = height * g.out_pitch;
  u64 dst = out + (top + row) * g.out_pitch + u64(column) * WIDTH;
  if (full) {
#pragma unroll
    for (int k = 0; k < PASSES; ++k, dst += step) store<WIDTH>(dst, parked[k][place]);
  } else {
#pragma unroll 4
    for (u32 k = 0, count = passes(row); k < count; ++k, dst += step)
      store<WIDTH>(dst, parked[k][place]);
  }
}

#define ENTRY(N)                                                                       \
  extern "C" __global__ void __launch_bounds__(THREADS) columns_##N(                   \
      const __grid_constant__ Table<N> inputs, u64 out,                                \
      const __grid_constant__ Columns<N> g) {                                          \
    run(inputs, out, g);                                                               \
  }
ENTRY(32)
ENTRY(1160)
