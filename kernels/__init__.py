"""The CUDA sources, one family a file."""
