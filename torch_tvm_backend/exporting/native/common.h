/* What an exported module knows of itself. The tables are in model.h, which each export generates. */
#include "../../launcher/ffi.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* An input or an output. On a GPU, `staged_at` is the place in the arena that can stand in for it. */
struct operand { const char* name; DLDataType dtype; int rank; const word* shape; word bytes, staged_at; int is_read, is_written; };
/* One set of shapes. `slots` lists the addresses that its launches take: an operand's number, WEIGHTS or STATE. */
struct function { const struct operand* operands; int operand_count; const int* slots; int slot_count; };
/* `source` is the offset of its first value among the weights, or ZEROS. */
struct state { word offset, bytes, source; };
enum { WEIGHTS = -1, STATE = -2, ZEROS = -1 };

#include "model.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof(*(array))))
#define TEXT(value) ((TVMFFIAny){.type_index = kTVMFFIRawStr, .v_c_str = (value)})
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
