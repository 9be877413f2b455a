/* Each kernel's host code calls `launch_kernel`, which launches it on a stream or adds it to a CUDA graph.

Graphs are built node by node. A stream capture would be broken by any other thread that synchronizes the device. */

enum { DEFAULT_SHARED_BYTES = 48 << 10, PORTABLE_CLUSTER_SIZE = 8, LANES = 64 };
enum { TENSOR_MAP = 't', FLOAT32 = 'f' };  /* among a kernel's `parameters` */

struct loaded_kernel { handle module, function; unsigned shared_bytes; };
/* Where a call's kernels go. In a graph, the plan's streams are lanes: chains of nodes, with edges between them. */
struct launcher {
  handle stream, graph;
  int lane, awaited_count;
  handle last[LANES], *marked, *awaited;  /* nodes */
};

static __thread struct launcher* current_launcher;

static int load_kernel(const struct kernel* kernel, const char* cubins, struct loaded_kernel* loaded) {
  CUDA(cuModuleLoadData(&loaded->module, cubins + kernel->cubin_at));
  CUDA(cuModuleGetFunction(&loaded->function, loaded->module, kernel->name));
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
static int launch_kernel(struct launcher* to, const struct kernel* kernel, struct loaded_kernel* loaded, const TVMFFIAny* args, int count) {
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

/* A graph of what `launch_all` launches, for a plan of so many instructions. */
static int build_graph(int (*launch_all)(const void*), const void* argument, int instructions, handle* executable) {
  struct launcher to = {0};
  CUDA(cuGraphCreate(&to.graph, 0));
  to.marked = calloc(2 * instructions + 1, sizeof(handle));
  to.awaited = to.marked + instructions;
  current_launcher = &to;
  int failed = (to.marked ? launch_all(argument) : fail("MemoryError", "out of memory")) ||
               checked(cuGraphInstantiateWithFlags(executable, to.graph, 0), "cuGraphInstantiate");
  current_launcher = NULL;
  cuGraphDestroy(to.graph);
  free(to.marked);
  return -failed;
}
