/* Tells whether a call's weights are still where, and what, they were. compat/tensor_layout.py finds the fields. */
typedef long long word;
/* Python's stable ABI, declared here so that no headers are needed. */
extern long PyTuple_Size(void* tuple);
extern void *PySequence_Tuple(void*), *PyBytes_AsString(void*), *PyBool_FromLong(long);
extern void *PyCFunction_NewEx(void* definition, void* self, void* module), Py_DecRef(void*);
#define METH_O 8

struct fields { word items, tensor, storage, data, offset, counter, version; };
struct weight { word position, data, offset, version; };  /* a negative version is not followed */
#define WRAPPER -1  /* an offset: the tensor has no memory, and `data` is its own address */
struct sample { const unsigned* address; word mask, bits; };
struct watch { struct fields at; word count, samples; struct weight weights[]; };  /* the samples follow */

#define FIELD(type, object, name) (*(type*)((object) + watch->at.name))

static int unchanged(char* arguments, const struct watch* watch) {
  char** items = &FIELD(char*, arguments, items);
  long count = PyTuple_Size(arguments);
  for (const struct weight* was = watch->weights; was < watch->weights + watch->count; was++) {
    if (was->position >= count) return 0;
    char* tensor = FIELD(char*, items[was->position], tensor);
    char* storage = FIELD(char*, tensor, storage);
    if (was->offset == WRAPPER) {
      if ((word)tensor != was->data) return 0;
    } else if (!storage || FIELD(word, storage, data) != was->data || FIELD(word, tensor, offset) != was->offset) {
      return 0;
    }
    if (was->version < 0) continue;
    char* counter = FIELD(char*, tensor, counter);  /* a tensor made in inference mode has none */
    if ((counter ? FIELD(unsigned, counter, version) : 0) != was->version) return 0;
  }
  const struct sample* sample = (const struct sample*)(watch->weights + watch->count);
  word changed = 0;
  for (word n = 0; n < watch->samples; n++) changed |= (*sample[n].address & sample[n].mask) ^ sample[n].bits;
  return !changed;
}

static void* holds(void* table, void* sequence) {
  void* arguments = PySequence_Tuple(sequence);
  if (!arguments) return 0;
  int result = unchanged(arguments, PyBytes_AsString(table));
  Py_DecRef(arguments);
  return PyBool_FromLong(result);
}

/* A built-in function of a call's arguments, for the bytes of one `struct watch`. ctypes would cost more than the check. */
void* checker(void* table) {
  static struct { const char* name; void* function; int flags; const char* doc; } method = {"holds", holds, METH_O, 0};
  return PyCFunction_NewEx(&method, table, 0);
}
