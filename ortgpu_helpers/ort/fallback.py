"""Runs a fused node's loop in a second, plain session of ONNX Runtime (ORT).

That session is the reference in a trial, and takes the runs that the kernel refuses where no switch
has led them round the node. It has the caller's options, and the weights as initializers, so that
ORT packs them and the loop runs as it would on stock ORT. docs/run-path.md lists the cases.
"""

import ctypes
import math
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from ..device import driver
from ..fuse.context.unwrap import plain_model
from ..fuse.runtime.replay import AllocateOutput, Input
from ..graph import io
from . import compat
from .capi import values
from .state import PlainModel, State, Target, cuda_options

_LOG_ONLY_FATAL = 4  # one of ORT's log levels
_EMPTY = ctypes.create_string_buffer(1)  # ORT takes no null address, even for an empty tensor.

COPIED_OPTIONS = (
    "enable_cpu_mem_arena",
    "enable_mem_pattern",
    "enable_mem_reuse",
    "execution_mode",
    "execution_order",
    "graph_optimization_level",
    "inter_op_num_threads",
    "intra_op_num_threads",
    "use_deterministic_compute",
    "use_per_session_threads",
)
"""The properties of the caller's SessionOptions that say how to run, not what to load or save."""

_OUTER_ENTRY_WORDS = "file", "folder", "format", "ort_model", "context", "ep_fallback", "ortgpu"
"""A config entry with such a word in its key is about the outer model or its providers."""


def load_error_types() -> tuple[type[Exception], ...]:
    """Return the errors that ORT raises for a model it cannot open, as when it lacks a kernel."""
    errors = compat.error_types()
    return errors.Fail, errors.InvalidGraph, errors.NotImplemented, errors.RuntimeException


class _Opened(NamedTuple):
    session: Any
    weights: frozenset[int]
    """The inputs of the fused node that it has as initializers."""


class FallbackSession:
    """The second session of one fused node. It is opened when it is needed, and can be closed.

    `loop` is a serialised model that holds only the loop, and `constants` numbers its weights.
    With `times_copies`, a run's time includes bringing its inputs and outputs in and out.
    """

    def __init__(
        self,
        loop: bytes,
        target: Target,
        state: State,
        constants: frozenset[int] = frozenset(),
        times_copies: bool = True,
    ) -> None:
        self._loop, self._state, self._times_copies = loop, state, times_copies
        self._gpu = target.gpu  # where the node's tensors are; None for the host
        self._runs_on_gpu = target.mode == "guest"  # Only then is there a CUDA provider.
        self._device_id = self._gpu.index if self._gpu and self._runs_on_gpu else 0
        self.provider = "CUDAExecutionProvider" if self._runs_on_gpu else "CPUExecutionProvider"
        # On a GPU the weights stay inputs, so that both sessions read the one copy there.
        self._own_weights = frozenset() if self._runs_on_gpu else constants
        self._lock = threading.Lock()
        self._session: _Opened | None = None
        self._is_possible: bool | None = None
        self._input_types: list[int] = []

    @property
    def is_possible(self) -> bool:
        """Whether ORT can run the loop. It lacks kernels for some operators that we fuse."""
        if self._is_possible is None:
            try:
                with io.for_ort(plain_model(self._loop, {}, optimize=False)) as model:
                    self._open(model)
                self._is_possible = True
            except load_error_types():
                self._is_possible = False
        return self._is_possible

    @property
    def is_open(self) -> bool:
        return self._session is not None

    def open_ahead(self, plain: PlainModel) -> None:
        """Open the loop's `plain_model` now, so that no run has to wait for that."""
        try:
            self._session = _Opened(self._open(plain.model), plain.weights)
            self._is_possible = True
        except load_error_types():
            self._is_possible = False

    def close(self) -> None:
        """Give back the session's memory, once the runs that are using it have ended."""
        self._session = None

    def run(
        self,
        inputs: Sequence[Input],
        allocate_output: AllocateOutput,
        stream: int,
        run_options: Any = None,
    ) -> float:
        """Run the loop once, after the work that is queued on `stream`, and return its seconds.

        `allocate_output` may return 0 for an output that nothing reads. `run_options` are those of
        the outer run, so that they can stop this one too.
        """
        session, weights = self._session_for(inputs, stream)
        began = time.perf_counter()
        binding = session.io_binding()
        fed = [k for k in range(len(inputs)) if k not in weights]
        _copies = [  # They must outlive the run.
            self._bind_input(binding, declared.name, self._input_types[k], inputs[k], stream)
            for declared, k in zip(session.get_inputs(), fed, strict=True)
        ]
        for declared in session.get_outputs():
            device_type = "cuda" if self._runs_on_gpu else "cpu"
            binding.bind_output(declared.name, device_type, self._device_id)
        if self._gpu:
            self._gpu.synchronize(stream)  # The second session works on streams of its own.

        run_began = time.perf_counter()
        session.run_with_iobinding(binding, run_options)
        if self._runs_on_gpu:
            binding.synchronize_outputs()  # The caller's options may have told the run not to wait.
        run_seconds = time.perf_counter() - run_began

        self._deliver(binding.get_outputs(), allocate_output, stream)
        return time.perf_counter() - began if self._times_copies else run_seconds

    def _session_for(self, inputs: Sequence[Input], stream: int) -> _Opened:
        """Return the session. If it is not open, its weights are taken from a run's inputs."""
        with self._lock:
            if not self._input_types:
                declared = onnx.load_model_from_string(self._loop).graph.input
                self._input_types = [value.type.tensor_type.elem_type for value in declared]
            session = self._session
            if session is None:
                weights = {
                    k: ir.Tensor(self._on_host(self._input_types[k], inputs[k], stream))
                    for k in self._own_weights
                }
                if self._gpu:
                    self._gpu.synchronize(stream)
                with io.for_ort(plain_model(self._loop, weights, self._state.optimize)) as model:
                    session = self._session = _Opened(self._open(model), self._own_weights)
            return session

    def _open(self, model: io.OrtModel) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        for name, value in self._state.session_options.items():
            setattr(options, name, value)
        options.log_severity_level = _LOG_ONLY_FATAL  # Whatever it would log, it also raises.
        for key, value in self._entries(model.config).items():
            options.add_session_config_entry(key, value)
        provider_options = {}
        if self._runs_on_gpu:
            provider_options = {**self._state.cuda_options, **cuda_options(self._device_id)}
        with driver.keeping_current() if self._runs_on_gpu else nullcontext():
            return onnxruntime.InferenceSession(
                model.data,
                options,
                providers=[(self.provider, provider_options)],
                enable_fallback=False,
                read_config_from_model=False,
                disabled_optimizers=self._state.disabled_optimizers,
            )

    def _entries(self, own: Mapping[str, str]) -> dict[str, str]:
        """Return the caller's config entries that apply to the second session, and its `own`."""
        entries = {
            key: value
            for key, value in self._state.config.items()
            if not any(word in key for word in _OUTER_ENTRY_WORDS)
        }
        # After a run its threads would spin, and take the cores from the outer session's.
        return {**entries, **own, "session.force_spinning_stop": "1"}

    def _on_host(self, element_type: int, tensor: Input, stream: int) -> np.ndarray[Any, Any]:
        """Return a tensor's own memory if that is the host's, or else queue a copy of it."""
        dtype = values.dtype_of(element_type)
        nbytes = math.prod(tensor.shape) * dtype.itemsize
        if self._gpu or not nbytes:
            array = np.empty(tensor.shape, dtype)
            self._copy(array.ctypes.data, tensor.address, nbytes, stream)
            return array
        memory = (ctypes.c_byte * nbytes).from_address(tensor.address)
        return np.frombuffer(memoryview(memory), dtype).reshape(tensor.shape)

    def _bind_input(
        self, binding: Any, name: str, element_type: int, tensor: Input, stream: int
    ) -> object:
        """Bind an input where it lies if ORT can read it there. Or else bind and return a copy."""
        address, place, copy = tensor.address, ("cpu", 0), None
        if 0 in tensor.shape:
            address = ctypes.addressof(_EMPTY)
        elif self._runs_on_gpu:
            place = "cuda", self._device_id
        elif self._gpu:
            copy = self._on_host(element_type, tensor, stream)
            address = copy.ctypes.data
        binding.bind_input(name, *place, element_type, tensor.shape, address)
        return copy

    def _deliver(
        self,
        results: Sequence[Any],
        allocate_output: AllocateOutput,
        stream: int,
    ) -> None:
        """Copy the session's results into the node's outputs."""
        for number, result in enumerate(results):
            address = allocate_output(number, tuple(result.shape()))
            if address:
                self._copy(address, result.data_ptr(), result.tensor_size_in_bytes(), stream)
        if self._gpu and self._runs_on_gpu:
            self._gpu.synchronize(stream)  # The second session will reuse the results' memory.

    def _copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        if not nbytes:
            return
        if self._gpu:
            self._gpu.copy(target, source, nbytes, stream)
        else:
            ctypes.memmove(target, source, nbytes)
