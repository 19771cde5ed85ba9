"""Lets a matrix whose rows are no multiple of a vector long be read in aligned vectors, as it lies.

Rows whose numbers agree modulo the vector's length start equally far into a vector. Each such class
is a product of its own, over columns that are moved by that much. A short sum moves them back.
"""

from dataclasses import replace

from ... import symbolic as sym
from ..analysis.matmul import Matmul, widest_load
from ..ir import expr, program
from ..ir.expr import Buffer
from ..ir.program import Assign, Axis


def realign_matmul(assign: Assign, product: Matmul, vector_bytes: int) -> tuple[Assign, ...]:
    load = widest_load(product.right, product.n + product.k)
    if not load or not load.buffer or product.batch or len(product.n + product.k) != 2:
        return (assign,)
    (n,), (k,), matrix = product.n, product.k, load.buffer
    width, pitch = vector_bytes // int(load.dtype.itemsize), n.extent
    plain = load.args[-2:] == (k.index, n.index) and matrix.size == k.extent * pitch
    if not plain or pitch % width == 0 or k.extent % width != 0:
        return (assign,)
    kind, inner = Axis.named("kind", width), Axis.named("inner", width)
    vector = Axis.named("vector", sym.ceildiv(pitch + width - 1, width))
    row = Axis.named("k0", k.extent // width)
    shift = kind.value * pitch % width
    start = sym.minimum(kind.value * pitch // width + vector.value, pitch - 1)
    moved = matrix[*load.args[:-2], row.index * width, expr.index(width * start + inner.value)]
    column = width * vector.value + inner.value - shift
    places = {
        k.symbol: width * row.value + kind.value,
        n.symbol: sym.minimum(sym.maximum(column, 0), pitch - 1),
    }
    hole = Buffer("hole", "local", load.dtype, ())[()]
    value = expr.substitute(
        expr.transform(assign.value, lambda x: hole if x == load else x), places
    )
    value = expr.transform(value, lambda x: moved if x == hole else x)
    axes = (*product.m, kind, vector, inner)
    parts = Buffer(f"{assign.target.name}_moved", "local", value.dtype, program.extents(axes))
    back = expr.unflatten(expr.index(n.value + shift), (vector.extent, width))
    return (
        Assign(axes, parts, program.indices(axes), value, reduce_op="add", reduce_axes=(row,)),
        replace(
            assign, value=parts[*program.indices(product.m), kind.index, *back], reduce_axes=(kind,)
        ),
    )
