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
_BYTES_A_CYCLE = 6  # of an elementwise node's result, which goes to a cache and back
_INTEGER_DIVISION_CYCLES = 8  # It has no vector form.
_BYTE_PRODUCT_GAIN = 4  # An instruction for 8-bit dot products does four terms in each lane.
_FREE_IN_ORT = frozenset("load guard lt le and not where".split())
"""Most of these stand for indexing and bounds, which ORT does once for a whole slice."""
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
    body: Block,
    nodes: int,
    values: Values,
    vector_bytes: int = _USUAL_VECTOR_BYTES,
    *,
    at_worst: bool = False,
) -> float:
    """Return the time, on one thread, of a step in which ORT runs `body` as so many `nodes`.

    A few of ORT's kernels are ten times slower than the rest, and the program does not show which.
    With `at_worst`, all but float products are priced as such kernels.
    """
    lanes = vector_bytes // 4  # of float32
    cycles = sum(
        value(times, values) * _ort_cycles(statement, values, lanes, at_worst)
        for statement, times in work.execution_counts(body)
        if isinstance(statement, Assign)
    )
    return overhead_seconds(nodes) + cycles / HERTZ


def overhead_seconds(nodes: int) -> float:
    """Return the time that ORT needs for a step of so many nodes, however little they do."""
    return _ITERATION_SECONDS + nodes * NODE_SECONDS


def _elementwise_cycles(assign: Assign, values: Values) -> float:
    """Return ORT's cycles for an assignment that is no product.

    ORT's kernels go through each tensor about once, even where our statement does more: ours sorts
    by counting, say. So the size of the largest tensor counts, and not the number of terms.
    """
    terms = value(assign.work, values)
    loads = [x for x in assign.value.nodes() if x.buffer is not None]
    sizes = (min(value(x.buffer.size, values), terms) for x in loads if x.buffer is not None)
    elements = max([value(sym.product(extents(assign.axes)), values), *sizes])
    itemsize = max(x.dtype.itemsize for x in (assign.value, *loads))
    arithmetic = [x for x in assign.value.nodes() if x.args and x.op not in _FREE_IN_ORT]
    divides_integers = any(
        x.op in ("div", "mod", "rem") and x.dtype.is_integer() for x in arithmetic
    )
    per_element = (1 + len(arithmetic)) * itemsize / _BYTES_A_CYCLE
    return elements * (per_element + (_INTEGER_DIVISION_CYCLES if divides_integers else 0))


def _ort_cycles(assign: Assign, values: Values, lanes: int, at_worst: bool) -> float:
    """Return ORT's cycles for one assignment. Products and convolutions run at full speed."""
    terms = value(assign.work, values)
    if not assign.is_product:
        if at_worst:
            return terms * (2 + assign.value.operations)  # a load, a store and the arithmetic
        return _elementwise_cycles(assign, values)
    reading = value(read_cycles(assign, values), values)
    types = {load.dtype for load in assign.value.nodes() if load.buffer is not None}
    if types & {DOUBLE, *HALVES}:  # ORT's kernels for these types are about four times slower.
        return 2 * terms / lanes + 4 * reading
    if not at_worst and any(dtype.itemsize == 1 for dtype in types):
        lanes *= _BYTE_PRODUCT_GAIN
    results = value(sym.product(extents(assign.axes)), values)
    return _LIBRARY_OVERHEAD * max(terms / (_VECTORS_A_CYCLE * lanes), reading) + results
