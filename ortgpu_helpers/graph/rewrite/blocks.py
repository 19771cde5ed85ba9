"""A loop whose appends are conditional or ragged runs in blocks, each from a short list or tensor.

No scan output can hold such pieces. So a new Loop round it runs it for a block of iterations, sets
aside what that added, and leaves only the last few pieces, for the body to read.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from ... import symbolic as sym
from .. import ops
from ..analysis import Analysis
from ..edit import loop
from ..edit.build import END, Builder, new_value
from ..facts import Fact
from ..records import Rewrite, count, note
from . import chain, concat
from .list import tracer_of

BLOCK = 32
"""Iterations. ORT still copies the list of blocks at each addition, which is rare."""

_BODY = "block_of_iterations"
_FURTHEST = 16  # How many pieces back a body may read in a list.
_LISTED = [t for t in ir.DataType if ir.DataType.FLOAT <= t <= ir.DataType.UINT64]


@dataclass(frozen=True)
class _Appended:
    """A state that is only added to at its end, and read only there."""

    dtype: ir.DataType
    axis: int
    reach: int
    new_axis: int | None = None
    """How a list is joined; `None` for a tensor."""
    readers: list[ir.Node] = field(default_factory=list)
    """Those that measure a list or join it."""


def split(analysis: Analysis, node: ir.Node, *, tensors: bool) -> Iterator[Rewrite]:
    """Without `tensors`, only a loop that carries a list is split: another may yet be fused."""
    if node.op_type != "Loop" or analysis.opsets[""] < 13 or ops.body(node).name == _BODY:
        return
    ports, (counter,) = ops.Ports(node), sym.symbols(analysis.loops[node].counter)
    if counter.below is not None and sym.le(counter.below, 4 * BLOCK):
        return
    if not tensors and not any(analysis[x].sequence for x in ports.initials):
        return
    with contextlib.suppress(ops.Unknown):
        found = {
            k: g for k, state in enumerate(ports.states) if (g := _growth(analysis, node, state))
        }
        if found and all(analysis[x].dtype in _LISTED for x in ports.pieces):
            _split(analysis, node, found)
            what = count(len(found), "state")
            yield note(node, "blocks", f"it runs in blocks of {BLOCK}, which keep {what} short")


def _growth(analysis: Analysis, node: ir.Node, state: ops.Carried) -> _Appended | None:
    """`None` for a state that does not grow. `Unknown` if it does, and has to be kept whole."""
    is_list, dtype = analysis[state.initial].sequence, analysis[state.initial].dtype
    tracer = tracer_of(analysis) if is_list else concat.tracer_of(analysis, state)
    run, start = tracer.body(node, state), ops.source(state.initial)
    if run is None or not run.links:
        return None
    readers, pieces = tracer.readers(list(tracer.values)), list(chain.pieces(run.links))
    continues = start.is_graph_input() and analysis.owner(start.graph) is not None
    if dtype is None or dtype not in _LISTED or continues or any(slot for _, slot in readers):
        raise ops.Unknown("it is not this loop's own")
    if is_list:
        if any(x for piece in pieces for x in piece.node.inputs[2:]):
            raise ops.Unknown("its pieces go at an index")
        return _list_growth(analysis, state, dtype, [reader for reader, _ in readers])
    (axis, front), *others = {piece.where for piece in pieces}
    indices = (analysis[x.inputs[1]].scalar for x, _ in readers if ops.op(x) == "Gather")
    if (
        others
        or front
        or analysis[state.final].shape is None
        or not all(isinstance(x, int) for x in indices)
    ):
        raise ops.Unknown("it is not added to and read at its end")
    reach = (concat.reach_of(analysis, node, reader, axis) for reader, _ in readers)
    return _Appended(dtype, axis, max(reach, default=0))


def _list_growth(
    analysis: Analysis, state: ops.Carried, dtype: ir.DataType, readers: list[ir.Node]
) -> _Appended:
    later, reach, joins = [state.final], 0, set()
    for value in later:
        if value.is_graph_output():
            raise ops.Unknown("the list itself is an output")
        for reader in value.consumers():
            if ops.op(reader) in ("Identity", "SequenceInsert") and not any(reader.inputs[2:]):
                later.append(reader.outputs[0])
            else:
                readers.append(reader)
    for reader in readers:
        index = analysis[reader.inputs[-1]].scalar
        if ops.op(reader) == "SequenceAt" and isinstance(index, int) and -_FURTHEST <= index < 0:
            reach = max(reach, -index)
        elif ops.op(reader) == "ConcatFromSequence" and reader.graph is state.final.graph:
            joins.add((ops.attribute(reader, "axis"), ops.attribute(reader, "new_axis", 0)))
        elif ops.op(reader) != "SequenceLength":
            raise ops.Unknown(f"it is read by {reader.op_type}")
    if len(joins) != 1:
        raise ops.Unknown("it is not joined in one way")
    ((axis, new_axis),) = joins
    return _Appended(
        dtype, axis, reach, new_axis, [x for x in readers if x.op_type != "SequenceAt"]
    )


def _scalar(build: Builder, value: ir.Value) -> ir.Value:
    flat = build.analysis[value].shape == ()
    return value if flat else build.op("Reshape", value, build.constant([]))


class _Outer:
    """The new Loop, just after the old one. All its outputs are states."""

    def __init__(self, analysis: Analysis, node: ir.Node) -> None:
        self.analysis, self.body = analysis, ir.Graph([], [], nodes=[], name=_BODY)
        name = f"{node.name} (blocks)"
        self.node = ir.node("Loop", [None, None], {"body": self.body}, num_outputs=0, name=name)
        ops.home(node).insert_after(node, self.node)
        analysis.adopt(self.node)
        self.before = Builder.before(analysis, self.node)
        self.after = Builder.after(analysis, self.node)
        self.inside = Builder.at_end(analysis, self.body)
        self.number, _ = (self._input(Fact(t, ())) for t in (ir.DataType.INT64, ir.DataType.BOOL))

    def _input(self, fact: Fact) -> ir.Value:
        self.body.inputs.append(value := new_value())
        self.analysis.facts[value] = fact
        return value if fact.sequence or fact.shape is None else loop.declare(value, fact)

    def carry(self, initial: ir.Value) -> tuple[ir.Value, ir.Value]:
        """A new state's value in the body, and after the loop."""
        fact = Fact(self.analysis[initial].dtype, sequence=self.analysis[initial].sequence)
        self.node.resize_inputs(len(self.node.inputs) + 1)
        self.node.replace_input_with(len(self.node.inputs) - 1, initial)
        self.analysis.facts[final := loop.add_output(self.node)] = fact
        return self._input(fact), final

    def shelf(self, dtype: ir.DataType | None) -> tuple[ir.Value, ir.Value]:
        """A list of what each block added."""
        return self.carry(self.before.op("SequenceEmpty", dtype=dtype))


def _split(analysis: Analysis, node: ir.Node, found: dict[int, _Appended]) -> None:
    ports, outer = ops.Ports(node), _Outer(analysis, node)
    before, inside, after = outer.before, outer.inside, outer.after
    limit, go = (x and _scalar(before, x) for x in ports.controls)
    start, steps = inside.op("Mul", outer.number, inside.constant(BLOCK)), inside.constant(BLOCK)
    left = limit and inside.op("Sub", limit, start)
    counter = ports.body.inputs[0]
    first = Builder(analysis, ports.body, ports.body[0], None)
    loop.wrap(analysis, counter, counter.uses(), first.op("Add", counter, start))
    goes_on = _scalar(Builder.at_end(analysis, ports.body), ports.body.outputs[0])
    going = go or before.constant(True, bool)
    loop.add_state(analysis, node, going, loop.new_state(ir.DataType.BOOL), goes_on)

    currents, shelves = [], {}
    for state in ports.states:
        current, final = outer.carry(state.initial)
        currents.append(current)
        loop.replace(analysis, state.final, final)
    for k, growth in found.items():
        shelves[k] = _shelve(outer, growth, outer.node.outputs[k], ports.body)
    stacks = [outer.shelf(analysis[piece].dtype) for piece in ports.pieces]
    for stack, (_, final) in zip(ports.stacks, stacks, strict=True):
        loop.replace(analysis, stack, after.op("ConcatFromSequence", final, axis=0))

    going = inside.op("And", currents[-1], currents[-1])  # A condition cannot also be a state.
    count = inside.op("Min", left, steps) if left else steps
    for index, value in enumerate([count, going, *currents]):
        node.replace_input_with(index, value)
    ops.home(node).remove(node)
    outer.body.append(node)
    results, others = [state.final for state in ports.states], []
    for k, growth in found.items():
        results[k], *shelved = _set_aside(inside, growth, results[k], *shelves[k])
        others += shelved
    pairs = zip(stacks, ports.stacks, strict=True)
    others += [inside.op("SequenceInsert", shelf, stack) for (shelf, _), stack in pairs]
    more = inside.op("And", results[-1], inside.op("Greater", left, steps) if left else results[-1])
    outer.body.outputs.extend([more, *results, *others])


def _shelve(outer: _Outer, growth: _Appended, rest: ir.Value, body: ir.Graph) -> list[ir.Value]:
    """Have a state's readers see what was set aside too. Returns the states that hold that."""
    analysis, (shelf, full) = outer.analysis, outer.shelf(growth.dtype)
    if growth.new_axis is None:
        readers, whole = rest.uses(), outer.after.op("SequenceInsert", full, rest)
        loop.wrap(
            analysis, rest, readers, outer.after.op("ConcatFromSequence", whole, axis=growth.axis)
        )
        return [shelf]
    aside, total = outer.carry(outer.before.constant(0))
    for reader in growth.readers:
        build, old = Builder.after(analysis, reader), reader.outputs[0]
        if reader.op_type == "SequenceLength":
            number = aside if body in analysis.enclosing(reader.graph) else total
            loop.wrap(analysis, old, old.uses(), build.op("Add", old, number))
        elif reader.inputs[0] is not None:
            _, whole, _ = _set_aside(build, replace(growth, reach=0), reader.inputs[0], full, total)
            loop.replace(analysis, old, build.op("ConcatFromSequence", whole, axis=growth.axis))
    return [shelf, aside]


def _set_aside(
    build: Builder,
    growth: _Appended,
    value: ir.Value,
    shelf: ir.Value,
    number: ir.Value | None = None,
) -> list[ir.Value]:
    """What stays of a state; its shelf, with the rest on it; and for a list, how many that is."""
    analysis, reach = build.analysis, growth.reach
    if number is None:
        old = build.slice(value, growth.axis, 0, -reach) if reach else value
        kept = build.slice(value, growth.axis, -reach, END if reach else 0)
        return [kept, build.op("SequenceInsert", shelf, old)]
    extra = build.op("Sub", build.op("SequenceLength", value), build.constant(reach))
    choice, *graphs = loop.choose(
        build, build.op("Greater", extra, build.constant(0)), "some", "none"
    )
    some, none = (Builder.at_end(analysis, graph) for graph in graphs)
    last, rest = [some.op("SequenceAt", value, some.constant(k)) for k in range(-reach, 0)], value
    for _ in last:
        rest = some.op("SequenceErase", rest)
    joined = some.op("ConcatFromSequence", rest, axis=growth.axis, new_axis=growth.new_axis)
    kept = (
        some.op("SequenceConstruct", *last)
        if last
        else some.op("SequenceEmpty", dtype=growth.dtype)
    )
    some.graph.outputs.extend(
        [kept, some.op("SequenceInsert", shelf, joined), some.op("Add", number, extra)]
    )
    blank = none.cast(none.constant(0), growth.dtype)
    for same in value, shelf:  # Identity would copy each piece.
        none.graph.outputs.append(none.op("SequenceErase", none.op("SequenceInsert", same, blank)))
    none.graph.outputs.append(none.op("Identity", number))
    return [loop.add_output(choice) for _ in range(3)]
