// What the attention kernels call beyond device.cuh.

HELPER uint ballot(bool condition) { return __ballot_sync(0xffffffffu, condition); }
HELPER float shuffle_from(float value, int lane) { return __shfl_sync(0xffffffffu, value, lane); }
HELPER uint low_halves(uint a, uint b) { return __byte_perm(a, b, 0x5410); }
HELPER uint high_halves(uint a, uint b) { return __byte_perm(a, b, 0x7632); }
HELPER float tanh_approxf(float x) { asm("tanh.approx.f32 %0, %0;" : "+f"(x)); return x; }
// A value that an earlier kernel may still be writing, good for a hint only. It leaves no stale line in L1.
HELPER uint load_relaxed(const ushort* p) { ushort v; asm volatile("ld.relaxed.gpu.global.u16 %0, [%1];" : "=h"(v) : "l"(p)); return v; }

// Distributed shared memory

// The two halves of a cluster barrier, without the cost of a memory fence.
HELPER void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
HELPER void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
// 16 bytes into the shared memory of the cluster's block `rank`, counted on that block's barrier.
HELPER void store_remote_async(int address, int barrier, int rank, float a, float b, float c, float d) {
  asm volatile("{.reg .b32 to, counter; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 counter, %1, %2;"
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [counter];}"
               :: "r"(address), "r"(barrier), "r"(rank), "f"(a), "f"(b), "f"(c), "f"(d) : "memory");
}

// Warpgroups that take turns at the tensor cores. Barriers 0 and 1 are device.cuh's.

HELPER void pingpong_wait(int group) { asm volatile("bar.sync %0, 256;" :: "r"(group + 2) : "memory"); }
HELPER void pingpong_arrive(int group) { asm volatile("bar.arrive %0, 256;" :: "r"(group + 2) : "memory"); }
HELPER void fence_operand(uint* operand) { asm volatile("" : "+r"(*operand) :: "memory"); }

// Four floats as one word of a float8 operand. Joined in this way, two conversions need no instruction between them.
#if __CUDA_ARCH__ >= 890
HELPER uint four_e4m3(float a, float b, float c, float d) {
  uint w;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "mov.b32 %0, {low, high};}" : "=r"(w) : "f"(a), "f"(b), "f"(c), "f"(d));
  return w;
}
#endif
