"""A fused loop as a node of an ORT session. A warm run stays in native/run/node.c."""

from collections.abc import Iterator
from ctypes import c_bool, c_int64
from functools import partial
from typing import ClassVar

import onnx

from ..fuse import aot, runtime
from ..fuse.backends import backend_for
from ..fuse.context import stored
from ..graph import ops
from .capi import api, values
from .capi.native import Struct, hook, slot
from .fallback import Stepwise
from .provider_base import ProviderBase
from .seeds import first_seed
from .slabs import Slabs
from .state import Branch, Outcome


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of a graph and of all its subgraphs, each before those inside it."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _nodes(attribute.g)


def _loops(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in _nodes(graph):
        if node.op_type in ("Loop", "Scan") and node.domain in ("", "ai.onnx"):
            yield node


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


def _report(
    outcomes: list[Outcome], where: str, loop: runtime.FusedLoop, branch: Branch | None, other: str
) -> None:
    """`other` is the provider of the second session."""
    scope, unfit = loop.scope, loop.refusal
    taken = branch.outcomes if branch and loop.refused_at_once else {}
    for index, outcome in enumerate(outcomes):
        plain = taken.get(outcome.name) or taken.get("")  # A rewrite may have replaced the loop.
        outcome.scope = scope
        if unfit is None:
            outcome.path = "fused"
            outcome.reason = f"inside {where}" if index else "one kernel runs every step"
        elif plain:
            outcome.path, outcome.reason = plain.path, f"not fused for these shapes: {unfit}"
            if plain.path == "declined":
                outcome.reason = f"{plain.reason}; {outcome.reason}"
        else:
            outcome.path, outcome.reason = "declined", f"runs step by step on {other}: {unfit}"


class FusedNode(Struct):
    layout = "OrtNodeComputeInfo"
    in_shim: ClassVar = {"Compute": "fused_node"}

    def __init__(
        self,
        provider: ProviderBase,
        name: str,
        context: stored.Context,
        node: int,
        fused: int,
        slabs: Slabs | None,
    ) -> None:
        model = stored.model_of(name, context)
        self._inputs = [at for at in _positions("Inputs", node, fused) if at is not None]
        self._outputs = _positions("Outputs", node, fused)
        self._check_signature(name, node, model.graph)
        state, device = provider.state, provider.target.device
        self._provider, self.counts = provider, provider.counts
        self._stepwise = Stepwise(context.loop, provider.target, state)
        if gpu := provider.target.gpu:
            gpu.preload(aot.matching(context.binaries, gpu.limits.arch))
        alone = provider.target.mode == "standalone"
        backend = backend_for(device, state.threads, state.config, standalone=alone)
        force = context.force or state.loops == "fused"
        stepwise, has_switch = self._stepwise, name in state.branches
        draws = any(node.op_type in ops.RANDOM for node in _nodes(model.graph))
        self._loop = runtime.FusedLoop(
            *(context.loop, device, backend, force, _constants(node)),
            has_alternative=lambda: has_switch or stepwise.is_possible,
            seed=first_seed(name) if draws else 0,
        )
        outcomes = [Outcome(n.name, n.op_type, "fused", "") for n in _loops(model.graph)]
        self._where = f"{outcomes[0].op_type if outcomes else 'node'} {name!r}"
        state.outcomes.update({outcome.name: outcome for outcome in outcomes})
        state.reporters.append(
            partial(
                _report,
                outcomes,
                self._where,
                self._loop,
                state.branches.get(name),
                self._stepwise.provider,
            )
        )
        super().__init__(ReleaseState=0)
        positions = [-1 if at is None else at for at in self._inputs + self._outputs]
        self.set_own(
            *(provider.link, self._loop.plans.address, provider.scratch_place, slabs or 0),
            *(len(self._inputs), len(self._outputs), (c_int64 * len(positions))(*positions)),
            *(self.plan, self.take_over),
        )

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

    @slot("CreateState")
    def create_state(self, _context: int, out: int) -> None:
        api.put(out, 0)

    @hook()
    def plan(self, key: int, words: int) -> None:
        try:
            self._loop.plan(tuple(api.words_at(key, words)))
        except (ValueError, IndexError) as error:
            raise ValueError(f"{self._where}: {error}") from error

    @hook()
    def take_over(self, address: int, context: int) -> None:
        provider, run = self._provider, runtime.Executor.from_address(address)
        try:
            with provider.target.device.trace(self._where):
                return self._loop.take_over(run, provider.should_stop)
        except runtime.NotFusable as unfit:
            if provider.state.loops == "fused":
                raise ValueError(f"{self._where} cannot be fused: {unfit}") from None
        except InterruptedError:
            raise InterruptedError(
                f"{self._where}: exiting due to terminate flag being set to true"
            ) from None
        except (ValueError, IndexError) as error:
            raise ValueError(f"{self._where}: {error}") from error

        def output(number: int, shape: tuple[int, ...]) -> int:
            at = self._outputs[number]
            made = None if at is None else values.output_of(context, at, shape)
            return made.address if made else 0

        given = (api.get("KernelContext_GetInput", context, at) for at in self._inputs)
        inputs, served = list(map(values.tensor, given)), provider.runs_served()
        with provider.working(run.stream):
            self._stepwise.run(inputs, output, run.stream, served[0] if len(served) == 1 else None)
        return None
