"""Estimates the time of a loop nest, so that its vector axis and its statements can be chosen.

Costs are in half cycles, because a core starts about two simple vector instructions in a cycle.
They are rough, and need only rank the ways to run the same statements.
"""

from collections.abc import Iterable, Sequence

from ... import symbolic as sym
from ...symbolic import Int
from ..cpu_cost import read_cycles
from ..ir.expr import TRUE, Expr
from ..ir.program import ARG_OPS, Assign, Axis, stride
from ..ir.shapes import Values
from .vectors import is_constant_shift, lane_test, vector_template

# One vector of each operation. The functions cost about as many instructions as math.h gives them.
# Any operation that is not listed is one instruction.
_OPERATIONS = {
    "abs": 2,
    "order": 2,
    "div": 20,
    "sqrt": 30,
    "exp": 18,
    "expm1": 40,
    "sigmoid": 40,
    "tanh": 45,
    "log": 50,
    "log1p": 80,
    "erf": 50,
    "sin": 35,
    "cos": 35,
}
_ALWAYS_VECTORISED = frozenset(["load", "index", "cast", "where", "guard"])
_LIBRARY_CALLS = frozenset(
    "pow ipow rem mod tan asin acos atan sinh cosh asinh acosh atanh".split()
)

# For each lane:
_LIBRARY_CALL = 60
_SCALAR_OPERATION = 6  # to extract the operands, operate, and insert the result
_STRIDED_LOAD = 3
_INDEXED_LOAD = 4  # It also computes an address.
_SCATTERED_STORE = 4
_ARG_SEARCH = 8  # to find the lane with the first extreme, at the end of an ArgMax or ArgMin

# For each vector:
_MASKING = 6  # to work out the masks of a guard's two sides
_STORE = 2
_ITERATION = 2  # to count and branch
_ACCUMULATION = 2  # to add a term to a reduction
_ACCUMULATION_LATENCY = 6  # Each term waits so long for the one before.
_FOLD = 12  # to reduce a vector's lanes to one value

_NEST_ENTRY = 6  # to set up a nest's loops
_TRANSPOSE_ENTRY_CYCLES = 10


def transpose_cycles(copy: Assign) -> Int:
    """Return the cycles of a transposing copy: 1/8 for each byte, and 1/4 for each element."""
    return copy.work * (2 + int(copy.value.dtype.itemsize)) // 8 + _TRANSPOSE_ENTRY_CYCLES


def nest_cycles(
    assigns: Sequence[Assign], vector_axis: Axis | None, lanes: int, tuning_sizes: Values
) -> Int:
    """Return the cycles of one nest of these assignments, with vectors of so many `lanes`."""
    first = assigns[0]

    def iterations(axes: Iterable[Axis]) -> Int:
        return sym.product(
            sym.ceildiv(axis.extent, lanes) if axis == vector_axis else axis.extent for axis in axes
        )

    expressions = [x for assign in assigns for x in (assign.value, assign.predicate)]
    term = _expression_cost(expressions, vector_axis.symbol if vector_axis else None, lanes)
    if first.reduce_op:
        term = max(term + _ACCUMULATION * len(assigns), _ACCUMULATION_LATENCY)
    result = iterations(first.reduce_axes) * term + _store_cost(assigns, vector_axis, lanes)
    half_cycles = iterations(first.axes) * (result + _ITERATION) + _NEST_ENTRY
    # Unlike a micro-kernel, a nest does not overlap the wait for a product's factors with its work.
    waiting = sum(read_cycles(assign, tuning_sizes) for assign in assigns if assign.is_product)
    return half_cycles // 2 + waiting


def _store_cost(assigns: Sequence[Assign], vector_axis: Axis | None, lanes: int) -> int:
    """Return the cost of finishing and storing one result or vector of each assignment."""
    first = assigns[0]
    if vector_axis in first.reduce_axes:
        search = _ARG_SEARCH * lanes if first.reduce_op in ARG_OPS else 0
        return _FOLD * len(assigns) + search
    is_contiguous = vector_axis is None or all(
        stride(assign.target[assign.at], vector_axis.symbol) == 1 for assign in assigns
    )
    if is_contiguous and all(assign.predicate == TRUE for assign in assigns):
        return _STORE * len(assigns)
    return _SCATTERED_STORE * lanes * len(assigns)


def _expression_cost(expressions: Iterable[Expr], along: sym.Symbol | None, lanes: int) -> int:
    """Return the cost of one vector `along` a symbol of each expression, or else of one element.

    A subexpression that occurs twice counts once.
    """
    total = 0
    seen: set[Expr] = set()
    pending = list(expressions)
    while pending:
        x = pending.pop()
        if x in seen or not (x.args or x.symbols):
            continue
        seen.add(x)
        if along is None:
            total += _scalar_cost(x)
            if x.op != "load":
                pending += x.args
        elif along not in x.symbols:
            total += 1  # a broadcast
        elif x.op == "load":
            total += _load_cost(x, along, lanes)
        else:
            total += _vector_cost(x, along, lanes)
            if not lane_test(x, along):
                pending += x.args
    return total


def _has_vector_form(x: Expr) -> bool:
    if x.op in _ALWAYS_VECTORISED or is_constant_shift(x):
        return True
    return vector_template(x.op, x.args[0].dtype) is not None


def _scalar_cost(x: Expr) -> int:
    """Return the cost of the operation at the root of `x`, on one element."""
    if x.op in _LIBRARY_CALLS:
        return _LIBRARY_CALL
    return max(_OPERATIONS.get(x.op, 1) * 2 // 3, 1)  # A scalar is priced at 2/3 of a vector.


def _vector_cost(x: Expr, along: sym.Symbol, lanes: int) -> int:
    """Return the cost of the operation at the root of `x`, on one vector."""
    if not _has_vector_form(x):
        return lanes * (_LIBRARY_CALL if x.op in _LIBRARY_CALLS else _SCALAR_OPERATION)
    if x.op == "guard" and along in x.args[0].symbols:
        return 1 + _MASKING
    return _OPERATIONS.get(x.op, 1)


def _load_cost(load: Expr, along: sym.Symbol, lanes: int) -> int:
    step = stride(load, along)
    if step == 1:
        return 1
    return lanes * (_INDEXED_LOAD if step is None else _STRIDED_LOAD)
