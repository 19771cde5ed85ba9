"""The GPU planner. It takes shapes and alignments, and gives launches of kernels/*.cu.

It touches no device, and imports neither CuPy nor ONNX Runtime. A call goes through it like this:

1. `checks` validates the arguments, and gives a job: the call without its addresses.
2. `transpose`, `concatenate` or `stack` picks a kernel family for the job, by rule.
3. The family's module (`rows`, `pieces`, `columns`, `tile` or `box`) gives the steps.
4. `launch` joins the steps with the addresses.

Terms:

- The *width* is the size in bytes of the items that a kernel moves: 1, 2, 4, 8 or 16. It need not
  be the array's item size, since the planner widens items where it can.
- A *run* is a stretch of contiguous bytes. A *pitch* is the distance from one row to the next.
- A *family* is one source file in kernels/. A *variant* is one entry of one compilation of it.
- A *geometry* is the struct in which a kernel gets its shapes and strides.
- A *table* is the array of input addresses among a kernel's parameters.
- A *step* is a launch without its addresses.
"""
