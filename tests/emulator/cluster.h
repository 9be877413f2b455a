// The cluster operations of hopper.cuh, for the CPU.
template <typename Work> static void in_peer(int rank, Work work) {
  Block* own = block;
  block = peer(rank);
  work();
  block = own;
}
static void mbarrier_arrive_remote(int barrier, int rank) { in_peer(rank, [&] { mbarrier_arrive(barrier); }); }
static void fence_mbarrier_init() {}
template <typename... Int> static void tma_multicast(int mask, int to, int barrier, uint64_t map, Int... coordinates) {
  for (int rank = 0; mask >> rank; rank++)
    if (mask >> rank & 1) in_peer(rank, [&] { tma_load(to, barrier, map, coordinates...); });
}
static void load_remote(int* v, int address, int rank) { load_remote((float*)v, address, rank); }
template <typename... Operand> static void tma_load_evict_first(Operand... operands) { tma_load(operands...); }
