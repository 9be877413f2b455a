// device.cuh for the CPU. Each CUDA thread is a fiber; tensor cores, TMA and barriers follow the PTX manual.
//
// Of the orders that the manual allows, it takes one in which a missing wait shows. A warp, and a block, runs until it
// must wait, and every other cluster starts from its last warp. An asynchronous copy fills its destination with NaN when
// it is issued. It delivers, and a wgmma reads its operands and adds to its sums, only when it is waited for.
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
#define exp_ftz expf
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
static uint max_pairs_float16(uint a, uint b) { return pair_float16(max_or_nan(low_float16(a), low_float16(b)), max_or_nan(high_float16(a), high_float16(b))); }
static uint max_pairs_bfloat16(uint a, uint b) { return pair_bfloat16(max_or_nan(low_bfloat16(a), low_bfloat16(b)), max_or_nan(high_bfloat16(a), high_bfloat16(b))); }

// Scheduling

struct Gate { int arrived, generation; };
struct Operation { Operation* next; void (*run)(Operation*); int group; };
struct Queue { Operation *first, *last; int groups; };  // of asynchronous operations in flight
struct MemoryBarrier { int address, count, pending, bytes, phase; Queue copies; };
struct Block {
  uchar* shared;
  Gate named[16], warps[32];
  uint64_t lanes[1024][6];
  MemoryBarrier barriers[64];
  int barrier_count, live_threads;
  bool in_flight[1 << 14];  // for each 16 bytes of shared memory, whether a copy is yet to deliver them
};
struct Thread { bool done, follows_predecessors, fenced_wgmma, owes_arrival; int cluster_generation; Queue copies, wgmmas; };
struct Fiber : Thread { jmp_buf context; bool started; };
static struct { int x; } threadIdx, blockIdx;
static const int SHARED_BASE = 1024, STACK = 1 << 18;
static Block *blocks, *block;
static Fiber* fiber;
static Gate cluster_gate;
static jmp_buf scheduler;
static int threads, cluster, shared_bytes;
static long progress, stalls;
static bool stall_awaited;
static const char* fault;

// swapcontext would make a system call at every switch, to save the signal mask.
static void pause_fiber() { if (!_setjmp(fiber->context)) _longjmp(scheduler, 1); }
static void require(bool ok, const char* what) { if (!ok) { fault = what; pause_fiber(); } }
static int reach(Gate& gate, int count) {
  int generation = gate.generation;
  progress++;
  if (++gate.arrived == count) gate = {0, generation + 1};
  return generation;
}
static void pass(Gate& gate, int count) { for (int generation = reach(gate, count); gate.generation == generation;) pause_fiber(); }
// Until no other thread can go on.
static void await_stall() {
  stall_awaited = true;
  for (long seen = stalls; stalls == seen;) pause_fiber();
}
static void assert_index(bool in_range) { require(in_range, "index out of range"); }
static void sync_block() { pass(block->named[0], threads); }
static void sync_warp() { pass(block->warps[threadIdx.x / 32], 32); }
static void sync_threads(int count) { pass(block->named[1], count); }
static void sync_cluster() { pass(cluster_gate, threads * cluster); }
static uint64_t* of_lane(int lane) { return block->lanes[threadIdx.x / 32 * 32 + lane]; }
template <typename T> static T shuffle(T value, int lane) {
  memcpy(block->lanes[threadIdx.x], &value, sizeof value);
  sync_warp();
  memcpy(&value, of_lane(lane), sizeof value);
  sync_warp();
  return value;
}
template <typename T> static T shuffle_xor(T value, int lane_mask) { return shuffle(value, threadIdx.x % 32 ^ lane_mask); }
static int warp_uniform(int value) { return shuffle(value, 0); }

// Asynchronous operations

static void append(Queue& queue, Operation* operation) {
  operation->next = nullptr, operation->group = queue.groups;
  queue.last = (queue.first ? queue.last->next : queue.first) = operation;
}
static Operation* pop(Queue& queue) {
  Operation* first = queue.first;
  queue.first = first->next;
  return first;
}
template <typename Work> static void defer(Queue& queue, Work work) {
  struct Closure : Operation { Work work; };
  Closure* closure = (Closure*)malloc(sizeof(Closure));
  memcpy(&closure->work, &work, sizeof work);
  closure->run = [](Operation* self) { ((Closure*)self)->work(); };
  append(queue, closure);
}
static void complete_first(Queue& queue) {
  Operation* operation = pop(queue);
  operation->run(operation);
  free(operation);
}
static bool is_due(Queue& queue, int pending_groups) { return queue.first && queue.first->group < queue.groups - pending_groups; }
static void discard(Queue& queue) { while (queue.first) free(pop(queue)); }

// Programmatic dependent launch

// The start and the end of each buffer that needs no wait, and then null. Null itself where no kernel starts early.
static const uchar** early_ranges;
static void grid_dependency_wait() { fiber->follows_predecessors = true; }
static void launch_dependents() {}
static void grid_dependency_sync() { grid_dependency_wait(); }
static uchar* accessed(const void* global) {
  bool allowed = fiber->follows_predecessors || !early_ranges;
  for (const uchar** range = early_ranges; !allowed && *range; range += 2) allowed = range[0] <= global && global < range[1];
  if (!allowed) require(false, "global memory was accessed before the wait for earlier kernels");
  return (uchar*)global;
}

// Memory

static int shared_address(void* p) { return (uchar*)p - block->shared + SHARED_BASE; }
static uchar* shared_at(int address, int size, Block* owner = block) {
  require(address >= SHARED_BASE && address + size <= SHARED_BASE + shared_bytes && address % size == 0, "bad shared address");
  return owner->shared + address - SHARED_BASE;
}
static void set_in_flight(int address, int size, bool in_flight) {
  shared_at(address + (size - 1) / 16 * 16, 16);
  memset(block->in_flight + (address - SHARED_BASE) / 16, in_flight, size / 16);
  if (in_flight) memset(shared_at(address, 16), 0xff, size);
}
// From null it copies zeros.
static void start_copy(Queue& queue, int to, const void* from, int size) {
  require((uintptr_t)from % 16 == 0, "unaligned copy");
  set_in_flight(to, size, true);
  defer(queue, [=] {
    if (*(int64_t*)shared_at(to, 16) != -1 && !fault) fault = "shared memory was written while a copy to it was in flight";
    from ? memcpy(shared_at(to, 16), from, size) : memset(shared_at(to, 16), 0, size);
    set_in_flight(to, size, false);
  });
}
static void prefetch(const void*) {}
#define DEFINE_ATOMICS(op, of_floats, of_integers) \
  static void atomic_##op##_float32(float* p, float v) { accessed(p), *p = of_floats(*p, v); } \
  static void atomic_##op##_int32(int* p, int v) { accessed(p), *p = of_integers(*p, v); } \
  static void atomic_##op##_int64(int64_t* p, int64_t v) { accessed(p), *p = of_integers(*p, v); } \
  static void atomic_##op##_float16(ushort* p, float v) { accessed(p), *p = to_float16(of_floats(low_float16(*p), v)); } \
  static void atomic_##op##_bfloat16(ushort* p, float v) { accessed(p), *p = to_bfloat16(of_floats(low_bfloat16(*p), v)); }
#define SUM(a, b) (a + b)
#define LARGER(a, b) (a < b ? b : a)
#define SMALLER(a, b) (b < a ? b : a)
DEFINE_ATOMICS(add, SUM, SUM)
DEFINE_ATOMICS(max, max_or_nan, LARGER)
DEFINE_ATOMICS(min, min_or_nan, SMALLER)
static void atomic_add_four(float* p, float a, float b, float c, float d) {
  require((uintptr_t)p % 16 == 0, "unaligned atomic");
  float values[] = {a, b, c, d};
  for (float v : values) atomic_add_float32(p++, v);
}
static void cp_async_zfill(void* to, const void* from, bool wanted) {
  require((uintptr_t)from % 16 == 0, "unaligned copy");
  start_copy(fiber->copies, shared_address(to), wanted ? accessed(from) : nullptr, 16);
}
static void cp_async_commit() { fiber->copies.groups++; }
template <int pending> static void cp_async_wait() { while (is_due(fiber->copies, pending)) complete_first(fiber->copies); }
static Block* peer(int rank) {
  require(rank < cluster, "no such block in the cluster");
  require(blocks[rank].live_threads, "a peer's shared memory was used after it ended");
  return blocks + rank;
}
static void load_remote(float* v, int address, int rank) { memcpy(v, shared_at(address, 16, peer(rank)), 16); }

// Tensor cores

#include "quantized.h"
static float word_product(Type type, uint a, uint b) {
  if (type >= int8) return byte_products(type, a, b);
  if (type == float32) return bits<float>(a & ~0x1fffu) * bits<float>(b & ~0x1fffu);
  if (type == float16) return low_float16(a) * low_float16(b) + high_float16(a) * high_float16(b);
  return low_bfloat16(a) * low_bfloat16(b) + high_bfloat16(a) * high_bfloat16(b);
}
static void ldmatrix(uint* words, int address) {
  int lane = threadIdx.x % 32;
  of_lane(lane)[0] = (uint64_t)shared_at(address, 16);
  sync_warp();
  for (int m = 0; m < 4; m++) words[m] = ((uint*)of_lane(m * 8 + lane / 4)[0])[lane % 4];
  sync_warp();
}
static void ldmatrix_trans(uint* words, int address) {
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
// Only its start is checked, since an operand's unused rows may reach into another stage.
static void require_delivered(uint64_t descriptor) {
  int start = (descriptor & 0x3fff) << 4;
  shared_at(start, 16);
  require(!block->in_flight[(start - SHARED_BASE) / 16], "a wgmma was issued before the wait for its operand");
}
template <typename Work> static void start_wgmma(uint64_t a, uint64_t b, Work work) {
  require(fiber->fenced_wgmma, "a wgmma was issued without its fence");
  require_delivered(a), require_delivered(b);
  defer(fiber->wgmmas, work);
}
template <Type type, int columns, typename Sum> static void add_product(Sum* d, uint64_t a, uint64_t b) {
  int t = threadIdx.x % 128;
  for (int i = 0; i < columns / 2; i++)
    for (int half = 0; half < 2; half++) {
      uint *x = matrix_half_row(a, t / 32 * 16 + t % 32 / 4 + i / 2 % 2 * 8, half), *w = matrix_half_row(b, i / 4 * 8 + t % 4 * 2 + i % 2, half);
      for (int k = 0; k < 4; k++) d[i] += (Sum)word_product(type, x[k], w[k]);
    }
}
template <Type type, int columns, typename Sum> static void wgmma(Sum* d, uint64_t a, uint64_t b) {
  start_wgmma(a, b, [=] { add_product<type, columns>(d, a, b); });
}
// A transposed operand's rows in shared memory run along its columns, in panels of one swizzled row's width.
static uint transposed_pair(uint64_t descriptor, int k, int column) {
  int row_bytes = 256 >> (descriptor >> 62), start = (descriptor & 0x3fff) << 4, byte = column * 2;
  int panel_bytes = (descriptor >> 16 & 0x3fff) << 4, group_bytes = (descriptor >> 32 & 0x3fff) << 4;
  int address = start + byte / row_bytes * panel_bytes + k / 4 * group_bytes + k % 4 * 2 * row_bytes + byte % row_bytes;
  return *(ushort*)shared_at(swizzled(address, row_bytes), 2) | *(ushort*)shared_at(swizzled(address + row_bytes, row_bytes), 2) << 16;
}
static uint plain_pair(uint64_t descriptor, int k, int row) { return matrix_half_row(descriptor, row, k / 4)[k % 4]; }
template <Type type, int columns, auto a_pair = transposed_pair> static void transposed_wgmma(float* d, uint64_t a, uint64_t b) {
  start_wgmma(a, b, [=] {
    int t = threadIdx.x % 128;
    for (int k = 0; k < 8; k++) {
      uint x[] = {a_pair(a, k, t / 32 * 16 + t % 32 / 4), a_pair(a, k, t / 32 * 16 + t % 32 / 4 + 8)};
      for (int i = 0; i < columns / 2; i++) d[i] += word_product(type, x[i / 2 % 2], transposed_pair(b, k, i / 4 * 8 + t % 4 * 2 + i % 2));
    }
  });
}
template <Type type, int columns> static void transposed_b_wgmma(float* d, uint64_t a, uint64_t b) {
  transposed_wgmma<type, columns, plain_pair>(d, a, b);
}
static void wgmma_fence() { fiber->fenced_wgmma = true; }
static void wgmma_commit() { fiber->wgmmas.groups++; }
template <int pending> static void wgmma_wait() {
  if (is_due(fiber->wgmmas, pending)) await_stall();
  while (is_due(fiber->wgmmas, pending)) complete_first(fiber->wgmmas);
  if (!fiber->wgmmas.first) fiber->fenced_wgmma = false;
  sync_warp();
}
static void fence_operand(float*) {}
template <int> static void setmaxnreg_inc() {}
template <int> static void setmaxnreg_dec() {}

// TMA and its barriers

struct CUtensorMap { uchar* data; int64_t strides[5]; int rank, itemsize, row_bytes, round_to_tf32, shape[5], box[5], steps[5]; };
static MemoryBarrier& barrier_at(int address) {
  for (int i = 0; i < block->barrier_count; i++) if (block->barriers[i].address == address) return block->barriers[i];
  require(false, "a barrier was not initialized");
  abort();
}
static void mbarrier_init(int address, int count) { shared_at(address, 8); block->barriers[block->barrier_count++] = {address, count, count, 0, 0}; }
static void fence_proxy_async() {}
static void update(int address, int arrivals, int bytes) {
  MemoryBarrier& b = barrier_at(address);
  b.pending -= arrivals, b.bytes += bytes, progress++;
  require(b.pending >= 0, "too many arrivals");
  if (!b.pending && !b.bytes) b.pending = b.count, b.phase ^= 1;
}
static void mbarrier_arrive(int address) { update(address, 1, 0); }
static void mbarrier_arrive_expect_tx(int address, int bytes) { update(address, 1, bytes); }
static void mbarrier_wait(int address, int parity) {
  for (MemoryBarrier& b = barrier_at(address); b.phase == parity;) {
    if (!b.copies.first) { pause_fiber(); continue; }
    if (blockIdx.x / cluster % 2 == 0) await_stall();  // in the other clusters, copies are fast and their readers run ahead
    while (b.phase == parity && b.copies.first) complete_first(b.copies);
  }
}
static void prefetch_tensor_map(uint64_t) {}
struct Box { int corner[5], counts[5], total; };
static void copy_box(int to, const CUtensorMap& map, const Box& box) {
  for (int n = 0; n < box.total; n++) {
    int64_t offset = 0;
    bool inside = true;
    for (int d = 0, rest = n; d < map.rank; rest /= box.counts[d++]) {
      int at = box.corner[d] + rest % box.counts[d] * map.steps[d];
      inside &= at >= 0 && at < map.shape[d], offset += at * map.strides[d];
    }
    uint value = 0;
    if (inside) memcpy(&value, map.data + offset, map.itemsize);
    if (map.round_to_tf32) value = to_tf32(bits<float>(value));
    memcpy(shared_at(swizzled(to + n * map.itemsize, map.row_bytes), map.itemsize), &value, map.itemsize);
  }
}
template <typename... Int> static void tma_load(int to, int barrier, uint64_t handle, Int... coordinates) {
  CUtensorMap map = *(CUtensorMap*)handle;
  Box box = {{coordinates...}, {}, 1};
  require(sizeof...(Int) == map.rank && to % (8 * map.row_bytes) == 0, "bad box");
  for (int d = 0; d < map.rank; d++) box.total *= box.counts[d] = (map.box[d] + map.steps[d] - 1) / map.steps[d];
  int size = box.total * map.itemsize;
  accessed(map.data), set_in_flight(to, size, true);
  defer(barrier_at(barrier).copies, [=] { copy_box(to, map, box), set_in_flight(to, size, false), update(barrier, 0, -size); });
  progress++;
}

// Launching

static void** arguments;
static void call_kernel();
static void run_fiber() {
  for (;; pause_fiber()) {
    call_kernel();
    require(!fiber->wgmmas.first, "a thread ended with a wgmma in flight");
    require(!fiber->owes_arrival, "a thread ended before the copies that a barrier counts on");
    fiber->done = true, block->live_threads--, progress++;
  }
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
template <typename Step> static void until_stalled(Step step) { for (long before = -1; before != progress;) before = progress, step(); }
static void run_cluster(Fiber* fibers, uchar* stacks, int first_block) {
  int warps = (threads + 31) / 32, backwards = first_block / cluster % 2;
  auto run_warp = [&](int rank, int warp) {
    for (int t = warp * 32; t < warp * 32 + 32 && t < threads && !fault; t++) {
      fiber = fibers + rank * threads + t, block = blocks + rank, threadIdx.x = t, blockIdx.x = first_block + rank;
      if (!fiber->done) resume_fiber(stacks + (fiber - fibers) * STACK);
    }
  };
  auto run_block = [&](int rank) { for (int n = 0; n < warps; n++) until_stalled([&] { run_warp(rank, backwards ? warps - 1 - n : n); }); };
  do {
    stall_awaited = false, stalls++;
    until_stalled([&] { for (int n = 0; n < cluster; n++) until_stalled([&] { run_block(backwards ? cluster - 1 - n : n); }); });
  } while (stall_awaited && !fault);
  for (int rank = 0; rank < cluster; rank++) if (blocks[rank].live_threads && !fault) fault = "deadlock";
}
static void end_thread(Fiber* ended, Block* owner) {
  for (block = owner; ended->copies.first;) complete_first(ended->copies);
  discard(ended->wgmmas), *(Thread*)ended = {};
}

extern "C" const char* launch(void** given, const uchar** early, int grid, int block_size, int cluster_size, int shared) {
  arguments = given, early_ranges = early, threads = block_size, cluster = cluster_size, shared_bytes = shared, fault = nullptr;
  int count = threads * cluster, room = (shared + 4096) / 1024 * 1024;
  Fiber* fibers = (Fiber*)calloc(count, sizeof(Fiber));
  uchar *stacks = (uchar*)malloc((size_t)count * STACK), *memory = (uchar*)aligned_alloc(1024, room * cluster);
  blocks = (Block*)malloc(cluster * sizeof(Block));
  for (int first = 0; first < grid && !fault; first += cluster) {
    memset(blocks, 0, cluster * sizeof(Block));
    memset(memory, 0xff, room * cluster);
    cluster_gate = {};
    for (int rank = 0; rank < cluster; rank++) blocks[rank].shared = memory + rank * room, blocks[rank].live_threads = threads;
    run_cluster(fibers, stacks, first);
    for (int i = 0; i < count; i++) end_thread(fibers + i, blocks + i / threads);
    for (Block* each = blocks; each < blocks + cluster; each++) {
      for (int n = 0; n < each->barrier_count; n++) {
        if (each->barriers[n].copies.first && !fault) fault = "a block ended with a copy in flight";
        discard(each->barriers[n].copies);
      }
      for (int i = shared; i < room; i++) if (each->shared[i] != 0xff) fault = "a write past shared memory";
    }
  }
  free(fibers), free(stacks), free(memory), free(blocks);
  return fault;
}
