// device.cuh for the CPU. Each CUDA thread is a fiber; tensor cores, TMA and barriers follow the PTX manual.
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

typedef unsigned char uchar;
#define __global__
#define __launch_bounds__(...)
#define __grid_constant__
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN
#define VECTOR2(T, name) struct alignas(2 * sizeof(T)) name { T x, y; }; static name make_##name(T x, T y) { return {x, y}; }
#define VECTOR4(T, name) struct alignas(16) name { T x, y, z, w; }; static name make_##name(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTOR2(uint, uint2) VECTOR2(int, int2) VECTOR2(float, float2) VECTOR2(int64_t, longlong2)
VECTOR4(uint, uint4) VECTOR4(int, int4) VECTOR4(float, float4)
template <typename T> static T min(T a, T b) { return b < a ? b : a; }
template <typename T> static T max(T a, T b) { return a < b ? b : a; }
template <typename To, typename From> static To bits(From v) { To r; memcpy(&r, &v, sizeof r); return r; }
static float __uint_as_float(uint w) { return bits<float>(w); }
static uint __float_as_uint(float f) { return bits<uint>(f); }
static int __float_as_int(float f) { return bits<int>(f); }
#define __expf expf
#define flushed_exp expf
static uint opaque(uint w) { return w; }
static float __fadd_rn(float a, float b) { return a + b; }
static float __fsub_rn(float a, float b) { return a - b; }
static float __fdividef(float a, float b) { return a / b; }
static float rsqrtf(float f) { return 1 / sqrtf(f); }

static float low_float16(uint w) { return bits<_Float16>((ushort)w); }
static float high_float16(uint w) { return low_float16(w >> 16); }
static float low_bfloat16(uint w) { return bits<float>(w << 16); }
static float high_bfloat16(uint w) { return low_bfloat16(w >> 16); }
static ushort to_float16(float f) { return bits<ushort>((_Float16)f); }
static ushort to_bfloat16(float f) { uint w = bits<uint>(f); return f != f ? 0x7fc0 : (w + 0x7fff + (w >> 16 & 1)) >> 16; }
static uint pair_float16(float l, float h) { return to_float16(l) | (uint)to_float16(h) << 16; }
static uint pair_bfloat16(float l, float h) { return to_bfloat16(l) | (uint)to_bfloat16(h) << 16; }
static uint to_tf32(float f) { return isfinite(f) ? (bits<uint>(f) + 0x1000) & ~0x1fffu : bits<uint>(f); }
static float tf32_tailf(float f) {
  float rest = f - bits<float>(bits<uint>(f) & ~0x1fffu);
  return rest == rest ? bits<float>(to_tf32(fmaf(f, 0x1p-40f, rest))) : f;
}
static float max_or_nan(float a, float b) { return a > b || a != a ? a : b; }
static float min_or_nan(float a, float b) { return a < b || a != a ? a : b; }

// Scheduling

struct Gate { int arrived, generation; };
struct MemoryBarrier { int address, count, pending, bytes, phase; };
struct Block { uchar* shared; Gate all, named, warps[32]; uint64_t lanes[1024][6]; MemoryBarrier barriers[64]; int barrier_count; };
struct Fiber { jmp_buf context; bool started, done; };
static struct { int x; } threadIdx, blockIdx;
static const int SHARED_BASE = 1024, STACK = 1 << 16;
static Block *blocks, *block;
static Fiber* fiber;
static Gate cluster_gate;
static jmp_buf scheduler;
static int threads, cluster, shared_bytes;
static long progress;
static const char* fault;

// swapcontext would make a system call at every switch, to save the signal mask.
static void pause_fiber() { if (!_setjmp(fiber->context)) _longjmp(scheduler, 1); }
static void require(bool ok, const char* what) { if (!ok) { fault = what; pause_fiber(); } }
static void pass(Gate& gate, int count) {
  int generation = gate.generation;
  progress++;
  if (++gate.arrived == count) gate = {0, generation + 1};
  while (gate.generation == generation) pause_fiber();
}
static void assert_index(bool in_range) { require(in_range, "index out of range"); }
static void sync_block() { pass(block->all, threads); }
static void sync_warp() { pass(block->warps[threadIdx.x / 32], 32); }
static void sync_threads(int count) { pass(block->named, count); }
static void sync_cluster() { pass(cluster_gate, threads * cluster); }
static uint64_t* of_lane(int lane) { return block->lanes[threadIdx.x / 32 * 32 + lane]; }
template <typename T> static T shuffle(T value, int lane) {
  memcpy(block->lanes[threadIdx.x], &value, sizeof value);
  sync_warp();
  memcpy(&value, of_lane(lane), sizeof value);
  sync_warp();
  return value;
}
template <typename T> static T exchange(T value, int lane_mask) { return shuffle(value, threadIdx.x % 32 ^ lane_mask); }
static int warp_uniform(int value) { return shuffle(value, 0); }
static void await_predecessors() {}
static void admit_successors() {}
static void follow_predecessors() {}

// Memory

static int shared_address(void* p) { return (uchar*)p - block->shared + SHARED_BASE; }
static uchar* shared_at(int address, int size, Block* owner = block) {
  require(address >= SHARED_BASE && address + size <= SHARED_BASE + shared_bytes && address % size == 0, "bad shared address");
  return owner->shared + address - SHARED_BASE;
}
static void prefetch(const void*) {}
static void atomic_add_float32(float* p, float v) { *p += v; }
static void atomic_add_int32(int* p, int v) { *p += v; }
static void atomic_add_int64(int64_t* p, int64_t v) { *p += v; }
static void atomic_add_float16(ushort* p, float v) { *p = to_float16(low_float16(*p) + v); }
static void atomic_add_bfloat16(ushort* p, float v) { *p = to_bfloat16(low_bfloat16(*p) + v); }
static void copy_or_zero(void* to, const void* from, bool wanted) {
  require((uintptr_t)from % 16 == 0, "unaligned copy");
  *(uint4*)shared_at(shared_address(to), 16) = wanted ? *(const uint4*)from : uint4{};
}
static void close_copy_group() {}
template <int> static void finish_copies() {}
static void load_from_peer(float* v, int address, int rank) { memcpy(v, shared_at(address, 16, blocks + rank), 16); }

// Tensor cores

#include "quantized.h"
static float word_product(Type type, uint a, uint b) {
  if (type >= int8) return byte_products(type, a, b);
  if (type == float32) return bits<float>(a & ~0x1fffu) * bits<float>(b & ~0x1fffu);
  if (type == float16) return low_float16(a) * low_float16(b) + high_float16(a) * high_float16(b);
  return low_bfloat16(a) * low_bfloat16(b) + high_bfloat16(a) * high_bfloat16(b);
}
static void load_matrices(uint* words, int address) {
  int lane = threadIdx.x % 32;
  of_lane(lane)[0] = (uint64_t)shared_at(address, 16);
  sync_warp();
  for (int m = 0; m < 4; m++) words[m] = ((uint*)of_lane(m * 8 + lane / 4)[0])[lane % 4];
  sync_warp();
}
static void load_transposed_matrices(uint* words, int address) {
  int lane = threadIdx.x % 32;
  of_lane(lane)[0] = (uint64_t)shared_at(address, 16);
  sync_warp();
  auto element = [&](int row) -> uint { return ((ushort*)of_lane(row)[0])[lane / 4]; };
  for (int m = 0; m < 4; m++) words[m] = element(m * 8 + lane % 4 * 2) | element(m * 8 + lane % 4 * 2 + 1) << 16;
  sync_warp();
}
template <Type type, typename Sum> static void mma(Sum* d, uint a0, uint a1, uint a2, uint a3, uint b0, uint b1) {
  int lane = threadIdx.x % 32;
  uint64_t mine[] = {a0, a1, a2, a3, b0, b1};
  memcpy(of_lane(lane), mine, sizeof mine);
  sync_warp();
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 8; k++)
      d[i] += (Sum)word_product(type, of_lane(lane / 4 * 4 + k % 4)[i / 2 + k / 4 * 2], of_lane((lane % 4 * 2 + i % 2) * 4 + k % 4)[4 + k / 4]);
  sync_warp();
}
#define mma_float16 mma<float16>
#define mma_bfloat16 mma<bfloat16>
#define mma_float32 mma<float32>

static int swizzled(int address, int row_bytes) { return address ^ (address >> 7 & (row_bytes / 16 - 1)) << 4; }
static uint* matrix_half_row(uint64_t descriptor, int row, int half) {
  int row_bytes = 256 >> (descriptor >> 62), start = (descriptor & 0x3fff) << 4, group_bytes = (descriptor >> 32 & 0x3fff) << 4;
  return (uint*)shared_at(swizzled(start + row / 8 * group_bytes + row % 8 * row_bytes + half * 16, row_bytes), 16);
}
template <Type type, int columns, typename Sum> static void wgmma(Sum* d, uint64_t a, uint64_t b) {
  int t = threadIdx.x % 128;
  for (int i = 0; i < columns / 2; i++)
    for (int half = 0; half < 2; half++) {
      uint *x = matrix_half_row(a, t / 32 * 16 + t % 32 / 4 + i / 2 % 2 * 8, half), *w = matrix_half_row(b, i / 4 * 8 + t % 4 * 2 + i % 2, half);
      for (int k = 0; k < 4; k++) d[i] += (Sum)word_product(type, x[k], w[k]);
    }
}
// A transposed operand's rows in shared memory run along its columns, in panels of one swizzled row's width.
static uint transposed_pair(uint64_t descriptor, int k, int column) {
  int row_bytes = 256 >> (descriptor >> 62), start = (descriptor & 0x3fff) << 4, byte = column * 2;
  int panel_bytes = (descriptor >> 16 & 0x3fff) << 4, group_bytes = (descriptor >> 32 & 0x3fff) << 4;
  int address = start + byte / row_bytes * panel_bytes + k / 4 * group_bytes + k % 4 * 2 * row_bytes + byte % row_bytes;
  return *(ushort*)shared_at(swizzled(address, row_bytes), 2) | *(ushort*)shared_at(swizzled(address + row_bytes, row_bytes), 2) << 16;
}
template <Type type, int columns> static void transposed_wgmma(float* d, uint64_t a, uint64_t b) {
  int t = threadIdx.x % 128;
  for (int k = 0; k < 8; k++) {
    uint x[] = {transposed_pair(a, k, t / 32 * 16 + t % 32 / 4), transposed_pair(a, k, t / 32 * 16 + t % 32 / 4 + 8)};
    for (int i = 0; i < columns / 2; i++) d[i] += word_product(type, x[i / 2 % 2], transposed_pair(b, k, i / 4 * 8 + t % 4 * 2 + i % 2));
  }
}
static void begin_wgmma() {}
static void commit_wgmma() {}
template <int> static void finish_wgmma() { sync_warp(); }
static void pin(float*) {}
template <int> static void take_registers() {}
template <int> static void yield_registers() {}

// TMA and its barriers

struct CUtensorMap { uchar* data; int64_t strides[5]; int rank, itemsize, row_bytes, round_to_tf32, shape[5], box[5], steps[5]; };
static MemoryBarrier& barrier_at(int address) {
  for (int i = 0; i < block->barrier_count; i++) if (block->barriers[i].address == address) return block->barriers[i];
  require(false, "a barrier was not initialized");
  abort();
}
static void init_barrier(int address, int count) { shared_at(address, 8); block->barriers[block->barrier_count++] = {address, count, count, 0, 0}; }
static void publish_shared_writes() {}
static void update(int address, int arrivals, int bytes) {
  MemoryBarrier& b = barrier_at(address);
  b.pending -= arrivals, b.bytes += bytes, progress++;
  require(b.pending >= 0, "too many arrivals");
  if (!b.pending && !b.bytes) b.pending = b.count, b.phase ^= 1;
}
static void arrive(int address) { update(address, 1, 0); }
static void arrive_expecting(int address, int bytes) { update(address, 1, bytes); }
static void await_phase(int address, int parity) { while (barrier_at(address).phase == parity) pause_fiber(); }
static void prefetch_map(uint64_t) {}
template <typename... Int> static void load_box(int to, int barrier, uint64_t handle, Int... coordinates) {
  const CUtensorMap& map = *(CUtensorMap*)handle;
  int corner[] = {coordinates...}, counts[5], total = 1;
  require(sizeof...(Int) == map.rank && to % (8 * map.row_bytes) == 0, "bad box");
  for (int d = 0; d < map.rank; d++) total *= counts[d] = (map.box[d] + map.steps[d] - 1) / map.steps[d];
  for (int n = 0; n < total; n++) {
    int64_t offset = 0;
    bool inside = true;
    for (int d = 0, rest = n; d < map.rank; rest /= counts[d++]) {
      int at = corner[d] + rest % counts[d] * map.steps[d];
      inside &= at >= 0 && at < map.shape[d], offset += at * map.strides[d];
    }
    uint value = 0;
    if (inside) memcpy(&value, map.data + offset, map.itemsize);
    if (map.round_to_tf32) value = to_tf32(bits<float>(value));
    memcpy(shared_at(swizzled(to + n * map.itemsize, map.row_bytes), map.itemsize), &value, map.itemsize);
  }
  update(barrier, 0, -total * map.itemsize);
}

// Launching

static void** arguments;
static void call_kernel();
static void run_fiber() {
  for (;; pause_fiber()) call_kernel(), fiber->done = true, progress++;
}
static void resume_fiber(uchar* stack) {
  if (_setjmp(scheduler)) return;
  if (fiber->started) _longjmp(fiber->context, 1);
  ucontext_t start;
  getcontext(&start);
  fiber->started = true, start.uc_stack.ss_sp = stack, start.uc_stack.ss_size = STACK;
  makecontext(&start, run_fiber, 0);
  setcontext(&start);
}

extern "C" const char* launch(void** given, int grid, int block_size, int cluster_size, int shared) {
  arguments = given, threads = block_size, cluster = cluster_size, shared_bytes = shared, fault = nullptr;
  int count = threads * cluster, room = (shared + 4096) / 1024 * 1024;
  Fiber* fibers = (Fiber*)calloc(count, sizeof(Fiber));
  uchar *stacks = (uchar*)malloc((size_t)count * STACK), *memory = (uchar*)aligned_alloc(1024, room * cluster);
  blocks = (Block*)malloc(cluster * sizeof(Block));
  for (int first = 0; first < grid && !fault; first += cluster) {
    memset(blocks, 0, cluster * sizeof(Block));
    memset(memory, 0xff, room * cluster);
    cluster_gate = {};
    for (int i = 0; i < count; i++) blocks[i / threads].shared = memory + i / threads * room, fibers[i].done = false;
    for (bool running = true; running && !fault;) {
      long before = progress;
      running = false;
      for (int i = 0; i < count && !fault; i++) {
        if (fibers[i].done) continue;
        fiber = fibers + i, block = blocks + i / threads, threadIdx.x = i % threads, blockIdx.x = first + i / threads;
        resume_fiber(stacks + (size_t)i * STACK);
        running |= !fibers[i].done;
      }
      if (running && progress == before && !fault) fault = "deadlock";
    }
    for (int i = 0; i < room * cluster; i++) if (i % room >= shared && memory[i] != 0xff) fault = "a write past shared memory";
  }
  free(fibers), free(stacks), free(memory), free(blocks);
  return fault;
}
