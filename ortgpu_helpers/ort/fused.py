"""The kernel of a fused loop's node in an ONNX Runtime (ORT) session.

It takes a stored loop and the node that holds it, and gives ORT a struct whose `Compute` is in
native/run/node.c. A warm run stays there. The shim comes back here for the plan of new shapes, and
to hand over a run that it cannot finish. `fuse.runtime` does the work of both.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_bool, c_int64
from functools import partial
from typing import ClassVar

import onnx

from ..fuse import aot, runtime
from ..fuse.backend import Backend
from ..fuse.backends import backend_for
from ..fuse.context import stored
from ..fuse.runtime.planned_loop import Answer
from ..fuse.runtime.replay import AllocateOutput, Input
from ..fuse.tuning.tuned_loop import TunedLoop
from . import compat, tuning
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


def _constant_inputs(node: int) -> frozenset[int]:
    """Return the positions of the inputs that are the same in every run."""
    return frozenset(
        position
        for position, value in enumerate(api.get_list("Node_GetInputs", node))
        if api.get("ValueInfo_IsConstantInitializer", value, kind=c_bool)
    )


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
    loop: runtime.PlannedLoop,
    branch: Branch | None,
    fallback_provider: str,
) -> None:
    """Make the outcomes of a fused loop, and then of the loops inside it, describe its last run.

    That run was fused, or a switch led it to the plain `branch`, or it went to the second session.
    """
    latest = loop.latest or Answer(())
    refusal, took_branch = latest.refusal, loop.refused_at_once
    if latest.pending and refusal is None:
        refusal, took_branch = "its kernel has not been tried yet", True
    branch_outcomes = branch.outcomes if branch and took_branch else {}
    for index, outcome in enumerate(outcomes):
        # A loop that a rewrite has replaced in the branch is listed there with no name.
        plain = branch_outcomes.get(outcome.name) or branch_outcomes.get("")
        outcome.scope, outcome.pending = latest.scope, latest.pending
        outcome.times = {} if index else dict(latest.times)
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


class _Inputs(Sequence[Input]):
    """A running node's inputs, given its OrtKernelContext.

    Each is fetched from ORT only when it is wanted, as most are weights that a second session has.
    """

    def __init__(self, context: int, positions: list[int]) -> None:
        self._context, self._positions = context, positions

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, number: int) -> Input:  # type: ignore[override]
        value = api.get("KernelContext_GetInput", self._context, self._positions[number])
        tensor = values.tensor(value)
        return Input(tensor.address, tensor.shape)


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
        outcomes = [Outcome(loop.name, loop.op_type, "fused", "") for loop in _loops(graph)]
        self._label = f"{outcomes[0].op_type if outcomes else 'node'} {name!r}"
        self._tuning: tuning.Tuning | None = None
        self._loop = self._make_loop(name, context, _constant_inputs(node), graph)
        self._add_to_report(name, outcomes)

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
        self, name: str, context: stored.Context, constants: frozenset[int], graph: onnx.GraphProto
    ) -> runtime.PlannedLoop:
        """Return the planner of this node's runs, and offer the GPU any stored machine code."""
        state, target = self._provider.state, self._provider.target
        device = target.device
        if target.gpu:
            target.gpu.preload(aot.matching(context.binaries, target.gpu.limits.arch))
        is_standalone, has_switch = target.mode == "standalone", name in state.branches
        backend = backend_for(
            device, state.threads, state.config, standalone=is_standalone, measures=state.measures
        )
        traits = tuning.traits_of(graph, list(_nodes(graph)))
        seed = first_seed(name) if traits.draws_numbers else 0
        # The lambda below holds this and not `self`, which would be a cycle.
        fallback = self._fallback = FallbackSession(
            context.loop, target, state, constants, times_copies=is_standalone or not has_switch
        )
        if name in state.plain_models:
            fallback.open_ahead(state.plain_models[name])

        if state.measures and not context.force and isinstance(backend, Backend):
            store = tuning.verdict_store(context.loop, device, state.threads)
            if has_switch or store.kernels_always_won() or fallback.is_possible:
                store = store.with_setting(tuning.setting_of(backend, constants, state))
                loop = TunedLoop(
                    self._label, context.loop, device, backend, constants, store, traits, seed
                )
                self._tuning = tuning.Tuning(loop, fallback, has_switch)
                state.tunings.append(self._tuning)
                return loop
        return runtime.FusedLoop(
            context.loop,
            device,
            backend,
            force=context.force or state.loops == "fused",
            constants=constants,
            has_alternative=lambda: has_switch or fallback.is_possible,
            seed=seed,
        )

    def _add_to_report(self, name: str, outcomes: list[Outcome]) -> None:
        """Give the session the outcomes of the loops in this node, and keep them up to date."""
        state, label = self._provider.state, self._label
        state.outcomes.update({outcome.name: outcome for outcome in outcomes})
        branch, fallback_provider = state.branches.get(name), self._fallback.provider
        state.reporters.append(
            partial(_update_outcomes, outcomes, label, self._loop, branch, fallback_provider)
        )

    @slot("CreateState")
    def create_state(self, _context: int, out: int) -> None:
        api.put(out, 0)  # ORT insists on this slot, but all our state is in the struct.

    @hook()
    def plan(self, key: int, key_words: int) -> None:
        """Answer for input shapes that are not in the shim's cache, or whose answer has expired."""
        with self._naming_errors():
            self._loop.plan(tuple(api.words_at(key, key_words)), self._provider.should_stop)

    @hook()
    def take_over(self, run_address: int, context: int) -> None:
        """Finish a run that the shim could not, in the second session if the kernel refuses it."""
        provider, run = self._provider, runtime.Executor.from_address(run_address)
        inputs = _Inputs(context, self._input_positions)
        allocate_output = partial(self._allocate_output, context)
        try:
            with self._naming_errors(), provider.target.device.trace(self._label):
                if self._tuning is None or not self._tuning.loop.is_handed_over(run):
                    self._loop.take_over(run, provider.should_stop)
                    return
                self._tuning.note_use()
                if not self._fallback.is_open:
                    self._tuning.loop.put_off_trial(run)
                with provider.using_stream(run.stream):
                    self._tuning.loop.hold_trial(
                        run,
                        list(inputs),
                        allocate_output,
                        self._run_plain,
                        provider.should_stop,
                    )
                return
        except runtime.NotFusable as refusal:
            if provider.state.loops == "fused":
                raise ValueError(f"{self._label} cannot be fused: {refusal}") from None
        with provider.using_stream(run.stream):
            self._run_plain(inputs, allocate_output, run.stream)

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        """Put the node's name into the errors that the caller will see."""
        try:
            yield
        except InterruptedError:
            raise InterruptedError(f"{self._label}: exiting due to {compat.TERMINATED}") from None
        except (ValueError, IndexError) as error:
            raise ValueError(f"{self._label}: {error}") from error

    def _allocate_output(self, context: int, number: int, shape: tuple[int, ...]) -> int:
        position = self._output_positions[number]
        tensor = None if position == _UNUSED else values.output_of(context, position, shape)
        return tensor.address if tensor else 0

    def _run_plain(
        self, inputs: Sequence[Input], allocate_output: AllocateOutput, stream: int
    ) -> float:
        """Run the loop in the second session, and return the seconds that this took."""
        # The outer run's options can stop the inner one, if we know which run that is.
        outer_runs = self._provider.possible_runs()
        options = outer_runs[0].options if len(outer_runs) == 1 else None
        return self._fallback.run(inputs, allocate_output, stream, options)
