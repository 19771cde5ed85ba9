"""ONNX Runtime's C API, seen from Python."""
