
// Sorting: votes within a warp, and histograms in shared memory

HELPER uint lower_lanes() { uint mask; asm("mov.u32 %0, %%lanemask_lt;" : "=r"(mask)); return mask; }
HELPER void shared_increment(int* counter) { atomicAdd(counter, 1); }
// The lanes that hold the same digit. A vote for each bit takes less time than match.any does on distinct digits.
HELPER uint matching_lanes(int digit, int bits) {
  uint lanes = ~0u;
  if (__all_sync(lanes, digit == warp_uniform(digit))) return lanes;  // as in a row that is mostly masked
#pragma unroll
  for (int bit = 0; bit < bits; bit++) {
    uint alike;
    asm volatile("{.reg .pred set; setp.ne.u32 set, %1, 0; vote.sync.ballot.b32 %0, set, 0xffffffff; @!set not.b32 %0, %0;}"
                 : "=r"(alike) : "r"(digit & 1 << bit));
    lanes &= alike;
  }
  return lanes;
}
#if __CUDA_ARCH__ >= 800
HELPER uint warp_min(uint word) { return __reduce_min_sync(0xffffffffu, word); }
#else
HELPER uint warp_min(uint word) {
  for (int distance = 1; distance < 32; distance *= 2) word = min(word, shuffle_xor(word, distance));
  return word;
}
#endif
