"""The plugin execution provider and everything else that speaks ONNX Runtime's C API."""
