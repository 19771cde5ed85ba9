// Elementary functions on vectors of floats or doubles, to 4 units in the last place.
//
// They are written here because they must be inlined: a call to libmvec or SLEEF would spill a
// step's state from the registers, and neither comes with every compiler.
//
// Each function reduces its argument to a short range, and sums a series there. Doubles take more terms than floats.
// `Mask<V>(x)` gives the bits of x as integers, and `V(bits)` is the reverse.
namespace v {
// ---- The bits of a float

template <class V> constexpr int mantissa_bits = is_64_bit<V> ? 52 : 23;
template <class V> constexpr int exponent_bias = is_64_bit<V> ? 1023 : 127;
// Returns a constant in every lane.
VECTOR V constant(double x) { return splat<V>(Lane<V>(x)); }
VECTOR Mask<V> sign_bit(V x) { return Mask<V>(x) & Mask<V>(constant<V>(-0.0)); }
VECTOR V abs(V x) { return V(Mask<V>(x) ^ sign_bit(x)); }
// Returns a magnitude, which must not be negative, with the sign of x.
VECTOR V with_sign_of(V magnitude, V x) { return V(Mask<V>(magnitude) | sign_bit(x)); }

// Returns integers that sort as the floats do, with both zeros equal and NaN last.
VECTOR auto order(V x) {
  const auto bits = Mask<V>(abs(x));
  const auto rank = x != x ? ~Mask<V>(constant<V>(-0.0)) : x < 0 ? -bits : bits;
  // A wide mask's lanes are `long`, which GCC will not compare with those of an i64, `long long`.
  if constexpr (is_64_bit<V>) return vec<i64, lanes<V>>(rank);
  else return rank;
}

VECTOR V sqrt(V x) {
#ifdef __AVX2__
  if constexpr (sizeof(V) >= 16) {
    if constexpr (is_64_bit<V>) asm("vsqrtpd %1, %0" : "=v"(x) : "v"(x));
    else asm("vsqrtps %1, %0" : "=v"(x) : "v"(x));
    return x;
  }
#endif
  return each<V>([](auto a) LAMBDA { return is_64_bit<V> ? __builtin_sqrt(a) : __builtin_sqrtf(a); }, x);
}

// ---- Series

// Returns the sum of `Series::term(k) * x^(k - FROM)`, for k from FROM up to but not including TO.
template <class Series, int TO, int FROM = 0, class V> FUNCTION V horner(V x) {
  constexpr double term = Series::term(FROM);
  if constexpr (FROM + 1 == TO) return constant<V>(term);
  else return fma(horner<Series, TO, FROM + 1>(x), x, constant<V>(term));
}
constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

// Taylor series. Those of odd or even functions are series in x^2, and an odd one is still to be multiplied by x.
#define SERIES(name, formula) struct name { static constexpr double term(int k) { return formula; } }
SERIES(Exp, 1 / factorial(k));
SERIES(Atanh, 2.0 / (2 * k + 1));  // of 2 * atanh(x)
SERIES(Sin, (k % 2 ? -1 : 1) / factorial(2 * k + 1));
SERIES(Cos, (k % 2 ? -1 : 1) / factorial(2 * k));
SERIES(Erf, (k % 2 ? -1 : 1) * 1.1283791670955126 / factorial(k) / (2 * k + 1));  // The constant is 2 / sqrt(pi).
// A polynomial for log(erfc(1 + x)), fitted for x from -0.1 to 3, by weighted least squares.
constexpr double log_erfc[] = {-1.84960551, -2.63896757, -0.843107561, -0.041556515,
                               0.0100240773, -0.00198347417, 0.000274188543, -1.88078139e-05};
SERIES(LogErfc, log_erfc[k]);

// ---- Exponentials and logarithms

// Adding this constant rounds a number to an integer, which then stands in the low bits of the sum.
VECTOR V rounder() { return constant<V>(1.5 * (1ll << mantissa_bits<V>)); }
// Returns 2^n, which must be a normal number.
VECTOR V power_of_two(Mask<V> n) { return V((n + exponent_bias<V>) << mantissa_bits<V>); }

// These two limit x to a range. A NaN stays a NaN.
VECTOR V at_most(V x, double high) {
#ifdef __AVX2__
  if constexpr (sizeof(V) >= 16 && !is_64_bit<V>) {
    asm("vminps %1, %2, %0" : "=v"(x) : "v"(x), "v"(constant<V>(high)));
    return x;
  }
#endif
  return x > constant<V>(high) ? constant<V>(high) : x;
}
VECTOR V clamped(V x, double low, double high) {
#ifdef __AVX2__
  if constexpr (sizeof(V) >= 16 && !is_64_bit<V>) {
    asm("vmaxps %1, %2, %0" : "=v"(x) : "v"(x), "v"(constant<V>(low)));
    return at_most(x, high);
  }
#endif
  return at_most(x < constant<V>(low) ? constant<V>(low) : x, high);
}

// log(2) is the sum of these. The first has so few bits that its product with an exponent is exact.
constexpr double ln2_high = 0x1.62e4p-1, ln2_low = 0x1.7f7d1cf79abcap-20;
constexpr double log2_e = 1.4426950408889634;

// Splits x into n * log(2) + r, and returns r. It gives n both as integers and as floats.
VECTOR V reduce_by_ln2(V x, Mask<V>& n, V& n_float) {
  n_float = fma(x, constant<V>(log2_e), rounder<V>());
  n = Mask<V>(n_float) - Mask<V>(rounder<V>());
  n_float -= rounder<V>();
  return fma(n_float, constant<V>(-ln2_low), fma(n_float, constant<V>(-ln2_high), x));
}

// exp(x) is 2^n * exp(r).
VECTOR V exp(V x) {
  // Beyond these bounds the result is 0, or infinite.
  constexpr double low = is_64_bit<V> ? -746 : -104, high = is_64_bit<V> ? 710 : 89;
  Mask<V> n;
  V n_float;
  V power = horner<Exp, is_64_bit<V> ? 14 : 8>(reduce_by_ln2(clamped(x, low, high), n, n_float));
#ifdef __AVX512F__
  if constexpr (sizeof(V) >= 16) {
    if constexpr (is_64_bit<V>) asm("vscalefpd %2, %1, %0" : "=v"(power) : "v"(power), "v"(n_float));
    else asm("vscalefps %2, %1, %0" : "=v"(power) : "v"(power), "v"(n_float));
    return power;
  }
#endif
  return power * power_of_two<V>(n >> 1) * power_of_two<V>(n - (n >> 1));  // Neither factor leaves the range.
}

// Returns exp(x) - 1, for x from -40 to 40. It is 2^n * (exp(r) - 1) + (2^n - 1), which keeps its digits near 0.
VECTOR V bounded_expm1(V x) {
  Mask<V> n;
  V n_float;
  const V r = reduce_by_ln2(x, n, n_float);
  const V scale = power_of_two<V>(n);
  return fma(fma(horner<Exp, is_64_bit<V> ? 14 : 8, 2>(r), r * r, r), scale, scale - 1);
}

// Beyond 40 either way, the smaller of exp(x) and 1 is lost in the rounding.
VECTOR V expm1(V x) { return x > 40 ? exp(x) : x == 0 ? x : bounded_expm1(clamped(x, -40, 40)); }
VECTOR V sigmoid(V x) { return 1 / (1 + exp(-x)); }

// tanh(x) is e / (e + 2), where e is expm1(2x). From 20 on it rounds to 1.
VECTOR V tanh(V x) {
  const V e = bounded_expm1(2 * at_most(abs(x), 20));
  return with_sign_of(e / (e + 2), x);
}

// x is split into 2^n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). Then log(1 + f) is 2 * atanh(f / (f + 2)).
VECTOR V log(V x) {
  constexpr double sqrt_half = 0.7071067811865476;
  const auto is_subnormal = x < constant<V>(is_64_bit<V> ? 0x1p-1022 : 0x1p-126);
  const auto bits = Mask<V>(is_subnormal ? x * constant<V>(0x1p60) : x);  // The 60 is taken off the exponent below.
  const auto n = (bits - Mask<V>(constant<V>(sqrt_half))) >> mantissa_bits<V>;
  const V exponent = V(n - (is_subnormal & 60) + Mask<V>(rounder<V>())) - rounder<V>();
  const V f = V(bits - (n << mantissa_bits<V>)) - 1;
  const V s = f / (f + 2), square = s * s;
  const V log_mantissa = fma(s, fma(horner<Atanh, is_64_bit<V> ? 11 : 5, 1>(square), square, -f), f);
  const V result = fma(exponent, constant<V>(ln2_high), fma(exponent, constant<V>(ln2_low), log_mantissa));
  const V infinite = constant<V>(__builtin_inf());
  return (x > 0) & (x < infinite) ? result : x == 0 ? -infinite : x < 0 ? constant<V>(__builtin_nan("")) : x;
}

// It corrects log(x + 1) by what was lost in rounding that sum.
VECTOR V log1p(V x) {
  const V sum = x + 1, uncorrected = log(sum);
  return sum == 1 ? x : (sum > 0) & (sum < constant<V>(1e30)) ? uncorrected + (x - (sum - 1)) / sum : uncorrected;
}

// A float takes the Taylor series near 0, and 1 - erfc(x) further out, which rounds to 1 from 4 on.
VECTOR V erf(V x) {
  if constexpr (is_64_bit<V>) return each<V>([](double a) { return __builtin_erf(a); }, x);
  else {
    const V magnitude = abs(x);
    const V from_erfc = 1 - exp(horner<LogErfc, 8>(at_most(magnitude, 4) - 1));
    return with_sign_of(magnitude < 0.92f ? magnitude * horner<Erf, 11>(magnitude * magnitude) : from_erfc, x);
  }
}

// ---- Sine and cosine

// Returns sin(x + quarters * pi / 2), where `quarters` is 0 or 1.
// The angle is split into n * pi / 2 + r. The last two bits of n choose among sin(r), cos(r) and their negatives.
VECTOR V shifted_sine(V x, int quarters) {
  constexpr double two_over_pi = 0.6366197723675814;
  const V rounded_multiple = fma(x, constant<V>(two_over_pi), rounder<V>());
  const auto n = Mask<V>(rounded_multiple) + quarters;
  const V minus_multiple = rounder<V>() - rounded_multiple;
  // The three constants add up to pi / 2, with three times the digits of one.
  V r = fma(minus_multiple, constant<V>(is_64_bit<V> ? 0x1.921fb54442d18p0 : 0x1.921fb6p0), x);
  r = fma(minus_multiple, constant<V>(is_64_bit<V> ? 0x1.1a62633145c07p-54 : -0x1.777a5cp-25), r);
  r = fma(minus_multiple, constant<V>(is_64_bit<V> ? -0x1.f1976b7ed8fbcp-110 : -0x1.ee59dap-50), r);
  const V square = r * r;
  const V sine = fma(horner<Sin, is_64_bit<V> ? 9 : 5, 1>(square), square * r, r);
  const V sine_or_cosine = (n & 1) != 0 ? horner<Cos, is_64_bit<V> ? 10 : 6>(square) : x == 0 ? x : sine;
  V result = (n & 2) != 0 ? -sine_or_cosine : sine_or_cosine;
  // The split loses digits for a large angle, and with no fused multiply-add for any n but 0. The C library does those.
  const auto is_large = abs(x) > constant<V>(has_fma ? 10000 : 0.75);
  if (__builtin_expect(any(is_large), 0))
    for (int l = 0; l < lanes<V>; ++l)
      if (is_large[l]) result[l] = quarters ? __builtin_cos(x[l]) : __builtin_sin(x[l]);
  return result;
}
VECTOR V sin(V x) { return shifted_sine(x, 0); }
VECTOR V cos(V x) { return shifted_sine(x, 1); }
}  // namespace v
