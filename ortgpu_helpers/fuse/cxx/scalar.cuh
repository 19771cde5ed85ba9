// ONNX's arithmetic, where C++'s differs. Integers wrap round, and no division traps.
#define GENERIC template <class T> FUNCTION

GENERIC T add(T a, T b) { return T(u64(a) + u64(b)); }
GENERIC T sub(T a, T b) { return T(u64(a) - u64(b)); }
GENERIC T mul(T a, T b) { return T(u64(a) * u64(b)); }
GENERIC T neg(T a) { return T(0 - u64(a)); }
GENERIC T magnitude(T a) { return a < T(1) ? neg(a) : a; }
GENERIC bool minus_one(T a) { return T(-1) < T(1) && a == T(-1); }
GENERIC T quotient(T a, T b) { return b == 0 ? T(0) : minus_one(b) ? neg(a) : T(a / b); }
GENERIC T rest(T a, T b) { return b == 0 || minus_one(b) ? T(0) : T(a % b); }
GENERIC T toward(T r, T b) { return r != 0 && (r < T(0)) != (b < T(0)) ? T(r + b) : r; }
GENERIC T modulo(T a, T b) { return toward(rest(a, b), b); }
GENERIC T floor_modulo(T a, T b) { return a = toward(fmod(a, b), b), a == 0 ? copysign(a, b) : a; }
FUNCTION i64 floor_quotient(i64 a, i64 b) { return quotient(a - modulo(a, b), b); }
GENERIC T shift_left(T a, T n) { return u64(n) < 8 * sizeof(T) ? T(u64(a) << n) : T(0); }
GENERIC T shift_right(T a, T n) { return u64(n) < 8 * sizeof(T) ? T(a >> n) : T(a < T(1) && a ? -1 : 0); }
GENERIC T power(T a, T n) {
  if (n < 0) return a == 1 || a == -1 ? (n & 1 ? a : 1) : 0;
  T result = 1;
  for (; n; n >>= 1, a = mul(a, a)) result = n & 1 ? mul(result, a) : result;
  return result;
}

FUNCTION float infinite() { return __int_as_float(0x7f800000); }
FUNCTION float not_a_number() { return __int_as_float(0x7fc00000); }

// A NaN on either side gives NaN.
GENERIC T least(T a, T b) { return a < b || a != a ? a : b; }
GENERIC T most(T a, T b) { return a > b || a != a ? a : b; }
FUNCTION i32 order(float a) { return a != a ? 0x7fffffff : a < 0 ? -__float_as_int(-a) : __float_as_int(fabs(a)); }
FUNCTION i64 order(double a) { return a != a ? ~0ull >> 1 : a < 0 ? -__double_as_longlong(-a) : __double_as_longlong(fabs(a)); }
GENERIC T sigmoid(T a) { return T(1) / (T(1) + exp(-a)); }

// An array stays in registers only while every index into it is a constant.
template <class T, int N> FUNCTION T pick(const T (&array)[N], i64 at) {
  T found = array[0];
#pragma unroll
  for (int k = 1; k < N; ++k) {
    const T other = array[k];
    found = k == at ? other : found;
  }
  return found;
}
template <class T, int N> FUNCTION void put(T (&array)[N], i64 at, T value) {
#pragma unroll
  for (int k = 0; k < N; ++k) {
    const T old = array[k];
    array[k] = k == at ? value : old;
  }
}
template <class T, int M, int N> FUNCTION void hand_over(T (&to)[M][N], const T (&from)[M][N]) {
#pragma unroll
  for (int k = 0; k < M * N; ++k) to[k / N][k % N] = from[k / N][k % N];
}
GENERIC T* aligned(T* pointer) { return (T*)__builtin_assume_aligned(pointer, 16); }

// Whether a launch that has used its fuel must end. With no word to watch, it always must.
FUNCTION bool must_stop(i64 word) { return !word || *(volatile int*)word; }

// Only the first fault is kept.
FUNCTION void fail(Status* status, u64 fault, i64 value) {
  if (atomicCAS(&status->fault, 0ull, fault) == 0) status->value = value;
}
