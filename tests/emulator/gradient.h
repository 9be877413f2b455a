// gradient.cuh for the CPU.
static bool elect_one() { return threadIdx.x % 32 == 0; }
static int atomic_increment(int* p) { return accessed(p), (*p)++; }
static void stmatrix(int address, const uint* words) {
  int lane = threadIdx.x % 32;
  of_lane(lane)[0] = (uint64_t)shared_at(address, 16);
  sync_warp();
  for (int m = 0; m < 4; m++) ((uint*)of_lane(m * 8 + lane / 4)[0])[lane % 4] = words[m];
  sync_warp();
}
static void bulk_load(int to, const void* from, int bytes, int barrier) {
  require(bytes > 0 && bytes % 16 == 0, "bad bulk copy");
  Queue& queue = barrier_at(barrier).copies;
  start_copy(queue, to, accessed(from), bytes), progress++;
  defer(queue, [=] { update(barrier, 0, -bytes); });
}
static void bulk_add(float* to, int from, int bytes) {
  require((uintptr_t)accessed(to) % 16 == 0 && from % 16 == 0 && bytes % 16 == 0, "bad bulk copy");
  defer(fiber->copies, [=] { for (int n = 0; n < bytes / 4; n++) to[n] += *(float*)shared_at(from + n * 4, 4); });
  fiber->owes_arrival = true;
}
static void bulk_wait() { cp_async_commit(), cp_async_wait<0>(), fiber->owes_arrival = false; }
