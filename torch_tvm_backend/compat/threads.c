/* Runs a TVM kernel's parallel loop on PyTorch's OpenMP threads. */
extern void GOMP_parallel(void (*)(void*), void*, unsigned, unsigned);
extern int omp_get_thread_num(void);
extern int omp_get_num_threads(void);

struct group { void* barrier; int size; };
struct job { int (*body)(int, struct group*, void*); void* closure; };

static void share(void* argument) {
  struct job* job = argument;
  struct group group = {0, omp_get_num_threads()};
  job->body(omp_get_thread_num(), &group, job->closure);
}

int launch_on_openmp(int (*body)(int, struct group*, void*), void* closure, int tasks) {
  struct job job = {body, closure};
  GOMP_parallel(share, &job, 0, 0);
  return 0;
}
