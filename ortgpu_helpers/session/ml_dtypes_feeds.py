"""Converts between arrays of the types that `ml_dtypes` adds to NumPy, and ONNX Runtime's values.

Those types are bfloat16, the 8-bit floats and the types of under 8 bits. ORT's own `run` can
neither take nor give them. So such an input is wrapped in an OrtValue, and a run with such an
output goes through an IOBinding. A `type_name` is a type as ORT spells it: `seq(tensor(float))`.
"""

import ctypes
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ..device.views import host_view
from ..ort import loader
from ..ort.capi import values

_USER_DEFINED = 2  # This is `dtype.isbuiltin` for a type that another package gave to NumPy.
_GIVEN_AS_BYTES = "float8_e4m3fn"  # ORT's `run` does give this one type, but as uint8.


def is_ml_dtype(dtype: np.dtype[Any]) -> bool:
    """Return whether this is one of the types that NumPy itself lacks."""
    return dtype.isbuiltin == _USER_DEFINED


def element_dtype(type_name: str) -> np.dtype[Any] | None:
    """Return the element type of the tensors in a type, or None if it has none that we know."""
    match = re.search(r"tensor\((\w+)\)", type_name)
    onnx_type = getattr(onnx.TensorProto, match[1].upper(), None) if match else None
    return values.dtype_of(onnx_type) if onnx_type else None


def tensor_dtype(type_name: str) -> np.dtype[Any] | None:
    """Return the element type of a plain tensor, or None for a sequence, a map or an optional."""
    return element_dtype(type_name) if type_name.startswith("tensor(") else None


def ml_dtypes_of(metas: Sequence[Any]) -> dict[str, np.dtype[Any]]:
    """Return, by name, the type of each of a session's inputs or outputs that NumPy lacks."""
    dtypes = {meta.name: element_dtype(meta.type) for meta in metas}
    return {name: x for name, x in dtypes.items() if x is not None and is_ml_dtype(x)}


def to_ort(value: Any) -> Any:
    """Return an OrtValue for an array of a type that NumPy lacks, and anything else as it is."""
    if not isinstance(value, np.ndarray | np.generic) or not is_ml_dtype(value.dtype):
        return value
    array, ort_value = np.asarray(value, order="C"), loader.runtime().OrtValue
    onnx_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    if onnx_type in values.PLAIN_TYPES:
        bits = array.view(f"u{array.itemsize}")
        return ort_value.ortvalue_from_numpy_with_onnx_type(bits, onnx_type)
    packed = onnx.numpy_helper.from_array(array).raw_data  # ORT has several items in a byte.
    result = ort_value.ortvalue_from_shape_and_type(array.shape, onnx_type)
    ctypes.memmove(result.data_ptr(), packed, len(packed))
    return result


def to_numpy(value: Any) -> Any:
    """Return a copy of an OrtValue's tensor in host memory, with one item to an element."""
    onnx_type, shape = value.element_type(), value.shape()
    if onnx_type in values.PLAIN_TYPES:
        return host_view(value.data_ptr(), shape, values.dtype_of(onnx_type), value).copy()
    packed = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    tensor = onnx.TensorProto(data_type=onnx_type, dims=shape, raw_data=packed)
    return onnx.numpy_helper.to_array(tensor)


def bind_host(binding: Any, name: str, value: Any, type_name: str) -> object:
    """Bind an input that is not a GPU array, and return what must outlive the run."""
    if "seq(" in type_name or "map(" in type_name or "string" in type_name:
        raise TypeError(
            f"input {name!r} is a {type_name}, which ONNX Runtime cannot take in a run that gives "
            "GPU arrays or a type that NumPy lacks"
        )
    if isinstance(value, list):  # As ORT's `run` does.
        value = np.array(value, element_dtype(type_name))
    value = to_ort(value)
    if isinstance(value, loader.runtime().OrtValue):
        binding.bind_ortvalue_input(name, value)
    elif value is not None:
        value = np.asarray(value, order="C")
        binding.bind_cpu_input(name, value)
    return value


def input_types(session: Any) -> dict[str, str]:
    """Return the type's name for everything that a run may be fed."""
    metas = *session.get_inputs(), *session.get_overridable_initializers()
    return {meta.name: meta.type for meta in metas}


def need_binding(dtypes: Mapping[str, np.dtype[Any]], names: Sequence[str]) -> bool:
    """Return whether ORT's `run` cannot give one of these outputs at all."""
    return any(dtypes[name].name != _GIVEN_AS_BYTES for name in names if name in dtypes)


def from_bytes(result: Any, dtype: np.dtype[Any] | None) -> Any:
    """Return what ORT's `run` gave as bytes in its true type. With no `dtype` it stays as it is."""
    if dtype is None or result is None:
        return result
    if isinstance(result, list):
        return [from_bytes(item, dtype) for item in result]
    return result.view(dtype)


def bind(session: Any, names: Sequence[str], feeds: Mapping[str, Any]) -> tuple[Any, object]:
    """Return an IOBinding with these outputs in host memory, and what must outlive its run."""
    binding, types = session.io_binding(), input_types(session)
    inputs = [bind_host(binding, name, x, types.get(name, "")) for name, x in feeds.items()]
    for name in dict.fromkeys(names):
        binding.bind_output(name, "cpu")
    return binding, inputs


def from_binding(session: Any, name: str, value: Any, has_ml_dtype: bool) -> Any:
    """Return an output of an IOBinding in the form in which `run` would give it."""
    if not value.has_value():
        return None
    if value.is_tensor():
        return to_numpy(value) if has_ml_dtype else value.numpy()
    converter = session.io_binding()  # Nothing else turns a sequence or a map into Python's.
    converter.bind_ortvalue_output(name, loader.runtime().OrtValue(value))
    return converter.copy_outputs_to_cpu()[0]
