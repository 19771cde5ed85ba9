"""Runs a stored loop on a plain ORT session, for inputs that its kernel turns out not to fit."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np

from ..device import driver
from ..fuse.context.unwrap import localise_quantised_weights
from ..graph import io
from ..graph.edit import names
from ..graph.repair import repair
from .capi import values
from .capi.runs import OrtCall
from .state import State, Target, cuda_options


def refusals() -> tuple[type[Exception], ...]:
    """What ORT raises for a model that it cannot open, as when it lacks a kernel."""
    from onnxruntime.capi import onnxruntime_pybind11_state as ort

    return ort.Fail, ort.InvalidGraph, ort.NotImplemented, ort.RuntimeException


class Stepwise:
    def __init__(self, loop: bytes, target: Target, state: State) -> None:
        self._loop, self._gpu, self._state = loop, target.gpu, state
        self._on_gpu = target.mode == "guest"
        self.provider = "CUDAExecutionProvider" if self._on_gpu else "CPUExecutionProvider"
        self._index = self._gpu.index if self._gpu and self._on_gpu else 0
        self._lock = threading.Lock()
        self._session: Any = None

    def _open(self) -> Any:
        import onnxruntime

        with self._lock, driver.keeping_current() if self._on_gpu else nullcontext():
            if self._session is None:
                model = io.load(self._loop)
                localise_quantised_weights(model.graph.all_nodes())
                names.make_unique(model)
                repair(model)
                options = onnxruntime.SessionOptions()
                options.intra_op_num_threads = self._state.threads
                options.log_severity_level = 4  # Its errors are raised as well.
                given = {**self._state.cuda_options, **cuda_options(self._index)}
                self._session = onnxruntime.InferenceSession(
                    io.to_proto(model).SerializeToString(),
                    options,
                    providers=[(self.provider, given if self._on_gpu else {})],
                    enable_fallback=False,
                )
        return self._session

    @cached_property
    def is_possible(self) -> bool:
        """We fuse some operators and types for which ORT has no kernel."""
        try:
            self._open()
        except refusals():
            return False
        return True

    def run(
        self,
        inputs: Sequence[values.OrtTensor],
        output: Callable[[int, tuple[int, ...]], int],
        stream: int,
        run: OrtCall | None,
    ) -> None:
        session, gpu = self._open(), self._gpu
        binding, place = session.io_binding(), ("cuda" if self._on_gpu else "cpu", self._index)
        # Each is one byte longer than it needs, as ORT takes no null address for an empty tensor.
        copies = [np.empty(1 if self._on_gpu else t.nbytes + 1, np.uint8) for t in inputs]
        for meta, tensor, copy in zip(session.get_inputs(), inputs, copies, strict=True):
            if self._on_gpu and tensor.nbytes:
                binding.bind_input(meta.name, *place, tensor.type, tensor.shape, tensor.address)
                continue
            self._copy(copy.ctypes.data, tensor.address, tensor.nbytes, stream)
            binding.bind_input(meta.name, "cpu", 0, tensor.type, tensor.shape, copy.ctypes.data)
        for meta in session.get_outputs():
            binding.bind_output(meta.name, *place)
        if gpu:
            gpu.synchronize(stream)
        session.run_with_iobinding(binding, run.options if run else None)
        binding.synchronize_outputs()  # The caller's options may have told the run not to wait.
        results = binding.get_outputs()
        for index, result in enumerate(results):
            to, nbytes = output(index, tuple(result.shape())), result.tensor_size_in_bytes()
            if to and nbytes:
                self._copy(to, result.data_ptr(), nbytes, stream)
        if gpu and self._on_gpu:
            gpu.synchronize(stream)  # The other session will reuse the results' memory.

    def _copy(self, to: int, source: int, nbytes: int, stream: int) -> None:
        if self._gpu:
            self._gpu.copy(to, source, nbytes, stream)
        else:
            ctypes.memmove(to, source, nbytes)
