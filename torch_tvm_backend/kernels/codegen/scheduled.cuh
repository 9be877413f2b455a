template <class To, class From> HELPER To bits_as(From value) { To to; memcpy(&to, &value, 4); return to; }

// As much of cuda_fp16.h and mma.h as TVM's schedules of convs and matmuls use.
struct __align__(2) half {
  ushort bits;
  half() = default;
  __device__ __forceinline__ half(float f) : bits(to_float16(f)) {}
  __device__ __forceinline__ operator float() const { return low_float16(bits); }
};
struct __align__(4) half2 { half x, y; };
struct __align__(8) half4 { half x, y, z, w; };
HELPER half __float2half_rn(float f) { return half(f); }
HELPER half2 make_half2(half x, half y) { return {x, y}; }
HELPER half4 make_half4(half x, half y, half z, half w) { return {x, y, z, w}; }
HELPER uint __pack_half2(half x, half y) { return x.bits | (uint)y.bits << 16; }
using ::make_uint4;
HELPER uint4 make_uint4(half a, half b, half c, half d, half e, half f, half g, half h) {  // TVM gathers 8 halves so
  return {__pack_half2(a, b), __pack_half2(c, d), __pack_half2(e, f), __pack_half2(g, h)};
}

// Pipelined schedules mark their stages. Their copies are ordinary ones, so there is nothing to wait for.
HELPER void tvm_builtin_ptx_cp_async_commit_group_async_commit_group() {}
#define WAIT(n) HELPER void tvm_builtin_ptx_cp_async_wait_group_async_wait_group_##n() {}
WAIT(0) WAIT(1) WAIT(2) WAIT(3) WAIT(4)

namespace nvcuda { namespace wmma {
struct matrix_a; struct matrix_b; struct accumulator; struct row_major; struct col_major;
enum layout_t { mem_row_major };
template <class Use, int M, int N, int K, class T, class Layout = void> struct fragment { uint x[8]; };
template <> struct fragment<accumulator, 16, 16, 16, float> { float x[8]; };
typedef fragment<accumulator, 16, 16, 16, float> sums;
#define EIGHT(c, v) c(v[0]), c(v[1]), c(v[2]), c(v[3]), c(v[4]), c(v[5]), c(v[6]), c(v[7])
#define FIRST_EIGHT "{%0, %1, %2, %3, %4, %5, %6, %7}"
#define LOAD(use, layout) \
  HELPER void load_matrix_sync(fragment<matrix_##use, 16, 16, 16, half, layout##_major>& f, const half* p, uint stride) { \
    asm volatile("wmma.load." #use ".sync.aligned." #layout ".m16n16k16.f16 " FIRST_EIGHT ", [%8], %9;" \
                 : EIGHT("=r", f.x) : "l"(p), "r"(stride) : "memory"); }
#define MULTIPLY(layout) \
  HELPER void mma_sync(sums& d, const fragment<matrix_a, 16, 16, 16, half, row_major>& a, \
                       const fragment<matrix_b, 16, 16, 16, half, layout##_major>& b, const sums& c) { \
    d = c; \
    asm volatile("wmma.mma.sync.aligned.row." #layout ".m16n16k16.f32.f32 " FIRST_EIGHT \
                 ", {%8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19, %20, %21, %22, %23}, " FIRST_EIGHT ";" \
                 : EIGHT("+f", d.x) : EIGHT("r", a.x), EIGHT("r", b.x)); }
LOAD(a, row) LOAD(b, row) LOAD(b, col) MULTIPLY(row) MULTIPLY(col)
HELPER void fill_fragment(sums& f, float value) { for (int n = 0; n < 8; n++) f.x[n] = value; }
HELPER void store_matrix_sync(float* p, const sums& f, uint stride, layout_t) {
  asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.f32 [%8], " FIRST_EIGHT ", %9;"
               :: EIGHT("f", f.x), "l"(p), "r"(stride) : "memory");
}
} }
