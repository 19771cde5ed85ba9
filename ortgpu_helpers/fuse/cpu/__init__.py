"""The CPU back end. It takes a loop's program, and gives vector C++ for the machine's compiler.

`backend` offers the candidates. Each is a `schedule`, whose docstring defines tiles and blocks:

- `tiles` widens the program of one row to a tile of rows.
- `nests`, `products` and `packing` group its statements into `stages`, at the prices in `cost`.
- `scratch` places the buffers, and `geometry` sizes the tiles for each run, within a `config`.
- `render` writes the kernel, with one of `functions` for each stage. `reductions` and `vectors`
  write what is inside their loops.

The generated code builds on the headers in this folder.
"""
