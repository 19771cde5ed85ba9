// Row copy: walks the output in units of WIDTH bytes, and finds each unit's source by its digits.
// While the inner axis stays, neighbouring threads touch neighbouring addresses on both sides, so
// no shared memory is needed. Blocks share the work by units, whatever the length of a row.
// The outermost digit picks the input, which makes this the gather for small or strided inputs.
//
// Constants: WIDTH, THREADS, and UNROLL, the loads that a thread issues before its first store.

#include "common.cuh"

struct alignas(16) Axis {
  Divisor extent;
  i64 src, dst;  // strides in bytes
};

struct Walk {
  u32 units, rank;
  i64 input_step;  // from one input's place in the output to the next
  Axis axes[16];   // innermost first
};

template <int Capacity> INLINE void walk(const Table<Capacity>& inputs, u64 out, const Walk& g) {
  const u32 first = blockIdx.x * (THREADS * UNROLL) + threadIdx.x;
  u32 rest[UNROLL];
  u64 src[UNROLL], dst[UNROLL];
#pragma unroll
  for (int k = 0; k < UNROLL; ++k) {
    // Past the end, load the last unit again: that is cheaper than a branch round each load.
    rest[k] = min(first + k * THREADS, g.units - 1);
    const u32 digit = g.axes[0].extent.split(rest[k]);
    src[k] = digit * g.axes[0].src;
    dst[k] = out + digit * g.axes[0].dst;
  }
#pragma unroll 1
  for (u32 a = 1; a < g.rank; ++a) {
    const Axis axis = g.axes[a];
#pragma unroll
    for (int k = 0; k < UNROLL; ++k) {
      const u32 digit = axis.extent.split(rest[k]);
      src[k] += digit * axis.src;
      dst[k] += digit * axis.dst;
    }
  }
  Bits<WIDTH> held[UNROLL];
#pragma unroll
  for (int k = 0; k < UNROLL; ++k) {
    const u32 input = Capacity > 1 ? rest[k] : 0;
    held[k] = load<WIDTH>(inputs.at[input] + src[k]);
    dst[k] += input * g.input_step;
  }
#pragma unroll
  for (int k = 0; k < UNROLL; ++k)
    if (first + k * THREADS < g.units) store<WIDTH>(dst[k], held[k]);
}

#define ENTRY(N)                                                                       \
  extern "C" __global__ void __launch_bounds__(THREADS) rows_##N(                      \
      const __grid_constant__ Table<N> inputs, u64 out,                                \
      const __grid_constant__ Walk g) {                                                \
    walk(inputs, out, g);                                                              \
  }
ENTRY(1)
ENTRY(128)
ENTRY(4000)
