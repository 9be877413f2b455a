/* On the CPU, the kernels read the weights straight from the file. */

#define REQUIRE(feature, present) \
  if (!(present)) \
    return fail("RuntimeError", "this model was exported for %s, and this CPU lacks %s", ARCH, feature);

static int allocate(word* address, word bytes) {
  void* memory;
  if (posix_memalign(&memory, 4096, bytes)) return fail("MemoryError", "cannot allocate %lld bytes", (long long)bytes);
  *address = (word)memory;
  return 0;
}

static int reset_state(struct instance* instance) {
  for (const struct state* each = states; each->bytes; each++) {
    void* place = (void*)(instance->state + each->offset);
    if (each->source == ZEROS) memset(place, 0, each->bytes);
    else memcpy(place, (void*)(instance->weights + each->source), each->bytes);
  }
  return 0;
}

static int open_device(struct instance* instance) {
  FOR_EACH_CPU_FEATURE(REQUIRE)
  instance->weights = (word)(instance->mapping + WEIGHTS_HEADER_BYTES);
  return allocate(&instance->arena, ARENA_BYTES) || allocate(&instance->state, STATE_BYTES) || reset_state(instance);
}

static void close_device(struct instance* instance) {
  free((void*)instance->arena);
  free((void*)instance->state);
}

/* Left alone, TVM's pool takes half the logical cores even without hyper-threading, and pins its threads and the caller
to the first of them, where every other process's are too. Each calling thread has a pool of its own. */
static int configure_threads(void) {
  enum { SHARE_ALL_CORES = -3 };
  static __thread int is_configured;
  cpu_set_t allowed;
  if (is_configured || sched_getaffinity(0, sizeof allowed, &allowed)) return 0;
  is_configured = 1;
  const char* wanted = getenv("TVM_NUM_THREADS") ?: getenv("OMP_NUM_THREADS");
  if (wanted && atoi(wanted) <= 1) return 0;  /* TVM then makes no pool */
  FILE* smt = fopen("/sys/devices/system/cpu/smt/active", "re");
  int siblings = smt && fgetc(smt) == '1' ? 2 : 1, count = 0;
  if (smt) fclose(smt);
  char names[CPU_SETSIZE][8];
  TVMFFIAny cpus[CPU_SETSIZE], list = {0}, result = {0};
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    sprintf(names[cpu], "%d", cpu);
    cpus[count++] = TEXT(names[cpu]);
  }
  TRY(call_global("ffi.Array", cpus, count, &list));
  TVMFFIAny args[] = {INTEGER(SHARE_ALL_CORES), INTEGER(wanted ? atoi(wanted) : (count + siblings - 1) / siblings), list};
  int status = call_global("runtime.config_threadpool", args, COUNT(args), &result);
  TVMFFIObjectDecRef(list.v_obj);
  return status;
}

static int run_call(struct call* call) { return configure_threads() || launch(call, call->in_order, call->addresses) ? -1 : 0; }

/* `axes` holds a size and a stride in bytes for each. */
static int check_each(const char* at, word item_bytes, word low, word size, const TVMFFIAny* axes, int rank) {
  if (!rank) {
    long long index = item_bytes == 4 ? *(const int32_t*)at : *(const int64_t*)at;
    if (index >= low && index < size) return 0;
    return fail("IndexError", "index out of range: %lld is out of bounds for size %lld", index, (long long)size);
  }
  for (word n = 0; n < axes[0].v_int64; n++) TRY(check_each(at + n * axes[1].v_int64, item_bytes, low, size, axes + 2, rank - 1));
  return 0;
}

PACKED(check_indices) {
  const char* start = (const char*)(args[0].v_int64 + args[1].v_int64);
  return check_each(start, args[2].v_int64, args[3].v_int64, args[4].v_int64, args + 5, (count - 5) / 2);
}
