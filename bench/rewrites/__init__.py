"""The rewrites on the `cpu` device, beside stock ONNX Runtime."""
