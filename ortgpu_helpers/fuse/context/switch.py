"""Keeps a loop beside its fused node, behind an If, where some shapes may not be fused.

A switch node asks the fused node's own plans, and answers by the length of its output, 1 or 0: ORT
would wait for the GPU before it read a value. All this is for one session, and is never stored.
"""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from ...graph import ops
from ...graph.edit import names
from .. import loop
from ..backend import Backend, choose
from ..ir.program import NotFusable
from ..runtime.loaded import may_be_unfit
from . import stored
from .unwrap import inline

SOURCE = "OrtGpuHelpersSwitch"  # the `source` of its EPContext node
MOST_INPUTS = 128  # that are not constants
# ORT packs only weights that lie close to a body, and a small batch then takes as little as half
# the time. So on the CPU the plain loop has its own, up to this many bytes.
_COPIED_BYTES = 16 << 20
_MOST_NODES = 1000  # ORT would take long to open a larger body, which few runs may need.


@dataclass(frozen=True)
class Switch:
    fixed: list[tuple[int, ...] | None]
    """For each input of the fused node: a constant's shape, or None if the switch gets it."""
    plain: ir.Graph
    names: dict[ir.Node, str]
    """The loops in that branch, each with its name in the fused node."""

    def loops(self) -> dict[str, str]:
        """By their names now. A copy that a repair has made has no name in the fused node."""
        found = filter(ops.is_loop, self.plain.all_nodes())
        return {node.name or "": self.names.get(node, "") for node in found}


def add_switches(
    model: ir.Model, folder: Path | None, backend: Backend, *, on_gpu: bool, own_weights: bool
) -> dict[str, Switch]:
    """By the fused node's name. Both branches share large weights, unless `own_weights`."""
    nodes = [node for node in model.graph.all_nodes() if stored.is_ours(node)]
    repeats, made = Counter(map(stored.name_of, nodes)), {}
    for node in nodes:
        name, context = stored.name_of(node), stored.read_node(node, folder)
        tensors = [ops.fixed_tensor(value) if value else None for value in node.inputs]
        constants = {k for k, tensor in enumerate(tensors) if tensor is not None}
        if repeats[name] > 1 or not 0 < len(tensors) - len(constants) <= MOST_INPUTS:
            continue
        if _may_refuse(context, backend, constants, on_gpu):
            inner = ir.from_proto(stored.model_of(name, context))
            nbytes = sum(tensor.nbytes for tensor in tensors if tensor is not None)
            copies = own_weights or (not on_gpu and nbytes <= _COPIED_BYTES)
            made[name] = _branch(model, node, inner, tensors, copies)
    if made:
        names.make_unique(model)
    return made


def _may_refuse(
    context: stored.Context, backend: Backend, constants: Set[int], on_gpu: bool
) -> bool:
    lowered = loop.parse(context.loop).declared
    if lowered is None or isinstance(lowered, NotFusable):
        return True
    if lowered.nodes > _MOST_NODES:
        return False
    # On the CPU each size has its own schedule to work out, and only large ones are refused.
    samples = [*lowered.samples(), lowered.usual(1)][: None if on_gpu else 1]
    try:
        for sizes in samples:
            choose(backend, lowered, sizes, constants, force=context.force)
    except NotFusable:
        return True
    return may_be_unfit(lowered.program)


def _branch(
    model: ir.Model,
    node: ir.Node,
    inner: ir.Model,
    tensors: list[ir.TensorProtocol | None],
    own_weights: bool,
) -> Switch:
    graph, name, inputs = ops.home(node), stored.name_of(node), list(node.inputs)
    fused, spare = (
        ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs)
        for outputs in ([_like(value) for value in node.outputs] for _ in range(2))
    )
    then = ir.Graph([], fused.outputs, nodes=[fused], name="fused")
    plain = ir.Graph([], spare.outputs, nodes=[spare], name="step by step")
    for k, tensor in enumerate(tensors):
        if own_weights and tensor is not None:
            plain.insert_before(spare, copy := ir.node("Constant", [], {"value": tensor}))
            spare.replace_input_with(k, copy.outputs[0])
    inline(model, spare, inner)
    varying = [value for value, tensor in zip(inputs, tensors, strict=True) if tensor is None]
    attributes = {"source": SOURCE, "partition_name": name}
    switch = ir.node(node.op_type, varying, attributes, domain=node.domain)
    (answer,) = switch.outputs
    answer.type, answer.shape = ir.TensorType(ir.DataType.UINT8), ir.Shape([None])
    length = ir.node("Shape", [answer])
    fuses = ir.node("Cast", length.outputs, {"to": ir.DataType.BOOL})
    branches = {"then_branch": then, "else_branch": plain}
    choice = ir.node("If", fuses.outputs, branches, num_outputs=len(node.outputs))
    graph.insert_before(node, [switch, length, fuses, choice])
    for old, new in zip(node.outputs, choice.outputs, strict=True):
        ops.take_over(old, new)
    ops.discard(node)
    fixed = [None if tensor is None else tuple(tensor.shape.numpy()) for tensor in tensors]
    return Switch(fixed, plain, {n: n.name or "" for n in plain.all_nodes() if ops.is_loop(n)})


def _like(value: ir.Value) -> ir.Value:
    shape = None if value.shape is None else ir.Shape([None] * len(value.shape))
    return ir.Value(name=f"{value.name} in a branch", type=value.type, shape=shape)
