// What generated kernels call. It replaces TVM's preamble and includes nothing, so that NVRTC needs no headers.
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef long long int64_t;
typedef unsigned long long uint64_t;
struct alignas(64) CUtensorMap { uint64_t opaque[16]; };
#define CUDART_INF_F __int_as_float(0x7f800000)
#define CUDART_NAN_F __int_as_float(0x7fffffff)
#define HELPER static __device__ __forceinline__

// Numbers

HELPER float low_float16(uint w) { float f; asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, l;}" : "=f"(f) : "r"(w)); return f; }
HELPER float high_float16(uint w) { float f; asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, h;}" : "=f"(f) : "r"(w)); return f; }
HELPER float low_bfloat16(uint w) { return __uint_as_float(w << 16); }
HELPER float high_bfloat16(uint w) { return __uint_as_float(w & 0xffff0000u); }
HELPER ushort to_float16(float f) { ushort h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h; }
HELPER uint opaque(uint w) { asm("" : "+r"(w)); return w; }
HELPER float exp2_ftz(float x) { float f; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(f) : "f"(x)); return f; }
HELPER float exp_ftz(float x) { float f; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(f) : "f"(x * 1.44269504f)); return f; }
#if __CUDA_ARCH__ >= 800
HELPER ushort to_bfloat16(float f) { ushort h; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h; }
HELPER uint pair_float16(float l, float h) { uint w; asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(w) : "f"(h), "f"(l)); return w; }
HELPER uint pair_bfloat16(float l, float h) { uint w; asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(w) : "f"(h), "f"(l)); return w; }
HELPER uint to_tf32(float f) { uint w; asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(w) : "f"(f)); return w; }
// What truncation to TF32 drops. It is never 0 unless f is, so that its product with infinity is not NaN.
HELPER float tf32_tailf(float f) {
  float rest = f - __uint_as_float(__float_as_uint(f) & ~0x1fffu);
  return rest == rest ? __uint_as_float(to_tf32(fmaf(f, 0x1p-40f, rest))) : f;
}
HELPER float max_or_nan(float a, float b) { float f; asm("max.NaN.f32 %0, %1, %2;" : "=f"(f) : "f"(a), "f"(b)); return f; }
HELPER float min_or_nan(float a, float b) { float f; asm("min.NaN.f32 %0, %1, %2;" : "=f"(f) : "f"(a), "f"(b)); return f; }
HELPER uint max_pairs_float16(uint a, uint b) { uint w; asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(w) : "r"(a), "r"(b)); return w; }
HELPER uint max_pairs_bfloat16(uint a, uint b) { uint w; asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(w) : "r"(a), "r"(b)); return w; }
#else
HELPER ushort to_bfloat16(float f) { uint w = __float_as_uint(f); return f != f ? 0x7fc0 : (w + 0x7fff + (w >> 16 & 1)) >> 16; }
HELPER uint pair_float16(float l, float h) { return to_float16(l) | (uint)to_float16(h) << 16; }
HELPER uint pair_bfloat16(float l, float h) { return to_bfloat16(l) | (uint)to_bfloat16(h) << 16; }
HELPER float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
HELPER float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }
HELPER uint max_pairs_float16(uint a, uint b) { return pair_float16(max_or_nan(low_float16(a), low_float16(b)), max_or_nan(high_float16(a), high_float16(b))); }
HELPER uint max_pairs_bfloat16(uint a, uint b) { return pair_bfloat16(max_or_nan(low_bfloat16(a), low_bfloat16(b)), max_or_nan(high_bfloat16(a), high_bfloat16(b))); }
#endif

// Threads

extern "C" __device__ void __assertfail(const char*, const char*, uint, const char*, size_t);
HELPER void assert_index(bool in_range) { if (!in_range) __assertfail("index out of range", "torch_tvm_backend", 0, "", 1); }
HELPER void sync_block() { __syncthreads(); }
HELPER void sync_warp() { __syncwarp(); }
HELPER void sync_threads(int count) { asm volatile("bar.sync 1, %0;" :: "r"(count) : "memory"); }
template <typename T> HELPER T shuffle_xor(T value, int lane_mask) { return __shfl_xor_sync(0xffffffffu, value, lane_mask); }
HELPER int warp_uniform(int value) { return __shfl_sync(0xffffffffu, value, 0); }
// Programmatic dependent launch
#if __CUDA_ARCH__ >= 900
HELPER void grid_dependency_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
HELPER void launch_dependents() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
#else
HELPER void grid_dependency_wait() {}
HELPER void launch_dependents() {}
#endif
HELPER void grid_dependency_sync() { grid_dependency_wait(); launch_dependents(); }

// Memory

HELPER int shared_address(void* p) { return (int)__cvta_generic_to_shared(p); }
HELPER void prefetch(const void* p) { asm volatile("prefetch.global.L2 [%0];" :: "l"(p)); }
// On a generic address, ptxas would branch to a loop for shared memory at each atomic.
HELPER void atomic_add_float32(float* p, float v) { asm volatile("red.global.add.f32 [%0], %1;" :: "l"(p), "f"(v)); }
HELPER void atomic_add_four(float* p, float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" :: "l"(p), "f"(a), "f"(b), "f"(c), "f"(d));
#else
  atomic_add_float32(p, a), atomic_add_float32(p + 1, b), atomic_add_float32(p + 2, c), atomic_add_float32(p + 3, d);
#endif
}
#define DEFINE_INTEGER_ATOMICS(op, wide) \
  HELPER void atomic_##op##_int32(int* p, int v) { asm volatile("red.global." #op ".s32 [%0], %1;" :: "l"(p), "r"(v) : "memory"); } \
  HELPER void atomic_##op##_int64(int64_t* p, int64_t v) { asm volatile("red.global." #op "." #wide " [%0], %1;" :: "l"(p), "l"(v) : "memory"); }
DEFINE_INTEGER_ATOMICS(add, u64)
DEFINE_INTEGER_ATOMICS(max, s64)
DEFINE_INTEGER_ATOMICS(min, s64)
// 16-bit floats, by compare-and-swap. A maximum only grows, so one that would not change a stale value needs no atomic at all.
#define DEFINE_ATOMIC(name, combined, may_skip) \
  HELPER void atomic_##name(ushort* p, float v) { \
    for (ushort seen = *p, assumed = ~seen; seen != assumed;) { \
      ushort wanted = (assumed = seen, combined); \
      if (may_skip && wanted == assumed) return; \
      asm volatile("atom.global.cas.b16 %0, [%1], %2, %3;" : "=h"(seen) : "l"(p), "h"(assumed), "h"(wanted) : "memory"); \
    } \
  }
// Positive floats are ordered as their bits are, and negative ones in reverse. `nan` is the NaN that beats all others.
#define DEFINE_EXTREME(op, reverse, beats, nan) \
  HELPER void atomic_##op##_float32(float* p, float v) { \
    float seen = *p; \
    if (seen != seen || seen beats v) return; \
    int bits = v != v ? nan : __float_as_int(v); \
    if (bits >= 0) atomic_##op##_int32((int*)p, bits); \
    else asm volatile("red.global." #reverse ".u32 [%0], %1;" :: "l"(p), "r"(bits) : "memory"); \
  } \
  DEFINE_ATOMIC(op##_float16, to_float16(op##_or_nan(low_float16(assumed), v)), true) \
  DEFINE_ATOMIC(op##_bfloat16, to_bfloat16(op##_or_nan(low_bfloat16(assumed), v)), true)
DEFINE_EXTREME(max, min, >=, 0x7fffffff)
DEFINE_EXTREME(min, max, <=, -1)
DEFINE_ATOMIC(add_float16, to_float16(low_float16(assumed) + v), false)
DEFINE_ATOMIC(add_bfloat16, to_bfloat16(low_bfloat16(assumed) + v), false)
// 16 bytes to shared memory, or zeros. They have arrived after cp_async_wait<n>() once n later groups are closed.
#if __CUDA_ARCH__ >= 800
HELPER void cp_async_zfill(void* to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(shared_address(to)), "l"(from), "r"(wanted ? 16 : 0));
}
HELPER void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int pending> HELPER void cp_async_wait() { asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory"); }
#else
HELPER void cp_async_zfill(void* to, const void* from, bool wanted) { *(uint4*)to = wanted ? *(const uint4*)from : make_uint4(0, 0, 0, 0); }
HELPER void cp_async_commit() {}
template <int pending> HELPER void cp_async_wait() {}
#endif

// Warp-level tensor cores: 16 rows by 8 columns by 32 bytes of depth

HELPER void ldmatrix(uint* m, int address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address) : "memory");
}
HELPER void ldmatrix_trans(uint* m, int address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(address) : "memory");
}
#define DEFINE_MMA(name, sum, constraint, instruction) \
  HELPER void mma_##name(sum* d, uint a0, uint a1, uint a2, uint a3, uint b0, uint b1) { \
    asm("mma.sync.aligned." instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1)); \
  }
#if __CUDA_ARCH__ >= 890
DEFINE_MMA(float8_e4m3fn, float, "+f", "m16n8k32.row.col.f32.e4m3.e4m3.f32")
DEFINE_MMA(float8_e4m3fn_by_float8_e5m2, float, "+f", "m16n8k32.row.col.f32.e4m3.e5m2.f32")
DEFINE_MMA(float8_e5m2_by_float8_e4m3fn, float, "+f", "m16n8k32.row.col.f32.e5m2.e4m3.f32")
#endif
#if __CUDA_ARCH__ >= 800
DEFINE_MMA(float16, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
DEFINE_MMA(bfloat16, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
DEFINE_MMA(float32, float, "+f", "m16n8k8.row.col.f32.tf32.tf32.f32")
DEFINE_MMA(int8, int, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
DEFINE_MMA(uint8_by_int8, int, "+r", "m16n8k32.row.col.s32.u8.s8.s32")
#else
HELPER void half_mma(float* d, uint a0, uint a1, uint b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a0), "r"(a1), "r"(b));
}
HELPER void mma_float16(float* d, uint a0, uint a1, uint a2, uint a3, uint b0, uint b1) {
  half_mma(d, a0, a1, b0);
  half_mma(d, a2, a3, b1);
}
#endif
