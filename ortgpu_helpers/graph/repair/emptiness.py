"""Takes a Scan, and gives the sizes that its guard must test for zero. See `empty_scan`.

ORT's Scan kernel crashes if a tensor that it transposes is empty. A *risk* is a size that makes
such a tensor empty when it is 0. For slices of shape [B, 16], the only risk is B.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int
from .. import ops
from ..analysis import Analysis
from ..edit.build import Builder
from ..facts import Fact


@dataclass
class Risks:
    """The ways in which the slices and pieces that a Scan transposes could be empty."""

    sizes: dict[Int, ir.Value] = field(default_factory=dict)
    """Each risk that can be computed before the Scan, with the tensor that holds it."""
    incomplete: bool = False
    """Whether there may be other risks, as where an operator has no shape rule."""
    data_dependent: set[ir.Value] = field(default_factory=set)
    """The pieces with a size that the data choose, as NonZero's result has."""


def find_risks(build: Builder, scan: ir.Node) -> Risks:
    """Return a Scan's risks. `build` must add its nodes before the Scan."""
    analysis, ports, layout = build.analysis, ops.Ports(scan), ops.ScanLayout.of(scan)
    body_values, axes = [*ports.slices, *ports.pieces], [*layout.input_axes, *layout.output_axes]
    # All pieces have the first one's shape, so sizes are taken in iteration 0.
    first_iteration = dict.fromkeys(sym.symbols(analysis.loops[scan].counter), 0)
    risks = Risks()
    for value, axis in zip(body_values, axes, strict=True):
        if axis == 0:
            continue
        shape = analysis[value].shape
        if shape is None:
            risks.incomplete = True
        for size in shape or ():
            for risk in _causes_of_zero(
                analysis, sym.substitute(size, first_iteration), ports.body
            ):
                _add_risk(build, risks, risk, value, ports.body)
    return risks


def _add_risk(build: Builder, risks: Risks, risk: Int, value: ir.Value, body: ir.Graph) -> None:
    """Record one size that would make `value` empty, in the way that it can be dealt with."""
    analysis = build.analysis
    body_symbols = {x for x in sym.symbols(risk) if analysis.varies(sym.of(x), body)}
    if not body_symbols:
        try:
            risks.sizes[risk] = build.size(risk)
        except ops.Unknown:
            risks.incomplete = True
    elif not body_symbols <= analysis.opaque:
        risks.data_dependent.add(value)
    elif value not in risks.data_dependent:
        risks.incomplete = True


def _causes_of_zero(analysis: Analysis, size: Int, body: ir.Graph) -> list[Int]:
    """Return expressions of which at least one is 0 whenever `size` is.

    A broadcast is split into its operands, and a size that an If of the body chooses into what the
    two branches give. Whatever is proved positive is left out.
    """
    causes: list[Int] = []
    seen: set[Int] = set()
    pending = sym.broadcast_parts(size)
    for part in pending:  # This also visits the parts that it appends.
        if part in seen or sym.le(1, part):
            continue
        seen.add(part)
        if part in analysis.choices and analysis.varies(part, body):
            for alternative in analysis.choices[part]:
                pending += sym.broadcast_parts(alternative)
        else:
            causes.append(part)
    return causes


def prove_skippable(
    analysis: Analysis, scan: ir.Node, risks: Risks
) -> list[tuple[Int, Int]] | None:
    """Prove that a Scan need not run when a risk is 0, because all its results are then empty.

    Returns None if there is no proof. Otherwise returns the pairs of sizes that the proof takes to
    be equal because the model's inputs give them one name. The guard has to check those.
    """
    ports = ops.Ports(scan)
    results = [analysis[piece] for piece in ports.pieces]
    for state in ports.states:
        if ops.source(state.result) is not state.current:
            results.append(analysis[state.initial])
    result_sizes = [size for result in results for size in result.shape or ()]
    if risks.incomplete:
        return None
    if risks.sizes and any(analysis.varies(size, ports.body) for size in result_sizes):
        return None
    if _all_become_empty(results, risks.sizes, {}):
        return []

    same_name = _first_size_of_each_name(analysis, scan)
    if not _all_become_empty(results, risks.sizes, same_name):
        return None
    involved = [x for size in result_sizes for x in _causes_of_zero(analysis, size, ports.body)]
    involved += risks.sizes
    return [(x, same_name[x]) for x in dict.fromkeys(involved) if same_name.get(x, x) != x]


def _first_size_of_each_name(analysis: Analysis, scan: ir.Node) -> dict[Int, Int]:
    """Return, for each named size of the model's inputs, the first size that has the same name."""
    *_, main = analysis.enclosing(scan.graph)
    first_by_name: dict[str, Int] = {}
    same_name: dict[Int, Int] = {}
    for value in main.inputs:
        for size in analysis[value].shape or ():
            if name := analysis.label(size):
                same_name[size] = first_by_name.setdefault(name, size)
    return same_name


def _all_become_empty(
    results: list[Fact], risks: Collection[Int], same_name: dict[Int, Int]
) -> bool:
    """Return whether every result is empty when any one risk is 0, given the sizes that match."""
    for result in results:
        parts = [part for size in result.shape or () for part in sym.broadcast_parts(size)]
        sizes = {same_name.get(part, part) for part in parts}
        if 0 not in sizes and not all(same_name.get(risk, risk) in sizes for risk in risks):
            return False
    return True


def may_be_empty(analysis: Analysis, value: ir.Value) -> bool:
    """Return whether a value is a tensor, not a constant, that is not proved to have elements."""
    fact = analysis[value]
    if fact.sequence or ops.is_constant(value) or not isinstance(value.type, ir.TensorType | None):
        return False
    return fact.shape is None or not all(sym.le(1, size) for size in fact.shape)
