// CUDA's keywords, types and intrinsics for a host compiler. It stands before every emulated kernel.
// It includes no system header: like NVRTC, it offers nothing but what is declared here.
#include "abi.h"

#define ORTGPU_EMULATOR 1
#define __CUDA_ARCH__ 900
#define __global__ inline
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __restrict__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __shared__ thread_local
#define __builtin_assume(condition) ((condition) ? (void)0 : emu_fault("a false __builtin_assume"))

using size_t = decltype(sizeof 0);
static const uint3 &threadIdx = emu_state.thread, &blockIdx = emu_state.block;
static const uint3 &blockDim = emu_state.block_size, &gridDim = emu_state.grid_size;
constexpr int warpSize = 32;

// Vectors have CUDA's alignment, which the build checks at each access.
#define EMU_PAIR(name, T)                         \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }
#define EMU_VECTORS(name, T)                            \
  EMU_PAIR(name, T)                                     \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMU_VECTORS(char, signed char) EMU_VECTORS(uchar, unsigned char)
EMU_VECTORS(short, short) EMU_VECTORS(ushort, unsigned short)
EMU_VECTORS(int, int) EMU_VECTORS(uint, unsigned) EMU_VECTORS(float, float)
EMU_PAIR(longlong, long long) EMU_PAIR(ulonglong, unsigned long long) EMU_PAIR(double, double)

namespace emu {
template <class T> struct Plain { using type = T; };
template <class T> struct Plain<const T&> { using type = T; };
template <class T> using Same = typename Plain<T>::type;  // also keeps a parameter out of deduction

template <class To, class From> To bits(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <class T> T shuffle(unsigned mask, T value, int lane, int line) {
  return bits<T>(emu_exchange(mask, bits<unsigned long long>(value), line)->values[lane]);
}

// Lanes must meet at the same shuffle, which is known by its line. A function that shuffles for its
// callers takes `emu::Caller = __builtin_LINE()`, so that the line of the call counts as well.
struct Caller {
  const unsigned long long outer = emu_state.callers;
  Caller(int line) { emu_state.callers = outer * 1000003 + line; }
  ~Caller() { emu_state.callers = outer; }
};

// What `cvt` does for float16: to the nearest, ties to even.
inline unsigned short to_half(float x) {
  unsigned word = bits<unsigned>(x), sign = word >> 16 & 0x8000, size = word & 0x7fffffff;
  if (size > 0x7f800000) return 0x7fff;
  if (size >= 0x477ff000) return sign | 0x7c00;
  if (size < 0x38800000) return sign | unsigned(__builtin_rintf(bits<float>(size) * 0x1p24f));
  return sign | (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
}
inline float from_half(unsigned short half) {
  unsigned size = (half & 0x7fffu) << 13;
  float x = size >= 0x0f800000 ? bits<float>(size | 0x7f800000) : bits<float>(size) * 0x1p112f;
  return half & 0x8000 ? -x : x;
}

// Calls a kernel with the driver's array of pointers to its arguments.
template <size_t... I> struct Numbers {};
template <size_t N, size_t... I> auto numbers(Numbers<I...> half) {  // below N, from those below N / 2
  if constexpr (N % 2) return Numbers<I..., N / 2 + I..., N - 1>{};
  else return Numbers<I..., N / 2 + I...>{};
}
template <size_t N> auto numbers() {
  if constexpr (N) return numbers<N>(numbers<N / 2>());
  else return Numbers<>{};
}
template <class F> struct Entry;
template <class... P> struct Entry<void(P...)> {
  static constexpr size_t sizes[] = {sizeof(P)..., 0};
  template <size_t... I> static void call(void (*kernel)(P...), void** args, Numbers<I...>) {
    kernel(*(const Same<P>*)args[I]...);
  }
  static void call(void (*kernel)(P...), void** args) { call(kernel, args, numbers<sizeof...(P)>()); }
};
}  // namespace emu

#define EMU_EXPORT extern "C" __attribute__((visibility("default")))
#define EMU_ENTRY(kernel)                                                                   \
  EMU_EXPORT void emu_entry(void** args) { emu::Entry<decltype(kernel)>::call(kernel, args); } \
  EMU_EXPORT const size_t* emu_sizes() { return emu::Entry<decltype(kernel)>::sizes; }      \
  EMU_EXPORT void* emu_anchor() { thread_local char anchor; return &anchor; }

// Barriers and warps.
#define EMU_LINE int line = __builtin_LINE()
inline void __syncthreads(EMU_LINE) { emu_barrier(0, line); }
inline int __syncthreads_count(int vote, EMU_LINE) { return emu_barrier(vote, line).yes; }
inline int __syncthreads_or(int vote, EMU_LINE) { return emu_barrier(vote, line).yes != 0; }
inline int __syncthreads_and(int vote, EMU_LINE) { return emu_barrier(!vote, line).yes == 0; }
inline void __syncwarp(unsigned mask = ~0u, EMU_LINE) { emu_exchange(mask, 0, line); }
inline void __nanosleep(unsigned) { emu_sleep(); }
inline void __threadfence() { asm volatile("" ::: "memory"); }
inline void __threadfence_block() { __threadfence(); }
inline void __threadfence_system() { __threadfence(); }
[[noreturn]] inline void __trap() { emu_fault("__trap"); }

template <class T> T __shfl_sync(unsigned mask, T value, int lane, int width = 32, EMU_LINE) {
  return emu::shuffle(mask, value, (emu_state.lane & -width) | (lane & (width - 1)), line);
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32, EMU_LINE) {
  int self = emu_state.lane, lane = (self ^ bits) & 31;
  return emu::shuffle(mask, value, lane <= (self | (width - 1)) ? lane : self, line);
}
template <class T> T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32, EMU_LINE) {
  unsigned self = emu_state.lane;
  return emu::shuffle(mask, value, self % width + delta < unsigned(width) ? self + delta : self, line);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32, EMU_LINE) {
  unsigned self = emu_state.lane;
  return emu::shuffle(mask, value, self % width >= delta ? self - delta : self, line);
}
inline unsigned __ballot_sync(unsigned mask, int vote, EMU_LINE) {
  const emu::Exchange* all = emu_exchange(mask, vote != 0, line);
  unsigned yes = 0;
  for (int lane = 0; lane < 32; lane++) yes |= unsigned(all->values[lane] & 1) << lane;
  return yes & all->lanes;
}
inline int __any_sync(unsigned mask, int vote, EMU_LINE) { return __ballot_sync(mask, vote, line) != 0; }
inline int __all_sync(unsigned mask, int vote, EMU_LINE) { return __ballot_sync(mask, !vote, line) == 0; }

// Memory. Only one thread runs at a time, so an atomic is a plain update.
#define EMU_LOAD(name) template <class T> T name(const T* from) { return *from; }
#define EMU_STORE(name) template <class T> void name(T* to, emu::Same<T> value) { *to = value; }
EMU_LOAD(__ldg) EMU_LOAD(__ldcs) EMU_LOAD(__ldcg) EMU_LOAD(__ldca) EMU_LOAD(__ldlu) EMU_LOAD(__ldcv)
EMU_STORE(__stcs) EMU_STORE(__stcg) EMU_STORE(__stwb) EMU_STORE(__stwt)
#define EMU_ATOMIC(name, update) \
  template <class T> T name(T* at, emu::Same<T> b) { T a = *at; *at = update; return a; }
EMU_ATOMIC(atomicAdd, a + b) EMU_ATOMIC(atomicSub, a - b) EMU_ATOMIC(atomicExch, b)
EMU_ATOMIC(atomicMin, a < b ? a : b) EMU_ATOMIC(atomicMax, a > b ? a : b) EMU_ATOMIC(atomicInc, a >= b ? 0 : a + 1)
EMU_ATOMIC(atomicAnd, a & b) EMU_ATOMIC(atomicOr, a | b) EMU_ATOMIC(atomicXor, a ^ b)
template <class T> T atomicCAS(T* at, emu::Same<T> expected, emu::Same<T> value) {
  return *at == expected ? atomicExch(at, value) : *at;
}
inline bool __isGlobal(const void*) { return true; }
inline void* memcpy(void* to, const void* from, size_t size) { return __builtin_memcpy(to, from, size); }

// Integers.
template <class A, class B> auto min(A a, B b) { using T = decltype(a + b); return T(b) < T(a) || a != a ? T(b) : T(a); }
template <class A, class B> auto max(A a, B b) { using T = decltype(a + b); return T(b) > T(a) || a != a ? T(b) : T(a); }
inline int abs(int a) { return __builtin_abs(a); }
inline long long llabs(long long a) { return __builtin_llabs(a); }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }
inline int __popc(unsigned a) { return __builtin_popcount(a); }
inline int __popcll(unsigned long long a) { return __builtin_popcountll(a); }
inline int __ffs(int a) { return __builtin_ffs(a); }
inline int __ffsll(long long a) { return __builtin_ffsll(a); }
inline int __clz(int a) { return a ? __builtin_clz(a) : 32; }
inline int __clzll(long long a) { return a ? __builtin_clzll(a) : 64; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) { return (1ull * high << 32 | low) >> by % 32; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) { return (1ull * high << 32 | low) << by % 32 >> 32; }
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned by) { return by < 32 ? __funnelshift_r(low, high, by) : high; }
inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned by) { return by < 32 ? __funnelshift_l(low, high, by) : low; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= unsigned((1ull * high << 32 | low) >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}

// Floating point.
inline float __int_as_float(int a) { return emu::bits<float>(a); }
inline float __uint_as_float(unsigned a) { return emu::bits<float>(a); }
inline int __float_as_int(float a) { return emu::bits<int>(a); }
inline unsigned __float_as_uint(float a) { return emu::bits<unsigned>(a); }
inline double __longlong_as_double(long long a) { return emu::bits<double>(a); }
inline long long __double_as_longlong(double a) { return emu::bits<long long>(a); }
#define EMU_MATH1(name)                                       \
  inline float name##f(float a) { return __builtin_##name##f(a); } \
  inline float name(float a) { return __builtin_##name##f(a); }    \
  inline double name(double a) { return __builtin_##name(a); }
#define EMU_MATH2(name)                                                   \
  inline float name##f(float a, float b) { return __builtin_##name##f(a, b); } \
  inline float name(float a, float b) { return __builtin_##name##f(a, b); }    \
  inline double name(double a, double b) { return __builtin_##name(a, b); }
EMU_MATH1(exp) EMU_MATH1(exp2) EMU_MATH1(expm1) EMU_MATH1(log) EMU_MATH1(log2) EMU_MATH1(log1p) EMU_MATH1(sqrt)
EMU_MATH1(sin) EMU_MATH1(cos) EMU_MATH1(tan) EMU_MATH1(asin) EMU_MATH1(acos) EMU_MATH1(atan) EMU_MATH1(erf) EMU_MATH1(erfc)
EMU_MATH1(sinh) EMU_MATH1(cosh) EMU_MATH1(tanh) EMU_MATH1(asinh) EMU_MATH1(acosh) EMU_MATH1(atanh)
EMU_MATH1(fabs) EMU_MATH1(floor) EMU_MATH1(ceil) EMU_MATH1(trunc) EMU_MATH1(rint) EMU_MATH1(nearbyint) EMU_MATH1(round)
EMU_MATH2(pow) EMU_MATH2(fmod) EMU_MATH2(fmin) EMU_MATH2(fmax) EMU_MATH2(copysign) EMU_MATH2(atan2)
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float rsqrtf(float a) { return 1 / sqrtf(a); }
inline double rsqrt(double a) { return 1 / sqrt(a); }
template <class T> bool isnan(T a) { return __builtin_isnan(a); }
template <class T> bool isinf(T a) { return __builtin_isinf(a); }
template <class T> bool isfinite(T a) { return __builtin_isfinite(a); }
template <class T> bool signbit(T a) { return __builtin_signbit(a); }
#define EMU_ROUNDED(name, op)                                    \
  inline float __f##name##_rn(float a, float b) { return a op b; } \
  inline double __d##name##_rn(double a, double b) { return a op b; }
EMU_ROUNDED(add, +) EMU_ROUNDED(sub, -) EMU_ROUNDED(mul, *) EMU_ROUNDED(div, /)
