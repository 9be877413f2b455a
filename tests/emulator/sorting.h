// sorting.cuh for the CPU.
template <typename Visit> static void each_lane(uint word, Visit visit) {
  block->lanes[threadIdx.x][0] = word;
  sync_warp();
  for (int lane = 0; lane < 32; lane++) visit(lane, (uint)of_lane(lane)[0]);
  sync_warp();
}
static uint matching_lanes(int digit, int bits) {
  uint lanes = 0;
  each_lane(digit, [&](int lane, uint other) { lanes |= uint((other ^ digit) % (1 << bits) == 0) << lane; });
  return lanes;
}
static uint warp_min(uint word) {
  each_lane(word, [&](int, uint other) { word = min(word, other); });
  return word;
}
static uint lower_lanes() { return (1u << threadIdx.x % 32) - 1; }
static void shared_increment(int* counter) { ++*(int*)shared_at(shared_address(counter), 4); }
