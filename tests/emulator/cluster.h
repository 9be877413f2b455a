// cluster.cuh for the CPU.
template <typename Work> static void in_peer(int rank, Work work) {
  Block* own = block;
  block = peer(rank);
  work();
  block = own;
}
static void arrive_at_peer(int barrier, int rank) { in_peer(rank, [&] { arrive(barrier); }); }
static void publish_barriers() {}
template <typename... Int> static void multicast_box(int mask, int to, int barrier, uint64_t map, Int... coordinates) {
  for (int rank = 0; mask >> rank; rank++)
    if (mask >> rank & 1) in_peer(rank, [&] { load_box(to, barrier, map, coordinates...); });
}
static void load_from_peer(int* v, int address, int rank) { load_from_peer((float*)v, address, rank); }
