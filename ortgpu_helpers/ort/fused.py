"""The kernel of a fused loop's node in an ONNX Runtime (ORT) session.

It takes a stored loop and the node that holds it, and gives ORT a struct whose `Compute` is in
native/run/node.c. A warm run stays there. The shim comes back here for the plan of new shapes, and
to hand over a run that it cannot finish. `fuse.runtime` does the work of both.
"""

from collections.abc import Iterator
from ctypes import c_bool, c_int64
from functools import partial
from typing import ClassVar

import onnx

from ..fuse import aot, runtime
from ..fuse.backends import backend_for
from ..fuse.context import stored
from ..graph import ops
from . import compat
from .capi import api, fields, values
from .capi.native import Struct, hook, slot
from .fallback import FallbackSession
from .provider_base import ProviderBase
from .seeds import first_seed
from .slabs import Slabs
from .state import Branch, Outcome

_UNUSED = -1  # in place of the position of an output that nothing reads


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


def _positions(function: str, node: int, fused_node: int) -> list[int]:
    """Return the position in `fused_node` of each value that `function` lists for `node`.

    ORT drops and reorders values when it replaces a node with a fused one, so they go by name.
    """
    positions = {name: k for k, name in enumerate(values.names_of(function, fused_node))}
    return [positions.get(name, _UNUSED) for name in values.names_of(function, node)]


def _constant_inputs(node: int) -> set[int]:
    """Return the positions of the inputs that are the same in every run."""
    return {
        position
        for position, value in enumerate(api.get_list("Node_GetInputs", node))
        if api.get("ValueInfo_IsConstantInitializer", value, kind=c_bool)
    }


def _check_signature(name: str, node: int, graph: onnx.GraphProto) -> None:
    """Raise `ContextError` unless a node's inputs and outputs have its stored loop's types.

    The kernel trusts those types, and the stored loop's checksum does not cover the node.
    """
    for side, declared in ("Inputs", graph.input), ("Outputs", graph.output):
        actual_types = [
            values.read_type(api.get("GetValueInfoTypeInfo", value)) if value else None
            for value in api.get_list(f"Node_Get{side}", node)
        ]
        if actual_types != [value.type.tensor_type.elem_type for value in declared]:
            raise stored.ContextError(
                f"EPContext {name!r}: the node's {side.lower()} do not match its context"
            )


def _update_outcomes(
    outcomes: list[Outcome],
    label: str,
    loop: runtime.FusedLoop,
    branch: Branch | None,
    fallback_provider: str,
) -> None:
    """Make the outcomes of a fused loop, and then of the loops inside it, describe its last run.

    That run was fused, or a switch led it to the plain `branch`, or it went to the second session.
    """
    scope, refusal = loop.scope, loop.refusal
    branch_outcomes = branch.outcomes if branch and loop.refused_at_once else {}
    for index, outcome in enumerate(outcomes):
        # A loop that a rewrite has replaced in the branch is listed there with no name.
        plain = branch_outcomes.get(outcome.name) or branch_outcomes.get("")
        outcome.scope = scope
        if refusal is None:
            outcome.path = "fused"
            outcome.reason = f"inside {label}" if index else "one kernel runs every step"
        elif plain:
            outcome.path = plain.path
            outcome.reason = f"not fused for these shapes: {refusal}"
            if plain.path == "declined":
                outcome.reason = f"{plain.reason}; {outcome.reason}"
        else:
            outcome.path = "declined"
            outcome.reason = f"runs step by step on {fallback_provider}: {refusal}"


class FusedNode(Struct):
    """The `OrtNodeComputeInfo` of one fused loop."""

    layout = "OrtNodeComputeInfo"
    shim_slots: ClassVar = {"Compute": "fused_node"}

    def __init__(
        self,
        provider: ProviderBase,
        name: str,
        context: stored.Context,
        node: int,
        fused_node: int,
        slabs: Slabs | None,
    ) -> None:
        """`node` is the model's EPContext node, and `fused_node` is ORT's replacement for it."""
        graph = stored.model_of(name, context).graph
        _check_signature(name, node, graph)
        self._provider = provider
        self.counts = provider.counts
        input_positions = _positions("Node_GetInputs", node, fused_node)
        self._input_positions = [k for k in input_positions if k != _UNUSED]
        self._output_positions = _positions("Node_GetOutputs", node, fused_node)
        self._fallback = FallbackSession(context.loop, provider.target, provider.state)
        self._loop = self._make_loop(name, context, node, graph)
        self._label = self._add_to_report(name, graph)

        super().__init__(ReleaseState=0)
        positions = self._input_positions + self._output_positions
        self.set_fields(
            fields.Node,
            link=provider.link,
            cache=self._loop.plans.address,
            memory_info=provider.device_memory,
            slabs=slabs,
            inputs=len(self._input_positions),
            outputs=len(self._output_positions),
            positions=(c_int64 * len(positions))(*positions),
            plan=self.plan,
            take_over=self.take_over,
        )

    def _make_loop(
        self, name: str, context: stored.Context, node: int, graph: onnx.GraphProto
    ) -> runtime.FusedLoop:
        """Return the planner of this node's runs, and offer the GPU any stored machine code."""
        state, target = self._provider.state, self._provider.target
        if target.gpu:
            target.gpu.preload(aot.matching(context.binaries, target.gpu.limits.arch))
        is_standalone = target.mode == "standalone"
        fallback = self._fallback  # The lambda below must not hold `self`, which would be a cycle.
        has_switch = name in state.branches
        draws_numbers = any(inner.op_type in ops.RANDOM for inner in _nodes(graph))
        return runtime.FusedLoop(
            context.loop,
            target.device,
            backend_for(target.device, state.threads, state.config, standalone=is_standalone),
            force=context.force or state.loops == "fused",
            constants=_constant_inputs(node),
            has_alternative=lambda: has_switch or fallback.is_possible,
            seed=first_seed(name) if draws_numbers else 0,
        )

    def _add_to_report(self, name: str, graph: onnx.GraphProto) -> str:
        """Give the session an outcome for each loop in this node. Return its label for errors."""
        state = self._provider.state
        outcomes = [Outcome(loop.name, loop.op_type, "fused", "") for loop in _loops(graph)]
        label = f"{outcomes[0].op_type if outcomes else 'node'} {name!r}"
        state.outcomes.update({outcome.name: outcome for outcome in outcomes})
        branch, fallback_provider = state.branches.get(name), self._fallback.provider
        state.reporters.append(
            partial(_update_outcomes, outcomes, label, self._loop, branch, fallback_provider)
        )
        return label

    @slot("CreateState")
    def create_state(self, _context: int, out: int) -> None:
        api.put(out, 0)  # ORT insists on this slot, but all our state is in the struct.

    @hook()
    def plan(self, key: int, key_words: int) -> None:
        """Add the plan, or a refusal, for input shapes that the shim did not find in the cache."""
        try:
            self._loop.plan(tuple(api.words_at(key, key_words)))
        except (ValueError, IndexError) as error:
            raise ValueError(f"{self._label}: {error}") from error

    @hook()
    def take_over(self, run_address: int, context: int) -> None:
        """Finish a run that the shim could not, in the second session if the kernel refuses it."""
        provider, run = self._provider, runtime.Executor.from_address(run_address)
        try:
            with provider.target.device.trace(self._label):
                self._loop.take_over(run, provider.should_stop)
            return
        except runtime.NotFusable as refusal:
            if provider.state.loops == "fused":
                raise ValueError(f"{self._label} cannot be fused: {refusal}") from None
        except InterruptedError:
            raise InterruptedError(f"{self._label}: exiting due to {compat.TERMINATED}") from None
        except (ValueError, IndexError) as error:
            raise ValueError(f"{self._label}: {error}") from error
        self._run_fallback(context, run.stream)

    def _run_fallback(self, context: int, stream: int) -> None:
        """Run the node in the second session, given its OrtKernelContext."""

        def allocate_output(number: int, shape: tuple[int, ...]) -> int:
            position = self._output_positions[number]
            tensor = None if position == _UNUSED else values.output_of(context, position, shape)
            return tensor.address if tensor else 0

        inputs = [
            values.tensor(api.get("KernelContext_GetInput", context, position))
            for position in self._input_positions
        ]
        # The outer run's options can stop the inner one, if we know which run that is.
        candidates = self._provider.possible_runs()
        outer_run = candidates[0] if len(candidates) == 1 else None
        with self._provider.using_stream(stream):
            self._fallback.run(inputs, allocate_output, stream, outer_run)
