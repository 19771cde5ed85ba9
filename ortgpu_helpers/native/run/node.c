// A fused loop as a node of ONNX Runtime (ORT), and the node that says whether it takes a run's shapes.
#include <stdlib.h>
#include <string.h>

#include "scratch.h"

// ort/fused.py
struct Node {
  const struct Link* link;
  struct Cache* cache;
  const void* memory;  // the OrtMemoryInfo of its scratch
  struct Slab* slabs;
  size_t inputs, outputs;
  const int64_t* positions;  // in ORT's node, of each input and then each output; -1 if nothing reads it
  void* (*plan)(void* self, const word* key, size_t words);
  void* (*take_over)(void* self, struct Run* run, void* context);
};

enum { STACK_BYTES = 16 << 10 };

struct NodeRun {
  struct Run run;
  const struct Node* node;
  struct {
    void *parallel_for, *context;  // as a kernel on the host takes them
  } ort;
  struct Scratch scratch;
};

static Error output(struct Run* run, size_t number, const int64_t* shape, size_t rank, word* address) {
  const struct NodeRun* self = (void*)run;
  const int64_t position = self->node->positions[run->inputs + number];
  void* value = NULL;
  const void* data = NULL;
  if (position >= 0)
    TRY(error_of(ortgpu_api.KernelContext_GetOutput(self->ort.context, position, shape, rank, &value)));
  if (value) TRY(error_of(ortgpu_api.GetTensorData(value, &data)));
  *address = (word)data;
  return NULL;
}

static Error take(struct Run* run, size_t bytes, word* address) {
  return take_scratch(&((struct NodeRun*)run)->scratch, bytes, address);
}

static void give(struct Run* run, word address) { give_scratch(&((struct NodeRun*)run)->scratch, address); }

// Holds the plan for the inputs' shapes. The key has each one's rank, and then its sizes. So has
// a switch's `sources`, but for an input that the switch gets, only the complement of its position.
static void* look_up(void* self, void* context, const int64_t* sources, word* addresses, struct Entry** entry) {
  const struct Node* node = own(self);
  word few[256], *key = few;
  size_t words = 0, room = sizeof few / sizeof *few;
  void* status = NULL;
  for (size_t k = 0; k < node->inputs; k++) {
    const void* value;
    struct Tensor input;
    if (sources && *sources >= 0) {
      input = (struct Tensor){.rank = *sources, .shape = sources + 1};
      sources += 1 + input.rank;
    } else {
      status = ortgpu_api.KernelContext_GetInput(context, sources ? ~*sources : node->positions[k], &value);
      if (status || (status = read_tensor(value, &input))) break;
      if (sources)
        sources++;
      else
        addresses[k] = (word)input.data;
    }
    if (words + 1 + input.rank > room) {
      word* larger = malloc((room = 2 * room + input.rank) * sizeof *key);
      if (larger) memcpy(larger, key, words * sizeof *key);
      if (key != few) free(key);
      if (!(key = larger)) return status_of("out of memory");
    }
    key[words++] = input.rank;
    for (size_t i = 0; i < input.rank; i++) key[words++] = input.shape[i];
  }
  while (!status && !(*entry = ortgpu_hold_entry(node->cache, key, words))) status = node->plan(self, key, words);
  if (key != few) free(key);
  return status;
}

EXPORT void* ortgpu_fused_node(void* self, void* state, void* context) {
  const struct Node* node = own(self);
  const size_t bases = AREAS + node->inputs + node->outputs;
  word* tables = calloc(2 * bases + node->outputs, sizeof *tables);
  if (!tables) return status_of("out of memory");
  _Alignas(SCRATCH_ALIGNMENT) char stack[STACK_BYTES];
  struct Link link = *node->link;
  link.unfinished = &(bool){false};
  struct NodeRun node_run = {
      {&link, NULL, node->inputs, node->outputs, tables, tables + bases, tables + 2 * bases, output, take, give},
      node,
      {ortgpu_api.KernelContext_ParallelFor, context},
      {.link = &link, .context = context, .memory = node->memory, .slabs = node->slabs},
  };
  struct Run* run = &node_run.run;
  struct Scratch* scratch = &node_run.scratch;
  void* status = NULL;
  if (link.driver->wait)
    status = ortgpu_api.KernelContext_GetGPUComputeStream(context, &run->stream);
  else
    run->stream = &node_run.ort, scratch->small = (word)stack, scratch->small_bytes = sizeof stack;
  scratch->stream = run->stream;
  if (!status && !(status = look_up(self, context, NULL, tables + AREAS, &run->entry))) {
    bool done;
    status = status_of(ortgpu_replay(run, &done));
    if (!status && !done) status = node->take_over(self, run, context);
    ortgpu_end(run);
  }
  end_scratch(scratch);
  free(tables);
  if (status && scratch->failure) ortgpu_api.ReleaseStatus(scratch->failure);
  return status ? status : scratch->failure;
}

// ort/switch.py
struct Switch {
  void* fused;
  const int64_t* sources;
};

// Only the length of its output counts.
EXPORT void* ortgpu_switch_node(void* self, void* context) {
  const struct Switch* node = own(self);
  struct Entry* entry;
  TRY(look_up(node->fused, context, node->sources, NULL, &entry));
  const int64_t fuses = !((const struct Plan*)plan_in(entry))->refused;
  drop_entry(entry);
  return ortgpu_api.KernelContext_GetOutput(context, 0, &fuses, 1, &(void*){NULL});
}
