/* A GPU model's kernels, whose host code is pointed at our launcher. */
#include "../../launcher/driver.h"
#include "../../launcher/launches.h"

static __thread struct loaded_kernel* current_kernels;  /* those of the instance that is being called */

static int load_kernels(struct loaded_kernel* loaded, int uses_ptx) {
  for (int n = 0; n < COUNT(kernels); n++) {
    struct kernel kernel = kernels[n];
    if (uses_ptx) kernel.cubin_at = ptx_at[n];
    TRY(load_kernel(&kernel, cubins, &loaded[n]));
  }
  return 0;
}

static int launch_listed(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  const struct kernel* kernel = self;
  return launch_kernel(current_launcher, kernel, &current_kernels[kernel - kernels], args, count);
}

static TVMFFIObjectHandle kernel_functions[COUNT(kernels)];

/* Host code finds each function through this, once. */
static int find_function(TVMFFIObjectHandle library, const char* name, TVMFFIObjectHandle* found) {
  for (int n = 0; n < COUNT(kernels); n++) {
    if (strcmp(name, kernels[n].name)) continue;
    if (!kernel_functions[n]) TRY(TVMFFIFunctionCreate((void*)&kernels[n], launch_listed, NULL, &kernel_functions[n]));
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
  current_kernels = loaded, current_launcher = &(struct launcher){stream};
  return launch(call, call->in_order, addresses);
}

struct branched_call { const struct call* call; const word* addresses; };

static int launch_branched(const void* given) {
  const struct branched_call* each = given;
  return launch(each->call, each->call->branched, each->addresses);
}

static int record_graph(const struct call* call, struct loaded_kernel* loaded, const word* addresses, handle* executable) {
  current_kernels = loaded;
  return build_graph(launch_branched, &(struct branched_call){call, addresses}, call->variant->instructions, executable);
}
