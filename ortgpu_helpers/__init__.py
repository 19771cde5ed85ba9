"""Run ONNX Loop and Scan fast on NVIDIA GPUs."""
