// What a run of steps does to a value of state: it becomes a * state + b.
template <class T> struct alignas(2 * sizeof(T)) Pair {
  T a, b;
  FUNCTION Pair then(Pair later) const { return {a * later.a, fma(later.a, b, later.b)}; }
};

// A warp takes each line of pairs, and leaves in every b the state before that chunk. The first
// chunk began with the real state, so its b is the state after it.
GENERIC void combine(Pair<T>* pairs, i64 lines, i64 chunks, int* doubts) {
  const i64 lane = threadIdx.x % 32, each = (chunks + 31) / 32, warps = blockDim.x / 32;
  const i64 from = least(lane * each, chunks), until = least(from + each, chunks);
  const T steepest = T(1) + T(4) / T(chunks);  // so that no error grows over 55 times in all
  for (i64 line = warps * blockIdx.x + threadIdx.x / 32; line < lines; line += warps * gridDim.x) {
    Pair<T>* const own = pairs + line * chunks;
    Pair<T> all = {1, 0};
    bool sound = true;
#pragma unroll 8
    for (i64 k = from; k < until; ++k) {
      sound &= fabs(own[k].a) <= steepest;
      all = all.then(own[k]);
    }
#pragma unroll
    for (int apart = 1; apart < 32; apart *= 2) {
      const Pair<T> earlier = {__shfl_up_sync(~0u, all.a, apart), __shfl_up_sync(~0u, all.b, apart)};
      if (lane >= apart) all = earlier.then(all);
    }
    const T before = __shfl_up_sync(~0u, all.b, 1);
    T state = lane ? before : T(0);
    for (i64 run = from; run < until; run += 8) {
      Pair<T> some[8];
#pragma unroll
      for (int k = 0; k < 8; ++k) some[k] = own[least(run + k, until - 1)];
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        if (run + k < until) own[run + k].b = state, state = fma(some[k].a, state, some[k].b);
        sound &= fabs(state) < T(infinite());
      }
    }
    if (!sound) *doubts = 1;
  }
}
