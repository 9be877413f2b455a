// streaming.cuh for the CPU.

static uint64_t global_address(const void* p) { return (uint64_t)p; }
static uint64_t evict_first_policy() { return 0; }
static void cp_async_16(int to, uint64_t from) { start_copy(fiber->copies, to, accessed((void*)from), 16); }
static void prefetch_bulk(uint64_t from, int bytes) { require(from % 16 == 0 && bytes > 0 && bytes % 16 == 0, "bad bulk copy"); }
static void cp_async_bulk(int to, uint64_t from, int bytes, int barrier, uint64_t) {
  prefetch_bulk(from, bytes);
  Queue& queue = barrier_at(barrier).copies;
  start_copy(queue, to, accessed((void*)from), bytes), progress++;
  defer(queue, [=] { update(barrier, 0, -bytes); });
}
static void cp_async_mbarrier_arrive(int barrier) {
  Queue& queue = barrier_at(barrier).copies;
  while (fiber->copies.first) append(queue, pop(fiber->copies));
  defer(queue, [=] { mbarrier_arrive(barrier); });
  fiber->owes_arrival = true, progress++;
}
// Copies that a barrier counts on are still held back until the wait for that barrier.
static void cp_async_wait_all() { cp_async_commit(), cp_async_wait<0>(), fiber->owes_arrival = false; }

static uint int8_pair_bfloat16(uint w, int pair) { return pair_bfloat16((int8_t)(w >> 16 * pair), (int8_t)(w >> 16 * pair + 8)); }
static uint int8_pair_float16(uint w, int pair) { return pair_float16((int8_t)(w >> 16 * pair), (int8_t)(w >> 16 * pair + 8)); }
static uint int4_pair_bfloat16(uint w, int pair, uint group) {
  auto widened = [&](int shift) { return ((int)(w >> shift & 15) - 8) * low_bfloat16(group) + high_bfloat16(group); };
  return pair_bfloat16(widened(4 * pair), widened(4 * pair + 16));
}
