
// What attention's backward pass calls

HELPER bool elect_one() {
  uint one = 0, lane;
  asm volatile("{.reg .pred p; elect.sync %1|p, 0xffffffff; @p mov.b32 %0, 1;}" : "+r"(one), "=r"(lane));
  return one;
}
HELPER int atomic_increment(int* p) { return atomicAdd(p, 1); }
HELPER void stmatrix(int address, const uint* m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(address), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]) : "memory");
}
HELPER void bulk_load(int to, const void* from, int bytes, int barrier) {
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :: "r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}
// Adds floats in shared memory to those in global memory. They may be overwritten after this thread's bulk_wait.
HELPER void bulk_add(float* to, int from, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2; cp.async.bulk.commit_group;"
               :: "l"(to), "r"(from), "r"(bytes) : "memory");
}
HELPER void bulk_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
