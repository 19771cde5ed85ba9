// Elementary functions on vectors of floats or doubles, to 4 units in the last place.
//
// They are written here because they must be inlined: a call to libmvec or SLEEF would spill a
// step's state from the registers, and neither comes with every compiler.
namespace v {
template <class V> constexpr int mantissa = wide<V> ? 52 : 23;
template <class V> constexpr int bias = wide<V> ? 1023 : 127;
VECTOR V all(double x) { return splat<V>(Lane<V>(x)); }
VECTOR Mask<V> sign_of(V x) { return Mask<V>(x) & Mask<V>(all<V>(-0.0)); }
VECTOR V abs(V x) { return V(Mask<V>(x) ^ sign_of(x)); }
VECTOR V signed_as(V size, V x) { return V(Mask<V>(size) | sign_of(x)); }
VECTOR auto order(V x) {
  const auto bits = Mask<V>(abs(x));
  const auto rank = x != x ? ~Mask<V>(all<V>(-0.0)) : x < 0 ? -bits : bits;
  // A wide mask's lanes are `long`, which GCC will not compare with those of an i64, `long long`.
  if constexpr (wide<V>) return vec<i64, lanes<V>>(rank);
  else return rank;
}

VECTOR V sqrt(V x) {
#ifdef __AVX2__
  if constexpr (sizeof(V) >= 16) {
    if constexpr (wide<V>) asm("vsqrtpd %1, %0" : "=v"(x) : "v"(x));
    else asm("vsqrtps %1, %0" : "=v"(x) : "v"(x));
    return x;
  }
#endif
  return each<V>([](auto a) LAMBDA { return wide<V> ? __builtin_sqrt(a) : __builtin_sqrtf(a); }, x);
}

// The sum of `Series::term(k) * x^(k - FROM)` for k below TO.
template <class Series, int TO, int FROM = 0, class V> FUNCTION V horner(V x) {
  constexpr double term = Series::term(FROM);
  if constexpr (FROM + 1 == TO) return all<V>(term);
  else return fma(horner<Series, TO, FROM + 1>(x), x, all<V>(term));
}
constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }
#define SERIES(name, formula) struct name { static constexpr double term(int k) { return formula; } }
SERIES(Exp, 1 / factorial(k));
SERIES(Atanh, 2.0 / (2 * k + 1));
SERIES(Sin, (k % 2 ? -1 : 1) / factorial(2 * k + 1));
SERIES(Cos, (k % 2 ? -1 : 1) / factorial(2 * k));
SERIES(Erf, (k % 2 ? -1 : 1) * 1.1283791670955126 / factorial(k) / (2 * k + 1));
// log(erfc(1 + x)) for x from -0.1 to 3, by weighted least squares.
constexpr double log_erfc[] = {-1.84960551, -2.63896757, -0.843107561, -0.041556515, 0.0100240773, -0.00198347417, 0.000274188543, -1.88078139e-05};
SERIES(LogErfc, log_erfc[k]);

// Adding this rounds a number to an integer, which then stands in the low bits.
VECTOR V rounder() { return all<V>(1.5 * (1ll << mantissa<V>)); }
VECTOR V two_to(Mask<V> n) { return V((n + bias<V>) << mantissa<V>); }
// A NaN stays.
VECTOR V at_most(V x, double high) {
#ifdef __AVX2__
  if constexpr (sizeof(V) >= 16 && !wide<V>) {
    asm("vminps %1, %2, %0" : "=v"(x) : "v"(x), "v"(all<V>(high)));
    return x;
  }
#endif
  return x > all<V>(high) ? all<V>(high) : x;
}
VECTOR V clamped(V x, double low, double high) {
#ifdef __AVX2__
  if constexpr (sizeof(V) >= 16 && !wide<V>) {
    asm("vmaxps %1, %2, %0" : "=v"(x) : "v"(x), "v"(all<V>(low)));
    return at_most(x, high);
  }
#endif
  return at_most(x < all<V>(low) ? all<V>(low) : x, high);
}
constexpr double ln2_high = 0x1.62e4p-1, ln2_low = 0x1.7f7d1cf79abcap-20;

// Gives r, where x is n * log(2) + r.
VECTOR V reduced(V x, Mask<V>& n, V& whole) {
  whole = fma(x, all<V>(1.4426950408889634), rounder<V>());
  n = Mask<V>(whole) - Mask<V>(rounder<V>());
  whole -= rounder<V>();
  return fma(whole, all<V>(-ln2_low), fma(whole, all<V>(-ln2_high), x));
}

VECTOR V exp(V x) {
  Mask<V> n;
  V whole, power = horner<Exp, wide<V> ? 14 : 8>(reduced(clamped(x, wide<V> ? -746 : -104, wide<V> ? 710 : 89), n, whole));
#ifdef __AVX512F__
  if constexpr (sizeof(V) >= 16) {
    if constexpr (wide<V>) asm("vscalefpd %2, %1, %0" : "=v"(power) : "v"(power), "v"(whole));
    else asm("vscalefps %2, %1, %0" : "=v"(power) : "v"(power), "v"(whole));
    return power;
  }
#endif
  return power * two_to<V>(n >> 1) * two_to<V>(n - (n >> 1));  // Neither factor leaves the range.
}

// For an x of moderate size.
VECTOR V near_expm1(V x) {
  Mask<V> n;
  V whole;
  const V r = reduced(x, n, whole), scale = two_to<V>(n);
  return fma(fma(horner<Exp, wide<V> ? 14 : 8, 2>(r), r * r, r), scale, scale - 1);
}
VECTOR V expm1(V x) { return x > 40 ? exp(x) : x == 0 ? x : near_expm1(clamped(x, -40, 40)); }
VECTOR V sigmoid(V x) { return 1 / (1 + exp(-x)); }
VECTOR V tanh(V x) {
  const V grown = near_expm1(2 * at_most(abs(x), 20));
  return signed_as(grown / (grown + 2), x);
}

VECTOR V log(V x) {
  const auto tiny = x < all<V>(wide<V> ? 0x1p-1022 : 0x1p-126);
  const auto bits = Mask<V>(tiny ? x * all<V>(0x1p60) : x);
  const auto n = (bits - Mask<V>(all<V>(0.7071067811865476))) >> mantissa<V>;
  const V whole = V(n - (tiny & 60) + Mask<V>(rounder<V>())) - rounder<V>();
  const V f = V(bits - (n << mantissa<V>)) - 1, s = f / (f + 2), square = s * s;
  const V rest = fma(s, fma(horner<Atanh, wide<V> ? 11 : 5, 1>(square), square, -f), f);
  const V result = fma(whole, all<V>(ln2_high), fma(whole, all<V>(ln2_low), rest));
  const V infinite = all<V>(__builtin_inf());
  return (x > 0) & (x < infinite) ? result : x == 0 ? -infinite : x < 0 ? all<V>(__builtin_nan("")) : x;
}
VECTOR V log1p(V x) {
  const V sum = x + 1, plain = log(sum);
  return sum == 1 ? x : (sum > 0) & (sum < all<V>(1e30)) ? plain + (x - (sum - 1)) / sum : plain;
}

VECTOR V erf(V x) {
  if constexpr (wide<V>) return each<V>([](double a) { return __builtin_erf(a); }, x);
  else {
    const V size = abs(x), far = 1 - exp(horner<LogErfc, 8>(at_most(size, 4) - 1));
    return signed_as(size < 0.92f ? size * horner<Erf, 11>(size * size) : far, x);
  }
}

// The sine of x plus so many quarter turns. Large angles need the C library's long reduction.
VECTOR V turned(V x, int quarters) {
  V whole = fma(x, all<V>(0.6366197723675814), rounder<V>());
  const auto n = Mask<V>(whole) + quarters;
  whole = rounder<V>() - whole;
  V r = fma(whole, all<V>(wide<V> ? 0x1.921fb54442d18p0 : 0x1.921fb6p0), x);
  r = fma(whole, all<V>(wide<V> ? 0x1.1a62633145c07p-54 : -0x1.777a5cp-25), r);
  r = fma(whole, all<V>(wide<V> ? -0x1.f1976b7ed8fbcp-110 : -0x1.ee59dap-50), r);
  const V square = r * r, sine = fma(horner<Sin, wide<V> ? 9 : 5, 1>(square), square * r, r);
  const V size = (n & 1) != 0 ? horner<Cos, wide<V> ? 10 : 6>(square) : x == 0 ? x : sine;
  V result = (n & 2) != 0 ? -size : size;
  const auto far = abs(x) > all<V>(fuses ? 10000 : 0.75);
  if (__builtin_expect(any(far), 0))
    for (int l = 0; l < lanes<V>; ++l)
      if (far[l]) result[l] = quarters ? __builtin_cos(x[l]) : __builtin_sin(x[l]);
  return result;
}
VECTOR V sin(V x) { return turned(x, 0); }
VECTOR V cos(V x) { return turned(x, 1); }
}  // namespace v
