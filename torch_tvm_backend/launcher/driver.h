/* The few parts of cuda.h that we use, so that building needs no CUDA toolkit. */

enum { NON_BLOCKING = 1, DISABLE_TIMING = 2, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, SHARED_BYTES_FOR_A_BLOCK = 97 };
enum { MAX_DYNAMIC_SHARED_BYTES = 8, NON_PORTABLE_CLUSTER_SIZE = 14 };  /* CUfunction_attribute */
enum { CLUSTER_DIMENSION = 4, PROGRAMMATIC_SERIALIZATION = 6 };  /* CUlaunchAttributeID */
enum { PROGRAMMATIC_PORT = 1, PROGRAMMATIC_DEPENDENCY = 1 };

typedef void* handle;
struct extents { unsigned grid[3], block[3], shared_bytes; };
struct launch_attribute { int id, padding; _Alignas(8) unsigned value[16]; };
struct launch_config { struct extents extents; handle stream; struct launch_attribute* attributes; unsigned attribute_count; };
struct kernel_node { handle function; struct extents extents; void **parameters, **extra; handle kernel, context; };
struct edge_data { unsigned char from_port, to_port, type, reserved[5]; };

#define FOR_EACH_DRIVER_FUNCTION(F) \
  F(cuInit, unsigned) F(cuGetErrorString, int, const char**) F(cuDeviceGet, int*, int) \
  F(cuDeviceGetName, char*, int, int) F(cuDeviceGetAttribute, int*, int, int) \
  F(cuDevicePrimaryCtxRetain, handle*, int) F(cuCtxPushCurrent_v2, handle) F(cuCtxPopCurrent_v2, handle*) \
  F(cuCtxGetDevice, int*) F(cuCtxSynchronize, void) F(cuMemAlloc_v2, word*, size_t) F(cuMemFree_v2, word) \
  F(cuMemcpyHtoDAsync_v2, word, const void*, size_t, handle) F(cuMemcpyDtoDAsync_v2, word, word, size_t, handle) \
  F(cuMemcpyDtoHAsync_v2, void*, word, size_t, handle) \
  F(cuMemsetD8Async, word, unsigned char, size_t, handle) F(cuStreamCreate, handle*, unsigned) \
  F(cuStreamDestroy_v2, handle) F(cuStreamSynchronize, handle) F(cuStreamWaitEvent, handle, handle, unsigned) \
  F(cuStreamIsCapturing, handle, int*) F(cuEventCreate, handle*, unsigned) F(cuEventRecord, handle, handle) \
  F(cuEventDestroy_v2, handle) F(cuModuleLoadData, handle*, const void*) F(cuModuleUnload, handle) \
  F(cuModuleGetFunction, handle*, handle, const char*) F(cuFuncSetAttribute, handle, int, int) \
  F(cuLaunchKernelEx, const struct launch_config*, handle, void**, void**) F(cuGraphCreate, handle*, unsigned) \
  F(cuGraphAddKernelNode_v2, handle*, handle, const handle*, size_t, const struct kernel_node*) \
  F(cuGraphKernelNodeSetAttribute, handle, int, const void*) \
  F(cuGraphAddDependencies_v2, handle, const handle*, const handle*, const struct edge_data*, size_t) \
  F(cuGraphInstantiateWithFlags, handle*, handle, unsigned long long) F(cuGraphLaunch, handle, handle) \
  F(cuGraphDestroy, handle) F(cuGraphExecDestroy, handle)
#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
#define FIND(name, ...) if (!(name = dlsym(driver, #name))) return fail("RuntimeError", "the NVIDIA driver lacks " #name);
#define CUDA(call) TRY(checked(call, #call))
FOR_EACH_DRIVER_FUNCTION(DECLARE)

static int checked(int status, const char* call) {
  const char* reason = NULL;
  if (!status) return 0;
  cuGetErrorString(status, &reason);
  return fail("RuntimeError", "CUDA error in %.*s: %s", (int)strcspn(call, "("), call, reason ?: "unknown error");
}

static int open_driver(void) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver) return fail("RuntimeError", "this model needs an NVIDIA driver: %s", dlerror());
  FOR_EACH_DRIVER_FUNCTION(FIND)
  CUDA(cuInit(0));
  return 0;
}
