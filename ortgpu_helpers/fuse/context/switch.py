"""Keeps the plain loop beside its fused node, behind an If, where some shapes may not fuse.

    Before:  y = EPContext(x, w)
    After:   y = If(Cast(Shape(Switch(x)))) { EPContext(x, w) } else { Loop(x, w) }

The *switch* is a second EPContext node. In each run it asks the fused node's plans whether they
take the shapes of its inputs. It answers by the length of its output, 1 for yes and 0 for no,
because ORT would wait for the GPU before it read a value.

`add_switches` takes a wrapped model, and changes it in place for one session. A switch is never
stored in a compiled model.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from ...graph import ops
from ...graph.edit import names
from .. import loop, survey
from ..backend import Backend, Lowered, choose
from ..ir.program import NotFusable
from ..outline import Outline
from . import stored
from .unwrap import inline

SOURCE = "OrtGpuHelpersSwitch"
"""The `source` attribute that marks an EPContext node as a switch."""

_MAX_INPUTS = 128  # inputs that are not constants. The provider declares this many host positions.

HOST_POSITIONS = range(1, 2 * _MAX_INPUTS, 2)
"""In standalone mode a switch takes these inputs in host memory, and the others in the GPU's.

It reads only shapes, so each value goes to a position that needs no copy.
"""

# ORT packs only the weights that lie close to a body, and unpacked ones can be 40 times slower. So
# on the host the plain loop gets copies of its weights. More than these bytes would be felt.
_MAX_COPIED_BYTES = 16 << 20

_MAX_BODY_NODES = 1000  # ORT would take long to open a larger body, which few runs may need.

ShapeSource = int | tuple[int, ...]
"""Where a shape comes from: a position among the inputs of a switch, or a constant's own shape."""


@dataclass(frozen=True)
class Switch:
    """What a session needs to know about the switch of one fused node."""

    sources: list[ShapeSource]
    """Where the switch finds the shape of each input of the fused node."""
    choice: ir.Node
    """The If."""
    plain: ir.Graph
    """The branch that holds the plain loop."""
    stored_names: dict[ir.Node, str]
    """The name that each loop of that branch has inside the fused node."""

    def loops(self) -> dict[str, str]:
        """Map each plain loop's present name to its stored one, or to "" if a repair added it."""
        loops = filter(ops.is_loop, self.plain.all_nodes())
        return {node.name or "": self.stored_names.get(node, "") for node in loops}


def add_switches(
    model: ir.Model,
    folder: Path | None,
    backend: Backend,
    ort_runs: Callable[[bytes], bool],
    *,
    on_gpu: bool,
    standalone: bool,
    measures: bool,
) -> dict[str, Switch]:
    """Give a switch to each fused node that may need one, and return them by that node's name.

    `folder` holds any side files. `ort_runs` says whether ORT can run a stored loop, and one that
    it cannot gets no switch. If the session `measures`, any shapes may be refused.

    A loop with a large body, or with large weights on the host, gets no switch either. A second
    session, which is opened only where it is needed, then stands for its plain form.
    """
    fused_nodes = [node for node in model.graph.all_nodes() if stored.is_ours(node)]
    name_counts = Counter(map(stored.name_of, fused_nodes))
    on_host = None
    if standalone:
        inputs = (value for node in fused_nodes for value in node.inputs if value is not None)
        on_host = set(filter(_is_on_host, inputs))
    switches = {}
    for node in fused_nodes:
        name, context = stored.name_of(node), stored.read_node(node, folder)
        tensors = [None if value is None else ops.fixed_tensor(value) for value in node.inputs]
        constants = {k: tensor for k, tensor in enumerate(tensors) if tensor is not None}
        if name_counts[name] > 1:  # A switch finds its fused node by name.
            continue
        if not 0 < len(node.inputs) - len(constants) <= _MAX_INPUTS:
            continue
        # In standalone mode all nodes but ours work on the host, so they need weights of their own.
        copies_weights = standalone or not on_gpu
        if copies_weights and sum(x.nbytes for x in constants.values()) > _MAX_COPIED_BYTES:
            continue
        remember = measures and not context.force
        outline = survey.declared(context.loop, remember=remember)
        if isinstance(outline, Outline):
            if outline.lowered.nodes > _MAX_BODY_NODES:
                continue
            if not remember and not _may_refuse(context, backend, set(constants), on_gpu):
                continue
        if not ort_runs(context.loop):
            continue
        loop_model = ir.from_proto(stored.model_of(name, context))
        plain = _plain_branch(model, node, loop_model, constants if copies_weights else {})
        switches[name] = _replace_by_if(node, plain, constants, on_host)
    if switches:
        names.make_unique(model)
    return switches


def _is_on_host(value: ir.Value) -> bool:
    """Return whether a value lies in host memory in standalone mode.

    That is so if one of ORT's nodes computes it, or if it is a graph's input that one reads.
    """
    producer = value.producer()
    nodes = value.consumers() if producer is None else [producer]
    return any(not stored.is_ours(node) for node in nodes)


def _may_refuse(
    context: stored.Context, backend: Backend, constants: Set[int], on_gpu: bool
) -> bool:
    """Return whether the estimates refuse some sampled sizes, or a run may prove unfit."""
    lowered = loop.parse(context.loop).declared
    assert isinstance(lowered, Lowered)
    samples = [*lowered.samples(), lowered.usual(1)]
    if not on_gpu:
        # On the CPU each size has a schedule of its own to work out, and only large sizes are
        # refused. So only the largest sample is tried.
        samples = samples[:1]
    try:
        for sizes in samples:
            choose(backend, lowered, sizes, constants, force=context.force)
    except NotFusable:
        return True
    return Outline.of(lowered).may_be_unfit


def _branch_with_copy(node: ir.Node, name: str) -> ir.Graph:
    """Return a graph that holds only a copy of a fused node, and returns that copy's outputs."""
    outputs = []
    for value in node.outputs:
        shape = None if value.shape is None else ir.Shape([None] * len(value.shape))
        outputs.append(ir.Value(name=f"{value.name} in a branch", type=value.type, shape=shape))
    attributes = node.attributes.values()
    copy = ir.Node(node.domain, node.op_type, node.inputs, attributes, outputs=outputs)
    return ir.Graph([], outputs, nodes=[copy], name=name)


def _plain_branch(
    model: ir.Model,
    node: ir.Node,
    loop_model: ir.Model,
    copied_weights: Mapping[int, ir.TensorProtocol],
) -> ir.Graph:
    """Return a branch that runs a fused node's loop on ORT's own kernels.

    `copied_weights` gives, by position, the inputs that become constants of the branch.
    """
    branch = _branch_with_copy(node, "step by step")
    (copy,) = branch
    for position, tensor in copied_weights.items():
        constant = ir.node("Constant", [], {"value": tensor})
        branch.insert_before(copy, constant)
        copy.replace_input_with(position, constant.outputs[0])
    inline(model, copy, loop_model)
    return branch


def _switch_inputs(
    node: ir.Node, constants: Mapping[int, ir.TensorProtocol], on_host: Set[ir.Value] | None
) -> tuple[list[ir.Value | None], list[ShapeSource]]:
    """Return the inputs of a fused node's switch, and the source of each of that node's shapes.

    `on_host` holds the values that lie in host memory. It is None except in standalone mode.
    """
    inputs: list[ir.Value | None] = []
    sources: list[ShapeSource] = []
    for position, value in enumerate(node.inputs):
        if position in constants:
            sources.append(tuple(constants[position].shape.numpy()))
            continue
        if on_host is not None and (len(inputs) in HOST_POSITIONS) != (value in on_host):
            inputs.append(None)  # Skip a position that is in the wrong memory for this value.
        sources.append(len(inputs))
        inputs.append(value)
    return inputs, sources


def _replace_by_if(
    node: ir.Node,
    plain: ir.Graph,
    constants: Mapping[int, ir.TensorProtocol],
    on_host: Set[ir.Value] | None,
) -> Switch:
    """Replace a fused node by a switch and an If, which chooses between that node and `plain`."""
    name = stored.name_of(node)
    inputs, sources = _switch_inputs(node, constants, on_host)
    attributes = {"source": SOURCE, "partition_name": name}
    switch = ir.node(node.op_type, inputs, attributes, domain=node.domain)
    (answer,) = switch.outputs
    answer.type, answer.shape = ir.TensorType(ir.DataType.UINT8), ir.Shape([None])
    length = ir.node("Shape", [answer])
    fuses = ir.node("Cast", length.outputs, {"to": ir.DataType.BOOL})
    branches = {"then_branch": _branch_with_copy(node, "fused"), "else_branch": plain}
    choice = ir.node(
        "If", fuses.outputs, branches, num_outputs=len(node.outputs), name=f"{name}/switch"
    )
    ops.home(node).insert_before(node, [switch, length, fuses, choice])
    for old, new in zip(node.outputs, choice.outputs, strict=True):
        ops.take_over(old, new)
    ops.discard(node)
    stored_names = {inner: inner.name or "" for inner in plain.all_nodes() if ops.is_loop(inner)}
    return Switch(sources, choice, plain, stored_names)
