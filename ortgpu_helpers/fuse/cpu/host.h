// What the shared scalar code expects of CUDA, and the way to ONNX Runtime's threads.
#define BITS(name, To, From) FUNCTION To name(From x) { return __builtin_bit_cast(To, x); }
BITS(__int_as_float, float, i32) BITS(__uint_as_float, float, u32) BITS(__float_as_int, i32, float)
BITS(__float_as_uint, u32, float) BITS(__double_as_longlong, i64, double)
FUNCTION u64 atomicCAS(u64* at, u64 expected, u64 value) { return __sync_val_compare_and_swap(at, expected, value); }

#define LIBRARY(name) \
  template <class... A> FUNCTION float name(float x, A... more) { return __builtin_##name##f(x, more...); } \
  template <class... A> FUNCTION double name(double x, A... more) { return __builtin_##name(x, more...); }
LIBRARY(fabs) LIBRARY(sqrt) LIBRARY(floor) LIBRARY(ceil) LIBRARY(rint) LIBRARY(pow) LIBRARY(fmod) LIBRARY(copysign)
LIBRARY(tan) LIBRARY(asin) LIBRARY(acos) LIBRARY(atan) LIBRARY(sinh) LIBRARY(cosh) LIBRARY(asinh) LIBRARY(acosh) LIBRARY(atanh)
#define ONE_LANE(name) template <class T> FUNCTION T name(T x) { return v::name(v::splat<vec<T, 16 / sizeof(T)>>(x))[0]; }
ONE_LANE(exp) ONE_LANE(expm1) ONE_LANE(log) ONE_LANE(log1p) ONE_LANE(tanh) ONE_LANE(erf) ONE_LANE(sin) ONE_LANE(cos)
template <class T> FUNCTION bool isnan(T x) { return x != x; }
template <class T> FUNCTION bool isinf(T x) { return __builtin_isinf(x); }
template <class T> FUNCTION T fma(T a, T b, T c) {
  if constexpr (v::fuses && sizeof(T) == 4) return __builtin_fmaf(a, b, c);
  else return v::fuses ? __builtin_fma(a, b, c) : a * b + c;
}

// Without `parallel_for`, there is only the calling thread.
struct Host {
  void* (*parallel_for)(void* context, void (*task)(void*, u64), u64 tasks, u64 batches, void* data);
  void* context;
};

struct Threads {
  const Host* host;
  i64 count;
  bool backwards;  // the way in which products go through their weights in this step

  template <class F> void run(i64 tasks, F task) const {
    const auto call = [](void* data, u64 number) { (*(F*)data)(number); };
    if (tasks > 1 && host && host->parallel_for) host->parallel_for(host->context, call, tasks, tasks, &task);
    else for (i64 number = 0; number < tasks; ++number) call(&task, number);
  }

  // Calls `part(from, to)` on pieces of a range, which start at multiples of `unit`.
  template <class F> FUNCTION void share(i64 extent, i64 unit, i64 cycles, F part) const {
    constexpr i64 WORTH_A_THREAD = 10000;  // cycles
    if (count == 1 || cycles < 2 * WORTH_A_THREAD) return part(0, extent);
    const i64 wanted = cycles / WORTH_A_THREAD < count ? cycles / WORTH_A_THREAD : count;
    const i64 each = ((extent + wanted - 1) / wanted + unit - 1) / unit * unit;
    run((extent + each - 1) / each, [&](i64 k) { part(k * each, (k + 1) * each < extent ? (k + 1) * each : extent); });
  }
};
