"""What a worker gives, what a trial makes of that, and where the result is kept."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from .. import records
from ..ir.shapes import Shapes, Signature
from ..outline import Executable
from .sizes import SizeClass

PLAIN = "step by step"
"""The plain loop's name among the measured times."""

_MAX_VERDICTS = 8
"""For one size class. It needs several only if its shapes lower to different programs."""


@dataclass(frozen=True, eq=False)
class Built:
    """A candidate that has been compiled."""

    executable: Executable
    binaries: Mapping[str, bytes]
    """The machine code of its kernels, by `source_key`."""
    seconds_per_operation: float
    """Its speed, by the estimate or by a trial, from which the length of a launch follows."""


@dataclass(frozen=True, eq=False)
class ShortList:
    """The candidates that are worth a trial, with the estimates' favourite first."""

    signature: Signature | None
    """The shapes for which their program is right, or None if the loop did not lower."""
    candidates: tuple[Built, ...] = ()
    refusal: str = ""
    """Why there are no candidates."""


@dataclass(frozen=True, eq=False)
class Verdict:
    """How the shapes of one size class are to run."""

    signature: Signature | None
    """The shapes to which it applies, or None for the whole class."""
    winner: Built | None
    """The kernel to use, or None for the plain loop."""
    refusal: str = ""
    """Why the plain loop is used."""
    times: Mapping[str, float] = field(default_factory=dict)
    """The seconds for the run on which the trial took place, by each way that was tried."""

    def applies_to(self, shapes: Shapes) -> bool:
        return self.signature is None or self.signature.match(shapes) is not None


class VerdictStore:
    """The verdicts on one loop on one machine, which `key` names.

    `setting` stands for whatever else they depend on, and is known only once ORT has the model.
    """

    def __init__(self, key: object, setting: object = None) -> None:
        self._key, self._setting = key, setting

    def with_setting(self, setting: object) -> "VerdictStore":
        return VerdictStore(self._key, setting)

    def read(self, size_class: SizeClass) -> list[Verdict]:
        verdicts: list[Verdict] = records.read((self._key, self._setting, size_class)) or []
        return verdicts

    def add(self, size_class: SizeClass, verdict: Verdict) -> None:
        verdicts = [*self.read(size_class), verdict][-_MAX_VERDICTS:]
        records.write((self._key, self._setting, size_class), verdicts)
        kernels_won = records.read(("kernels won", self._key)) is not False
        records.write(("kernels won", self._key), kernels_won and verdict.winner is not None)

    def kernels_always_won(self) -> bool:
        """Return whether the loop has verdicts, and none of them is for the plain loop."""
        return records.read(("kernels won", self._key)) is True
