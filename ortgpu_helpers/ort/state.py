"""What one session tells its provider, and what the provider tells it back."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from ..device import Device, Gpu, counters
from ..fuse.context.stored import SideFiles
from ..fuse.context.switch import ShapeSource
from .capi.runs import OrtCall

Mode = Literal["guest", "standalone", "host"]


def cuda_options(index: int) -> dict[str, str]:
    """The CUDA provider's, for a GPU. ORT logs a needless warning whenever it gets a device_id."""
    return {"device_id": str(index)} if index else {}


@dataclass(frozen=True)
class Target:
    """A device, and the way into ORT."""

    device: Device
    mode: Mode

    @property
    def gpu(self) -> Gpu | None:
        return self.device if isinstance(self.device, Gpu) else None

    @property
    def name(self) -> str:
        """The name by which `providers=` asks for it."""
        return f"OrtGpuHelpers_{self.device.name.replace(':', '')}_{self.mode}"


@dataclass
class Outcome:
    """How a Loop or Scan runs."""

    name: str
    op_type: str
    path: Literal["fused", "helpers", "declined"]
    reason: str
    scope: str | None = None


@dataclass(frozen=True)
class Branch:
    """The plain loop that stands beside a fused node, behind a switch."""

    sources: list[ShapeSource]  # for each input of the fused node
    choice: str  # the name of the If
    loops: dict[str, str]  # for each loop's name there, its name in the report, or nothing
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # by the latter


@dataclass(eq=False)
class State:
    loops: str = "helpers"
    threads: int = 0  # the session's `intra_op_num_threads`; 0 leaves the choice to us
    cuda_options: Mapping[str, str] = field(default_factory=dict)  # the caller's, for its provider
    folder: Path | None = None  # of the model, for its side files
    unfused: Mapping[str, str] = field(default_factory=dict)  # why not, by node name
    branches: Mapping[str, Branch] = field(default_factory=dict)  # by the fused node's name
    # When compiling ahead of time: for which GPUs, and where side files go.
    architectures: Sequence[str] | None = None
    side: SideFiles | None = None

    outcomes: dict[str, Outcome] = field(default_factory=dict)
    counts: counters.Counts = field(default_factory=counters.new)
    native_counts: counters.NativeCounts = field(default_factory=counters.NativeCounts)
    config: dict[str, str] = field(default_factory=dict)  # the session's entries
    runs: set[OrtCall] = field(default_factory=set)  # under way
    # Each brings some outcomes up to date with the last run.
    reporters: list[Callable[[], None]] = field(default_factory=list)

    def record(self, outcome: Outcome) -> None:
        for branch in self.branches.values():
            if outcome.name in branch.loops:
                branch.outcomes[branch.loops[outcome.name]] = outcome
                return
        self.outcomes[outcome.name] = outcome

    def current_outcomes(self) -> list[Outcome]:
        for report in self.reporters:
            report()
        return [replace(outcome) for outcome in self.outcomes.values()]


# Set while one of our sessions is made: ORT creates the provider on the same thread.
pending: ContextVar[State | None] = ContextVar("state", default=None)
