"""What the stand-in GPU has been asked to do. Works in a program started by `run.py`."""

from __future__ import annotations

import ctypes
import os
from collections import deque
from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import ptxlab


@dataclass(frozen=True)
class Counters:
    """Running totals. Subtract an earlier reading to count what happened in between."""

    launches: int = 0
    skipped: int = 0  # those launches that did nothing: precompiled kernels and cuBLAS
    h2d: int = 0
    d2h: int = 0
    d2d: int = 0
    memsets: int = 0
    syncs: int = 0  # the host waits for a stream, an event or the device
    mallocs: int = 0
    frees: int = 0
    errors: int = 0  # refused calls; each is also printed

    def __sub__(self, earlier: Counters) -> Counters:
        return Counters(*(a - b for a, b in zip(astuple(self), astuple(earlier), strict=True)))


@dataclass(frozen=True)
class Launch:
    """A kernel that ran to its end, with ptxlab's counts."""

    entry: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    stream: int
    report: ptxlab.Report


launches: deque[Launch] = deque(maxlen=1000)  # newest last
launch_options: dict[str, Any] = {}  # keywords for `ptxlab.launch`, such as `max_steps`


def counters(stream: int | None = None) -> Counters:
    """Return the totals of the process, or of a stream. Calls with no stream count under 0."""
    counts = (ctypes.c_long * len(astuple(Counters())))()
    if library().standin_counters(ctypes.c_void_p(-1 if stream is None else stream), counts):
        raise ValueError(f"{stream:#x} is not a live stream")
    return Counters(*counts)


def streams() -> set[int]:
    """Return the handles of all live streams but the default ones, whoever made them."""
    after = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("standin_next_stream", library()))
    handles, stream = set(), None
    while stream := after(stream):
        handles.add(stream)
    return handles


def is_device_pointer(address: int) -> bool:
    return bool(library().standin_kind(ctypes.c_void_p(address)) == 2)


@cache
def library(name: str = "libcuda.so.1") -> ctypes.CDLL:
    """Return one of the stand-in libraries, to call directly."""
    if "STANDIN_LIBRARIES" not in os.environ:
        raise RuntimeError("start this program with `python standin/run.py -- ...`")
    return ctypes.CDLL(str(Path(os.environ["STANDIN_LIBRARIES"], name)))
