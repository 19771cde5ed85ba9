"""A product of a step's input with a weight is done for all steps at once, before the loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int
from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import END, Builder, new_value
from ..facts import Fact
from ..records import Rewrite, count, note

# It saves reading the weight in each step, and adds writing and reading the results. That pays for
# a weight that a core's cache does not hold, in steps of a few rows. With many rows it loses.
_FEWEST_WEIGHTS = 2**18
_MOST_ROWS = 8
_FEWEST_STEPS = 4
_WIDER = 4  # The results for all steps are at most this many times the input and the scan outputs.


@dataclass(frozen=True)
class _Slicing:
    """A value of the body that is a slice of `whole`, which is made outside it."""

    whole: ir.Value
    axis: int
    value: ir.Value
    """The slice as it is taken: a Gather's result, or a Scan's input."""
    squeeze: ir.Node | None
    first: Int = 0
    """The lowest index that a Gather reads."""


class _OpenRows(ops.Unknown):
    """Only the size of the batch is in doubt."""


def hoist(analysis: Analysis, node: ir.Node) -> Iterator[Rewrite]:
    """Only for a loop that is sure to take all its steps, so that no work is wasted."""
    trips, body, done = analysis.loops[node].trips, ops.body(node), 0
    if analysis.opsets[""] < 11 or sym.lt(trips, _FEWEST_STEPS):
        return
    open_rows = False
    for product in list(body):
        try:
            done += ops.op(product) in ("Gemm", "MatMul") and _hoist(analysis, node, product)
        except ops.Unknown as reason:
            open_rows |= isinstance(reason, _OpenRows)
    if done:
        yield note(node, "input-product", f"did {count(done, 'product')} for all steps at once")
    if open_rows:
        detail = f"a product for all steps at once needs a batch size fixed at {_MOST_ROWS} or less"
        yield note(node, "input-product", detail, made=False)


def _step(analysis: Analysis, node: ir.Node, value: ir.Value) -> _Slicing | None:
    ports, squeeze = ops.Ports(node), ops.is_made_of(value, "Squeeze")
    taken = ops.source((squeeze and squeeze.inputs[0]) or value)
    if analysis.shape(taken)[-1:] != analysis.shape(value)[-1:]:
        return None
    if taken in ports.slices:
        k = ports.slices.index(taken)
        axis = ops.axis(ops.ScanLayout.of(node).input_axes[k], len(analysis.shape(taken)) + 1)
        return _Slicing(ports.scanned[k], axis, taken, squeeze)
    gather, facts = ops.is_made_of(taken, "Gather"), analysis.loops[node]
    whole, index = gather.inputs if gather and gather.graph is ports.body else (None, None)
    (counter,) = sym.symbols(facts.counter)
    step, first = sym.linear(analysis[index].scalar or 0, counter) or (0, 0)
    sure = counter.below is not None and facts.trips == sym.maximum(counter.below, 0)
    if gather is None or whole is None or whole.graph is ports.body or step not in (1, -1):
        return None
    if not sure or analysis.varies(first, ports.body) or not sym.le(0, analysis[index].scalar or 0):
        return None
    axis = ops.axis(ops.attribute(gather, "axis", 0), len(analysis.shape(whole)))
    return _Slicing(whole, axis, taken, squeeze, first if step == 1 else first + 1 - facts.trips)


def _hoist(analysis: Analysis, node: ir.Node, product: ir.Node) -> bool:
    left, weight, bias = (*product.inputs, None)[:3]
    if left is None or weight is None or ops.attribute(product, "transA"):
        return False
    body, turned = ops.body(node), bool(ops.attribute(product, "transB"))
    shape, rank = analysis.shape(weight), len(analysis.shape(left))
    outside = weight.graph is not body or ops.is_constant(weight)
    if len(shape) != 2 or analysis[weight].dtype != ir.DataType.FLOAT or not outside:
        return False
    join = ops.is_made_of(left, "Concat")
    joined = join is not None and ops.attribute(join, "axis") in (-1, rank - 1)
    parts = [*filter(None, join.inputs)] if join and joined else [left]
    sizes = [shape[not turned], shape[turned], *(analysis.shape(part)[-1] for part in parts)]
    numbers = [size for size in sizes if isinstance(size, int)]
    if numbers != sizes or numbers[1] != sum(numbers[2:]):
        return False
    width, _, *widths = numbers
    for k, part in enumerate(parts):
        step = _step(analysis, node, part)
        if step is not None and step.squeeze is not None and 1 in (widths[k], width):
            continue
        if step is not None and _pays(analysis, node, step, widths[k], width):
            break
    else:
        return False

    if weight.graph is body:
        loop.move_out(weight, node)
    before, inside = Builder.before(analysis, node), Builder.before(analysis, product)
    start, end, rest = sum(widths[:k]), sum(widths[: k + 1]), [*parts[:k], *parts[k + 1 :]]
    # A bias that is the same for each row and step goes along. Any other is added in the body.
    along = (
        bias is not None
        and ops.is_constant(bias)
        and analysis[bias].shape in ((width,), (1, width))
    )
    if bias is not None and along and bias.graph is body:
        loop.move_out(bias, node)
    scales = {name: ops.attribute(product, name, 1.0) for name in ("alpha", "beta")}
    if bias is not None and not along and scales["beta"] != 1:
        return False
    own = before.slice(weight, turned, start, end) if rest else weight

    def multiply(x: ir.Value) -> ir.Value:
        flat = before.op("Flatten", x, axis=-1)
        done = before.op("Gemm", flat, own, bias if along else None, transB=int(turned), **scales)
        lead = [before.length(x, axis) for axis in range(len(analysis.shape(x)) - 1)]
        return before.reshape(done, [*lead, width])

    result = _sliced(analysis, node, step, multiply)
    if rest:
        pieces = [
            before.slice(weight, turned, a, b)
            for a, b in ((0, start), (end, END))
            if a != b and a != numbers[1]
        ]
        operands = inside.concat(rest, -1), before.concat(pieces, int(turned))
        if product.op_type == "Gemm":
            result = inside.op("Gemm", *operands, result, transB=int(turned), alpha=scales["alpha"])
        else:
            result = inside.op("Add", inside.op("MatMul", *operands), result)
    result = result if bias is None or along else inside.op("Add", result, bias)
    loop.replace(analysis, product.outputs[0], result)
    return True


def _pays(analysis: Analysis, node: ir.Node, step: _Slicing, depth: int, width: int) -> bool:
    shape, ports = analysis.shape(step.whole), ops.Ports(node)
    rows = sym.product(analysis.shape(step.value)[:-1])
    stacked = [
        n for x in ports.pieces for n in (analysis[x].shape or ())[-1:] if isinstance(n, int)
    ]
    if step.axis == len(shape) - 1 or depth * width < _FEWEST_WEIGHTS:
        return False
    if width > _WIDER * (depth + sum(stacked)) or sym.lt(_MOST_ROWS, rows):
        return False
    if not sym.le(rows, _MOST_ROWS):
        raise _OpenRows
    return True


def _sliced(
    analysis: Analysis, node: ir.Node, step: _Slicing, multiply: Callable[[ir.Value], ir.Value]
) -> ir.Value:
    """The step's slice of the product of all the slices that the loop reads."""
    ports, gather = ops.Ports(node), step.value.producer()
    if gather is None:
        rows, taken = _scanned(ports), new_value()
        way = next(row[2:] for row in rows if row[1] is step.value)
        _set_scanned(ports, [*rows, (whole := multiply(step.whole), taken, *way)])
        sizes = (*analysis.shape(step.value)[:-1], analysis.shape(whole)[-1])
        analysis.facts[taken] = Fact(ir.DataType.FLOAT, sizes)
        loop.declare(taken, analysis[taken])
    else:
        before, inside = Builder.before(analysis, node), Builder.after(analysis, gather)
        whole, index, trips = step.whole, gather.inputs[1], analysis.loops[node].trips
        if (step.first, trips) != (0, analysis.shape(whole)[step.axis]):
            whole = before.slice(whole, step.axis, step.first, step.first + trips)
        if step.first != 0 and index is not None:
            index = inside.op(
                "Sub", inside.cast(index, ir.DataType.INT64), before.scalar(step.first)
            )
        taken = inside.op("Gather", multiply(whole), index, axis=step.axis)
    if step.squeeze is None:
        return taken
    build = Builder.after(analysis, step.squeeze)
    return build.op("Squeeze", taken, *step.squeeze.inputs[1:], **step.squeeze.attributes)


def _set_scanned(ports: ops.Ports, rows: list[tuple[ir.Value, ir.Value, int, int]]) -> None:
    """Each row is an input, its slice, its axis and its direction."""
    node, (scanned, slices, axes, directions) = ports.node, zip(*rows, strict=True)
    inputs, ports.body.inputs[:] = [*ports.initials, *scanned], [*ports.currents, *slices]
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    node.attributes.add(ir.AttrInt64("num_scan_inputs", len(rows)))
    node.attributes.add(ir.AttrInt64s("scan_input_axes", axes))
    node.attributes.add(ir.AttrInt64s("scan_input_directions", directions))


def _scanned(ports: ops.Ports) -> list[tuple[ir.Value, ir.Value, int, int]]:
    layout = ops.ScanLayout.of(ports.node)
    return [
        *zip(ports.scanned, ports.slices, layout.input_axes, layout.input_directions, strict=True)
    ]


def drop_unread(node: ir.Node) -> None:
    """Stop scanning the inputs that the body no longer reads, as each could be transposed."""
    ports = ops.Ports(node)
    if ports.is_scan and (rows := [row for row in _scanned(ports) if ops.is_used(row[1])]):
        _set_scanned(ports, rows)
