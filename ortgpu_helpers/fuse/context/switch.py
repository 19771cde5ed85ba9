"""Keeps a loop beside its fused node, behind an If, where some shapes may not be fused.

A switch node asks the fused node's own plans, and answers by the length of its output, 1 or 0: ORT
would wait for the GPU before it read a value. All this is for one session, and is never stored.
"""

from collections import Counter
from collections.abc import Callable, Set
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
HOST_POSITIONS = range(1, 2 * MOST_INPUTS, 2)
"""In standalone mode a switch takes these inputs in host memory, and the others in the GPU's.

It reads only shapes, so each value goes to a position that needs no copy.
"""
# ORT packs only weights that lie close to a body, and a small batch then takes as little as half
# the time. So on the CPU the plain loop has its own, up to this many bytes.
_COPIED_BYTES = 16 << 20
_MOST_NODES = 1000  # ORT would take long to open a larger body, which few runs may need.

ShapeSource = int | tuple[int, ...]
"""A position among the inputs of a switch, or the shape of a constant."""


@dataclass(frozen=True)
class Switch:
    sources: list[ShapeSource]
    """For each input of the fused node."""
    choice: ir.Node
    """The If."""
    plain: ir.Graph
    names: dict[ir.Node, str]
    """The loops in that branch, each with its name in the fused node."""

    def loops(self) -> dict[str, str]:
        """By their names now. A copy that a repair has made has no name in the fused node."""
        found = filter(ops.is_loop, self.plain.all_nodes())
        return {node.name or "": self.names.get(node, "") for node in found}


def add_switches(
    model: ir.Model,
    folder: Path | None,
    backend: Backend,
    ort_runs: Callable[[bytes], bool],
    *,
    on_gpu: bool,
    standalone: bool,
) -> dict[str, Switch]:
    """By the fused node's name. A stored loop gets none unless `ort_runs` it.

    In standalone mode every node but ours works on the host, so the plain loop has its own weights.
    """
    nodes = [node for node in model.graph.all_nodes() if stored.is_ours(node)]
    repeats, made = Counter(map(stored.name_of, nodes)), {}
    inputs = (value for node in nodes for value in node.inputs if value is not None)
    on_host = set(filter(_is_on_host, inputs)) if standalone else None
    for node in nodes:
        name, context = stored.name_of(node), stored.read_node(node, folder)
        tensors = [ops.fixed_tensor(value) if value else None for value in node.inputs]
        constants = {k for k, tensor in enumerate(tensors) if tensor is not None}
        if repeats[name] > 1 or not 0 < len(tensors) - len(constants) <= MOST_INPUTS:
            continue
        if _may_refuse(context, backend, constants, on_gpu) and ort_runs(context.loop):
            inner = ir.from_proto(stored.model_of(name, context))
            nbytes = sum(tensor.nbytes for tensor in tensors if tensor is not None)
            copies = standalone or (not on_gpu and nbytes <= _COPIED_BYTES)
            made[name] = _branch(model, node, inner, tensors, copies, on_host)
    if made:
        names.make_unique(model)
    return made


def _is_on_host(value: ir.Value) -> bool:
    """In standalone mode. ORT puts a graph's input on the host if any reader wants it there."""
    producer = value.producer()
    nodes = value.consumers() if producer is None else [producer]
    return any(not stored.is_ours(node) for node in nodes)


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
    on_host: Set[ir.Value] | None,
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
    sources: list[ShapeSource] = []
    varying: list[ir.Value | None] = []
    for value, tensor in zip(inputs, tensors, strict=True):
        if tensor is None:
            if on_host is not None and (len(varying) in HOST_POSITIONS) != (value in on_host):
                varying.append(None)
            sources.append(len(varying))
            varying.append(value)
        else:
            sources.append(tuple(tensor.shape.numpy()))
    attributes = {"source": SOURCE, "partition_name": name}
    switch = ir.node(node.op_type, varying, attributes, domain=node.domain)
    (answer,) = switch.outputs
    answer.type, answer.shape = ir.TensorType(ir.DataType.UINT8), ir.Shape([None])
    length = ir.node("Shape", [answer])
    fuses = ir.node("Cast", length.outputs, {"to": ir.DataType.BOOL})
    branches = {"then_branch": then, "else_branch": plain}
    choice = ir.node(
        "If", fuses.outputs, branches, num_outputs=len(node.outputs), name=f"{name}/switch"
    )
    graph.insert_before(node, [switch, length, fuses, choice])
    for old, new in zip(node.outputs, choice.outputs, strict=True):
        ops.take_over(old, new)
    ops.discard(node)
    loop_names = {n: n.name or "" for n in plain.all_nodes() if ops.is_loop(n)}
    return Switch(sources, choice, plain, loop_names)


def _like(value: ir.Value) -> ir.Value:
    shape = None if value.shape is None else ir.Shape([None] * len(value.shape))
    return ir.Value(name=f"{value.name} in a branch", type=value.type, shape=shape)
