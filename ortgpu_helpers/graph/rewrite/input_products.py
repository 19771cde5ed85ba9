"""The `input-product` rule multiplies all steps' inputs by a weight at once, before the loop.

    for i in range(n):                      p = x @ w
        h = f(x[i] @ w + h)           ->    for i in range(n):
                                                h = f(p[i] + h)

Where the input is joined with other values first, the weight is split by its rows:

    for i in range(n):                      p = x @ w[:d]
        h = f(concat(x[i], h) @ w)    ->    for i in range(n):
                                                h = f(h @ w[d:] + p[i])

Sums are then taken in another order, so the results may differ by rounding.

A weight has the shape [depth, width]. The rule saves reading it in each step, and adds writing and
reading `p`. That pays only for a weight that a core's cache does not hold, in steps of a few rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int
from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import END, Builder, new_value
from ..facts import Fact
from ..records import Rewrite, count, note
from .counters import iteration_symbol

_MIN_WEIGHT_ELEMENTS = 2**18  # This is 1 MiB of float32. A smaller weight stays in the cache.
_MAX_ROWS = 8  # Rows in a step. With more, each step already reuses the weight that it reads.
_MIN_STEPS = 4  # A loop that is proved shorter reads its weight too seldom to gain.
# The products of all steps take memory. Their width may be this many times that of the loop's input
# and scan outputs together, which the model holds anyway.
_MAX_WIDTH_RATIO = 4


@dataclass(frozen=True)
class _Product:
    """A Gemm or a MatMul of a body, whose weight is a float32 matrix from outside the loop."""

    node: ir.Node
    parts: list[ir.Value]
    """The tensors that the left operand joins on its last axis, or that operand alone."""
    depths: list[int]
    """The last size of each part."""
    weight: ir.Value
    depth_axis: int
    """The weight's axis that is summed over, which is 1 for a Gemm with `transB`."""
    width: int
    bias: ir.Value | None


@dataclass(frozen=True)
class _StepInput:
    """A value of the body that is one step's slice of a tensor from outside the loop."""

    source: ir.Value
    axis: int
    """The axis of `source` that the loop moves along."""
    value: ir.Value
    """The slice as it is taken, which is a Gather's result or an input of a Scan's body."""
    squeeze: ir.Node | None
    """The Squeeze between the slice and the product, if there is one."""
    lowest_index: Int = 0
    """The lowest index that a Gather reads in any iteration."""


class _ScanInput(NamedTuple):
    """One scanned input of a Scan."""

    source: ir.Value
    body_input: ir.Value
    axis: int
    direction: int


class _UnknownBatchSize(ops.Unknown):
    """The rule would apply if the model declared a small enough batch size."""


def hoist(analysis: Analysis, loop_node: ir.Node) -> Iterator[Rewrite]:
    """Hoist each product of a loop's body that is worth it."""
    if analysis.opsets[""] < 11 or sym.lt(analysis.loops[loop_node].trips, _MIN_STEPS):
        return  # Before opset 11, Gemm needs a bias and Flatten takes no negative axis.
    hoisted, needs_batch_size = 0, False
    for node in list(ops.body(loop_node)):
        try:
            if ops.op(node) in ("Gemm", "MatMul") and _try_to_hoist(analysis, loop_node, node):
                hoisted += 1
        except _UnknownBatchSize:
            needs_batch_size = True
        except ops.Unknown:
            continue
    if hoisted:
        detail = f"did {count(hoisted, 'product')} for all steps at once"
        yield note(loop_node, "input-product", detail)
    if needs_batch_size:
        detail = f"a product for all steps at once needs a batch size fixed at {_MAX_ROWS} or less"
        yield note(loop_node, "input-product", detail, made=False)


def _try_to_hoist(analysis: Analysis, loop_node: ir.Node, node: ir.Node) -> bool:
    """Hoist the first part of a product that is a step's input and pays. Returns whether so."""
    product = _match_product(analysis, ops.body(loop_node), node)
    if product is None:
        return False
    for k, (part, depth) in enumerate(zip(product.parts, product.depths, strict=True)):
        step = _match_step_input(analysis, loop_node, part)
        if step is None:
            continue
        # The Squeeze is applied to the product instead, so it must not touch the last axis.
        if step.squeeze is not None and 1 in (depth, product.width):
            continue
        if _pays(analysis, loop_node, step, depth, product.width):
            return _hoist_part(analysis, loop_node, product, k, step)
    return False


def _match_product(analysis: Analysis, body: ir.Graph, node: ir.Node) -> _Product | None:
    """Describe a Gemm or a MatMul, or return None if its weight is not an invariant matrix."""
    left, weight, bias = (*node.inputs, None)[:3]
    if left is None or weight is None or ops.attribute(node, "transA"):
        return None
    weight_shape, rank = analysis.shape(weight), len(analysis.shape(left))
    is_invariant = weight.graph is not body or ops.is_constant(weight)
    if len(weight_shape) != 2 or analysis[weight].dtype != ir.DataType.FLOAT or not is_invariant:
        return None
    concat, parts = ops.producer_of_type(left, "Concat"), [left]
    if concat is not None and ops.attribute(concat, "axis") in (-1, rank - 1):
        parts = [part for part in concat.inputs if part is not None]

    depth_axis = 1 if ops.attribute(node, "transB") else 0
    depth, width = weight_shape[depth_axis], weight_shape[1 - depth_axis]
    last_sizes = [analysis.shape(part)[-1] for part in parts]
    depths = [size for size in last_sizes if isinstance(size, int)]
    if not isinstance(width, int) or len(depths) != len(parts) or depth != sum(depths):
        return None
    return _Product(node, parts, depths, weight, depth_axis, width, bias)


def _match_step_input(analysis: Analysis, loop_node: ir.Node, value: ir.Value) -> _StepInput | None:
    """Describe a value as a step's slice of an outer tensor, or return None if it is not one."""
    ports, squeeze = ops.Ports(loop_node), ops.producer_of_type(value, "Squeeze")
    taken = ops.source(value if squeeze is None else squeeze.inputs[0] or value)
    if analysis.shape(taken)[-1:] != analysis.shape(value)[-1:]:
        return None
    if taken in ports.slices:
        scanned = _scan_inputs(ports)[ports.slices.index(taken)]
        axis = ops.axis(scanned.axis, len(analysis.shape(taken)) + 1)
        return _StepInput(scanned.source, axis, taken, squeeze)

    gather = ops.producer_of_type(taken, "Gather")
    if gather is None or gather.graph is not ports.body:
        return None
    source, index = gather.inputs[0], analysis[gather.inputs[1]].scalar
    if source is None or source.graph is ports.body or index is None:
        return None
    iteration, trips = iteration_symbol(analysis, loop_node), analysis.loops[loop_node].trips
    stride, first = sym.linear(index, iteration) or (0, 0)
    if stride not in (1, -1) or analysis.varies(first, ports.body) or not sym.le(0, index):
        return None
    if iteration.below is None or trips != sym.maximum(iteration.below, 0):
        return None  # The loop may stop early, and the products of later steps would be wasted.
    axis = ops.axis(ops.attribute(gather, "axis", 0), len(analysis.shape(source)))
    return _StepInput(source, axis, taken, squeeze, first if stride == 1 else first + 1 - trips)


def _pays(analysis: Analysis, loop_node: ir.Node, step: _StepInput, depth: int, width: int) -> bool:
    """Return whether hoisting is faster, and takes little more memory.

    Raises `_UnknownBatchSize` if only the number of rows in a step is in doubt.
    """
    if step.axis == len(analysis.shape(step.source)) - 1:
        return False  # The last axis has to be the one that the product sums over.
    if depth * width < _MIN_WEIGHT_ELEMENTS:
        return False
    piece_shapes = [analysis[piece].shape for piece in ops.Ports(loop_node).pieces]
    output_width = sum(shape[-1] for shape in piece_shapes if shape and isinstance(shape[-1], int))
    rows = sym.product(analysis.shape(step.value)[:-1])
    if width > _MAX_WIDTH_RATIO * (depth + output_width) or sym.lt(_MAX_ROWS, rows):
        return False
    if not sym.le(rows, _MAX_ROWS):
        raise _UnknownBatchSize
    return True


def _hoist_part(
    analysis: Analysis, loop_node: ir.Node, product: _Product, k: int, step: _StepInput
) -> bool:
    """Multiply part `k` of the left operand before the loop. Returns False if the bias forbids."""
    body, weight, bias = ops.body(loop_node), product.weight, product.bias
    if weight.graph is body:
        loop.move_out(weight, loop_node)
    scales = {name: ops.attribute(product.node, name, 1.0) for name in ("alpha", "beta")}
    # A bias that is the same for each row and step is hoisted too. Any other is added in the body.
    hoisted_bias, body_bias = None, bias
    row_shapes = ((product.width,), (1, product.width))
    if bias is not None and ops.is_constant(bias) and analysis[bias].shape in row_shapes:
        hoisted_bias, body_bias = bias, None
        if bias.graph is body:
            loop.move_out(bias, loop_node)
    if body_bias is not None and scales["beta"] != 1:
        return False

    before, inside = Builder.before(analysis, loop_node), Builder.before(analysis, product.node)
    start, end = sum(product.depths[:k]), sum(product.depths[: k + 1])
    has_other_parts = len(product.parts) > 1
    if has_other_parts:
        weight = before.slice(weight, product.depth_axis, start, end)

    def multiply(x: ir.Value) -> ir.Value:
        rows = before.op("Flatten", x, axis=-1)
        flat = before.op("Gemm", rows, weight, hoisted_bias, transB=product.depth_axis, **scales)
        leading = [before.length(x, axis) for axis in range(len(analysis.shape(x)) - 1)]
        return before.reshape(flat, [*leading, product.width])

    result = _slice_of_product(analysis, loop_node, step, multiply)
    if has_other_parts:
        result = _add_other_parts(before, inside, product, k, result)
    if body_bias is not None:
        result = inside.op("Add", result, body_bias)
    loop.replace(analysis, product.node.outputs[0], result)
    return True


def _add_other_parts(
    before: Builder, inside: Builder, product: _Product, k: int, hoisted: ir.Value
) -> ir.Value:
    """Return `hoisted` plus the product of all parts but `k` with their rows of the weight."""
    start, end = sum(product.depths[:k]), sum(product.depths[: k + 1])
    weight_rows = []
    if start > 0:
        weight_rows.append(before.slice(product.weight, product.depth_axis, 0, start))
    if end < sum(product.depths):
        weight_rows.append(before.slice(product.weight, product.depth_axis, end, END))
    left = inside.concat([*product.parts[:k], *product.parts[k + 1 :]], -1)
    weight = before.concat(weight_rows, product.depth_axis)
    if product.node.op_type == "Gemm":
        alpha = ops.attribute(product.node, "alpha", 1.0)
        return inside.op("Gemm", left, weight, hoisted, transB=product.depth_axis, alpha=alpha)
    return inside.op("Add", inside.op("MatMul", left, weight), hoisted)


def _slice_of_product(
    analysis: Analysis,
    loop_node: ir.Node,
    step: _StepInput,
    multiply: Callable[[ir.Value], ir.Value],
) -> ir.Value:
    """Call `multiply` on all the slices that the loop reads, and return one step's share of it."""
    gather = step.value.producer()
    if gather is None:
        taken = _scan_over_product(analysis, ops.Ports(loop_node), step, multiply(step.source))
    else:
        before, inside = Builder.before(analysis, loop_node), Builder.after(analysis, gather)
        source, index = step.source, gather.inputs[1]
        lowest, trips = step.lowest_index, analysis.loops[loop_node].trips
        if lowest != 0 or trips != analysis.shape(source)[step.axis]:
            source = before.slice(source, step.axis, lowest, lowest + trips)
        if lowest != 0 and index is not None:
            index = inside.op("Sub", inside.cast(index, ir.DataType.INT64), before.scalar(lowest))
        taken = inside.op("Gather", multiply(source), index, axis=step.axis)
    if step.squeeze is None:
        return taken
    build = Builder.after(analysis, step.squeeze)
    return build.op("Squeeze", taken, *step.squeeze.inputs[1:], **step.squeeze.attributes)


def _scan_over_product(
    analysis: Analysis, ports: ops.Ports, step: _StepInput, products: ir.Value
) -> ir.Value:
    """Have a Scan read `products` the way it reads the step's input. Returns the new body input."""
    scanned, body_input = _scan_inputs(ports), new_value()
    original = scanned[ports.slices.index(step.value)]
    added = _ScanInput(products, body_input, original.axis, original.direction)
    _set_scan_inputs(ports, [*scanned, added])
    shape = (*analysis.shape(step.value)[:-1], analysis.shape(products)[-1])
    analysis.facts[body_input] = Fact(ir.DataType.FLOAT, shape)
    return loop.declare(body_input, analysis[body_input])


def _scan_inputs(ports: ops.Ports) -> list[_ScanInput]:
    layout = ops.ScanLayout.of(ports.node)
    rows = zip(ports.scanned, ports.slices, layout.input_axes, layout.input_directions, strict=True)
    return [_ScanInput(*row) for row in rows]


def _set_scan_inputs(ports: ops.Ports, scanned: list[_ScanInput]) -> None:
    """Replace a Scan's scanned inputs, in the node, its body and its attributes."""
    node = ports.node
    inputs = [*ports.initials, *(x.source for x in scanned)]
    ports.body.inputs[:] = [*ports.currents, *(x.body_input for x in scanned)]
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    node.attributes.add(ir.AttrInt64("num_scan_inputs", len(scanned)))
    node.attributes.add(ir.AttrInt64s("scan_input_axes", [x.axis for x in scanned]))
    node.attributes.add(ir.AttrInt64s("scan_input_directions", [x.direction for x in scanned]))


def drop_unread_inputs(loop_node: ir.Node) -> None:
    """Stop a Scan from scanning the inputs that its body does not read, as ORT may transpose them.

    If the body reads none, all stay, since a Scan needs one to give its length.
    """
    ports = ops.Ports(loop_node)
    if not ports.is_scan:
        return
    if still_read := [x for x in _scan_inputs(ports) if ops.is_used(x.body_input)]:
        _set_scan_inputs(ports, still_read)
