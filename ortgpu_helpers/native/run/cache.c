// A hash table of one node's plans. A key and a plan are both arrays of words, whose meaning this file ignores.
//
// Any thread may look an entry up, and holds it until its run is over. Only device/plans.py adds, evicts and frees
// entries, one call at a time. A run may still hold an entry that is evicted, so eviction only moves the entry to a
// list, from which it is freed later.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "run.h"

enum { BUCKET_BITS = 8, BUCKETS = 1 << BUCKET_BITS };  // A full cache of 1,024 plans has four in a bucket.

struct Cache {
  // The entry that was looked up last, which a session's report describes. device/plans.py reads and clears it
  // through the cache's address, so it must come first.
  struct Entry* _Atomic latest;
  pthread_mutex_t lock;  // guards the buckets
  struct Entry* buckets[BUCKETS];
  struct Entry* evicted;  // a list of the entries that have left the buckets, but are not yet freed
};

static size_t bucket_of(const word* key, size_t key_words) {
  const uint64_t golden_ratio = 0x9E3779B97F4A7C15;  // Multiplying by it mixes all bits into the top ones.
  uint64_t hash = 0;
  for (size_t i = 0; i < key_words; i++) hash = (hash + key[i]) * golden_ratio;
  return hash >> (64 - BUCKET_BITS);
}

static bool has_key(const struct Entry* entry, const word* key, size_t key_words) {
  return entry->key_words == key_words && memcmp(entry->words, key, key_words * sizeof *key) == 0;
}

// Returns the pointer that leads to the entry with this key. If there is none, it is the null that ends its bucket.
static struct Entry** link_to(struct Cache* cache, const word* key, size_t key_words) {
  struct Entry** link = &cache->buckets[bucket_of(key, key_words)];
  while (*link && !has_key(*link, key, key_words)) link = &(*link)->next;
  return link;
}

// Moves the entry that `link` leads to, if any, from its bucket to the list of evicted ones.
static void evict_at(struct Cache* cache, struct Entry** link) {
  struct Entry* entry = *link;
  if (!entry) return;
  *link = entry->next;
  entry->next = cache->evicted;
  cache->evicted = entry;
}

// Returns an empty cache, or null if there is no memory.
EXPORT struct Cache* ortgpu_new_cache(void) {
  struct Cache* cache = calloc(1, sizeof *cache);
  if (cache) pthread_mutex_init(&cache->lock, NULL);
  return cache;
}

EXPORT struct Entry* ortgpu_hold_entry(struct Cache* cache, const word* key, size_t key_words) {
  pthread_mutex_lock(&cache->lock);
  struct Entry* entry = *link_to(cache, key, key_words);
  if (entry) {
    entry->holders++;
    atomic_store_explicit(&entry->recently_used, true, memory_order_relaxed);
    atomic_store_explicit(&cache->latest, entry, memory_order_relaxed);
  }
  pthread_mutex_unlock(&cache->lock);
  return entry;
}

// Adds a copy of `words`, which has the key and then the plan, and evicts any entry with the same key.
// Returns the new entry, or null if there is no memory.
EXPORT struct Entry* ortgpu_add_entry(struct Cache* cache, const word* words, size_t key_words, size_t total_words) {
  struct Entry* entry = calloc(1, sizeof *entry + total_words * sizeof *words);
  if (!entry) return NULL;
  entry->key_words = key_words;
  memcpy(entry->words, words, total_words * sizeof *words);
  pthread_mutex_lock(&cache->lock);
  struct Entry** link = link_to(cache, words, key_words);
  evict_at(cache, link);
  entry->next = *link;
  *link = entry;
  pthread_mutex_unlock(&cache->lock);
  return entry;
}

// Evicts an entry, and returns whether it did. With `may_spare`, an entry that has been looked up since the last
// attempt gets a second chance instead.
EXPORT word ortgpu_evict_entry(struct Cache* cache, struct Entry* entry, word may_spare) {
  const bool recently_used = atomic_exchange(&entry->recently_used, false);
  if (recently_used && may_spare) return false;
  pthread_mutex_lock(&cache->lock);
  evict_at(cache, link_to(cache, entry->words, entry->key_words));
  pthread_mutex_unlock(&cache->lock);
  return true;
}

// Frees one evicted entry that no run holds and that the report does not need.
// Returns the address that it had, so that Python can drop what it keeps for it, or 0 if there is no such entry.
EXPORT word ortgpu_free_an_entry(struct Cache* cache) {
  for (struct Entry** link = &cache->evicted; *link; link = &(*link)->next) {
    struct Entry* entry = *link;
    if (entry->holders || entry == cache->latest) continue;
    const word address = (word)entry;
    *link = entry->next;
    free(entry);
    return address;
  }
  return 0;
}

// Frees the cache and all its entries. No run may be under way.
EXPORT void ortgpu_free_cache(struct Cache* cache) {
  for (size_t i = 0; i < BUCKETS; i++)
    while (cache->buckets[i]) evict_at(cache, &cache->buckets[i]);
  cache->latest = NULL;
  while (ortgpu_free_an_entry(cache)) continue;
  pthread_mutex_destroy(&cache->lock);
  free(cache);
}
