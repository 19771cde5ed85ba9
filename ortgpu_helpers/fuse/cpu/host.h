// What a CPU kernel needs from its host: scalar functions, and the way to ONNX Runtime's threads.
//
// Scalar code is written in the same way for every back end, with CUDA's names for the built-in
// functions. The first half of this file defines those names for a C++ compiler.

#define BIT_CAST(name, To, From) FUNCTION To name(From x) { return __builtin_bit_cast(To, x); }
BIT_CAST(__int_as_float, float, i32)
BIT_CAST(__uint_as_float, float, u32)
BIT_CAST(__float_as_int, i32, float)
BIT_CAST(__float_as_uint, u32, float)
BIT_CAST(__double_as_longlong, i64, double)

FUNCTION u64 atomicCAS(u64* at, u64 expected, u64 value) { return __sync_val_compare_and_swap(at, expected, value); }

// Defines a function for floats and doubles that is an instruction, or else a call of the C library.
#define LIBRARY(name) \
  template <class... A> FUNCTION float name(float x, A... more) { return __builtin_##name##f(x, more...); } \
  template <class... A> FUNCTION double name(double x, A... more) { return __builtin_##name(x, more...); }
LIBRARY(fabs) LIBRARY(sqrt) LIBRARY(floor) LIBRARY(ceil) LIBRARY(rint) LIBRARY(pow) LIBRARY(fmod) LIBRARY(copysign)
LIBRARY(tan) LIBRARY(asin) LIBRARY(acos) LIBRARY(atan)
LIBRARY(sinh) LIBRARY(cosh) LIBRARY(asinh) LIBRARY(acosh) LIBRARY(atanh)

// Defines a scalar function as one lane of its vector form in math.h, so that both give the same bits.
#define ONE_LANE(name) \
  template <class T> FUNCTION T name(T x) { return v::name(v::splat<vec<T, 16 / sizeof(T)>>(x))[0]; }
ONE_LANE(exp) ONE_LANE(expm1) ONE_LANE(log) ONE_LANE(log1p) ONE_LANE(tanh) ONE_LANE(erf) ONE_LANE(sin) ONE_LANE(cos)

template <class T> FUNCTION bool isnan(T x) { return x != x; }
template <class T> FUNCTION bool isinf(T x) { return __builtin_isinf(x); }

// Returns `a * b + c`, rounded as `v::fma` rounds it.
template <class T> FUNCTION T fma(T a, T b, T c) {
  if constexpr (v::has_fma && sizeof(T) == 4) return __builtin_fmaf(a, b, c);
  else return v::has_fma ? __builtin_fma(a, b, c) : a * b + c;
}

// The thread pool that the kernel's caller lends it. If `parallel_for` is null, there is only the calling thread.
struct Host {
  void* (*parallel_for)(void* context, void (*task)(void*, u64), u64 tasks, u64 batches, void* data);
  void* context;
};

// The threads that one tile may use. Every stage's function is given this.
struct Threads {
  const Host* host;
  i64 count;
  bool backwards;  // Whether this step's products take their panels from the last to the first.

  // Calls `task(number)` for each number below `tasks`, and returns when all calls have ended.
  template <class F> void run(i64 tasks, F task) const {
    const auto call = [](void* data, u64 number) { (*(F*)data)(number); };
    if (tasks > 1 && host && host->parallel_for) {
      host->parallel_for(host->context, call, tasks, tasks, &task);
    } else {
      for (i64 number = 0; number < tasks; ++number) call(&task, number);
    }
  }

  // Cuts the range from 0 to `extent` into pieces that start at multiples of `unit`, and calls `part(from, to)` on
  // each, on a thread of its own. `cycles` estimates the whole work, and decides how many threads are worth it.
  template <class F> FUNCTION void share(i64 extent, i64 unit, i64 cycles, F part) const {
    constexpr i64 MIN_THREAD_CYCLES = 10000;  // Less work does not repay handing it to a thread.
    if (count == 1 || cycles < 2 * MIN_THREAD_CYCLES) return part(0, extent);
    const i64 threads = cycles / MIN_THREAD_CYCLES < count ? cycles / MIN_THREAD_CYCLES : count;
    const i64 size = ((extent + threads - 1) / threads + unit - 1) / unit * unit;
    const i64 pieces = (extent + size - 1) / size;
    run(pieces, [&](i64 k) { part(k * size, (k + 1) * size < extent ? (k + 1) * size : extent); });
  }
};
