"""Reads ONNX Runtime's (ORT's) tensors, types and node attributes through its C API.

Each function takes the address of one of ORT's objects, and returns Python values. A "plain" type
is one whose items are whole bytes of a fixed size, so that its tensors can be moved as memory.
"""

import ctypes
from ctypes import byref, c_int64, c_size_t
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx

from . import api, fields, native

_DataType = onnx.TensorProto.DataType
PLAIN_TYPES = frozenset(
    _DataType.Value(name)
    for name in """FLOAT UINT8 INT8 UINT16 INT16 INT32 INT64 BOOL FLOAT16 DOUBLE UINT32
    UINT64 COMPLEX64 COMPLEX128 BFLOAT16 FLOAT8E4M3FN FLOAT8E4M3FNUZ
    FLOAT8E5M2 FLOAT8E5M2FNUZ FLOAT8E8M0""".split()
)

# ORT's enum ONNXType, and words for what is not a tensor.
_UNKNOWN, _TENSOR, _SEQUENCE, _MAP, _OPAQUE, _SPARSE_TENSOR, _OPTIONAL = range(7)
_NOT_TENSORS = {
    _SEQUENCE: "a sequence",
    _MAP: "a map",
    _OPAQUE: "opaque",
    _SPARSE_TENSOR: "a sparse tensor",
    _OPTIONAL: "an optional",
}


class AttributeType(IntEnum):
    """ORT's enum OrtOpAttrType."""

    UNDEFINED = 0
    INT = 1
    INTS = 2
    FLOAT = 3
    FLOATS = 4
    STRING = 5
    STRINGS = 6
    GRAPH = 7
    TENSOR = 8


class Attribute(NamedTuple):
    """An attribute of a node, which has not been read yet."""

    type: int  # an AttributeType
    handle: int  # an OrtOpAttr


class OrtTensor(NamedTuple):
    """The description of a tensor whose memory ORT owns."""

    address: int
    shape: tuple[int, ...]
    type: int  # an onnx.TensorProto.DataType
    nbytes: int

    def __str__(self) -> str:
        return f"{type_name(self.type)} {self.shape}"


def tensor(value: int) -> OrtTensor:
    """Describe an OrtValue. Raise `OrtError` if it is not a tensor."""
    out = fields.Tensor()
    api.check(native.shim().ortgpu_describe(value, byref(out)))
    return OrtTensor(out.data, tuple(api.words_at(out.shape, out.rank)), out.type, out.bytes)


def input_of(context: int, index: int) -> OrtTensor | None:
    """Return an input of the kernel that is running, or None if the node leaves it out."""
    value = api.get("KernelContext_GetInput", context, index)
    return tensor(value) if value else None


def output_of(context: int, index: int, shape: tuple[int, ...]) -> OrtTensor | None:
    """Allocate an output of the kernel that is running. Return None if the node leaves it out."""
    sizes = (c_int64 * len(shape))(*shape)
    value = api.get("KernelContext_GetOutput", context, index, sizes, len(shape))
    return tensor(value) if value else None


def stream_of(context: int) -> int:
    """Return the handle of the stream on which a kernel must work. It is 0 on the host."""
    return api.get("KernelContext_GetGPUComputeStream", context)


def node_name(kernel_info: int) -> str:
    """Return the name of the node for which a kernel is being made."""
    return api.get_bytes("KernelInfo_GetNodeName", kernel_info).decode(errors="replace")


@cache
def dtype_of(element_type: int) -> np.dtype[Any]:
    """Return the NumPy type of an ONNX element type."""
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))


def type_name(element_type: int) -> str:
    """Return the name of an element type for a message: NumPy's name, if it is a plain type."""
    if element_type in PLAIN_TYPES:
        return dtype_of(element_type).name
    if element_type in _DataType.values():
        return _DataType.Name(element_type).lower()
    return f"type {element_type}"


def why_not_plain(value_type: int | str) -> str:
    """Return words such as "a string tensor" for a type that is not plain, or else nothing.

    The argument is an element type, or a result of `read_type`.
    """
    if isinstance(value_type, str):
        return value_type
    if value_type in PLAIN_TYPES:
        return ""
    if value_type == onnx.TensorProto.STRING:
        return "a string tensor"
    return f"of the sub-byte or unknown type {type_name(value_type)}"


def _kind_of(type_info: int) -> int:
    return api.get_int("GetOnnxTypeFromTypeInfo", type_info) if type_info else _UNKNOWN


def read_type(type_info: int) -> int | str:
    """Return the element type in an OrtTypeInfo, or words such as "a map" if it is no tensor's."""
    kind = _kind_of(type_info)
    if kind != _TENSOR:
        return _NOT_TENSORS.get(kind, "of unknown type")
    return api.get_int("GetTensorElementType", api.get("CastTypeInfoToTensorInfo", type_info))


def holds_strings(type_info: int) -> bool:
    """Return whether an OrtTypeInfo is that of a string tensor, or of a sequence of those."""
    if _kind_of(type_info) != _SEQUENCE:
        return read_type(type_info) == onnx.TensorProto.STRING
    sequence_info = api.get("CastTypeInfoToSequenceTypeInfo", type_info)
    item_info = api.get("GetSequenceElementType", sequence_info)
    try:
        return holds_strings(item_info)
    finally:
        api.value("ReleaseTypeInfo", item_info)


def names_of(function: str, node: int) -> list[str]:
    """Return the names of the values that `function`, such as "Node_GetInputs", lists for a node.

    A value that the node leaves out has an empty name.
    """
    node_values = api.get_list(function, node)
    return [api.get_text("GetValueInfoName", value) if value else "" for value in node_values]


def attributes_of(node: int) -> dict[str, Attribute]:
    """Return the attributes of an OrtNode, by name."""
    return {
        api.get_text("OpAttr_GetName", handle): attribute_at(handle)
        for handle in api.get_list("Node_GetAttributes", node)
    }


def attribute_at(handle: int) -> Attribute:
    """Return the attribute that an OrtOpAttr stands for."""
    return Attribute(api.get_int("OpAttr_GetType", handle), handle)


def read_attribute(attribute: Attribute) -> Any:
    """Return the value of an attribute that is a number, a list of numbers, or a string (bytes)."""
    kind, handle = attribute
    nbytes = c_size_t()
    # The first call fails for lack of a buffer, but tells its size.
    api.value("ReleaseStatus", api.value("ReadOpAttr", handle, kind, None, 0, byref(nbytes)))
    data = ctypes.create_string_buffer(nbytes.value)
    api.call("ReadOpAttr", handle, kind, data, nbytes.value, byref(nbytes))
    if kind == AttributeType.STRING:
        return data.raw
    is_integer = kind in (AttributeType.INT, AttributeType.INTS)
    numbers = np.frombuffer(data.raw, np.int64 if is_integer else np.float32).tolist()
    return numbers[0] if kind in (AttributeType.INT, AttributeType.FLOAT) else numbers
