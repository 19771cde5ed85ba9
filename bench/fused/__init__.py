"""Times fused loops beside ORT and PyTorch: `python -m bench.fused`."""
