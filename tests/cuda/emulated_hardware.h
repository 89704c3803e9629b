// hardware.cuh for a CPU: each thread of a cluster is a coroutine. Copies in land at once, while products and copies
// out happen only when awaited, so that a missing wait or an early release gives a wrong result.
#include <ucontext.h>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <vector>
using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
struct TensorMap { u8* base; i64 width, shape[5], strides[5], box[5]; };
#define DEVICE inline
#define KERNEL(threads, resident) void
#define CLUSTER(blocks)
#define MAP const TensorMap
#define __assertfail(message, ...) fail(message)

struct Index { u32 x; } threadIdx, blockIdx, gridDim;
struct Meeting { u32 arrived = 0, lap = 0; };
struct Barrier { int count, pending, bytes = 0; u32 parity = 0; };
struct Block {
  std::vector<unsigned char> shared;
  std::map<u32, Barrier> barriers;
  Meeting all, named[16], warps[32], groups[8];
  u64 lanes[1024][6];
};
using Work = std::vector<std::function<void()>>;
struct Thread { ucontext_t context; std::vector<char> stack; u32 rank, number, cluster_lap; bool done = false; Work open; std::deque<Work> products, copies; };
static std::vector<Block> blocks_;
static Meeting cluster_;
static ucontext_t scheduler_;
static Thread* me_;
static u32 threads_;
static u64 progress_;
static const char* failure_;

inline Block& own_block() { return blocks_[me_->rank]; }
inline void pause_() { swapcontext(&me_->context, &scheduler_); }
inline void fail(const char* why) { failure_ = why; pause_(); }
inline void attend(Meeting& meeting, u32 count, bool wait = true) {
  u32 lap = meeting.lap;
  ++progress_;
  if (++meeting.arrived == count) meeting.arrived = 0, ++meeting.lap;
  while (wait && meeting.lap == lap) pause_();
}
inline void __syncthreads() { attend(own_block().all, threads_); }
inline void __syncwarp() { attend(own_block().warps[threadIdx.x / 32], 32); }
inline u64* lane_(u32 lane) { return own_block().lanes[threadIdx.x / 32 * 32 + lane]; }
template <class T> T __shfl_sync(u32, T x, u32 lane) {
  memcpy(lane_(threadIdx.x % 32), &x, sizeof x), __syncwarp();
  memcpy(&x, lane_(lane % 32), sizeof x), __syncwarp();
  return x;
}
template <class T> T __shfl_xor_sync(u32, T x, u32 mask) { return __shfl_sync(0, x, threadIdx.x % 32 ^ mask); }
inline bool __any_sync(u32, bool x) { for (u32 s = 1; s < 32; s *= 2) x |= __shfl_xor_sync(0, x, s); return x; }
inline float __uint_as_float(u32 bits) { float x; memcpy(&x, &bits, 4); return x; }
inline u32 __float_as_uint(float x) { u32 bits; memcpy(&bits, &x, 4); return bits; }
inline u32 __byte_perm(u32 a, u32 b, u32 picks) {
  u32 result = 0;
  for (int n = 0; n < 4; ++n) result |= ((a | u64(b) << 32) >> (picks >> 4 * n & 7) * 8 & 255) << 8 * n;
  return result;
}
inline u32 masked_onto(u32 x, u32 mask, u32 onto) { return x & mask | onto; }
inline void stream_in(u32* x, const void* from) { memcpy(x, from, 16); }

inline u32 shared_start() { return 16; }
inline u16& element_(Block& block, u32 address, u32 span) {
  static u16 nowhere;
  address ^= address >> 3 & (span - 16);
  if (address + 2 > block.shared.size()) return failure_ = "an access lies past shared memory", nowhere;
  return *(u16*)&block.shared[address];
}
inline void signal_(Barrier& barrier, int arrivals, int bytes) {
  ++progress_, barrier.pending -= arrivals, barrier.bytes += bytes;
  if (!barrier.pending && !barrier.bytes) barrier.pending = barrier.count, barrier.parity ^= 1;
}
inline void barrier_init(u32 bar, int count) { element_(own_block(), bar, 16), own_block().barriers[bar] = {count, count}; }
inline void barrier_expect(u32 bar, u32 bytes) { signal_(own_block().barriers.at(bar), 1, bytes); }
inline void barrier_arrive_at(u32 bar, u32 rank) { signal_(blocks_[rank].barriers.at(bar), 1, 0); }
inline void barrier_arrive(u32 bar) { barrier_arrive_at(bar, me_->rank); }
inline void barrier_wait(u32 bar, u32 parity) { while (own_block().barriers.at(bar).parity == parity) pause_(); }
inline void cluster_sync() { attend(cluster_, threads_ * blocks_.size()); }
inline void cluster_arrive() { me_->cluster_lap = cluster_.lap, attend(cluster_, threads_ * blocks_.size(), false); }
inline void cluster_wait() { while (cluster_.lap == me_->cluster_lap) pause_(); }
inline u32& word_(Block& block, u32 at) { return element_(block, at + 2, 16), (u32&)element_(block, at, 16); }
inline u32 read_shared(u32 at) { return word_(own_block(), at); }
inline void write_shared(u32 at, u32 x) { word_(own_block(), at) = x; }
inline void send_to(u32 rank, u32 at, u32 x, u32 bar) { word_(blocks_[rank], at) = x, signal_(blocks_[rank].barriers.at(bar), 0, -4); }
inline void named_wait(u32 name, u32 threads) { attend(own_block().named[name], threads); }
inline void named_arrive(u32 name, u32 threads) { attend(own_block().named[name], threads, false); }
inline void publish_shared() {}
inline void await_previous_kernel() {}
inline void let_next_kernel_start() {}
inline void pull_into_cache(u64 from, u32 bytes) {
  if (from % 16 || bytes % 16 || !bytes) fail("a pull is not in whole vectors");
  static volatile char touched;
  touched = ((char*)from)[0] + ((char*)from)[bytes - 1];
}
inline u32 cycles() { static u32 now; return now += 100; }
inline void raise_flag(u32 at) { write_shared(at, 1); }
inline bool is_raised(u32 at) { return read_shared(at); }
inline void prefetch_map(const TensorMap&) {}
template <int> void give_registers() {}
template <int> void take_registers() {}
inline void keep_order(int) {}
inline void fence_order() {}
inline void pin(float&) {}
inline void pin(u32&) {}

inline void move_box_(Block& block, u32 tile, const TensorMap& map, std::vector<i64> at, bool in) {
  for (i64 line = 0; line < map.box[1]; ++line)
    for (i64 column = 0; column < map.box[0]; ++column) {
      i64 offset = 0;
      bool inside = true;
      for (int n = 0; n < 5; ++n) {
        i64 index = at[n] + (n == 0 ? column : n == 1 ? line : 0);
        inside &= index >= 0 && index < map.shape[n], offset += index * map.strides[n];
      }
      u32 address = tile + map.width * (line * map.box[0] + column);
      u8* held = (u8*)&element_(block, address & ~1, map.width * map.box[0]) + address % 2;
      if (in) inside ? memcpy(held, map.base + offset * map.width, map.width) : memset(held, 0, map.width);
      else if (inside) memcpy(map.base + offset * map.width, held, map.width);
    }
}
inline void land_(Block& block, u32 to, u32 bar, const TensorMap& map, std::vector<i64> at) {
  if (to % 128) failure_ = "a copy is misaligned";
  move_box_(block, to, map, at, true), signal_(block.barriers.at(bar), 0, -map.width * map.box[0] * map.box[1]);
}
inline void copy_in(u32 to, u32 bar, const TensorMap& map, int a, int b, int c = 0, int d = 0, int e = 0) { land_(own_block(), to, bar, map, {a, b, c, d, e}); }
inline void copy_in_to_pair(u32 to, u32 bar, const TensorMap& map, int a, int b, int c = 0, int d = 0, int e = 0) {
  for (Block& block : blocks_) land_(block, to, bar, map, {a, b, c, d, e});
}
inline void copy_out(u32 from, const TensorMap& map, int a, int b, int c = 0, int d = 0, int e = 0) {
  me_->copies.push_back({[=] { move_box_(own_block(), from, map, {a, b, c, d, e}, false); }});
}
inline void finish_(std::deque<Work>& queue, size_t pending) {
  for (; queue.size() > pending; queue.pop_front())
    for (auto& work : queue.front()) work();
}
template <int PENDING> void copies_have_read() { finish_(me_->copies, PENDING); }
inline void copies_have_written() { finish_(me_->copies, 0); }
inline void store_matrices(u32 to, u32 a, u32 b, u32 c, u32 d) {
  u32 pairs[] = {a, b, c, d}, lane = threadIdx.x % 32;
  for (u32 n = 0; n < 4; ++n) memcpy(&element_(own_block(), __shfl_sync(0, to, n * 8 + lane / 4) + lane % 4 * 4, 16), pairs + n, 4);
}
inline void load_neighbours(u32 from, float& a, float& b) {
  const u32 words[] = {word_(own_block(), from), word_(own_block(), from + 4)};
  memcpy(&a, words, 4), memcpy(&b, words + 1, 4);
}
inline void load_matrices(u32 from, u32& a, u32& b, u32& c, u32& d) {
  u32 *pairs[] = {&a, &b, &c, &d}, lane = threadIdx.x % 32;
  for (u32 n = 0; n < 4; ++n) *pairs[n] = word_(own_block(), __shfl_sync(0, from, n * 8 + lane / 4) + lane % 4 * 4);
}

inline float from_f16(u16 bits) { _Float16 x; memcpy(&x, &bits, 2); return x; }
inline u32 to_f16_(float x) { _Float16 half = x; u16 bits; memcpy(&bits, &half, 2); return bits; }
inline u32 to_bf16_(float x) { u32 bits; memcpy(&bits, &x, 4); return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16; }
inline u32 pack_f16(float low, float high) { return to_f16_(low) | to_f16_(high) << 16; }
inline u32 pack_bf16(float low, float high) { return to_bf16_(low) | to_bf16_(high) << 16; }
inline float power_of_two(float x) { return exp2f(x); }
inline float reciprocal(float x) { return 1 / x; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float erfinvf(float y) {  // by Newton's method, which nears it from one side
  double x = 0;
  for (int step = 0; step < 30; ++step) x -= (erf(x) - y) * exp(x * x) / M_2_SQRTPI;
  return x;
}
inline float coarse_tanh(float x) { return tanhf(x); }
inline float divide(float x, float y) { return x / y; }
inline float maximum(float x, float y) { return x != x || x > y ? x : y; }
inline float minimum(float x, float y) { return x != x || x < y ? x : y; }

inline float real_(u16 bits, bool half) { return half ? from_f16(bits) : __uint_as_float(u32(bits) << 16); }
inline u32 subtract_bf16(u32 x, u32 y) { return pack_bf16(real_(x, 0) - real_(y, 0), real_(x >> 16, 0) - real_(y >> 16, 0)); }
inline u32 subtract_f16(u32 x, u32 y) { return pack_f16(real_(x, 1) - real_(y, 1), real_(x >> 16, 1) - real_(y >> 16, 1)); }
inline void warp_product_(bool half, std::vector<float*> sums, std::vector<u64> operands) {
  u32 lane = threadIdx.x % 32;
  std::copy(operands.begin(), operands.end(), lane_(lane)), __syncwarp();
  for (u32 n = 0; n < sums.size(); ++n)
    for (u32 k = 0; k < 16; ++k) {
      u64 left = lane_(lane / 4 * 4 + k % 8 / 2)[k / 8 * 2 + n / 2], right = lane_((lane % 4 * 2 + n % 2) * 4 + k % 8 / 2)[4 + k / 8];
      *sums[n] += real_(left >> 16 * (k % 2), half) * real_(right >> 16 * (k % 2), half);
    }
  __syncwarp();
}
#define WARP_PRODUCT(kind, half) \
  inline void warp_product_##kind(float& w, float& x, float& y, float& z, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) { \
    warp_product_(half, {&w, &x, &y, &z}, {a0, a1, a2, a3, b0, b1}); \
  }
WARP_PRODUCT(bf16, false)
WARP_PRODUCT(f16, true)
inline u32 transposed(u32 x) {
  u32 lane = threadIdx.x % 32, low = __shfl_sync(0, x, lane % 4 * 8 + lane / 8), high = __shfl_sync(0, x, lane % 4 * 8 + 4 + lane / 8);
  return __byte_perm(low, high, lane / 4 % 2 ? 0x7632 : 0x5410);
}

inline void products_begin() {}
inline void products_commit() { me_->products.push_back(me_->open), me_->open.clear(); }
template <int PENDING> void products_wait() { finish_(me_->products, PENDING), attend(own_block().groups[threadIdx.x / 128], 128); }
struct Kind { u32 width; float (*value)(const u8*); };
const Kind bf16_{2, [](const u8* x) { return real_(*(u16*)x, false); }}, f16_{2, [](const u8* x) { return real_(*(u16*)x, true); }};
const Kind tf32_{4, [](const u8* x) { return __uint_as_float(*(u32*)x & ~0x1fff); }};
const Kind e5m2_{1, [](const u8* x) { return from_f16(*x << 8); }};
const Kind e4m3_{1, [](const u8* x) { return (*x & 127) == 127 ? NAN : from_f16((*x & 128) << 8 | (*x & 127) << 7) * 256; }};
inline float described_(Kind kind, u64 matrix, bool across, u32 outer, u32 k) {
  u32 start = (matrix & 0x3fff) * 16, leading = (matrix >> 16 & 0x3fff) * 16, stride = (matrix >> 32 & 0x3fff) * 16, span = 256 >> (matrix >> 62);
  u32 line = across ? k : outer, along = kind.width * (across ? outer : k);
  u32 address = start + line / 8 * stride + line % 8 * span + along / span * leading + along % span;
  return kind.value((u8*)&element_(own_block(), address & ~1, span) + address % 2);
}
// The left operand is `a`, or else the registers in `pairs`.
inline void product_(int columns, Kind kind, bool a_across, bool b_across, float* x, float* y, std::vector<const u32*> pairs, u64 a, u64 b, int add) {
  me_->open.push_back([=] {
    u32 lane = threadIdx.x % 32, depth = 32 / kind.width;
    float left[2][32];
    for (u32 n = 0; n < pairs.size(); ++n) lane_(lane)[n] = *pairs[n];
    if (pairs.size()) __syncwarp();
    for (u32 r = 0; r < 2; ++r)
      for (u32 k = 0; k < depth; ++k)
        left[r][k] = pairs.size() ? kind.value((u8*)&lane_(lane / 4 * 4 + k % 8 / 2)[k / 8 * 2 + r] + 2 * (k % 2))
                                  : described_(kind, a, a_across, threadIdx.x / 32 % 4 * 16 + lane / 4 + 8 * r, k);
    if (pairs.size()) __syncwarp();
    for (int c = 0; c < columns / 4; ++c) {
      if (!add) x[c] = y[c] = 0;
      for (u32 k = 0; k < depth; ++k) {
        float right = described_(kind, b, b_across, c / 2 * 8 + lane % 4 * 2 + c % 2, k);
        x[c] += left[0][k] * right, y[c] += left[1][k] * right;
      }
    }
  });
}

static std::function<void()> kernel_;
inline const char* launch_(u32 grid, u32 cluster, u32 threads, u32 shared_bytes) {
  gridDim.x = grid, threads_ = threads, failure_ = nullptr;
  std::vector<Thread> all(cluster * threads);
  for (u32 first = 0; first < grid; first += cluster) {
    blocks_.assign(cluster, Block{std::vector<unsigned char>(shared_bytes + 16, 0xff)}), cluster_ = {};
    for (u32 n = 0; n < all.size(); ++n) {
      Thread& t = all[n];
      t.rank = n / threads, t.number = n % threads, t.done = false, t.stack.resize(1 << 16), getcontext(&t.context);
      t.context.uc_stack = {t.stack.data(), 0, t.stack.size()}, t.context.uc_link = &scheduler_;
      makecontext(&t.context, [] { kernel_(), me_->done = true, ++progress_; }, 0);
    }
    // The first warp of each warpgroup runs as far ahead of the others as it can.
    for (bool running = true, laggards = false; running;) {
      u64 before = progress_;
      running = false;
      for (Thread& t : all) {
        running |= !t.done;
        if (t.done || (t.number % 128 >= 32 && !laggards)) continue;
        me_ = &t, threadIdx.x = t.number, blockIdx.x = first + t.rank;
        swapcontext(&scheduler_, &t.context);
        if (failure_) return failure_;
      }
      if (running && laggards && progress_ == before) return "deadlock";
      laggards = progress_ == before;
    }
  }
  return nullptr;
}
