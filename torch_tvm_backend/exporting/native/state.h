/* Copies a state tensor to or from a contiguous one of the caller's. */

static const char* text_of(const TVMFFIAny* arg) {
  if (arg->type_index == kTVMFFIStr) return ((const TVMFFIByteArray*)(arg->v_obj + 1))->data;
  return arg->type_index == kTVMFFISmallStr ? arg->v_bytes : arg->type_index == kTVMFFIRawStr ? arg->v_c_str : NULL;
}

/* For state with other strides, on the host. `own` and `given` mirror the two tensors. */
static void rearrange(const struct state* state, char* own, char* given, word bytes, int into_model) {
  word item = (state->type.dtype.bits + 7) / 8;
  for (word n = 0; n < bytes / item; n++) {
    word at = 0;
    for (word axis = state->type.rank - 1, rest = n; axis >= 0; rest /= state->type.axes[axis--].first)
      at += rest % state->type.axes[axis].first * state->strides[axis];
    if (into_model) memcpy(own + at * item, given + n * item, item);
    else memcpy(given + n * item, own + at * item, item);
  }
}

/* The VM, a state tensor's name, the caller's tensor, and whether that is the source. */
PACKED(copy_state) {
  const char* name = text_of(&args[1]);
  const struct state* state = states;
  if (!name) return fail("TypeError", "the state's name must be a string");
  while (state->bytes && strcmp(state->type.name, name)) state++;
  if (!state->bytes) return fail("KeyError", "the model has no state '%s'", name);
  struct instance* instance = find_instance(args[0].v_ptr);
  const DLTensor* tensor = tensor_of(&args[2]);
  word given, bytes, into_model = args[3].v_int64;
  TRY(check_type(tensor, &state->type, state->type.axes) || check_memory(tensor, name, &bytes));
  TRY(address_of(args[0].v_ptr, tensor, name, &instance, &given));
  word own = instance->state + state->offset;
  if (!state->strides) return copy_on_device(instance, into_model ? own : given, into_model ? given : own, bytes);
  char* host = malloc(state->bytes + bytes);
  if (!host) return fail("MemoryError", "out of memory");
  char* dense = host + state->bytes;
  int failed = transfer(instance, own, host, state->bytes, 0) || transfer(instance, given, dense, bytes, 0);
  if (!failed) {
    rearrange(state, host, dense, bytes, into_model);
    failed = into_model ? transfer(instance, own, host, state->bytes, 1) : transfer(instance, given, dense, bytes, 1);
  }
  free(host);
  return -failed;
}
