"""Runs a session on bfloat16 and float8 NumPy arrays, which ORT's own `run` cannot take."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ..device.views import host_view
from ..ort import loader
from ..ort.capi import values

_USER_DEFINED = 2  # `dtype.isbuiltin` of the types that ml_dtypes adds


def _is_narrow(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.isbuiltin == _USER_DEFINED


def is_needed(feeds: Mapping[str, Any]) -> bool:
    return any(map(_is_narrow, feeds.values()))


def bind_host(binding: Any, name: str, value: Any) -> object:
    """Bind an input that is not a GPU array. The result must outlive the run."""
    if isinstance(value, loader.runtime().OrtValue):
        binding.bind_ortvalue_input(name, value)
        return value
    array = np.asarray(value, order="C")
    if _is_narrow(array):
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        binding.bind_input(name, "cpu", 0, kind, array.shape, array.ctypes.data)
    else:
        binding.bind_cpu_input(name, array)
    return array


def run(
    session: Any, names: Sequence[str] | None, feeds: Mapping[str, Any], run_options: Any
) -> list[Any]:
    binding = session.io_binding()
    held = [bind_host(binding, name, value) for name, value in feeds.items()]
    names = names or [meta.name for meta in session.get_outputs()]
    for name in dict.fromkeys(names):
        binding.bind_output(name, "cpu")
    session.run_with_iobinding(binding, run_options)
    results = dict(zip(dict.fromkeys(names), map(_to_numpy, binding.get_outputs()), strict=True))
    del held
    return [results[name] for name in names]


def _to_numpy(value: Any) -> Any:
    if not value.is_tensor() or value.element_type() not in values.PLAIN_TYPES:
        return value.numpy()
    dtype = values.dtype_of(value.element_type())
    return host_view(value.data_ptr(), value.shape(), dtype, value).copy()
