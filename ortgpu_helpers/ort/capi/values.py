"""OrtValues, types and attributes, read through the C API."""

import ctypes
from ctypes import byref, c_int, c_int64, c_size_t
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx

from . import api, native

_Type = onnx.TensorProto
# Every type whose items are whole bytes of one size.
PLAIN_TYPES = frozenset(
    getattr(_Type, name)
    for name in """FLOAT UINT8 INT8 UINT16 INT16 INT32 INT64 BOOL FLOAT16 DOUBLE UINT32
    UINT64 COMPLEX64 COMPLEX128 BFLOAT16 FLOAT8E4M3FN FLOAT8E4M3FNUZ
    FLOAT8E5M2 FLOAT8E5M2FNUZ FLOAT8E8M0""".split()
)
STRING_TYPE = _Type.STRING
_TENSOR, _SEQUENCE = 1, 2
_KINDS = {2: "a sequence", 3: "a map", 4: "opaque", 5: "a sparse tensor", 6: "an optional"}
INT, INTS, FLOAT, FLOATS, STRING, STRINGS, GRAPH, TENSOR = range(1, 9)  # OrtOpAttrType


class _Described(ctypes.Structure):
    _fields_ = (
        *[(name, c_size_t) for name in ("data", "bytes", "rank", "shape")],
        ("type", c_int),
    )


class OrtTensor(NamedTuple):
    address: int
    shape: tuple[int, ...]
    type: int  # an onnx.TensorProto.DataType
    nbytes: int

    def __str__(self) -> str:
        return f"{type_name(self.type)} {self.shape}"


def tensor(value: int) -> OrtTensor:
    out = _Described()
    api.check(native.shim().ortgpu_describe(value, byref(out)))
    return OrtTensor(out.data, tuple(api.words_at(out.shape, out.rank)), out.type, out.bytes)


def input_of(context: int, index: int) -> OrtTensor | None:
    value = api.get("KernelContext_GetInput", context, index)
    return tensor(value) if value else None


def output_of(context: int, index: int, shape: tuple[int, ...]) -> OrtTensor | None:
    """Allocate an output, unless the node leaves it out."""
    sizes = (c_int64 * len(shape))(*shape)
    value = api.get("KernelContext_GetOutput", context, index, sizes, len(shape))
    return tensor(value) if value else None


def stream_of(context: int) -> int:
    return api.get("KernelContext_GetGPUComputeStream", context)


@cache
def dtype_of(element_type: int) -> np.dtype[Any]:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))


def type_name(element_type: int) -> str:
    known = element_type in _Type.DataType.values()
    if element_type in PLAIN_TYPES:
        return dtype_of(element_type).name
    return _Type.DataType.Name(element_type).lower() if known else f"type {element_type}"


def unfit_type(element_type: int) -> str:
    """Why items of a type cannot be moved as plain bytes, or nothing."""
    if element_type in PLAIN_TYPES:
        return ""
    if element_type == STRING_TYPE:
        return "a string tensor"
    return f"of the sub-byte or unknown type {type_name(element_type)}"


def read_type(type_info: int) -> int | str:
    """A tensor's element type, or else words for what it is."""
    kind = api.get_int("GetOnnxTypeFromTypeInfo", type_info) if type_info else 0
    if kind != _TENSOR:
        return _KINDS.get(kind, "of unknown type")
    return api.get_int("GetTensorElementType", api.get("CastTypeInfoToTensorInfo", type_info))


def holds_strings(type_info: int) -> bool:
    """Whether it is a tensor of strings, or a sequence of those."""
    if not type_info or api.get_int("GetOnnxTypeFromTypeInfo", type_info) != _SEQUENCE:
        return read_type(type_info) == STRING_TYPE
    piece = api.get("GetSequenceElementType", api.get("CastTypeInfoToSequenceTypeInfo", type_info))
    found = holds_strings(piece)
    api.value("ReleaseTypeInfo", piece)
    return found


def names_of(function: str, node: int) -> list[str]:
    """Those of a node's inputs or outputs; a blank one is empty."""
    return [api.get_text("GetValueInfoName", v) if v else "" for v in api.get_list(function, node)]


def attributes_of(node: int) -> dict[str, tuple[int, int]]:
    """Each attribute's type and handle, by name."""
    return {
        api.get_text("OpAttr_GetName", handle): (api.get_int("OpAttr_GetType", handle), handle)
        for handle in api.get_list("Node_GetAttributes", node)
    }


def read_attribute(kind: int, handle: int) -> Any:
    """A number, a list of numbers, or bytes."""
    size = c_size_t()
    api.value("ReleaseStatus", api.value("ReadOpAttr", handle, kind, None, 0, byref(size)))
    data = ctypes.create_string_buffer(size.value)
    api.call("ReadOpAttr", handle, kind, data, size.value, byref(size))
    if kind == STRING:
        return data.raw
    numbers = np.frombuffer(data.raw, np.int64 if kind in (INT, INTS) else np.float32).tolist()
    return numbers[0] if kind in (INT, FLOAT) else numbers
