/* Tells whether an input that a graph writes may overlap another. The fields are those that compat/tensor_layout.py finds. */
typedef long long word;

struct fields { word items, tensor, storage, data, offset, counter, version; };
/* `bytes` is 0 if the shape varies. `start` is where the tensor was in the last call that was found harmless. */
struct input { word position, item_size, bytes, written, start, new_start, new_storage; };
struct table { struct fields at; word count; struct input inputs[]; };

#define FIELD(type, object, name) (*(type*)((object) + table->at.name))

static int may_meet(const struct input* a, const struct input* b) {
  if (!a->bytes || !b->bytes) return a->new_storage == b->new_storage;
  return a->new_start < b->new_start + b->bytes && b->new_start < a->new_start + a->bytes;
}

/* Only pairs of which one has moved are compared. With `harmless`, the caller has looked closer and found no overlap. */
int may_overlap(char* arguments, struct table* table, int harmless) {
  char** items = &FIELD(char*, arguments, items);
  struct input *first = table->inputs, *end = first + table->count;
  for (struct input* a = first; a < end; a++) {
    char* tensor = FIELD(char*, items[a->position], tensor);
    char* storage = FIELD(char*, tensor, storage);
    a->new_storage = storage ? FIELD(word, storage, data) : 0;
    a->new_start = a->new_storage + FIELD(word, tensor, offset) * a->item_size;
  }
  for (struct input* a = first; a < end && !harmless; a++) {
    if (!a->new_storage || (a->bytes && a->start == a->new_start)) continue;
    for (struct input* b = first; b < end && (a->written || b->written); b++)  /* written inputs come first */
      if (a != b && may_meet(a, b)) return 1;
  }
  for (struct input* a = first; a < end; a++) a->start = a->new_start;
  return 0;
}
