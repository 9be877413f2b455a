/* Linked into each exported module. It checks a call's tensors, and owns the memory that the kernels work in. */
#include "common.h"
#include "operands.h"
#include "weights.h"
#if CAPABILITY
#include "cuda.h"
#else
#include "cpu.h"
#endif

static void lock_instances(void) { pthread_mutex_lock(&instances_lock); }

static void unlock_instances(void) { pthread_mutex_unlock(&instances_lock); }

static void after_fork_in_child(void) {
  for (struct instance* each = instances; each; each = each->next) continue_in_child(each);
  unlock_instances();
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(lock_instances, unlock_instances, after_fork_in_child); }

static void close_instance(void* self) {
  struct instance *instance = self, **link = &instances;
  lock_instances();
  while (*link && *link != instance) link = &(*link)->next;
  if (*link) *link = instance->next;
  unlock_instances();
  close_device(instance);
  free(instance);
}

static int do_nothing(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) { return 0; }

/* A Relax function has nowhere to keep an object between calls, but the VM keeps the arguments of `save_function` for
as long as it lives. The VM passes itself as a C++ pointer, in which the object's header follows the vtable's address. */
static int keep_in_vm(void* vm, TVMFFIObjectHandle owner) {
  TVMFFIObject* module = (TVMFFIObject*)((void**)vm + 1);
  if (module->type_index != kTVMFFIModule) return fail("RuntimeError", "this model needs TVM " TVM_RELEASE "'s runtime");
  TVMFFIAny no = {.type_index = kTVMFFIBool}, save = {0}, result = {0};
  TRY(call_global("ffi.ModuleGetFunction", (TVMFFIAny[]){{kTVMFFIModule, .v_obj = module}, TEXT("save_function"), no}, 3, &save));
  TVMFFIAny args[] = {TEXT("reset"), TEXT("torch_tvm.instance"), no, {kTVMFFIFunction, .v_obj = owner}};
  int status = TVMFFIFunctionCall(save.v_obj, args, COUNT(args), &result);
  TVMFFIObjectDecRef(save.v_obj);
  return status;
}

static int open_instance(void* vm, DLDevice device, struct instance** opened) {
  TVMFFIObjectHandle owner;
  if (device.device_type != (CAPABILITY ? kDLCUDA : kDLCPU))
    return fail("ValueError", "this model was exported for %s, so its VM and its tensors must be on %s", ARCH,
                CAPABILITY ? "a CUDA device" : "the CPU");
  struct instance* instance = *opened = calloc(1, sizeof *instance);
  if (!instance) return fail("MemoryError", "out of memory");
  instance->vm = vm, instance->device = device;
  TRY(TVMFFIFunctionCreate(instance, do_nothing, close_instance, &owner));
  int failed = open_device(instance) || keep_in_vm(vm, owner);
  TVMFFIObjectDecRef(owner);
  if (failed) return -1;
  lock_instances();
  instance->next = instances, instances = instance;
  unlock_instances();
  return 0;
}

static struct instance* find_instance(void* vm) {
  lock_instances();
  struct instance* instance = instances;
  while (instance && instance->vm != vm) instance = instance->next;
  unlock_instances();
  return instance;
}

/* The first tensor that a VM sees says on which device its instance opens. */
static int address_of(void* vm, const DLTensor* tensor, const char* name, struct instance** instance, word* address) {
  if (!*instance) TRY(open_instance(vm, tensor->device, instance));
  DLDevice device = (*instance)->device;
  int pinned = device.device_type == kDLCPU && tensor->device.device_type == kDLCUDAHost;
  if (!pinned && memcmp(&tensor->device, &device, sizeof device))
    return fail("ValueError", "%s must be on %s:%d, as the model is", name, CAPABILITY ? "cuda" : "cpu", device.device_id);
  *address = (word)tensor->data + tensor->byte_offset;
  return 0;
}

/* The VM, a function's number, its inputs and outputs, and then each variant's two Relax functions of launches. */
PACKED(run) {
  const struct function* function = &functions[args[1].v_int64];
  const TVMFFIAny* operands = args + 2;
  struct call call = {find_instance(args[0].v_ptr), function};
  TRY(choose_variant(&call, operands) || check_outputs(&call, operands));
  const TVMFFIAny* launches = operands + function->operand_count + 2 * (call.variant - function->variants);
  call.in_order = launches[0], call.branched = launches[1];
  for (int n = 0; n < function->operand_count; n++) {
    const DLTensor* tensor = tensor_of(&operands[n]);
    TRY(check_memory(tensor, function->operands[n].name, &call.bytes[n]));
    TRY(address_of(args[0].v_ptr, tensor, function->operands[n].name, &call.instance, &call.addresses[n]));
  }
  TRY(check_apart(&call));
  return run_call(&call);
}

/* The VM, and any tensor on its device. */
PACKED(reset) {
  struct instance* instance = find_instance(args[0].v_ptr);
  return instance ? reset_state(instance) : open_instance(args[0].v_ptr, tensor_of(&args[1])->device, &instance);
}

#include "state.h"
#ifdef SAMPLE_BYTES
#include "samples.h"
#endif
