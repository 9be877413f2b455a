/* The threads that run one instance's parallel loops.

TVM's own pool does not survive fork: the child waits forever for threads that it lacks, in a call and again at exit. */
#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/syscall.h>

enum { IDLE_YIELDS = 10000 };  /* after a call, before a worker sleeps: a few milliseconds */

struct team { void* barrier; int32_t tasks; };  /* TVMParallelGroupEnv. No kernel uses the barrier. */
typedef int parallel_body(int task, struct team*, void* closure);
struct worker { struct pool* pool; pthread_t thread; };
struct pool {
  atomic_uint round;  /* counts the loops; workers wait for it to change */
  atomic_int is_in_call, sleepers, has_failed;
  parallel_body* body;  /* NULL ends the workers */
  void* closure;
  struct team team;
  int size;  /* worker 0 is the calling thread */
  char padding[64];  /* `pending` gets a cache line apart from the one that is polled */
  atomic_int pending;
  struct worker workers[];
};

static __thread struct pool* current_pool;

static void run_share(struct pool* pool, int worker) {
  for (int task = worker; task < pool->team.tasks; task += pool->size)
    if (pool->body(task, &pool->team, pool->closure)) pool->has_failed = 1;
}

static void* serve(void* self) {
  struct worker* worker = self;
  struct pool* pool = worker->pool;
  for (unsigned done = 0;; done++) {
    for (int idle = 0; pool->round == done; idle = pool->is_in_call ? 0 : idle + 1) {
      if (idle < IDLE_YIELDS) { sched_yield(); continue; }
      pool->sleepers++;
      syscall(SYS_futex, &pool->round, FUTEX_WAIT_PRIVATE, done, NULL, NULL, 0);
      pool->sleepers--;
    }
    if (!pool->body) return NULL;
    run_share(pool, worker - pool->workers);
    pool->pending--;
  }
}

static void start_round(struct pool* pool, parallel_body* body) {
  pool->body = body;
  pool->pending = pool->size - 1;
  pool->round++;
  if (pool->sleepers) syscall(SYS_futex, &pool->round, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static int run_in_parallel(parallel_body* body, void* closure, int tasks) {
  struct pool* pool = current_pool;
  if (!pool) return body(0, &(struct team){NULL, 1}, closure);  /* a loop within a loop */
  current_pool = NULL;
  pool->closure = closure, pool->team.tasks = tasks ?: pool->size;
  start_round(pool, body);
  run_share(pool, 0);
  while (pool->pending) sched_yield();
  current_pool = pool;
  if (!pool->has_failed) return 0;
  pool->has_failed = 0;
  return fail("RuntimeError", "a kernel failed in a parallel loop");
}

REPLACING_TVMS int (*__TVMBackendParallelLaunch)(parallel_body*, void*, int) = run_in_parallel;

/* One for each physical core that the caller may run on. */
static int thread_count(void) {
  cpu_set_t allowed;
  int cpus = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
  const char* wanted = getenv("TVM_NUM_THREADS") ?: getenv("OMP_NUM_THREADS");
  if (wanted) return atoi(wanted) < 1 ? 1 : atoi(wanted) < cpus ? atoi(wanted) : cpus;
  FILE* smt = fopen("/sys/devices/system/cpu/smt/active", "re");
  int siblings = smt && fgetc(smt) == '1' ? 2 : 1;
  if (smt) fclose(smt);
  return (cpus + siblings - 1) / siblings;
}

/* It makes do with as many threads as the system grants. */
static struct pool* open_pool(void) {
  int wanted = thread_count();
  struct pool* pool = calloc(1, sizeof *pool + wanted * sizeof(struct worker));
  if (!pool) return NULL;
  for (pool->size = 1; pool->size < wanted; pool->size++) {
    struct worker* worker = &pool->workers[pool->size];
    worker->pool = pool;
    if (pthread_create(&worker->thread, NULL, serve, worker)) break;
  }
  return pool;
}

static void close_pool(struct pool* pool) {
  if (!pool) return;
  start_round(pool, NULL);
  for (int n = 1; n < pool->size; n++) pthread_join(pool->workers[n].thread, NULL);
  free(pool);
}
