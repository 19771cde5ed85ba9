// Declares the few functions of Python's C API that the shim calls.
//
// With these in place of Python.h, a build needs no headers, and one library serves every version of Python. The
// declarations are weak, so that the library also loads in a process that has no Python.
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef struct Object Object;  // PyObject

// PyMethodDef, for a function with the METH_FASTCALL convention.
struct Method {
  const char* name;
  Object* (*function)(Object* self, Object* const* arguments, intptr_t count);
  int flags;
  const char* doc;
};
enum { METH_FASTCALL = 0x80, PY_EQ = 2 };

#define API __attribute__((weak, visibility("default")))
API extern char PyList_Type[], PyTuple_Type[], PyLong_Type[], _Py_NoneStruct[];
#define NONE ((Object*)_Py_NoneStruct)

API void Py_IncRef(Object*), Py_DecRef(Object*);
API int PyObject_RichCompareBool(Object*, Object*, int), PyCallable_Check(Object*);
API Object *PyCFunction_NewEx(struct Method*, Object*, Object*), *PyObject_CallFunctionObjArgs(Object*, ...);
API Object* PyObject_Vectorcall(Object*, Object* const*, size_t, Object*);

API Object *PySequence_Tuple(Object*), *PyTuple_GetItem(Object*, intptr_t), *PyList_GetItem(Object*, intptr_t);
API intptr_t PyTuple_Size(Object*), PyList_Size(Object*);
API int PyList_Append(Object*, Object*), PyList_SetSlice(Object*, intptr_t, intptr_t, Object*);
API Object *PyBytes_FromStringAndSize(const void*, intptr_t), *PyLong_FromSize_t(size_t);
API void* PyBytes_AsString(Object*);
API Object* PyCapsule_New(void*, const char*, void (*)(Object*));
API void* PyCapsule_GetPointer(Object*, const char*);
API long long PyLong_AsLongLong(Object*);
API unsigned long long PyLong_AsUnsignedLongLongMask(Object*);

API extern Object* PyExc_Exception;
API Object *PyErr_NoMemory(void), *PyErr_Occurred(void), *PyObject_Type(Object*);
API void PyErr_Clear(void), PyErr_Fetch(Object**, Object**, Object**), PyErr_Restore(Object*, Object*, Object*);
API void PyErr_NormalizeException(Object**, Object**, Object**), PyErr_SetObject(Object*, Object*);
API void PyErr_WriteUnraisable(Object*);
API int PyErr_GivenExceptionMatches(Object*, Object*), PyException_SetTraceback(Object*, Object*);

API void *PyEval_SaveThread(void), PyEval_RestoreThread(void*), PyGILState_Release(int);
API int PyGILState_Ensure(void), Py_AddPendingCall(int (*)(void*), void*);
API int PyErr_CheckSignals(void), Py_IsInitialized(void);
API int _PyOS_IsMainThread(void);  // Only the main thread runs signal handlers.
