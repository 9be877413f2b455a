/* Runs the file's sample calls, and compares their results with eager's answers. See samples.py. */
#include <math.h>

static double small_float(unsigned bits, int exponent_bits, int fraction_bits, int has_infinity) {
  int top = (1 << exponent_bits) - 1, exponent = bits >> fraction_bits & top, one = 1 << fraction_bits, fraction = bits % one;
  double size = ldexp(exponent ? one + fraction : 2 * fraction, exponent - top / 2 - fraction_bits);
  if (exponent == top && (has_infinity || fraction == one - 1)) size = fraction ? NAN : INFINITY;
  return bits >> (exponent_bits + fraction_bits) ? -size : size;
}

static double element(const char* memory, DLDataType dtype, word at) {
  uint64_t bits = 0;
  memcpy(&bits, memory + at * (dtype.bits / 8), dtype.bits / 8);
  switch (dtype.code) {
    case kDLInt: return (int64_t)(bits << (64 - dtype.bits)) >> (64 - dtype.bits);
    case kDLBfloat: return small_float(bits, 8, 7, 1);
    case kDLFloat8_e4m3fn: return small_float(bits, 4, 3, 0);
    case kDLFloat8_e5m2: return small_float(bits, 5, 2, 1);
    case kDLFloat: return dtype.bits == 16 ? small_float(bits, 5, 10, 1) : dtype.bits == 32 ? ((float*)memory)[at] : ((double*)memory)[at];
    default: return bits;
  }
}

/* For floats, the relative error in the Euclidean norm. For others, the share of elements that differ. */
static double error_of(const struct answer* answer, const char* memory) {
  const struct probe { word at; double value; }* probes = (const void*)(sample_data + answer->probes_at);
  double differing = 0, squared_error = 0, squared_norm = 0;
  for (const struct probe* each = probes; each < probes + answer->count; each++) {
    double got = element(memory, answer->dtype, each->at), wanted = each->value;
    if (isfinite(wanted)) squared_norm += wanted * wanted;
    if (got == wanted || (isnan(got) && isnan(wanted))) continue;
    differing++, squared_error += isfinite(got - wanted) ? (got - wanted) * (got - wanted) : INFINITY;
  }
  int is_float = answer->dtype.code != kDLInt && answer->dtype.code != kDLUInt && answer->dtype.code != kDLBool;
  return is_float ? sqrt(squared_error / (squared_norm ?: 1)) : differing / answer->count;
}

/* `host` mirrors the device's `scratch`, and is followed by a copy of the state. */
static int run_sample(struct instance* instance, const struct sample* sample, TVMFFIAny into, word scratch, char* host) {
  const struct function* function = &functions[sample->function];
  DLTensor tensors[MAX_OPERANDS];
  TVMFFIAny result = {0}, args[MAX_OPERANDS + 2] = {{.type_index = kTVMFFIOpaquePtr, .v_ptr = instance->vm}, into};
  word bytes = sample->offsets[function->operand_count], *extents = (word*)sample->extents;
  memset(host, 0xFF, bytes);  /* NaNs, so that an output which is not written shows */
  for (int n = 0; n < function->operand_count; n++) {
    const struct operand* operand = &function->operands[n];
    word start = sample->offsets[n], end = sample->offsets[n + 1];
    tensors[n] = (DLTensor){(void*)(scratch + start), instance->device, operand->rank, operand->dtype, extents};
    args[n + 2] = (TVMFFIAny){.type_index = kTVMFFIDLTensorPtr, .v_ptr = &tensors[n]};
    extents += operand->rank;
    for (word at = start; n < function->input_count && at < end; at += sample->blocks[n].bytes)
      memcpy(host + at, sample_data + sample->blocks[n].at, min_of(sample->blocks[n].bytes, end - at));
  }
  TRY(reset_state(instance) || transfer(instance, scratch, host, bytes, 1));
  TRY(call_global("vm.builtin.invoke_closure", args, function->operand_count + 2, &result));
  return transfer(instance, scratch, host, bytes, 0) || transfer(instance, instance->state, host + SAMPLE_BYTES, STATE_BYTES, 0);
}

struct verdict { const struct answer* answer; double error; };

static int is_worse(struct verdict a, struct verdict b) { return !b.answer || (a.answer && a.error / a.answer->limit > b.error / b.answer->limit); }

static int check_samples(struct instance* instance, const TVMFFIAny* into, word scratch, char* host, TVMFFIAny* result) {
  struct verdict overall = {0};
  int last_excused = -1;
  for (int n = 0; n < COUNT(samples); n++) {
    const struct sample* sample = &samples[n];
    struct verdict worst = {0};
    for (int round = 0; round < (CAPABILITY ? 3 : 1); round++) {  /* a GPU launches kernels at first, and then graphs */
      TRY(run_sample(instance, sample, into[sample->function], scratch, host));
      for (const struct answer* each = sample->answers; each < sample->answers + sample->answer_count; each++) {
        const char* memory = host + (each->operand == STATE ? SAMPLE_BYTES + each->offset : sample->offsets[each->operand]);
        struct verdict verdict = {each, error_of(each, memory)};
        if (is_worse(verdict, worst)) worst = verdict;
      }
    }
    if (!worst.answer || worst.error <= worst.answer->limit) overall = is_worse(worst, overall) ? worst : overall;
    else if (sample->is_one_of_three && last_excused != n / 3) last_excused = n / 3;
    else return fail("RuntimeError", "the model differs from eager: %s of %s is off by %.2g, and the limit is %.2g",
                     worst.answer->name, sample->description, worst.error, worst.answer->limit);
  }
  char text[256];
  size_t length = sprintf(text, "The model matches eager on %d sample call%s", COUNT(samples), COUNT(samples) == 1 ? "" : "s");
  if (overall.answer) length += sprintf(text + length, ": the error is %.2g, and the limit %.2g", overall.error, overall.answer->limit);
  return TVMFFIStringFromByteArray(&(TVMFFIByteArray){text, length}, result);
}

/* The VM, a tensor of SAMPLE_BYTES on its device, and each function's `_into`. It leaves the state reset. */
PACKED(check) {
  struct instance* instance = find_instance(args[0].v_ptr);
  const DLTensor* scratch = tensor_of(&args[1]);
  if (!instance) TRY(open_instance(args[0].v_ptr, scratch->device, &instance));
  char* host = malloc(SAMPLE_BYTES + STATE_BYTES);
  if (!host) return fail("MemoryError", "out of memory");
  int failed = check_samples(instance, args + 2, (word)scratch->data + scratch->byte_offset, host, result);
  free(host);
  return -(reset_state(instance) || failed);
}
