"""Transpose, concatenate and stack, which are together called moves.

A move copies bytes from one or more sources to a contiguous output, and never looks at their
values. `dispatch` is the way in for any device. From there:

- On a GPU, `plan/` turns shapes and alignments into launches of kernels/*.cu. `replay` packs such
  launches for the C code that serves Loop and Scan.
- On the CPU, `host` calls the C kernels of native/moves with plans from `host_plans`. `ndarrays`
  holds the planners of a shorter path for plain NumPy arrays.
"""
