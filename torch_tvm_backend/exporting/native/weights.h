/* The weights are a safetensors file, which either follows the library's own bytes or lies beside it. */

static char weights_path[PATH_MAX + 16];
static int weights_file = -1, weights_errno;

/* At once, since by the first call the working directory may have changed, or a newer export may have the name. */
__attribute__((constructor)) static void open_weights(void) {
  Dl_info library;
  if (dladdr(weights_path, &library) && realpath(library.dli_fname, weights_path))
    weights_file = open(strcat(weights_path, WEIGHTS_SUFFIX), O_RDONLY | O_CLOEXEC);
  weights_errno = errno;
}

__attribute__((destructor)) static void close_weights(void) {
  if (weights_file >= 0) close(weights_file);
}

/* Each instance has a mapping of its own, and the operating system shares their pages. */
static int map_weights(char** mapping) {
  struct stat status;
  char start[sizeof WEIGHTS_ID];
  if (weights_file < 0 || fstat(weights_file, &status))
    return fail("RuntimeError", "cannot open the model's weights, %s: %s", weights_path, strerror(weights_errno));
  word at = status.st_size - TRAILER_BYTES - WEIGHTS_HEADER_BYTES - WEIGHTS_BYTES, length = sizeof start - 1;
  if (at < 0 || pread(weights_file, start, length, at + 8) != length || memcmp(start, WEIGHTS_ID, length))
    return fail("RuntimeError", "%s does not hold this model's weights: it is truncated, stripped, or from another export",
                weights_path);
  *mapping = mmap(NULL, WEIGHTS_HEADER_BYTES + WEIGHTS_BYTES, PROT_READ, MAP_PRIVATE | MAP_POPULATE, weights_file, at);
  if (*mapping != MAP_FAILED) return 0;
  *mapping = NULL;
  return fail("RuntimeError", "cannot map %s: %s", weights_path, strerror(errno));
}

static void unmap_weights(char* mapping) {
  if (mapping) munmap(mapping, WEIGHTS_HEADER_BYTES + WEIGHTS_BYTES);
}
