// Copies long pieces: the inputs of a stack, their parts of each row of a concatenate, or the rows
// of a transpose that keeps its inner axis. Pieces are cut into chunks of equal size and a warp
// takes one chunk, so the work is shared by bytes however skewed the inputs are. Each warp looks at
// its own piece's alignment: one odd pointer slows no other piece. Stores are always aligned
// 16-byte vectors, each built from the two aligned source vectors that it straddles. Single bytes
// finish the ends, so nothing outside a piece is touched.
//
// Constants: THREADS; UNROLL, the vectors that a thread moves; RAGGED, for pieces of many sizes.

#include "common.cuh"

constexpr u32 CHUNK = 32 * UNROLL;  // vectors

template <int Words> INLINE uint4 realign(uint4 low, uint4 high, u32 bits) {
  const u32 w[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  return make_uint4(__funnelshift_r(w[Words], w[Words + 1], bits),
                    __funnelshift_r(w[Words + 1], w[Words + 2], bits),
                    __funnelshift_r(w[Words + 2], w[Words + 3], bits),
                    __funnelshift_r(w[Words + 3], w[Words + 4], bits));
}

// Moves this lane's vectors, of the `count` that are left from its first one on.
template <bool Skewed, int Words> INLINE void move(u64 src, u64 dst, int count, u32 bits) {
  uint4 low[UNROLL], high[UNROLL];
#pragma unroll
  for (int k = 0; k < UNROLL; ++k)
    if (32 * k < count) {
      // Unlike a plain load, this is not broken up to spare the words that go unused.
      low[k] = __ldg(pointer<16>(src + 512 * k));
      if (Skewed) high[k] = __ldg(pointer<16>(src + 512 * k + 16));
    }
#pragma unroll
  for (int k = 0; k < UNROLL; ++k)
    if (32 * k < count)
      store<16>(dst + 512 * k, Skewed ? realign<Words>(low[k], high[k], bits) : low[k]);
}

INLINE void copy_chunk(u64 src, u64 dst, i64 bytes, u32 chunk) {
  const u32 lane = threadIdx.x % 32, skew = u32(src - dst) % 16;
  // The vectors start on a sector of the output, and late enough that the first load is inside.
  u32 head = -u32(dst) % 32;
  if (head < skew) head += 16;
  const i64 vectors = max(bytes - head - (skew ? 16 - skew : 0), 0ll) / 16;

  const i64 tail = head + 16 * vectors + lane;
  const bool has_head = chunk == 0 && lane < head && lane < bytes;
  const bool has_tail = chunk == 0 && tail < bytes;
  u8 first, last;
  if (has_head) first = load<1>(src + lane);
  if (has_tail) last = load<1>(src + tail);

  const i64 done = i64(chunk) * CHUNK;
  const int count = int(min(vectors - done, i64(CHUNK))) - int(lane);
  const u64 offset = head + 16 * (done + lane), from = src + offset - skew, to = dst + offset;
  if (skew == 0) move<false, 0>(from, to, count, 0);
  else if (skew < 4) move<true, 0>(from, to, count, 8 * skew);
  else if (skew < 8) move<true, 1>(from, to, count, 8 * skew);
  else if (skew < 12) move<true, 2>(from, to, count, 8 * skew);
  else move<true, 3>(from, to, count, 8 * skew);

  if (has_head) store<1>(dst + lane, first);
  if (has_tail) store<1>(dst + tail, last);
}

INLINE u32 warp_number() { return blockIdx.x * (THREADS / 32) + threadIdx.x / 32; }

#if RAGGED

template <int Capacity> struct Pieces {
  Divisor row_chunks;
  u32 chunks, count;
  Divisor piece_chunks;  // zero, unless the inputs lie one below another, in whole rows
  i64 out_pitch;
  i64 offsets[Capacity + 1];  // of each input's first piece in the output
  i64 pitches[Capacity];
  u32 first_chunks[Capacity];
};

template <int N> INLINE void run(const Table<N>& inputs, u64 out, const Pieces<N>& g) {
  u32 row = warp_number();
  if (row >= g.chunks) return;
  u32 chunk = g.row_chunks.split(row);
  const u32 i = find(g.first_chunks, g.count, chunk);
  chunk -= g.first_chunks[i];
  i64 bytes = g.offsets[i + 1] - g.offsets[i];
  if (g.piece_chunks.value) {
    row = chunk;
    chunk = g.piece_chunks.split(row);
    bytes = g.out_pitch;
  }
  copy_chunk(inputs.at[i] + row * g.pitches[i], out + row * g.out_pitch + g.offsets[i], bytes,
             chunk);
}

#else

template <int Capacity> struct Pieces {
  Divisor piece_chunks;
  u32 chunks;
  i64 bytes, step;  // of a piece, and from one input's place in the output to the next
  u32 rank;
  Axis axes[RANK];  // along which each input has more pieces, innermost first
};

template <int N> INLINE void run(const Table<N>& inputs, u64 out, const Pieces<N>& g) {
  u32 rest = warp_number();
  if (rest >= g.chunks) return;
  const u32 chunk = g.piece_chunks.split(rest);
  i64 offset = 0;
#pragma unroll 1
  for (u32 a = 0; a < g.rank; ++a) {
    const Axis axis = g.axes[a];
    const u32 digit = axis.extent.split(rest);
    offset += digit * axis.src, out += digit * axis.dst;
  }
  copy_chunk(inputs.at[rest] + offset, out + rest * g.step, g.bytes, chunk);
}

#endif

#define ENTRY(N)                                                                       \
  extern "C" __global__ void __launch_bounds__(THREADS) pieces_##N(                    \
      const __grid_constant__ Table<N> inputs, u64 out,                                \
      const __grid_constant__ Pieces<N> g) {                                           \
    run(inputs, out, g);                                                               \
  }
#if RAGGED
ENTRY(32)
ENTRY(1160)
#else
ENTRY(32)
ENTRY(440)
ENTRY(4000)
#endif
