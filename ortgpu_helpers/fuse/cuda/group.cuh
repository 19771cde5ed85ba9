// Tiles in registers, reductions and barriers.
template <class To, class From> FUNCTION To recast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// What one load or store moves. Narrow items stay packed, four or two to a register.
template <class T, int N, bool PACKED = (sizeof(T) < 4 && N * sizeof(T) >= 4)>
struct alignas(N * sizeof(T)) Vector {
  T items[N];
  FUNCTION T get(int at) const { return items[at]; }
  FUNCTION void set(int at, T x) { items[at] = x; }
};
template <class T, int N> struct alignas(N * sizeof(T)) Vector<T, N, true> {
  static constexpr int EACH = 4 / sizeof(T), BITS = 32 / EACH;
  u32 words[N / EACH];
  FUNCTION T get(int at) const { return recast<T>(u16(words[at / EACH] >> at % EACH * BITS)); }
  FUNCTION void set(int at, T x) {  // once, on zeros
    u16 bits = 0;
    memcpy(&bits, &x, sizeof x);
    words[at / EACH] |= u32(bits) << at % EACH * BITS;
  }
};

// The compiler would split some plain stores to global memory into their items.
template <bool GLOBAL, class V> FUNCTION void store_vector(void* to, V vector) {
  if constexpr (GLOBAL && sizeof vector == 16) __stwb((uint4*)to, recast<uint4>(vector));
  else *(V*)to = vector;
}

template <class T, int N, int WIDTH> struct Pack {
  static constexpr int COUNT = N / WIDTH;
  using Unit = Vector<T, WIDTH>;
  Unit vectors[COUNT];
  FUNCTION T operator[](int at) const { return vectors[at / WIDTH].get(at % WIDTH); }
  FUNCTION void set(int at, T x) { vectors[at / WIDTH].set(at % WIDTH, x); }
};

// The compiler may not put off these loads until their values are used. It costs no instruction.
template <class P, int N> FUNCTION void pin(P (&packs)[N]) {
#ifndef ORTGPU_EMULATOR
#pragma unroll
  for (int k = 0; k < N * P::COUNT; ++k) {
    const auto& vector = packs[k / P::COUNT].vectors[k % P::COUNT];
    u32 word = 0;
    memcpy(&word, &vector, sizeof vector < 4 ? sizeof vector : 4);
    asm volatile("" ::"r"(word));
  }
#endif
}

// Waits for a pack's loads, by a test that never holds. Else the assembler would wait for them at
// their first use, in the loop, and so for the loads of later steps as well.
template <class P> FUNCTION void await(const P& pack) {
  u32 words[(sizeof pack + 3) / 4] = {}, all = 0;
  memcpy(words, &pack, sizeof pack);
#pragma unroll
  for (u32 word : words) all ^= word;
  if (all & (gridDim.z - 1)) __trap();
}

// A thread's packs of weights: the first in registers, the rest in shared memory.
template <class P, int HELD, int THREADS> struct Kept {
  P held[HELD ? HELD : 1];
  typename P::Unit* const rest;
  explicit FUNCTION Kept(char* start) : rest((typename P::Unit*)start + threadIdx.x) {}
  FUNCTION P get(int at) const {
    if (at < HELD) return held[at];
    P pack;
#pragma unroll
    for (int k = 0; k < P::COUNT; ++k) pack.vectors[k] = rest[((at - HELD) * P::COUNT + k) * THREADS];
    return pack;
  }
  FUNCTION void set(int at, const P& pack) {
    if (at < HELD) await(held[at] = pack);
#pragma unroll
    for (int k = 0; k < P::COUNT && at >= HELD; ++k) rest[((at - HELD) * P::COUNT + k) * THREADS] = pack.vectors[k];
  }
};

template <class T, int N> FUNCTION void fill(T (&array)[N], T x) {
#pragma unroll
  for (int k = 0; k < N; ++k) array[k] = x;
}

template <class T, int M, int N> FUNCTION void shift(T (&queue)[M][N]) {
#pragma unroll
  for (int k = 0; k < (M - 1) * N; ++k) queue[k / N][k % N] = queue[k / N + 1][k % N];
}

#ifndef ORTGPU_EMULATOR
// A division would branch round a subroutine. This is within one unit of the last place.
FUNCTION float sigmoid(float a) {
  float result;
  asm("rcp.approx.f32 %0, %1;" : "=f"(result) : "f"(1.0f + exp(-a)));
  return result;
}
#endif

// Each block has its own part of the scratch.
GENERIC T* take(char*& scratch, i64 count) {
  T* const taken = (T*)scratch;
  scratch += (count * sizeof(T) + 31) / 32 * 32;
  return taken;
}

// An extreme and its first place. A NaN is the extreme.
template <class T, class Place, bool LARGEST> struct Best {
  T value;
  Place place;
  FUNCTION bool yields(T x) const { return !(LARGEST ? x <= value : x >= value) && value == value; }
  FUNCTION void take(T x, Place later) {
    const bool beaten = yields(x);
    value = beaten ? x : value;
    place = beaten ? later : place;
  }
  FUNCTION Best better(Best other) const {
    const bool beaten = yields(other.value) || (!other.yields(value) && other.place < place);
    return {beaten ? other.value : value, beaten ? other.place : place};
  }
};

GENERIC T swapped(T x, int apart, u32 lanes = ~0u) { return T(__shfl_xor_sync(lanes, +x, apart)); }
template <class T, class Place, bool LARGEST>
FUNCTION Best<T, Place, LARGEST> swapped(Best<T, Place, LARGEST> x, int apart, u32 lanes = ~0u) {
  return {swapped(x.value, apart, lanes), swapped(x.place, apart, lanes)};
}

// Choosing between whole structs would go by their addresses, and so through local memory.
GENERIC T chosen(bool first, T a, T b) { return first ? a : b; }
template <class T, class Place, bool LARGEST>
FUNCTION Best<T, Place, LARGEST> chosen(bool first, Best<T, Place, LARGEST> a, Best<T, Place, LARGEST> b) {
  return {chosen(first, a.value, b.value), chosen(first, a.place, b.place)};
}

#ifdef ORTGPU_EMULATOR
#define AND_CALLER , emu::Caller = __builtin_LINE()
#else
#define AND_CALLER
#endif

// A shuffle may name only lanes that reach it, and the rows of a warp can take different branches.
// A kernel with no branch says so here, as naming the whole warp takes fewer instructions.
template <int LANES> constexpr bool ROWS_KEEP_IN_STEP = LANES == 32;

// Every lane gets the same result. The larger of 0 and -0 depends on their order; a sum does not.
template <int LANES, bool IS_SUM = false, class T, class Fold> FUNCTION T across_lanes(T value, Fold fold AND_CALLER) {
  const u32 lanes = ROWS_KEEP_IN_STEP<LANES> ? ~0u : ~0u >> (32 - LANES) << (threadIdx.x % 32 & -LANES);
#pragma unroll
  for (int apart = 1; apart < LANES; apart *= 2) {
    const T other = swapped(value, apart, lanes);
    const bool upper = !IS_SUM && threadIdx.x & apart;
    value = fold(chosen(upper, other, value), chosen(upper, value, other));
  }
  return value;
}

// Reductions take turns between two sets of slots, so each needs only one barrier.
template <int THREADS> FUNCTION void* next_slots(int& turn) {
  __shared__ Vector<u64, 2> slots[2][THREADS / 32];
  return slots[turn ^= 1];
}

template <int THREADS, class T, class Fold> FUNCTION T across_block(T value, Fold fold, int& turn) {
  T* const slots = (T*)next_slots<THREADS>(turn);
  value = across_lanes<32>(value, fold);
  if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = value;
  __syncthreads();
  value = slots[0];
#pragma unroll
  for (int warp = 1; warp < THREADS / 32; ++warp) value = fold(value, slots[warp]);
  return value;
}

// Each total is in parts: on LANES lanes that lie APART, in each of PARTS runs of warps. Two lanes
// that meet each give up half of their totals, which takes far fewer shuffles than folding all.
template <int LANES, int APART, int PARTS, int THREADS, class T, int N, class Fold, class Store>
FUNCTION void deliver(T (&totals)[N], Fold fold, Store store, char* room, int first, bool leads = true) {
  if constexpr (LANES > 1) {
    constexpr int HALF = (N + 1) / 2, apart = LANES / 2 * APART;
    const bool upper = threadIdx.x & apart;
    T left[HALF];
#pragma unroll
    for (int k = 0; k < HALF; ++k) {
      const T low = totals[k], high = totals[N - HALF + k];
      left[k] = fold(chosen(upper, high, low), swapped(chosen(upper, low, high), apart));
    }
    first += upper * (N - HALF);
    deliver<LANES / 2, APART, PARTS, THREADS>(left, fold, store, room, first, leads && (N > 1 || !upper));
  } else {
    T* const slots = (T*)room + threadIdx.x;
    if constexpr (PARTS > 1) {
#pragma unroll
      for (int k = 0; k < N; ++k) slots[k * THREADS] = totals[k];
      __syncthreads();
    }
    if (leads && threadIdx.x < THREADS / PARTS) {
#pragma unroll
      for (int k = 0; k < N; ++k) {
#pragma unroll
        for (int part = 1; part < PARTS; ++part) totals[k] = fold(totals[k], slots[k * THREADS + part * (THREADS / PARTS)]);
        store(first + k, totals[k]);
      }
    }
    if constexpr (PARTS > 1) __syncthreads();
  }
}

// It needs a cooperative launch, in which all blocks are resident, unless there is only one.
// Whatever their number, the blocks' arrivals add up to a flip of the top bit.
FUNCTION void grid_barrier(Status* status) {
  __syncthreads();
  if (gridDim.x == 1) return;
  if (threadIdx.x == 0) {
    u32* const arrivals = (u32*)&status->arrivals;
    __threadfence();
    const u32 before = atomicAdd(arrivals, blockIdx.x ? 1 : 0x80000001u - gridDim.x);
    while (i32(*(volatile u32*)arrivals ^ before) >= 0) __nanosleep(20);
    __threadfence();
  }
  __syncthreads();
}

// The host may set the word at any moment, so threads that wait for each other must agree on it.
template <int LANES> FUNCTION bool lanes_must_stop(i64 word) {
  return across_lanes<LANES, true>(int(must_stop(word)), [](int a, int b) { return a | b; });
}
FUNCTION bool block_must_stop(i64 word) { return __syncthreads_or(threadIdx.x == 0 && must_stop(word)); }
FUNCTION bool grid_must_stop(i64 word, Status* status) {
  grid_barrier(status);
  if (blockIdx.x == 0 && threadIdx.x == 0 && must_stop(word)) status->starved = 1;
  grid_barrier(status);
  return *(volatile i64*)&status->starved;
}
