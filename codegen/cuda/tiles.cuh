// Tiles in registers and in shared memory.
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define INF __uint_as_float(0x7f800000)

// A thread holds a tile as x[r][c], which lies this far from its first row and column.
DEVICE constexpr int row(int r) { return r / 2 * 64 + r % 2 * 8; }
DEVICE constexpr int column(int c) { return c / 2 * 8 + c % 2; }

template <class T> DEVICE T maximum(T a, T b) { return a > b ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE T floor_mod(T a, T b) { T rest = a % b; return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest; }
template <class T> DEVICE T floor_div(T a, T b) { T rest = a % b; return a / b - (rest != 0 && (rest < 0) != (b < 0)); }
DEVICE float sigmoid(float x) { return reciprocal(1.f + power_of_two(x * -1.4426950408889634f)); }
DEVICE float from_bf16(u16 bits) { return __uint_as_float(u32(bits) << 16); }
template <class T, int ROWS, int COLUMNS> DEVICE void pin(T (&x)[ROWS][COLUMNS]) { EACH(r, ROWS) EACH(c, COLUMNS) pin(x[r][c]); }

// How the tensor cores find a tile whose lines are swizzled in spans of SPAN bytes, the spans STRIDE bytes apart.
template <int SPAN, int STRIDE> DEVICE u64 matrix(u32 address) {
  constexpr u64 SWIZZLE = SPAN == 128 ? 1 : SPAN == 64 ? 2 : 3;
  return (address & 0x3ffff) >> 4 | u64(STRIDE >> 4) << 16 | u64(SPAN / 2) << 32 | SWIZZLE << 62;
}

// A queue of tiles from the producer to the consumers of BLOCKS blocks. Each thread keeps its own place in it.
// One of every TEAM consumer threads speaks for them: a warpgroup moves in step only where it runs a product.
template <int SLOTS, int BYTES, int BLOCKS, int TEAM> struct Ring {
  u32 tiles, barriers, slot = 0, lap = 0, oldest = 0;
  DEVICE u32 full(u32 n) { return barriers + 8 * n; }
  DEVICE u32 empty(u32 n) { return barriers + 8 * (SLOTS + n); }
  DEVICE void init(u32 consumers) { EACH(n, SLOTS) barrier_init(full(n), 1), barrier_init(empty(n), consumers / TEAM * BLOCKS); }
  DEVICE u32 advance() {
    u32 tile = tiles + slot * BYTES;
    if (++slot == SLOTS) slot = 0, lap ^= 1;
    return tile;
  }
  DEVICE u32 fill(u32 bytes, u32& bar) {
    barrier_wait(empty(slot), lap ^ 1);
    barrier_expect(bar = full(slot), bytes);
    return advance();
  }
  DEVICE u32 take() {
    barrier_wait(full(slot), lap);
    return advance();
  }
  DEVICE void release() {
    if (TEAM == 32) __syncwarp();
    if (threadIdx.x % TEAM < BLOCKS) BLOCKS == 1 ? barrier_arrive(empty(oldest)) : barrier_arrive_at(empty(oldest), threadIdx.x % TEAM);
    if (++oldest == SLOTS) oldest = 0;
  }
};
