"""Runs a session on GPU arrays, so that inputs and outputs never touch the host."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import onnx

from .. import arrays
from ..device import Device, DeviceError, interop, signals, stream_handle
from ..ort import loader
from ..ort.capi import values
from . import narrow


def _gpu_of(value: object) -> int | None:
    return None if isinstance(value, loader.runtime().OrtValue) else interop.gpu_of(value)


def has_gpu_arrays(feeds: Mapping[str, Any]) -> bool:
    return any(type(x) is not np.ndarray and _gpu_of(x) is not None for x in feeds.values())


def wait_for_caller(device: Device, stream: object) -> None:
    """ORT's stream cannot be reached before a run, so the host waits for the caller's."""
    handle = stream_handle(stream)
    if device.is_cuda:
        gpu = interop.cuda(int(device.name[5:]))
        gpu.synchronize(gpu.current_stream() if stream is None else handle)


def run(
    session: Any,
    device: Device,
    names: Sequence[str] | None,
    feeds: Mapping[str, Any],
    run_options: Any,
    stream: object,
) -> list[Any]:
    for name, value in feeds.items():
        if (index := _gpu_of(value)) is not None and f"cuda:{index}" != device.name:
            raise ValueError(
                f"input {name!r} is on cuda:{index}, but the session is on {device.name}"
            )
    gpu = interop.cuda(int(device.name[5:]))
    handle = gpu.current_stream() if stream is None else stream_handle(stream)
    binding, views, hosted = session.io_binding(), [], []
    kinds = narrow.input_types(session)
    for name, value in feeds.items():
        if _gpu_of(value) is None:
            hosted.append(narrow.bind_host(binding, name, value, kinds.get(name, "")))
        else:
            view = interop.view(value, gpu, handle)
            # The CUDA provider's kernels count on the alignment of its own allocations.
            if view.strides is not None or view.address % 16:
                dense = arrays.transpose(value, range(len(view.shape)), stream=handle)
                view = interop.view(dense, gpu, handle)
            kind = onnx.helper.np_dtype_to_tensor_dtype(view.dtype)
            if view.address:
                binding.bind_input(name, "cuda", gpu.index, kind, view.shape, view.address)
            else:
                hosted.append(narrow.bind_host(binding, name, np.empty(view.shape, view.dtype), ""))
            views.append(view)
    types = {meta.name: meta.type for meta in session.get_outputs()}
    for name in dict.fromkeys(names := names or list(types)):
        if name not in types:
            raise ValueError(f"the model has no output {name!r}; it has {list(types)}")
        dtype = narrow.element_dtype(types[name]) if types[name].startswith("tensor(") else None
        if dtype is None or onnx.helper.np_dtype_to_tensor_dtype(dtype) not in values.PLAIN_TYPES:
            raise TypeError(f"output {name!r} is a {types[name]}, which cannot be a GPU array")
        binding.bind_output(name, "cuda", gpu.index)
    for producer in {view.producer for view in views if view.producer is not None} - {handle}:
        gpu.synchronize(producer)
    session.run_with_iobinding(binding, run_options, stream=handle)
    results = dict(zip(dict.fromkeys(names), binding.get_outputs(), strict=True))
    # It keeps ORT's memory for as long as any array shows it.
    held = [session, binding, results, views]
    lease = signals.finalizer(partial(_outwait, gpu, held, stream, handle))
    return [
        gpu.view(value.data_ptr(), value.shape(), values.dtype_of(value.element_type()), lease)
        for value in map(results.__getitem__, names)
    ]


def _outwait(gpu: Any, held: list[Any], stream: object, handle: int) -> None:
    """ORT reuses freed memory at once, but the caller's kernels may still be reading it."""
    with suppress(DeviceError):
        handles = {gpu.current_stream(), handle}
        # This call keeps a stream object alive, and the default one lasts. Others may be gone.
        bare = stream is None or hasattr(stream, "__index__")
        for each in [None] if bare and len(handles) > 1 and handle > 1 else handles:
            gpu.synchronize(each)
    while held:
        held.pop()  # The session goes last.
