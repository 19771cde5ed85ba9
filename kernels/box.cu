// Box transpose: any permutation, pitch and alignment. A block carries one box of the array
// through shared memory. The box spans enough axes to hold long runs of both the source and the
// output, so skinny axes, short inner runs and many tiny axes all move in full sectors.
//
// Each side splits the box's axes between threads and slots. A thread works out its own place
// once; the slots' offsets are the same for all threads, and come from the host. The last box
// along an axis steps back to end at the edge, so every box is full and nothing is bounds-checked.
// Where boxes overlap, both write the same bytes.
//
// Items of 1 and 2 bytes move in aligned words. Slots are whole words apart, so a thread keeps one
// alignment throughout, and separate warps take the items that are left at the ends of each run.
// Shared memory mirrors the source's alignment, so words land there unshifted.
//
// Constant: WIDTH of an item.

#include "common.cuh"

#if !defined(ORTGPU_EMULATOR) && __CUDA_ARCH__ >= 800
#define ASYNC_COPIES 1
#endif

constexpr int WORD = WIDTH < 4 ? 4 : WIDTH, PACK = WORD / WIDTH, SLOTS = 64;

// One axis of the threads' part of the box. Every 2^shift steps, shared memory skips `pad` bytes.
struct alignas(16) Digit {
  u32 extent, magic, shared, pad, shift;
  i64 global;

  INLINE u32 split(u32& n) const {  // n and extent are small, so the magic needs no shift
    const u32 rest = __umulhi(n, magic), digit = n - rest * extent;
    n = rest;
    return digit;
  }
  INLINE u32 place(u32 digit) const { return digit * shared + (digit >> shift) * pad; }
};

struct alignas(16) Side {
  u32 inner, rank;              // digits below `inner` lie within a run of packed items
  u32 runs, long_runs;          // the threads of runs past `long_runs` have fewer slots
  u32 slots, fewer_slots;
  u32 first_loose;              // the first thread that takes a single item
  u32 skew_mask;                // 3 if runs that hold words may start inside one
  Divisor words, loose;         // threads of each kind in a run; the last of words may idle
  u32 packed;                   // items of a run that go in words
  Digit digits[12];
  i64 global[SLOTS];
  u32 shared[SLOTS];
};

// One digit of the block's number. The last step is short by `back`.
struct alignas(16) Step {
  Divisor count;
  u32 last;
  i64 src, dst, src_back, dst_back;
};

struct Boxes {
  Side in, out;
  u32 rank;
  Step steps[33];
};

// What one thread moves: `slots` words, or single items if `loose`.
template <int Items> struct Share {
  u64 global;
  u8* shared[Items];
  u32 slots;
  bool loose;
};

template <int Items> INLINE Share<Items> share(const Side& side, u64 global, u8* shared) {
  Share<Items> my;
  u32 run = threadIdx.x, item = 0;
  my.loose = PACK > 1 && run >= side.first_loose;
  if (my.loose) {
    run -= side.first_loose;
    item = side.loose.split(run);
  } else if (PACK > 1) {
    item = side.words.split(run) * PACK;
  }
  my.slots = run < side.long_runs ? side.slots : run < side.runs ? side.fewer_slots : 0;
  if (PACK > 1 && !my.loose && item >= side.packed) my.slots = 0;
#pragma unroll 1
  for (u32 a = PACK > 1 ? side.inner : 0; a < side.rank; ++a) {
    const Digit axis = side.digits[a];
    const u32 digit = axis.split(run);
    global += digit * axis.global, shared += axis.place(digit);
  }
#pragma unroll
  for (int i = 0; i < Items; ++i) my.shared[i] = shared;
  if (PACK > 1) {
    const u32 head = (-u32(global) & side.skew_mask) / WIDTH;
    item += !my.loose ? head : item < head ? 0 : side.packed;
    global += item * WIDTH;
    u32 rest[Items];
#pragma unroll
    for (int i = 0; i < Items; ++i) rest[i] = item + i;
#pragma unroll 1
    for (u32 a = 0; a < side.inner; ++a) {
      const Digit axis = side.digits[a];
#pragma unroll
      for (int i = 0; i < Items; ++i) my.shared[i] += axis.place(axis.split(rest[i]));
    }
  }
  my.global = global;
  return my;
}

// Calls move(k) for each k below count. Unrolled, the slots' offsets are instruction operands.
template <class Move> INLINE void each_slot(u32 count, Move move) {
#pragma unroll
  for (u32 k = 0; k < SLOTS; k += 4) {
    if (k + 4 > count) break;
    move(k), move(k + 1), move(k + 2), move(k + 3);
  }
#pragma unroll 1
  for (u32 k = count & ~3u; k < count; ++k) move(k);
}

template <int Bytes> INLINE Bits<Bytes>& at(u8* shared, u32 slot) {
  return *reinterpret_cast<Bits<Bytes>*>(shared + slot);
}

template <int Bytes> INLINE void fetch(const Side& side, const Share<1>& my) {
#if ASYNC_COPIES
  // Asynchronous copies hold no registers, so the whole box is in flight at once.
  if constexpr (Bytes >= 4) {
    const u32 to = u32(__cvta_generic_to_shared(my.shared[0]));
    each_slot(my.slots, [&](u32 k) {
      if constexpr (Bytes == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + side.shared[k]),
                     "l"(my.global + side.global[k]) : "memory");
      else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to + side.shared[k]),
                     "l"(my.global + side.global[k]), "n"(Bytes) : "memory");
    });
  } else
#endif
  {
    constexpr u32 BATCH = Bytes < 4 ? 16 : 64 / Bytes;
    u8* mine = my.shared[0];
    u32 first = 0;
#pragma unroll 1
    for (; first + BATCH <= my.slots; first += BATCH) {
      Bits<Bytes> held[BATCH];
#pragma unroll
      for (u32 k = 0; k < BATCH; ++k) held[k] = load<Bytes>(my.global + side.global[first + k]);
#pragma unroll
      for (u32 k = 0; k < BATCH; ++k) at<Bytes>(mine, side.shared[first + k]) = held[k];
    }
#pragma unroll 4
    for (; first < my.slots; ++first)
      at<Bytes>(mine, side.shared[first]) = load<Bytes>(my.global + side.global[first]);
  }
}

INLINE Bits<WORD> gather(u8* const (&items)[PACK], u32 slot) {
#if WIDTH == 1
  return __byte_perm(__byte_perm(items[0][slot], items[1][slot], 0x40),
                     __byte_perm(items[2][slot], items[3][slot], 0x40), 0x5410);
#elif WIDTH == 2
  return __byte_perm(at<2>(items[0], slot), at<2>(items[1], slot), 0x5410);
#else
  return at<WORD>(items[0], slot);
#endif
}

extern "C" __global__ void __launch_bounds__(512)
    box_1(u64 src, u64 dst, const __grid_constant__ Boxes g) {
  extern __shared__ uint4 memory[];

  u32 rest = blockIdx.x;
#pragma unroll 1
  for (u32 a = 0; a < g.rank; ++a) {
    const Step& step = g.steps[a];
    const u32 digit = step.count.split(rest);
    src += digit * step.src, dst += digit * step.dst;
    if (digit == step.last) src -= step.src_back, dst -= step.dst_back;
  }
  u8* box = reinterpret_cast<u8*>(memory) + (PACK > 1 ? src % 4 : 0);

  const Share<1> in = share<1>(g.in, src, box);
  if (in.loose)
    fetch<WIDTH>(g.in, in);
  else
    fetch<WORD>(g.in, in);
  const Share<PACK> out = share<PACK>(g.out, dst, box);
#if ASYNC_COPIES
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();

  if (out.loose) {
#pragma unroll 8
    for (u32 k = 0; k < out.slots; ++k)
      store<WIDTH>(out.global + g.out.global[k], at<WIDTH>(out.shared[0], g.out.shared[k]));
  } else {
    each_slot(out.slots, [&](u32 k) {
      store<WORD>(out.global + g.out.global[k], gather(out.shared, g.out.shared[k]));
    });
  }
}
