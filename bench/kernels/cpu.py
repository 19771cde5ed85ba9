"""Takes one case, and gives a record of its time on the CPU, beside a copy's and the peers'."""

import os
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

import ortgpu_helpers as oh

from .cases import GUARD_BYTES, POISON, Case

Run: TypeAlias = Callable[[], object]

_SAMPLE_SECONDS = 0.002  # Shorter calls are timed in batches of about this length.
# Within one case, a contender stops once it has had both enough rounds and enough time. It stops
# after `_MAX_SECONDS` even with fewer rounds. This keeps slow peers from drawing out the run.
_ENOUGH_ROUNDS, _ENOUGH_SECONDS = 3, 0.25
_MAX_SECONDS = 1
_MODULES = {"PyTorch": "torch", "ORT": "onnxruntime"}


def cores() -> int:
    return len(os.sched_getaffinity(0))


def absent_peers() -> dict[str, str]:
    """Return the peers that cannot be imported, each with the reason."""
    reasons = {}
    for peer, module in _MODULES.items():
        try:
            import_module(module)
        except (ImportError, OSError) as error:
            reasons[peer] = str(error)
    return reasons


class HostWorkload:
    """A case's random inputs in host memory, its output, and the result that NumPy gives.

    The data lies where NumPy puts it, which is 16 bytes past a page for a large array. Each
    `with_` method returns one contender's call.
    """

    def __init__(self, case: Case) -> None:
        self.case, dtype = case, case.opaque_type
        words = np.random.default_rng(0).bit_generator.random_raw(case.pool.nbytes // 8)
        self.pool = np.asarray(words).view(np.uint8)
        layouts = zip(case.pool.starts.tolist(), case.inputs, case.strides, strict=True)
        self.inputs: list[Any] = [
            np.ndarray(shape, dtype, self.pool, start, strides) for start, shape, strides in layouts
        ]
        self._guarded, self._expected = (
            np.full(case.nbytes + 2 * GUARD_BYTES, POISON, np.uint8) for _ in range(2)
        )
        self.out: Any = np.ndarray(case.output_shape, dtype, self._guarded, GUARD_BYTES)
        self.with_numpy(np.ndarray(case.output_shape, dtype, self._expected, GUARD_BYTES))()

    def check(self, run: Run) -> float | None:
        """Return the seconds of one call, or None if its result is wrong or it touched a guard."""
        self._guarded[:] = POISON
        seconds = _timed(run, 1)
        return seconds if np.array_equal(self._guarded, self._expected) else None

    def with_raw(self) -> Run:
        arguments, keywords = self.case.arguments(self.pool.ctypes.data, self.out.ctypes.data)
        return partial(getattr(oh.raw, self.case.op), *arguments, **keywords, device="cpu")

    def with_arrays(self) -> Run:
        if self.case.op == "transpose":
            return partial(oh.transpose, self.inputs[0], self.case.axes, out=self.out)
        axis = self.case.axis if self.case.op == "concatenate" else 0
        return partial(getattr(oh, self.case.op), self.inputs, axis, out=self.out)

    def with_copy(self) -> Run:
        return partial(
            np.copyto, self._guarded[GUARD_BYTES:-GUARD_BYTES], self.pool[: self.case.nbytes]
        )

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
        """Return ONNX Runtime's Transpose, bound to both arrays, or None for other cases."""
        import onnx
        import onnxruntime as ort

        if self.case.op != "transpose" or self.case.pad_last:
            return None
        x, y, axes = self.inputs[0], self.out, self.case.axes
        if x.dtype.kind == "c":  # Its Transpose takes no complex type.
            x, y = (array[..., None].view(np.int64) for array in (x, y))
            axes = (*axes, len(axes))
        kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        x_info, y_info = (onnx.helper.make_tensor_value_info(name, kind, None) for name in "xy")
        node = onnx.helper.make_node("Transpose", ["x"], ["y"], perm=axes)
        graph = onnx.helper.make_graph([node], "transpose", [x_info], [y_info])
        opsets = [onnx.helper.make_opsetid("", 21)]
        model = onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets)
        options = ort.SessionOptions()
        options.intra_op_num_threads = cores()
        # Spinning threads would slow down the contender that runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        binding = session.io_binding()
        binding.bind_input("x", "cpu", 0, x.dtype, x.shape, x.ctypes.data)
        binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
        return partial(session.run_with_iobinding, binding)


def measure(work: HostWorkload, rounds: int, absent: dict[str, str]) -> dict[str, Any]:
    """Return the case's record. A contender with a wrong result is named, and not timed."""
    runs = {"ours": work.with_raw(), "array call": work.with_arrays()}
    first_seconds = {}
    for name, run in runs.items():
        seconds = work.check(run)
        if seconds is None:
            return {"error": "wrong result"}
        first_seconds[name] = seconds

    factories: dict[str, Callable[[], Run | None]] = {
        "NumPy": partial(work.with_numpy, work.out),
        "PyTorch": work.with_torch,
        "ORT": work.with_ort,
    }
    skipped = {}
    for name, make_peer in factories.items():
        if name in absent:
            continue
        try:
            peer = make_peer()
            if peer is None:
                continue
            seconds = work.check(peer)
        except Exception as error:  # Another library's failure must not end the run.
            skipped[name] = f"{type(error).__name__}: {str(error)[:120]}"
            continue
        if seconds is None:
            skipped[name] = "wrong result"
        else:
            runs[name], first_seconds[name] = peer, seconds

    runs["memcpy"] = work.with_copy()
    first_seconds["memcpy"] = _timed(runs["memcpy"], 1)
    return {"times": _time_in_rounds(runs, first_seconds, rounds), "skipped": skipped}


def _time_in_rounds(
    runs: dict[str, Run], first_seconds: dict[str, float], rounds: int
) -> dict[str, dict[str, Any]]:
    """Return each contender's shortest time. Each round times all of them in order."""
    samples = {name: [seconds] for name, seconds in first_seconds.items()}
    spent = dict(first_seconds)
    for _ in range(rounds):
        for name, run in runs.items():
            limit = _MAX_SECONDS if len(samples[name]) < _ENOUGH_ROUNDS else _ENOUGH_SECONDS
            if spent[name] < limit:
                calls = max(1, int(_SAMPLE_SECONDS / min(samples[name])))
                samples[name].append(_timed(run, calls))
                spent[name] += calls * samples[name][-1]
    return {name: {"us": 1e6 * min(times), "rounds": len(times)} for name, times in samples.items()}


def _timed(run: Run, calls: int) -> float:
    """Return the seconds per call. On one core, processor time leaves other programs out."""
    clock = time.perf_counter if cores() > 1 else time.process_time
    start = clock()
    for _ in range(calls):
        run()
    return max(clock() - start, 1e-7) / calls
