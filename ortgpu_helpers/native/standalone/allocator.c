// Standalone mode's stream-ordered OrtAllocator.
//
// ONNX Runtime frees a block as soon as the last kernel that uses it is queued. The block is stamped
// with that moment, and is handed out again only where the work up to then is known to come first.
#include <pthread.h>
#include <search.h>
#include <stdlib.h>

#include "standalone.h"

enum { MOST_WAITING = 16 };  // With this many free blocks of a size still in use, wait instead of growing.
enum { CLASSES = 64 * 8 };

struct Block {
  word address;
  size_t size;
  struct Moment freed;
  struct Block* next;
};

struct Pool {
  pthread_mutex_t lock;
  void* by_address;  // every block, free or not
  struct Block* free[CLASSES];
  size_t held, used, peak;
};

// ort/standalone/allocator.py
struct Allocator {
  const struct Link* link;
  word (*grow)(void* self, size_t size);  // It makes room and tries again.
  void (*shrink)(void* self, word address);
  struct Pool* pool;
};

static int by_address(const void* a, const void* b) { return (*(word*)a > *(word*)b) - (*(word*)a < *(word*)b); }
static int top_bit(size_t size) { return 63 - __builtin_clzll(size); }

// Rounds up by at most an eighth, so that nearby shapes share blocks.
static size_t rounded(size_t bytes) {
  const size_t step = bytes < 2048 ? 256 : (size_t)1 << (top_bit(bytes) - 3);
  return bytes ? (bytes + step - 1) / step * step : step;
}

static struct Block** free_list(struct Pool* pool, size_t size) {
  return &pool->free[8 * top_bit(size) + (size >> (top_bit(size) - 3) & 7)];
}

EXPORT struct Pool* ortgpu_new_pool(void) {
  struct Pool* pool = calloc(1, sizeof *pool);
  if (pool) pthread_mutex_init(&pool->lock, NULL);
  return pool;
}

// Gives every free block back to the device.
EXPORT void ortgpu_trim(void* self) {
  const struct Allocator* allocator = own(self);
  struct Pool* pool = allocator->pool;
  for (size_t k = 0; k < CLASSES;) {
    pthread_mutex_lock(&pool->lock);
    struct Block* block = pool->free[k];
    if (block)
      pool->free[k] = block->next, pool->held -= block->size, tdelete(block, &pool->by_address, by_address);
    else
      k++;
    pthread_mutex_unlock(&pool->lock);
    if (!block) continue;
    outwait(allocator->link, block->freed, true);
    allocator->shrink(self, block->address);
    free(block);
  }
}

EXPORT void ortgpu_free_pool(void* self) {
  struct Pool* pool = ((struct Allocator*)own(self))->pool;
  ortgpu_trim(self);
  pthread_mutex_destroy(&pool->lock);
  free(pool);
}

static void note_use(struct Pool* pool, size_t size) {
  if ((pool->used += size) > pool->peak) pool->peak = pool->used;
}

static word grow(void* self, size_t size) {
  const struct Allocator* allocator = own(self);
  struct Pool* pool = allocator->pool;
  word address = allocate_block(allocator->link, size);
  if (!address && !(address = allocator->grow(self, size))) return 0;
  struct Block* block = malloc(sizeof *block);
  if (block) *block = (struct Block){address, size};
  pthread_mutex_lock(&pool->lock);
  const bool known = block && tsearch(block, &pool->by_address, by_address);
  if (known) pool->held += size, note_use(pool, size);
  pthread_mutex_unlock(&pool->lock);
  if (!known) free(block), allocator->shrink(self, address);
  return known ? address : out_of_memory();
}

static word allocate(void* self, size_t bytes, const struct Stream* stream) {
  const struct Allocator* allocator = own(self);
  struct Pool* pool = allocator->pool;
  struct Streams* streams = allocator->link->streams;
  const size_t size = rounded(bytes < SIZE_MAX / 4 ? bytes : SIZE_MAX / 4);  // No device has that much.
  size_t waiting = 0;
  pthread_mutex_lock(&pool->lock);
  struct Block** link = free_list(pool, size);
  while (*link && !precedes(streams, (*link)->freed, stream) && ++waiting < MOST_WAITING) link = &(*link)->next;
  struct Block* block = *link;
  if (block) *link = block->next, note_use(pool, size);
  // Shapes that keep changing leave blocks that nothing asks for again.
  const bool hoards = pool->held - pool->used > 4 * (pool->peak > 64 << 20 ? pool->peak : 64 << 20);
  pthread_mutex_unlock(&pool->lock);
  if (waiting == MOST_WAITING) outwait(allocator->link, block->freed, true);
  if (block) return block->address;
  if (hoards) ortgpu_trim(self);
  return grow(self, size);
}

static struct Streams* streams_of(void* self) { return ((const struct Allocator*)own(self))->link->streams; }

EXPORT word ortgpu_allocate_on_stream(void* self, size_t bytes, const void* outer) {
  return allocate(self, bytes, stream_inside(streams_of(self), outer));
}

_Thread_local struct StreamHint* stream_hint;

EXPORT word ortgpu_allocate(void* self, size_t bytes) {
  struct StreamHint* hint = stream_hint;
  stream_hint = NULL;  // Growing may run any Python code.
  if (hint) hint->taken = true;
  return allocate(self, bytes, hint ? stream_of(streams_of(self), hint->handle) : NULL);
}

EXPORT void ortgpu_free(void* self, word address) {
  const struct Allocator* allocator = own(self);
  struct Pool* pool = allocator->pool;
  const struct Moment now = moment_now(allocator->link->streams);
  pthread_mutex_lock(&pool->lock);
  struct Block** found = tfind(&address, &pool->by_address, by_address);
  if (found) {
    struct Block *block = *found, **list = free_list(pool, block->size);
    block->freed = now, block->next = *list, *list = block, pool->used -= block->size;
  }
  pthread_mutex_unlock(&pool->lock);
}
