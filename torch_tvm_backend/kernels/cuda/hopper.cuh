
// Hopper: mbarriers, TMA, wgmma and thread block clusters

HELPER void mbarrier_init(int barrier, int count) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(count) : "memory"); }
HELPER void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
HELPER void mbarrier_arrive(int barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory"); }
HELPER void mbarrier_arrive_expect_tx(int barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}
#if __CUDA_ARCH__ >= 900
#define BARRIER_WAIT "try_wait"
#else
#define BARRIER_WAIT "test_wait"  // Ampere has these barriers too, but cannot suspend a thread on them
#endif
HELPER void mbarrier_wait(int barrier, int parity) {
  asm volatile("{.reg .pred done; retry: mbarrier." BARRIER_WAIT ".parity.shared::cta.b64 done, [%0], %1; @!done bra retry;}"
               :: "r"(barrier), "r"(parity) : "memory");
}
HELPER void mbarrier_arrive_remote(int barrier, int rank) {
  asm volatile("{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote];}"
               :: "r"(barrier), "r"(rank) : "memory");
}
HELPER void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
HELPER void prefetch_tensor_map(uint64_t map) { asm volatile("prefetch.tensormap [%0];" :: "l"(map) : "memory"); }
HELPER uint64_t evict_first_policy() { uint64_t p; asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(p)); return p; }
// A multicast lands at the same address in each block of the mask, and counts on that block's barrier.
// Operand 3 is that mask, or L2's policy, or a placeholder.
#define DEFINE_TMA(rank, corner, operands, ...) \
  HELPER void tma_load(int to, int barrier, uint64_t map, __VA_ARGS__) { \
    asm volatile("cp.async.bulk.tensor." #rank "d.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%2, {" corner "}], [%1];" \
                 :: "r"(to), "r"(barrier), "l"(map), "n"(0), operands : "memory"); \
  } \
  HELPER void tma_load_evict_first(int to, int barrier, uint64_t map, __VA_ARGS__) { \
    asm volatile("cp.async.bulk.tensor." #rank "d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint " \
                 "[%0], [%2, {" corner "}], [%1], %3;" :: "r"(to), "r"(barrier), "l"(map), "l"(evict_first_policy()), operands : "memory"); \
  } \
  HELPER void tma_multicast(int blocks, int to, int barrier, uint64_t map, __VA_ARGS__) { \
    asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster " \
                 "[%0], [%2, {" corner "}], [%1], %3;" :: "r"(to), "r"(barrier), "l"(map), "h"((ushort)blocks), operands : "memory"); \
  }
#define LIST(...) __VA_ARGS__
DEFINE_TMA(2, "%4, %5", LIST("r"(a), "r"(b)), int a, int b)
DEFINE_TMA(3, "%4, %5, %6", LIST("r"(a), "r"(b), "r"(c)), int a, int b, int c)
DEFINE_TMA(4, "%4, %5, %6, %7", LIST("r"(a), "r"(b), "r"(c), "r"(d)), int a, int b, int c, int d)
DEFINE_TMA(5, "%4, %5, %6, %7, %8", LIST("r"(a), "r"(b), "r"(c), "r"(d), "r"(e)), int a, int b, int c, int d, int e)
// The wgmma_<type>_<columns> functions themselves are written by nvrtc.py.
HELPER void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HELPER void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending> HELPER void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(pending) : "memory"); }
HELPER void fence_operand(float* accumulator) { asm volatile("" : "+f"(*accumulator) :: "memory"); }  // no use may move across
HELPER void fence_operand(int* accumulator) { asm volatile("" : "+r"(*accumulator) :: "memory"); }
template <int count> HELPER void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(count)); }
template <int count> HELPER void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(count)); }
HELPER void sync_cluster() { asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory"); }
HELPER void load_remote(float* v, int address, int rank) {
  asm volatile("{.reg .b32 remote; mapa.shared::cluster.u32 remote, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote];}"
               : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3]) : "r"(address), "r"(rank) : "memory");
}
HELPER void load_remote(int* v, int address, int rank) { load_remote((float*)v, address, rank); }
