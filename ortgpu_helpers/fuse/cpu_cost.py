"""Estimates how long ONNX Runtime's (ORT's) CPU provider takes for one step of a plain loop.

That is the alternative to fusing for the CPU back end, and for the GPU's in standalone mode. The
CPU back end prices its own code with the same clock and the same caches.
"""

from .. import symbolic as sym
from ..symbolic import Int
from .analysis import work
from .ir.expr import DOUBLE, HALVES
from .ir.program import Assign, Block, all_axes, extents
from .ir.shapes import Values, value

HERTZ = 2.5e9
"""The clock of a typical server core."""
L2_BYTES = 1 << 20
"""How much of a core's second-level cache weights may count on."""
NODE_SECONDS = 0.7e-6
"""The time for ORT to start a node."""
_ITERATION_SECONDS = 2e-6  # for ORT to start an iteration
_USUAL_VECTOR_BYTES = 32  # AVX2, for a processor that is not known

_CACHES = ((1 << 15, 128), (L2_BYTES, 32), (1 << 24, 8))  # each level's bytes, and bytes a cycle
_MEMORY_RATE = 4  # bytes a cycle
_VECTORS_A_CYCLE = 2  # of multiply-adds
_LIBRARY_OVERHEAD = 1.125  # the time of ORT's float32 products, over that at the peak rate


def read_cycles(product: Assign, values: Values) -> Int:
    """Return the cycles that a product's larger factor takes to come from a cache or memory."""
    sizes = (
        sym.product(axis.extent for axis in all_axes(product) if axis.symbol in load.symbols)
        * int(load.dtype.itemsize)
        for load in product.value.nodes()
        if load.buffer is not None
    )
    nbytes = max(sizes, key=lambda size: value(size, values), default=0)
    rates = (rate for capacity, rate in _CACHES if value(nbytes, values) <= capacity)
    return nbytes // next(rates, _MEMORY_RATE)


def ort_step_seconds(
    body: Block, nodes: int, values: Values, vector_bytes: int = _USUAL_VECTOR_BYTES
) -> float:
    """Return the time, on one thread, of a step in which ORT runs `body` as so many `nodes`."""
    lanes = vector_bytes // 4  # of float32
    cycles = sum(
        value(times, values) * _ort_cycles(statement, values, lanes)
        for statement, times in work.execution_counts(body)
        if isinstance(statement, Assign)
    )
    return overhead_seconds(nodes) + cycles / HERTZ


def overhead_seconds(nodes: int) -> float:
    """Return the time that ORT needs for a step of so many nodes, however little they do."""
    return _ITERATION_SECONDS + nodes * NODE_SECONDS


def _ort_cycles(assign: Assign, values: Values, lanes: int) -> float:
    """Return ORT's cycles for one assignment.

    Products and convolutions are taken to run at full speed. All else is priced as scalar code,
    which errs on the side of fusing.
    """
    terms = value(assign.work, values)
    if not assign.is_product:
        return terms * (2 + assign.value.operations)  # a load, a store and the arithmetic
    reading = value(read_cycles(assign, values), values)
    types = {load.dtype for load in assign.value.nodes() if load.buffer is not None}
    if types & {DOUBLE, *HALVES}:  # ORT's kernels for these types are about four times slower.
        return 2 * terms / lanes + 4 * reading
    results = value(sym.product(extents(assign.axes)), values)
    return _LIBRARY_OVERHEAD * max(terms / (_VECTORS_A_CYCLE * lanes), reading) + results
