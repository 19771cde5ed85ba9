"""A device as the shim's executor sees it. native/run/run.h has the twins of these structs."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_size_t, c_void_p
from functools import cache
from typing import Any

from . import counters, host


class DriverTable(ctypes.Structure):
    """Its functions have the signatures of CUDA's driver, whatever the device."""

    _fields_ = (
        ("name", c_char_p),
        *((name, c_size_t) for name in "launch launch_cooperative copy wait allocate".split()),
        *((name, c_size_t) for name in "clear_error explain push pop context zeros".split()),
    )


class DeviceLink(ctypes.Structure):
    """One session's way to its device. `streams` is null unless the mode is standalone."""

    _fields_ = (
        ("driver", POINTER(DriverTable)),
        ("counts", POINTER(counters.NativeCounts)),
        ("streams", c_size_t),
        ("unfinished", c_size_t),
    )


def link(table: DriverTable, counts: counters.NativeCounts | None, streams: int = 0) -> DeviceLink:
    return DeviceLink(ctypes.pointer(table), counts and ctypes.pointer(counts), streams)


def addresses(library: ctypes.CDLL, **symbols: str) -> dict[str, int]:
    return {key: ctypes.cast(library[name], c_void_p).value or 0 for key, name in symbols.items()}


@cache
def function(name: str, count: int, returns: Any = c_size_t) -> Callable[..., Any]:
    """One of the shim's, whose arguments are all integers, bytes or references."""
    found = host.library()[f"ortgpu_{name}"]
    found.restype, found.argtypes = returns, [c_void_p] * count
    return found


def allocated(address: int) -> int:
    if not address:
        raise MemoryError("the host is out of memory")
    return address
