// attention.cuh for the CPU.
static float tanh_approxf(float x) { return tanhf(x); }

#define __popc __builtin_popcount
#define __ffs __builtin_ffs
static uint ballot(bool condition) {
  uint votes = 0;
  block->lanes[threadIdx.x][0] = condition;
  sync_warp();
  for (int lane = 0; lane < 32; lane++) votes |= of_lane(lane)[0] << lane;
  sync_warp();
  return votes;
}
static float shuffle_from(float value, int lane) { return shuffle(value, lane); }
static uint low_halves(uint a, uint b) { return (a & 0xffff) | b << 16; }
static uint high_halves(uint a, uint b) { return a >> 16 | (b & 0xffff0000); }
static uint load_relaxed(const ushort* p) { return *p; }

// Distributed shared memory

static void cluster_arrive() { fiber->cluster_generation = reach(cluster_gate, threads * cluster); }
static void cluster_wait() { while (cluster_gate.generation == fiber->cluster_generation) pause_fiber(); }
static void store_remote_async(int address, int barrier, int rank, float a, float b, float c, float d) {
  in_peer(rank, [&] {
    set_in_flight(address, 16, true), progress++;
    defer(barrier_at(barrier).copies, [=] {
      *(float4*)shared_at(address, 16) = {a, b, c, d};
      set_in_flight(address, 16, false), update(barrier, 0, -16);
    });
  });
}

// Warpgroups

static void pingpong_wait(int group) { pass(block->named[group + 2], 256); }
static void pingpong_arrive(int group) { reach(block->named[group + 2], 256); }
static void fence_operand(uint*) {}
#define exp2_ftz exp2f
static float __fmul_rn(float a, float b) { return a * b; }
template <Type type, int columns> static void starting_wgmma(float* d, uint64_t a, uint64_t b) {
  start_wgmma(a, b, [=] { memset(d, 0, columns / 2 * sizeof(float)), add_product<type, columns>(d, a, b); });
}
// With A in registers, a 16-bit B is MN-major and an 8-bit one K-major.
static uint word_of_b(Type type, uint64_t b, int k, int column) {
  return type >= int8 ? matrix_half_row(b, column, k / 4)[k % 4] : transposed_pair(b, k, column);
}
template <Type type, int columns> static void register_wgmma(float* d, const uint* a, uint64_t b) {
  start_wgmma(b, b, [=] {
    int lane = threadIdx.x % 32;
    for (int n = 0; n < 4; n++) of_lane(lane)[n] = a[n];
    sync_warp();
    for (int i = 0; i < columns / 2; i++)
      for (int k = 0; k < 8; k++)
        d[i] += word_product(type, of_lane(lane / 4 * 4 + k % 4)[i / 2 % 2 + k / 4 * 2], word_of_b(type, b, k, i / 4 * 8 + lane % 4 * 2 + i % 2));
    sync_warp();
  });
}
template <Type type, int columns> static void starting_register_wgmma(float* d, const uint* a, uint64_t b) {
  start_wgmma(b, b, [=] { memset(d, 0, columns / 2 * sizeof(float)); });
  register_wgmma<type, columns>(d, a, b);
}
static uint four_e4m3(float a, float b, float c, float d) { return pair_float8_e4m3fn(a, b) | pair_float8_e4m3fn(c, d) << 16; }
