"""Lets a product read its matrix in aligned vectors, although the matrix's rows are not aligned.

Say that a vector has 4 elements, and a row of `w` has 9. Then rows 0, 4, 8... start at a vector's
boundary, rows 1, 5, 9... start one element past it, and so on. A row's number modulo 4 is its
*phase*. So

    for j < 9: y[j] = add over k < 16: x[k] * w[k, j]

becomes one product for each phase `p`, which reads whole vectors from the boundary before each row.
Its results are shifted by the rows' distance from that boundary. A short sum shifts them back:

    for p < 4, v < 3, lane < 4: y_moved[p, v, lane] =
        add over k0 < 4: x[4*k0 + p] * w[4*k0, 4 * (9*p // 4 + v) + lane]
    for j < 9: y[j] = add over p < 4: y_moved[p, (j + 9*p % 4) // 4, (j + 9*p % 4) % 4]

The second index of `w` runs on past the end of its row, into the three rows that follow. The matrix
is not copied. Lanes that fall into a neighbouring row give results that are never read.
"""

from dataclasses import replace

from ... import symbolic as sym
from ...symbolic import Int
from ..analysis.matmul import Matmul, widest_load
from ..ir import expr, program
from ..ir.expr import Buffer, Expr
from ..ir.program import Assign, Axis


def realign_matmul(assign: Assign, product: Matmul, vector_bytes: int) -> tuple[Assign, ...]:
    """Return the two assignments that replace a product, or the product if it does not qualify.

    It qualifies if its right operand is a whole K x N matrix, and the elements of one vector divide
    K but not N.
    """
    load = widest_load(product.right, product.n + product.k)
    if not load or not load.buffer or product.batch or len(product.n + product.k) != 2:
        return (assign,)
    (n,), (k,) = product.n, product.k
    matrix, row_length = load.buffer, n.extent
    lanes = vector_bytes // int(load.dtype.itemsize)
    is_whole_matrix = load.args[-2:] == (k.index, n.index) and matrix.size == k.extent * row_length
    if not is_whole_matrix or row_length % lanes == 0 or k.extent % lanes != 0:
        return (assign,)

    phase, lane = Axis.named("kind", lanes), Axis.named("inner", lanes)
    vector = Axis.named("vector", sym.ceildiv(row_length + lanes - 1, lanes))
    row_group = Axis.named("k0", k.extent // lanes)
    shift = phase.value * row_length % lanes
    # A group of `lanes` rows has `row_length` vectors. The limit keeps the load inside the group.
    vector_in_group = sym.minimum(phase.value * row_length // lanes + vector.value, row_length - 1)
    aligned_load = matrix[
        *load.args[:-2], row_group.index * lanes, expr.index(lanes * vector_in_group + lane.value)
    ]
    # Other loads, such as that of a scale, use the true column, which is clamped to the row.
    column = lanes * vector.value + lane.value - shift
    places = {
        k.symbol: lanes * row_group.value + phase.value,
        n.symbol: sym.minimum(sym.maximum(column, 0), row_length - 1),
    }
    value = _substitute_around(assign.value, places, load, aligned_load)

    axes = (*product.m, phase, vector, lane)
    partial_sums = Buffer(
        f"{assign.target.name}_moved", "local", value.dtype, program.extents(axes)
    )
    vector_and_lane = expr.unflatten(expr.index(n.value + shift), (vector.extent, lanes))
    shifted_back = partial_sums[*program.indices(product.m), phase.index, *vector_and_lane]
    at = program.indices(axes)
    return (
        Assign(axes, partial_sums, at, value, reduce_op="add", reduce_axes=(row_group,)),
        replace(assign, value=shifted_back, reduce_axes=(phase,)),
    )


def _substitute_around(x: Expr, places: dict[sym.Symbol, Int], old: Expr, new: Expr) -> Expr:
    """Return `x` with the load `old` replaced by `new`, and with `places` substituted elsewhere."""
    placeholder = Buffer("placeholder", "local", old.dtype, ())[()]
    x = expr.transform(x, lambda node: placeholder if node == old else node)
    x = expr.substitute(x, places)
    return expr.transform(x, lambda node: new if node == placeholder else node)
