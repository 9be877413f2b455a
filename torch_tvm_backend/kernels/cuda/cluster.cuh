
// Hopper's thread block clusters

HELPER void mbarrier_arrive_remote(int barrier, int rank) {
  asm volatile("{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote];}"
               :: "r"(barrier), "r"(rank) : "memory");
}
HELPER void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
// TMA multicast: the box lands at the same address in each block of the mask, and counts on that block's barrier.
#define MULTICAST_BOX(rank) "cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
#define MULTICAST_OPERANDS "r"(to), "r"(barrier), "l"(map), "h"((ushort)blocks), "r"(a), "r"(b)
HELPER void tma_multicast(int blocks, int to, int barrier, uint64_t map, int a, int b) {
  asm volatile(MULTICAST_BOX(2) "[%0], [%2, {%4, %5}], [%1], %3;" :: MULTICAST_OPERANDS : "memory");
}
HELPER void tma_multicast(int blocks, int to, int barrier, uint64_t map, int a, int b, int c) {
  asm volatile(MULTICAST_BOX(3) "[%0], [%2, {%4, %5, %6}], [%1], %3;" :: MULTICAST_OPERANDS, "r"(c) : "memory");
}
HELPER void tma_multicast(int blocks, int to, int barrier, uint64_t map, int a, int b, int c, int d) {
  asm volatile(MULTICAST_BOX(4) "[%0], [%2, {%4, %5, %6, %7}], [%1], %3;" :: MULTICAST_OPERANDS, "r"(c), "r"(d) : "memory");
}
HELPER void tma_multicast(int blocks, int to, int barrier, uint64_t map, int a, int b, int c, int d, int e) {
  asm volatile(MULTICAST_BOX(5) "[%0], [%2, {%4, %5, %6, %7, %8}], [%1], %3;" :: MULTICAST_OPERANDS, "r"(c), "r"(d), "r"(e) : "memory");
}
HELPER void load_remote(int* v, int address, int rank) { load_remote((float*)v, address, rank); }
