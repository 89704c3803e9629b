// Sorting by one warp.

// Each key meets the one whose register and lane differ by these bits. That without the TOP bit takes the larger.
template <int REGISTERS, int LANES, int TOP_REGISTER, int TOP_LANE, class T, int N> DEVICE void exchange(T (&x)[N]) {
  T other[N];
  EACH(n, N) other[n] = LANES ? __shfl_xor_sync(~0u, x[n ^ REGISTERS], LANES) : x[n ^ REGISTERS];
  EACH(n, N) {
    const bool second = (n & TOP_REGISTER) | (threadIdx.x & TOP_LANE);
    if (LANES) x[n] = (x[n] < other[n]) != second ? other[n] : x[n];
    else if (const bool swap = x[n] < other[n]; !second) x[n ^ REGISTERS] = swap ? x[n] : other[n], x[n] = swap ? other[n] : x[n];
  }
}

template <class T, int N> DEVICE int own_above(const T (&keys)[N], T limit) {
  int count = 0;
  EACH(n, N) count += keys[n] > limit;
  return count;
}

// Moves the keys above `worst` into `batch`, by way of shared memory, and tells whether there are any.
// If they are too many, bisection first raises `worst` as far as leaves WANTED of them. Keys above `least` are distinct.
template <int WANTED, class T, int M, int N> DEVICE bool gather_best(T (&batch)[M], const T (&keys)[N], T worst, T least, u32 scratch) {
  int own = own_above(keys, worst), count = across_lanes<31>(Sum{}, own);
  if (!__any_sync(~0u, own)) return false;  // votes tell the compiler that no lane goes its own way
  if constexpr (M == N) EACH(n, N) batch[n] = keys[n];
  else {
    T high = keys[0];
    if (__any_sync(~0u, count > 32 * M)) {
      EACH(n, N) high = maximum(high, keys[n]);
      high = across_lanes<31>(Max{}, high);
    }
    _Pragma("unroll 1") while (__any_sync(~0u, count > 32 * M && worst < high - 1)) {
      const T middle = (worst >> 1) + (high >> 1) + (worst & high & 1);
      const int mine = own_above(keys, middle), all = across_lanes<31>(Sum{}, mine);
      if (all >= WANTED) worst = middle, own = mine, count = all; else high = middle;
    }
    const int lane = threadIdx.x % 32, words = sizeof(T) / 4;
    int at = own;
    EACH(s, 5) if (const int before = __shfl_sync(~0u, at, lane - (1 << s)); lane >= 1 << s) at += before;
    at -= own;
    EACH(n, N) if (keys[n] > worst && at < 32 * M) {
      EACH(k, words) write_shared(scratch + (k * 32 * M + at) * 4, u64(keys[n]) >> 32 * k);
      ++at;
    }
    __syncwarp();
    EACH(m, M) {
      u64 key = 0;
      EACH(k, words) key |= u64(read_shared(scratch + ((k * M + m) * 32 + lane) * 4)) << 32 * k;
      batch[m] = m * 32 + lane < count ? T(key) : least;
    }
    __syncwarp();
  }
  return true;
}
