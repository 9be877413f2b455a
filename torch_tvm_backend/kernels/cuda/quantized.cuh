
// 8-bit numbers. pair_<type> rounds two floats into the low 16 bits of a word, and halves_<type> widens those to float16.

#if __CUDA_ARCH__ >= 890
HELPER uint pair_float8_e4m3fn(float l, float h) { ushort w; asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(w) : "f"(h), "f"(l)); return w; }
HELPER uint pair_float8_e5m2(float l, float h) {  // the instruction saturates, and the next code is infinity
  ushort w;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(w) : "f"(h), "f"(l));
  return w + (fabsf(l) >= 61440.f) + ((fabsf(h) >= 61440.f) << 8);
}
HELPER uint halves_float8_e4m3fn(uint w) { uint h; asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(h) : "h"((ushort)w)); return h; }
#else
template <int mantissa, int overflow> HELPER uint to_float8(float f) {
  const int bias = (64 >> mantissa) - 1, dropped = 23 - mantissa, anchor = 128 - bias + dropped << 23;
  int size = __float_as_uint(f) & 0x7fffffff;
  int normal = (uint)(size - (127 - bias << 23) + (1 << dropped - 1) - 1 + (size >> dropped & 1)) >> dropped;
  int subnormal = __float_as_uint(fabsf(f) + __uint_as_float(anchor)) - anchor;  // the addition does the rounding
  return (f != f ? 0x7f : size < 128 - bias << 23 ? subnormal : min(normal, overflow)) | __float_as_uint(f) >> 24 & 0x80;
}
HELPER uint pair_float8_e4m3fn(float l, float h) { return to_float8<3, 0x7e>(l) | to_float8<3, 0x7e>(h) << 8; }
HELPER uint pair_float8_e5m2(float l, float h) { return to_float8<2, 0x7c>(l) | to_float8<2, 0x7c>(h) << 8; }
HELPER float widen_e4m3(uint b) { return (b & 0x7f) == 0x7f ? CUDART_NAN_F : low_float16((b & 0x7f) << 7 | (b & 0x80) << 8) * 256.f; }
HELPER uint halves_float8_e4m3fn(uint w) { return pair_float16(widen_e4m3(w), widen_e4m3(w >> 8)); }
#endif
HELPER uint halves_float8_e5m2(uint w) { return (w & 0xff) << 8 | (w & 0xff00) << 16; }

// The lowest byte of each of four words, as one word.
HELPER uint pack_bytes(uint a, uint b, uint c, uint d) { return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410); }
#define DEFINE_SATURATE(name, type) \
  HELPER uint name(float a, float b, float c, float d) { \
    uint w; \
    asm("{.reg .s32 a, b, c, d; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2; cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4;" \
        "cvt.pack.sat." type ".s32.b32 %0, d, c, 0; cvt.pack.sat." type ".s32.b32 %0, b, a, %0;}" \
        : "=r"(w) : "f"(a), "f"(b), "f"(c), "f"(d)); \
    return w; \
  }
DEFINE_SATURATE(saturate_to_int8, "s8")
DEFINE_SATURATE(saturate_to_uint8, "u8")
