/* On a GPU, a call replays a CUDA graph on the caller's stream.

A function's first call launches its kernels one by one, which loads them. After that, tensors whose addresses recur
get a graph on those very addresses, and any others are copied through the arena, where one graph serves them all.

The driver's few functions are declared here, so that exporting needs no CUDA toolkit. */

enum { GRAPHS = 16, SIGHTINGS = 64, STALE_AFTER_CALLS = 1024, KERNEL_ALIGNMENT = 16 };
enum { NON_BLOCKING = 1, DISABLE_TIMING = 2, CAPTURE_RELAXED = 2, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };

typedef void* handle;
#define FOR_EACH_DRIVER_FUNCTION(F) \
  F(cuInit, unsigned) F(cuGetErrorString, int, const char**) F(cuDeviceGet, int*, int) \
  F(cuDeviceGetName, char*, int, int) F(cuDeviceGetAttribute, int*, int, int) \
  F(cuDevicePrimaryCtxRetain, handle*, int) F(cuCtxPushCurrent_v2, handle) F(cuCtxPopCurrent_v2, handle*) \
  F(cuCtxSynchronize, void) F(cuMemAlloc_v2, word*, size_t) F(cuMemFree_v2, word) \
  F(cuMemcpyHtoDAsync_v2, word, const void*, size_t, handle) F(cuMemcpyDtoDAsync_v2, word, word, size_t, handle) \
  F(cuMemsetD8Async, word, unsigned char, size_t, handle) F(cuStreamCreate, handle*, unsigned) \
  F(cuStreamDestroy_v2, handle) F(cuStreamSynchronize, handle) F(cuStreamWaitEvent, handle, handle, unsigned) \
  F(cuStreamIsCapturing, handle, int*) F(cuStreamBeginCapture_v2, handle, int) F(cuStreamEndCapture, handle, handle*) \
  F(cuEventCreate, handle*, unsigned) F(cuEventRecord, handle, handle) F(cuEventDestroy_v2, handle) \
  F(cuGraphInstantiateWithFlags, handle*, handle, unsigned long long) F(cuGraphLaunch, handle, handle) \
  F(cuGraphDestroy, handle) F(cuGraphExecDestroy, handle)
#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
#define FIND(name, ...) if (!(name = dlsym(driver, #name))) return fail("RuntimeError", "the NVIDIA driver lacks " #name);
#define CUDA(call) TRY(checked(call, #call))
FOR_EACH_DRIVER_FUNCTION(DECLARE)

struct graph { handle executable; word last_call, addresses[MAX_OPERANDS]; };
struct replays { word calls; handle staged; struct graph graphs[GRAPHS]; uint64_t sightings[SIGHTINGS]; };
struct gpu {
  handle context, streams[STREAMS], events[INSTRUCTIONS], forked, joined;
  int branch, branches_started;  /* of a capture: the current stream's number, and a bit for each in use */
  int has_run, has_changed_streams;
  handle last_stream, finished;
  struct replays replays[COUNT(functions)];
};

static int checked(int status, const char* call) {
  const char* reason = "unknown error";
  if (!status) return 0;
  cuGetErrorString(status, &reason);
  return fail("RuntimeError", "CUDA error in %.*s: %s", (int)strcspn(call, "("), call, reason);
}

static int check_card(int card) {
  int major, minor;
  char name[256];
  CUDA(cuDeviceGetAttribute(&major, CAPABILITY_MAJOR, card));
  CUDA(cuDeviceGetAttribute(&minor, CAPABILITY_MINOR, card));
  CUDA(cuDeviceGetName(name, sizeof name, card));
  if (10 * major + minor == CAPABILITY) return 0;
  return fail("RuntimeError", "this model was exported for %s, and this card is an %s (sm_%d%d)", ARCH, name, major, minor);
}

static int leave_context(int status) {
  handle context;
  cuCtxPopCurrent_v2(&context);
  return status;
}

static int reset_on_stream(struct instance* instance, struct call* unused, handle stream, int is_captured) {
  for (const struct state* each = states; each->bytes; each++) {
    word place = instance->state + each->offset;
    if (each->source == ZEROS) CUDA(cuMemsetD8Async(place, 0, each->bytes, stream));
    else CUDA(cuMemcpyDtoDAsync_v2(place, instance->weights + each->source, each->bytes, stream));
  }
  return 0;
}

static int upload(struct instance* instance) {
  struct gpu* gpu = instance->gpu;
  for (int n = 0; n < STREAMS; n++) CUDA(cuStreamCreate(&gpu->streams[n], NON_BLOCKING));
  CUDA(cuMemAlloc_v2(&instance->weights, WEIGHTS_BYTES + STATE_BYTES + ARENA_BYTES));
  instance->state = instance->weights + WEIGHTS_BYTES;
  instance->arena = instance->state + STATE_BYTES;
  CUDA(cuMemcpyHtoDAsync_v2(instance->weights, instance->mapping + WEIGHTS_HEADER_BYTES, WEIGHTS_BYTES, gpu->streams[0]));
  TRY(reset_on_stream(instance, NULL, gpu->streams[0], 0));
  CUDA(cuStreamSynchronize(gpu->streams[0]));
  unmap_weights(instance->mapping);
  instance->mapping = NULL;
  return 0;
}

static int open_device(struct instance* instance) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  int card;
  if (!driver) return fail("RuntimeError", "this model needs an NVIDIA driver: %s", dlerror());
  FOR_EACH_DRIVER_FUNCTION(FIND)
  CUDA(cuInit(0));
  CUDA(cuDeviceGet(&card, instance->device.device_id));
  TRY(check_card(card));
  if (!(instance->gpu = calloc(1, sizeof(struct gpu)))) return fail("MemoryError", "out of memory");
  CUDA(cuDevicePrimaryCtxRetain(&instance->gpu->context, card));
  CUDA(cuCtxPushCurrent_v2(instance->gpu->context));
  return leave_context(upload(instance));
}

/* Errors are ignored: when the process ends, the driver may have shut down already. */
static void close_device(struct instance* instance) {
  struct gpu* gpu = instance->gpu;
  if (gpu && gpu->context && !cuCtxPushCurrent_v2(gpu->context)) {
    cuCtxSynchronize();
    for (struct replays* each = gpu->replays; each < gpu->replays + COUNT(functions); each++) {
      if (each->staged) cuGraphExecDestroy(each->staged);
      for (int n = 0; n < GRAPHS; n++) if (each->graphs[n].executable) cuGraphExecDestroy(each->graphs[n].executable);
    }
    handle others[] = {gpu->forked, gpu->joined, gpu->finished};
    for (int n = 0; n < COUNT(others); n++) if (others[n]) cuEventDestroy_v2(others[n]);
    for (int n = 0; n < INSTRUCTIONS; n++) if (gpu->events[n]) cuEventDestroy_v2(gpu->events[n]);
    for (int n = 0; n < STREAMS; n++) if (gpu->streams[n]) cuStreamDestroy_v2(gpu->streams[n]);
    if (instance->weights) cuMemFree_v2(instance->weights);
    leave_context(0);
  }
  free(gpu);
}

static int record(handle* event, handle stream) {
  if (!*event) CUDA(cuEventCreate(event, DISABLE_TIMING));
  CUDA(cuEventRecord(*event, stream));
  return 0;
}

static int use_branch(struct instance* instance, int number) {
  struct gpu* gpu = instance->gpu;
  gpu->branch = number;
  if (number && !(gpu->branches_started >> number & 1)) CUDA(cuStreamWaitEvent(gpu->streams[number], gpu->forked, 0));
  gpu->branches_started |= 1 << number;
  return TVMFFIEnvSetStream(kDLCUDA, instance->device.device_id, gpu->streams[number], NULL);
}

PACKED(switch_stream) { return use_branch((struct instance*)args[0].v_int64, args[1].v_int64); }

PACKED(mark_step) {
  struct gpu* gpu = ((struct instance*)args[0].v_int64)->gpu;
  return record(&gpu->events[args[1].v_int64], gpu->streams[gpu->branch]);
}

PACKED(await_step) {
  struct gpu* gpu = ((struct instance*)args[0].v_int64)->gpu;
  CUDA(cuStreamWaitEvent(gpu->streams[gpu->branch], gpu->events[args[1].v_int64], 0));
  return 0;
}

static int launch_on_branches(struct call* call, const word* addresses) {
  struct gpu* gpu = call->instance->gpu;
  gpu->branches_started = 0;
  TRY(record(&gpu->forked, gpu->streams[0]) || use_branch(call->instance, 0) || launch(call, call->branched, addresses));
  for (int n = 1; n < STREAMS; n++) {
    if (!(gpu->branches_started >> n & 1)) continue;
    TRY(record(&gpu->joined, gpu->streams[n]));
    CUDA(cuStreamWaitEvent(gpu->streams[0], gpu->joined, 0));
  }
  return 0;
}

static int capture(struct call* call, const word* addresses, handle callers_stream, handle* executable) {
  handle graph = NULL, first = call->instance->gpu->streams[0];
  CUDA(cuStreamBeginCapture_v2(first, CAPTURE_RELAXED));
  int failed = launch_on_branches(call, addresses), status = cuStreamEndCapture(first, &graph);
  TVMFFIEnvSetStream(kDLCUDA, call->instance->device.device_id, callers_stream, NULL);
  if (!failed && !status) status = cuGraphInstantiateWithFlags(executable, graph, 0);
  if (graph) cuGraphDestroy(graph);
  return failed ? -1 : checked(status, "capturing a graph");
}

/* The graph for this call's own addresses, which may be yet to capture. NULL if they do not deserve one. */
static struct graph* graph_for(struct replays* replays, const struct call* call) {
  struct graph* oldest = replays->graphs;
  for (struct graph* each = oldest; each < replays->graphs + GRAPHS; each++) {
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
  oldest->executable = NULL;
  memcpy(oldest->addresses, call->addresses, sizeof call->addresses);
  return oldest;
}

static int replay(struct call* call, const word* addresses, handle stream, handle* executable) {
  if (!*executable) TRY(capture(call, addresses, stream, executable));
  CUDA(cuGraphLaunch(*executable, stream));
  return 0;
}

/* Without a `graph`, the kernels are launched one by one. */
static int run_on_copies(struct call* call, handle stream, handle* graph) {
  const struct function* function = &functions[call->number];
  const struct operand* operands = function->operands;
  word staged[MAX_OPERANDS];
  for (int n = 0; n < function->operand_count; n++) {
    staged[n] = call->instance->arena + operands[n].staged_at;
    if (operands[n].is_read) CUDA(cuMemcpyDtoDAsync_v2(staged[n], call->addresses[n], operands[n].bytes, stream));
  }
  TRY(graph ? replay(call, staged, stream, graph) : launch(call, call->in_order, staged));
  for (int n = 0; n < function->operand_count; n++)
    if (operands[n].is_written) CUDA(cuMemcpyDtoDAsync_v2(call->addresses[n], staged[n], operands[n].bytes, stream));
  return 0;
}

static int run_on_stream(struct instance* instance, struct call* call, handle stream, int is_captured) {
  struct replays* replays = &instance->gpu->replays[call->number];
  int replaying = USES_GRAPHS && replays->calls++ && !is_captured, aligned = 1;
  for (int n = 0; n < MAX_OPERANDS; n++) aligned &= call->addresses[n] % KERNEL_ALIGNMENT == 0;
  if (!replaying) return aligned ? launch(call, call->in_order, call->addresses) : run_on_copies(call, stream, NULL);
  struct graph* graph = aligned ? graph_for(replays, call) : NULL;
  if (!graph) return run_on_copies(call, stream, &replays->staged);
  graph->last_call = replays->calls;
  return replay(call, call->addresses, stream, &graph->executable);
}

typedef int work(struct instance*, struct call*, handle stream, int is_captured);

/* Calls share the arena and the state, so each follows the one before, on whichever stream that was. An event for each
call costs time, and so there is none until a second stream appears. */
static int in_turn(struct instance* instance, work* run, struct call* call) {
  struct gpu* gpu = instance->gpu;
  handle stream = TVMFFIEnvGetStream(kDLCUDA, instance->device.device_id);
  int is_captured = 0;
  if (stream) CUDA(cuStreamIsCapturing(stream, &is_captured));
  if (is_captured) return run(instance, call, stream, 1);
  if (gpu->has_run && stream != gpu->last_stream) {
    if (gpu->finished) CUDA(cuStreamWaitEvent(stream, gpu->finished, 0));
    else CUDA(cuCtxSynchronize());
    gpu->has_changed_streams = 1;
  }
  gpu->has_run = 1, gpu->last_stream = stream;
  TRY(run(instance, call, stream, 0));
  return gpu->has_changed_streams ? record(&gpu->finished, stream) : 0;
}

static int in_context(struct instance* instance, work* run, struct call* call) {
  CUDA(cuCtxPushCurrent_v2(instance->gpu->context));
  return leave_context(in_turn(instance, run, call));
}

static int run_call(struct call* call) { return in_context(call->instance, run_on_stream, call); }

static int reset_state(struct instance* instance) { return in_context(instance, reset_on_stream, NULL); }
