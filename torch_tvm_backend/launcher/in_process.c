/* The launcher for `torch.compile`, whose kernels arrive one by one and may run on any device. */
#include "ffi.h"
#include "driver.h"
#include "launches.h"

enum { DEVICES = 64 };

struct adopted { struct kernel kernel; const char* cubin; struct loaded_kernel* on[DEVICES]; };

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

/* A thread that has not used CUDA yet has no context. The runtime would give it that of device 0. */
static int current_device(int* device) {
  handle context;
  if (!cuCtxGetDevice(device)) return *device < DEVICES ? 0 : fail("RuntimeError", "at most %d GPUs are supported", DEVICES);
  CUDA(cuDeviceGet(device, 0));
  CUDA(cuDevicePrimaryCtxRetain(&context, *device));
  CUDA(cuCtxPushCurrent_v2(context));
  return 0;
}

static int load_once(struct adopted* adopted, int device) {
  struct loaded_kernel loaded = {0}, *kept;
  if (adopted->on[device]) return 0;
  TRY(load_kernel(&adopted->kernel, adopted->cubin, &loaded));
  if (!(kept = malloc(sizeof loaded))) return fail("MemoryError", "out of memory");
  *kept = loaded;
  __atomic_store_n(&adopted->on[device], kept, __ATOMIC_RELEASE);
  return 0;
}

static int launch_adopted(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  struct adopted* adopted = self;
  int device;
  TRY(current_device(&device));
  if (!__atomic_load_n(&adopted->on[device], __ATOMIC_ACQUIRE)) {
    pthread_mutex_lock(&loading);
    int failed = load_once(adopted, device);
    pthread_mutex_unlock(&loading);
    TRY(failed);
  }
  struct launcher on_stream = {.stream = TVMFFIEnvGetStream(kDLCUDA, device)};
  return launch_kernel(current_launcher ?: &on_stream, &adopted->kernel, adopted->on[device], args, count);
}

/* A copy of a string or of bytes, in whichever form TVM passes them. */
static char* kept_text(const TVMFFIAny* arg) {
  if (arg->type_index == kTVMFFIRawStr) return strdup(arg->v_c_str);
  int is_small = arg->type_index == kTVMFFISmallStr || arg->type_index == kTVMFFISmallBytes;
  TVMFFIByteArray text = is_small ? (TVMFFIByteArray){arg->v_bytes, arg->small_str_len}
                                  : *(TVMFFIByteArray*)(arg->type_index == kTVMFFIByteArrayPtr ? arg->v_ptr : (void*)(arg->v_obj + 1));
  char* copy = calloc(text.size + 1, 1);
  return copy ? memcpy(copy, text.data, text.size) : NULL;
}

/* From a kernel's name, parameters, sizes, `starts_early` and cubin, the function that its host code calls. */
PACKED(kernel) {
  if (!cuGraphExecDestroy) TRY(open_driver());
  struct adopted* adopted = calloc(1, sizeof *adopted);
  struct kernel kernel = {kept_text(&args[0]), 0, kept_text(&args[1]), kept_text(&args[2]), args[3].v_int64};
  if (!adopted || !kernel.name || !kernel.parameters || !kernel.sizes || !(adopted->cubin = kept_text(&args[4])))
    return fail("MemoryError", "out of memory");
  adopted->kernel = kernel;
  TVMFFIObjectHandle function;
  TRY(TVMFFIFunctionCreate(adopted, launch_adopted, NULL, &function));
  *result = (TVMFFIAny){kTVMFFIFunction, .v_obj = function};
  return 0;
}

static int call_back(const void* function) {
  TVMFFIAny nothing = {0};
  return TVMFFIFunctionCall((void*)function, NULL, 0, &nothing);
}

/* From a function that launches kernels, and the number of its plan's instructions, a CUgraphExec. */
PACKED(build_graph) {
  handle executable;
  int device;
  TRY(current_device(&device) || build_graph(call_back, args[0].v_obj, args[1].v_int64, &executable));
  *result = INTEGER(executable);
  return 0;
}
