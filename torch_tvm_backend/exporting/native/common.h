/* What an exported module knows of itself. The tables are in model.h, which each export generates. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

typedef int64_t word;

/* An input or an output. On a GPU, `staged_at` is the place in the arena that can stand in for it. */
struct operand { const char* name; DLDataType dtype; int rank; const word* shape; word bytes, staged_at; int is_read, is_written; };
/* One set of shapes. `slots` lists the addresses that its launches take: an operand's number, WEIGHTS or STATE. */
struct function { const struct operand* operands; int operand_count; const int* slots; int slot_count; };
/* `source` is the offset of its first value among the weights, or ZEROS. */
struct state { word offset, bytes, source; };
/* A GPU's. `parameters` has a letter for each, and `sizes` a digit for each size that its host code passes after them. */
struct kernel { const char* name; word cubin_at; const char *parameters, *sizes; int starts_early; };
enum { WEIGHTS = -1, STATE = -2, ZEROS = -1, TENSOR_MAP = 't', FLOAT32 = 'f' };

#include "model.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof(*(array))))
#define TRY(call) do { if (call) return -1; } while (0)
#define INTEGER(value) ((TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = (word)(value)})
#define TEXT(value) ((TVMFFIAny){.type_index = kTVMFFIRawStr, .v_c_str = (value)})
/* A function that the Relax VM finds as torch_tvm.NAME. */
#define PACKED(name) \
  __attribute__((visibility("default"))) int name(void*, const TVMFFIAny*, int32_t, TVMFFIAny*) \
      __asm__("__tvm_ffi_torch_tvm." #name); \
  int name(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result)
/* Generated code calls TVM's runtime through weak pointers, which TVM sets on loading unless they are hidden. */
#define REPLACING_TVMS __attribute__((visibility("hidden")))

/* The memory that belongs to one Relax VM. */
struct instance {
  struct instance* next;
  void* vm;
  DLDevice device;
  word weights, state, arena;  /* addresses on the device */
  struct gpu* gpu;
  struct pool* pool;
};

static struct instance* instances;
static pthread_mutex_t instances_lock = PTHREAD_MUTEX_INITIALIZER;

/* One call. `in_order` and `branched` are Relax functions that launch the kernels, the second on several streams. */
struct call { struct instance* instance; int number; TVMFFIAny in_order, branched; word addresses[MAX_OPERANDS]; };

__attribute__((format(printf, 2, 3))) static int fail(const char* kind, const char* format, ...) {
  char message[PATH_MAX + 1024];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  TVMFFIErrorSetRaisedFromCStr(kind, message);
  return -1;
}

static int call_global(const char* name, TVMFFIAny* args, int count, TVMFFIAny* result) {
  TVMFFIObjectHandle function;
  TRY(TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &function));
  if (!function) return fail("RuntimeError", "this build of TVM's runtime lacks %s", name);
  int status = TVMFFIFunctionCall(function, args, count, result);
  TVMFFIObjectDecRef(function);
  return status;
}

static int launch(const struct call* call, TVMFFIAny launches, const word* addresses) {
  const struct instance* instance = call->instance;
  const struct function* function = &functions[call->number];
  TVMFFIAny result = {0}, args[MAX_OPERANDS + 6] = {
      {.type_index = kTVMFFIOpaquePtr, .v_ptr = instance->vm}, launches, INTEGER(instance), INTEGER(instance->arena)};
  for (int n = 0; n < function->slot_count; n++) {
    int slot = function->slots[n];
    args[4 + n] = INTEGER(slot == WEIGHTS ? instance->weights : slot == STATE ? instance->state : addresses[slot]);
  }
  return call_global("vm.builtin.invoke_closure", args, 4 + function->slot_count, &result);
}
