/* Checks a call's tensors, reads its sizes off them, and chooses its variant. */

static DLTensor* tensor_of(const TVMFFIAny* arg) {
  if (arg->type_index == kTVMFFITensor) return (DLTensor*)(arg->v_obj + 1);
  return arg->type_index == kTVMFFIDLTensorPtr ? arg->v_ptr : NULL;
}

static void fix_axes(struct axis* axes, const word* extents, int rank) {
  for (int n = 0; n < rank; n++) axes[n] = (struct axis){extents[n], extents[n], 1, FIXED};
}

/* As in float32[1, 3, 128..640/16]. */
static const char* spell(char text[256], DLDataType dtype, int rank, const struct axis* axes) {
  static const char* kinds[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
  int at = dtype.code == kDLBool ? sprintf(text, "bool[")
                                 : sprintf(text, "%s%d[", dtype.code < COUNT(kinds) ? kinds[dtype.code] : "float", dtype.bits);
  for (const struct axis* axis = axes; axis < axes + rank && at < 180; axis++) {
    at += sprintf(text + at, "%s%lld", axis > axes ? ", " : "", (long long)axis->first);
    if (axis->size != FIXED) at += sprintf(text + at, "..%lld", (long long)axis->last);
    if (axis->step != 1) at += sprintf(text + at, "/%lld", (long long)axis->step);
  }
  return strcat(text, "]");
}

static int check_type(const DLTensor* tensor, const struct operand* wanted, const struct axis* axes) {
  if (!tensor) return fail("TypeError", "%s must be a tensor", wanted->name);
  int fits = !memcmp(&tensor->dtype, &wanted->dtype, sizeof(DLDataType)) && tensor->ndim == wanted->rank;
  for (int n = 0; fits && n < wanted->rank; n++) {
    word extent = tensor->shape[n];
    fits = extent == axes[n].first || (extent > axes[n].first && extent <= axes[n].last && (extent - axes[n].first) % axes[n].step == 0);
  }
  if (fits) return 0;
  char ours[256], theirs[256];
  struct axis given[tensor->ndim + 1];
  fix_axes(given, tensor->shape, tensor->ndim);
  return fail("ValueError", "%s must be %s, and is %s", wanted->name, spell(ours, wanted->dtype, wanted->rank, axes),
              spell(theirs, tensor->dtype, tensor->ndim, given));
}

static int choose_variant(struct call* call, const TVMFFIAny* inputs) {
  const struct function* function = call->function;
  struct { const char* name; int axis; long long extent; } first[MAX_SIZES + 1] = {0};  /* where each size was read */
  word entry = 0;
  for (int n = 0; n < function->input_count; n++) {
    const struct operand* operand = &function->operands[n];
    const DLTensor* tensor = tensor_of(&inputs[n]);
    TRY(check_type(tensor, operand, operand->axes));
    for (int d = 0; d < operand->rank; d++) {
      struct axis axis = operand->axes[d];
      if (axis.size == FIXED) continue;
      long long extent = tensor->shape[d], place = (extent - axis.first) / axis.step;
      if (!first[axis.size].name) {
        first[axis.size].name = operand->name, first[axis.size].axis = d, first[axis.size].extent = extent;
        entry += function->sizes[axis.size].offsets[call->at[axis.size] = place];
      } else if (place != call->at[axis.size]) {
        return fail("ValueError", "axis %d of %s must be %lld, since axis %d of %s is %lld, and is %lld", d, operand->name,
                    (long long)(axis.first + axis.step * call->at[axis.size]), first[axis.size].axis, first[axis.size].name,
                    first[axis.size].extent, extent);
      }
    }
  }
  call->variant = &function->variants[function->table[entry]];
  return 0;
}

static int check_outputs(const struct call* call, const TVMFFIAny* operands) {
  word extents[MAX_EXTENTS + 1], *next = extents;
  struct axis axes[MAX_EXTENTS + 1];
  call->variant->locate(call->at, extents, NULL);
  for (int n = call->function->input_count; n < call->function->operand_count; n++) {
    const struct operand* operand = &call->function->operands[n];
    fix_axes(axes, next, operand->rank);
    TRY(check_type(tensor_of(&operands[n]), operand, axes));
    next += operand->rank;
  }
  return 0;
}

/* Also gives its size. */
static int check_memory(const DLTensor* tensor, const char* name, word* bytes) {
  *bytes = (tensor->dtype.bits + 7) / 8;
  for (int axis = 0; axis < tensor->ndim; axis++) *bytes *= tensor->shape[axis];
  if (!*bytes) return 0;
  for (word axis = tensor->ndim - 1, step = 1; axis >= 0 && tensor->strides; step *= tensor->shape[axis--])
    if (tensor->shape[axis] > 1 && tensor->strides[axis] != step) return fail("ValueError", "%s must be contiguous", name);
  return tensor->data ? 0 : fail("ValueError", "%s has no data", name);
}

static int check_apart(const struct call* call) {
  const struct operand* operands = call->function->operands;
  const word *addresses = call->addresses, *bytes = call->bytes;
  for (int a = 0; a < call->function->operand_count; a++)
    for (int b = 0; b < call->function->operand_count && operands[a].is_written; b++)
      if (a != b && addresses[a] < addresses[b] + bytes[b] && addresses[b] < addresses[a] + bytes[a])
        return fail("ValueError", "the model writes %s, which must not overlap %s", operands[a].name, operands[b].name);
  return 0;
}

static int make_shape(const word* extents, int rank, TVMFFIAny* shape) {
  TVMFFIAny args[rank + 1];
  for (int n = 0; n < rank; n++) args[n] = INTEGER(extents[n]);
  return call_global("ffi.Shape", args, rank, shape);
}

/* From the VM, a function's number and its inputs, an array of its outputs' shapes. */
PACKED(shapes) {
  struct call call = {.function = &functions[args[1].v_int64]};
  TRY(choose_variant(&call, args + 2));
  word extents[MAX_EXTENTS + 1], *next = extents;
  call.variant->locate(call.at, extents, NULL);
  TVMFFIAny shapes[MAX_OPERANDS] = {0};
  int outputs = call.function->operand_count - call.function->input_count, failed = 0;
  for (int n = 0; n < outputs && !failed; n++) {
    int rank = call.function->operands[call.function->input_count + n].rank;
    failed = make_shape(next, rank, &shapes[n]);
    next += rank;
  }
  failed = failed || call_global("ffi.Array", shapes, outputs, result);
  for (int n = 0; n < outputs; n++) TVMFFIObjectDecRef(shapes[n].v_obj);
  return -failed;
}

/* From the VM, a shape and an item's bytes, the shape of a storage for it. The VM's pool keeps a buffer of each size
that it is ever asked for, so there are only powers of two. */
PACKED(storage_shape) {
  const TVMFFIShapeCell* shape = (const TVMFFIShapeCell*)(args[1].v_obj + 1);
  word bytes = args[2].v_int64, rounded = 1;
  for (size_t n = 0; n < shape->size; n++) bytes *= shape->data[n];
  while (rounded < bytes) rounded *= 2;
  return make_shape(&rounded, 1, result);
}
