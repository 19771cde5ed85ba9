"""Keeping empty tensors away from ORT's Scan kernel.

It fails on a length of zero, and divides by zero when it transposes an empty input or output.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int
from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import Builder, Size, new_value
from ..facts import Fact

_COPIED_BYTES = 2**20  # A larger weight never stands twice in a model.

SPARE = " (empty)"
"""Ends the name of a Scan's copy, which runs only for empty tensors."""

GUARDED = "scan_not_empty"
"""The name of the If branch that a guarded Scan runs in."""


def _factors(size: Int) -> list[Int]:
    """Expressions of which one is zero if `size` is."""
    return [part for part in sym.broadcast_parts(size) if not sym.le(1, part)]


def _namesakes(analysis: Analysis, node: ir.Node) -> dict[Int, Int]:
    """For each named size of the model's inputs, the first size that has its name."""
    first: dict[str, Int] = {}
    main = [*analysis.enclosing(node.graph)][-1]
    sizes = (size for value in main.inputs for size in analysis[value].shape or ())
    return {
        size: first.setdefault(label, size) for size in sizes if (label := analysis.label(size))
    }


def _all_vanish(results: list[Fact], risks: Iterable[Int], same: dict[Int, Int]) -> bool:
    """Whether every result is empty when any of `risks` is zero."""
    zeros = [
        {same.get(x, x) for size in fact.shape or () for x in _factors(size)} for fact in results
    ]
    return all(0 in found or same.get(risk, risk) in found for found in zeros for risk in risks)


def guard(analysis: Analysis, node: ir.Node) -> str | None:
    """Put a Scan in an If that takes the empty cases, unless there are none."""
    if ops.home(node).name == GUARDED:
        return None
    if analysis.opsets[""] < 9:
        return _guard_batched(analysis, node)
    layout, body = ops.ScanLayout.of(node), ops.body(node)
    pieces = [analysis[value] for value in body.outputs[layout.states :]]
    inputs = [analysis[value] for value in body.inputs[layout.states :]]
    pairs = zip([*inputs, *pieces], [*layout.input_axes, *layout.output_axes], strict=True)
    transposed = [fact for fact, axis in pairs if axis != 0]
    risks = {zero: None for f in transposed for size in f.shape or () for zero in _factors(size)}
    unranked = any(fact.shape is None for fact in transposed)
    lengths = [
        (analysis[v].shape or ())[a:][:1]
        for v, a in zip(node.inputs[layout.states :], layout.input_axes, strict=True)
    ]
    if not risks and not unranked and all(found and sym.le(1, found[0]) for found in lengths):
        return None

    _sink_weights(analysis, node)
    build = Builder.before(analysis, node)
    changing = [s.result for s in loop.states(node) if ops.source(s.result) is not s.current]
    results = [*pieces, *(analysis[value] for value in changing)]
    same = {} if _all_vanish(results, risks, {}) else _namesakes(analysis, node)
    try:
        if unranked or any(analysis.varies(zero, body) for zero in risks):
            raise ops.Unknown("a piece's size is not known before the Scan runs")
        sizes = [build.size(zero) for zero in risks]
    except ops.Unknown:
        return unfold(analysis, node)
    if _all_vanish(results, risks, same):
        involved = {
            x: None for f in (*results, *transposed) for n in f.shape or () for x in _factors(n)
        }
        _skip_if_empty(
            analysis, node, sizes, [(x, same[x]) for x in involved if same.get(x, x) != x]
        )
        return "an If gives the results for an empty axis or batch"
    # The steps must still run, so a copy with Transpose nodes of its own takes these cases.
    _share_weights(node)
    choice, other = _branch(analysis, node, build, sizes)
    graph = body.clone(allow_outer_scope_values=True)
    attributes = {**node.attributes, "body": ir.AttrGraph("body", graph)}
    outputs = [new_value() for _ in node.outputs]
    twin = ir.node("Scan", node.inputs, attributes, outputs=outputs, name=f"{node.name}{SPARE}")
    other.append(twin)
    _finish(analysis, node, other, outputs)
    analysis.visit(choice)
    for inner in loop.loops(graph):
        inner.name = f"{inner.name}{SPARE}"
        if inner.op_type == "Scan" and ops.home(inner).name != GUARDED:
            unfold(analysis, inner)
    unfold(analysis, twin)
    _skip_if_empty(analysis, node, [])
    return "an If gives the results for an empty axis, and runs a copy for an empty batch"


def _sink_weights(analysis: Analysis, node: ir.Node) -> None:
    """ORT packs a matrix for speed only if it is at most one graph away, and the If adds one."""
    inside = set(ops.nodes_within(node)) - {node}
    for value in ops.captures(node):
        tensor = ops.fixed_tensor(value)
        uses = [use for use in value.uses() if use[0] in inside]
        alone = len(uses) == len(value.uses()) and not value.is_graph_output()
        if (
            tensor is None
            or len(tensor.shape.numpy()) < 2
            or not (alone or tensor.nbytes <= _COPIED_BYTES)
        ):
            continue
        copy = ir.Value(name=value.name, const_value=tensor)
        analysis.facts[copy] = analysis[value]
        ops.adopt(ops.body(node), copy)
        for reader, index in uses:
            reader.replace_input_with(index, copy)
        if alone and (producer := value.producer()) is not None:
            ops.discard(producer)
        elif alone and value.graph is not None:
            del value.graph.initializers[value.name or ""]


def _share_weights(node: ir.Node) -> None:
    """Move large weights out of a body that is about to be copied."""
    body = ops.body(node)
    for graph in (body, *body.subgraphs()):
        for value in [*graph.initializers.values(), *(n.outputs[0] for n in graph)]:
            tensor = ops.fixed_tensor(value)
            if tensor is not None and tensor.nbytes > _COPIED_BYTES:
                loop.move_out(value, node)


def unfold(analysis: Analysis, node: ir.Node) -> str:
    """Do a Scan's transpositions with Transpose nodes, which take empty tensors."""
    layout, build = ops.ScanLayout.of(node), Builder.before(analysis, node)
    for side, axes in (("input", layout.input_axes), ("output", layout.output_axes)):
        left = list(axes)
        for k, axis in enumerate(axes):
            value = (node.inputs if side == "input" else node.outputs)[layout.states + k]
            shape = analysis[value].shape
            if value is None or not shape or axis == 0:
                continue
            left[k] = 0
            if side == "input":
                node.replace_input_with(layout.states + k, build.move_axis(value, axis, 0))
                continue
            readers, sizes = value.uses(), list(shape)
            analysis.facts[value] = Fact(analysis[value].dtype, (sizes.pop(axis), *sizes))
            moved = Builder.after(analysis, node).move_axis(value, 0, axis)
            if moved is not value:
                moved.shape = value.shape
                loop.wrap(analysis, value, readers, moved)
                value.shape = None
        if left:
            node.attributes.add(ir.AttrInt64s(f"scan_{side}_axes", left))
    _skip_if_empty(analysis, node, [])
    return "an If gives the results for an empty axis, and Transpose nodes stand for its axes"


def _branch(
    analysis: Analysis, node: ir.Node, build: Builder, sizes: Sequence[ir.Value]
) -> tuple[ir.Node, ir.Graph]:
    """Move the node into an If that runs it when no size is zero. The other branch is blank."""
    flags = [build.cast(size, ir.DataType.BOOL) for size in sizes]
    usual, other = (ir.Graph([], [], nodes=[], name=name) for name in (GUARDED, "scan_empty"))
    choice = ir.node(
        "If",
        [functools.reduce(functools.partial(build.op, "And"), flags)],
        {"then_branch": usual, "else_branch": other},
        outputs=[new_value() for _ in node.outputs],
        name="",
    )
    build.add(choice)
    for inner, outer in zip(node.outputs, choice.outputs, strict=True):
        analysis.facts[outer] = analysis[inner]
        ops.take_over(inner, outer)
        inner.name = new_value().name
    build.graph.remove(node)
    usual.append(node)
    usual.outputs.extend(node.outputs)
    analysis.adopt(choice)
    return choice, other


def _finish(analysis: Analysis, node: ir.Node, graph: ir.Graph, values: Sequence[ir.Value]) -> None:
    for value, usual in zip(values, node.outputs, strict=True):
        value.type, value.shape = usual.type, None
        usual.shape = None
        graph.outputs.append(value)


def _piece_sizes(analysis: Analysis, build: Builder, value: ir.Value, body: ir.Graph) -> list[Size]:
    """A body output's sizes where the body never runs. One that only a run could tell is 0."""
    declared = [size if isinstance(size, int) else 0 for size in value.shape or ()]
    shape = analysis[value].shape
    sizes: list[Size] = [
        *(declared if shape is None or len(shape) == len(declared) else [0] * len(shape))
    ]
    for k, size in enumerate(shape or ()):
        if not analysis.varies(size, body):
            with contextlib.suppress(ops.Unknown):
                sizes[k] = size if isinstance(size, int) else build.size(size)
    return sizes


def _empty(build: Builder, like: ir.Value, sizes: list[Size]) -> ir.Value:
    dtype = build.analysis[like].dtype or ir.DataType.FLOAT
    blank = ir.tensor(np.zeros([0] * len(sizes), np.float32))
    if dtype == ir.DataType.STRING:
        blank = ir.StringTensor([], shape=ir.Shape([0] * len(sizes)))
    nothing = build.cast(build.op("Constant", value=blank), dtype)
    # ORT folds constants even in a branch that is never taken, where no size need be 0.
    count = functools.reduce(functools.partial(build.op, "Mul"), map(build.size, sizes))
    is_empty = build.cast(build.op("Not", build.cast(count, ir.DataType.BOOL)), ir.DataType.INT64)
    target = build.op("Mul", build.sizes(sizes), is_empty)
    return build.op("Reshape", nothing, target)  # A 0 keeps the old size, which is 0.


def _skip_if_empty(
    analysis: Analysis, node: ir.Node, sizes: list[ir.Value], equal: Sequence[tuple[Int, Int]] = ()
) -> None:
    """Skip the Scan if its length or one of `sizes` is 0. Each pair in `equal` must then agree."""
    layout, body, build = ops.ScanLayout.of(node), ops.body(node), Builder.before(analysis, node)
    scanned = zip(filter(None, node.inputs[layout.states :]), layout.input_axes, strict=True)
    lengths = [build.length(value, axis) for value, axis in dict.fromkeys(scanned)]
    # Unequal lengths go on to the Scan, which refuses them.
    total = functools.reduce(functools.partial(build.op, "Add"), lengths)
    if len(lengths) > 1 and sizes:
        same = [build.op("Equal", lengths[0], other) for other in lengths[1:]]
        differ = build.op("Not", functools.reduce(functools.partial(build.op, "And"), same))
        sizes = [build.op("Add", size, build.cast(differ, ir.DataType.INT64)) for size in sizes]
    _, other = _branch(analysis, node, build, [total, *sizes])
    inside = Builder(analysis, other, None, node)
    for a, b in equal:
        gap = inside.op("Mul", inside.op("Abs", inside.size(a - b)), lengths[0])
        table = inside.constant([0])
        lengths[0] = inside.op("Add", lengths[0], inside.op("Gather", table, gap))
        for check in table.consumers():
            check.name = "Input sizes of one name must be equal where one is 0"
    values = [inside.op("Identity", value) for value in node.inputs[: layout.states]]
    for piece, axis in zip(body.outputs[layout.states :], layout.output_axes, strict=True):
        shape = _piece_sizes(analysis, inside, piece, body)
        shape.insert(axis % (len(shape) + 1), lengths[0])
        values.append(_empty(inside, piece, shape))
    _finish(analysis, node, other, values)


def _guard_batched(analysis: Analysis, node: ir.Node) -> str:
    """Opset 8's Scan has a batch axis, then the time axis. It leaves the state unset."""
    body, build = ops.body(node), Builder.before(analysis, node)
    given = [value for value in node.inputs[1:] if value is not None]
    count = len(given) - ops.attribute(node, "num_scan_inputs")
    pieces = [
        Fact(analysis[v].dtype, (shape := analysis[v].shape) and shape[1 if k < count else 2 :])
        for k, v in enumerate(given)
    ]
    analysis.run(body, pieces)
    lead = [build.length(given[-1], axis) for axis in (0, 1)]
    _, other = _branch(analysis, node, build, lead)
    inside = Builder(analysis, other, None, node)
    values = [inside.op("Identity", value) for value in given[:count]]
    for piece in body.outputs[count:]:
        values.append(_empty(inside, piece, [*lead, *_piece_sizes(analysis, inside, piece, body)]))
    _finish(analysis, node, other, values)
    return "an If gives the results for an empty axis or batch"
