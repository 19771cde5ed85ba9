"""Runs a fused node's loop in a second, plain session of ONNX Runtime (ORT).

This is the last resort for a run that the fused kernel refuses, where no switch has led the run
round the node. It takes the node's input tensors, and copies the session's results into the node's
outputs. docs/run-path.md lists the cases.
"""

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
from . import compat
from .capi import values
from .capi.runs import OrtCall
from .state import State, Target, cuda_options

_LOG_ONLY_FATAL = 4  # one of ORT's log levels


def load_error_types() -> tuple[type[Exception], ...]:
    """Return the errors that ORT raises for a model it cannot open, as when it lacks a kernel."""
    errors = compat.error_types()
    return errors.Fail, errors.InvalidGraph, errors.NotImplemented, errors.RuntimeException


class FallbackSession:
    """The second session of one fused node. It is opened when it is first needed."""

    def __init__(self, loop: bytes, target: Target, state: State) -> None:
        """`loop` is a serialised model that holds only the loop."""
        self._loop = loop
        self._state = state
        self._gpu = target.gpu  # where the node's tensors are; None for the host
        self._runs_on_gpu = target.mode == "guest"  # Only then is there a CUDA provider.
        self._device_id = self._gpu.index if self._gpu and self._runs_on_gpu else 0
        self.provider = "CUDAExecutionProvider" if self._runs_on_gpu else "CPUExecutionProvider"
        self._lock = threading.Lock()
        self._session: Any = None

    @cached_property
    def is_possible(self) -> bool:
        """Whether ORT can run the loop. It lacks kernels for some operators that we fuse."""
        try:
            self._get_session()
        except load_error_types():
            return False
        return True

    def _get_session(self) -> Any:
        with self._lock, driver.keeping_current() if self._runs_on_gpu else nullcontext():
            if self._session is None:
                self._session = self._open_session()
        return self._session

    def _open_session(self) -> Any:
        """Repair the loop as for any session of ours, and open it with the caller's settings."""
        import onnxruntime

        model = io.load(self._loop)
        localise_quantised_weights(model.graph.all_nodes())
        names.make_unique(model)
        repair(model)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._state.threads
        options.log_severity_level = _LOG_ONLY_FATAL  # Whatever it would log, it also raises.
        provider_options = {}
        if self._runs_on_gpu:
            provider_options = {**self._state.cuda_options, **cuda_options(self._device_id)}
        return onnxruntime.InferenceSession(
            io.to_proto(model).SerializeToString(),
            options,
            providers=[(self.provider, provider_options)],
            enable_fallback=False,
        )

    def run(
        self,
        inputs: Sequence[values.OrtTensor],
        allocate_output: Callable[[int, tuple[int, ...]], int],
        stream: int,
        call: OrtCall | None,
    ) -> None:
        """Run the loop once, after the work that is queued on `stream`.

        `allocate_output(index, shape)` returns the address of one of the node's outputs, or 0 if
        nothing reads it. The options of `call`, the outer run, can stop this one too.
        """
        session = self._get_session()
        binding = session.io_binding()
        _buffers = [  # They must outlive the run.
            self._bind_input(binding, declared.name, tensor, stream)
            for declared, tensor in zip(session.get_inputs(), inputs, strict=True)
        ]
        for declared in session.get_outputs():
            device_type = "cuda" if self._runs_on_gpu else "cpu"
            binding.bind_output(declared.name, device_type, self._device_id)
        if self._gpu:
            self._gpu.synchronize(stream)  # The second session works on streams of its own.
        session.run_with_iobinding(binding, call.options if call else None)
        binding.synchronize_outputs()  # The caller's options may have told the run not to wait.

        results = binding.get_outputs()
        for index, result in enumerate(results):
            address = allocate_output(index, tuple(result.shape()))
            nbytes = result.tensor_size_in_bytes()
            if address and nbytes:
                self._copy(address, result.data_ptr(), nbytes, stream)
        if self._gpu and self._runs_on_gpu:
            self._gpu.synchronize(stream)  # The second session will reuse the results' memory.

    def _bind_input(self, binding: Any, name: str, tensor: values.OrtTensor, stream: int) -> object:
        """Bind an input where it lies on the GPU, or else a copy on the host, which is returned."""
        if self._runs_on_gpu and tensor.nbytes:
            place = "cuda", self._device_id
            binding.bind_input(name, *place, tensor.type, tensor.shape, tensor.address)
            return None
        # It has a spare byte, as ORT takes no null address even for an empty tensor.
        buffer = np.empty(tensor.nbytes + 1, np.uint8)
        self._copy(buffer.ctypes.data, tensor.address, tensor.nbytes, stream)
        binding.bind_input(name, "cpu", 0, tensor.type, tensor.shape, buffer.ctypes.data)
        return buffer

    def _copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        if self._gpu:
            self._gpu.copy(target, source, nbytes, stream)
        else:
            ctypes.memmove(target, source, nbytes)
