/* TVM's calling convention and its errors, for our C. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

typedef int64_t word;

#define TRY(call) do { if (call) return -1; } while (0)
#define INTEGER(value) ((TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = (word)(value)})
/* A function that TVM finds as torch_tvm.NAME. */
#define PACKED(name) \
  __attribute__((visibility("default"))) int packed_##name(void*, const TVMFFIAny*, int32_t, TVMFFIAny*) \
      __asm__("__tvm_ffi_torch_tvm." #name); \
  int packed_##name(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result)

/* A GPU's. `parameters` has a letter for each, and `sizes` a digit for each size that its host code passes after them. */
struct kernel { const char* name; word cubin_at; const char *parameters, *sizes; int starts_early; };

__attribute__((format(printf, 2, 3))) static int fail(const char* kind, const char* format, ...) {
  char message[PATH_MAX + 1024];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  TVMFFIErrorSetRaisedFromCStr(kind, message);
  return -1;
}
