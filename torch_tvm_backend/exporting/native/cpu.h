/* On the CPU, the instances of a library share one copy of the weights. */
#include "threads.h"

#define REQUIRE(feature, present) \
  if (!(present)) \
    return fail("RuntimeError", "this model was exported for %s, and this CPU lacks %s", ARCH, feature);

enum { PAGE = 4096, HUGE_PAGE = 2 << 20 };

static word shared_weights;
static int weights_users;

static int allocate(word* address, word bytes, word alignment) {
  void* memory;
  if (posix_memalign(&memory, alignment, bytes)) return fail("MemoryError", "cannot allocate %lld bytes", (long long)bytes);
  *address = (word)memory;
  return 0;
}

static int place_weights(struct instance* instance, word at, const char* piece, word bytes) {
  memcpy((char*)shared_weights + at, piece, bytes);
  return 0;
}

static int load_weights(void) {
  TRY(allocate(&shared_weights, WEIGHTS_BYTES + PAGE, WEIGHTS_BYTES < HUGE_PAGE ? PAGE : HUGE_PAGE));
  madvise((void*)shared_weights, WEIGHTS_BYTES, MADV_HUGEPAGE);
  if (!read_weights(place_weights, NULL)) return 0;
  free((void*)shared_weights);
  return -1;
}

static int share_weights(struct instance* instance) {
  pthread_mutex_lock(&instances_lock);
  int failed = !weights_users && load_weights();
  if (!failed) weights_users++, instance->weights = shared_weights;
  pthread_mutex_unlock(&instances_lock);
  return failed;
}

static int reset_state(struct instance* instance) {
  for (const struct state* each = states; each->bytes; each++) {
    void* place = (void*)(instance->state + each->offset);
    if (each->source == ZEROS) memset(place, 0, each->bytes);
    else memcpy(place, (void*)(instance->weights + each->source), each->bytes);
  }
  return 0;
}

static int copy_on_device(struct instance* instance, word to, word from, word bytes) {
  memcpy((void*)to, (void*)from, bytes);
  return 0;
}

static int transfer(struct instance* instance, word device, char* host, word bytes, int to_device) {
  return to_device ? copy_on_device(instance, device, (word)host, bytes) : copy_on_device(instance, (word)host, device, bytes);
}

static int open_device(struct instance* instance) {
  FOR_EACH_CPU_FEATURE(REQUIRE)
  return share_weights(instance) || allocate(&instance->arena, ARENA_BYTES, PAGE) ||
         allocate(&instance->state, STATE_BYTES, PAGE) || reset_state(instance);
}

static void close_device(struct instance* instance) {
  close_pool(instance->pool);
  free((void*)instance->arena);
  free((void*)instance->state);
  pthread_mutex_lock(&instances_lock);
  if (instance->weights && !--weights_users) free((void*)shared_weights);
  pthread_mutex_unlock(&instances_lock);
}

/* The child has none of the pool's threads. Its next call starts new ones. */
static void continue_in_child(struct instance* instance) {
  free(instance->pool);
  instance->pool = NULL;
}

static int run_call(struct call* call) {
  struct pool* pool = current_pool = call->instance->pool = call->instance->pool ?: open_pool();
  if (!pool) return fail("MemoryError", "out of memory");
  pool->is_in_call = 1;
  int status = launch(call, call->in_order, call->addresses);
  pool->is_in_call = 0;
  return status;
}

/* `axes` holds a size and a stride in bytes for each. */
static int check_each(const char* at, word item_bytes, word low, word size, const TVMFFIAny* axes, int rank) {
  if (!rank) {
    long long index = item_bytes == 4 ? *(const int32_t*)at : *(const int64_t*)at;
    if (index >= low && index < size) return 0;
    if (low > 0) return fail(failures[low - 1][0], "%s", failures[low - 1][1]);  /* a truth, not an index */
    return fail("IndexError", "index out of range: %lld is out of bounds for size %lld", index, (long long)size);
  }
  for (word n = 0; n < axes[0].v_int64; n++) TRY(check_each(at + n * axes[1].v_int64, item_bytes, low, size, axes + 2, rank - 1));
  return 0;
}

PACKED(check_indices) {
  const char* start = (const char*)(args[0].v_int64 + args[1].v_int64);
  return check_each(start, args[2].v_int64, args[3].v_int64, args[4].v_int64, args + 5, (count - 5) / 2);
}
