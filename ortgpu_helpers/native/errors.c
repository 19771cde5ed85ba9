// Failures as text, which needs no ONNX Runtime, and as its statuses.
#include <stdarg.h>
#include <stdio.h>

#include "shim.h"

Error fail(const char* format, ...) {
  static _Thread_local char text[2048];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  return text;
}

Error error_of(void* status) {
  if (!status) return NULL;
  const Error error = fail("%s", ortgpu_api.GetErrorMessage(status));
  ortgpu_api.ReleaseStatus(status);
  return error;
}

void* status_of(Error error) { return error ? ortgpu_api.CreateStatus(ORT_FAIL, error) : NULL; }
