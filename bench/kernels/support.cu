// The benchmark's own kernels: test data, comparison, and two of the contenders.

typedef unsigned long long u64;

#define EACH(i, count)                                              \
  for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < count; \
       i += u64(gridDim.x) * blockDim.x)

extern "C" __global__ void randomize(u64* words, u64 count) {
  EACH(i, count) {
    u64 x = (i + 1) * 0x9E3779B97F4A7C15ull;
    x = (x ^ x >> 32) * 0xD6E8FEB86659FD93ull;
    words[i] = x ^ x >> 29;
  }
}

// Also empties the L2 cache of other data, and leaves nothing in it to write back.
extern "C" __global__ void compare(const uint4* a, const uint4* b, u64 count, int* differ) {
  EACH(i, count) {
    const uint4 x = a[i], y = b[i];
    if (x.x != y.x || x.y != y.y || x.z != y.z || x.w != y.w) *differ = 1;
  }
}

// The plain copy: one block for 1,024 vectors.
extern "C" __global__ void copy(const uint4* __restrict__ src, uint4* __restrict__ dst, u64 count) {
  const u64 first = u64(blockIdx.x) * 1024 + threadIdx.x;
  if (first + 768 < count) {
    const uint4 a = src[first], b = src[first + 256], c = src[first + 512], d = src[first + 768];
    dst[first] = a, dst[first + 256] = b, dst[first + 512] = c, dst[first + 768] = d;
  } else {
    for (u64 i = first; i < count; i += 256) dst[i] = src[i];
  }
}

// The method of ONNX Runtime's plugin for Scan: a thread for each item, a division for each axis.
struct Axes {
  long long rank, out_strides[8], src_strides[8];
};

template <class T> __device__ void by_item(const T* src, T* dst, long long count, const Axes& axes) {
  const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  long long rest = i, from = 0;
  for (int a = 0; a < axes.rank; ++a) {
    from += rest / axes.out_strides[a] * axes.src_strides[a];
    rest %= axes.out_strides[a];
  }
  dst[i] = src[from];
}

#define BY_ITEM(bytes, T)                                                            \
  extern "C" __global__ void by_item_##bytes(const T* src, T* dst, long long count,  \
                                             const __grid_constant__ Axes axes) {    \
    by_item(src, dst, count, axes);                                                  \
  }
BY_ITEM(1, unsigned char)
BY_ITEM(2, unsigned short)
BY_ITEM(4, unsigned int)
BY_ITEM(8, uint2)
BY_ITEM(16, uint4)
