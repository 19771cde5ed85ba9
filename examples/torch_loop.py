"""Saves a loop that is written in PyTorch as an ONNX Loop. generate.py shows its use."""

import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor

Step = Callable[..., Sequence[Tensor]]
Begin = Callable[..., tuple[Sequence[Tensor], Step]]


class _Once(torch.nn.Module):
    """What comes before the loop, and one step from states that are inputs of their own."""

    def __init__(self, net: torch.nn.Module, begin: Begin, count: int) -> None:
        super().__init__()
        self.net, self.begin, self.count = net, begin, count

    def forward(self, *args: Tensor) -> tuple[Tensor, ...]:
        first, step = self.begin(*args[: self.count])
        return *first, *step(*args[self.count :]), *args  # or the exporter drops unused inputs


@torch.no_grad()
def save_loop(net: torch.nn.Module, begin: Begin, inputs: dict[str, Tensor], path: Path) -> None:
    """`begin(*inputs)` returns the first states and `step`, which may use its variables.

    `step(i, *states)` returns whether to go on, then the next states. The last input is the most
    steps to take, and the model's output is the first state. Every axis may change its size.
    """
    first, step = begin(*inputs.values())
    _, *states = step(torch.tensor(0), *first)  # To trace the second step, with no empty cache.
    given = inputs | {"i": torch.tensor(1)} | {f"state{k}": x for k, x in enumerate(states)}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            _Once(net, begin, len(inputs)).eval(),
            tuple(given.values()),
            traced := f"{folder}/traced.onnx",
            input_names=list(given),
            dynamic_axes={name: list(range(x.dim())) for name, x in given.items()},
            opset_version=18,
            dynamo=False,
        )
        model = ir.load(traced)
        _close_loop(model.graph, len(inputs), len(states))
        ir.save(model, path, external_data=f"{path.name}.data")


def _close_loop(graph: ir.Graph, inputs: int, states: int) -> None:
    """Moves all that depends on `i` or on a state into a body. The rest runs once, before it."""
    i, *before = [graph.inputs.pop(inputs) for _ in range(1 + states)]
    first, after = graph.outputs[:states], graph.outputs[states : 2 * states + 1]
    changing, nodes = {i, *before}, []
    for node in graph:
        branches = [a.as_graph() for a in node.attributes.values() if a.type.name == "GRAPH"]
        inner = [x for branch in branches for n in branch.all_nodes() for x in n.inputs]
        if changing.intersection([*node.inputs, *inner]):
            changing.update(node.outputs)
            nodes.append(node)
    graph.outputs.clear()
    graph.remove(nodes)
    for value in changing - {i}:
        value.shape = None  # Those of the trace need not hold in other steps.
    going = ir.val("going", ir.DataType.BOOL, [])
    body = ir.Graph([i, going, *before], after, nodes=nodes, name="step")
    start = ir.node("Constant", [], {"value": ir.tensor(True)})
    operands = [graph.inputs[-1], start.outputs[0], *first]
    loop = ir.node("Loop", operands, {"body": body}, num_outputs=states, name="decode")
    graph.extend([start, loop])
    result = loop.outputs[0]
    result.name, result.type = "result", first[0].type
    result.shape = ir.Shape([None] * len(first[0].shape))
    graph.outputs.append(result)
