/* The weights are a safetensors file, which either follows the library's own bytes or lies beside it.

They are read and not mapped, so that writing over the file cannot change or crash a model that is loaded. */

static char weights_path[PATH_MAX + 16];
static int weights_file = -1, weights_errno;

static void try_weights_of(const char* library) {
  if (weights_file >= 0) return;
  snprintf(weights_path, sizeof weights_path, "%s%s", library, WEIGHTS_SUFFIX);
  weights_file = open(weights_path, O_RDONLY | O_CLOEXEC);
  weights_errno = errno;
}

/* At once, since by the first call the working directory may have changed, or a newer export may have the name. */
__attribute__((constructor)) static void open_weights(void) {
  Dl_info library;
  char resolved[PATH_MAX];
  if (!dladdr(weights_path, &library)) return;
  if (realpath(library.dli_fname, resolved)) try_weights_of(resolved);
  try_weights_of(library.dli_fname);  /* each of the two may be a link to a file that is named by its hash */
}

__attribute__((destructor)) static void close_weights(void) {
  if (weights_file >= 0) close(weights_file);
}

/* For a library that was loaded from a copy: the descriptor of the file that holds the weights, and its name. */
PACKED(use_weights) {
  close_weights();
  weights_file = fcntl(args[0].v_int64, F_DUPFD_CLOEXEC, 0);
  weights_errno = errno;
  snprintf(weights_path, sizeof weights_path, "%s", args[1].v_c_str);
  return 0;
}

static int read_at(char* into, word bytes, word at) {
  for (word got; bytes; into += got, at += got, bytes -= got) {
    got = pread(weights_file, into, bytes, at);
    if (got < 0 && errno == EINTR) got = 0;
    else if (got <= 0) return fail("RuntimeError", "cannot read %s: %s", weights_path, got ? strerror(errno) : "it is truncated");
  }
  return 0;
}

/* Gives `place` each piece of the weights, with its offset. Fletcher's checksum of them is also in storage.py. */
static int read_weights(int (*place)(struct instance*, word at, const char* piece, word bytes), struct instance* instance) {
  enum { PIECE_BYTES = 1 << 20 };
  struct stat status;
  char id[sizeof WEIGHTS_ID], checksum[33];
  if (weights_file < 0 || fstat(weights_file, &status))
    return fail("RuntimeError", "cannot open the model's weights, %s: %s", weights_path, strerror(weights_errno));
  word start = status.st_size - TRAILER_BYTES - WEIGHTS_BYTES, length = sizeof id - 1;
  if (start < WEIGHTS_HEADER_BYTES || pread(weights_file, id, length, start - WEIGHTS_HEADER_BYTES + 8) != length ||
      memcmp(id, WEIGHTS_ID, length))
    return fail("RuntimeError", "%s does not hold this model's weights: it is truncated, stripped, or from another export",
                weights_path);
  uint32_t* piece = malloc(PIECE_BYTES);
  unsigned long long sum = 0, sum_of_sums = 0;
  int failed = piece ? 0 : fail("MemoryError", "out of memory");
  for (word at = 0; at < WEIGHTS_BYTES && !failed; at += PIECE_BYTES) {
    word bytes = WEIGHTS_BYTES - at < PIECE_BYTES ? WEIGHTS_BYTES - at : PIECE_BYTES;
    failed = read_at((char*)piece, bytes, start + at) || place(instance, at, (char*)piece, bytes);
    for (word n = 0; n < bytes / 4 && !failed; n++) sum_of_sums += sum += piece[n];
  }
  free(piece);
  TRY(failed);
  sprintf(checksum, "%016llx%016llx", sum, sum_of_sums);
  return strcmp(checksum, WEIGHTS_CHECKSUM) ? fail("ValueError", "%s is damaged: its weights' checksum is wrong", weights_path) : 0;
}
