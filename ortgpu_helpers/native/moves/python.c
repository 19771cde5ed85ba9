// Two Python functions that run the moves: `on_addresses` and `on_arrays`.
//
// They are written in C because reading one array's address from Python takes as long as NumPy takes
// to move a small array. They do no planning, but run the plans that moves/host_plans.py makes and
// caches. If a call is wrong or unusual, they decline it: they write nothing and return None. The
// general code in Python then handles the call, or raises an error that explains it.
#include "../python.h"
#include "internal.h"

// Reading Python objects

// The fields of an ndarray that follow the object header. NumPy's ABI fixes their layout.
struct Array {
  char* data;
  int rank;
  const intptr_t *shape, *strides;
  Object *base, *dtype;
  int flags;
};
enum { C_CONTIGUOUS = 1, WRITEABLE = 0x400 };

// ortgpu_python_function sets these.
static size_t header_bytes;  // The size of the header of every object. Its last field is the object's type.
static Object *ndarray_type, *uint64_dtype, *numpy_empty;

static bool has_exact_type(Object* object, const void* type) {
  return ((void**)((char*)object + header_bytes))[-1] == type;
}

// Returns the fields of an ndarray, or null for any other object, including one of a subclass.
static const struct Array* as_array(Object* object) {
  return has_exact_type(object, ndarray_type) ? (void*)((char*)object + header_bytes) : NULL;
}

// Returns a new reference to a tuple with the items of a tuple or a list, or null for any other object.
static Object* as_tuple(Object* object) {
  return has_exact_type(object, PyTuple_Type) || has_exact_type(object, PyList_Type) ? PySequence_Tuple(object) : NULL;
}

static bool are_equal(Object* a, Object* b) { return a == b || PyObject_RichCompareBool(a, b, PY_EQ) == 1; }

// Returns the value of an integer. Anything else gives INT64_MIN, which is no valid address, axis or size.
static int64_t as_integer(Object* object) {
  const int64_t value = PyLong_AsLongLong(object);
  const bool failed = value == -1 && PyErr_Occurred();
  return failed ? (PyErr_Clear(), INT64_MIN) : value;
}

// Running a plan

// A plan is one block of bytes, which moves/host_plans.py packs: this header, then `group_count`
// groups, and then one InputLayout for each run of consecutive inputs that have the same layout.
// A plan with groups is one ortgpu_join. In a plan without, each input is one ortgpu_move.
struct Plan {
  int64_t inputs;
  int64_t bytes;  // Of the output.
  int64_t height, group_count;
  struct Group groups[];
};

struct InputLayout {
  int64_t count;      // The number of inputs in the run.
  int64_t low, high;  // The bounds of an input's bytes, as offsets from its address.
  int64_t dst_step;   // From one input's place in the output to the next one's. It is 0 for empty inputs.
  int64_t rank;
  struct Axis axes[];
};

// Loops the variable `layout`, which the caller declares, over the layouts of a plan.
#define FOR_EACH_LAYOUT(layout, plan)                       \
  layout = (const void*)(plan->groups + plan->group_count); \
  for (int64_t left = plan->inputs; left; left -= layout->count, layout = (const void*)(layout->axes + layout->rank))

enum {
  STACK_ADDRESSES = 64,            // Up to this many addresses are kept on the stack, which saves a malloc.
  STACK_WORDS = 256,               // The same, for the addresses and the key of on_arrays together.
  MAX_BYTES_UNDER_GIL = 32 << 10,  // A move of this size is too short to repay releasing the GIL.
};

// Checks the addresses and runs the plan. It overwrites `srcs`.
//
// Returns `result` on success, None if an address is invalid or a source overlaps the output, or null
// with a Python error set. The reference is borrowed.
static Object* run_plan(const struct Plan* plan, uint64_t* srcs, uint64_t dst, Object* result) {
  bool valid = (int64_t)dst >= (plan->bytes > 0);  // `dst` must be at least 1, unless the output is empty.
  bool succeeded = true;
  const struct InputLayout* layout;
  uint64_t *src = srcs, *kept = srcs;  // The addresses of empty inputs are dropped along the way.
  FOR_EACH_LAYOUT(layout, plan) {
    for (int64_t i = 0; i < layout->count; i++, src++) {
      const uint64_t start = *src + layout->low;
      const uint64_t end = *src + layout->high;
      valid &= (int64_t)*src >= 0 &&
               (!layout->dst_step || ((int64_t)start > 0 && (end <= dst || dst + plan->bytes <= start)));
      if (layout->dst_step) *kept++ = *src;
    }
  }
  if (!valid) return NONE;

  void* thread_state = plan->bytes > MAX_BYTES_UNDER_GIL ? PyEval_SaveThread() : NULL;
  if (plan->group_count) {
    succeeded = ortgpu_join(plan->groups, plan->group_count, plan->height, (const void* const*)srcs, (void*)dst, 0);
  } else {
    FOR_EACH_LAYOUT(layout, plan) {
      for (int64_t i = 0; i < layout->count && layout->dst_step; i++, dst += layout->dst_step) {
        succeeded &= ortgpu_move(layout->axes, layout->rank, 1, (const void*)*srcs++, (void*)dst, 0);
      }
    }
  }
  if (thread_state) PyEval_RestoreThread(thread_state);
  return succeeded ? result : PyErr_NoMemory();
}

static Object* new_reference(Object* object) {
  Py_IncRef(object);
  return object;
}

// on_addresses(plan, srcs, dst) runs a plan. `srcs` is a tuple, a list or a uint64 vector of addresses.
// It returns the plan, as a true value, or None if it declines the call.
static Object* on_addresses(Object* self, Object* const* arguments, intptr_t count) {
  enum { PLAN, SRCS, DST };
  const struct Plan* plan = PyBytes_AsString(arguments[PLAN]);
  const struct Array* vector = as_array(arguments[SRCS]);
  Object* tuple = as_tuple(arguments[SRCS]);
  Object* result = NONE;
  const bool is_vector = vector && vector->rank == 1 && vector->flags & C_CONTIGUOUS && vector->dtype == uint64_dtype;
  if ((is_vector ? *vector->shape : tuple ? PyTuple_Size(tuple) : -1) == plan->inputs) {
    uint64_t on_stack[STACK_ADDRESSES];
    uint64_t* srcs = plan->inputs <= STACK_ADDRESSES ? on_stack : malloc(plan->inputs * sizeof *srcs);
    if (srcs && is_vector) memcpy(srcs, vector->data, plan->inputs * sizeof *srcs);
    for (int64_t i = 0; srcs && tuple && i < plan->inputs; i++) srcs[i] = as_integer(PyTuple_GetItem(tuple, i));
    result = srcs ? run_plan(plan, srcs, as_integer(arguments[DST]), arguments[PLAN]) : PyErr_NoMemory();
    if (srcs != on_stack) free(srcs);
  }
  Py_DecRef(tuple);
  return PyErr_Occurred() ? NULL : new_reference(result);
}

// Moving NumPy arrays

enum { NO_AXES = -1, ONE_AXIS = -2, MAX_KEY_AXES = 32 };

// Writes the key under which a call's plan is cached, and the address of each array to `srcs`. Returns
// the end of the key, or null if the arrays are not all plain ndarrays of one rank and one dtype.
//
// The key holds all that a plan depends on, apart from the dtype. moves/ndarrays.py decodes it.
//
//   The axes:          NO_AXES for None; or ONE_AXIS and an axis; or the length of a sequence and its items.
//   For each run of arrays that have the same layout:   count, rank, shape..., strides...
static int64_t* write_key(int64_t* key, Object* axes, Object* arrays, uint64_t* srcs) {
  Object* axes_tuple = as_tuple(axes);
  const int64_t axis_count = axes_tuple ? PyTuple_Size(axes_tuple) : axes == NONE ? NO_AXES : ONE_AXIS;
  *key++ = axis_count;
  if (axis_count == ONE_AXIS) *key++ = as_integer(axes);
  for (int64_t i = 0; i < MIN(axis_count, MAX_KEY_AXES); i++) *key++ = as_integer(PyTuple_GetItem(axes_tuple, i));
  Py_DecRef(axes_tuple);

  const struct Array* first = as_array(PyTuple_GetItem(arrays, 0));
  if (axis_count > MAX_KEY_AXES) return NULL;
  enum { COUNT, RANK, SHAPE };  // The positions within the entry of a run.
  int64_t* run = NULL;
  for (intptr_t i = 0, n = PyTuple_Size(arrays); i < n; i++) {
    const struct Array* array = as_array(PyTuple_GetItem(arrays, i));
    if (!array || array->rank != first->rank || !are_equal(array->dtype, first->dtype)) return NULL;
    bool continues_run = run != NULL;
    for (int k = 0; k < array->rank && continues_run; k++) {
      continues_run = run[SHAPE + k] == array->shape[k] && run[SHAPE + array->rank + k] == array->strides[k];
    }
    if (!continues_run) {
      run = key;
      *key++ = 0;
      *key++ = array->rank;
      for (int k = 0; k < 2 * array->rank; k++) {
        *key++ = k < array->rank ? array->shape[k] : array->strides[k - array->rank];
      }
    }
    run[COUNT]++;
    srcs[i] = (uintptr_t)array->data;
  }
  return key;
}

// Returns whether `out` is a writable, C-contiguous array of this shape and dtype. `out` may be null.
static bool is_valid_output(const struct Array* out, Object* shape, Object* dtype) {
  bool valid = out && !(~out->flags & (C_CONTIGUOUS | WRITEABLE)) && out->rank == PyTuple_Size(shape) &&
               are_equal(out->dtype, dtype);
  for (int k = 0; valid && k < out->rank; k++) valid = out->shape[k] == as_integer(PyTuple_GetItem(shape, k));
  return valid;
}

// on_arrays(planner, arrays, axes, out) moves NumPy arrays into `out`, or into a new array if `out` is
// None. It returns the output, or None if it declines the call. `planner(key, dtype)` must return the
// pair (plan, the output's shape), or None.
static Object* on_arrays(Object* self, Object* const* arguments, intptr_t count) {
  enum { PLANNER, ARRAYS, AXES, OUT };
  Object* arrays = as_tuple(arguments[ARRAYS]);
  Object *key = NULL, *planned = NULL, *out = NULL, *result = NONE;
  const intptr_t inputs = arrays ? PyTuple_Size(arrays) : 0;
  const struct Array* first = inputs ? as_array(PyTuple_GetItem(arrays, 0)) : NULL;
  if (first) {
    // One block holds the addresses and then the key. An input needs an address, and at most one entry of a run.
    const size_t words = 1 + MAX_KEY_AXES + inputs * (3 + 2 * first->rank);
    uint64_t on_stack[STACK_WORDS];
    uint64_t* srcs = words <= STACK_WORDS ? on_stack : malloc(words * sizeof *srcs);
    int64_t* key_start = srcs ? (int64_t*)srcs + inputs : NULL;
    int64_t* key_end = srcs ? write_key(key_start, arguments[AXES], arrays, srcs) : NULL;

    // Each step runs only if the one before it succeeded.
    if (key_end) key = PyBytes_FromStringAndSize(key_start, (key_end - key_start) * sizeof *key_end);
    if (key) planned = PyObject_CallFunctionObjArgs(arguments[PLANNER], key, first->dtype, NULL);
    if (planned && planned != NONE) {
      Object* shape = PyTuple_GetItem(planned, 1);
      if (arguments[OUT] == NONE) out = PyObject_CallFunctionObjArgs(numpy_empty, shape, first->dtype, NULL);
      else if (is_valid_output(as_array(arguments[OUT]), shape, first->dtype)) out = new_reference(arguments[OUT]);
    }
    if (out) {
      result = run_plan(PyBytes_AsString(PyTuple_GetItem(planned, 0)), srcs, (uintptr_t)as_array(out)->data, out);
    }
    if (srcs != on_stack) free(srcs);
  }
  result = PyErr_Occurred() ? NULL : new_reference(result);
  Py_DecRef(out);
  Py_DecRef(planned);
  Py_DecRef(key);
  Py_DecRef(arrays);
  return result;
}

// Returns on_addresses (index 0) or on_arrays (index 1) as a Python function. `constants` is the tuple
// (object.__basicsize__, numpy.ndarray, numpy.dtype("uint64"), numpy.empty), which the function keeps alive.
__attribute__((visibility("default"))) Object* ortgpu_python_function(int index, Object* constants) {
  static struct Method methods[] = {{"on_addresses", on_addresses, METH_FASTCALL},
                                    {"on_arrays", on_arrays, METH_FASTCALL}};
  header_bytes = as_integer(PyTuple_GetItem(constants, 0));
  ndarray_type = PyTuple_GetItem(constants, 1);
  uint64_dtype = PyTuple_GetItem(constants, 2);
  numpy_empty = PyTuple_GetItem(constants, 3);
  return PyCFunction_NewEx(&methods[index], constants, NULL);
}
