"""A fused loop as a node of an ORT session."""

from collections.abc import Iterator
from math import prod

import onnx

from ..fuse import aot, runtime
from ..fuse.context import stored
from .capi import api, values
from .capi.native import Struct, slot
from .fallback import Stepwise
from .provider_base import ProviderBase
from .state import Outcome


def _loops(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        if node.op_type in ("Loop", "Scan") and node.domain in ("", "ai.onnx"):
            yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _loops(attribute.g)


def _positions(side: str, node: int, fused: int) -> list[int | None]:
    """ORT drops and reorders a fused node's values, so they are found again by name."""
    kept = {name: at for at, name in enumerate(values.names_of(f"Node_Get{side}", fused))}
    return [kept.get(name) for name in values.names_of(f"Node_Get{side}", node)]


class FusedNode(Struct):
    layout = "OrtNodeComputeInfo"

    def __init__(
        self, provider: ProviderBase, name: str, context: stored.Context, node: int, fused: int
    ) -> None:
        model = stored.model_of(name, context)
        self._inputs = [at for at in _positions("Inputs", node, fused) if at is not None]
        self._outputs = _positions("Outputs", node, fused)
        self._types = [value.type.tensor_type.elem_type for value in model.graph.output]
        self._check_signature(name, node, model.graph)
        self._provider, self.counts = provider, provider.counts
        self._stepwise = Stepwise(context.loop, provider.target)
        self._gpu, self._loop = provider.target.gpu, None
        if self._gpu:
            self._gpu.preload(aot.matching(context.binaries, self._gpu.limits.arch))
            force = context.force or provider.state.loops == "fused"
            self._loop = runtime.FusedLoop(context.loop, self._gpu, force)
        self._outcomes = [Outcome(n.name, n.op_type, "fused", "") for n in _loops(model.graph)]
        self._where = f"{self._outcomes[0].op_type if self._outcomes else 'node'} {name!r}"
        self._report(None if self._gpu else "the cpu device runs no kernels")
        provider.state.outcomes.update({outcome.name: outcome for outcome in self._outcomes})
        super().__init__(ReleaseState=0)

    def _check_signature(self, name: str, node: int, graph: onnx.GraphProto) -> None:
        """The kernel trusts these types, and the checksum does not cover the node around it."""
        for side, declared in ("Inputs", graph.input), ("Outputs", graph.output):
            found = [
                values.read_type(api.get("GetValueInfoTypeInfo", value)) if value else None
                for value in api.get_list(f"Node_Get{side}", node)
            ]
            wanted = [value.type.tensor_type.elem_type for value in declared]
            if found != wanted:
                raise stored.ContextError(
                    f"EPContext {name!r}: the node's {side.lower()} do not match its context"
                )

    def _report(self, unfit: str | None) -> None:
        for index, outcome in enumerate(self._outcomes):
            if unfit is None:
                outcome.path = "fused"
                outcome.reason = f"inside {self._where}" if index else "one kernel runs every step"
                outcome.scope = self._loop.scope if self._loop else None
            else:
                outcome.path, outcome.scope = "declined", None
                outcome.reason = f"runs step by step on {self._stepwise.provider}: {unfit}"

    @slot("CreateState")
    def create_state(self, _context: int, out: int) -> None:
        api.put(out, 0)

    @slot("Compute")
    def compute(self, _state: int, context: int) -> None:
        inputs = [
            values.tensor(api.get("KernelContext_GetInput", context, i)) for i in self._inputs
        ]
        stream, provider = values.stream_of(context), self._provider
        unused = []  # room for the outputs that nothing reads

        def output(index: int, shape: tuple[int, ...]) -> int:
            at = self._outputs[index]
            if at is not None and (made := values.output_of(context, at, shape)):
                return made.address
            if self._gpu is None:
                return 0
            nbytes = values.dtype_of(self._types[index]).itemsize * prod(shape)
            unused.append(self._gpu.allocate(nbytes, stream))
            return unused[-1].ptr

        with provider.working(stream), provider.target.device.trace(self._where):
            if self._loop:
                tensors = [runtime.DeviceArray(tensor.address, tensor.shape) for tensor in inputs]
                try:
                    self._loop.run(tensors, output, stream, provider.should_stop)
                    return self._report(None)
                except runtime.NotFusable as unfit:
                    if provider.state.loops == "fused":
                        raise ValueError(f"{self._where} cannot be fused: {unfit}") from None
                    self._report(str(unfit))
                except InterruptedError:
                    raise InterruptedError(
                        f"{self._where}: exiting due to terminate flag being set to true"
                    ) from None
                except (ValueError, IndexError) as error:
                    raise ValueError(f"{self._where}: {error}") from error
            served = provider.runs_served()
            self._stepwise.run(inputs, output, stream, served[0] if len(served) == 1 else None)
        return None
