/* Stands in for libcuda and libcudart, against NVIDIA's own header. It runs no kernel, and prints what it is asked.

A "cubin" is the kernel's source, as TVM keeps it without a driver, unless the model was exported with a target. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef ALWAYS_IN_CONTEXT
#define ALWAYS_IN_CONTEXT 0
#endif

static long nodes, events, graphs, contexts = ALWAYS_IN_CONTEXT;
#define LOG(...) (printf(__VA_ARGS__), puts(""), fflush(stdout), contexts ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT)
#define QUIET(name, ...) CUresult name(__VA_ARGS__) { return CUDA_SUCCESS; }
#define GIVING(name, value, type, ...) CUresult name(type* result, ##__VA_ARGS__) { *result = (type)(value); return CUDA_SUCCESS; }

QUIET(cuInit, unsigned flags) QUIET(cuCtxSynchronize, void) QUIET(cuModuleUnload, CUmodule module)
QUIET(cuStreamDestroy, CUstream stream) QUIET(cuEventDestroy, CUevent event) QUIET(cuGraphDestroy, CUgraph graph)
QUIET(cuMemFree, CUdeviceptr address)
QUIET(cuMemsetD8Async, CUdeviceptr address, unsigned char value, size_t bytes, CUstream stream)
GIVING(cuDeviceGet, index, CUdevice, int index) GIVING(cuDevicePrimaryCtxRetain, 1, CUcontext, CUdevice device)
GIVING(cuCtxGetDevice, 1, CUdevice) GIVING(cuStreamCreate, 99, CUstream, unsigned flags) GIVING(cuEventCreate, ++events, CUevent, unsigned flags)
GIVING(cuGraphCreate, (nodes = 0, 1L), CUgraph, unsigned flags)
GIVING(cuMemAlloc, aligned_alloc(256, bytes), CUdeviceptr, size_t bytes)

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute what, CUdevice device) {
  int capability = atoi(getenv("FAKE_CAPABILITY") ?: "90");
  *value = what == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? capability / 10
         : what == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? capability % 10
         : what == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? atoi(getenv("FAKE_SHARED_BYTES") ?: "0") : 0;
  return CUDA_SUCCESS;
}

static const char* compiled_kind(const char* image) { return !memcmp(image, "\177ELF", 4) ? "cubin" : strstr(image, ".target sm_") ? "ptx" : NULL; }
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return *module = (CUmodule)image, compiled_kind(image) ? LOG("image %s", compiled_kind(image)) : CUDA_SUCCESS;
}
GIVING(cuModuleGetFunction, compiled_kind((char*)module) ? "compiled()" : strstr((char*)module, name), CUfunction, CUmodule module, const char* name)

CUresult cuDeviceGetName(char* name, int length, CUdevice device) { return strcpy(name, "fake"), CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult status, const char** text) { return *text = "refused", CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult status, const char** text) { return cuGetErrorString(status, text); }
static void refuse_forked_child(void) {
  static pid_t owner;
  if (owner && owner != getpid()) abort();
  owner = getpid();
}
CUresult cuCtxPushCurrent(CUcontext context) { return refuse_forked_child(), contexts++, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext* context) { return contexts--, CUDA_SUCCESS; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) { return *status = 0, CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream stream) { return LOG("synchronize %ld", (long)stream); }
CUresult cuEventRecord(CUevent event, CUstream stream) { return LOG("record %ld %ld", (long)stream, (long)event); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) { return LOG("wait %ld %ld", (long)stream, (long)event); }
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) { return LOG("replay %ld", (long)stream); }
CUresult cuGraphInstantiateWithFlags(CUgraphExec* built, CUgraph graph, unsigned long long flags) {
  return *built = (CUgraphExec)++graphs, LOG("build %ld %ld", graphs, nodes);
}
CUresult cuGraphExecDestroy(CUgraphExec graph) { return LOG("destroy %ld", (long)graph); }

#define COPY(name, to_type, from_type) \
  CUresult name(to_type to, from_type from, size_t bytes, CUstream stream) { \
    return memcpy((void*)to, (const void*)from, bytes), LOG("copy %ld", (long)stream); \
  }
COPY(cuMemcpyHtoDAsync, CUdeviceptr, const void*) COPY(cuMemcpyDtoHAsync, void*, CUdeviceptr) COPY(cuMemcpyDtoDAsync, CUdeviceptr, CUdeviceptr)

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType dtype, cuuint32_t rank, void* address, const cuuint64_t* shape,
                                const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  return memcpy(map, &address, sizeof address), CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute what, int value) {
  return what == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? LOG("allow %d", value) : CUDA_ERROR_INVALID_VALUE;
}

/* Its name, its sizes, and the first word of each parameter. */
static CUresult log_kernel(const char* what, CUfunction function, unsigned blocks, unsigned threads, unsigned shared, void** parameters) {
  const char* text = (const char*)function;
  printf("%s %.*s %u %u %u", what, (int)strcspn(text, "("), text, blocks, threads, shared);
  for (; *text != ')'; text++) if (*text == '(' || *text == ',') printf(" %ld", *(long*)*parameters++);
  return LOG("%s", "");
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
  CUresult status = log_kernel("launch", function, config->gridDimX, config->blockDimX, config->sharedMemBytes, parameters);
  for (CUlaunchAttribute* each = config->attrs; each < config->attrs + config->numAttrs; each++) {
    if (each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) cuGraphKernelNodeSetAttribute(NULL, each->id, &each->value);
    else if (each->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION && each->value.programmaticStreamSerializationAllowed)
      (void)LOG("early %ld", (long)config->hStream);
  }
  return config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ == 1 ? status : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count, const CUDA_KERNEL_NODE_PARAMS* given) {
  *node = (CUgraphNode)++nodes;
  if (given->extra || given->kern || given->ctx) return CUDA_ERROR_INVALID_VALUE;
  return log_kernel("node", given->func, given->gridDimX, given->blockDimX, given->sharedMemBytes, given->kernelParams);
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode node, CUkernelNodeAttrID what, const CUkernelNodeAttrValue* value) {
  if (what != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION || value->clusterDim.y * value->clusterDim.z != 1) return CUDA_ERROR_INVALID_VALUE;
  return LOG("cluster %u", value->clusterDim.x);
}

CUresult cuGraphAddDependencies(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to, const CUgraphEdgeData* edge, size_t count) {
  int programmatic = edge && edge->type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC && !edge->to_port &&
                     edge->from_port == CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
  return LOG("edge %ld %ld %d", (long)*from - 1, (long)*to - 1, programmatic);
}

/* TVM's allocator. Outside a context of ours, this would change the caller's device. */
int cudaSetDevice(int index) { return refuse_forked_child(), contexts ? 0 : LOG("device %d", index), 0; }
int cudaMemGetInfo(size_t* unused, size_t* total) { return 0; }
int cudaMalloc(void** address, size_t bytes) { return !(*address = aligned_alloc(256, bytes)); }
int cudaFree(void* address) { return refuse_forked_child(), free(address), 0; }
int cudaGetDevice(int* index) { return refuse_forked_child(), *index = 1, 0; }
