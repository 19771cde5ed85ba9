"""The intermediate representation (IR), which knows neither ONNX's operators nor any device.

- `expr` has buffers and scalar expressions.
- `program` has statements and whole programs, and shows their printed form. Start there.
- `shapes` says which input shapes a program is right for, and evaluates and bounds its sizes.
- `formulas` evaluates many sizes quickly.
- `verify` checks that a program is well formed.

The IR's values are immutable, and can be pickled for another process. Buffers are told apart by
identity, so values that share buffers must go into one pickle together.
"""
