// Plans by key. Any thread may look one up. Python alone adds and removes them, one call at a time.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "run.h"

enum { BUCKET_BITS = 8 };

struct Cache {
  struct Entry* _Atomic latest;  // found last, for the report
  pthread_mutex_t lock;
  struct Entry* buckets[1 << BUCKET_BITS];
  struct Entry* removed;  // but perhaps still held
};

// The link to the entry with this key, or else the end of its bucket.
static struct Entry** link_to(struct Cache* cache, const word* key, size_t words) {
  uint64_t hash = 0;
  for (size_t i = 0; i < words; i++) hash = (hash + key[i]) * 0x9E3779B97F4A7C15;
  struct Entry** link = &cache->buckets[hash >> (64 - BUCKET_BITS)];
  while (*link && ((*link)->key_words != words || memcmp((*link)->words, key, words * sizeof *key)))
    link = &(*link)->next;
  return link;
}

EXPORT struct Entry* ortgpu_hold_entry(struct Cache* cache, const word* key, size_t words) {
  pthread_mutex_lock(&cache->lock);
  struct Entry* found = *link_to(cache, key, words);
  if (found) {
    found->holders++;
    atomic_store_explicit(&found->wanted, 1, memory_order_relaxed);
    atomic_store_explicit(&cache->latest, found, memory_order_relaxed);
  }
  pthread_mutex_unlock(&cache->lock);
  return found;
}

EXPORT struct Cache* ortgpu_new_cache(void) {
  struct Cache* cache = calloc(1, sizeof *cache);
  if (cache) pthread_mutex_init(&cache->lock, NULL);
  return cache;
}

static void unlink_entry(struct Cache* cache, struct Entry** link) {
  struct Entry* entry = *link;
  if (entry) *link = entry->next, entry->next = cache->removed, cache->removed = entry;
}

// It replaces any entry with the same key. `words` has the key, and then the plan.
EXPORT struct Entry* ortgpu_add_entry(struct Cache* cache, const word* words, size_t key_words, size_t all_words) {
  struct Entry* entry = calloc(1, sizeof *entry + all_words * sizeof *words);
  if (!entry) return NULL;
  entry->key_words = key_words;
  memcpy(entry->words, words, all_words * sizeof *words);
  pthread_mutex_lock(&cache->lock);
  struct Entry** link = link_to(cache, words, key_words);
  unlink_entry(cache, link);
  entry->next = *link, *link = entry;
  pthread_mutex_unlock(&cache->lock);
  return entry;
}

// Removes an entry. It may spare one that was looked up since it was last spared.
EXPORT word ortgpu_evict_entry(struct Cache* cache, struct Entry* entry, word may_spare) {
  if (atomic_exchange(&entry->wanted, 0) && may_spare) return false;
  pthread_mutex_lock(&cache->lock);
  unlink_entry(cache, link_to(cache, entry->words, entry->key_words));
  pthread_mutex_unlock(&cache->lock);
  return true;
}

// Frees a removed entry that nothing needs, and says where it was. 0 if there is none.
EXPORT word ortgpu_free_an_entry(struct Cache* cache) {
  struct Entry** link = &cache->removed;
  while (*link && ((*link)->holders || *link == cache->latest)) link = &(*link)->next;
  const word address = (word)*link;
  if (address) *link = (*link)->next, free((void*)address);
  return address;
}

EXPORT void ortgpu_free_cache(struct Cache* cache) {
  for (size_t i = 0; i < 1 << BUCKET_BITS; i++)
    while (cache->buckets[i]) unlink_entry(cache, &cache->buckets[i]);
  cache->latest = NULL;
  while (ortgpu_free_an_entry(cache)) continue;
  pthread_mutex_destroy(&cache->lock);
  free(cache);
}
