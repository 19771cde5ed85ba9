// The plugin's exports, and the gates through which ORT calls Python.
//
// ORT releases sessions after the interpreter has gone, and may still be running on other threads
// while it goes. A gate turns such calls away instead of entering Python.
#include <pthread.h>

#include "shim.h"

struct Api ortgpu_api;

// Every callback takes at most eight integers or pointers, and returns one or nothing.
#define PARAMETERS word a, word b, word c, word d, word e, word f, word g, word h
typedef word (*Callback)(PARAMETERS);

enum Result { PLAIN, STATUS, MEMORY };
EXPORT void (*ortgpu_throw_bad_alloc)(void);  // the C++ library's, set from Python

word out_of_memory(void) {
  ortgpu_throw_bad_alloc();
  return 0;
}

static struct {
  void* function;  // Python's
  size_t count;    // of its arguments
  enum Result result;
} gates[64];
static atomic_int closing, inside;
static pthread_t closer;
static int (*python_is_alive)(void);

static word pass(int gate, PARAMETERS) {
  word result = 0;
  const char* failure = NULL;
  inside++;
  // The thread that exits may go on calling, from other exit handlers, while Python lasts.
  if (closing && !(pthread_equal(pthread_self(), closer) && python_is_alive()))
    failure = "ortgpu_helpers: Python is exiting";
  else if (!call_python(gates[gate].function, (word[]){a, b, c, d, e, f, g, h}, gates[gate].count, &result))
    failure = "ortgpu_helpers: Python could not run a callback";
  if (gates[gate].result == STATUS && failure) result = (word)status_of(failure);
  inside--;
  return !result && gates[gate].result == MEMORY ? out_of_memory() : result;
}

#define EIGHT(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define ALL(X) EIGHT(X, 00) EIGHT(X, 01) EIGHT(X, 02) EIGHT(X, 03) EIGHT(X, 04) EIGHT(X, 05) EIGHT(X, 06) EIGHT(X, 07)
#define GATE(n) static word gate##n(PARAMETERS) { return pass(n, a, b, c, d, e, f, g, h); }
#define GATE_NAME(n) gate##n,
#define GETTER(n) static word getter##n(const void* self) { return constants(self)[n]; }
#define GETTER_NAME(n) getter##n,
ALL(GATE)
ALL(GETTER)

// A function that forwards `count` arguments to a Python function, or null if none is left.
EXPORT Callback ortgpu_gate(void* function, size_t count, enum Result result) {
  static const Callback all[] = {ALL(GATE_NAME)};
  static atomic_uint used;
  unsigned next = used++;
  if (next >= sizeof all / sizeof *all) return NULL;
  gates[next].function = function, gates[next].count = count, gates[next].result = result;
  return all[next];
}

// A function that returns one of a struct's constants. It needs no Python, so it works to the end.
EXPORT void* ortgpu_getter(size_t index) {
  static word (*const all[])(const void*) = {ALL(GETTER_NAME)};
  return all[index];
}

// Closes the gates to other threads. Returns how many calls are still inside.
EXPORT int ortgpu_close(int (*is_alive)(void)) {
  closer = pthread_self(), python_is_alive = is_alive;
  closing = 1;
  return inside;
}

// Set from Python, which arms the plugin.
EXPORT Callback ortgpu_create_factories, ortgpu_release_factory, ortgpu_register_ops;

struct ApiBase {
  const struct Api* (*GetApi)(uint32_t version);  // Every version starts with CreateStatus.
};

static word unarmed(word base) {
  return (word)((struct ApiBase*)base)->GetApi(1)->CreateStatus(
      ORT_FAIL, "this library works only inside Python: get its path from ortgpu_helpers.get_library_path()");
}

EXPORT word CreateEpFactories(word name, word base, word logger, word factories, word room, word count) {
  return ortgpu_create_factories ? ortgpu_create_factories(name, base, logger, factories, room, count, 0, 0) : unarmed(base);
}

EXPORT word ReleaseEpFactory(word factory) { return ortgpu_release_factory(factory, 0, 0, 0, 0, 0, 0, 0); }

EXPORT word RegisterCustomOps(word options, word base) {
  return ortgpu_register_ops ? ortgpu_register_ops(options, base, 0, 0, 0, 0, 0, 0) : unarmed(base);
}
