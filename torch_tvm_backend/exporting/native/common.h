/* What an exported module knows of itself. The tables are in model.h, which each export generates. */
#include "../../launcher/ffi.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* Its extents are first, first + step and so on up to last. Axes of one `size` are at the same place among theirs. */
struct axis { word first, last, step; int size; };
/* An input or an output. An output's extents come from `locate`. */
struct operand { const char* name; DLDataType dtype; int rank; const struct axis* axes; int is_read, is_written; };
/* One plan. From each size's place, `locate` gives all the outputs' extents, and the numbers that the launches take.
`slots` lists the addresses that follow those: an operand's number, WEIGHTS or STATE. On a GPU, `staged_at` has a place
in the arena that can stand in for each operand. */
struct variant {
  void (*locate)(const word* at, word* extents, word* numbers);
  const word* staged_at;
  const int* slots;
  int slot_count, number_count, instructions;
};
/* A call's entry in its function's `table`, which names a variant, is the sum of each size's `offsets` at its place. */
struct size { word count; const int* offsets; };
struct function {
  const struct operand* operands;
  int operand_count, input_count;
  const struct size* sizes;
  int size_count;
  const unsigned char* table;
  const struct variant* variants;
};
/* `source` is the offset of its first value among the weights, or ZEROS. `strides` is NULL if it is contiguous. */
struct state { word offset, bytes, source; struct operand type; const word* strides; };
/* As in samples.py. Blocks and probes lie in `sample_data`, and `extents` has those of all operands in a row. */
struct block { word at, bytes; };
struct answer { const char* name; DLDataType dtype; int operand; word offset, probes_at, count; double limit; };
struct sample {
  int function;
  const char* description;
  const word *extents, *offsets;
  const struct block* blocks;
  const struct answer* answers;
  int answer_count, is_one_of_three;
};
enum { WEIGHTS = -1, STATE = -2, ZEROS = -1, FIXED = -1 };

static inline word div_of(word a, word b) { return a / b - (a % b < 0); }  /* rounds down, for a positive b */
static inline word min_of(word a, word b) { return a < b ? a : b; }
static inline word max_of(word a, word b) { return a > b ? a : b; }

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
struct call {
  struct instance* instance;
  const struct function* function;
  const struct variant* variant;
  TVMFFIAny in_order, branched;
  word at[MAX_SIZES + 1], addresses[MAX_OPERANDS], bytes[MAX_OPERANDS];
};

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
  const struct variant* variant = call->variant;
  word numbers[MAX_NUMBERS + 1];
  TVMFFIAny result = {0}, args[MAX_NUMBERS + MAX_OPERANDS + 6] = {
      {.type_index = kTVMFFIOpaquePtr, .v_ptr = instance->vm}, launches, INTEGER(instance), INTEGER(instance->arena)};
  int count = 4;
  variant->locate(call->at, NULL, numbers);
  for (int n = 0; n < variant->number_count; n++) args[count++] = INTEGER(numbers[n]);
  for (int n = 0; n < variant->slot_count; n++) {
    int slot = variant->slots[n];
    args[count++] = INTEGER(slot == WEIGHTS ? instance->weights : slot == STATE ? instance->state : addresses[slot]);
  }
  return call_global("vm.builtin.invoke_closure", args, count, &result);
}
