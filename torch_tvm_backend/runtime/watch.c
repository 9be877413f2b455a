/* Tells whether a call's weights are still where, and what, they were. watch.py finds the fields. */
typedef long long word;
extern char* PyList_GetItem(void* list, long position);
extern char* PyTuple_GetItem(void* tuple, long position);

struct fields { word tensor, storage, data, offset, counter, version; };
struct weight { word position, data, offset, version; };  /* a negative version is not followed */
struct watch { struct fields at; word count; struct weight weights[]; };

#define FIELD(type, object, name) (*(type*)((object) + watch->at.name))

int unchanged(void* arguments, int is_tuple, const struct watch* watch) {
  for (const struct weight* was = watch->weights; was < watch->weights + watch->count; was++) {
    char* object = (is_tuple ? PyTuple_GetItem : PyList_GetItem)(arguments, was->position);
    if (!object) return 0;
    char* tensor = FIELD(char*, object, tensor);
    char* storage = FIELD(char*, tensor, storage);
    if (!storage || FIELD(word, storage, data) != was->data || FIELD(word, tensor, offset) != was->offset) return 0;
    if (was->version < 0) continue;
    char* counter = FIELD(char*, tensor, counter);  /* a tensor made in inference mode has none */
    if ((counter ? FIELD(unsigned, counter, version) : 0) != was->version) return 0;
  }
  return 1;
}
