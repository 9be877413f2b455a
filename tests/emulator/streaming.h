// streaming.cuh for the CPU. Copies land at once.

static uint64_t global_address(const void* p) { return (uint64_t)p; }
static uint64_t evict_first_policy() { return 0; }
static void stream_16_bytes(int to, uint64_t from) {
  require(from % 16 == 0, "unaligned copy");
  memcpy(shared_at(to, 16), (void*)from, 16);
}
static void prefetch_bulk(uint64_t from, int bytes) { require(from % 16 == 0 && bytes > 0 && bytes % 16 == 0, "bad bulk copy"); }
static void stream_bulk(int to, uint64_t from, int bytes, int barrier, uint64_t) {
  prefetch_bulk(from, bytes);
  for (int n = 0; n < bytes; n += 16) stream_16_bytes(to + n, from + n);
  update(barrier, 0, -bytes);
}
static void arrive_after_copies(int barrier) { arrive(barrier); }
static void await_all_copies() {}

static uint int8_pair_bfloat16(uint w, int pair) { return pair_bfloat16((int8_t)(w >> 16 * pair), (int8_t)(w >> 16 * pair + 8)); }
static uint int8_pair_float16(uint w, int pair) { return pair_float16((int8_t)(w >> 16 * pair), (int8_t)(w >> 16 * pair + 8)); }
static uint int4_pair_bfloat16(uint w, int pair, uint group) {
  auto widened = [&](int shift) { return ((int)(w >> shift & 15) - 8) * low_bfloat16(group) + high_bfloat16(group); };
  return pair_bfloat16(widened(4 * pair), widened(4 * pair + 16));
}
