// Vectors of any width, in the extensions that GCC and Clang share. No system header is included,
// as reading one would take longer than compiling a loop.
//
// Truth is a lane of all ones. Types narrower than 32 bits are widened when loaded.
#define FUNCTION inline __attribute__((always_inline))
#define VECTOR template <class V> FUNCTION
#define LAMBDA __attribute__((always_inline))
#define OUT_OF_LINE __attribute__((noinline))

struct f16;
struct bf16;

namespace v {
template <class T, int N> struct Of { typedef T type __attribute__((vector_size(N * sizeof(T)))); };
template <class T, int N> using vec = typename Of<T, N>::type;
template <class T> T bare(T);
template <class V> using Lane = decltype(bare(V{}[0]));
template <class V> constexpr int lanes = sizeof(V) / sizeof(Lane<V>);
template <class V> using Mask = decltype(V{} < V{});
template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class V> constexpr bool wide = sizeof(Lane<V>) == 8;

template <int...> struct Sequence {};
template <int N, int... L> struct UpTo : UpTo<N - 1, N - 1, L...> {};
template <int... L> struct UpTo<0, L...> : Sequence<L...> {};
template <class V, class F, int... L> FUNCTION V build(F lane, Sequence<L...>) { return V{Lane<V>(lane(L))...}; }
template <class V, class F> FUNCTION V build(F lane) { return build<V>(lane, UpTo<lanes<V>>{}); }

VECTOR V splat(Lane<V> x) { return x - V{}; }
VECTOR V iota() { return build<V>([](int l) LAMBDA { return l; }); }
template <class To, class V> FUNCTION To convert(V x) { return __builtin_convertvector(x, To); }
template <class M, class V> FUNCTION V choose(M mask, V a, V b) {
  if constexpr (sizeof(M) == sizeof(V)) return mask ? a : b;
  else return convert<Mask<V>>(mask) ? a : b;
}
template <class M, class N> FUNCTION M both(M a, N b) { return a & convert<M>(b); }
template <class M, class N> FUNCTION M either(M a, N b) { return a | convert<M>(b); }
template <class M, class N> FUNCTION M differ(M a, N b) { return a ^ convert<M>(b); }
VECTOR V least(V a, V b) { return (b < a) | (b != b) ? b : a; }
VECTOR V most(V a, V b) { return (b > a) | (b != b) ? b : a; }

// The lanes l for which `l * slope < limit`.
template <int N> FUNCTION auto below(i64 limit, int slope = 1) {
  return iota<vec<i32, N>>() * slope < splat<vec<i32, N>>(limit < -(1 << 30) ? -(1 << 30) : limit > 1 << 30 ? 1 << 30 : limit);
}

// Folds the lanes by halves.
template <class V, class F> FUNCTION Lane<V> across(V x, F fold) {
  if constexpr (lanes<V> == 2) return fold(x, V{x[1], x[0]})[0];
  else {
    vec<Lane<V>, lanes<V> / 2> half[2];
    __builtin_memcpy(half, &x, sizeof x);
    return across(fold(half[0], half[1]), fold);
  }
}
VECTOR bool any(V mask) { return across(mask, [](auto a, auto b) LAMBDA { return a | b; }); }

// Any scalar function, a lane at a time.
template <class V, class F, class... A> FUNCTION V each(F function, A... args) {
  V result;
  for (int l = 0; l < lanes<V>; ++l) result[l] = function(args[l]...);
  return result;
}

// Only the first n lanes, or those of a mask, touch memory.
template <class V, class F> FUNCTION V gather(i64 n, F lane) {
  if (__builtin_expect(n >= lanes<V>, 1)) return build<V>(lane);
  V result{};
  for (int l = 0; l < n; ++l) result[l] = lane(l);
  return result;
}
template <class V, class M, class F> FUNCTION V gather_where(M mask, F lane) {
  V result{};
  for (int l = 0; l < lanes<V>; ++l) if (mask[l]) result[l] = Lane<V>(lane(l));
  return result;
}

template <class V, class T> FUNCTION V load(const T* from) {
  V result;
  if constexpr (same<T, bool>) return -load<V>((const u8*)from);
  else if constexpr (sizeof(T) == sizeof(Lane<V>)) __builtin_memcpy(&result, from, sizeof result);
  else if constexpr (!__is_class(T) && !same<Lane<V>, i32>) result = convert<V>(load<vec<i32, lanes<V>>>(from));
#ifdef __AVX2__
#define WIDEN(name) asm(name " %1, %0" : "=v"(result) : "m"(*(const T(*)[lanes<V>])from))
  else if constexpr (sizeof(V) < 16) result = build<V>([=](int l) LAMBDA { return from[l]; });
  else if constexpr (same<T, u8>) WIDEN("vpmovzxbd");
  else if constexpr (same<T, i8>) WIDEN("vpmovsxbd");
  else if constexpr (same<T, u16>) WIDEN("vpmovzxwd");
  else if constexpr (same<T, i16>) WIDEN("vpmovsxwd");
  else if constexpr (same<T, f16>) WIDEN("vcvtph2ps");
#else
  else if constexpr (!__is_class(T)) result = convert<V>(load<vec<T, lanes<V>>>(from));
#endif
  else if constexpr (same<T, bf16>) result = V(load<vec<i32, lanes<V>>>((const u16*)from) << 16);
  else result = build<V>([=](int l) LAMBDA { return from[l]; });
  return result;
}

template <class T, class V> FUNCTION void store(T* to, V x) {
  if constexpr (same<T, bool>) store((u8*)to, x & 1);
  else if constexpr (sizeof(T) == sizeof(Lane<V>)) __builtin_memcpy(to, &x, sizeof x);
  else if constexpr (!__is_class(T)) store(to, convert<vec<T, lanes<V>>>(x));
#ifdef __AVX2__
  else if constexpr (same<T, f16> && sizeof(V) >= 16) asm("vcvtps2ph $0, %1, %0" : "=m"(*(T(*)[lanes<V>])to) : "v"(x));
#endif
  else if constexpr (same<T, bf16>) {
    const auto bits = vec<u32, lanes<V>>(x);
    store((u16*)to, x != x ? splat<vec<u32, lanes<V>>>(0x7fc0) : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  } else for (int l = 0; l < lanes<V>; ++l) to[l] = T(x[l]);
}

// As a narrower type would hold it.
template <class T, class V> FUNCTION V rounded(V x) {
  T held[lanes<V>];
  return store(held, x), load<V>(held);
}

#ifdef __AVX512F__
// A bit for each 4 bytes.
VECTOR u16 bits_of(V mask) {
  u16 bits;
  asm("vpmovd2m %1, %0" : "=k"(bits) : "v"(mask));
  return bits;
}
#endif

template <class V, class T, class M> FUNCTION V load_where(const T* from, M given) {
  const auto mask = convert<Mask<V>>(given);
  if constexpr (same<T, bool>) return -load_where<V>((const u8*)from, mask);
#ifdef __AVX2__
  else if constexpr (sizeof(T) == sizeof(Lane<V>) && sizeof(V) >= 16) {
    V result;
#ifdef __AVX512F__
    asm("vmovups %1, %0%{%2%}%{z%}" : "=v"(result) : "m"(*(const char(*)[sizeof(V)])from), "Yk"(bits_of(mask)));
#else
    asm("vmaskmovps %1, %2, %0" : "=x"(result) : "m"(*(const char(*)[sizeof(V)])from), "x"(mask));
#endif
    return result;
  }
#endif
  else return gather_where<V>(mask, [=](int l) LAMBDA { return from[l]; });
}

template <class V, class T> FUNCTION V load(const T* from, i64 n) {
  if (__builtin_expect(n >= lanes<V>, 1)) return load<V>(from);
  return load_where<V>(from, iota<Mask<V>>() < splat<Mask<V>>(n));
}

template <class T, class V> FUNCTION void store(T* to, V x, i64 n) {
  if (__builtin_expect(n >= lanes<V>, 1)) return store(to, x);
#ifdef __AVX2__
  if constexpr (sizeof(V) > VECTOR_BYTES) {  // as the places that an argmax of floats finds
    vec<Lane<V>, lanes<V> / 2> half[2];
    __builtin_memcpy(half, &x, sizeof x);
    return store(to, half[0], n), store(to + lanes<V> / 2, half[1], n - lanes<V> / 2);
  } else if constexpr (sizeof(T) == sizeof(Lane<V>) && sizeof(V) >= 16) {
    const auto mask = iota<Mask<V>>() < splat<Mask<V>>(n);
#ifdef __AVX512F__
    asm("vmovups %1, %0%{%2%}" : "+m"(*(char(*)[sizeof(V)])to) : "v"(x), "Yk"(bits_of(mask)));
#else
    asm("vmaskmovps %1, %2, %0" : "+m"(*(char(*)[sizeof(V)])to) : "x"(x), "x"(mask));
#endif
    return;
  }
#endif
  T held[lanes<V>];
  store(held, x);
  for (int l = 0; l < lanes<V>; ++l) if (l < n) to[l] = held[l];
}

// The lanes of a and b by turns, from lane FROM on.
template <int FROM, class V, int... L> FUNCTION V zipped(V a, V b, Sequence<L...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (FROM + L / 2 + L % 2 * lanes<V>)...);
#else
  return __builtin_shuffle(a, b, V{(FROM + L / 2 + L % 2 * lanes<V>)...});
#endif
}
template <int> struct Bits;
template <> struct Bits<1> { typedef u8 type; };
template <> struct Bits<2> { typedef u16 type; };
template <> struct Bits<4> { typedef u32 type; };
template <> struct Bits<8> { typedef u64 type; };

// to[c][r] = from[r][c], in square blocks whose rows have 16 bytes.
template <class T> FUNCTION void turn(T* to, i64 to_pitch, const T* from, i64 pitch, i64 rows, i64 columns) {
  constexpr int N = 16 / sizeof(T);
  using V = vec<typename Bits<sizeof(T)>::type, N>;
  const auto block = [&](i64 r, i64 c) LAMBDA {
    V x[N], y[N];
    _Pragma("GCC unroll 16") for (int k = 0; k < N; ++k) __builtin_memcpy(x + k, from + (r + k) * pitch + c, 16);
    _Pragma("GCC unroll 4") for (int round = 0; round < __builtin_ctz(N); ++round) {
      _Pragma("GCC unroll 8") for (int k = 0; k < N / 2; ++k)
        y[2 * k] = zipped<0>(x[k], x[k + N / 2], UpTo<N>{}), y[2 * k + 1] = zipped<N / 2>(x[k], x[k + N / 2], UpTo<N>{});
      _Pragma("GCC unroll 16") for (int k = 0; k < N; ++k) x[k] = y[k];
    }
    _Pragma("GCC unroll 16") for (int k = 0; k < N; ++k) __builtin_memcpy(to + (c + k) * to_pitch + r, x + k, 16);
  };
  // The side with the larger pitch is the one in memory, so its lines are finished one by one.
  if (pitch > to_pitch) for (i64 r = 0; r + N <= rows; r += N) for (i64 c = 0; c + N <= columns; c += N) block(r, c);
  else for (i64 c = 0; c + N <= columns; c += N) for (i64 r = 0; r + N <= rows; r += N) block(r, c);
  for (i64 r = 0; r < rows; ++r)
    for (i64 c = r < (rows & -N) ? columns & -N : 0; c < columns; ++c) to[c * to_pitch + r] = from[r * pitch + c];
}

#if defined __FMA__ || defined __aarch64__
constexpr bool fuses = true;
#else
constexpr bool fuses = false;
#endif

// `a * b + c`, rounded once where the processor can. Nothing else is ever contracted.
VECTOR V fma(V a, V b, V c) {
  if constexpr (!same<Lane<V>, float> && !same<Lane<V>, double>) return a * b + c;
#ifdef __AVX512F__
  else if constexpr (sizeof(V) == 64 && wide<V>) return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);
  else if constexpr (sizeof(V) == 64) return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#endif
#ifdef __FMA__
  else if constexpr (sizeof(V) == 32 && wide<V>) return __builtin_ia32_vfmaddpd256(a, b, c);
  else if constexpr (sizeof(V) == 32) return __builtin_ia32_vfmaddps256(a, b, c);
  else if constexpr (wide<V>) return __builtin_ia32_vfmaddpd(a, b, c);
  else if constexpr (sizeof(V) == 16) return __builtin_ia32_vfmaddps(a, b, c);
  else return each<V>([](float a, float b, float c) LAMBDA { return __builtin_fmaf(a, b, c); }, a, b, c);
#elif defined __aarch64__
  else {
    if constexpr (wide<V>) asm("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
    else if constexpr (sizeof(V) == 16) asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    else asm("fmla %0.2s, %1.2s, %2.2s" : "+w"(c) : "w"(a), "w"(b));
    return c;
  }
#else
  else return a * b + c;
#endif
}

// Where a value would replace the best so far, as the first NaN does.
VECTOR auto above(V x, V best) { return (x > best) | ((x != x) & (best == best)); }
VECTOR auto under(V x, V best) { return (x < best) | ((x != x) & (best == best)); }

// The first place of the extreme, given each lane's own and the number of the vector that held it.
template <class V, class P, class F> FUNCTION i64 place_of(V best, P turn, F fold) {
  const Lane<V> top = across(best, fold);
  i64 first = ~0ull >> 1;
  for (int l = 0; l < lanes<V>; ++l) {
    const i64 place = i64(turn[l]) * lanes<V> + l;
    first = (best[l] == top || best[l] != best[l]) && place < first ? place : first;
  }
  return first;
}
}  // namespace v
using v::vec;
