/* On a GPU, a call replays a CUDA graph on the caller's stream.

A function's first call at some sizes launches its kernels one by one. After that, tensors whose addresses recur get a
graph on those very addresses, and any others are copied through the arena, where one graph serves them all. */
#include "kernels.h"

enum { GRAPHS = 16, SIGHTINGS = 64, STALE_AFTER_CALLS = 1024, KERNEL_ALIGNMENT = 16 };
/* Where sizes vary, so many are remembered. Each has fewer graphs, and earns those on its own addresses by so many
calls. All their graphs together have at most MAX_NODES. */
enum { KNOWN_SIZES = MAX_SIZES ? 1024 : 0, SIZED_GRAPHS = 4, EARNING_CALLS = 16, MAX_STAGED = 64 << 20 };

struct graph { handle executable; word last_call, addresses[MAX_OPERANDS]; };
struct replays { word calls; handle staged; struct graph graphs[GRAPHS]; uint64_t sightings[SIGHTINGS]; };
/* One function at one set of sizes. It has been refused a graph `refusals` times since the call `waiting_since`. */
struct known { word key, last_call, nodes, refusals, waiting_since; };
struct gpu {
  handle context, upload_stream, last_stream, finished;
  int has_run, has_changed_streams, is_inherited;
  word sized_calls, nodes;
  struct loaded_kernel loaded[COUNT(kernels)];
  struct known known[KNOWN_SIZES];
  struct replays replays[KNOWN_SIZES + COUNT(functions)];  /* for each of those, and each function of fixed shapes */
};

static void drop_graphs(struct replays* replays) {
  if (!replays->calls) return;  /* and its pages stay untouched */
  if (replays->staged) cuGraphExecDestroy(replays->staged);
  for (int n = 0; n < GRAPHS; n++) if (replays->graphs[n].executable) cuGraphExecDestroy(replays->graphs[n].executable);
  memset(replays, 0, sizeof *replays);
}

static int check_card(int card, int* uses_ptx) {
  int major, minor, shared_bytes;
  char name[256];
  CUDA(cuDeviceGetAttribute(&major, CAPABILITY_MAJOR, card));
  CUDA(cuDeviceGetAttribute(&minor, CAPABILITY_MINOR, card));
  CUDA(cuDeviceGetName(name, sizeof name, card));
  if (!(*uses_ptx = 10 * major + minor != CAPABILITY)) return 0;
  if (!ptx_at || 10 * major + minor < CAPABILITY)
    return fail("RuntimeError", "this model was exported for %s, and this card is an %s (sm_%d%d)", ARCH, name, major, minor);
  CUDA(cuDeviceGetAttribute(&shared_bytes, SHARED_BYTES_FOR_A_BLOCK, card));
  if (shared_bytes >= SHARED_BYTES) return 0;
  return fail("RuntimeError", "this model was exported for %s and needs %lld bytes of shared memory, and an %s has %d; export for sm_%d%d",
              ARCH, SHARED_BYTES, name, shared_bytes, major, minor);
}

static int leave_context(int status) {
  handle context;
  cuCtxPopCurrent_v2(&context);
  return status;
}

static int reset_on_stream(struct instance* instance, void* unused, handle stream, int is_captured) {
  for (const struct state* each = states; each->bytes; each++) {
    word place = instance->state + each->offset;
    if (each->source == ZEROS) CUDA(cuMemsetD8Async(place, 0, each->bytes, stream));
    else CUDA(cuMemcpyDtoDAsync_v2(place, instance->weights + each->source, each->bytes, stream));
  }
  return 0;
}

/* A copy from pageable memory returns once it has read its source. */
static int place_weights(struct instance* instance, word at, const char* piece, word bytes) {
  CUDA(cuMemcpyHtoDAsync_v2(instance->weights + at, piece, bytes, instance->gpu->upload_stream));
  return 0;
}

static int upload(struct instance* instance, int uses_ptx) {
  struct gpu* gpu = instance->gpu;
  CUDA(cuStreamCreate(&gpu->upload_stream, NON_BLOCKING));
  CUDA(cuMemAlloc_v2(&instance->weights, WEIGHTS_BYTES + STATE_BYTES + ARENA_BYTES));
  instance->state = instance->weights + WEIGHTS_BYTES;
  instance->arena = instance->state + STATE_BYTES;
  TRY(load_kernels(gpu->loaded, uses_ptx) || read_weights(place_weights, instance) || reset_on_stream(instance, NULL, gpu->upload_stream, 0));
  CUDA(cuStreamSynchronize(gpu->upload_stream));
  return 0;
}

static int open_device(struct instance* instance) {
  int card, uses_ptx;
  TRY(open_driver());
  CUDA(cuDeviceGet(&card, instance->device.device_id));
  TRY(check_card(card, &uses_ptx));
  if (!(instance->gpu = calloc(1, sizeof(struct gpu)))) return fail("MemoryError", "out of memory");
  CUDA(cuDevicePrimaryCtxRetain(&instance->gpu->context, card));
  CUDA(cuCtxPushCurrent_v2(instance->gpu->context));
  return leave_context(upload(instance, uses_ptx));
}

/* Errors are ignored: when the process ends, the driver may have shut down already. */
static void close_device(struct instance* instance) {
  struct gpu* gpu = instance->gpu;
  if (gpu && gpu->context && !gpu->is_inherited && !cuCtxPushCurrent_v2(gpu->context)) {
    cuCtxSynchronize();
    for (int n = 0; n < COUNT(gpu->replays); n++) drop_graphs(&gpu->replays[n]);
    for (int n = 0; n < COUNT(kernels); n++) if (gpu->loaded[n].module) cuModuleUnload(gpu->loaded[n].module);
    if (gpu->finished) cuEventDestroy_v2(gpu->finished);
    if (gpu->upload_stream) cuStreamDestroy_v2(gpu->upload_stream);
    if (instance->weights) cuMemFree_v2(instance->weights);
    leave_context(0);
  }
  free(gpu);
}

static void continue_in_child(struct instance* instance) { instance->gpu->is_inherited = 1; }

static int record(handle* event, handle stream) {
  if (!*event) CUDA(cuEventCreate(event, DISABLE_TIMING));
  CUDA(cuEventRecord(*event, stream));
  return 0;
}

static void forget(struct gpu* gpu, struct known* known) {
  drop_graphs(&gpu->replays[known - gpu->known]);
  gpu->nodes -= known->nodes;
  *known = (struct known){0};
}

/* New sizes take the place of the least recently used ones, and if possible of some that have no graph. */
static struct known* known_for(struct gpu* gpu, const struct call* call) {
  word key = 0;
  for (int n = 0; n < call->function->size_count; n++) key = key * call->function->sizes[n].count + call->at[n];
  key = key * COUNT(functions) + (call->function - functions) + 1;
  struct known *found = gpu->known, *end = found + KNOWN_SIZES;
  while (found < end && found->key != key) found++;
  if (found == end) {
    for (struct known* each = found = gpu->known; each < end; each++)
      if (!each->nodes != !found->nodes ? !each->nodes : each->last_call < found->last_call) found = each;
    forget(gpu, found);
    found->key = key;
  }
  found->last_call = ++gpu->sized_calls;
  return found;
}

/* Once the budget is spent, sizes give way only to others that were called EARNING_CALLS times while they lay idle.
Otherwise traffic of many sizes would build a graph in every call. */
static int reserve_nodes(struct gpu* gpu, struct known* known, word nodes) {
  if (gpu->nodes + nodes > MAX_NODES) {
    if (!known->refusals++) known->waiting_since = known->last_call;
    if (known->refusals < EARNING_CALLS) return 0;
    known->refusals = 0;
  }
  while (gpu->nodes + nodes > MAX_NODES) {
    struct known* idlest = known;
    for (struct known* each = gpu->known; each < gpu->known + KNOWN_SIZES; each++)
      if (each->nodes && each->last_call < idlest->last_call) idlest = each;
    if (idlest->last_call >= known->waiting_since) return 0;
    forget(gpu, idlest);
  }
  gpu->nodes += nodes, known->nodes += nodes;
  return 1;
}

/* The graph for this call's own addresses, which may be yet to build. NULL if they do not deserve one. */
static struct graph* graph_for(struct replays* replays, struct known* known, const struct call* call) {
  struct graph* oldest = replays->graphs;
  for (struct graph* each = oldest; each < replays->graphs + (known ? SIZED_GRAPHS : GRAPHS); each++) {
    if (each->executable && !memcmp(each->addresses, call->addresses, sizeof call->addresses)) return each;
    if (each->last_call < oldest->last_call) oldest = each;
  }
  uint64_t hash = 1;
  for (int n = 0; n < MAX_OPERANDS; n++) hash = (hash ^ hash >> 29 ^ call->addresses[n]) * 0x9E3779B97F4A7C15u;
  int recurs = 0;
  for (int n = 0; n < SIGHTINGS; n++) recurs |= replays->sightings[n] == hash;
  replays->sightings[replays->calls % SIGHTINGS] = hash;
  if (!recurs || (oldest->executable && replays->calls - oldest->last_call < STALE_AFTER_CALLS)) return NULL;
  if (oldest->executable) cuGraphExecDestroy(oldest->executable);
  else if (known && !reserve_nodes(call->instance->gpu, known, call->variant->instructions)) return NULL;
  oldest->executable = NULL;
  memcpy(oldest->addresses, call->addresses, sizeof call->addresses);
  return oldest;
}

static int replay(struct call* call, const word* addresses, handle stream, handle* executable) {
  if (!*executable) TRY(record_graph(call, call->instance->gpu->loaded, addresses, executable));
  CUDA(cuGraphLaunch(*executable, stream));
  return 0;
}

/* Without a `graph`, the kernels are launched one by one. */
static int run_on_copies(struct call* call, handle stream, handle* graph) {
  const struct function* function = call->function;
  const struct operand* operands = function->operands;
  word staged[MAX_OPERANDS];
  for (int n = 0; n < function->operand_count; n++) {
    staged[n] = call->instance->arena + call->variant->staged_at[n];
    if (operands[n].is_read) CUDA(cuMemcpyDtoDAsync_v2(staged[n], call->addresses[n], call->bytes[n], stream));
  }
  TRY(graph ? replay(call, staged, stream, graph) : launch_on_stream(call, call->instance->gpu->loaded, staged, stream));
  for (int n = 0; n < function->operand_count; n++)
    if (operands[n].is_written) CUDA(cuMemcpyDtoDAsync_v2(call->addresses[n], staged[n], call->bytes[n], stream));
  return 0;
}

static int run_on_stream(struct instance* instance, void* given, handle stream, int is_captured) {
  struct call* call = given;
  struct gpu* gpu = instance->gpu;
  struct known* known = call->function->size_count ? known_for(gpu, call) : NULL;
  struct replays* replays = &gpu->replays[known ? known - gpu->known : KNOWN_SIZES + (call->function - functions)];
  int replaying = USES_GRAPHS && replays->calls++ && !is_captured, aligned = 1;
  word bytes = 0;
  for (int n = 0; n < MAX_OPERANDS; n++) aligned &= call->addresses[n] % KERNEL_ALIGNMENT == 0, bytes += call->bytes[n];
  int may_stage = !known || !aligned || bytes <= MAX_STAGED;
  if (replaying && aligned && (!known || !may_stage || replays->calls > EARNING_CALLS)) {
    struct graph* graph = graph_for(replays, known, call);
    if (graph) return graph->last_call = replays->calls, replay(call, call->addresses, stream, &graph->executable);
  }
  if (replaying && may_stage && (!known || replays->staged || reserve_nodes(gpu, known, call->variant->instructions)))
    return run_on_copies(call, stream, &replays->staged);
  return aligned ? launch_on_stream(call, gpu->loaded, call->addresses, stream) : run_on_copies(call, stream, NULL);
}

typedef int work(struct instance*, void* argument, handle stream, int is_captured);

/* Calls share the arena and the state, so each follows the one before, on whichever stream that was. An event for each
call costs time, and so there is none until a second stream appears. */
static int in_turn(struct instance* instance, work* run, void* argument) {
  struct gpu* gpu = instance->gpu;
  handle stream = TVMFFIEnvGetStream(kDLCUDA, instance->device.device_id);
  int is_captured = 0;
  if (stream) CUDA(cuStreamIsCapturing(stream, &is_captured));
  if (is_captured) return run(instance, argument, stream, 1);
  if (gpu->has_run && stream != gpu->last_stream) {
    if (gpu->finished) CUDA(cuStreamWaitEvent(stream, gpu->finished, 0));
    else CUDA(cuCtxSynchronize());
    gpu->has_changed_streams = 1;
  }
  gpu->has_run = 1, gpu->last_stream = stream;
  TRY(run(instance, argument, stream, 0));
  return gpu->has_changed_streams ? record(&gpu->finished, stream) : 0;
}

static int in_context(struct instance* instance, work* run, void* argument) {
  if (instance->gpu->is_inherited)
    return fail("RuntimeError", "CUDA does not survive fork: load the model after forking, or start processes with spawn");
  CUDA(cuCtxPushCurrent_v2(instance->gpu->context));
  return leave_context(in_turn(instance, run, argument));
}

static int run_call(struct call* call) { return in_context(call->instance, run_on_stream, call); }

static int reset_state(struct instance* instance) { return in_context(instance, reset_on_stream, NULL); }

struct copy { word to, from, bytes; };

static int copy_on_stream(struct instance* instance, void* given, handle stream, int is_captured) {
  const struct copy* copy = given;
  CUDA(cuMemcpyDtoDAsync_v2(copy->to, copy->from, copy->bytes, stream));
  return 0;
}

static int copy_on_device(struct instance* instance, word to, word from, word bytes) {
  return in_context(instance, copy_on_stream, &(struct copy){to, from, bytes});
}

static int upload_on_stream(struct instance* instance, void* given, handle stream, int is_captured) {
  const struct copy* copy = given;
  CUDA(cuMemcpyHtoDAsync_v2(copy->to, (void*)copy->from, copy->bytes, stream));
  return 0;
}

static int download_on_stream(struct instance* instance, void* given, handle stream, int is_captured) {
  const struct copy* copy = given;
  CUDA(cuMemcpyDtoHAsync_v2((void*)copy->to, copy->from, copy->bytes, stream));
  CUDA(cuStreamSynchronize(stream));
  return 0;
}

static int transfer(struct instance* instance, word device, char* host, word bytes, int to_device) {
  if (to_device) return in_context(instance, upload_on_stream, &(struct copy){device, (word)host, bytes});
  return bytes ? in_context(instance, download_on_stream, &(struct copy){(word)host, device, bytes}) : 0;
}
