"""The `empty-scan` repair keeps empty tensors away from ORT's Scan kernel.

That kernel fails on a length of zero. It also divides by zero when it transposes an empty input or
output, which it does for each one whose scan axis is not 0. So the Scan moves into an If, called
its *guard*. The guard's other branch gives the results with no Scan, if it can:

    f, y = Scan(s, x)    ->    if length != 0 and batch != 0:
                                   f, y = Scan(s, x)
                               else:
                                   f, y = s, empty tensor of y's shape

It cannot if an empty batch leaves some result with elements, such as a state that counts the steps.
That branch then runs a *spare* copy of the Scan, with Transpose nodes in place of scan axes:

                               elif length != 0:
                                   f, t = Scan(s, Transpose(x))
                                   y = Transpose(t)

`emptiness` works out which sizes the guard has to test. `pieces` gives the shapes of the empty
outputs, by a `DryRun` of a few nodes where no rule tells them.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int
from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import END, Builder, Size, new_value
from ..facts import Fact
from . import emptiness, pieces
from .pieces import Declared

# Bytes of a weight in a body that is copied. A larger one moves out, to stand once in the model.
_MAX_COPIED_BYTES = 2**10

_SPARE_SUFFIX = " (empty)"
"""Ends the names of a spare Scan and of the loops in it, to tell them apart in reports."""


def guard(analysis: Analysis, scan: ir.Node, declared: Declared) -> str | None:
    """Put a Scan in an If that takes the empty cases, and return a sentence that says what it did.

    Returns None if no empty case can arise, the Scan has a guard, or ORT will refuse it anyway.
    """
    if _is_guarded(scan):
        return None
    if analysis.opsets[""] < 9:
        _guard_opset_8(analysis, scan)
        return "an If gives the results for an empty axis or batch"
    if not (ops.has_plain_body(scan) and _has_valid_axes(analysis, scan)):
        return None

    build = Builder.before(analysis, scan)
    risks = emptiness.find_risks(build, scan)
    # No test before the Scan can tell whether these pieces will be empty.
    added_transposes = _replace_axes_by_transposes(analysis, scan, risks.data_dependent)
    if not risks.sizes and not risks.incomplete and _lengths_are_positive(analysis, scan):
        if added_transposes:
            return "a Transpose node stands for an axis of pieces that may be empty"
        return None

    tested_sizes = list(risks.sizes.values())
    assumed_equal = emptiness.prove_skippable(analysis, scan, risks)
    if assumed_equal is not None:
        _skip_if_empty(analysis, scan, declared, tested_sizes, assumed_equal)
        return "an If gives the results for an empty axis or batch"
    if risks.incomplete:
        # An operator with no shape rule is taken to give an empty tensor only if it is given one.
        for value in dict.fromkeys(ops.reads(scan)):
            if emptiness.may_be_empty(analysis, value):
                tested_sizes.append(build.op("Size", value))
    _add_spare(analysis, scan, declared, tested_sizes)
    return "an If gives the results for an empty axis, and runs a copy for an empty batch"


def _is_guarded(scan: ir.Node) -> bool:
    return ops.home(scan).name == ops.GUARDED


def _has_valid_axes(analysis: Analysis, scan: ir.Node) -> bool:
    """Return False if one of a Scan's axes is known to be out of range."""
    ports, layout = ops.Ports(scan), ops.ScanLayout.of(scan)
    values, axes = [*ports.scanned, *ports.stacks], [*layout.input_axes, *layout.output_axes]
    for value, axis in zip(values, axes, strict=True):
        rank = analysis[value].rank
        if rank is not None and not -rank <= axis < rank:
            return False
    return True


def _lengths_are_positive(analysis: Analysis, scan: ir.Node) -> bool:
    """Return whether each scanned input is proved to have at least one step."""
    for value, axis in _scanned_axes(scan):
        shape = analysis[value].shape
        if not shape or not sym.le(1, shape[axis]):
            return False
    return True


def _scanned_axes(scan: ir.Node) -> list[tuple[ir.Value, int]]:
    """Return each scanned input with its axis, leaving out repeats."""
    pairs = zip(ops.Ports(scan).scanned, ops.ScanLayout.of(scan).input_axes, strict=True)
    return list(dict.fromkeys(pairs))


def _lengths(build: Builder, scan: ir.Node) -> list[ir.Value]:
    """Return the length of each scanned input, measured as the model runs."""
    return [build.length(value, axis) for value, axis in _scanned_axes(scan)]


# Building the guard.


def _move_into_if(build: Builder, scan: ir.Node, sizes: Sequence[ir.Value]) -> ir.Graph:
    """Move a Scan into an If that runs it when none of `sizes` is 0.

    Returns the other branch, which the caller must fill and pass to `_set_outputs`.
    """
    condition = build.fold("And", [build.cast(size, ir.DataType.BOOL) for size in sizes])
    if_node, scan_branch, empty_branch = loop.add_empty_if(build, condition, ops.GUARDED, ops.EMPTY)
    if_node.resize_outputs(len(scan.outputs))
    for inner, outer in zip(scan.outputs, if_node.outputs, strict=True):
        build.analysis.facts[outer] = build.analysis[inner]
        ops.take_over(inner, outer)
        inner.name = new_value().name
    build.graph.remove(scan)
    scan_branch.append(scan)
    scan_branch.outputs.extend(scan.outputs)
    return empty_branch


def _set_outputs(empty_branch: ir.Graph, scan: ir.Node, values: Sequence[ir.Value]) -> None:
    """Give a guard's other branch its outputs. Both branches declare types, and no shapes."""
    for value, scan_output in zip(values, scan.outputs, strict=True):
        value.type = scan_output.type
        value.shape = scan_output.shape = None
        empty_branch.outputs.append(value)


def _skip_if_empty(
    analysis: Analysis,
    scan: ir.Node,
    declared: Declared,
    sizes: Sequence[ir.Value] = (),
    assumed_equal: Sequence[tuple[Int, Int]] = (),
) -> None:
    """Guard a Scan so that it is skipped if its length or one of `sizes` is 0.

    `assumed_equal` has the pairs of sizes that must be equal for the empty results to be right. If
    a Scan that has steps is skipped, the guard checks each pair, and fails the run if one differs.
    """
    ports, layout, build = ops.Ports(scan), ops.ScanLayout.of(scan), Builder.before(analysis, scan)
    lengths = _lengths(build, scan)
    # Unequal lengths must go on to the Scan, which refuses them. So the guard tests their sum, and
    # adds 1 to each other size if they differ.
    if len(lengths) > 1 and sizes:
        agree = build.fold("And", [build.op("Equal", lengths[0], other) for other in lengths[1:]])
        sizes = [build.op("Add", size, build.is_zero(agree)) for size in sizes]
    empty_branch = _move_into_if(build, scan, [build.fold("Add", lengths), *sizes])

    inside, length = Builder(analysis, empty_branch, None, scan), lengths[0]
    for a, b in assumed_equal:
        length = _checked_length(inside, length, a - b)
    values = [inside.op("Identity", initial) for initial in ports.initials]
    for piece, axis in zip(ports.pieces, layout.output_axes, strict=True):
        values.append(_empty_scan_output(inside, scan, piece, declared, length, axis))
    _set_outputs(empty_branch, scan, values)


def _checked_length(build: Builder, length: ir.Value, difference: Int) -> ir.Value:
    """Return `length`, by way of a node that fails unless `length` or `difference` is 0.

    ONNX has no assertion. So a Gather indexes a table of one zero, and its name is the message.
    """
    index = build.op("Mul", build.op("Abs", build.size(difference)), length)
    zero = build.op("Gather", build.constant([0]), index)
    gather = zero.producer()
    assert gather is not None
    gather.name = (
        "Two input dimensions are declared with the same name, but differ in this run. "
        "For a Scan over an empty tensor, sizes of one name must be equal"
    )
    return build.op("Add", length, zero)


def _empty_scan_output(
    build: Builder, scan: ir.Node, piece: ir.Value, declared: Declared, length: ir.Value, axis: int
) -> ir.Value:
    """Return a scan output with no elements. A size that only a real step could tell is 0."""
    analysis = build.analysis
    piece_sizes = pieces.sizes(build, scan, piece, declared)
    sizes = [size or 0 for size in piece_sizes or ()]
    has_unknown_sizes = piece_sizes is None or None in piece_sizes
    may_have_no_steps = not sym.le(1, analysis.loops[scan].trips)
    dry_run = None
    if has_unknown_sizes and may_have_no_steps and analysis[piece].dtype is not None:
        dry_run = pieces.DryRun.of(analysis, scan, piece)
    if dry_run is None:
        sizes.insert(axis % (len(sizes) + 1), length)
        return _empty_tensor(build, piece, sizes)

    # The piece's rank is not known here, so a negative axis has to stay counted from the end.
    shape = dry_run.shape(build, length, build.sizes(sizes))
    if axis == -1:
        split = END
    elif axis < 0:
        split = axis + 1
    else:
        split = axis
    parts = [build.slice(shape, 0, 0, split), length, build.slice(shape, 0, split, END)]
    return build.filled(0, analysis[piece].dtype, build.concat(parts, 0))


def _empty_tensor(build: Builder, template: ir.Value, sizes: list[Size]) -> ir.Value:
    """Return a tensor of the type of `template` with these sizes, one of which is 0."""
    dtype = build.analysis[template].dtype or ir.DataType.FLOAT
    all_zero = [0] * len(sizes)
    tensor = ir.tensor(np.zeros(all_zero, np.float32))
    if dtype == ir.DataType.STRING:
        tensor = ir.StringTensor([], shape=ir.Shape(all_zero))
    empty = build.cast(build.op("Constant", value=tensor), dtype)
    shape = build.sizes(sizes)
    # The analysis is told only the shape's length, which spares it from multiplying the sizes out.
    build.analysis.facts[shape] = Fact(ir.DataType.INT64, (len(sizes),))
    # ORT folds constants even in a branch that is never taken, where no size need be 0. The target
    # is then all zeros, so that the Reshape cannot fail.
    target = build.op("Mul", shape, build.is_zero(build.op("ReduceProd", shape)))
    return build.op("Reshape", empty, target)  # A 0 keeps the old size, which is 0.


def _guard_opset_8(analysis: Analysis, scan: ir.Node) -> None:
    """Guard a Scan of opset 8, which leaves its states unset if it has no steps.

    Its first input gives optional lengths. Each other input and output has a leading batch axis,
    and the scanned ones have the time axis after that.
    """
    body, build = ops.body(scan), Builder.before(analysis, scan)
    operands = [value for value in scan.inputs[1:] if value is not None]
    state_count = len(operands) - ops.attribute(scan, "num_scan_inputs")
    body_facts = []  # The analysis does not enter such a Scan by itself.
    for k, operand in enumerate(operands):
        fact, leading_axes = analysis[operand], 1 if k < state_count else 2
        shape = None if fact.shape is None else fact.shape[leading_axes:]
        body_facts.append(Fact(fact.dtype, shape))
    analysis.run(body, body_facts)

    batch, length = build.length(operands[-1], 0), build.length(operands[-1], 1)
    empty_branch = _move_into_if(build, scan, [batch, length])
    inside = Builder(analysis, empty_branch, None, scan)
    values = [inside.op("Identity", initial) for initial in operands[:state_count]]
    for piece in body.outputs[state_count:]:
        sizes = [size or 0 for size in pieces.sizes(inside, scan, piece, {}) or ()]
        values.append(_empty_tensor(inside, piece, [batch, length, *sizes]))
    _set_outputs(empty_branch, scan, values)


# Building the spare Scan.


def _add_spare(
    analysis: Analysis, scan: ir.Node, declared: Declared, sizes: list[ir.Value]
) -> None:
    """Guard a Scan so that a spare copy runs in its place if its length or one of `sizes` is 0."""
    _move_large_weights_out(scan)
    build, body = Builder.before(analysis, scan), ops.body(scan)
    empty_branch = _move_into_if(build, scan, [build.fold("Add", _lengths(build, scan)), *sizes])
    spare_body = body.clone(allow_outer_scope_values=True)
    attributes = {**scan.attributes, "body": ir.AttrGraph("body", spare_body)}
    outputs = [new_value() for _ in scan.outputs]
    spare = ir.node("Scan", scan.inputs, attributes, outputs=outputs, name=scan.name)
    empty_branch.append(spare)
    _set_outputs(empty_branch, scan, outputs)
    analysis.visit(spare)

    copies = zip(ops.values(spare_body), ops.values(body), strict=True)
    spare_declared = {copy: declared[value] for copy, value in copies if value in declared}
    # The spare and the Scans in it transpose nothing themselves, so only a length of 0 is left.
    for node in [*loop.loops(spare_body), spare]:
        node.name = f"{node.name}{_SPARE_SUFFIX}"
        if node.op_type == "Scan" and not _is_guarded(node) and _has_valid_axes(analysis, node):
            ports = ops.Ports(node)
            _replace_axes_by_transposes(analysis, node, {*ports.slices, *ports.pieces})
            _skip_if_empty(analysis, node, spare_declared)


def _move_large_weights_out(scan: ir.Node) -> None:
    """Move the large weights out of a body that is about to be copied."""
    body = ops.body(scan)
    for graph in (body, *body.subgraphs()):
        node_outputs = [node.outputs[0] for node in graph if node.outputs]
        for value in [*graph.initializers.values(), *node_outputs]:
            tensor = ops.fixed_tensor(value)
            if tensor is None or tensor.dtype == ir.DataType.STRING:
                continue
            if tensor.nbytes > _MAX_COPIED_BYTES:
                loop.move_out(value, scan)


def _replace_axes_by_transposes(
    analysis: Analysis, scan: ir.Node, body_values: Collection[ir.Value]
) -> bool:
    """Scan these body inputs and pieces along axis 0, and transpose with Transpose nodes instead.

    Unlike the Scan kernel, those take empty tensors. Returns whether any axis changed.
    """
    ports, layout, before = ops.Ports(scan), ops.ScanLayout.of(scan), Builder.before(analysis, scan)

    def rank_to_transpose(body_value: ir.Value, axis: int) -> int | None:
        """Return the rank of the tensor outside the body, or None if its axis is to stay."""
        rank = analysis[body_value].rank if body_value.shape is None else len(body_value.shape)
        if body_value not in body_values or rank is None or axis == 0:
            return None
        return rank + 1 if -rank - 1 <= axis <= rank else None

    input_axes = list(layout.input_axes)
    for k, (body_input, scanned) in enumerate(zip(ports.slices, ports.scanned, strict=True)):
        if rank := rank_to_transpose(body_input, input_axes[k]):
            perm = list(range(rank))
            perm.insert(0, perm.pop(input_axes[k]))
            scan.replace_input_with(layout.states + k, before.transpose(scanned, perm))
            input_axes[k] = 0
    if tuple(input_axes) != layout.input_axes:
        scan.attributes.add(ir.AttrInt64s("scan_input_axes", input_axes))

    output_axes = list(layout.output_axes)
    for k, (piece, output) in enumerate(zip(ports.pieces, ports.stacks, strict=True)):
        if rank := rank_to_transpose(piece, output_axes[k]):
            _transpose_output(analysis, scan, output, rank, output_axes[k] % rank)
            output_axes[k] = 0
    if tuple(output_axes) != layout.output_axes:
        scan.attributes.add(ir.AttrInt64s("scan_output_axes", output_axes))
    return ops.ScanLayout.of(scan) != layout


def _transpose_output(
    analysis: Analysis, scan: ir.Node, output: ir.Value, rank: int, axis: int
) -> None:
    """Have the readers of a scan output see it with its first axis moved to `axis`."""
    if axis == 0:
        return
    perm = list(range(1, rank))
    perm.insert(axis, 0)
    uses, fact = output.uses(), analysis[output]
    analysis.facts[output] = Fact(fact.dtype)
    transposed = Builder.after(analysis, scan).transpose(output, perm)
    transposed.type, transposed.shape = output.type, output.shape
    analysis.facts[transposed] = fact
    loop.wrap(analysis, output, uses, transposed)
    output.shape = None
