// epilogue.cuh for the CPU.
static float times_logisticf(float factor, float x) { return factor / (expf(-x) + 1); }
static float one_plus_erff(float x) { return erfcf(-x); }
static void prefetch_to_l1(const void*) {}
static float quotientf(float a, float b) { return a / b; }
static float widen_bytef(int b) { return b; }
static float geluf(float x) { return x * erfcf(-x * 0.70710678f) / 2; }
static void sync_team(int team, int count) { pass(block->named[team + 1], count); }
static void store_if(bool wanted, void* to, uint a, uint b, uint c, uint d) { if (wanted) *(uint4*)accessed(to) = {a, b, c, d}; }
