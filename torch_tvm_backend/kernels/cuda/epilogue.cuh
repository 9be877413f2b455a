
// What epilogues call

HELPER float rcp_ftz(float x) { float f; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(f) : "f"(x)); return f; }
HELPER float times_logisticf(float factor, float x) { return factor * rcp_ftz(exp2_ftz(x * -1.44269504f) + 1); }
// erfc(t) is 2 to the power of a falling polynomial, within 6e-7 (a minimax fit).
HELPER float one_plus_erff(float x) {
  float t = fabsf(x), p = fmaf(fmaf(fmaf(fmaf(-0.00294410655f, t, 0.0295898722f), t, -0.148665445f), t, -0.918509439f), t, -1.627889f);
  float tail = exp2_ftz(p * t);
  return x < 0 ? tail : 2 - tail;
}
HELPER float geluf(float x) {  // the same polynomial, with GELU's two factors folded in
  float t = fabsf(x), p = fmaf(fmaf(fmaf(fmaf(-0.000520449427f, t, 0.00739746805f), t, -0.0525611721f), t, -0.45925472f), t, -1.15109135f);
  float tail = exp2_ftz(fmaf(p, t, -1));
  return x * (x < 0 ? tail : 1 - tail);
}
HELPER void prefetch_to_l1(const void* p) { asm volatile("prefetch.global.L1 [%0];" :: "l"(p)); }
// Within two units in the last place, over the whole range. Quotients with one divisor share its reciprocal.
HELPER float quotientf(float a, float b) { float f; asm("div.full.f32 %0, %1, %2;" : "=f"(f) : "f"(a), "f"(b)); return f; }
// A byte in the mantissa of 2^23, which spares the slow conversion unit.
HELPER float widen_bytef(uchar b) { return __uint_as_float(0x4b000000u | b) - 8388608.f; }
HELPER float widen_bytef(signed char b) { return __uint_as_float(0x4b000080u ^ (uchar)b) - 8388736.f; }
HELPER void sync_team(int team, int threads) { asm volatile("bar.sync %0, %1;" :: "r"(team + 1), "r"(threads) : "memory"); }
HELPER void store_if(bool wanted, void* to, uint a, uint b, uint c, uint d) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5};}"
               :: "r"((int)wanted), "l"(to), "r"(a), "r"(b), "r"(c), "r"(d));
}
