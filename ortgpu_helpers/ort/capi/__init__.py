"""The C API of ONNX Runtime (ORT), seen from Python.

`api` calls ORT's functions, which `abi` locates, and `values` reads tensors and nodes with them.
`native` goes the other way: it makes Python objects that ORT can call as C structs.
"""
