// Products of 16-bit floats on tensor cores, which sum in float32.
template <class T> constexpr bool IS_BFLOAT = false;
template <> constexpr bool IS_BFLOAT<bf16> = true;
GENERIC u32 paired(T low, T high) { return low.bits | u32(high.bits) << 16; }

// PTX's mma.m16n8k16: the warp adds the product of a 16 x 16 and a 16 x 8 matrix to `d`.
GENERIC void multiply(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#ifdef ORTGPU_EMULATOR
  const emu::Exchange left[] = {*emu_exchange(~0u, a[0] | u64(a[2]) << 32), *emu_exchange(~0u, a[1] | u64(a[3]) << 32)};
  const emu::Exchange right = *emu_exchange(~0u, b[0] | u64(b[1]) << 32);
  const auto item = [](const emu::Exchange& from, int group, int k) {
    return float(recast<T>(u16(from.values[4 * group + k / 4] >> k % 4 * 16)));
  };
  for (int at = 0, lane = threadIdx.x % 32; at < 4; ++at)
    for (int k = 0; k < 16; ++k) d[at] += item(left[at / 2], lane / 4, k) * item(right, lane % 4 * 2 + at % 2, k);
#else
#define MULTIPLY(type)                                                                              \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                       \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (IS_BFLOAT<T>) MULTIPLY("bf16");
  else MULTIPLY("f16");
#endif
}

// The columns are the larger matrix. Both sides take the reduced axis in the same order, so any
// order will do, and a lane's 8 items can be neighbours in memory.
template <class T, int N> FUNCTION void on_tensor_cores(float (&totals)[2 * N], const T (&row)[8], const T (&columns)[N][8]) {
#pragma unroll
  for (int n = 0; n < N; n += 2) {
    float d[] = {totals[n], totals[N + n], totals[n + 1], totals[N + n + 1]};
    const T *low = columns[n], *high = columns[n + 1];
#pragma unroll
    for (int k = 0; k < 8; k += 4)
      multiply<T>(d, {paired(low[k], low[k + 1]), paired(high[k], high[k + 1]), paired(low[k + 2], low[k + 3]), paired(high[k + 2], high[k + 3])},
                  {paired(row[k], row[k + 1]), paired(row[k + 2], row[k + 3])});
    totals[n] = d[0], totals[N + n] = d[1], totals[n + 1] = d[2], totals[N + n + 1] = d[3];
  }
}
