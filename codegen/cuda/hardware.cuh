// Hopper's instructions, one to a function.
using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
struct alignas(64) TensorMap { u64 opaque[16]; };
#define DEVICE __device__ __forceinline__
#define KERNEL(threads, resident) extern "C" __global__ void __launch_bounds__(threads, resident)
#define CLUSTER(blocks) __cluster_dims__(blocks, 1, 1)
#define MAP const __grid_constant__ TensorMap
#define ORDERED(...) asm volatile(__VA_ARGS__ : "memory")

DEVICE u32 shared_start() { extern __shared__ char shared[]; return __cvta_generic_to_shared(shared); }
DEVICE void barrier_init(u32 bar, u32 count) { ORDERED("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(bar), "r"(count)); }
DEVICE void barrier_expect(u32 bar, u32 bytes) { ORDERED("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(bar), "r"(bytes)); }
DEVICE void barrier_arrive(u32 bar) { ORDERED("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(bar)); }
DEVICE void barrier_arrive_at(u32 bar, u32 rank) {
  ORDERED("{ .reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far]; }" ::"r"(bar), "r"(rank));
}
DEVICE void barrier_wait(u32 bar, u32 parity) {
#ifdef BOUNDED_WAITS
  u32 done = 0;
  for (i64 began = clock64(); !done;) {
    ORDERED("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }" : "=r"(done) : "r"(bar), "r"(parity));
    if (clock64() - began > 4000000000ll) __trap();
  }
#else
  ORDERED("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }" ::"r"(bar), "r"(parity));
#endif
}
DEVICE void publish_shared() { ORDERED("fence.proxy.async.shared::cta;" ::); }
DEVICE void cluster_sync() { ORDERED("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::); }
DEVICE void cluster_arrive() { ORDERED("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::); }
DEVICE void cluster_wait() { ORDERED("barrier.cluster.wait;" ::); }
DEVICE u32 read_shared(u32 at) { u32 x; ORDERED("ld.shared.b32 %0, [%1];" : "=r"(x) : "r"(at)); return x; }
DEVICE void write_shared(u32 at, u32 x) { ORDERED("st.shared.b32 [%0], %1;" ::"r"(at), "r"(x)); }
DEVICE void send_to(u32 rank, u32 at, u32 x, u32 bar) {
  ORDERED("{ .reg .b32 far, flag; mapa.shared::cluster.u32 far, %0, %1; mapa.shared::cluster.u32 flag, %3, %1;"
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [far], %2, [flag]; }" ::"r"(at), "r"(rank), "r"(x), "r"(bar));
}
DEVICE void named_wait(u32 name, u32 threads) { ORDERED("bar.sync %0, %1;" ::"r"(name), "r"(threads)); }
DEVICE void named_arrive(u32 name, u32 threads) { ORDERED("bar.arrive %0, %1;" ::"r"(name), "r"(threads)); }
template <int COUNT> DEVICE void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
// All before this wait overlaps the stream's previous kernel.
DEVICE void await_previous_kernel() { ORDERED("griddepcontrol.wait;" ::); }
DEVICE void let_next_kernel_start() { ORDERED("griddepcontrol.launch_dependents;" ::); }
DEVICE void pull_into_cache(u64 from, u32 bytes) { ORDERED("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes)); }
DEVICE u32 cycles() { return clock(); }
DEVICE void raise_flag(u32 at) { ORDERED("st.volatile.shared.b32 [%0], 1;" ::"r"(at)); }
DEVICE bool is_raised(u32 at) { u32 x; ORDERED("ld.volatile.shared.b32 %0, [%1];" : "=r"(x) : "r"(at)); return x; }

// Sixteen bytes that are read once, and whose neighbours are soon read too.
DEVICE void stream_in(u32* x, const void* from) {
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "l"(from));
}

// The copy engine. Every map has five dimensions, the fastest first.
DEVICE void prefetch_map(const TensorMap& map) { ORDERED("prefetch.tensormap [%0];" ::"l"(&map)); }
#define COPY_IN "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define BOX "l"(&map), "r"(a), "r"(b), "r"(c), "r"(d), "r"(e)
DEVICE void copy_in(u32 to, u32 bar, const TensorMap& map, int a, int b, int c = 0, int d = 0, int e = 0) {
  ORDERED(COPY_IN " [%6], [%0, {%1, %2, %3, %4, %5}], [%7];" ::BOX, "r"(to), "r"(bar));
}
DEVICE void copy_in_to_pair(u32 to, u32 bar, const TensorMap& map, int a, int b, int c = 0, int d = 0, int e = 0) {
  ORDERED(COPY_IN ".multicast::cluster [%6], [%0, {%1, %2, %3, %4, %5}], [%7], %8;" ::BOX, "r"(to), "r"(bar), "h"(u16(3)));
}
DEVICE void copy_out(u32 from, const TensorMap& map, int a, int b, int c = 0, int d = 0, int e = 0) {
  ORDERED("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6]; cp.async.bulk.commit_group;" ::BOX, "r"(from));
}
template <int PENDING> DEVICE void copies_have_read() { ORDERED("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING)); }
DEVICE void copies_have_written() { ORDERED("cp.async.bulk.wait_group 0;" ::); }
DEVICE void store_matrices(u32 to, u32 a, u32 b, u32 c, u32 d) {
  ORDERED("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(a), "r"(b), "r"(c), "r"(d));
}
DEVICE void load_neighbours(u32 from, float& a, float& b) {
  ORDERED("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(a), "=f"(b) : "r"(from));
}
DEVICE void load_matrices(u32 from, u32& a, u32& b, u32& c, u32& d) {
  ORDERED("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(from));
}

DEVICE void products_begin() { ORDERED("wgmma.fence.sync.aligned;" ::); }
DEVICE void products_commit() { ORDERED("wgmma.commit_group.sync.aligned;" ::); }
template <int PENDING> DEVICE void products_wait() { ORDERED("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING)); }
// The assembler moves no wait across a loop. This one never repeats, since a grid has blocks.
DEVICE void keep_order(int blocks) { ORDERED("{ .reg .pred p; setp.ge.s32 p, %0, 0; AGAIN: @p bra.uni ON; nanosleep.u32 0; bra.uni AGAIN; ON: }" ::"r"(blocks)); }
// Nor does it move anything across this signal to a profiler, which is one instruction.
DEVICE void fence_order() { asm volatile("pmevent 0;"); }
DEVICE void pin(float& x) { ORDERED("" : "+f"(x) :); }
DEVICE void pin(u32& x) { ORDERED("" : "+r"(x) :); }

// One warp's product: 16 lines by 8, 16 deep.
#define WARP_PRODUCT(kind) \
  DEVICE void warp_product_##kind(float& w, float& x, float& y, float& z, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." #kind "." #kind ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(w), "+f"(x), "+f"(y), "+f"(z) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1)); \
  }
WARP_PRODUCT(bf16)
WARP_PRODUCT(f16)
DEVICE u32 transposed(u32 x) { asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(x)); return x; }

DEVICE u32 masked_onto(u32 x, u32 mask, u32 onto) { asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(onto)); return x; }
DEVICE u32 subtract_bf16(u32 x, u32 y) { asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y)); return x; }
DEVICE u32 subtract_f16(u32 x, u32 y) { asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y)); return x; }
#define UNARY(name, instruction) DEVICE float name(float x) { asm(instruction " %0, %0;" : "+f"(x)); return x; }
#define BINARY(name, instruction) DEVICE float name(float x, float y) { asm(instruction " %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }
UNARY(power_of_two, "ex2.approx.ftz.f32")
UNARY(reciprocal, "rcp.approx.ftz.f32")
UNARY(coarse_tanh, "tanh.approx.f32")
BINARY(maximum, "max.NaN.f32")
BINARY(minimum, "min.NaN.f32")
BINARY(divide, "div.full.f32")
DEVICE u32 pack_bf16(float low, float high) { u32 r; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low)); return r; }
DEVICE u32 pack_f16(float low, float high) { u32 r; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low)); return r; }
DEVICE float from_f16(u16 bits) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
