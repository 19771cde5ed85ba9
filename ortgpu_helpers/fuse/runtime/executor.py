"""Lets Python carry on a run that the shim's executor, native/run/executor.c, has handed over.

The shim still allocates, launches and copies. Python only gives it one plan after another.
"""

import ctypes
from array import array
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int64, c_size_t
from typing import Any

from ...device.base import DeviceError
from ...device.native import function
from .plan import LaunchPlan, Place

GiveBack = ctypes.CFUNCTYPE(None, c_size_t, c_size_t)
"""The type of the function with which a run gives back a block of scratch."""


class SpanStatus(ctypes.Structure):
    """What the last launch told the host. It is the start of a `kernel.STATUS`."""

    _fields_ = tuple((name, c_int64) for name in ("steps", "go", "starved", "value", "fault"))


class Executor(ctypes.Structure):
    """The `struct Run` of native/run/run.h, which explains the fields."""

    _fields_ = (
        *((name, c_size_t) for name in ("link", "stream", "inputs", "outputs")),
        *((name, POINTER(c_size_t)) for name in ("addresses", "scratch", "targets")),
        *((name, c_size_t) for name in ("output", "take")),
        ("give", GiveBack),
        *((name, c_size_t) for name in ("entry", "spans", "nanoseconds")),
        ("status", SpanStatus),
    )

    def _call(self, name: str, *args: Any) -> None:
        error = function(name, 1 + len(args), c_char_p)(ctypes.byref(self), *args)
        if error:
            raise DeviceError(error.decode(errors="replace"))

    def address(self, place: Place) -> int:
        """Return the address that a place has in this run."""
        address: int = self.addresses[place.base] + place.offset
        return address

    def replay(self) -> bool:
        """Have the shim start the run by itself, and return whether it has finished it too."""
        done = ctypes.c_bool()
        self._call("replay", ctypes.byref(done))
        return done.value

    def begin(self) -> None:
        """Give each input and output an aligned address of its own, before the first span."""
        self._call("begin")

    def span(self, plan: LaunchPlan) -> None:
        """Launch a plan. This waits for it if its status matters or if more spans may follow."""
        self._call("span", _as_bytes(plan.words()))

    def resume(self) -> int:
        """Let the next span start from the last one's state.

        Return the last span's PIECE area, which the caller has to `release`.
        """
        piece: int = function("resume", 1)(ctypes.byref(self))
        return piece

    def release(self, address: int) -> None:
        """Give back an area that `resume` returned."""
        if address:
            self.give(ctypes.addressof(self), address)

    def deliver(
        self,
        plan: LaunchPlan,
        shapes: Sequence[tuple[int, ...]],
        earlier_pieces: dict[int, list[int]],
    ) -> None:
        """Fill the node's outputs, after the span of `plan` has ended the loop.

        `earlier_pieces` has, for some outputs, the address and the size of each earlier piece.
        """
        words = _as_bytes(plan.words())
        for number, shape in enumerate(shapes):
            pieces = earlier_pieces.get(number, ())
            count = len(pieces) // 2
            self._call("deliver", words, number, _as_bytes(shape), _as_bytes(pieces), count)

    def end(self) -> None:
        """Give back the run's scratch, and let go of its plan."""
        function("end", 1)(ctypes.byref(self))


def _as_bytes(words: Sequence[int]) -> bytes:
    return array("q", words).tobytes()
