"""Checks and times one case on the `cpu` device, beside a copy and other libraries."""

import os
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

import ortgpu_helpers as oh

from .cases import Case

Run: TypeAlias = Callable[[], object]

_GUARD, _POISON = 256, 0xCD
_SAMPLE_SECONDS = 0.002  # Briefer calls are timed in a batch.
# In one case, a contender stops after three rounds if it has had the first, and at the second.
_ENOUGH_SECONDS, _MOST_SECONDS = 0.25, 1
_MODULES = {"PyTorch": "torch", "ORT": "onnxruntime"}


def cores() -> int:
    return len(os.sched_getaffinity(0))


def absent() -> dict[str, str]:
    """The peers that cannot take part, and why."""
    found = {}
    for peer, module in _MODULES.items():
        try:
            import_module(module)
        except (ImportError, OSError) as error:
            found[peer] = str(error)
    return found


class HostWorkload:
    """The data lies where NumPy puts it, which is 16 bytes past a page for a large array."""

    def __init__(self, case: Case) -> None:
        self.case, dtype = case, case.opaque_type
        words = np.random.default_rng(0).bit_generator.random_raw(case.pool[1] // 8)
        self.pool = np.asarray(words).view(np.uint8)
        layouts = zip(case.pool[0].tolist(), case.inputs, case.strides, strict=True)
        self.inputs: list[Any] = [np.ndarray(s, dtype, self.pool, at, by) for at, s, by in layouts]
        self._guarded, self._right = (
            np.full(case.nbytes + 2 * _GUARD, _POISON, np.uint8) for _ in range(2)
        )
        self.out: Any = np.ndarray(case.output_shape, dtype, self._guarded, _GUARD)
        self.with_numpy(np.ndarray(case.output_shape, dtype, self._right, _GUARD))()

    def check(self, run: Run) -> float | None:
        """The seconds that it took, if it wrote what NumPy does and left the guards intact."""
        self._guarded[:] = _POISON
        seconds = _timed(run, 1)
        return seconds if np.array_equal(self._guarded, self._right) else None

    def with_raw(self) -> Run:
        arguments, keywords = self.case.arguments(self.pool.ctypes.data, self.out.ctypes.data)
        return partial(getattr(oh.raw, self.case.op), *arguments, **keywords, device="cpu")

    def with_arrays(self) -> Run:
        if self.case.op == "transpose":
            return partial(oh.transpose, self.inputs[0], self.case.axes, out=self.out)
        axis = self.case.axis if self.case.op == "concatenate" else 0
        return partial(getattr(oh, self.case.op), self.inputs, axis, out=self.out)

    def with_copy(self) -> Run:
        return partial(np.copyto, self._guarded[_GUARD:-_GUARD], self.pool[: self.case.nbytes])

    def with_numpy(self, out: Any) -> Run:
        case, first, axes = self.case, self.inputs[0], self.case.axes
        if case.op == "transpose":
            return lambda: np.copyto(out, first.transpose(axes))
        if case.op == "stack":  # `numpy.stack` does the same, after a Python loop.
            return partial(np.concatenate, self.inputs, 0, out=out.reshape(-1, *case.shape[1:]))
        return partial(np.concatenate, self.inputs, case.axis, out=out)

    def with_torch(self) -> Run:
        import torch

        torch.set_num_threads(cores())
        inputs, out = list(map(torch.from_numpy, self.inputs)), torch.from_numpy(self.out)
        axes = self.case.axes
        if self.case.op == "transpose":
            return lambda: out.copy_(inputs[0].permute(axes))
        if self.case.op == "stack":
            return partial(torch.stack, inputs, out=out)
        return partial(torch.cat, inputs, self.case.axis, out=out)

    def with_ort(self) -> Run | None:
        """Its Transpose, in a session that is bound to both arrays."""
        import onnx
        import onnxruntime as ort

        if self.case.op != "transpose" or self.case.pad_last:
            return None
        x, y, axes = self.inputs[0], self.out, self.case.axes
        if x.dtype.kind == "c":  # It has no complex type.
            x, y = (array[..., None].view(np.int64) for array in (x, y))
            axes = (*axes, len(axes))
        kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        given, made = (onnx.helper.make_tensor_value_info(name, kind, None) for name in "xy")
        node = onnx.helper.make_node("Transpose", ["x"], ["y"], perm=axes)
        graph = onnx.helper.make_graph([node], "transpose", [given], [made])
        opsets = [onnx.helper.make_opsetid("", 21)]
        model = onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets)
        options = ort.SessionOptions()
        options.intra_op_num_threads = cores()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Others run next.
        session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        binding = session.io_binding()
        binding.bind_input("x", "cpu", 0, x.dtype, x.shape, x.ctypes.data)
        binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
        return partial(session.run_with_iobinding, binding)


def measure(work: HostWorkload, rounds: int, left_out: dict[str, str]) -> dict[str, Any]:
    """The case's record. A contender with a wrong result is named, and not timed."""
    runs = {"ours": work.with_raw(), "array call": work.with_arrays()}
    first = {name: work.check(run) for name, run in runs.items()}
    if None in first.values():
        return {"error": "wrong result"}
    skipped, numpy = {}, partial(work.with_numpy, work.out)
    peers: dict[str, Callable[[], Run | None]]
    peers = {"NumPy": numpy, "PyTorch": work.with_torch, "ORT": work.with_ort}
    for name, enter in peers.items():
        try:
            if name not in left_out and (run := enter()):
                if seconds := work.check(run):
                    runs[name], first[name] = run, seconds
                else:
                    skipped[name] = "wrong result"
        except Exception as error:  # Another library's failure must not end the run.
            skipped[name] = f"{type(error).__name__}: {str(error)[:120]}"
    runs["memcpy"] = work.with_copy()
    first["memcpy"] = _timed(runs["memcpy"], 1)
    samples = {name: [seconds or 0] for name, seconds in first.items()}
    spent = {name: taken[0] for name, taken in samples.items()}
    for _ in range(rounds):
        for name, run in runs.items():
            if spent[name] < (_MOST_SECONDS if len(samples[name]) < 3 else _ENOUGH_SECONDS):
                calls = max(1, int(_SAMPLE_SECONDS / min(samples[name])))
                samples[name].append(_timed(run, calls))
                spent[name] += calls * samples[name][-1]
    times = {name: {"us": 1e6 * min(all_), "rounds": len(all_)} for name, all_ in samples.items()}
    return {"times": times, "skipped": skipped}


def _timed(run: Run, calls: int) -> float:
    """On one core it is processor time, which leaves out other programs' turns."""
    clock = time.perf_counter if cores() > 1 else time.process_time
    start = clock()
    for _ in range(calls):
        run()
    return max(clock() - start, 1e-7) / calls
