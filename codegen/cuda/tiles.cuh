// Tiles in registers and in shared memory.
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define INF __uint_as_float(0x7f800000)

#define PIECE(i, number, count, all) EACH(k, count) if (const int i = number * count + k; i < all)
#define SHARE(i, count, warps) EACH(s, (count + warps - 1) / warps) if (const int i = s * warps + warp; count % warps == 0 || i < count)

template <class T> DEVICE T select(bool first, T a, T b) { return first ? a : b; }  // both are computed, so no lane branches
template <class T> DEVICE T maximum(T a, T b) { return a > b ? a : b; }
template <class T> DEVICE T minimum(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE T floor_mod(T a, T b) { T rest = a % b; return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest; }
template <class T> DEVICE T floor_div(T a, T b) { T rest = a % b; return a / b - (rest != 0 && (rest < 0) != (b < 0)); }
DEVICE float sigmoid(float x) { return reciprocal(1.f + power_of_two(x * -1.4426950408889634f)); }
DEVICE float coarse_erf(float x) {  // the polynomial adds a relative error of 6e-5 to that of the tanh
  const float square = fminf(x * x, 25.f);
  return coarse_tanh(x * fmaf(fmaf(square, -.00161636f, .10364223f), square, 1.12831378f));
}
DEVICE float from_bf16(u16 bits) { return __uint_as_float(u32(bits) << 16); }
DEVICE float rounded_bf16(float x) { return __uint_as_float(pack_bf16(0.f, x)); }
DEVICE float rounded_f16(float x) { return from_f16(pack_f16(x, 0.f)); }
DEVICE float exp_minus_one(float x) {
  float series = fmaf(fmaf(fmaf(fmaf(fmaf(x, 1.f / 5040, 1.f / 720), x, 1.f / 120), x, 1.f / 24), x, 1.f / 6), x, .5f);
  return select(fabsf(x) < .4f, fmaf(series * x, x, x), power_of_two(x * 1.4426950408889634f) - 1.f);
}
template <class T, int COUNT> DEVICE void pin(T (&x)[COUNT]) { EACH(r, COUNT) pin(x[r]); }

struct Sum { template <class T> DEVICE T operator()(T a, T b) { return a + b; } };
struct Prod { template <class T> DEVICE T operator()(T a, T b) { return a * b; } };
struct Max { template <class T> DEVICE T operator()(T a, T b) { return maximum(a, b); } };
struct Min { template <class T> DEVICE T operator()(T a, T b) { return minimum(a, b); } };
template <int LANES, class Join, class T> DEVICE T across_lanes(Join join, T x) {
  EACH(s, 5) if (LANES >> s & 1) x = join(x, __shfl_xor_sync(~0u, x, 1 << s));
  return x;
}

// Runs of elements stay packed in words, and move in pieces of UNIT bytes.
template <int UNIT> struct alignas(UNIT) Piece { u32 words[UNIT / 4]; };
template <int UNIT, bool STREAM, int WORDS> DEVICE void load_words(u32 (&to)[WORDS], const void* from, bool wanted) {
  EACH(n, WORDS * 4 / UNIT) {
    Piece<UNIT> piece = {};
    const Piece<UNIT>* at = (const Piece<UNIT>*)from + n;
    if constexpr (STREAM && UNIT == 16) { if (wanted) stream_in(piece.words, at); } else if (wanted) piece = *at;
    EACH(k, UNIT / 4) to[n * UNIT / 4 + k] = piece.words[k];
  }
}
template <int UNIT, int WORDS> DEVICE void store_words(void* to, const u32 (&from)[WORDS]) {
  EACH(n, WORDS * 4 / UNIT) {
    Piece<UNIT> piece;
    EACH(k, UNIT / 4) piece.words[k] = from[n * UNIT / 4 + k];
    ((Piece<UNIT>*)to)[n] = piece;
  }
}
DEVICE u32 word_of(float x) { return __float_as_uint(x); }
DEVICE u32 word_of(int x) { return x; }
DEVICE u32 word_of(u16 a, u16 b) { return a | u32(b) << 16; }
DEVICE u32 word_of(u8 a, u8 b, u8 c, u8 d) { return a | b << 8 | c << 16 | u32(d) << 24; }
template <class T> DEVICE T element(const u32* words, int n) { return T(words[n * sizeof(T) / 4] >> n * sizeof(T) % 4 * 8); }
template <> DEVICE bool element(const u32* words, int n) { return element<u8>(words, n); }
template <> DEVICE float element(const u32* words, int n) { return __uint_as_float(words[n]); }
DEVICE float bf16_element(const u32* words, int n) { return __uint_as_float(n % 2 ? words[n / 2] & 0xffff0000 : words[n / 2] << 16); }
DEVICE float f16_element(const u32* words, int n) { return from_f16(element<u16>(words, n)); }
DEVICE u32 halves(const u32* a, int m, const u32* b, int n) {
  return a + m / 2 == b + n / 2 && m < n ? a[m / 2] : __byte_perm(a[m / 2], b[n / 2], 0x5410 + m % 2 * 0x22 + n % 2 * 0x2200);
}

// WIDTH bits from bit SHIFT of byte n, less BIAS. They go into the fraction of a power of two, which is then subtracted.
DEVICE u32 bits_from(const u32* words, int n, int shift) { return words[n / 4] >> n % 4 * 8 + shift; }
template <int SHIFT, int WIDTH, int BIAS, bool FLIP> DEVICE float field_value(const u32* words, int n) {
  const u32 at = n % 2 * 8 + SHIFT, half = (words[n / 4] ^ FLIP * 0x80808080) >> n % 4 / 2 * 16;
  const float onto = 1 << 23 - at;
  return __uint_as_float(masked_onto(half, (1 << WIDTH) - 1 << at, __float_as_uint(onto))) - (onto + BIAS);
}
template <int SHIFT, int WIDTH, u32 ONTO> DEVICE u32 field_pair(const u32* a, int m, const u32* b, int n) {
  const u32 bytes = __byte_perm(a[m / 4], b[n / 4], m % 4 * 0x11 + (4 + n % 4) * 0x1100);
  return masked_onto(bytes >> SHIFT, ((1 << WIDTH) - 1) * 0x10001, ONTO * 0x10001);
}
#define FIELD_PAIR(kind, onto) \
  template <int SHIFT, int WIDTH, int BIAS> DEVICE u32 field_pair_##kind(const u32* a, int m, const u32* b, int n) { \
    return subtract_##kind(field_pair<SHIFT, WIDTH, onto>(a, m, b, n), (onto + BIAS) * 0x10001u); \
  }
FIELD_PAIR(bf16, 0x4300)
FIELD_PAIR(f16, 0x6400)

// Of this block's share of a tensor's `all` lines, `count` from the `first`.
DEVICE void pull_lines(const void* data, u32 all, u32 first, u32 count) {
  const u32 share = (all + gridDim.x - 1) / gridDim.x, start = blockIdx.x * share + first;
  const u32 stop = minimum(minimum(start + count, (blockIdx.x + 1) * share), all);
  if (start < stop) pull_into_cache(u64(data) / 16 * 16 + u64(start) * 128, (stop - start) * 128);
}
template <int TICKS, int CYCLES, class Step> DEVICE void paced(u32 flag, Step step) {
  _Pragma("unroll 1") for (u32 tick = 0, due = cycles(); tick < TICKS && !is_raised(flag);)
    if (int(cycles() - due) >= 0) step(tick++), due += CYCLES;
}

// COUNT partial results in shared memory, each of N registers for every lane.
template <class T, int N, int COUNT> struct Slots {
  u32 start;
  DEVICE u32 at(int slot, int n) { return start + ((slot * N + n) * 32 + threadIdx.x % 32) * 4; }
  DEVICE void put(int slot, int n, T x) { write_shared(at(slot, n), word_of(x)); }
  template <int BLOCKS> DEVICE void send(int slot, int n, T x, u32 bar) { EACH(rank, BLOCKS) send_to(rank, at(slot, n), word_of(x), bar); }
  template <class Join> DEVICE T joined(Join join, int n) {
    u32 parts[COUNT];
    EACH(slot, COUNT) parts[slot] = read_shared(at(slot, n));
    T x = element<T>(parts, 0);
    EACH(slot, COUNT - 1) x = join(x, element<T>(parts, slot + 1));
    return x;
  }
};

// How the tensor cores find a tile whose lines are swizzled in spans of SPAN bytes, the spans STRIDE bytes apart.
template <int SPAN, int STRIDE> DEVICE u64 matrix(u32 address) {
  constexpr u64 SWIZZLE = SPAN == 128 ? 1 : SPAN == 64 ? 2 : 3;
  return (address & 0x3ffff) >> 4 | u64(STRIDE >> 4) << 16 | u64(SPAN / 2) << 32 | SWIZZLE << 62;
}

// A warp moves 16 swizzled lines of 16-bit elements out of shared memory, as far as `lines` and `width` reach.
template <int SPAN> DEVICE void write_lines(u32 from, u16* to, i64 stride, i64 lines, i64 width) {
  const int height = minimum<i64>(lines, 16), reach = minimum<i64>(width, SPAN);
  u32 words[SPAN / 4];
  EACH(n, SPAN / 4) {
    const u32 at = n * 64 + threadIdx.x % 32 / 2 * 4;
    words[n] = read_shared(from + (at ^ at >> 3 & SPAN - 16));
  }
  EACH(n, SPAN / 4) {
    const int line = (n * 32 + threadIdx.x % 32) / (SPAN / 2), column = (n * 32 + threadIdx.x % 32) % (SPAN / 2);
    if (line < height && column < reach) to[line * stride + column] = words[n] >> threadIdx.x % 2 * 16;
  }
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
  DEVICE void pass_over(u32 count) { lap ^= (slot + count) / SLOTS % 2, oldest = slot = (slot + count) % SLOTS; }
  DEVICE void release() {
    if (TEAM == 32) __syncwarp();
    if (threadIdx.x % TEAM < BLOCKS) BLOCKS == 1 ? barrier_arrive(empty(oldest)) : barrier_arrive_at(empty(oldest), threadIdx.x % TEAM);
    if (++oldest == SLOTS) oldest = 0;
  }
};
