// The functions that ONNX Runtime (ORT) looks up in a plugin, and the gates through which it calls Python.
//
// A gate is a C function that forwards its arguments to one Python function. ORT cannot be given a plain ctypes
// callback, because it releases sessions after the interpreter has gone, and its threads may still be running while
// the interpreter shuts down. A gate turns such calls away instead of entering Python.
#include <pthread.h>

#include "shim.h"

struct Api ortgpu_api;

// Every callback takes at most MAX_ARGUMENTS integers or pointers, and returns one or nothing. So one C type
// serves them all: the arguments that a caller did not pass hold junk, which is never used.
#define PARAMETERS word a, word b, word c, word d, word e, word f, word g, word h
typedef word (*Callback)(PARAMETERS);

// What a gate's caller expects, which decides how a failure is reported. The twin is in ort/capi/native.py.
enum Returns {
  RETURNS_PLAIN,   // a number or nothing; a failure gives 0
  RETURNS_STATUS,  // an OrtStatus
  RETURNS_MEMORY,  // an address; a failure throws
};

// The C++ library's function that throws std::bad_alloc. Python sets it, as the shim does not link that library.
EXPORT void (*ortgpu_throw_bad_alloc)(void);

word throw_out_of_memory(void) {
  ortgpu_throw_bad_alloc();
  return 0;
}

// C cannot make functions at run time, so there is a fixed number of gates. One serves all objects of a class.
enum { GATES = 64 };

static struct Gate {
  void* function;  // a Python callable
  size_t argument_count;
  enum Returns returns;
} gates[GATES];

static atomic_int calls_inside;  // of all gates, on all threads
static atomic_int closed;        // Python has begun to exit. The next two are set before this.
static pthread_t exiting_thread;
static int (*python_is_alive)(void);

static bool may_enter_python(void) {
  if (!closed) return true;
  // The thread that exits may still run models from other exit handlers, for as long as the interpreter lasts.
  return pthread_equal(pthread_self(), exiting_thread) && python_is_alive();
}

static word pass_through(const struct Gate* gate, PARAMETERS) {
  const word arguments[MAX_ARGUMENTS] = {a, b, c, d, e, f, g, h};
  word result = 0;
  Error error = NULL;
  calls_inside++;
  if (!may_enter_python())
    error = "ortgpu_helpers: Python is exiting";
  else if (!call_python(gate->function, arguments, gate->argument_count, &result))
    error = "ortgpu_helpers: Python could not run a callback";
  if (error && gate->returns == RETURNS_STATUS) result = (word)status_of(error);
  calls_inside--;
  if (!result && gate->returns == RETURNS_MEMORY) return throw_out_of_memory();
  return result;
}

// REPEAT_64(X) expands to X(000) X(001) ... X(077). Each argument is both part of a name and an octal number.
#define REPEAT_8(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7)
#define REPEAT_64(X)                                              \
  REPEAT_8(X, 00) REPEAT_8(X, 01) REPEAT_8(X, 02) REPEAT_8(X, 03) \
  REPEAT_8(X, 04) REPEAT_8(X, 05) REPEAT_8(X, 06) REPEAT_8(X, 07)

#define DEFINE_GATE(n) static word gate##n(PARAMETERS) { return pass_through(&gates[n], a, b, c, d, e, f, g, h); }
#define NAME_GATE(n) gate##n,
REPEAT_64(DEFINE_GATE)
static const Callback gate_functions[GATES] = {REPEAT_64(NAME_GATE)};

// Returns a C function that forwards `argument_count` arguments to a Python function, or null if no gate is left.
EXPORT Callback ortgpu_gate(void* function, size_t argument_count, enum Returns returns) {
  static atomic_uint gates_used;
  const unsigned index = gates_used++;
  if (index >= GATES) return NULL;
  gates[index] = (struct Gate){function, argument_count, returns};
  return gate_functions[index];
}

// Closes the gates to all threads but the caller's. Returns the number of calls that are still inside Python.
EXPORT int ortgpu_close(int (*is_alive)(void)) {
  exiting_thread = pthread_self();
  python_is_alive = is_alive;
  closed = true;
  return calls_inside;
}

// A getter fills a slot that always returns the same value, such as GetName. It needs no Python, so it still
// works after the interpreter has gone.
#define DEFINE_GETTER(n) static word getter##n(const void* self) { return constants_of(self)[n]; }
#define NAME_GETTER(n) getter##n,
REPEAT_64(DEFINE_GETTER)
static word (*const getters[SLOTS])(const void* self) = {REPEAT_64(NAME_GETTER)};

// Returns the getter for the slot at this position.
EXPORT void* ortgpu_getter(size_t slot) { return getters[slot]; }

// The gates behind the three functions below. They are null until `arm` in ort/loader.py sets them.
EXPORT Callback ortgpu_create_factories, ortgpu_release_factory, ortgpu_register_ops;

// The start of OrtApiBase. Every version of OrtApi starts with CreateStatus, as `struct Api` does.
struct ApiBase {
  const struct Api* (*GetApi)(uint32_t version);
};

// Returns the status for a program that has loaded this library without our Python package.
static word refuse_without_python(word api_base) {
  const struct Api* api = ((struct ApiBase*)api_base)->GetApi(1);
  return (word)api->CreateStatus(
      ORT_FAIL, "this library works only inside Python: get its path from ortgpu_helpers.get_library_path()");
}

EXPORT word CreateEpFactories(word name, word api_base, word logger, word factories, word capacity, word count) {
  if (!ortgpu_create_factories) return refuse_without_python(api_base);
  return ortgpu_create_factories(name, api_base, logger, factories, capacity, count, 0, 0);
}

EXPORT word ReleaseEpFactory(word factory) { return ortgpu_release_factory(factory, 0, 0, 0, 0, 0, 0, 0); }

EXPORT word RegisterCustomOps(word options, word api_base) {
  if (!ortgpu_register_ops) return refuse_without_python(api_base);
  return ortgpu_register_ops(options, api_base, 0, 0, 0, 0, 0, 0);
}
