// Row copy: walks the output in units of WIDTH bytes, and finds each unit's source by its digits.
// While the inner axis stays, neighbouring threads touch neighbouring addresses on both sides, so
// no shared memory is needed. Blocks share the work by units, whatever the length of a row.
// The outermost digit picks the input, which makes this the gather for small or strided inputs.
//
// Constants: WIDTH, THREADS, and UNROLL, the loads that a thread issues before its first store.

#include "common.cuh"

struct Walk {
  u32 units, rank;
  i64 step;       // of the outermost digit: in the output if it picks an input, else in the source
  Axis axes[RANK];  // the other digits, innermost first
};

template <int Capacity> INLINE void walk(const Table<Capacity>& inputs, u64 out, const Walk& g) {
  constexpr bool single = Capacity == 1;  // then the output must be contiguous
  const u32 first = blockIdx.x * (THREADS * UNROLL) + threadIdx.x;
  if (first >= g.units) return;
  u32 unit[UNROLL], rest[UNROLL];
  u64 src[UNROLL], dst[UNROLL];
#pragma unroll
  for (int k = 0; k < UNROLL; ++k) {
    // Past the end, a thread moves its first unit again. With no branch, the loads stay together.
    rest[k] = unit[k] = first + k * THREADS < g.units ? first + k * THREADS : first;
    const u32 digit = g.axes[0].extent.split(rest[k]);
    src[k] = digit * g.axes[0].src, dst[k] = out + digit * g.axes[0].dst;
  }
#pragma unroll 1
  for (u32 a = 1; a < g.rank; ++a) {
    const Axis axis = g.axes[a];
#pragma unroll
    for (int k = 0; k < UNROLL; ++k) {
      const u32 digit = axis.extent.split(rest[k]);
      src[k] += digit * axis.src, dst[k] += digit * axis.dst;
    }
  }
  Bits<WIDTH> held[UNROLL];
#pragma unroll
  for (int k = 0; k < UNROLL; ++k)
    held[k] = load<WIDTH>(src[k] + (single ? inputs.at[0] + rest[k] * g.step : inputs.at[rest[k]]));
#pragma unroll
  for (int k = 0; k < UNROLL; ++k)
    store<WIDTH>(single ? out + u64(unit[k]) * WIDTH : dst[k] + rest[k] * g.step, held[k]);
}

#define ENTRY(N)                                                                       \
  extern "C" __global__ void __launch_bounds__(THREADS) rows_##N(                      \
      const __grid_constant__ Table<N> inputs, u64 out,                                \
      const __grid_constant__ Walk g) {                                                \
    walk(inputs, out, g);                                                              \
  }
ENTRY(1)
ENTRY(32)
ENTRY(440)
ENTRY(4000)
