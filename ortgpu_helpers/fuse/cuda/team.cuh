// Scratch, reductions and barriers for the threads that share a row.
GENERIC T* take(char*& scratch, i64 count) {
  T* const taken = aligned((T*)scratch);
  scratch += (count * sizeof(T) + 31) / 32 * 32;
  return taken;
}

// In each reduction, every thread gets the same result.
template <int LANES, class T, class Fold> FUNCTION T across_lanes(T value, Fold fold) {
#pragma unroll
  for (int apart = 1; apart < LANES; apart *= 2) {
    const T other = T(__shfl_xor_sync(~0u, +value, apart));
    value = threadIdx.x & apart ? fold(other, value) : fold(value, other);
  }
  return value;
}

// Reductions take turns between two sets of slots, so each needs only one barrier.
template <int THREADS> FUNCTION void* next_slots(int& turn) {
  __shared__ u64 slots[2][THREADS / 32];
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

// It needs a cooperative launch, in which all blocks are resident, unless there is only one.
FUNCTION void grid_barrier(Status* status) {
  __syncthreads();
  if (gridDim.x == 1) return;
  if (threadIdx.x == 0) {
    __threadfence();
    const u64 all = (atomicAdd(&status->arrivals, 1ull) / gridDim.x + 1) * gridDim.x;
    while (*(volatile u64*)&status->arrivals < all) __nanosleep(20);
    __threadfence();
  }
  __syncthreads();
}

// `turn` changes twice here, so the grid's slots have a turn of their own.
template <int THREADS, class T, class Fold>
FUNCTION T across_grid(T value, T nothing, Fold fold, int& turn, int& grid_turn, char* room, Status* status) {
  value = across_block<THREADS>(value, fold, turn);
  if (gridDim.x == 1) return value;
  grid_turn ^= 1;
  volatile T* slots = (volatile T*)((u64*)room + grid_turn * gridDim.x);
  if (threadIdx.x == 0) slots[blockIdx.x] = value;
  grid_barrier(status);
  value = nothing;
  for (int block = threadIdx.x; block < gridDim.x; block += THREADS) value = fold(value, T(slots[block]));
  return across_block<THREADS>(value, fold, turn);
}
