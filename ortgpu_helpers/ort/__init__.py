"""The plugin execution provider, and all else that speaks the C API of ONNX Runtime (ORT).

ORT reaches us in this order:

1. `loader` registers the C shim as a plugin library, and ORT asks it for a `factory`.
2. The factory makes a `provider` for each session, which claims nodes (`claims`, `contexts`).
3. The provider makes a kernel for each such node: `fused` for a compiled loop, and those that
   `registry` lists for the others (`helpers`, `switch`, `copies`). Users' ops are in `custom`.

`capi` has the means to call ORT and to be called by it, and `compat` all that we rely on beyond
ORT's public interface.
"""
