"""The part of a session's provider that its kernels see."""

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
    layout = "OrtEp"
    in_shim: ClassVar = {"OnRunStart": "on_run_start", "OnRunEnd": "on_run_end"}
    scratch_place: int  # the OrtMemoryInfo of the memory that its kernels work on

    def __init__(
        self, target: Target, state: State, streams: Streams | None, **constants: int | str
    ) -> None:
        """`streams` is None unless the mode is standalone."""
        super().__init__(GetName=SOURCE, **constants)
        self.target, self.state, self.streams, self.counts = target, state, streams, state.counts
        self.link = link(
            target.device.table, state.native_counts, streams.address if streams else 0
        )
        # The types of the attributes that custom nodes have, by operator and attribute name.
        self.attribute_kinds: dict[tuple[str, str], set[tuple[str, int]]] = {}
        self.streams_used: set[int] = set()
        self.fused: dict[str, int] = {}  # the struct of each fused node, by name

    def working(self, stream: int) -> AbstractContextManager[None]:
        """Wraps whatever queues work on one of ORT's streams."""
        if self.target.gpu:
            self.streams_used.add(stream)
        return self.streams.working(stream) if self.streams else nullcontext()

    def runs_served(self) -> list[runs.OrtCall]:
        """The current run; on ORT's own threads, all that it could be."""
        run = runs.current.get()
        return [run] if run else list(self.state.runs)

    def should_stop(self) -> bool:
        """It raises `signals.Stopped` if the handler of a signal raises."""
        interrupts.poll()
        served = self.runs_served()
        return bool(served) and all(run.should_stop() for run in served)


def provider_of(kernel_info: int) -> ProviderBase:
    provider: ProviderBase = native.find(api.get("KernelInfo_GetEp", kernel_info))
    return provider
