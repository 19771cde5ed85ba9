// The OrtAllocator of a session in standalone mode: a pool of GPU blocks that respects the order of streams.
//
// ONNX Runtime (ORT) frees a block as soon as the last kernel that uses it is queued, which may be long before that
// kernel has run. So a freed block gets a timestamp (standalone.h), and goes only to a stream whose next work is
// known to follow all work up to then. Blocks are never split or merged: each size class has its own free list.
#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#include "standalone.h"

enum {
  MIN_BLOCK_BYTES = 256,  // Sizes are multiples of this, which is cudaMalloc's alignment.
  // Each power of two is divided into 2^3 size classes, so that nearby shapes share blocks, and rounding adds at most
  // an eighth to a large request.
  CLASS_BITS = 3,
  CLASSES_PER_DOUBLING = 1 << CLASS_BITS,
  SIZE_CLASSES = 64 * CLASSES_PER_DOUBLING,
  // When this many free blocks of a size are all still in use, the host is far ahead of the GPU. It then waits for
  // one of them, so that the pool does not grow without bound.
  MAX_BUSY_BLOCKS = 16,
  // Shapes that keep changing leave blocks that nothing asks for again. The pool is emptied when its free blocks
  // come to this many times its peak use, which counts as at least MIN_PEAK_BYTES so that small pools are left alone.
  MAX_FREE_PER_PEAK = 4,
  MIN_PEAK_BYTES = 64 << 20,
};
static const size_t MAX_REQUEST_BYTES = SIZE_MAX / 4;  // No device has this much, and rounding it cannot overflow.

struct Block {
  word address;  // It comes first, as it is the tree's key.
  size_t size;
  struct Timestamp freed;
  struct Block* next;  // in its free list
};

struct Pool {
  pthread_mutex_t lock;  // guards all the rest
  void* by_address;      // a tsearch tree of every block, free or not
  struct Block* free_lists[SIZE_CLASSES];
  size_t total_bytes, used_bytes, peak_used_bytes;
};

// The allocator's fields. The twin is `Allocator` in ort/capi/fields.py, and ort/standalone/allocator.py fills it.
struct Allocator {
  const struct Link* link;
  // Python releases cached memory, and tries once more to allocate a block. It never returns 0: if Python fails too,
  // the gate (gate.c) throws std::bad_alloc once Python has returned, as ORT expects of an allocator. That C++
  // exception unwinds through the C frames here to ORT and runs no clean-up, so hold no lock across this call.
  word (*retry_allocation)(void* self, size_t size);
  // Python gives a block back to the device.
  void (*free_block)(void* self, word address);
  struct Pool* pool;
};

// OrtAllocator.Alloc is not told of a stream. So `allocate_from_session` in run/scratch.c sets this round its call of
// ORT's allocator, and `ortgpu_allocate` reads it if that allocator is ours. The caller then finds `was_read` set, and
// so knows that the block is ordered on its stream.
_Thread_local struct StreamHint* stream_hint;

static int compare_addresses(const void* a, const void* b) {
  const word first = *(const word*)a, second = *(const word*)b;
  return first < second ? -1 : first > second;
}

static int floor_log2(size_t size) { return 63 - __builtin_clzll(size); }

// Returns the size of the blocks that serve a request.
static size_t round_to_class(size_t bytes) {
  if (bytes == 0) return MIN_BLOCK_BYTES;
  if (bytes > MAX_REQUEST_BYTES) bytes = MAX_REQUEST_BYTES;
  size_t step = MIN_BLOCK_BYTES;
  if (bytes >= MIN_BLOCK_BYTES * CLASSES_PER_DOUBLING) step = (size_t)1 << (floor_log2(bytes) - CLASS_BITS);
  return (bytes + step - 1) / step * step;
}

// A size's class is given by the position of its top bit, and the CLASS_BITS bits below that.
static struct Block** free_list_for(struct Pool* pool, size_t size) {
  const int doubling = floor_log2(size);
  const size_t fraction = (size >> (doubling - CLASS_BITS)) % CLASSES_PER_DOUBLING;
  return &pool->free_lists[CLASSES_PER_DOUBLING * doubling + fraction];
}

// The caller holds the lock.
static void note_use(struct Pool* pool, size_t size) {
  pool->used_bytes += size;
  if (pool->used_bytes > pool->peak_used_bytes) pool->peak_used_bytes = pool->used_bytes;
}

// The caller holds the lock.
static bool has_too_much_free(const struct Pool* pool) {
  const size_t peak = pool->peak_used_bytes > MIN_PEAK_BYTES ? pool->peak_used_bytes : MIN_PEAK_BYTES;
  return pool->total_bytes - pool->used_bytes > MAX_FREE_PER_PEAK * peak;
}

// Returns an empty pool, or null if there is no memory.
EXPORT struct Pool* ortgpu_new_pool(void) {
  struct Pool* pool = calloc(1, sizeof *pool);
  if (pool) pthread_mutex_init(&pool->lock, NULL);
  return pool;
}

// Takes a free block of one class out of the pool altogether. Returns null if there is none.
static struct Block* remove_free_block(struct Pool* pool, size_t size_class) {
  pthread_mutex_lock(&pool->lock);
  struct Block* block = pool->free_lists[size_class];
  if (block) {
    pool->free_lists[size_class] = block->next;
    pool->total_bytes -= block->size;
    tdelete(block, &pool->by_address, compare_addresses);
  }
  pthread_mutex_unlock(&pool->lock);
  return block;
}

// Gives every free block back to the device, once the work that may use it is over.
EXPORT void ortgpu_trim(void* self) {
  const struct Allocator* allocator = fields_of(self);
  for (size_t size_class = 0; size_class < SIZE_CLASSES; size_class++) {
    struct Block* block;
    while ((block = remove_free_block(allocator->pool, size_class))) {
      wait_for_timestamp(allocator->link, block->freed, DEFER_ERROR);
      allocator->free_block(self, block->address);
      free(block);
    }
  }
}

// Frees an allocator's pool. ORT has freed all its blocks by then.
EXPORT void ortgpu_free_pool(void* self) {
  const struct Allocator* allocator = fields_of(self);
  ortgpu_trim(self);
  pthread_mutex_destroy(&allocator->pool->lock);
  free(allocator->pool);
}

// Records a new block, which is in use. Returns false if the host has no memory for the record.
static bool add_block(struct Pool* pool, word address, size_t size) {
  struct Block* block = malloc(sizeof *block);
  if (!block) return false;
  *block = (struct Block){.address = address, .size = size};
  pthread_mutex_lock(&pool->lock);
  const bool added = tsearch(block, &pool->by_address, compare_addresses) != NULL;
  if (added) {
    pool->total_bytes += size;
    note_use(pool, size);
  }
  pthread_mutex_unlock(&pool->lock);
  if (!added) free(block);
  return added;
}

// Gets a new block from the device. Throws if there is no memory.
static word allocate_new_block(void* self, size_t size) {
  const struct Allocator* allocator = fields_of(self);
  word address = allocate_block(allocator->link, size);
  if (!address) address = allocator->retry_allocation(self, size);
  if (add_block(allocator->pool, address, size)) return address;
  allocator->free_block(self, address);
  return throw_out_of_memory();
}

// Returns a block that `stream` may use from now on. With no stream, it is one that no queued work can be using.
static word allocate(void* self, size_t bytes, const struct Stream* stream) {
  const struct Allocator* allocator = fields_of(self);
  struct Pool* pool = allocator->pool;
  const size_t size = round_to_class(bytes);

  pthread_mutex_lock(&pool->lock);
  struct Block** link = free_list_for(pool, size);
  size_t busy_blocks = 0;
  while (*link && !is_safe_to_reuse(allocator->link->streams, (*link)->freed, stream)) {
    busy_blocks++;
    if (busy_blocks == MAX_BUSY_BLOCKS) break;  // Take this one, and wait for it below.
    link = &(*link)->next;
  }
  struct Block* block = *link;
  if (block) {
    *link = block->next;
    note_use(pool, size);
  }
  const bool should_trim = has_too_much_free(pool);
  pthread_mutex_unlock(&pool->lock);

  if (!block) {
    if (should_trim) ortgpu_trim(self);
    return allocate_new_block(self, size);
  }
  if (busy_blocks == MAX_BUSY_BLOCKS) wait_for_timestamp(allocator->link, block->freed, DEFER_ERROR);
  return block->address;
}

static struct Streams* streams_of(void* self) {
  const struct Allocator* allocator = fields_of(self);
  return allocator->link->streams;
}

// OrtAllocator.AllocOnStream
EXPORT word ortgpu_allocate_on_stream(void* self, size_t bytes, const void* ort_stream) {
  return allocate(self, bytes, stream_inside(streams_of(self), ort_stream));
}

// OrtAllocator.Alloc
EXPORT word ortgpu_allocate(void* self, size_t bytes) {
  struct StreamHint* hint = stream_hint;
  if (!hint) return allocate(self, bytes, NULL);
  stream_hint = NULL;  // A retry runs Python, where anything may allocate for another stream.
  hint->was_read = true;
  return allocate(self, bytes, stream_with_handle(streams_of(self), hint->handle));
}

// OrtAllocator.Free. An address that is not one of the pool's, such as null, is ignored.
EXPORT void ortgpu_free(void* self, word address) {
  const struct Allocator* allocator = fields_of(self);
  struct Pool* pool = allocator->pool;
  const struct Timestamp now = timestamp_now(allocator->link->streams);
  pthread_mutex_lock(&pool->lock);
  struct Block** node = tfind(&address, &pool->by_address, compare_addresses);
  if (node) {
    struct Block* block = *node;
    struct Block** free_list = free_list_for(pool, block->size);
    block->freed = now;
    block->next = *free_list;
    *free_list = block;
    pool->used_bytes -= block->size;
  }
  pthread_mutex_unlock(&pool->lock);
}
