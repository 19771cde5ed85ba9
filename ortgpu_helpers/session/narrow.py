"""Arrays of the types that `ml_dtypes` adds to NumPy, which ORT's own `run` cannot take or give."""

import ctypes
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ..device.views import host_view
from ..ort import loader
from ..ort.capi import values

_USER_DEFINED = 2  # `dtype.isbuiltin` of those types
_AS_BYTES = "float8_e4m3fn"  # ORT's `run` gives this one, as uint8.


def element_dtype(kind: str) -> np.dtype[Any] | None:
    """That of the tensors in a type as ORT spells it, such as `seq(tensor(float))`."""
    found = re.search(r"tensor\((\w+)\)", kind)
    number = found and getattr(onnx.TensorProto, found[1].upper(), None)
    return values.dtype_of(number) if number else None


def among(metas: Sequence[Any]) -> dict[str, np.dtype[Any]]:
    """The inputs or outputs that are narrow."""
    dtypes = {meta.name: element_dtype(meta.type) for meta in metas}
    return {k: x for k, x in dtypes.items() if x is not None and x.isbuiltin == _USER_DEFINED}


def to_ort(value: Any) -> Any:
    """An OrtValue for a narrow array. Anything else stays as it is."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.isbuiltin != _USER_DEFINED:
        return value
    array, make = np.asarray(value, order="C"), loader.runtime().OrtValue
    kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    if kind in values.PLAIN_TYPES:
        return make.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), kind)
    packed = onnx.numpy_helper.from_array(array).raw_data  # ORT has several items in a byte.
    made = make.ortvalue_from_shape_and_type(array.shape, kind)
    ctypes.memmove(made.data_ptr(), packed, len(packed))
    return made


def to_numpy(value: Any) -> Any:
    """A copy of a tensor in host memory."""
    kind, shape = value.element_type(), value.shape()
    if kind in values.PLAIN_TYPES:
        return host_view(value.data_ptr(), shape, values.dtype_of(kind), value).copy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return onnx.numpy_helper.to_array(onnx.TensorProto(data_type=kind, dims=shape, raw_data=data))


def bind_host(binding: Any, name: str, value: Any, kind: str) -> object:
    """Bind an input of that type that is not a GPU array. The result must outlive the run."""
    if "seq(" in kind or "map(" in kind or "string" in kind:
        raise TypeError(
            f"input {name!r} is a {kind}, which ONNX Runtime cannot take in a run that gives GPU "
            "arrays or a type that NumPy lacks"
        )
    if isinstance(value, list):  # As ORT's `run` does.
        value = np.array(value, element_dtype(kind))
    value = to_ort(value)
    if isinstance(value, loader.runtime().OrtValue):
        binding.bind_ortvalue_input(name, value)
    elif value is not None:
        binding.bind_cpu_input(name, value := np.asarray(value, order="C"))
    return value


def input_types(session: Any) -> dict[str, str]:
    metas = *session.get_inputs(), *session.get_overridable_initializers()
    return {meta.name: meta.type for meta in metas}


def need_binding(dtypes: Mapping[str, np.dtype[Any]], names: Sequence[str]) -> bool:
    return any(dtypes[name].name != _AS_BYTES for name in names if name in dtypes)


def viewed(result: Any, dtype: np.dtype[Any] | None) -> Any:
    """What ORT gave as bytes, in its own type."""
    if dtype is None or result is None:
        return result
    return [viewed(x, dtype) for x in result] if isinstance(result, list) else result.view(dtype)


def bind(session: Any, names: Sequence[str], feeds: Mapping[str, Any]) -> tuple[Any, object]:
    """An IOBinding in host memory, and what must outlive its run."""
    binding, kinds = session.io_binding(), input_types(session)
    held = [bind_host(binding, name, x, kinds.get(name, "")) for name, x in feeds.items()]
    for name in dict.fromkeys(names):
        binding.bind_output(name, "cpu")
    return binding, held


def result(session: Any, name: str, value: Any, narrow: bool) -> Any:
    """What `run` would give for an output of a binding."""
    if not value.has_value():
        return None
    if value.is_tensor():
        return to_numpy(value) if narrow else value.numpy()
    other = session.io_binding()  # Nothing else turns a sequence or a map into Python's.
    other.bind_ortvalue_output(name, loader.runtime().OrtValue(value))
    return other.copy_outputs_to_cpu()[0]
