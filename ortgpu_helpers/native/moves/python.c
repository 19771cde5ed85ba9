// The moves as two Python functions, since reading one array's address from Python takes as long as
// NumPy takes to move a small one. They run plans that Python has made and cached. A call that is
// out of the ordinary writes nothing and gives None, and Python then explains it or puts it right.
#include "../python.h"
#include "parts.h"

// What follows an ndarray's header. NumPy's ABI fixes it.
struct Array {
  char* data;
  int rank;
  const intptr_t *shape, *strides;
  Object *base, *dtype;
  int flags;
};
enum { C_CONTIGUOUS = 1, WRITEABLE = 0x400 };

static size_t header;  // of every object. It ends with the type.
static Object *ndarray, *uint64, *empty;

static bool is(Object* object, const void* type) { return ((void**)((char*)object + header))[-1] == type; }
static const struct Array* array(Object* object) {
  return is(object, ndarray) ? (void*)((char*)object + header) : NULL;
}
static Object* items_of(Object* object) {
  return is(object, PyTuple_Type) || is(object, PyList_Type) ? PySequence_Tuple(object) : NULL;
}

static bool same(Object* a, Object* b) { return a == b || PyObject_RichCompareBool(a, b, PY_EQ) == 1; }

static int64_t integer(Object* object) {
  const int64_t value = PyLong_AsLongLong(object);
  return value == -1 && PyErr_Occurred() ? PyErr_Clear(), INT64_MIN : value;
}

// As moves/host.py packs it. The groups are followed by a `Kind` for each run of alike inputs.
struct Plan {
  int64_t inputs, bytes, height, group_count;  // With no groups, each input is a move of its own.
  struct Group groups[];
};
struct Kind {
  int64_t count, low, high;  // where its bytes lie, from an input's address
  int64_t step, rank;        // how far an input takes the output on; 0 if it is empty
  struct Axis axes[];
};
#define KINDS(plan)                                       \
  kind = (const void*)(plan->groups + plan->group_count); \
  for (int64_t left = plan->inputs; left; left -= kind->count, kind = (const void*)(kind->axes + kind->rank))

enum { FEW = 64, BRIEF_BYTES = 32 << 10 };  // A briefer move is not worth giving up the GIL for.

// Gives `result`, None if an address will not do, or null with an error. It overwrites `srcs`.
static Object* run(const struct Plan* plan, uint64_t* srcs, uint64_t dst, Object* result) {
  bool fit = (int64_t)dst >= (plan->bytes > 0), done = true;
  const struct Kind* kind;
  uint64_t *src = srcs, *kept = srcs;
  KINDS(plan)
    for (int64_t i = 0; i < kind->count; i++, src++) {
      const uint64_t start = *src + kind->low, end = *src + kind->high;
      fit &= (int64_t)*src >= 0 && (!kind->step || ((int64_t)start > 0 && (end <= dst || dst + plan->bytes <= start)));
      if (kind->step) *kept++ = *src;
    }
  if (!fit) return NONE;
  void* thread = plan->bytes > BRIEF_BYTES ? PyEval_SaveThread() : NULL;
  if (plan->group_count) {
    done = ortgpu_join(plan->groups, plan->group_count, plan->height, (const void* const*)srcs, (void*)dst, 0);
  } else {
    KINDS(plan)
      for (int64_t i = 0; i < kind->count && kind->step; i++, dst += kind->step)
        done &= ortgpu_move(kind->axes, kind->rank, 1, (const void*)*srcs++, (void*)dst, 0);
  }
  if (thread) PyEval_RestoreThread(thread);
  return done ? result : PyErr_NoMemory();
}

static Object* owned(Object* object) { return Py_IncRef(object), object; }

// (plan, srcs, dst) gives the plan.
static Object* on_addresses(Object* self, Object* const* arguments, intptr_t count) {
  const struct Plan* plan = PyBytes_AsString(arguments[0]);
  const struct Array* vector = array(arguments[1]);
  Object *listed = items_of(arguments[1]), *result = NONE;
  const bool dense = vector && vector->rank == 1 && vector->flags & C_CONTIGUOUS && vector->dtype == uint64;
  if ((dense ? *vector->shape : listed ? PyTuple_Size(listed) : -1) == plan->inputs) {
    uint64_t few[FEW], *srcs = plan->inputs <= FEW ? few : malloc(plan->inputs * sizeof *srcs);
    if (srcs && dense) memcpy(srcs, vector->data, plan->inputs * sizeof *srcs);
    for (int64_t i = 0; srcs && listed && i < plan->inputs; i++) srcs[i] = integer(PyTuple_GetItem(listed, i));
    result = srcs ? run(plan, srcs, integer(arguments[2]), arguments[0]) : PyErr_NoMemory();
    if (srcs != few) free(srcs);
  }
  Py_DecRef(listed);
  return PyErr_Occurred() ? NULL : owned(result);
}

enum { NO_AXES = -1, ONE_AXIS = -2, MOST_RANK = 32 };

// All that a plan depends on but the type, as words: the count of axes and the axes, and then the
// count, rank, shape and strides of each run of alike arrays. Gives their end, or null.
static int64_t* describe(int64_t* key, Object* axes, Object* arrays, uint64_t* srcs) {
  Object* listed = items_of(axes);
  const int64_t count = *key++ = listed ? PyTuple_Size(listed) : axes == NONE ? NO_AXES : ONE_AXIS;
  if (count == ONE_AXIS) *key++ = integer(axes);
  for (int64_t i = 0; i < MIN(count, MOST_RANK); i++) *key++ = integer(PyTuple_GetItem(listed, i));
  Py_DecRef(listed);
  const struct Array* first = array(PyTuple_GetItem(arrays, 0));
  if (count > MOST_RANK) return NULL;
  int64_t* last = NULL;
  for (intptr_t i = 0, n = PyTuple_Size(arrays); i < n; i++) {
    const struct Array* a = array(PyTuple_GetItem(arrays, i));
    if (!a || a->rank != first->rank || !same(a->dtype, first->dtype)) return NULL;
    bool alike = last;
    for (int k = 0; k < a->rank && alike; k++)
      alike = last[2 + k] == a->shape[k] && last[2 + a->rank + k] == a->strides[k];
    if (!alike) {
      last = key, *key++ = 0, *key++ = a->rank;
      for (int k = 0; k < 2 * a->rank; k++) *key++ = k < a->rank ? a->shape[k] : a->strides[k - a->rank];
    }
    ++*last, srcs[i] = (uintptr_t)a->data;
  }
  return key;
}

static bool suits(const struct Array* out, Object* shape, Object* dtype) {
  bool fit =
      out && !(~out->flags & (C_CONTIGUOUS | WRITEABLE)) && out->rank == PyTuple_Size(shape) && same(out->dtype, dtype);
  for (int k = 0; fit && k < out->rank; k++) fit = out->shape[k] == integer(PyTuple_GetItem(shape, k));
  return fit;
}

// (planner, arrays, axes, out) gives the result. `planner(key, dtype)` gives (plan, shape) or None.
static Object* on_arrays(Object* self, Object* const* arguments, intptr_t count) {
  Object *arrays = items_of(arguments[1]), *key = NULL, *planned = NULL, *out = NULL, *result = NONE;
  const intptr_t inputs = arrays ? PyTuple_Size(arrays) : 0;
  const struct Array* first = inputs ? array(PyTuple_GetItem(arrays, 0)) : NULL;
  if (first) {
    const size_t words = 1 + MOST_RANK + inputs * (3 + 2 * first->rank);
    uint64_t few[4 * FEW], *srcs = words <= 4 * FEW ? few : malloc(words * sizeof *srcs);
    int64_t *start = srcs ? (int64_t*)srcs + inputs : NULL,
            *end = srcs ? describe(start, arguments[2], arrays, srcs) : NULL;
    if (end) key = PyBytes_FromStringAndSize(start, (end - start) * sizeof *end);
    if (key) planned = PyObject_CallFunctionObjArgs(arguments[0], key, first->dtype, NULL);
    if (planned && planned != NONE) {
      Object* shape = PyTuple_GetItem(planned, 1);
      if (arguments[3] == NONE) out = PyObject_CallFunctionObjArgs(empty, shape, first->dtype, NULL);
      else if (suits(array(arguments[3]), shape, first->dtype)) out = owned(arguments[3]);
    }
    if (out) result = run(PyBytes_AsString(PyTuple_GetItem(planned, 0)), srcs, (uintptr_t)array(out)->data, out);
    if (srcs != few) free(srcs);
  }
  result = PyErr_Occurred() ? NULL : owned(result);
  Py_DecRef(out), Py_DecRef(planned), Py_DecRef(key), Py_DecRef(arrays);
  return result;
}

// `known` is (object.__basicsize__, numpy.ndarray, numpy.dtype("uint64"), numpy.empty).
__attribute__((visibility("default"))) Object* ortgpu_python_function(int index, Object* known) {
  static struct Method methods[] = {{"on_addresses", on_addresses, METH_FASTCALL},
                                    {"on_arrays", on_arrays, METH_FASTCALL}};
  header = integer(PyTuple_GetItem(known, 0));
  ndarray = PyTuple_GetItem(known, 1), uint64 = PyTuple_GetItem(known, 2), empty = PyTuple_GetItem(known, 3);
  return PyCFunction_NewEx(&methods[index], known, NULL);
}
