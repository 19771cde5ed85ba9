"""Describes a device to the C shim, and calls the shim's functions.

The shim launches kernels and copies memory without Python. It does so through a `DriverTable` of C
functions that each device fills in. native/run/run.h declares the C side of these structs.
"""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_size_t, c_void_p
from functools import cache
from typing import Any

from . import counters, host


class DriverTable(ctypes.Structure):
    """A device's C functions, with the signatures of CUDA's driver. This is `struct Driver`."""

    _fields_ = (
        ("name", c_char_p),
        ("launch", c_size_t),
        ("launch_cooperative", c_size_t),
        ("copy", c_size_t),
        ("wait", c_size_t),
        ("allocate", c_size_t),
        ("clear_error", c_size_t),
        ("explain", c_size_t),
        ("push", c_size_t),
        ("pop", c_size_t),
        ("context", c_size_t),
        ("zeros", c_size_t),
    )


class DeviceLink(ctypes.Structure):
    """All that the shim needs to queue one session's work on a device. This is `struct Link`."""

    _fields_ = (
        ("driver", POINTER(DriverTable)),
        ("counts", POINTER(counters.NativeCounts)),
        ("streams", c_size_t),
        ("has_queued_work", c_size_t),
    )


def link(table: DriverTable, counts: counters.NativeCounts | None, streams: int = 0) -> DeviceLink:
    """Return a link to the device with this table.

    The shim adds its work to `counts`, if those are given. In standalone mode, `streams` is the
    address of the shim's record of the GPU's streams.
    """
    return DeviceLink(
        driver=ctypes.pointer(table),
        counts=None if counts is None else ctypes.pointer(counts),
        streams=streams,
    )


def addresses(library: ctypes.CDLL, **symbols: str) -> dict[str, int]:
    """Return, for each keyword, the address of the library's function that its value names."""
    return {key: ctypes.cast(library[name], c_void_p).value or 0 for key, name in symbols.items()}


@cache
def function(name: str, count: int, returns: Any = c_size_t) -> Callable[..., Any]:
    """Return the shim's `ortgpu_NAME`, which takes `count` integers, bytes or references."""
    c_function = host.library()[f"ortgpu_{name}"]
    c_function.restype = returns
    c_function.argtypes = [c_void_p] * count
    return c_function


def allocated(address: int) -> int:
    """Return an address that the shim has allocated. Raise `MemoryError` if it is null."""
    if not address:
        raise MemoryError("the host is out of memory")
    return address
