"""ONNX in, ONNX out: symbolic shapes, rewrites and repairs."""
