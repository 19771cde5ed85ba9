// Vectors of any width, and the loads, stores and lane operations that generated code uses.
//
// They are written in the vector extensions that GCC and Clang share. No system header is included, as reading one
// would take longer than compiling a loop. Where a compiler would not find an instruction, it is given as assembly.
//
// - In templates, V is a vector type, M is a mask's type, and T is the type of an element in memory.
// - A mask, or a vector of bools, has -1 (all ones) in a lane for true, and 0 for false.
// - Types narrower than 32 bits are widened when loaded: integers to i32, and 16-bit floats to float.
#define FUNCTION inline __attribute__((always_inline))
#define VECTOR template <class V> FUNCTION
#define LAMBDA __attribute__((always_inline))
#define OUT_OF_LINE __attribute__((noinline))

// half.cuh defines these two, in the kernels that use them.
struct f16;
struct bf16;

namespace v {
// ---- Types

template <class T, int N> struct VectorOf { typedef T type __attribute__((vector_size(N * sizeof(T)))); };
template <class T, int N> using vec = typename VectorOf<T, N>::type;
template <class T> T without_reference(T);
template <class V> using Lane = decltype(without_reference(V{}[0]));
template <class V> constexpr int lanes = sizeof(V) / sizeof(Lane<V>);
// The vector of signed integers whose lanes are as many and as wide as V's.
template <class V> using Mask = decltype(V{} < V{});
template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class V> constexpr bool is_64_bit = sizeof(Lane<V>) == 8;

// UpTo<N> derives from Sequence<0, ..., N - 1>, like std::make_integer_sequence.
template <int...> struct Sequence {};
template <int N, int... L> struct UpTo : UpTo<N - 1, N - 1, L...> {};
template <int... L> struct UpTo<0, L...> : Sequence<L...> {};

// ---- Operations on lanes

// Returns the vector that has `lane(l)` in lane l.
template <class V, class F, int... L> FUNCTION V build(F lane, Sequence<L...>) { return V{Lane<V>(lane(L))...}; }
template <class V, class F> FUNCTION V build(F lane) { return build<V>(lane, UpTo<lanes<V>>{}); }

// Returns x in every lane. Subtracting 0 keeps a -0.0, which adding 0 would not.
VECTOR V splat(Lane<V> x) { return x - V{}; }
// Returns 0, 1, 2 and so on.
VECTOR V iota() { return build<V>([](int l) LAMBDA { return l; }); }
template <class To, class V> FUNCTION To convert(V x) { return __builtin_convertvector(x, To); }

// Returns a where the mask is true, and b elsewhere. Here and below, masks may have lanes of either width.
template <class M, class V> FUNCTION V choose(M mask, V a, V b) {
  if constexpr (sizeof(M) == sizeof(V)) return mask ? a : b;
  else return convert<Mask<V>>(mask) ? a : b;
}
template <class M, class N> FUNCTION M both(M a, N b) { return a & convert<M>(b); }
template <class M, class N> FUNCTION M either(M a, N b) { return a | convert<M>(b); }
template <class M, class N> FUNCTION M differ(M a, N b) { return a ^ convert<M>(b); }

// The minimum and the maximum, which are NaN if either operand is.
VECTOR V least(V a, V b) { return (b < a) | (b != b) ? b : a; }
VECTOR V most(V a, V b) { return (b > a) | (b != b) ? b : a; }

// Returns the mask of the lanes l, of N, for which `l * slope < limit`.
template <int N> FUNCTION auto below(i64 limit, int slope = 1) {
  constexpr int BOUND = 1 << 30;  // It is beyond any `l * slope`, and fits a lane.
  return iota<vec<i32, N>>() * slope < splat<vec<i32, N>>(limit < -BOUND ? -BOUND : limit > BOUND ? BOUND : limit);
}

// Reduces the lanes to one value, by combining the two halves of the vector with `fold` again and again.
template <class V, class F> FUNCTION Lane<V> across(V x, F fold) {
  if constexpr (lanes<V> == 2) return fold(x, V{x[1], x[0]})[0];
  else {
    vec<Lane<V>, lanes<V> / 2> half[2];
    __builtin_memcpy(half, &x, sizeof x);
    return across(fold(half[0], half[1]), fold);
  }
}

// Returns whether any lane of a mask is true.
VECTOR bool any(V mask) { return across(mask, [](auto a, auto b) LAMBDA { return a | b; }); }

// Applies a scalar function to each lane of its arguments.
template <class V, class F, class... A> FUNCTION V each(F function, A... args) {
  V result;
  for (int l = 0; l < lanes<V>; ++l) result[l] = function(args[l]...);
  return result;
}

// ---- Loads and stores

// Returns `lane(l)` in the first n lanes, and 0 in the others, for which it is not called.
template <class V, class F> FUNCTION V gather(i64 n, F lane) {
  if (__builtin_expect(n >= lanes<V>, 1)) return build<V>(lane);
  V result{};
  for (int l = 0; l < n; ++l) result[l] = lane(l);
  return result;
}

// The same for the lanes of a mask.
template <class V, class M, class F> FUNCTION V gather_where(M mask, F lane) {
  V result{};
  for (int l = 0; l < lanes<V>; ++l) if (mask[l]) result[l] = Lane<V>(lane(l));
  return result;
}

// Loads a whole vector from any address, and widens its elements. The only classes are f16 and bf16.
template <class V, class T> FUNCTION V load(const T* from) {
  V result;
  if constexpr (is_same<T, bool>) return -load<V>((const u8*)from);
  else if constexpr (sizeof(T) == sizeof(Lane<V>)) __builtin_memcpy(&result, from, sizeof result);
  else if constexpr (!__is_class(T) && !is_same<Lane<V>, i32>) result = convert<V>(load<vec<i32, lanes<V>>>(from));
#ifdef __AVX2__
#define WIDEN(name) asm(name " %1, %0" : "=v"(result) : "m"(*(const T(*)[lanes<V>])from))
  else if constexpr (sizeof(V) < 16) result = build<V>([=](int l) LAMBDA { return from[l]; });
  else if constexpr (is_same<T, u8>) WIDEN("vpmovzxbd");
  else if constexpr (is_same<T, i8>) WIDEN("vpmovsxbd");
  else if constexpr (is_same<T, u16>) WIDEN("vpmovzxwd");
  else if constexpr (is_same<T, i16>) WIDEN("vpmovsxwd");
  else if constexpr (is_same<T, f16>) WIDEN("vcvtph2ps");
#else
  else if constexpr (!__is_class(T)) result = convert<V>(load<vec<T, lanes<V>>>(from));
#endif
  else if constexpr (is_same<T, bf16>) result = V(load<vec<i32, lanes<V>>>((const u16*)from) << 16);
  else result = build<V>([=](int l) LAMBDA { return from[l]; });
  return result;
}

// Narrows a whole vector's lanes to T, and stores them at any address.
template <class T, class V> FUNCTION void store(T* to, V x) {
  if constexpr (is_same<T, bool>) store((u8*)to, x & 1);
  else if constexpr (sizeof(T) == sizeof(Lane<V>)) __builtin_memcpy(to, &x, sizeof x);
  else if constexpr (!__is_class(T)) store(to, convert<vec<T, lanes<V>>>(x));
#ifdef __AVX2__
  else if constexpr (is_same<T, f16> && sizeof(V) >= 16)
    asm("vcvtps2ph $0, %1, %0" : "=m"(*(T(*)[lanes<V>])to) : "v"(x));
#endif
  else if constexpr (is_same<T, bf16>) {
    const auto bits = vec<u32, lanes<V>>(x);
    // It rounds to nearest, with ties to even. 0x7fc0 is a NaN.
    store((u16*)to, x != x ? splat<vec<u32, lanes<V>>>(0x7fc0) : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  } else {
    for (int l = 0; l < lanes<V>; ++l) to[l] = T(x[l]);
  }
}

// Returns the lanes rounded, or wrapped round, to the values of the narrower type T.
template <class T, class V> FUNCTION V rounded(V x) {
  T narrow[lanes<V>];
  store(narrow, x);
  return load<V>(narrow);
}

#ifdef __AVX512F__
// Returns a mask as AVX-512's instructions take it, with a bit for each 4 bytes.
VECTOR u16 bits_of(V mask) {
  u16 bits;
  asm("vpmovd2m %1, %0" : "=k"(bits) : "v"(mask));
  return bits;
}
#endif

// Loads the lanes of a mask. The others are 0, and touch no memory.
template <class V, class T, class M> FUNCTION V load_where(const T* from, M any_width_mask) {
  const auto mask = convert<Mask<V>>(any_width_mask);
  if constexpr (is_same<T, bool>) return -load_where<V>((const u8*)from, mask);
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

// Loads the first n lanes. n may be negative, or more than there are.
template <class V, class T> FUNCTION V load(const T* from, i64 n) {
  if (__builtin_expect(n >= lanes<V>, 1)) return load<V>(from);
  return load_where<V>(from, iota<Mask<V>>() < splat<Mask<V>>(n));
}

// Stores the first n lanes, and touches no memory after them.
template <class T, class V> FUNCTION void store(T* to, V x, i64 n) {
  if (__builtin_expect(n >= lanes<V>, 1)) return store(to, x);
#ifdef __AVX2__
  if constexpr (sizeof(V) > VECTOR_BYTES) {  // It fills two registers, as the int64 results of floats' ArgMax do.
    vec<Lane<V>, lanes<V> / 2> half[2];
    __builtin_memcpy(half, &x, sizeof x);
    store(to, half[0], n);
    store(to + lanes<V> / 2, half[1], n - lanes<V> / 2);
    return;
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
  T narrow[lanes<V>];
  store(narrow, x);
  for (int l = 0; l < lanes<V>; ++l) if (l < n) to[l] = narrow[l];
}

// ---- Transposing

// Returns a[FROM], b[FROM], a[FROM + 1], b[FROM + 1] and so on.
template <int FROM, class V, int... L> FUNCTION V interleave(V a, V b, Sequence<L...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (FROM + L / 2 + L % 2 * lanes<V>)...);
#else
  return __builtin_shuffle(a, b, V{(FROM + L / 2 + L % 2 * lanes<V>)...});
#endif
}

// The unsigned integer of so many bytes.
template <int> struct Bits;
template <> struct Bits<1> { typedef u8 type; };
template <> struct Bits<2> { typedef u16 type; };
template <> struct Bits<4> { typedef u32 type; };
template <> struct Bits<8> { typedef u64 type; };

// Transposes: to[c][r] = from[r][c]. A pitch is the number of elements from one row to the next.
// Square blocks, whose rows have 16 bytes, are transposed in registers. The edges go an element at a time.
template <class T> FUNCTION void turn(T* to, i64 to_pitch, const T* from, i64 from_pitch, i64 rows, i64 columns) {
  constexpr int N = 16 / sizeof(T);
  using V = vec<typename Bits<sizeof(T)>::type, N>;
  const auto block = [&](i64 r, i64 c) LAMBDA {
    V x[N], y[N];
    _Pragma("GCC unroll 16") for (int k = 0; k < N; ++k) __builtin_memcpy(x + k, from + (r + k) * from_pitch + c, 16);
    // Interleaving the upper rows with the lower ones, log2(N) times over, transposes the block.
    _Pragma("GCC unroll 4") for (int round = 0; round < __builtin_ctz(N); ++round) {
      _Pragma("GCC unroll 8") for (int k = 0; k < N / 2; ++k) {
        y[2 * k] = interleave<0>(x[k], x[k + N / 2], UpTo<N>{});
        y[2 * k + 1] = interleave<N / 2>(x[k], x[k + N / 2], UpTo<N>{});
      }
      _Pragma("GCC unroll 16") for (int k = 0; k < N; ++k) x[k] = y[k];
    }
    _Pragma("GCC unroll 16") for (int k = 0; k < N; ++k) __builtin_memcpy(to + (c + k) * to_pitch + r, x + k, 16);
  };
  // The side with the larger pitch is the one outside the cache, so its lines are finished one by one.
  if (from_pitch > to_pitch) {
    for (i64 r = 0; r + N <= rows; r += N)
      for (i64 c = 0; c + N <= columns; c += N) block(r, c);
  } else {
    for (i64 c = 0; c + N <= columns; c += N)
      for (i64 r = 0; r + N <= rows; r += N) block(r, c);
  }
  // `n & -N` rounds n down to whole blocks.
  for (i64 r = 0; r < rows; ++r)
    for (i64 c = r < (rows & -N) ? columns & -N : 0; c < columns; ++c) to[c * to_pitch + r] = from[r * from_pitch + c];
}

// ---- Reductions

#if defined __FMA__ || defined __aarch64__
constexpr bool has_fma = true;
#else
constexpr bool has_fma = false;
#endif

// Returns `a * b + c`, rounded once where the processor can. The compiler may fuse no other multiply and add.
VECTOR V fma(V a, V b, V c) {
  if constexpr (!is_same<Lane<V>, float> && !is_same<Lane<V>, double>) return a * b + c;
#ifdef __AVX512F__
  // -1 turns every lane on, and 4 asks for the current rounding mode.
  else if constexpr (sizeof(V) == 64 && is_64_bit<V>) return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);
  else if constexpr (sizeof(V) == 64) return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#endif
#ifdef __FMA__
  else if constexpr (sizeof(V) == 32 && is_64_bit<V>) return __builtin_ia32_vfmaddpd256(a, b, c);
  else if constexpr (sizeof(V) == 32) return __builtin_ia32_vfmaddps256(a, b, c);
  else if constexpr (is_64_bit<V>) return __builtin_ia32_vfmaddpd(a, b, c);
  else if constexpr (sizeof(V) == 16) return __builtin_ia32_vfmaddps(a, b, c);
  else return each<V>([](float a, float b, float c) LAMBDA { return __builtin_fmaf(a, b, c); }, a, b, c);
#elif defined __aarch64__
  else {
    if constexpr (is_64_bit<V>) asm("fmla %0.2d, %1.2d, %2.2d" : "+w"(c) : "w"(a), "w"(b));
    else if constexpr (sizeof(V) == 16) asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
    else asm("fmla %0.2s, %1.2s, %2.2s" : "+w"(c) : "w"(a), "w"(b));
    return c;
  }
#else
  else return a * b + c;
#endif
}

// Return the lanes in which x replaces the best value so far of an ArgMax, or of an ArgMin. The first NaN wins.
VECTOR auto above(V x, V best) { return (x > best) | ((x != x) & (best == best)); }
VECTOR auto under(V x, V best) { return (x < best) | ((x != x) & (best == best)); }

// Ends an ArgMax or ArgMin whose vectors ran along the reduced axis, and returns the first index of the extreme.
// Each lane has its best value, and the iteration in which that was loaded. `fold` is the maximum or the minimum.
template <class V, class P, class F> FUNCTION i64 place_of(V best, P iteration, F fold) {
  const Lane<V> extreme = across(best, fold);
  i64 first = ~0ull >> 1;  // the largest i64
  for (int l = 0; l < lanes<V>; ++l) {
    const i64 index = i64(iteration[l]) * lanes<V> + l;
    first = (best[l] == extreme || best[l] != best[l]) && index < first ? index : first;
  }
  return first;
}
}  // namespace v
using v::vec;
