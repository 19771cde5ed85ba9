// Converts between the shim's two forms of failure, which shim.h declares.
//
// An Error is plain text, so code that also runs without ONNX Runtime (ORT) returns that. A slot returns an OrtStatus.
#include <stdarg.h>
#include <stdio.h>

#include "shim.h"

enum { MAX_MESSAGE_BYTES = 2048 };  // A longer message is cut short.

Error fail(const char* format, ...) {
  static _Thread_local char message[MAX_MESSAGE_BYTES];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return message;
}

Error error_of(void* status) {
  if (!status) return NULL;
  const Error error = fail("%s", ortgpu_api.GetErrorMessage(status));
  ortgpu_api.ReleaseStatus(status);
  return error;
}

void* status_of(Error error) { return error ? ortgpu_api.CreateStatus(ORT_FAIL, error) : NULL; }
