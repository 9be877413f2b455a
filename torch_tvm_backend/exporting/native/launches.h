/* Each kernel's host code calls `launch_kernel`, which launches it on a stream or adds it to a CUDA graph.

Graphs are built node by node. A stream capture would be broken by any other thread that synchronizes the device. */

enum { DEFAULT_SHARED_BYTES = 48 << 10, PORTABLE_CLUSTER_SIZE = 8 };

struct loaded_kernel { handle module, function; unsigned shared_bytes; };
/* Where a call's kernels go. In a graph, the plan's streams are lanes: chains of nodes, with edges between them. */
struct launcher {
  struct loaded_kernel* loaded;
  handle stream, graph;
  int lane, awaited_count;
  handle last[STREAMS], marked[INSTRUCTIONS], awaited[INSTRUCTIONS];  /* nodes */
};

static __thread struct launcher* current_launcher;

static int load_kernels(struct loaded_kernel* loaded) {
  for (int n = 0; n < COUNT(kernels); n++) {
    CUDA(cuModuleLoadData(&loaded[n].module, cubins + kernels[n].cubin_at));
    CUDA(cuModuleGetFunction(&loaded[n].function, loaded[n].module, kernels[n].name));
  }
  return 0;
}

PACKED(switch_stream) { current_launcher->lane = args[1].v_int64; return 0; }

PACKED(mark_step) {
  current_launcher->marked[args[1].v_int64] = current_launcher->last[current_launcher->lane];
  return 0;
}

PACKED(await_step) {
  current_launcher->awaited[current_launcher->awaited_count++] = current_launcher->marked[args[1].v_int64];
  return 0;
}

/* Over a programmatic edge a kernel may start early, and then waits on the device for its predecessor's results. */
static int add_edge(handle graph, handle from, handle to, int is_programmatic) {
  struct edge_data programmatic = {.from_port = PROGRAMMATIC_PORT, .type = PROGRAMMATIC_DEPENDENCY};
  if (from) CUDA(cuGraphAddDependencies_v2(graph, &from, &to, is_programmatic ? &programmatic : NULL, 1));
  return 0;
}

static int add_node(struct launcher* to, const struct kernel_node* parameters, const unsigned* cluster, int starts_early) {
  handle node;
  CUDA(cuGraphAddKernelNode_v2(&node, to->graph, NULL, 0, parameters));
  if (cluster) CUDA(cuGraphKernelNodeSetAttribute(node, CLUSTER_DIMENSION, cluster));
  TRY(add_edge(to->graph, to->last[to->lane], node, starts_early));
  for (int n = 0; n < to->awaited_count; n++) TRY(add_edge(to->graph, to->awaited[n], node, starts_early));
  to->last[to->lane] = node, to->awaited_count = 0;
  return 0;
}

/* The arguments are the kernel's own, and then its launch's sizes. */
static int launch_kernel(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  const struct kernel* kernel = self;
  struct launcher* to = current_launcher;
  struct loaded_kernel* loaded = &to->loaded[kernel - kernels];
  int own = strlen(kernel->parameters);
  void* parameters[own + 1];
  float narrowed[own + 1];
  for (int n = 0; n < own; n++) {
    parameters[n] = kernel->parameters[n] == TENSOR_MAP ? args[n].v_ptr : (void*)&args[n].v_int64;
    if (kernel->parameters[n] == FLOAT32) narrowed[n] = args[n].v_float64, parameters[n] = &narrowed[n];
  }
  unsigned sizes[] = {1, 1, 1, 1, 1, 1, 0, 1, 1, 1};  /* the extents, and then the cluster's */
  for (int n = own; n < count; n++) if (args[n].v_int64) sizes[kernel->sizes[n - own] - '0'] = args[n].v_int64;
  struct extents extents;
  memcpy(&extents, sizes, sizeof extents);
  struct launch_attribute attributes[] = {{CLUSTER_DIMENSION, .value = {sizes[7], sizes[8], sizes[9]}}, {PROGRAMMATIC_SERIALIZATION, .value = {1}}};
  unsigned cluster = sizes[7] * sizes[8] * sizes[9];
  if (cluster > PORTABLE_CLUSTER_SIZE) CUDA(cuFuncSetAttribute(loaded->function, NON_PORTABLE_CLUSTER_SIZE, 1));
  if (extents.shared_bytes >= DEFAULT_SHARED_BYTES && extents.shared_bytes > loaded->shared_bytes) {
    CUDA(cuFuncSetAttribute(loaded->function, MAX_DYNAMIC_SHARED_BYTES, extents.shared_bytes));
    loaded->shared_bytes = extents.shared_bytes;
  }
  if (to->graph) {
    struct kernel_node node = {loaded->function, extents, parameters};
    return add_node(to, &node, cluster > 1 ? attributes[0].value : NULL, kernel->starts_early);
  }
  unsigned attribute_count = (cluster > 1) + kernel->starts_early;
  struct launch_config config = {extents, to->stream, attribute_count ? attributes + (cluster == 1) : NULL, attribute_count};
  CUDA(cuLaunchKernelEx(&config, loaded->function, parameters, NULL));
  return 0;
}

static TVMFFIObjectHandle kernel_functions[COUNT(kernels)];

/* Host code finds each function through this, once. */
static int find_function(TVMFFIObjectHandle library, const char* name, TVMFFIObjectHandle* found) {
  for (int n = 0; n < COUNT(kernels); n++) {
    if (strcmp(name, kernels[n].name)) continue;
    if (!kernel_functions[n]) TRY(TVMFFIFunctionCreate((void*)&kernels[n], launch_kernel, NULL, &kernel_functions[n]));
    *found = kernel_functions[n];
    return 0;
  }
  return TVMFFIEnvModLookupFromImports(library, name, found);
}

REPLACING_TVMS int (*__TVMFFIEnvModLookupFromImports)(TVMFFIObjectHandle, const char*, TVMFFIObjectHandle*) = find_function;

__attribute__((destructor)) static void release_kernel_functions(void) {
  for (int n = 0; n < COUNT(kernels); n++) TVMFFIObjectDecRef(kernel_functions[n]);
}

static int launch_on_stream(const struct call* call, struct loaded_kernel* loaded, const word* addresses, handle stream) {
  current_launcher = &(struct launcher){loaded, stream};
  return launch(call, call->in_order, addresses);
}

static int build_graph(const struct call* call, struct loaded_kernel* loaded, const word* addresses, handle* executable) {
  struct launcher* to = current_launcher = &(struct launcher){loaded};
  CUDA(cuGraphCreate(&to->graph, 0));
  int failed = launch(call, call->branched, addresses) ||
               checked(cuGraphInstantiateWithFlags(executable, to->graph, 0), "cuGraphInstantiate");
  cuGraphDestroy(to->graph);
  return -failed;
}
