"""The allocators and streams of standalone mode, in which a GPU has no CUDA provider to give them.

These classes only build the structs. The work of a run is done in native/standalone/.
"""
