/* Tells whether a call's weights are still where, and what, they were. watch.py finds the fields. */
typedef long long word;
extern long PyTuple_Size(void* tuple);

struct fields { word items, tensor, storage, data, offset, counter, version; };
struct weight { word position, data, offset, version; };  /* a negative version is not followed */
struct sample { const unsigned* address; word mask, bits; };
struct watch { struct fields at; word count, samples; struct weight weights[]; };  /* the samples follow */

#define FIELD(type, object, name) (*(type*)((object) + watch->at.name))

int unchanged(char* arguments, const struct watch* watch) {
  char** items = &FIELD(char*, arguments, items);
  long count = PyTuple_Size(arguments);
  for (const struct weight* was = watch->weights; was < watch->weights + watch->count; was++) {
    if (was->position >= count) return 0;
    char* tensor = FIELD(char*, items[was->position], tensor);
    char* storage = FIELD(char*, tensor, storage);
    if (!storage || FIELD(word, storage, data) != was->data || FIELD(word, tensor, offset) != was->offset) return 0;
    if (was->version < 0) continue;
    char* counter = FIELD(char*, tensor, counter);  /* a tensor made in inference mode has none */
    if ((counter ? FIELD(unsigned, counter, version) : 0) != was->version) return 0;
  }
  const struct sample* sample = (const struct sample*)(watch->weights + watch->count);
  word changed = 0;
  for (word n = 0; n < watch->samples; n++) changed |= (*sample[n].address & sample[n].mask) ^ sample[n].bits;
  return !changed;
}
