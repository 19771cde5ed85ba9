"""Runs a stored loop: finds the kernel for the input shapes, and launches it."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ...device.base import Gpu, Limits
from ..cuda.render import ENTRY, OPTIONS
from ..cuda.variants import Compiled
from ..ir.program import NotFusable
from ..lower.sizes import Shapes, Values
from .executor import DeviceArray, Executor, Job

__all__ = ["DeviceArray", "FusedLoop", "NotFusable", "Preview", "preview"]

_MOST_PROGRAMS = 32
_LARGE_BATCH = 1 << 14


@dataclass(frozen=True)
class Preview:
    """A kernel that runs are expected to use, with the printed stages that led to it."""

    source: str
    options: tuple[str, ...]
    entry: str
    scope: str
    lowered: str
    schedule: str


def _parse(loop: bytes) -> ir.Model:
    try:
        model = ir.from_proto(onnx.load_model_from_string(loop))
    except DecodeError as error:
        raise ValueError(f"the stored loop is not an ONNX model ({error})") from None
    if not len(model.graph) or model.graph[-1].op_type not in ("Loop", "Scan"):
        raise ValueError("the stored model does not end in a Loop or a Scan")
    return model


def preview(loop: bytes, limits: Limits) -> list[Preview]:
    """Every kernel for the declared shapes, the one for large batches first.

    There are none if a rank is undeclared, or if only a run can tell whether the loop fits.
    """
    model = _parse(loop)
    if any(value.shape is None for value in model.graph.inputs):
        return []
    try:
        compiled = Compiled(model, None, limits.shared_bytes)
        variants = [compiled.choose(compiled.usual(_LARGE_BATCH))]
    except NotFusable:
        return []
    if compiled.signature.symbols:
        variants += filter(None, (compiled.narrow, compiled.in_two, compiled.grid))
    sources = {source.text: source.schedule for variant in variants for source in variant.sources}
    return [
        Preview(text, OPTIONS, ENTRY, plan.team.scope, str(compiled.program), str(plan))
        for text, plan in sources.items()
    ]


class FusedLoop:
    """One fused node. With `force`, it runs even where going step by step should be faster."""

    def __init__(self, loop: bytes, gpu: Gpu, force: bool = False) -> None:
        self.scope: str | None = None
        self._model, self._gpu, self._force = _parse(loop), gpu, force
        self._programs: list[Compiled] = []
        self._lock = threading.Lock()
        self._job = lru_cache(256)(self._prepare)

    def run(
        self,
        inputs: Sequence[DeviceArray],
        output: Callable[[int, tuple[int, ...]], int],
        stream: int,
        should_stop: Callable[[], bool],
    ) -> None:
        """Queues the loop on `stream`, and waits only if the host must learn how it went.

        `output` allocates an output, given its number and shape. `NotFusable` is raised before any
        call of it, and `InterruptedError` once `should_stop` says so.
        """
        job = self._job(tuple(tuple(tensor.shape) for tensor in inputs))
        if isinstance(job, str):
            raise NotFusable(job)
        self.scope = job.scope
        Executor(job, inputs, output, stream, should_stop).finish()

    def _prepare(self, shapes: Shapes) -> Job | str:
        """What a run with these shapes launches, or why it is unfit."""
        with self._lock:
            try:
                compiled, values = self._compiled(shapes)
                if not self._force:
                    compiled.refuse_if_slower(values)
                return Job(self._gpu, compiled.program, compiled.choose(values), values)
            except NotFusable as reason:
                return str(reason)

    def _compiled(self, shapes: Shapes) -> tuple[Compiled, Values]:
        for compiled in self._programs:
            if (values := compiled.signature.match(shapes)) is not None:
                return compiled, values
        compiled = Compiled(self._model, shapes, self._gpu.limits.shared_bytes)
        self._programs = [*self._programs[1 - _MOST_PROGRAMS :], compiled]
        values = compiled.signature.match(shapes)
        assert values is not None
        return compiled, values
