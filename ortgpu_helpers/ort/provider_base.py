"""The part of a session's provider that its kernels use.

It is apart from `provider`, which imports the kernels, so that the kernels can import this.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar

from ..device.native import link
from ..fuse.context.stored import SOURCE
from . import interrupts
from .capi import api, native, runs
from .capi.native import Struct
from .standalone.streams import Streams
from .state import State, Target


class ProviderBase(Struct):
    """Gives kernels the session's device, settings and counters, and says when to stop."""

    layout = "OrtEp"
    shim_slots: ClassVar = {"OnRunStart": "on_run_start", "OnRunEnd": "on_run_end"}
    device_memory: int
    """The OrtMemoryInfo of the memory that its kernels work on."""

    def __init__(
        self, target: Target, state: State, streams: Streams | None, **constants: int | str
    ) -> None:
        """`streams` is None unless the mode is standalone. `constants` are as for any `Struct`."""
        super().__init__(GetName=SOURCE, **constants)
        self.target = target
        self.state = state
        self.streams = streams
        self.counts = state.counts
        streams_address = streams.address if streams else 0
        self.link = link(target.device.table, state.native_counts, streams_address)
        # For each custom op's domain and name, the names and types of its nodes' attributes.
        self.attribute_types: dict[tuple[str, str], set[tuple[str, int]]] = {}
        self.streams_used: set[int] = set()  # the handles of those on which Python has queued work
        self.fused_nodes: dict[str, int] = {}  # the address of each fused loop's kernel, by name

    def using_stream(self, stream: int) -> AbstractContextManager[None]:
        """Return the context in which Python must queue any work on one of ORT's streams."""
        if self.target.gpu:
            self.streams_used.add(stream)
        return self.streams.queueing(stream) if self.streams else nullcontext()

    def possible_runs(self) -> list[runs.OrtCall]:
        """Return the run that this thread is serving.

        On one of ORT's own threads that is not known, so return all the session's current runs.
        """
        run = runs.current.get()
        return [run] if run else list(self.state.runs)

    def should_stop(self) -> bool:
        """Return whether the run that this thread serves has been told to stop.

        Signal handlers get their chance to run here. If one raises, this raises `signals.Stopped`.
        """
        interrupts.poll()
        candidates = self.possible_runs()
        return bool(candidates) and all(run.should_stop() for run in candidates)


def provider_of(kernel_info: int) -> ProviderBase:
    """Return the provider for which a kernel is being made, given its OrtKernelInfo."""
    provider: ProviderBase = native.find(api.get("KernelInfo_GetEp", kernel_info))
    return provider
