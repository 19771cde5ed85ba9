"""Memory and streams, for a GPU that no CUDA provider manages."""
