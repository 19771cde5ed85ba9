"""Takes a run's feeds, of which some are GPU arrays, and gives its outputs as CuPy arrays.

The run goes through an IOBinding, so that no GPU array touches the host. The outputs are views of
ONNX Runtime's (ORT's) own memory.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import onnx

from .. import arrays
from ..device import Device, DeviceError, interop, signals, stream_handle
from ..ort import loader
from ..ort.capi import values
from . import ml_dtypes_feeds

if TYPE_CHECKING:
    from ..device.cuda import Cuda

_ALIGNMENT = 16  # Bytes. The CUDA provider's kernels load vectors, as its own memory is aligned.
_DEFAULT_STREAMS = 0, 1  # Both handles name CUDA's default stream.


def _gpu_of(value: object) -> int | None:
    """Return the GPU that holds a feed, or None. An OrtValue is left to ORT, wherever it is."""
    return None if isinstance(value, loader.runtime().OrtValue) else interop.gpu_of(value)


def _as_cuda(device: Device) -> "Cuda | None":
    return cast("Cuda", device) if device.is_cuda else None


def has_gpu_arrays(feeds: Mapping[str, Any]) -> bool:
    """Return whether any feed is another library's array on a GPU."""
    return any(type(x) is not np.ndarray and _gpu_of(x) is not None for x in feeds.values())


def wait_for_caller(device: Device, stream: object) -> None:
    """Wait on the host for the caller's stream, as ORT's own cannot be reached before a run."""
    handle = stream_handle(stream)
    if gpu := _as_cuda(device):
        gpu.synchronize(gpu.current_stream() if stream is None else handle)


def run(
    session: Any,
    device: Device,
    names: Sequence[str] | None,
    feeds: Mapping[str, Any],
    run_options: Any,
    stream: object,
) -> list[Any]:
    """Run a session on `device` after the work on `stream`, and return the named outputs."""
    gpu = _common_gpu(device, feeds)
    handle = gpu.current_stream() if stream is None else stream_handle(stream)
    binding, types = session.io_binding(), ml_dtypes_feeds.input_types(session)
    views, host_inputs = [], []
    for name, value in feeds.items():
        if _gpu_of(value) is None:
            host_inputs.append(ml_dtypes_feeds.bind_host(binding, name, value, types.get(name, "")))
            continue
        view = _dense_view(value, gpu, handle)
        views.append(view)
        if view.address:
            onnx_type = onnx.helper.np_dtype_to_tensor_dtype(view.dtype)
            binding.bind_input(name, "cuda", gpu.index, onnx_type, view.shape, view.address)
        else:  # The array is empty, and ORT takes no null address.
            empty = np.empty(view.shape, view.dtype)
            host_inputs.append(ml_dtypes_feeds.bind_host(binding, name, empty, ""))
    names = names or [meta.name for meta in session.get_outputs()]
    _bind_outputs(session, binding, names, gpu)
    for producer in {view.producer for view in views if view.producer is not None} - {handle}:
        gpu.synchronize(producer)
    session.run_with_iobinding(binding, run_options, stream=handle)

    results = dict(zip(dict.fromkeys(names), binding.get_outputs(), strict=True))
    # Each output array holds this lease, which keeps ORT's memory until the last array is dropped.
    owners = [session, binding, results, views]
    lease = signals.finalizer(partial(_release, gpu, owners, stream, handle))
    return [
        gpu.view(value.data_ptr(), value.shape(), values.dtype_of(value.element_type()), lease)
        for value in map(results.__getitem__, names)
    ]


def _common_gpu(device: Device, feeds: Mapping[str, Any]) -> "Cuda":
    """Return the session's GPU. Raises `ValueError` if a GPU array is anywhere else."""
    gpu = _as_cuda(device)
    for name, value in feeds.items():
        index = _gpu_of(value)
        if index is not None and (gpu is None or index != gpu.index):
            raise ValueError(
                f"input {name!r} is on cuda:{index}, but the session is on {device.name}"
            )
    assert gpu is not None  # At least one feed is a GPU array.
    return gpu


def _dense_view(array: Any, gpu: "Cuda", stream: int) -> interop.View:
    """Return a view of the array, or of a copy if ORT cannot read it as it lies."""
    view = interop.view(array, gpu, stream)
    if view.strides is None and view.address % _ALIGNMENT == 0:
        return view
    copy = arrays.transpose(array, range(len(view.shape)), stream=stream)
    return interop.view(copy, gpu, stream)


def _bind_outputs(session: Any, binding: Any, names: Sequence[str], gpu: "Cuda") -> None:
    """Have ORT allocate these outputs on the GPU. Raises for one that cannot be a CuPy array."""
    types = {meta.name: meta.type for meta in session.get_outputs()}
    for name in dict.fromkeys(names):
        if name not in types:
            raise ValueError(f"the model has no output {name!r}; it has {list(types)}")
        dtype = ml_dtypes_feeds.tensor_dtype(types[name])
        if dtype is None or onnx.helper.np_dtype_to_tensor_dtype(dtype) not in values.PLAIN_TYPES:
            raise TypeError(f"output {name!r} is a {types[name]}, which cannot be a GPU array")
        binding.bind_output(name, "cuda", gpu.index)


def _release(gpu: "Cuda", owners: list[Any], stream: object, handle: int) -> None:
    """Give a run's memory back, once the caller's kernels can no longer be reading it.

    ORT reuses freed memory at once, so this waits for the run's stream and the current one.
    """
    with suppress(DeviceError):
        current = gpu.current_stream()
        # Holding a stream object keeps its stream alive. One known only by its handle may be gone.
        is_bare_handle = stream is None or hasattr(stream, "__index__")
        if is_bare_handle and handle != current and handle not in _DEFAULT_STREAMS:
            gpu.synchronize(None)
        else:
            for waited_for in {current, handle}:
                gpu.synchronize(waited_for)
    while owners:
        owners.pop()  # The session goes last.
