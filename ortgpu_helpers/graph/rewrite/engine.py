"""The rewrites that make exported loops run in linear time and reach the helpers."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from .. import ops
from ..analysis import Analysis
from ..edit import loop, names
from ..edit.build import Builder
from ..records import Rewrite, count, note
from . import (
    blocks,
    clipped_write,
    concat,
    index_slice,
    input_products,
    invariant_state,
    masked_assignment,
    scan_axes,
    scatter,
    sequence_map,
    unbind,
    whole_slice,
)
from .dead_state import sweep
from .fold import Folder
from .hoist import hoist
from .list import collect as collect_list

_COLLECTORS = {"list": collect_list, "concat": concat.collect, "scatter": scatter.collect}

_ROUNDS = 6  # Collecting in an inner loop can open the way for the one round it.

_NodeRules: TypeAlias = dict[str, tuple[Callable[[Analysis, ir.Node], bool], str, str]]
"""By name: a rule, what it counts, and what its record says of those."""

_LAST: _NodeRules = {"clipped-write": (clipped_write.steady, "write", "gave {} a fixed shape")}


def rewrite(model: ir.Model) -> list[Rewrite]:
    """Rewrite a model from `io.load` in place. `repair` must follow before ORT runs it."""
    records = list(sequence_map.expand(model))
    if not any(loop.loops(model.graph)):
        return []
    _complete(model)
    records += [
        note(node, "dead-state", f"removed {count(lost, 'output')} that nothing read")
        for node, lost in sweep(model).items()
    ]
    analysis = Analysis.of(model)
    for _ in range(_ROUNDS):
        for rule in (invariant_state.capture, _simplify):
            records += [r for node in loop.loops(model.graph) for r in rule(analysis, node)]
        sweep(model, analysis)
        collected = [r for node in loop.loops(model.graph) for r in _collect(analysis, node)]
        if collected:
            sweep(model, analysis)
        records += [record for record in collected if record.made]
        if not any(record.made for record in collected):
            break
        analysis = Analysis.of(model)
    records += [record for record in collected if not record.made]
    for node in loop.loops(model.graph):
        records += _each_node(analysis, node, _LAST)
    for node in loop.loops(model.graph):
        records += [*hoist(analysis, node), *scan_axes.fold(analysis, node)]
    sweep(model, analysis)
    records += _in_blocks(model, analysis, tensors=False)
    for node in loop.loops(model.graph):
        if node.op_type == "Loop" and analysis.opsets[""] < 11 and not ops.Ports(node).state_count:
            unused = loop.new_state(ir.DataType.FLOAT)  # These opsets require a state.
            loop.add_state(
                analysis,
                node,
                Builder.before(analysis, node).constant(0, np.float32),
                unused,
                unused,
            )
    names.make_unique(model)
    return records


def rewrite_unfused(model: ir.Model) -> list[Rewrite]:
    """What helps only a loop that runs step by step. It goes after fusing, and before `repair`."""
    if not any(loop.loops(model.graph)):
        return []
    analysis = _prepared(model)
    return _hoist_products(model, analysis) + _in_blocks(model, analysis, tensors=True)


def hoist_input_products(model: ir.Model) -> list[Rewrite]:
    """The first part of `rewrite_unfused`: products of a step's input with a weight."""
    return _hoist_products(model, _prepared(model)) if any(loop.loops(model.graph)) else []


def _complete(model: ir.Model) -> None:
    for node in ops.nodes(model.graph):
        if ops.op(node) == "If" or ops.has_plain_body(node):
            loop.complete(node)


def _prepared(model: ir.Model) -> Analysis:
    _complete(model)
    return Analysis.of(model)


def _hoist_products(model: ir.Model, analysis: Analysis) -> list[Rewrite]:
    found = {node: [*input_products.hoist(analysis, node)] for node in loop.loops(model.graph)}
    if any(found.values()):
        sweep(model, analysis)
        for node in filter(found.get, found):
            input_products.drop_unread(node)
        names.make_unique(model)
    return [record for records in found.values() for record in records]


def _in_blocks(model: ir.Model, analysis: Analysis, *, tensors: bool) -> list[Rewrite]:
    """Outer loops go first, and those within a loop that is split stay as they are."""
    records, size, inside = [], len(ops.nodes(model.graph)), set[ir.Node]()
    for node in reversed([*loop.loops(model.graph)]):
        if node not in inside and (done := [*blocks.split(analysis, node, tensors=tensors)]):
            records += done
            inside.update(ops.nodes_within(node))
    if len(ops.nodes(model.graph)) != size:
        sweep(model, analysis)
        names.make_unique(model)
    return records


def _simplify(analysis: Analysis, node: ir.Node) -> Iterator[Rewrite]:
    return _each_node(
        analysis,
        node,
        {
            "whole-slice": (whole_slice.remove, "Slice", "removed {} that kept everything"),
            "index-slice": (index_slice.gather, "Slice", "turned {} of one index into Gather"),
            "unbind": (unbind.index, "SequenceAt", "turned {} into Gather"),
            "masked-assignment": (masked_assignment.select, "assignment", "turned {} into Where"),
            "fold": (Folder(), "node", "folded {} that measured shapes or changed nothing"),
        },
    )


def _each_node(analysis: Analysis, node: ir.Node, rules: _NodeRules) -> Iterator[Rewrite]:
    """Try on each node of a body some rules that keep every value as it is."""
    done: collections.Counter[str] = collections.Counter()

    def walk(graph: ir.Graph) -> None:
        for inner in list(graph):
            for branch in ops.branches(inner) if ops.op(inner) == "If" else ():
                walk(branch)
            if not (inner.inputs and ops.op(inner) and ops.is_used(*inner.outputs)) or ops.is_loop(
                inner
            ):
                continue
            for name, (rule, _, _) in rules.items():
                with contextlib.suppress(ops.Unknown, OverflowError):
                    if rule(analysis, inner):
                        done[name] += 1
                        break

    walk(ops.body(node))
    for name, (_, noun, text) in rules.items():
        if done[name]:
            yield note(node, name, text.format(count(done[name], noun)))


def _collect(analysis: Analysis, node: ir.Node) -> Iterator[Rewrite]:
    """Turn each state that only gathers results into a scan output."""
    for k in range(ops.Ports(node).state_count):
        for rule, collect in _COLLECTORS.items():
            state = ops.Ports(node).state(k)
            name = state.current.name
            try:
                if detail := collect(analysis, node, state):
                    yield note(node, rule, f"{name!r}: {detail}")
                    break
            except (ops.Unknown, OverflowError) as reason:
                yield note(node, rule, f"{name!r} stays a state: {reason}", made=False)
                break
