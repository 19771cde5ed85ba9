// Keeps Python's signal handlers from running inside a callback from ONNX Runtime (ORT).
//
// device/signals.py explains the design. In short, each handler is wrapped, and while handlers are "deferred" the
// wrapper only notes its signal. This file makes every change of that state, because a handler can interrupt Python
// code between any two steps, but cannot interrupt C. The GIL is held throughout, and only the main thread, which
// is the one that runs handlers, changes the state.
#include <pthread.h>
#include <signal.h>

#include "python.h"
#include "shim.h"

// The Python objects that device/signals.py passes to `ortgpu_signal_function`.
static Object* get_handler;    // signal.getsignal
static Object* set_handler;    // signal.signal
static Object* wrap;           // takes a handler, and returns its wrapper
static Object* unwrap;         // takes a wrapper, and returns its handler
static Object* run_waiting;    // runs the handlers of the signals that were noted
static Object* repeat_ctrl_c;  // runs the handler of SIGINT once more
static Object* raised;         // a list of the exceptions that handlers have raised, kept for the caller

EXPORT bool ortgpu_deferring;  // Every handler is wrapped, and the wrappers only note their signals.
static bool is_protected;      // An enclosing `protect` will end the deferral, and raise what handlers raised.
static int protect_depth;      // the number of calls to `protect` that the main thread is inside
static pthread_t main_thread;

// A step is tried again whenever a handler's exception interrupts it. One that fails this often must be failing
// for a reason of its own, such as a full stack.
enum { MAX_TRIES = 1000 };

// If a thread other than the main one forks, the child is inside none of the main thread's calls.
static void after_fork(void) {
  if (pthread_equal(pthread_self(), main_thread)) return;
  ortgpu_deferring = false;
  is_protected = false;
  protect_depth = 0;
}

// Exceptions

// An exception that is put aside while other Python code runs. All three are null if there was none.
struct Exception {
  Object *type, *value, *traceback;
};

static struct Exception fetch_exception(void) {
  struct Exception exception;
  PyErr_Fetch(&exception.type, &exception.value, &exception.traceback);
  return exception;
}

static void restore_exception(struct Exception exception) {
  PyErr_Restore(exception.type, exception.value, exception.traceback);
}

static void discard_exception(struct Exception exception) {
  Py_DecRef(exception.type);
  Py_DecRef(exception.value);
  Py_DecRef(exception.traceback);
}

// Moves the current exception into `raised`.
static void keep_exception(void) {
  struct Exception exception = fetch_exception();
  PyErr_NormalizeException(&exception.type, &exception.value, &exception.traceback);
  if (exception.traceback) PyException_SetTraceback(exception.value, exception.traceback);
  if (PyList_Append(raised, exception.value)) PyErr_Clear();
  discard_exception(exception);
}

// Takes the result of a Python call, and releases it. If the call raised, keeps its exception and returns false.
static bool check_call(Object* result) {
  if (!result) {
    keep_exception();
    return false;
  }
  Py_DecRef(result);
  return true;
}

static bool has_kept_exceptions(void) { return PyList_Size(raised) != 0; }

// Raises the latest exception in `raised`, and empties that list. A request to exit, such as KeyboardInterrupt,
// wins over any ordinary error. Returns -1 if it raised and 0 if not, as Py_AddPendingCall requires.
static int raise_kept_exception(void* unused) {
  const intptr_t count = PyList_Size(raised);
  if (count == 0 || ortgpu_deferring) return 0;
  Object* chosen = PyList_GetItem(raised, count - 1);
  for (intptr_t k = 0; k < count; k++) {
    Object* candidate = PyList_GetItem(raised, k);
    if (!PyErr_GivenExceptionMatches(candidate, PyExc_Exception)) chosen = candidate;
  }
  Py_IncRef(chosen);
  PyList_SetSlice(raised, 0, count, NULL);
  Object* type = PyObject_Type(chosen);
  PyErr_SetObject(type, chosen);
  Py_DecRef(type);
  Py_DecRef(chosen);
  return -1;
}

// Calls a function again and again until no handler interrupts it. It must be safe to call more than once.
static void call_to_completion(Object* function, Object* const* arguments, size_t count) {
  for (int tries = 0; tries < MAX_TRIES; tries++)
    if (check_call(PyObject_Vectorcall(function, arguments, count, NULL))) return;
}

// Wrapping and unwrapping handlers

// Puts `replacement` in the place of `handler` in Python's table. `key` is the signal's number as a Python integer.
// Returns the result of signal.signal, which is null if that raised.
static Object* replace_handler(int number, Object* key, Object* handler, Object* replacement) {
  struct sigaction action;
  sigaction(number, NULL, &action);
  Object* previous = PyObject_CallFunctionObjArgs(set_handler, key, replacement, NULL);
  if (!previous) return NULL;
  if (previous == handler) {
    // signal.signal also resets the system's entry, whose flags, and any C handler in front of Python's, must stay.
    sigaction(number, &action, NULL);
    return previous;
  }
  // signal.signal first runs the handlers that are due. One of those has set another handler, which must stay.
  Object* result = PyObject_CallFunctionObjArgs(set_handler, key, previous, NULL);
  Py_DecRef(previous);
  return result;
}

// Replaces the handler of one signal with `convert(handler)`. Returns false if a handler raised meanwhile.
static bool convert_handler(int number, Object* convert) {
  bool undisturbed = true;
  Object* key = PyLong_FromSize_t(number);  // Python caches small integers, so this cannot fail.
  Object* handler = PyObject_Vectorcall(get_handler, &key, 1, NULL);
  if (handler && PyCallable_Check(handler)) {
    Object* converted = PyObject_Vectorcall(convert, &handler, 1, NULL);
    if (converted != handler)
      undisturbed = check_call(converted ? replace_handler(number, key, handler, converted) : NULL);
    Py_DecRef(converted);
  }
  if (!check_call(handler)) undisturbed = false;
  Py_DecRef(key);
  return undisturbed;
}

// Converts the handler of every signal, and starts again whenever a handler raises meanwhile.
static void convert_all_handlers(Object* convert) {
  for (int tries = 0; tries < MAX_TRIES; tries++) {
    bool undisturbed = PyErr_CheckSignals() == 0;
    if (!undisturbed) keep_exception();
    for (int number = 1; number < NSIG; number++)
      if (!convert_handler(number, convert)) undisturbed = false;
    if (undisturbed) return;
  }
}

static void begin_deferring(void) {
  main_thread = pthread_self();
  ortgpu_deferring = true;
  convert_all_handlers(wrap);
}

// Runs the handlers that have waited. Inside an outer `protect` the wrappers stay, and pass their signals on.
static void end_deferring(void) {
  if (protect_depth == 0) convert_all_handlers(unwrap);
  ortgpu_deferring = false;
  call_to_completion(run_waiting, NULL, 0);
}

// Calls from C into Python

// Calls `function` on integers. An exception is printed, and makes this return false. None counts as 0.
static bool call_on_integers(Object* function, const word* arguments, size_t count, word* result) {
  Object* integers[MAX_ARGUMENTS];
  size_t converted = 0;
  for (; converted < count; converted++) {
    integers[converted] = PyLong_FromSize_t(arguments[converted]);
    if (!integers[converted]) break;
  }
  Object* returned = converted == count ? PyObject_Vectorcall(function, integers, count, NULL) : NULL;
  *result = returned && returned != NONE ? PyLong_AsUnsignedLongLongMask(returned) : 0;
  const bool failed = PyErr_Occurred();
  if (failed) {
    PyErr_WriteUnraisable(function);
    *result = 0;
  }
  Py_DecRef(returned);
  for (size_t k = 0; k < converted; k++) Py_DecRef(integers[k]);
  return !failed;
}

bool call_python(void* function, const word* arguments, size_t count, word* result) {
  const int gil_state = PyGILState_Ensure();
  const struct Exception pending = fetch_exception();  // A session may be released while an exception unwinds.
  const bool begins_deferral = _PyOS_IsMainThread() && !ortgpu_deferring;
  if (begins_deferral) begin_deferring();
  const bool succeeded = call_on_integers(function, arguments, count, result);
  if (begins_deferral && !is_protected) {
    // ORT was called directly, not through a session of ours, so no `protect` will end the deferral. Python raises
    // a handler's exception at its next chance. That is when ORT has returned, as it would be without a plugin.
    end_deferring();
    if (has_kept_exceptions()) Py_AddPendingCall(raise_kept_exception, NULL);
  }
  restore_exception(pending);
  PyGILState_Release(gil_state);
  return succeeded;
}

// The functions that device/signals.py calls. Each comment starts with the signature that Python sees.

// No handler runs on a thread other than the main one, so there `protect` is only a try and a finally.
static Object* protect_on_other_thread(Object* function, Object* finish, Object* const* arguments, size_t count) {
  Object* result = PyObject_Vectorcall(function, arguments, count, NULL);
  const struct Exception exception = fetch_exception();
  Object* finished = PyObject_Vectorcall(finish, arguments, count, NULL);
  if (!finished) PyErr_WriteUnraisable(finish);
  Py_DecRef(finished);
  restore_exception(exception);
  return result;
}

static Object* protect_on_main_thread(Object* function, Object* finish, Object* const* arguments, size_t count) {
  const bool was_deferring = ortgpu_deferring, was_protected = is_protected, outermost = protect_depth == 0;
  protect_depth++;
  is_protected = true;
  main_thread = pthread_self();

  if (outermost) watch_ctrl_c();
  Object* result = PyObject_Vectorcall(function, arguments, count, NULL);
  const struct Exception exception = fetch_exception();
  if (outermost) stop_watching_ctrl_c();
  call_to_completion(finish, arguments, count);

  is_protected = was_protected;
  protect_depth--;
  const int presses = outermost ? atomic_exchange(&ortgpu_presses, 0) : 0;
  if (ortgpu_deferring && !was_deferring) end_deferring();
  // Python runs a handler once for any number of presses, but to a handler a second Ctrl-C may mean "stop now".
  for (int press = 1; press < presses && !has_kept_exceptions(); press++)
    check_call(PyObject_Vectorcall(repeat_ctrl_c, NULL, 0, NULL));

  if (!was_deferring && has_kept_exceptions()) {
    Py_DecRef(result);
    discard_exception(exception);
    raise_kept_exception(NULL);
    return NULL;
  }
  restore_exception(exception);
  return result;
}

// protect(function, finish, *arguments) returns function(*arguments), and always runs finish(*arguments) to its
// end. If a handler has raised meanwhile, its exception takes the place of the function's result or exception.
static Object* protect(Object* self, Object* const* arguments, intptr_t count) {
  Object *function = arguments[0], *finish = arguments[1];
  if (_PyOS_IsMainThread()) return protect_on_main_thread(function, finish, arguments + 2, count - 2);
  return protect_on_other_thread(function, finish, arguments + 2, count - 2);
}

// defer() defers handlers from now on, without waiting for the first callback to do so.
static Object* defer(Object* self, Object* const* arguments, intptr_t count) {
  if (_PyOS_IsMainThread() && !ortgpu_deferring) begin_deferring();
  Py_IncRef(NONE);
  return NONE;
}

// can_allow() returns 1 if `allow` may be called, and otherwise 0.
static Object* can_allow(Object* self, Object* const* arguments, intptr_t count) {
  return PyLong_FromSize_t(_PyOS_IsMainThread() && ortgpu_deferring && is_protected);
}

// allow(function, *arguments) returns function(*arguments), during which handlers run at once.
static Object* allow(Object* self, Object* const* arguments, intptr_t count) {
  ortgpu_deferring = false;
  is_protected = false;
  Object* result = PyObject_Vectorcall(arguments[0], arguments + 1, count - 1, NULL);
  const struct Exception exception = fetch_exception();
  is_protected = true;
  begin_deferring();  // This also wraps any handler that the function has set.
  restore_exception(exception);
  return result;
}

static void run_finalizer(Object* capsule) {
  Object* function = PyCapsule_GetPointer(capsule, NULL);
  if (!Py_IsInitialized()) return;
  word ignored;
  call_python(function, NULL, 0, &ignored);
  Py_DecRef(function);
}

// finalizer(function) returns an object whose destruction calls function(), with handlers deferred.
static Object* finalizer(Object* self, Object* const* arguments, intptr_t count) {
  Object* capsule = PyCapsule_New(arguments[0], NULL, run_finalizer);
  if (capsule) Py_IncRef(arguments[0]);
  return capsule;
}

// Returns the function at `index` of `methods`, as a Python callable.
// `objects` is a tuple of the Python objects at the top of this file, in their order there.
EXPORT Object* ortgpu_signal_function(int index, Object* objects) {
  static struct Method methods[] = {
      {"protect", protect, METH_FASTCALL},
      {"defer", defer, METH_FASTCALL},
      {"can_allow", can_allow, METH_FASTCALL},
      {"allow", allow, METH_FASTCALL},
      {"finalizer", finalizer, METH_FASTCALL},
  };
  Object** variables[] = {&get_handler, &set_handler, &wrap, &unwrap, &run_waiting, &repeat_ctrl_c, &raised};
  const bool is_first_call = raised == NULL;
  if (is_first_call) pthread_atfork(NULL, NULL, after_fork);
  for (size_t k = 0; k < LENGTH_OF(variables); k++) {
    *variables[k] = PyTuple_GetItem(objects, k);
    Py_IncRef(*variables[k]);
  }
  return PyCFunction_NewEx(&methods[index], NULL, NULL);
}
