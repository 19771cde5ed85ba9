"""The loop compiler. It takes an ONNX Loop or Scan, and gives kernels that run all its steps.

A loop passes through these folders in order. `docs/compiler.md` follows an example through them.

- `context/` cuts the loop out of its model, and stores it in one EPContext node.
- `lower/` turns the stored ONNX into a `Program`, in the intermediate representation of `ir/`.
- `analysis/` reports facts about a program, and `passes/` rewrites it. Neither knows a device.
- `cuda/` and `cpu/` are the back ends. They choose a schedule, and write C++ with `cxx/`.
- `runtime/` compiles and loads that source, and plans the launches for each set of input shapes.
"""
