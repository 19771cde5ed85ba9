// Keeps Python's signal handlers from running inside a callback. device/signals.py has the design.
//
// Here are the steps that no handler may cut short, which Python code cannot promise. The GIL is
// held throughout, and only the main thread changes the state.
#include <pthread.h>
#include <signal.h>

#include "python.h"
#include "shim.h"

// From device/signals.py, in this order.
static Object *get_handler, *set_handler, *wrap, *unwrap, *run_waiting, *repeat_ctrl_c, *raised;

EXPORT bool ortgpu_deferring;  // Every handler is wrapped, and its wrapper only notes the signal.
static bool has_caller;        // A `protect` will end the deferral, and raise what handlers raised.
static int depth;              // of calls to `protect`
static pthread_t main_thread;

// A step that fails so often fails by itself, as it does when the stack is full.
enum { MOST_TRIES = 1000 };

// A child of another thread is inside none of the main thread's calls.
static void after_fork(void) {
  if (!pthread_equal(pthread_self(), main_thread)) ortgpu_deferring = has_caller = depth = 0;
}

// Returns whether a call gave a result. If it did not, its exception goes into `raised`.
static bool succeeded(Object* result) {
  Py_DecRef(result);
  if (result) return true;
  Object *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  if (traceback) PyException_SetTraceback(value, traceback);
  if (PyList_Append(raised, value)) PyErr_Clear();
  Py_DecRef(type), Py_DecRef(value), Py_DecRef(traceback);
  return false;
}

// Calls a function that may be called twice, until no handler interrupts it.
static void complete(Object* function, Object* const* arguments, size_t count) {
  for (int tries = 0; tries < MOST_TRIES; tries++)
    if (succeeded(PyObject_Vectorcall(function, arguments, count, NULL))) return;
}

// Changes only Python's own table. The system keeps the flags, and any C handler that is in front.
static Object* replace(int number, Object* key, Object* handler, Object* replacement) {
  struct sigaction action;
  sigaction(number, NULL, &action);
  Object* replaced = PyObject_CallFunctionObjArgs(set_handler, key, replacement, NULL);
  if (replaced == handler) sigaction(number, &action, NULL);
  if (replaced == handler || !replaced) return replaced;
  // Setting a handler first runs those that are due, and one of them has chosen another.
  Object* result = PyObject_CallFunctionObjArgs(set_handler, key, replaced, NULL);
  Py_DecRef(replaced);
  return result;
}

// Puts `convert(handler)` in the place of each handler. Returns false if a handler raised meanwhile.
static bool convert_all(Object* convert) {
  bool settled = succeeded(PyErr_CheckSignals() ? NULL : (Py_IncRef(NONE), NONE));
  for (int number = 1; number < NSIG; number++) {
    Object* key = PyLong_FromSize_t(number);  // Python keeps small integers, so this cannot fail.
    Object* handler = PyObject_Vectorcall(get_handler, &key, 1, NULL);
    if (handler && PyCallable_Check(handler)) {
      Object* converted = PyObject_Vectorcall(convert, &handler, 1, NULL);
      if (converted != handler) {
        settled &= succeeded(converted ? replace(number, key, handler, converted) : NULL);
      }
      Py_DecRef(converted);
    }
    settled &= succeeded(handler);
    Py_DecRef(key);
  }
  return settled;
}

static void settle(Object* convert) {
  for (int tries = 0; tries < MOST_TRIES && !convert_all(convert);) tries++;
}

static void begin_deferring(void) {
  main_thread = pthread_self();
  ortgpu_deferring = true;
  settle(wrap);
}

static void end_deferring(void) {
  if (!depth) settle(unwrap);
  ortgpu_deferring = false;
  complete(run_waiting, NULL, 0);
}

// Raises the last exception in `raised`, but any request to exit before an error. Returns -1 if so.
static int raise_kept(void* unused) {
  const intptr_t count = PyList_Size(raised);
  if (!count || ortgpu_deferring) return 0;
  Object* chosen = PyList_GetItem(raised, count - 1);
  for (intptr_t k = 0; k < count; k++)
    if (!PyErr_GivenExceptionMatches(PyList_GetItem(raised, k), PyExc_Exception)) chosen = PyList_GetItem(raised, k);
  Py_IncRef(chosen);
  PyList_SetSlice(raised, 0, count, NULL);
  Object* type = PyObject_Type(chosen);
  PyErr_SetObject(type, chosen);
  Py_DecRef(type), Py_DecRef(chosen);
  return -1;
}

// An exception that is on its way while other Python code has to run.
struct Suspended {
  Object *type, *value, *traceback;
};

static struct Suspended suspend(void) {
  struct Suspended error;
  PyErr_Fetch(&error.type, &error.value, &error.traceback);
  return error;
}

static void resume(struct Suspended error) { PyErr_Restore(error.type, error.value, error.traceback); }

bool call_python(void* function, const word* words, size_t count, word* result) {
  *result = 0;
  const int state = PyGILState_Ensure();
  const struct Suspended error = suspend();  // An exception may be why a session is released.
  const bool begins = _PyOS_IsMainThread() && !ortgpu_deferring;
  if (begins) begin_deferring();
  Object* arguments[MOST_ARGUMENTS];
  size_t made = 0;
  while (made < count && (arguments[made] = PyLong_FromSize_t(words[made]))) made++;
  Object* returned = made == count ? PyObject_Vectorcall(function, arguments, count, NULL) : NULL;
  if (returned && returned != NONE) *result = PyLong_AsUnsignedLongLongMask(returned);
  const bool failed = PyErr_Occurred();
  if (failed) PyErr_WriteUnraisable(function), *result = 0;
  Py_DecRef(returned);
  while (made) Py_DecRef(arguments[--made]);
  if (begins && !has_caller) {
    end_deferring();
    // Python raises it at its next chance, which is when ORT has returned, as with no plugin.
    if (PyList_Size(raised)) Py_AddPendingCall(raise_kept, NULL);
  }
  resume(error);
  PyGILState_Release(state);
  return !failed;
}

// (function, finish, *arguments)
static Object* protect(Object* self, Object* const* arguments, intptr_t count) {
  const bool on_main = _PyOS_IsMainThread(), was_deferring = on_main && ortgpu_deferring;
  const bool had_caller = on_main && has_caller, outermost = on_main && !depth++;
  if (on_main) has_caller = true, main_thread = pthread_self();
  if (outermost) watch_ctrl_c();
  Object* result = PyObject_Vectorcall(arguments[0], arguments + 2, count - 2, NULL);
  const struct Suspended error = suspend();
  if (outermost) stop_watching_ctrl_c();
  if (on_main) {
    complete(arguments[1], arguments + 2, count - 2);
    has_caller = had_caller, depth--;
    const int presses = outermost ? atomic_exchange(&ortgpu_presses, 0) : 0;
    if (ortgpu_deferring && !was_deferring) end_deferring();
    for (int press = 1; press < presses && !PyList_Size(raised); press++)
      succeeded(PyObject_Vectorcall(repeat_ctrl_c, NULL, 0, NULL));
  } else {
    Object* finished = PyObject_Vectorcall(arguments[1], arguments + 2, count - 2, NULL);
    if (!finished) PyErr_WriteUnraisable(arguments[1]);
    Py_DecRef(finished);
  }
  if (on_main && !was_deferring && PyList_Size(raised)) {
    Py_DecRef(result), Py_DecRef(error.type), Py_DecRef(error.value), Py_DecRef(error.traceback);
    return raise_kept(NULL), NULL;
  }
  return resume(error), result;
}

// ()
static Object* defer(Object* self, Object* const* arguments, intptr_t count) {
  if (_PyOS_IsMainThread() && !ortgpu_deferring) begin_deferring();
  return Py_IncRef(NONE), NONE;
}

// () gives 1 if `allow` may be called, and else 0.
static Object* can_allow(Object* self, Object* const* arguments, intptr_t count) {
  return PyLong_FromSize_t(_PyOS_IsMainThread() && ortgpu_deferring && has_caller);
}

// (function, *arguments)
static Object* allow(Object* self, Object* const* arguments, intptr_t count) {
  ortgpu_deferring = has_caller = false;
  Object* result = PyObject_Vectorcall(arguments[0], arguments + 1, count - 1, NULL);
  const struct Suspended error = suspend();
  has_caller = true;
  begin_deferring();  // The function may have set handlers of its own.
  return resume(error), result;
}

static void finalize(Object* capsule) {
  Object* function = PyCapsule_GetPointer(capsule, NULL);
  if (!Py_IsInitialized()) return;
  call_python(function, NULL, 0, &(word){0});
  Py_DecRef(function);
}

// (function)
static Object* finalizer(Object* self, Object* const* arguments, intptr_t count) {
  Object* capsule = PyCapsule_New(arguments[0], NULL, finalize);
  if (capsule) Py_IncRef(arguments[0]);
  return capsule;
}

// Takes the objects at the top of this file, and gives one of the functions above.
EXPORT Object* ortgpu_signal_function(int index, Object* given) {
  static struct Method methods[] = {{"protect", protect, METH_FASTCALL},
                                    {"defer", defer, METH_FASTCALL},
                                    {"can_allow", can_allow, METH_FASTCALL},
                                    {"allow", allow, METH_FASTCALL},
                                    {"finalizer", finalizer, METH_FASTCALL}};
  Object** kept[] = {&get_handler, &set_handler, &wrap, &unwrap, &run_waiting, &repeat_ctrl_c, &raised};
  if (!raised) pthread_atfork(NULL, NULL, after_fork);
  for (size_t k = 0; k < sizeof kept / sizeof *kept; k++) Py_IncRef(*kept[k] = PyTuple_GetItem(given, k));
  return PyCFunction_NewEx(&methods[index], NULL, NULL);
}
