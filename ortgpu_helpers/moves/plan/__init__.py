"""Shapes and addresses in, launches out. Pure: no CuPy and no ONNX Runtime."""
