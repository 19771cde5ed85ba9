"""Proves that a node cannot fail, so that a rewrite may run it where the model would not.

Hoisting a node out of a loop that may run zero times, or out of an If, executes it speculatively.
That is harmless only if the node raises no error and does not exhaust memory. `cannot_fail` takes a
node and the analysis of its model, and says whether both are proved.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from ... import symbolic as sym
from ...magnitude import from_sizes
from ...symbolic import Int, Shape
from .. import ops
from ..facts import Fact
from .evaluator import Analysis
from .infer_layout import in_range, slice_ranges
from .infer_math import BROADCASTING, UNARY
from .site import RULE_FAILURES, InferContext

_ALWAYS_SAFE = frozenset(["Constant", "Identity", "Shape", "Size"])
_SAFE_FOR_KNOWN_RANK = UNARY | {"Flatten", "LogSoftmax", "Softmax", "Transpose", "Unsqueeze"}

# A result is taken to fit in memory if it stays within one of these limits. The second admits a
# batch of wide vectors, but not the outer product of two open sizes.
_MAX_CONSTANT_ELEMENTS = 2**20  # elements, for a result whose shape is constant
_MAX_ELEMENTS_PER_INDEX = 2**12  # elements for each index of one open size
_MAX_GROWTH = 16  # elements for each element of an input, which already exists
_TRIAL_SIZE = 2**16  # Elements are counted with every open size set to this.


def cannot_fail(analysis: Analysis, node: ir.Node) -> bool:
    """Return whether the node is proved to succeed on all inputs that match their facts."""
    name, inputs, result = ops.op(node), analysis.inputs(node), analysis[node.outputs[0]]
    if name in _ALWAYS_SAFE:
        return True
    for fact in (*inputs, result):
        if fact is not None and (fact.shape is None or fact.dtype in (None, ir.DataType.STRING)):
            return False
    site = InferContext(node, inputs, sym.fresh)
    try:
        return _arguments_are_valid(name, site, result) and _fits_in_memory(result, inputs)
    except RULE_FAILURES:
        return False


def _fits_in_memory(result: Fact, inputs: Sequence[Fact | None]) -> bool:
    """Return whether a result is small, or not far larger than one of the inputs."""
    operands = [fact for fact in inputs if fact is not None]
    result_symbols = _shape_symbols([result])
    from_data = {symbol for symbol in result_symbols if not from_sizes(symbol)}
    if not from_data <= _shape_symbols(operands):
        return False  # The data choose a size that no existing tensor limits.
    limit = _TRIAL_SIZE * _MAX_ELEMENTS_PER_INDEX if result_symbols else _MAX_CONSTANT_ELEMENTS
    for operand in operands:
        limit = max(limit, _MAX_GROWTH * _trial_element_count(operand))
    return _trial_element_count(result) <= limit


def _shape_symbols(tensors: Iterable[Fact]) -> set[sym.Symbol]:
    return {symbol for fact in tensors for size in fact.shape or () for symbol in sym.symbols(size)}


def _trial_element_count(fact: Fact) -> int:
    """Count a tensor's elements, with open sizes large and integers from the data at their most."""
    values = {
        symbol.name: min(symbol.hi, _TRIAL_SIZE) if from_sizes(symbol) else symbol.hi
        for symbol in _shape_symbols([fact])
    }
    return math.prod(sym.evaluate(size, values) for size in fact.shape or ())


def _are_broadcastable(shapes: Sequence[Shape]) -> bool:
    """Return whether the sizes on each axis are proved equal, apart from those that are 1."""
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return all(len({*column} - {1}) <= 1 for column in columns)


def _are_sizes(fact: Fact) -> bool:
    """Return whether every element is known, and proved not to be negative."""
    return fact.values is not None and all(sym.le(0, x) for x in fact.values)


def _arguments_are_valid(name: str, site: InferContext, result: Fact) -> bool:
    """Return whether the facts prove every check that ORT's kernel makes of its inputs."""
    node, shape = site.node, site.shape()
    input_shapes = [fact.shape or () for fact in site.inputs if fact]
    result_shape = result.shape or ()
    if name in ("Div", "Mod") and site.dtype is not None and site.dtype.is_integer():
        return _are_broadcastable(input_shapes) and all(
            divisor is not None and sym.le(1, divisor) for divisor in site.elements(1)
        )
    if name == "PRelu":  # Only its slope may be broadcast.
        return _are_broadcastable(input_shapes) and shape == result_shape
    if name in BROADCASTING:
        return _are_broadcastable(input_shapes)
    if name in ops.REDUCTIONS or name in ("ArgMax", "ArgMin"):
        reduced = ops.reduced_axes(node, site.inputs, len(shape))
        return name == "ReduceSum" or all(sym.le(1, shape[axis]) for axis in reduced)
    match name:
        case "Clip":
            return all(limit_shape == () for limit_shape in input_shapes[1:])
        case "Concat":
            axis = site.axis()
            return len({part[:axis] + part[axis + 1 :] for part in input_shapes}) == 1
        case "ConstantOfShape":
            return _are_sizes(site[0])
        case "Expand":
            return _are_sizes(site[1]) and _are_broadcastable([shape, site.sizes(1)])
        case "Tile":
            return _are_sizes(site[1])
        case "Gather":
            return all(x is not None and in_range(x, shape[site.axis()]) for x in site.elements(1))
        case "Gemm":
            return _gemm_is_valid(site, input_shapes[2:], result_shape)
        case "MatMul":
            return _matmul_is_valid(shape, site.shape(1))
        case "Range":
            return isinstance(site[2].scalar, int) and site[2].scalar != 0
        case "Reshape":
            return _reshape_is_valid(site, result_shape)
        case "Slice":
            return all(slice_ranges(node, site.inputs).values())
        case "Squeeze":
            return all(shape[axis] == 1 for axis in ops.axes(node, site.inputs, len(shape)) or ())
        case "Split":
            return _split_is_valid(site)
    return name in _SAFE_FOR_KNOWN_RANK


def _gemm_is_valid(site: InferContext, bias_shapes: Sequence[Shape], result_shape: Shape) -> bool:
    """Return whether the inner sizes agree, and the bias, if any, broadcasts to the result."""
    a_inner = site.shape(0)[0 if site.attribute("transA") else 1]
    b_inner = site.shape(1)[1 if site.attribute("transB") else 0]
    return a_inner == b_inner and all(
        _are_broadcastable([bias, result_shape]) and 1 not in result_shape for bias in bias_shapes
    )


def _matmul_is_valid(a: Shape, b: Shape) -> bool:
    """Return whether the inner sizes agree, and the batch axes are equal or absent."""
    b_inner = b[-2] if len(b) > 1 else b[0]
    batches = {a[:-2], b[:-2]} - {()}  # ORT does not broadcast a batch of 1 to one of 0.
    return a[-1] == b_inner and len(batches) <= 1


def _reshape_is_valid(site: InferContext, result_shape: Shape) -> bool:
    """Return whether the target means `result_shape`, which has as many elements as the input."""
    old_shape, target = site.shape(), site[1].values
    if target is None:
        return False

    def entry_is_valid(axis: int, entry: Int, size: Int) -> bool:
        if entry == -1 and all(isinstance(other, int) and other != 0 for other in target):
            return True
        if entry != size:
            return False
        # Without `allowzero`, a 0 stands for the old size on that axis.
        keeps_old_size = axis < len(old_shape) and old_shape[axis] == entry
        return sym.le(1, entry) or bool(site.attribute("allowzero")) or keeps_old_size

    entries = enumerate(zip(target, result_shape, strict=True))
    if not all(entry_is_valid(axis, entry, size) for axis, (entry, size) in entries):
        return False
    return sym.product(old_shape) == sym.product(result_shape)


def _split_is_valid(site: InferContext) -> bool:
    """Return whether the parts, listed or equal, add up to the axis that is split."""
    lengths = ops.integers(site.node, "split", site.inputs)
    size = site.shape()[site.axis()]
    if lengths is None:
        return sym.le(1, size) and size % len(site.node.outputs) == 0
    return sum(lengths) == size and all(sym.le(0, length) for length in lengths)
