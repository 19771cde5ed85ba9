"""Keeping empty tensors away from ORT's Scan kernel.

It fails on a length of zero, and divides by zero when it transposes an empty input or output.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int
from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import END, Builder, Size, new_value
from ..facts import Fact
from . import pieces
from .pieces import Declared

_COPIED_BYTES = 2**10  # A larger weight never stands twice in a model.

SPARE = " (empty)"
"""Ends the name of a Scan's copy, which runs only for empty tensors."""


def _factors(analysis: Analysis, size: Int, body: ir.Graph) -> list[Int]:
    """Expressions of which one is zero if `size` is, also through the Ifs in a body."""
    found: dict[Int, bool] = {}
    work = sym.broadcast_parts(size)
    for part in work:
        if part not in found and not sym.le(1, part):
            either = analysis.choices.get(part, ()) if analysis.varies(part, body) else ()
            found[part] = not either
            work += [x for each in either for x in sym.broadcast_parts(each)]
    return [part for part, last in found.items() if last]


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
        {same.get(x, x) for size in fact.shape or () for x in sym.broadcast_parts(size)}
        for fact in results
    ]
    return all(0 in found or same.get(risk, risk) in found for found in zeros for risk in risks)


def _has_valid_axes(analysis: Analysis, node: ir.Node) -> bool:
    ports, layout = ops.Ports(node), ops.ScanLayout.of(node)
    ends = zip(
        [*ports.scanned, *ports.stacks], [*layout.input_axes, *layout.output_axes], strict=True
    )
    return all((rank := analysis[x].rank) is None or -rank <= axis < rank for x, axis in ends)


def guard(analysis: Analysis, node: ir.Node, declared: Declared) -> str | None:
    """Put a Scan in an If that takes the empty cases, unless there are none, or ORT refuses it."""
    if ops.home(node).name == ops.GUARDED:
        return None
    if analysis.opsets[""] < 9:
        return _guard_batched(analysis, node)
    if not (ops.has_plain_body(node) and _has_valid_axes(analysis, node)):
        return None
    ports, layout = ops.Ports(node), ops.ScanLayout.of(node)
    build = Builder.before(analysis, node)
    moved = [x for x, axis in zip(ports.slices, layout.input_axes, strict=True) if axis]
    moved += [x for x, axis in zip(ports.pieces, layout.output_axes, strict=True) if axis]
    risks, vague, chosen = _risks(build, node, moved)
    unfolded = _unfold(analysis, node, chosen)
    lengths = [
        (analysis[x].shape or ())[axis:][:1]
        for x, axis in zip(ports.scanned, layout.input_axes, strict=True)
    ]
    if not risks and not vague and all(found and sym.le(1, found[0]) for found in lengths):
        return (
            "a Transpose node stands for an axis of pieces that may be empty" if unfolded else None
        )

    results = [analysis[x] for x in ports.pieces]
    results += [analysis[s.initial] for s in ports.states if ops.source(s.result) is not s.current]
    same = {} if _all_vanish(results, risks, {}) else _namesakes(analysis, node)
    sizes = [size for result in results for size in result.shape or ()]
    known = not vague and not any(analysis.varies(size, ports.body) for size in sizes)
    if not (risks or vague) or (known and _all_vanish(results, risks, same)):
        involved = [*(x for size in sizes for x in _factors(analysis, size, ports.body)), *risks]
        equal = [(x, same[x]) for x in dict.fromkeys(involved) if same.get(x, x) != x]
        _skip_if_empty(analysis, node, declared, list(risks.values()), equal)
        return "an If gives the results for an empty axis or batch"
    flags = list(risks.values())
    if vague:  # Only an empty tensor is taken to give an empty one.
        flags += [
            build.op("Size", x)
            for x in dict.fromkeys(ops.reads(node))
            if _may_be_empty(analysis, x)
        ]
    _add_spare(analysis, node, declared, flags)
    return "an If gives the results for an empty axis, and runs a copy for an empty batch"


def _risks(
    build: Builder, node: ir.Node, values: list[ir.Value]
) -> tuple[dict[Int, ir.Value], bool, set[ir.Value]]:
    """For the pieces that a Scan transposes: the sizes of which one is 0 if a piece is empty,
    whether others are unknown for want of a rule, and the pieces whose sizes the data choose."""
    analysis, body = build.analysis, ops.body(node)
    risks, vague, chosen = {}, False, set()
    counters = dict.fromkeys(sym.symbols(analysis.loops[node].counter), 0)
    for value in values:
        shape = analysis[value].shape
        vague |= shape is None
        # All pieces have the first one's shape.
        for zero in (
            x
            for size in shape or ()
            for x in _factors(analysis, sym.substitute(size, counters), body)
        ):
            moving = {x for x in sym.symbols(zero) if analysis.varies(sym.of(x), body)}
            if not moving <= analysis.opaque:
                chosen.add(value)
            try:
                if not moving:
                    risks[zero] = build.size(zero)
            except ops.Unknown:
                vague = True
            vague |= bool(moving) and value not in chosen
    return risks, vague, chosen


def _may_be_empty(analysis: Analysis, value: ir.Value) -> bool:
    fact = analysis[value]
    if fact.sequence or ops.is_constant(value) or not isinstance(value.type, ir.TensorType | None):
        return False
    return fact.shape is None or not all(sym.le(1, size) for size in fact.shape)


def _add_spare(
    analysis: Analysis, node: ir.Node, declared: Declared, sizes: list[ir.Value]
) -> None:
    """Where the steps must still run, a copy with Transpose nodes of its own takes those cases."""
    _share_weights(node)
    build, body = Builder.before(analysis, node), ops.body(node)
    other = _branch(node, build, [build.fold("Add", _lengths(build, node)), *sizes])
    graph = body.clone(allow_outer_scope_values=True)
    attributes = {**node.attributes, "body": ir.AttrGraph("body", graph)}
    outputs = [new_value() for _ in node.outputs]
    spare = ir.node("Scan", node.inputs, attributes, outputs=outputs, name=f"{node.name}{SPARE}")
    other.append(spare)
    _finish(node, other, outputs)
    analysis.visit(spare)
    twins = zip(ops.values(graph), ops.values(body), strict=True)
    declared = {copy: declared[value] for copy, value in twins if value in declared}
    for inner in [*loop.loops(graph), spare]:
        inner.name = inner.name if inner is spare else f"{inner.name}{SPARE}"
        if (
            inner.op_type == "Scan"
            and ops.home(inner).name != ops.GUARDED
            and _has_valid_axes(analysis, inner)
        ):
            ports = ops.Ports(inner)
            _unfold(analysis, inner, {*ports.slices, *ports.pieces})
            _skip_if_empty(analysis, inner, declared)


def _share_weights(node: ir.Node) -> None:
    """Move large weights out of a body that is about to be copied."""
    body = ops.body(node)
    for graph in (body, *body.subgraphs()):
        for value in [*graph.initializers.values(), *(n.outputs[0] for n in graph if n.outputs)]:
            tensor = ops.fixed_tensor(value)
            if (
                tensor is not None
                and tensor.dtype != ir.DataType.STRING
                and tensor.nbytes > _COPIED_BYTES
            ):
                loop.move_out(value, node)


def _unfold(analysis: Analysis, node: ir.Node, which: set[ir.Value]) -> bool:
    """Transpose these slices and pieces with Transpose nodes, which take empty tensors."""
    ports, layout, build = ops.Ports(node), ops.ScanLayout.of(node), Builder.before(analysis, node)
    sides = {
        "input": (ports.slices, ports.scanned, layout.input_axes),
        "output": (ports.pieces, ports.stacks, layout.output_axes),
    }
    for side, (parts, wholes, axes) in sides.items():
        left = list(axes)
        for k, (part, whole, axis) in enumerate(zip(parts, wholes, axes, strict=True)):
            rank = analysis[part].rank if part.shape is None else len(part.shape)
            if part not in which or rank is None or not -rank - 1 <= axis <= rank or axis == 0:
                continue
            left[k], perm = 0, list(range(rank + 1))
            if side == "input":
                perm.insert(0, perm.pop(axis))
                node.replace_input_with(layout.states + k, build.transpose(whole, perm))
            elif axis % len(perm):
                perm.insert(axis % len(perm), perm.pop(0))
                readers, fact = whole.uses(), analysis[whole]
                analysis.facts[whole] = Fact(fact.dtype)
                moved = Builder.after(analysis, node).transpose(whole, perm)
                moved.type, moved.shape, analysis.facts[moved] = whole.type, whole.shape, fact
                loop.wrap(analysis, whole, readers, moved)
                whole.shape = None
        if left != list(axes):
            node.attributes.add(ir.AttrInt64s(f"scan_{side}_axes", left))
    return ops.ScanLayout.of(node) != layout


def _lengths(build: Builder, node: ir.Node) -> list[ir.Value]:
    scanned = zip(ops.Ports(node).scanned, ops.ScanLayout.of(node).input_axes, strict=True)
    return [build.length(value, axis) for value, axis in dict.fromkeys(scanned)]


def _branch(node: ir.Node, build: Builder, sizes: Sequence[ir.Value]) -> ir.Graph:
    """Move the node into an If that runs it when no size is zero. Returns the blank branch."""
    condition = build.fold("And", [build.cast(size, ir.DataType.BOOL) for size in sizes])
    choice, usual, other = loop.choose(build, condition, ops.GUARDED, ops.EMPTY)
    choice.resize_outputs(len(node.outputs))
    for inner, outer in zip(node.outputs, choice.outputs, strict=True):
        build.analysis.facts[outer] = build.analysis[inner]
        ops.take_over(inner, outer)
        inner.name = new_value().name
    build.graph.remove(node)
    usual.append(node)
    usual.outputs.extend(node.outputs)
    return other


def _finish(node: ir.Node, graph: ir.Graph, values: Sequence[ir.Value]) -> None:
    for value, usual in zip(values, node.outputs, strict=True):
        value.type, value.shape = usual.type, None
        usual.shape = None
        graph.outputs.append(value)


def _empty(build: Builder, like: ir.Value, sizes: list[Size]) -> ir.Value:
    dtype = build.analysis[like].dtype or ir.DataType.FLOAT
    blank = ir.tensor(np.zeros([0] * len(sizes), np.float32))
    if dtype == ir.DataType.STRING:
        blank = ir.StringTensor([], shape=ir.Shape([0] * len(sizes)))
    nothing = build.cast(build.op("Constant", value=blank), dtype)
    # ORT folds constants even in a branch that is never taken, where no size need be 0.
    shape = build.sizes(sizes)
    build.analysis.facts[shape] = Fact(ir.DataType.INT64, (len(sizes),))  # Spares it the product.
    target = build.op("Mul", shape, build.is_zero(build.op("ReduceProd", shape)))
    return build.op("Reshape", nothing, target)  # A 0 keeps the old size, which is 0.


def _no_pieces(
    build: Builder, node: ir.Node, piece: ir.Value, declared: Declared, length: ir.Value, axis: int
) -> ir.Value:
    """A scan output with no elements. A size that only a run could tell is 0."""
    analysis, found = build.analysis, pieces.sizes(build, node, piece, declared)
    sizes = [size or 0 for size in found or ()]
    may_be_0 = not sym.le(1, analysis.loops[node].trips) and analysis[piece].dtype is not None
    if (
        may_be_0
        and (found is None or None in found)
        and (trial := pieces.Trial.of(analysis, node, piece))
    ):
        shape, at = (
            trial.shape(build, length, build.sizes(sizes)),
            END if axis == -1 else axis + (axis < 0),
        )
        parts = [build.slice(shape, 0, 0, at), length, build.slice(shape, 0, at, END)]
        return build.filled(0, analysis[piece].dtype, build.concat(parts, 0))
    sizes.insert(axis % (len(sizes) + 1), length)
    return _empty(build, piece, sizes)


def _skip_if_empty(
    analysis: Analysis,
    node: ir.Node,
    declared: Declared,
    sizes: Sequence[ir.Value] = (),
    equal: Sequence[tuple[Int, Int]] = (),
) -> None:
    """Skip the Scan if its length or one of `sizes` is 0. Each pair in `equal` must then agree."""
    ports, layout, build = ops.Ports(node), ops.ScanLayout.of(node), Builder.before(analysis, node)
    lengths = _lengths(build, node)
    if len(lengths) > 1 and sizes:  # Unequal lengths go on to the Scan, which refuses them.
        same = build.fold("And", [build.op("Equal", lengths[0], other) for other in lengths[1:]])
        sizes = [build.op("Add", size, build.is_zero(same)) for size in sizes]
    other = _branch(node, build, [build.fold("Add", lengths), *sizes])
    inside, length = Builder(analysis, other, None, node), lengths[0]
    for a, b in equal:
        gap = inside.op("Mul", inside.op("Abs", inside.size(a - b)), length)
        table = inside.constant([0])
        length = inside.op("Add", length, inside.op("Gather", table, gap))
        for check in table.consumers():
            check.name = "Input sizes of one name must be equal where one is 0"
    values = [inside.op("Identity", value) for value in ports.initials]
    for piece, axis in zip(ports.pieces, layout.output_axes, strict=True):
        values.append(_no_pieces(inside, node, piece, declared, length, axis))
    _finish(node, other, values)


def _guard_batched(analysis: Analysis, node: ir.Node) -> str:
    """Opset 8's Scan has a batch axis, then the time axis. It leaves the state unset."""
    body, build = ops.body(node), Builder.before(analysis, node)
    given = [value for value in node.inputs[1:] if value is not None]
    count = len(given) - ops.attribute(node, "num_scan_inputs")
    slices = [
        Fact(analysis[v].dtype, (shape := analysis[v].shape) and shape[1 if k < count else 2 :])
        for k, v in enumerate(given)
    ]
    analysis.run(body, slices)
    lead: list[Size] = [build.length(given[-1], axis) for axis in (0, 1)]
    other = _branch(node, build, [*map(build.size, lead)])
    inside = Builder(analysis, other, None, node)
    values = [inside.op("Identity", value) for value in given[:count]]
    for piece in body.outputs[count:]:
        sizes = [size or 0 for size in pieces.sizes(inside, node, piece, {}) or ()]
        values.append(_empty(inside, piece, [*lead, *sizes]))
    _finish(node, other, values)
    return "an If gives the results for an empty axis or batch"
