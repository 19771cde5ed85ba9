// Tiled transpose of 16-byte-aligned rows: out[x][y] = in[y][x], with x contiguous in the source
// and y in the output. Each of x and y may stand for up to three axes, so short axes still fill a
// tile. A thread loads a small block, turns it in registers, and parks whole 16-byte vectors in
// shared memory; items of 1 and 2 bytes are turned four or two at a time with __byte_perm.
// Vectors are swizzled within a tile row, so neither side has a bank conflict.
//
// Constants: WIDTH of an item; TILE_X and TILE_Y, in items.

#include "common.cuh"

constexpr int LOAD = WIDTH == 1 ? 8 : 16;       // bytes; 16 rows of 16 would need 64 registers
constexpr int PER_VECTOR = 16 / WIDTH;
constexpr int COLUMNS = LOAD / WIDTH;           // a thread's block is ROWS x COLUMNS items
constexpr int ROWS = PER_VECTOR > 4 ? PER_VECTOR : 4;
constexpr int DEPTH = ROWS / PER_VECTOR;        // vectors in one column of that block
constexpr int HELD = COLUMNS * DEPTH;           // vectors that a thread stores
constexpr int ACROSS = TILE_X / COLUMNS, VECTORS = TILE_Y / PER_VECTOR;
constexpr int THREADS = ACROSS * (TILE_Y / ROWS);

// Axes that are one run on one side, and their strides on the other.
struct Group {
  u32 extent, rank;
  i64 strides[3];
  Divisor inner[2];

  INLINE i64 offset(u32 n) const {
    if (rank == 1) return n * strides[0];
    i64 sum = inner[0].split(n) * strides[0];
    sum += inner[1].split(n) * strides[1];
    return sum + n * strides[2];
  }
};

// One digit of the block's number: a step along x, along y, or along a batch axis.
struct alignas(16) Step {
  Divisor count;
  u16 x, y;
  i64 src, dst;
};

struct Tiling {
  Group x, y;
  u32 rank;
  Step steps[32];
};

INLINE void unpack(uint2 v, u32* words) { words[0] = v.x, words[1] = v.y; }
INLINE void unpack(uint4 v, u32* words) {
  words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
}

// Word w of column c of a thread's block.
INLINE u32 turned(const u32 (&block)[ROWS][LOAD / 4], int c, int w) {
#if WIDTH == 1
  const u32 pair = c & 2 ? 0x7362 : 0x5140;
  return __byte_perm(__byte_perm(block[4 * w][c / 4], block[4 * w + 1][c / 4], pair),
                     __byte_perm(block[4 * w + 2][c / 4], block[4 * w + 3][c / 4], pair),
                     c & 1 ? 0x7632 : 0x5410);
#elif WIDTH == 2
  return __byte_perm(block[2 * w][c / 2], block[2 * w + 1][c / 2], c & 1 ? 0x7632 : 0x5410);
#else
  constexpr int WORDS = WIDTH / 4;
  return block[w / WORDS][c * WORDS + w % WORDS];
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS)
    tile_1(u64 src, u64 dst, const __grid_constant__ Tiling g) {
  __shared__ uint4 parked[TILE_X][VECTORS];

  u32 rest = blockIdx.x, x0 = 0, y0 = 0;
#pragma unroll 1
  for (u32 a = 0; a < g.rank; ++a) {
    const Step step = g.steps[a];
    const u32 digit = step.count.split(rest);
    x0 += digit * step.x, y0 += digit * step.y;
    src += digit * step.src, dst += digit * step.dst;
  }

  // The planner sees to it that a thread's block is wholly inside the array or wholly outside.
  const u32 across = threadIdx.x % ACROSS, down = threadIdx.x / ACROSS;
  if (x0 + across * COLUMNS < g.x.extent && y0 + down * ROWS < g.y.extent) {
    src += g.y.offset(y0 + down * ROWS) + across * LOAD;
    Bits<LOAD> rows[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r, src += g.y.strides[0]) rows[r] = load<LOAD>(src);
    u32 block[ROWS][LOAD / 4];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) unpack(rows[r], block[r]);
#pragma unroll
    for (int k = 0; k < HELD; ++k) {
      const int c = k / DEPTH, d = k % DEPTH;
      parked[across * COLUMNS + c][(down * DEPTH + d) ^ (across % 8)] =
          make_uint4(turned(block, c, 4 * d), turned(block, c, 4 * d + 1),
                     turned(block, c, 4 * d + 2), turned(block, c, 4 * d + 3));
    }
  }
  __syncthreads();

  const u32 vector = threadIdx.x % VECTORS, x = threadIdx.x / VECTORS * HELD;
  if (x0 + x < g.x.extent && y0 + vector * PER_VECTOR < g.y.extent) {
    dst += g.x.offset(x0 + x) + vector * 16;
#pragma unroll
    for (int k = 0; k < HELD; ++k, dst += g.x.strides[0])
      store<16>(dst, parked[x + k][vector ^ ((x / COLUMNS + k / COLUMNS) % 8)]);
  }
}
