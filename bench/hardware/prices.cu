// The kernels that prices.py times. Each repeats one action n times. They are compiled after a fused kernel's headers.
// The stores at their ends never happen, but keep the compiler from removing the loops.
#define KERNEL(name) extern "C" __global__ void name(i64 n, u32* data, i64 words, Status* status)

KERNEL(grid_barriers) {
  for (i64 k = 0; k < n; ++k) grid_barrier(status);
}

KERNEL(block_barriers) {
  for (i64 k = 0; k < n; ++k) __syncthreads();
}

// The data are zeros. Each load needs the last one's value, and bypasses L1.
KERNEL(round_trips) {
  u32 at = 0;
  for (i64 k = 0; k < n; ++k) at = (at + 1056 + ((volatile u32*)data)[at]) & (words - 1);
  if (at == 1) data[0] = at;
}

KERNEL(instructions) {
  float x = threadIdx.x, a = data[0];
  for (i64 k = 0; k < n; ++k) x = tanh(x * a + 1);
  if (x == 2) data[0] = 1;
}

// One block reads all the data, which fit L2 but not L1.
KERNEL(reads) {
  u32 all = 0;
  for (i64 k = 0; k < n; ++k) {
    const uint4* const from = (const uint4*)data + all;
#pragma unroll 8
    for (int at = threadIdx.x; at < words / 4; at += blockDim.x) {
      const uint4 loaded = from[at];
      all |= loaded.x | loaded.y | loaded.z | loaded.w;
    }
  }
  if (all) data[0] = all;
}
