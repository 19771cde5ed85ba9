"""A rough model of a large GPU, for choices that no analysis can settle.

The figures are estimates from data sheets, not measurements. The same ones serve on every device,
so that a model's path and kernels do not depend on where it is prepared.
"""

from ... import symbolic as sym
from ...symbolic import Int
from ..ir import program
from ..ir.program import ENDLESS, Block, If, Loop, NotFusable, Program
from ..lower.sizes import Values, value

_MULTIPROCESSORS = 132
_BARRIERS = 1 << 17  # the operations that a block gets through in a step's worth of grid barriers
_CHIP_BYTES = 200 << 10
_ON_CHIP, _OFF_CHIP, _LIBRARY = 3e12, 7.5e11, 1e13  # multiply-adds a second
_NODE, _ITERATION = 5e-6, 15e-6  # seconds for ORT to launch a node, and to end an iteration
_TURN, _TERM = 3e-7, 1e-9  # seconds for one scattered update, and for a warp to fold in one term


def operations(block: Block, products_only: bool = False) -> Int:
    """The work of one pass through a block. An inner loop of unknown length counts once."""
    total: Int = 0
    for statement in block:
        if isinstance(statement, If):
            total += operations(statement.then + statement.otherwise, products_only)
        elif isinstance(statement, Loop):
            times = statement.counter.extent
            sized = times != ENDLESS and all(s.below is None for s in sym.symbols(times))
            total += operations(statement.body, products_only) * (times if sized else 1)
        elif statement.is_product or not products_only:
            total += statement.work * (1 if products_only else max(statement.value.operations, 1))
    return total


def too_few_rows(rows: int, work: int) -> bool:
    """Whether the whole grid on all rows would beat a block on each."""
    return work * (1 - rows / _MULTIPROCESSORS) > _BARRIERS


def refuse_if_slower(whole: Program, nodes: int, values: Values) -> None:
    """Raises `NotFusable` where ORT's own kernels would gain more than their launches lose."""
    body, launches = whole.loop.body, _ITERATION + nodes * _NODE
    assigns = program.assignments(body)
    weights = {
        buffer
        for assign in assigns
        if assign.is_product
        for buffer, at in assign.value.loads()
        if buffer.kind == "input" and not any(assign.axes[0].symbol in i.symbols for i in at)
    }
    on_chip = sum(value(buffer.nbytes, values) for buffer in weights) <= _CHIP_BYTES
    products = value(operations(body, products_only=True), values)
    if products / (_ON_CHIP if on_chip else _OFF_CHIP) > launches + products / _LIBRARY:
        raise NotFusable(
            f"its matrix products are large ({products:,} multiply-adds a step), "
            "so they should be faster step by step on cuBLAS"
        )
    terms = sum(
        sym.product(program.extents(a.reduce_axes)) for a in assigns if a.reduce_op and a.axes
    )
    chain = value(whole.turns, values) * _TURN + value(terms, values) * _TERM
    if chain > launches + value(operations(body), values) / _OFF_CHIP:
        raise NotFusable(
            "it scatters, or reduces to a few values, along an axis so long "
            "that ORT's kernels should be faster step by step"
        )
