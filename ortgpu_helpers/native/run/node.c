// The Compute functions of two kinds of ONNX Runtime (ORT) node.
//
// A fused node runs a compiled loop. It looks up the plan for its inputs' shapes, and gives the executor
// (executor.c) the means to get outputs and scratch from ORT. A switch node stands before an If that holds a fused
// node and the same loop in plain form. It looks up the same plan, and tells the If whether those shapes are fused.
#include <stdlib.h>
#include <string.h>

#include "scratch.h"

// The fields of a fused node. The twin is `Node` in ort/capi/fields.py, and ort/fused.py fills it.
struct Node {
  const struct Link* link;
  struct Cache* cache;
  const void* memory_info;  // the OrtMemoryInfo of its scratch
  struct Slab* slabs;       // null unless the session has the CUDA provider
  size_t inputs, outputs;   // how many the loop has
  // For each input and then each output of the loop, its position in ORT's node. -1 is an output that nothing reads.
  const int64_t* positions;
  // Python adds the plan for a key to the cache.
  void* (*plan)(void* self, const word* key, size_t key_words);
  // Python finishes a run that the executor could not.
  void* (*take_over)(void* self, struct Run* run, void* context);
};

// The fields of a switch node. The twin is `Switch` in ort/capi/fields.py, and ort/switch.py fills it.
struct Switch {
  void* fused_node;
  // Where to find the shape of each input of the fused node. A constant is not an input of the switch, and has its
  // rank and then its sizes here. Any other has one negative word: the complement of its position in the switch.
  // So {~0, 2, 64, 8, ~1} is the switch's input 0, a constant of shape [64, 8], and the switch's input 1.
  const int64_t* sources;
};

// Keys

enum { INLINE_KEY_WORDS = 256 };  // enough for 50 inputs of rank 4, so that most look-ups need no malloc

// The key of a plan has the rank and then the sizes of each input: shapes [3, 4] and [5] give {2, 3, 4, 1, 5}.
struct Key {
  word* words;  // `inline_words`, or a block on the heap
  size_t length, capacity;
  word inline_words[INLINE_KEY_WORDS];
};

static void begin_key(struct Key* key) {
  key->words = key->inline_words;
  key->length = 0;
  key->capacity = INLINE_KEY_WORDS;
}

static void end_key(struct Key* key) {
  if (key->words != key->inline_words) free(key->words);
}

static void* append_shape(struct Key* key, const int64_t* shape, size_t rank) {
  if (key->length + 1 + rank > key->capacity) {
    const size_t capacity = 2 * key->capacity + rank;
    word* words = malloc(capacity * sizeof *words);
    if (!words) return status_of("out of memory");
    memcpy(words, key->words, key->length * sizeof *words);
    end_key(key);
    key->words = words;
    key->capacity = capacity;
  }
  key->words[key->length++] = rank;
  for (size_t i = 0; i < rank; i++) key->words[key->length++] = shape[i];
  return NULL;
}

// Appends the shape of the input at `position` of the node that is running, and stores that input's address.
static void* append_input(struct Key* key, void* context, size_t position, word* address) {
  const void* value;
  struct Tensor tensor;
  TRY(ortgpu_api.KernelContext_GetInput(context, position, &value));
  TRY(read_tensor(value, &tensor));
  *address = (word)tensor.data;
  return append_shape(key, tensor.shape, tensor.rank);
}

static bool has_expired(const struct Plan* plan) { return plan->expires && nanoseconds_now() >= plan->expires; }

// Holds a fused node's entry for this key. On a miss, or if the entry has expired, Python makes the plan.
// Another thread may evict that plan before we hold it, hence the loop.
static void* hold_plan(void* fused_node, const struct Key* key, struct Entry** entry) {
  const struct Node* node = fields_of(fused_node);
  *entry = ortgpu_hold_entry(node->cache, key->words, key->length);
  if (*entry && has_expired(plan_of(*entry))) {
    release_entry(*entry);
    *entry = NULL;
  }
  while (!*entry) {
    TRY(node->plan(fused_node, key->words, key->length));
    *entry = ortgpu_hold_entry(node->cache, key->words, key->length);
  }
  return NULL;
}

// The fused node

enum { STACK_SCRATCH_BYTES = 16 << 10 };  // On the host this much spares a small loop any allocation.

// What a kernel on the host takes in the place of a stream: the way to ORT's intra-op threads.
struct ThreadPool {
  void* parallel_for;  // KernelContext_ParallelFor
  void* context;       // its first argument
};

// One run of a fused node. The executor's callbacks get the address of `run`, which is also that of the whole.
struct NodeRun {
  struct Run run;
  const struct Node* node;
  void* context;  // the OrtKernelContext
  struct Scratch scratch;
};

static Error get_output(struct Run* run, size_t number, const int64_t* shape, size_t rank, word* address) {
  const struct NodeRun* node_run = (struct NodeRun*)run;
  const int64_t position = node_run->node->positions[run->inputs + number];
  void* value = NULL;
  const void* data = NULL;
  if (position >= 0)
    TRY(error_of(ortgpu_api.KernelContext_GetOutput(node_run->context, position, shape, rank, &value)));
  if (value) TRY(error_of(ortgpu_api.GetTensorData(value, &data)));
  *address = (word)data;
  return NULL;
}

static Error allocate_for_run(struct Run* run, size_t bytes, word* address) {
  return allocate_scratch(&((struct NodeRun*)run)->scratch, bytes, address);
}

static void free_for_run(struct Run* run, word address) { free_scratch(&((struct NodeRun*)run)->scratch, address); }

// Stores the inputs' addresses in the run, and holds the entry for their shapes.
static void* look_up_inputs(void* self, void* context, struct Run* run) {
  const struct Node* node = fields_of(self);
  struct Key key;
  begin_key(&key);
  void* status = NULL;
  for (size_t k = 0; k < node->inputs && !status; k++)
    status = append_input(&key, context, node->positions[k], &run->addresses[AREAS + k]);
  if (!status) status = hold_plan(self, &key, &run->entry);
  end_key(&key);
  return status;
}

// Runs the loop in C if the executor can, and otherwise lets Python finish it.
static void* run_loop(void* self, void* context, struct Run* run) {
  const struct Node* node = fields_of(self);
  TRY(look_up_inputs(self, context, run));
  bool done;
  void* status = status_of(ortgpu_replay(run, &done));
  if (!status && !done) status = node->take_over(self, run, context);
  ortgpu_end(run);
  return status;
}

// OrtNodeComputeInfo.Compute of a fused node.
EXPORT void* ortgpu_fused_node(void* self, void* state, void* context) {
  const struct Node* node = fields_of(self);
  const size_t bases = AREAS + node->inputs + node->outputs;
  word* tables = calloc(2 * bases + node->outputs, sizeof *tables);  // The run's three tables share one block.
  if (!tables) return status_of("out of memory");

  bool has_queued_work = false;
  struct Link link = *node->link;
  link.has_queued_work = &has_queued_work;
  struct NodeRun node_run = {
      .run = {.link = &link,
              .inputs = node->inputs,
              .outputs = node->outputs,
              .addresses = tables,
              .scratch = tables + bases,
              .targets = tables + 2 * bases,
              .output = get_output,
              .take = allocate_for_run,
              .give = free_for_run},
      .node = node,
      .context = context,
      .scratch = {.link = &link, .context = context, .memory_info = node->memory_info, .slabs = node->slabs},
  };
  struct Run* run = &node_run.run;
  struct Scratch* scratch = &node_run.scratch;

  struct ThreadPool thread_pool = {ortgpu_api.KernelContext_ParallelFor, context};
  _Alignas(SCRATCH_ALIGNMENT) char stack_scratch[STACK_SCRATCH_BYTES];
  void* status = NULL;
  if (has_streams(link.driver)) {
    status = ortgpu_api.KernelContext_GetGPUComputeStream(context, &run->stream);
  } else {
    run->stream = &thread_pool;
    scratch->buffer = (word)stack_scratch;
    scratch->buffer_bytes = sizeof stack_scratch;
  }
  scratch->stream = run->stream;
  if (!status) status = run_loop(self, context, run);

  void* wait_status = end_scratch(scratch);
  free(tables);
  if (!status) return wait_status;
  if (wait_status) ortgpu_api.ReleaseStatus(wait_status);
  return status;
}

// The switch node

// Holds the fused node's entry for the shapes that it would get.
static void* look_up_sources(const struct Switch* node, void* context, struct Entry** entry) {
  const struct Node* fused = fields_of(node->fused_node);
  const int64_t* source = node->sources;
  struct Key key;
  begin_key(&key);
  void* status = NULL;
  for (size_t k = 0; k < fused->inputs && !status; k++) {
    const bool is_constant = *source >= 0;
    if (is_constant) {
      const size_t rank = *source;
      status = append_shape(&key, source + 1, rank);
      source += 1 + rank;
    } else {
      word unused_address;
      status = append_input(&key, context, ~*source, &unused_address);
      source += 1;
    }
  }
  if (!status) status = hold_plan(node->fused_node, &key, entry);
  end_key(&key);
  return status;
}

// OrtKernelImpl.Compute of a switch node. The answer is the length of its output: 1 to fuse, and 0 not to.
// A value would not do, as ORT would wait for the GPU before it read one.
EXPORT void* ortgpu_switch_node(void* self, void* context) {
  struct Entry* entry;
  TRY(look_up_sources(fields_of(self), context, &entry));
  const struct Plan* plan = plan_of(entry);
  const int64_t length = plan->refused ? 0 : 1;
  release_entry(entry);
  void* output;
  return ortgpu_api.KernelContext_GetOutput(context, 0, &length, 1, &output);
}
