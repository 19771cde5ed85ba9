// What every kernel family shares. The planner pastes this file in place of its include line.
// Kernels move bits, so they are specialised on the WIDTH of an access and never on a type.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define INLINE __device__ __forceinline__

template <int Bytes> struct BitsOf;
template <> struct BitsOf<1> { typedef u8 type; };
template <> struct BitsOf<2> { typedef u16 type; };
template <> struct BitsOf<4> { typedef u32 type; };
template <> struct BitsOf<8> { typedef uint2 type; };
template <> struct BitsOf<16> { typedef uint4 type; };
template <int Bytes> using Bits = typename BitsOf<Bytes>::type;

// Addresses are integers until the access. A plain cast would give a generic pointer, and no load
// from shared memory may overtake a generic store.
template <int Bytes> INLINE Bits<Bytes>* pointer(u64 address) {
#ifdef ORTGPU_EMULATOR
  return reinterpret_cast<Bits<Bytes>*>(address);
#else
  return static_cast<Bits<Bytes>*>(__cvta_global_to_generic(address));
#endif
}

template <int Bytes> INLINE Bits<Bytes> load(u64 address) { return *pointer<Bytes>(address); }

template <int Bytes> INLINE void store(u64 address, Bits<Bytes> value) {
  *pointer<Bytes>(address) = value;
}

// Division by a multiply and a shift that the host prepared. Exact for every n below 2^31.
struct Divisor {
  u32 value, magic, shift;

  INLINE u32 quotient(u32 n) const { return __umulhi(2 * n, magic) >> shift; }

  // Takes the lowest digit off n.
  INLINE u32 split(u32& n) const {
    const u32 rest = quotient(n), digit = n - rest * value;
    n = rest;
    return digit;
  }
};

constexpr int RANK = 16;  // of a walk over axes

struct alignas(16) Axis {
  Divisor extent;
  i64 src, dst;  // strides in bytes
};

// The inputs' addresses travel in the launch's parameters: nothing is uploaded, and a captured
// graph keeps its own copy. Each kernel has an entry per capacity, so a small call stays small.
template <int Capacity> struct Table {
  u64 at[Capacity];
};

// The last i below count for which starts[i] <= n.
INLINE u32 find(const u32* starts, u32 count, u32 n) {
  u32 low = 0;
#pragma unroll 1
  while (count > 1) {
    const u32 half = count / 2;
    if (starts[low + half] <= n) low += half;
    count -= half;
  }
  return low;
}
