"""A run that the shim's executor, native/run/executor.c, has handed over to Python."""

import ctypes
from array import array
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int64, c_size_t
from typing import Any

from ...device.base import DeviceError
from ...device.native import function
from ..kernel import STATUS
from .plan import LaunchPlan, Place

Give = ctypes.CFUNCTYPE(None, c_size_t, c_size_t)


class SpanStatus(ctypes.Structure):
    _fields_ = tuple((name, c_int64) for name in (STATUS.names or ())[:5])


class Executor(ctypes.Structure):
    """The `struct Run` of run.h."""

    _fields_ = (
        *((name, c_size_t) for name in ("link", "stream", "inputs", "outputs")),
        *((name, POINTER(c_size_t)) for name in ("addresses", "scratch", "targets")),
        *((name, c_size_t) for name in ("output", "take")),
        ("give", Give),
        *((name, c_size_t) for name in ("entry", "spans", "nanoseconds")),
        ("status", SpanStatus),
    )

    def _call(self, name: str, *args: Any) -> None:
        if error := function(name, 1 + len(args), c_char_p)(ctypes.byref(self), *args):
            raise DeviceError(error.decode(errors="replace"))

    def address(self, place: Place) -> int:
        found: int = self.addresses[place.base] + place.offset
        return found

    def begin(self) -> None:
        self._call("begin")

    def span(self, plan: LaunchPlan) -> None:
        self._call("span", _packed(plan.words()))

    def resume(self) -> int:
        """Let the next span start from the last one's state. Its PIECE is now ours to release."""
        piece: int = function("resume", 1)(ctypes.byref(self))
        return piece

    def release(self, address: int) -> None:
        if address:
            self.give(ctypes.addressof(self), address)

    def deliver(
        self,
        plan: LaunchPlan,
        shapes: Sequence[tuple[int, ...]],
        earlier: dict[int, list[int]],
    ) -> None:
        """`earlier` has, for some outputs, the address and size of each earlier span's piece."""
        words = _packed(plan.words())
        for k, shape in enumerate(shapes):
            pieces = earlier.get(k, ())
            self._call("deliver", words, k, _packed(shape), _packed(pieces), len(pieces) // 2)


def _packed(words: Sequence[int]) -> bytes:
    return array("q", words).tobytes()
