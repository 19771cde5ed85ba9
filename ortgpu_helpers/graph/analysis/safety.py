"""Which nodes are proved to succeed, so that running them when the model would not is harmless."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import onnx_ir as ir

from ... import symbolic as sym
from ...magnitude import from_sizes
from ...symbolic import Shape
from .. import ops
from ..facts import Fact
from . import Analysis
from .infer_layout import in_range, slice_ranges
from .infer_math import BROADCASTING, UNARY
from .site import InferContext

_TOTAL = frozenset(["Constant", "Identity", "Shape", "Size"])

# A modest result has `_FEW` elements, `_WIDE` for each index of one open size, or `_GROWTH` for
# each of an input's. Open sizes are tried at `_LARGE`.
_FEW, _WIDE, _GROWTH, _LARGE = 2**20, 2**12, 16, 2**16


def cannot_fail(analysis: Analysis, node: ir.Node) -> bool:
    """Whether the node succeeds for all inputs that have the known facts."""
    name, inputs, result = ops.op(node), analysis.inputs(node), analysis[node.outputs[0]]
    if name in _TOTAL:
        return True
    if any(
        f and (f.shape is None or f.dtype in (None, ir.DataType.STRING)) for f in [*inputs, result]
    ):
        return False
    try:
        site = InferContext(node, inputs, sym.fresh)
        return _succeeds(name, site, result) and _is_modest(result, inputs)
    except (ops.Unknown, ArithmeticError, LookupError, TypeError, ValueError):
        return False


def _is_modest(result: Fact, inputs: Sequence[Fact | None]) -> bool:
    """Whether a result is small, or not far larger than an input. Another could exhaust memory."""

    def count(fact: Fact) -> int:
        unknown = {each for size in fact.shape or () for each in sym.symbols(size)}
        large = {x.name: min(x.hi, _LARGE) if from_sizes(x) else x.hi for x in unknown}
        return math.prod(sym.evaluate(size, large) for size in fact.shape or ())

    chosen = {x for size in result.shape or () for x in sym.symbols(size) if not from_sizes(x)}
    given = {x for f in inputs if f for size in f.shape or () for x in sym.symbols(size)}
    most = _LARGE * _WIDE if any(map(sym.symbols, result.shape or ())) else _FEW
    return chosen <= given and count(result) <= max(
        most, *(_GROWTH * count(f) for f in inputs if f)
    )


def _broadcast(shapes: Sequence[Shape]) -> bool:
    columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return all(len({*column} - {1}) <= 1 for column in columns)


def _are_sizes(fact: Fact) -> bool:
    return fact.values is not None and all(sym.le(0, x) for x in fact.values)


def _succeeds(name: str, site: InferContext, result: Fact) -> bool:
    node, shape = site.node, site.shape()
    shapes = [fact.shape or () for fact in site.inputs if fact]
    sizes = result.shape or ()
    if name == "Clip":
        return not any(shapes[1:])
    if name in ("Div", "Mod") and site.dtype is not None and site.dtype.is_integer():
        return _broadcast(shapes) and all(sym.le(1, x or 0) for x in site.elements(1))
    if name in BROADCASTING:
        return _broadcast(shapes) and (name != "PRelu" or shape == sizes)
    if name in ops.REDUCTIONS or name in ("ArgMax", "ArgMin"):
        folded = ops.reduced_axes(node, site.inputs, len(shape))
        return name == "ReduceSum" or all(sym.le(1, shape[axis]) for axis in folded)
    match name:
        case "Concat":
            axis = site.axis()
            return len({other[:axis] + other[axis + 1 :] for other in shapes}) == 1
        case "ConstantOfShape":
            return _are_sizes(site[0])
        case "Expand":
            return _are_sizes(site[1]) and _broadcast([shape, site.sizes(1)])
        case "Tile":
            return _are_sizes(site[1])
        case "Gather":
            return all(x is not None and in_range(x, shape[site.axis()]) for x in site.elements(1))
        case "Gemm":
            inner = (
                shape[not site.attribute("transA")] == site.shape(1)[bool(site.attribute("transB"))]
            )
            return inner and all(_broadcast([c, sizes]) and 1 not in sizes for c in shapes[2:])
        case "MatMul":
            other = site.shape(1)
            batches = {shape[:-2], other[:-2]} - {()}  # ORT does not broadcast 1 to 0 there.
            return shape[-1] == other[-2:][0] and len(batches) <= 1
        case "Range":
            return isinstance(site[2].scalar, int) and site[2].scalar != 0
        case "Reshape":
            wanted = site[1].values
            exact = (
                wanted is not None
                and all(  # A zero stands for the old size on that axis.
                    (x == -1 and all(isinstance(each, int) and each for each in wanted))
                    or (
                        x == size
                        and (sym.le(1, x) or site.attribute("allowzero") or (x,) == shape[k:][:1])
                    )
                    for k, (x, size) in enumerate(zip(wanted, sizes, strict=True))
                )
            )
            return exact and sym.product(shape) == sym.product(sizes)
        case "Slice":
            return all(slice_ranges(node, site.inputs).values())
        case "Squeeze":
            return all(shape[axis] == 1 for axis in ops.axes(node, site.inputs, len(shape)) or ())
        case "Split":
            lengths = ops.integers(node, "split", site.inputs)
            size = shape[site.axis()]
            if lengths is None:
                return sym.le(1, size) and size % len(node.outputs) == 0
            return sum(lengths) == size and all(sym.le(0, x) for x in lengths)
    return name in UNARY or name in ("Flatten", "LogSoftmax", "Softmax", "Transpose", "Unsqueeze")
