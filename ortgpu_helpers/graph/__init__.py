"""Takes an ONNX model and gives an ONNX model, without a device or ONNX Runtime.

`io` loads and saves models. `analysis` infers symbolic shapes and integer values. `rewrite` makes
loops faster, and `repair` works round faults of ONNX Runtime (ORT). Both change graphs through
`edit`, and all of them read nodes through `ops`.
"""
