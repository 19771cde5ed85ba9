"""A fused loop as a node of an ORT session."""

import weakref
from collections.abc import Iterator
from contextlib import closing
from ctypes import addressof, c_bool, c_size_t
from math import prod

import onnx

from ..fuse import aot, runtime
from ..fuse.backends import backend_for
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


def _constants(node: int) -> set[int]:
    return {
        k
        for k, value in enumerate(api.get_list("Node_GetInputs", node))
        if api.get("ValueInfo_IsConstantInitializer", value, kind=c_bool)
    }


class _Scratch:
    """Memory of the session's own allocator, so that its limit holds and ORT can reuse it."""

    def __init__(self, provider: ProviderBase, context: int, stream: int, nbytes: int) -> None:
        self.ptr = api.get(
            "KernelContext_GetScratchBuffer", context, provider.scratch_place, nbytes
        )
        allocator = api.get("KernelContext_GetAllocator", context, provider.scratch_place)
        self.free = weakref.finalize(self, self._free, provider, stream, allocator, self.ptr)

    @staticmethod
    def _free(provider: ProviderBase, stream: int, allocator: int, address: int) -> None:
        with provider.working(stream):  # The allocator must know of the work queued so far.
            pass
        api.call("AllocatorFree", allocator, address)
        api.value("ReleaseAllocator", allocator)


class _Call:
    """One run of the node, as a `runtime.Host`."""

    def __init__(
        self, provider: ProviderBase, context: int, outputs: list[int | None], types: list[int]
    ) -> None:
        self._provider, self._context, self._outputs, self._types = (
            provider,
            context,
            outputs,
            types,
        )
        self._pool = (c_size_t * 2)(api.address_of("KernelContext_ParallelFor"), context)
        self.stream = values.stream_of(context) if provider.target.gpu else addressof(self._pool)
        self._unused: list[_Scratch] = []  # room for the outputs that nothing reads
        self._frees: list[weakref.finalize[..., _Scratch]] = []

    def output(self, number: int, shape: tuple[int, ...]) -> int:
        at = self._outputs[number]
        if at is not None and (made := values.output_of(self._context, at, shape)):
            return made.address
        nbytes = values.dtype_of(self._types[number]).itemsize * prod(shape)
        self._unused.append(self.scratch(nbytes or 1))
        return self._unused[-1].ptr

    def scratch(self, nbytes: int) -> _Scratch:
        made = _Scratch(self._provider, self._context, self.stream, nbytes)
        self._frees = [*(free for free in self._frees if free.alive), made.free]
        return made

    def should_stop(self) -> bool:
        return self._provider.should_stop()

    def close(self) -> None:
        """An error's traceback must not keep ORT's memory."""
        for free in self._frees:
            free()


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
        self._stepwise = Stepwise(context.loop, provider.target, provider.state)
        device, self._loop = provider.target.device, None
        if gpu := provider.target.gpu:
            gpu.preload(aot.matching(context.binaries, gpu.limits.arch))
        if not isinstance(backend := backend_for(device, provider.state.threads), str):
            force = context.force or provider.state.loops == "fused"
            self._loop = runtime.FusedLoop(context.loop, device, backend, force, _constants(node))
        self._outcomes = [Outcome(n.name, n.op_type, "fused", "") for n in _loops(model.graph)]
        self._where = f"{self._outcomes[0].op_type if self._outcomes else 'node'} {name!r}"
        self._report(backend if isinstance(backend, str) else None)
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
        provider = self._provider
        host = _Call(provider, context, self._outputs, self._types)
        with (
            closing(host),
            provider.working(host.stream),
            provider.target.device.trace(self._where),
        ):
            if self._loop:
                tensors = [runtime.DeviceArray(tensor.address, tensor.shape) for tensor in inputs]
                try:
                    self._loop.run(tensors, host)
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
            self._stepwise.run(
                inputs, host.output, host.stream, served[0] if len(served) == 1 else None
            )
        return None
