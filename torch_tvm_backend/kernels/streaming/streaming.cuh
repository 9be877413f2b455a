
// Streaming weights

HELPER uint64_t global_address(const void* p) { return (uint64_t)p; }
// A weight is read once, and should not push activations and code out of L2.
// With shared::cluster as its destination, a bulk copy compiles to a call into the driver on sm_120.
HELPER void cp_async_bulk(int to, uint64_t from, int bytes, int barrier, uint64_t policy) {
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               :: "r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy) : "memory");
}
HELPER void prefetch_bulk(uint64_t from, int bytes) { asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(from), "r"(bytes)); }
HELPER void cp_async_16(int to, uint64_t from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" :: "r"(to), "l"(from) : "memory");
}
// One of the barrier's expected arrivals, made when this thread's copies so far have landed.
HELPER void cp_async_mbarrier_arrive(int barrier) { asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(barrier) : "memory"); }
HELPER void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Integers become pairs of 16-bit floats by being placed in the mantissa of a power of two, which is then subtracted.
HELPER uint masked_or(uint w, uint mask, uint bits) { uint r; asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(r) : "r"(w), "r"(mask), "r"(bits)); return r; }
HELPER uint fma_bfloat16(uint a, uint b, uint c) { uint r; asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(r) : "r"(a), "r"(b), "r"(c)); return r; }
HELPER uint int8_pair_bfloat16(uint w, int pair) {  // (128 + the low 7 bits) - (128 or 256, by the sign bit)
  uint bytes = __byte_perm(w, 0, pair ? 0x4342 : 0x4140);
  return fma_bfloat16(masked_or(bytes, 0x007f007f, 0x43004300), 0x3f803f80, masked_or(bytes, 0x00800080, 0xc300c300));
}
HELPER uint int8_pair_float16(uint w, int pair) {
  uint r;
  asm("sub.f16x2 %0, %1, %2;" : "=r"(r) : "r"(__byte_perm(w ^ 0x80808080, 0x64, pair ? 0x4342 : 0x4140)), "r"(0x64806480));
  return r;
}
// `group` holds a scale in its low half and an offset in its high half.
HELPER uint int4_pair_bfloat16(uint w, int pair, uint group) {
  uint centred = fma_bfloat16(masked_or(w >> 4 * pair, 0x000f000f, 0x43004300), 0x3f803f80, 0xc308c308);
  return fma_bfloat16(centred, __byte_perm(group, 0, 0x1010), __byte_perm(group, 0, 0x3232));
}
