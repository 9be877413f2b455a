// quantized.cuh's numbers for the CPU. Rounding searches the type's values, so it shares no logic with the kernels'.
#pragma once
static float decode_float8(uint code, int mantissa) {
  int bias = (64 >> mantissa) - 1, exponent = (code & 0x7f) >> mantissa, fraction = code & (1 << mantissa) - 1;
  float size = exponent ? ldexpf((1 << mantissa) + fraction, exponent - bias - mantissa) : ldexpf(fraction, 1 - bias - mantissa);
  return code & 0x80 ? -size : size;
}
static uint encode_float8(float f, int mantissa, uint last) {
  if (f != f) return 0x7f;
  uint code = 0;
  for (; code < last; code++) {
    float middle = (decode_float8(code, mantissa) + decode_float8(code + 1, mantissa)) / 2;
    if (fabsf(f) < middle || fabsf(f) == middle && code % 2 == 0) break;
  }
  return code | signbit(f) << 7;
}
static float widen_e4m3(uint b) { return (b & 0x7f) == 0x7f ? NAN : decode_float8(b, 3); }
static float widen_e5m2(uint b) { return low_float16(b << 8); }
static uint pair_float8_e4m3fn(float l, float h) { return encode_float8(l, 3, 0x7e) | encode_float8(h, 3, 0x7e) << 8; }
static uint pair_float8_e5m2(float l, float h) { return encode_float8(l, 2, 0x7c) | encode_float8(h, 2, 0x7c) << 8; }
static uint halves_float8_e4m3fn(uint w) { return pair_float16(widen_e4m3(w), widen_e4m3(w >> 8)); }
static uint halves_float8_e5m2(uint w) { return pair_float16(widen_e5m2(w), widen_e5m2(w >> 8)); }
static uint pack_bytes(uint a, uint b, uint c, uint d) { return a & 255 | (b & 255) << 8 | (c & 255) << 16 | d << 24; }
template <int low> static uint saturate(float a, float b, float c, float d) {
  auto byte = [](float f) { return f != f ? 0 : (int)nearbyintf(fminf(fmaxf(f, low), low + 255)); };
  return pack_bytes(byte(a), byte(b), byte(c), byte(d));
}
#define saturate_to_int8 saturate<-128>
#define saturate_to_uint8 saturate<0>

// The 8-bit instructions of ir/dtypes.py follow the wider types' in this list.
enum Type {
  float16, bfloat16, float32, int8, uint8_by_int8, float8_e4m3fn, float8_e4m3fn_by_float8_e5m2, float8_e5m2_by_float8_e4m3fn
};
static float byte_products(Type type, uint a, uint b) {
  static float e4m3[256], e5m2[256];
  for (int code = e4m3[1] ? 256 : 0; code < 256; code++) e4m3[code] = widen_e4m3(code), e5m2[code] = widen_e5m2(code);
  float *left = type == float8_e5m2_by_float8_e4m3fn ? e5m2 : e4m3, *right = type == float8_e4m3fn_by_float8_e5m2 ? e5m2 : e4m3, sum = 0;
  for (int n = 0; n < 4; n++, a >>= 8, b >>= 8)
    sum += type == int8 ? (int8_t)a * (int8_t)b : type == uint8_by_int8 ? (uint8_t)a * (int8_t)b : left[a & 255] * right[b & 255];
  return sum;
}
#define mma_int8 mma<int8>
#define mma_uint8_by_int8 mma<uint8_by_int8>
#define mma_float8_e4m3fn mma<float8_e4m3fn>
#define mma_float8_e4m3fn_by_float8_e5m2 mma<float8_e4m3fn_by_float8_e5m2>
#define mma_float8_e5m2_by_float8_e4m3fn mma<float8_e5m2_by_float8_e4m3fn>
static void fence_operand(int*) {}
