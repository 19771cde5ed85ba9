"""Connects a fused node of a session to `fuse.tuning`, which chooses its way by measuring.

It says whether a session measures, under which key its verdicts are kept, and when the second
session that trials need can be closed.
"""

import _thread
import os
import time
import weakref
from collections.abc import Iterable
from typing import Any

import onnx

from ..device import Device, system
from ..fuse import records
from ..fuse.backend import Backend
from ..fuse.tuning import builds
from ..fuse.tuning.trial import Traits
from ..fuse.tuning.tuned_loop import TunedLoop
from ..fuse.tuning.verdicts import VerdictStore
from ..graph import ops
from . import loader
from .fallback import FallbackSession
from .state import State

MEASURE_VARIABLE = "ORTGPU_HELPERS_MEASURE"

_IDLE_SECONDS = 10.0
"""A second session is closed this long after its last use. Opening it again would stall a run."""

_QUANTISING = frozenset(
    """DynamicQuantizeLinear DynamicQuantizeLSTM DynamicQuantizeMatMul MatMulNBits QGemm
    QLinearAdd QLinearConv QLinearMatMul QLinearMul QuantizeLinear""".split()
)
"""Operators that round their activations to 8 bits, or that ORT may compute that way."""
_HALF_TYPES = onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16


def check_variable() -> str:
    """Return the value of the environment variable, or raise `ValueError` if it means nothing."""
    choice = os.environ.get(MEASURE_VARIABLE, "")
    if choice not in ("", "0", "1"):
        raise ValueError(f"{MEASURE_VARIABLE} must be 0 or 1, not {choice!r}")
    return choice


def measures(device: Device, loops: str, settings: Any) -> bool:
    """Return whether a session with these SessionOptions, or None, chooses by measuring."""
    choice = check_variable()
    if loops != "auto" or (settings is not None and settings.use_deterministic_compute):
        return False
    # The emulator's times say nothing of a GPU's, so it measures only when told to.
    wanted = choice == "1" if choice else not device.is_emulated
    return wanted and builds.is_possible()


def verdict_store(loop: bytes, device: Device, threads: int) -> VerdictStore:
    """Return the verdicts on a loop for this hardware, these versions and so many threads."""
    versions = loader.runtime().__version__, loader.runtime().get_device()
    cores = len(os.sched_getaffinity(0))
    return VerdictStore((records.name_of(loop), device.hardware, versions, threads or cores))


def setting_of(backend: Backend, constants: Iterable[int], state: State) -> object:
    """Return all else that a verdict depends on. A path's value changes no speed."""
    entries = {key: value for key, value in state.config.items() if "path" not in key}
    return backend.identity, sorted(constants), sorted(entries.items()), dict(state.session_options)


def traits_of(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> Traits:
    """Return how closely a kernel can agree with ORT on a loop that has these nodes."""
    op_types = {node.op_type for node in nodes}
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    types |= {a.i for node in nodes if node.op_type == "Cast" for a in node.attribute}
    # ORT turns a product of dequantised weights into one that rounds the activations too.
    is_quantised = bool(op_types & {*_QUANTISING, "DequantizeLinear"})
    return Traits(
        draws_numbers=not op_types.isdisjoint(ops.RANDOM),
        rounds_coarsely=is_quantised or not types.isdisjoint(_HALF_TYPES),
    )


class Tuning:
    """A measuring node, and the second session against which it holds its trials."""

    def __init__(self, loop: TunedLoop, fallback: FallbackSession, has_switch: bool) -> None:
        self.loop, self._fallback, self._has_switch = loop, fallback, has_switch
        self._last_use = 0.0
        self._closes_later = False

    def close_if_unneeded(self) -> None:
        """Close the second session, unless the shapes that have been seen still need it."""
        if not self.loop.is_pending and (self._has_switch or not self.loop.has_plain_verdict):
            self._fallback.close()
        system.return_free_memory()  # A trial's buffers would otherwise stay in the heap.

    def note_use(self) -> None:
        """Have `close_if_unneeded` called once the second session has been idle for a while."""
        self._last_use = time.monotonic()
        if not self._closes_later:
            self._closes_later = True
            # `threading` would wait for the thread to start, which under gevent switches greenlets.
            _thread.start_new_thread(_close_when_idle, (weakref.ref(self),))

    def _seconds_until_idle(self) -> float:
        return self._last_use + _IDLE_SECONDS - time.monotonic()


def _close_when_idle(reference: "weakref.ref[Tuning]") -> None:
    while (tuning := reference()) is not None:
        seconds = tuning._seconds_until_idle()
        if seconds <= 0:
            tuning._closes_later = False
            tuning.close_if_unneeded()
            return
        del tuning  # The session may end meanwhile.
        time.sleep(seconds)
