"""Applies the rewrite rules to a model in order, and returns a record of what each one did.

`rewrite` runs before loops are fused, and `rewrite_unfused` after. A new rule joins one of three
kinds: a `_NodeRule` replaces one node of a body, a collector turns one state into a scan output,
and any other rule is called with a whole loop.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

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
from .dead_state import remove_dead_code
from .fold import Folder
from .hoist import hoist_invariants
from .list import collect as collect_list

_COLLECTORS = {"list": collect_list, "concat": concat.collect, "scatter": scatter.collect}
"""The rules that turn a state into a scan output, by name.

Each takes the analysis, a loop and one of its states. It returns a sentence that says what it did,
or None if the state is not of its kind. It raises `ops.Unknown` with the reason if the state is of
its kind but has to stay.
"""

# Rounds of simplifying and collecting. A scan output in an inner loop can open the way for one in
# the loop round it, so each level of nesting may need a round. The limit bounds the time taken.
_MAX_ROUNDS = 6


@dataclass(frozen=True)
class _NodeRule:
    """A rule that replaces one node of a body by others that give the same values."""

    name: str
    apply: Callable[[Analysis, ir.Node], bool]
    """Tries the rule on a node, and returns whether it applied."""
    noun: str
    """What the rule's record counts, in the singular."""
    template: str
    """The record's text, with `{}` in place of the count and the noun."""


def _simplifying_rules() -> list[_NodeRule]:
    """Return the rules for one walk over a body. A `Folder` cannot be shared between walks."""
    return [
        _NodeRule("whole-slice", whole_slice.remove, "Slice", "removed {} that kept everything"),
        _NodeRule(
            "index-slice", index_slice.to_gather, "Slice", "turned {} of one index into Gather"
        ),
        _NodeRule("unbind", unbind.to_gather, "SequenceAt", "turned {} into Gather"),
        _NodeRule(
            "masked-assignment", masked_assignment.select, "assignment", "turned {} into Where"
        ),
        _NodeRule("fold", Folder(), "node", "folded {} that measured shapes or changed nothing"),
    ]


# This rule runs after the collectors, as it would hide a write that `scatter` can take out whole.
_CLIPPED_WRITE = _NodeRule(
    "clipped-write", clipped_write.fix_shapes, "write", "gave {} a fixed shape"
)


def rewrite(model: ir.Model) -> list[Rewrite]:
    """Rewrite a model from `io.load` in place. `repair` must follow before ORT runs it."""
    records = list(sequence_map.expand(model))
    if not any(loop.loops(model.graph)):
        return []
    _complete_control_flow(model)
    for node, removed in remove_dead_code(model).items():
        detail = f"removed {count(removed, 'output')} that nothing read"
        records.append(note(node, "dead-state", detail))

    analysis = Analysis.of(model)
    records += _simplify_and_collect(model, analysis)
    for node in loop.loops(model.graph):
        records += _apply_node_rules(analysis, node, [_CLIPPED_WRITE])
    for node in loop.loops(model.graph):
        records += hoist_invariants(analysis, node)
        records += scan_axes.fold(analysis, node)
    remove_dead_code(model, analysis)
    records += _split_into_blocks(model, analysis, tensors=False)
    _give_each_loop_a_state(model, analysis)
    names.make_unique(model)
    return records


def rewrite_unfused(model: ir.Model) -> list[Rewrite]:
    """Apply the rules that help only a loop that ORT runs step by step.

    Call this after fusing, and before `repair`.
    """
    if not any(loop.loops(model.graph)):
        return []
    _complete_control_flow(model)
    analysis = Analysis.of(model)
    records = _hoist_products(model, analysis)
    return records + _split_into_blocks(model, analysis, tensors=True)


def hoist_input_products(model: ir.Model) -> list[Rewrite]:
    """Apply `input-product` alone, which is the first half of `rewrite_unfused`."""
    if not any(loop.loops(model.graph)):
        return []
    _complete_control_flow(model)
    return _hoist_products(model, Analysis.of(model))


def _complete_control_flow(model: ir.Model) -> None:
    """Give each Loop, Scan and If the inputs and outputs that it may omit, as the rules expect."""
    for node in ops.nodes(model.graph):
        if ops.op(node) == "If" or ops.has_plain_body(node):
            loop.complete(node)


def _simplify_and_collect(model: ir.Model, analysis: Analysis) -> list[Rewrite]:
    """Simplify the bodies and turn states into scan outputs, until no more states go."""
    records: list[Rewrite] = []
    attempts: list[Rewrite] = []
    for _ in range(_MAX_ROUNDS):
        for node in loop.loops(model.graph):
            records += invariant_state.capture(analysis, node)
        for node in loop.loops(model.graph):
            records += _apply_node_rules(analysis, node, _simplifying_rules())
        remove_dead_code(model, analysis)

        attempts = []
        for node in loop.loops(model.graph):
            attempts += _collect_states(analysis, node)
        if attempts:
            remove_dead_code(model, analysis)
        successes = [record for record in attempts if record.made]
        if not successes:
            break
        records += successes
        analysis = Analysis.of(model)  # This renews the caller's object in place.
    # Only the last round's refusals are final.
    return records + [record for record in attempts if not record.made]


def _apply_node_rules(
    analysis: Analysis, loop_node: ir.Node, rules: Sequence[_NodeRule]
) -> Iterator[Rewrite]:
    """Apply the first rule that fits to each node of a body, including those in If branches."""
    applied: collections.Counter[str] = collections.Counter()

    def walk(graph: ir.Graph) -> None:
        for node in list(graph):
            if ops.op(node) == "If":
                for branch in ops.branches(node):
                    walk(branch)
            if ops.is_loop(node):
                continue  # An inner loop gets a walk of its own.
            if not (node.inputs and ops.op(node) and ops.is_used(*node.outputs)):
                continue
            for rule in rules:
                with contextlib.suppress(ops.Unknown, OverflowError):
                    if rule.apply(analysis, node):
                        applied[rule.name] += 1
                        break

    walk(ops.body(loop_node))
    for rule in rules:
        if applied[rule.name]:
            detail = rule.template.format(count(applied[rule.name], rule.noun))
            yield note(loop_node, rule.name, detail)


def _collect_states(analysis: Analysis, loop_node: ir.Node) -> Iterator[Rewrite]:
    """Turn each state that only gathers results into a scan output, or record why it stays."""
    for k in range(ops.Ports(loop_node).state_count):
        for rule, collect in _COLLECTORS.items():
            # Editing a loop renews its outputs, so the state is looked up afresh.
            state = ops.Ports(loop_node).state(k)
            name = state.current.name
            try:
                detail = collect(analysis, loop_node, state)
            except (ops.Unknown, OverflowError) as reason:
                yield note(loop_node, rule, f"{name!r} stays a state: {reason}", made=False)
                break
            if detail is not None:
                yield note(loop_node, rule, f"{name!r}: {detail}")
                break


def _hoist_products(model: ir.Model, analysis: Analysis) -> list[Rewrite]:
    """Apply `input-product` to each loop, and remove what the bodies then leave unread."""
    records: list[Rewrite] = []
    touched: list[ir.Node] = []
    for node in loop.loops(model.graph):
        if loop_records := list(input_products.hoist(analysis, node)):
            records += loop_records
            touched.append(node)
    if touched:
        remove_dead_code(model, analysis)
        for node in touched:
            input_products.drop_unread_inputs(node)
        names.make_unique(model)
    return records


def _split_into_blocks(model: ir.Model, analysis: Analysis, *, tensors: bool) -> list[Rewrite]:
    """Apply `blocks` to outer loops first. The loops within one that is split stay as they are."""
    records: list[Rewrite] = []
    node_count = len(ops.nodes(model.graph))
    within_split_loops: set[ir.Node] = set()
    for node in reversed(list(loop.loops(model.graph))):
        if node in within_split_loops:
            continue
        if loop_records := list(blocks.split(analysis, node, tensors=tensors)):
            records += loop_records
            within_split_loops.update(ops.nodes_within(node))
    # An attempt that failed can leave dead nodes too, so the records do not tell whether to clean.
    if len(ops.nodes(model.graph)) != node_count:
        remove_dead_code(model, analysis)
        names.make_unique(model)
    return records


def _give_each_loop_a_state(model: ir.Model, analysis: Analysis) -> None:
    """Add an unused state to each Loop that has none left, as opsets before 11 require one."""
    for node in loop.loops(model.graph):
        if node.op_type == "Loop" and analysis.opsets[""] < 11 and not ops.Ports(node).state_count:
            initial = Builder.before(analysis, node).constant(0, np.float32)
            unused = loop.new_state(ir.DataType.FLOAT)
            loop.add_state(analysis, node, initial, unused, unused)
