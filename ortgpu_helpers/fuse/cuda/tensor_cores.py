"""Tells which matrix products can run on tensor cores, through the code in `tensor.cuh`."""

from ..analysis import matmul
from ..analysis.matmul import Encoding
from ..ir.expr import FLOAT, HALVES
from ..ir.program import Assign
from .cards import number_of
from .sizes import is_multiple, volume

ROWS = 8
"""The rows that one call takes. All other products take as many, so that either fits a task."""
QUAD_LANES = 4
"""The lanes that share one row."""
LANE_DEPTH = 8
"""The elements along K that each of those lanes gives to one call."""

_KERNELS = {(FLOAT, Encoding.plain(half), Encoding.plain(half)): 80 for half in HALVES}
"""The products that `tensor.cuh` has, and the number of the first architecture that runs each.

A key is the type of the accumulator, and the encodings of the left and right operands.
"""


def tensor_core_architecture(assign: Assign) -> int | None:
    """Return the first architecture whose tensor cores take these operands, or None if none do."""
    product = matmul.match(assign)
    # The kernel reads what lies directly under each factor's cast, so no guard may lie above that.
    if product is None or not product.left.op == product.right.op == "cast":
        return None
    encodings = product.left_operand.encoding, product.right_operand.encoding
    return _KERNELS.get((product.accumulator, *encodings))


def suits_tensor_cores(assign: Assign, arch: str) -> bool:
    """Return whether the assignment is a product that this architecture's tensor cores take."""
    first = tensor_core_architecture(assign)
    if first is None or number_of(arch) < first:
        return False
    terms = volume(assign.reduce_axes)
    fills_calls = isinstance(terms, int) and terms % (QUAD_LANES * LANE_DEPTH) == 0
    return fills_calls and is_multiple(assign.reduce_axes[-1].extent, LANE_DEPTH)
