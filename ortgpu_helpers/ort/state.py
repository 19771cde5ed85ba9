"""The data that a session of ours shares with its provider.

ONNX Runtime (ORT) makes the provider, and passes it nothing but strings. So the session puts a
`State` into `pending` before it opens. The provider reads its settings from that, and writes back
how each loop runs and how much work was done, for the report.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ..device import Device, Gpu, counters
from ..fuse.context.stored import SideFiles
from ..fuse.context.switch import ShapeSource
from ..graph.io import OrtModel
from .capi.runs import OrtCall

if TYPE_CHECKING:
    from .tuning import Tuning

Mode = Literal["guest", "standalone", "host"]
"""Who manages the device's memory and streams.

A "guest" works on a GPU beside ORT's CUDA provider, and uses that provider's. In "standalone" mode
a GPU has no such provider, so we supply both. On the "host" there are no streams.
"""


def cuda_options(index: int) -> dict[str, str]:
    """Return the options that put the CUDA provider on the GPU with this index.

    The first GPU gets none, as ORT logs a needless warning whenever it is given a `device_id`.
    """
    return {"device_id": str(index)} if index else {}


@dataclass(frozen=True)
class Target:
    """A device, and the mode in which we work on it. ORT sees each as a separate provider."""

    device: Device
    mode: Mode

    @property
    def gpu(self) -> Gpu | None:
        """The device if it is a real or emulated GPU, and otherwise None."""
        return self.device if isinstance(self.device, Gpu) else None

    @property
    def name(self) -> str:
        """The name by which `providers=` asks for this target."""
        return f"OrtGpuHelpers_{self.device.name.replace(':', '')}_{self.mode}"


@dataclass
class Outcome:
    """How one Loop or Scan node runs, and why. It is one line of the report."""

    name: str
    op_type: str
    path: Literal["fused", "helpers", "declined"]
    reason: str
    scope: str | None = None
    pending: bool = False
    """Whether the choice for the last run's shapes is still to be made."""
    times: Mapping[str, float] = field(default_factory=dict)
    """The seconds that each way was measured to need, for a run of about those shapes."""


@dataclass(frozen=True)
class Branch:
    """The plain form of a fused loop, which an If runs for the shapes that a switch refuses."""

    sources: list[ShapeSource]
    """Where the switch finds the shape of each input of the fused node."""
    choice: str
    """The name of the If node."""
    loops: dict[str, str]
    """Maps the name of each loop in the branch to its name in the report, which may be empty."""
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    """How those loops run, by their names in the report."""


@dataclass(frozen=True)
class PlainModel:
    """A fused node's loop, ready for a second session to open."""

    model: OrtModel
    weights: frozenset[int]
    """The inputs of the fused node that are initializers in it."""


@dataclass(eq=False)
class State:
    """The settings and results of one session. The defaults are for a session that is not ours."""

    # What the session tells its provider:
    loops: str = "helpers"
    """The session's `loops` argument."""
    threads: int = 0
    """The session's `intra_op_num_threads`. With 0, the choice is ours."""
    measures: bool = False
    """Whether fused nodes choose their way by measuring, and not by estimates."""
    optimize: bool = False
    session_options: Mapping[str, object] = field(default_factory=dict)
    """The properties of the caller's options that a second session takes over."""
    disabled_optimizers: object = None
    plain_models: Mapping[str, PlainModel] = field(default_factory=dict)
    """What to open at once as a fused node's second session, by that node's name."""
    cuda_options: Mapping[str, str] = field(default_factory=dict)
    """The caller's options for the CUDA provider."""
    folder: Path | None = None
    """The model's folder, which holds its side files."""
    unfused: Mapping[str, str] = field(default_factory=dict)
    """Why each loop was not fused, by the node's name."""
    branches: Mapping[str, Branch] = field(default_factory=dict)
    """The plain form of each fused loop that has one, by the fused node's name."""
    architectures: Sequence[str] | None = None
    """The GPUs for which to compile ahead of time."""
    side: SideFiles | None = None
    """Where to write side files, when compiling ahead of time."""

    # What the provider and its runs fill in:
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    """By the loop's name. Read them through `current_outcomes`."""
    counts: counters.Counts = field(default_factory=counters.new)
    """The device work that Python has done."""
    native_counts: counters.NativeCounts = field(default_factory=counters.NativeCounts)
    """The device work that the shim has done."""
    config: dict[str, str] = field(default_factory=dict)
    """The config entries of the session's options."""
    runs: set[OrtCall] = field(default_factory=set)
    """The calls that are under way."""
    reporters: list[Callable[[], None]] = field(default_factory=list)
    """For each fused node, a function that updates its outcomes to describe its last run."""
    tunings: list["Tuning"] = field(default_factory=list)
    """The fused nodes that measure."""

    def record(self, outcome: Outcome) -> None:
        """Keep the outcome of a loop. That of a loop inside a `Branch` goes to that branch."""
        for branch in self.branches.values():
            if outcome.name in branch.loops:
                branch.outcomes[branch.loops[outcome.name]] = outcome
                return
        self.outcomes[outcome.name] = outcome

    def current_outcomes(self) -> list[Outcome]:
        """Return a copy of each loop's outcome, as of its last run."""
        for update in self.reporters:
            update()
        return [replace(outcome) for outcome in self.outcomes.values()]


pending: ContextVar[State | None] = ContextVar("state", default=None)
"""The state of the session that this thread is opening. ORT makes its provider on that thread."""
