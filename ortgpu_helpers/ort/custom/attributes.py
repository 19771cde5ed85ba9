"""Reads the attributes of a custom op's node, as the keywords for the user's function.

Numbers and strings become Python's own, lists become lists, and a tensor becomes a NumPy array.
"""

import ctypes
from collections.abc import Iterable
from ctypes import byref, c_float, c_int64, c_size_t
from typing import Any

from ...device.views import host_view
from ..capi import api, values
from ..capi.values import AttributeType


def read_all(kernel_info: int, candidates: Iterable[tuple[str, int]]) -> dict[str, Any]:
    """Return the attributes of a kernel's node, by name.

    An OrtKernelInfo cannot list them. So `candidates` has the name and type of every attribute that
    was seen on any node of this operator, and those that this node lacks are left out.
    """
    attributes = {}
    for name, kind in candidates:
        try:
            attributes[name] = _read(kernel_info, name.encode(), kind)
        except api.OrtError:
            continue
    return attributes


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _read(info: int, name: bytes, kind: int) -> Any:
    """Return one attribute. Raise `OrtError` if the node has none of that name and type."""
    match kind:
        case AttributeType.INT:
            return api.get("KernelInfoGetAttribute_int64", info, name, kind=c_int64)
        case AttributeType.FLOAT:
            return api.get("KernelInfoGetAttribute_float", info, name, kind=c_float)
        case AttributeType.INTS:
            return list(
                api.get_array("KernelInfoGetAttributeArray_int64", info, name, kind=c_int64)
            )
        case AttributeType.FLOATS:
            return list(
                api.get_array("KernelInfoGetAttributeArray_float", info, name, kind=c_float)
            )
        case AttributeType.STRING:
            return _decode(api.get_bytes("KernelInfoGetAttribute_string", info, name))
        case AttributeType.STRINGS:
            return _read_strings(info, name)
        case _:
            return _read_tensor(info, name)


def _read_strings(info: int, name: bytes) -> list[str]:
    """Return a list of strings, and free the copies that ORT has made of them."""
    allocator = api.get("GetAllocatorWithDefaultOptions")
    array, count = c_size_t(), c_size_t()
    api.call(
        "KernelInfoGetAttributeArray_string", info, name, allocator, byref(array), byref(count)
    )
    addresses = api.words_at(array.value, count.value)
    texts = [_decode(ctypes.string_at(address)) for address in addresses]
    for address in filter(None, [*addresses, array.value]):
        api.call("AllocatorFree", allocator, address)
    return texts


def _read_tensor(info: int, name: bytes) -> Any:
    """Return a tensor as a NumPy array that owns its memory."""
    allocator = api.get("GetAllocatorWithDefaultOptions")
    value = api.get("KernelInfoGetAttribute_tensor", info, name, allocator)
    try:
        tensor = values.tensor(value)
        if problem := values.why_not_plain(tensor.type):
            raise TypeError(f"attribute {_decode(name)!r} is {problem}")
        return host_view(tensor.address, tensor.shape, values.dtype_of(tensor.type), None).copy()
    finally:
        api.value("ReleaseValue", value)
