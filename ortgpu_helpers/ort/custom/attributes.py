"""A custom node's attributes, as Python values."""

import ctypes
from collections.abc import Iterable
from ctypes import byref, c_size_t
from typing import Any

from ...device.views import host_view
from ..capi import api, values


def read_all(info: int, kinds: Iterable[tuple[str, int]]) -> dict[str, Any]:
    """`kinds` has the names and types seen on any node of this operator; this one may lack some."""
    found = {}
    for name, kind in kinds:
        try:
            found[name] = _read(info, name.encode(), kind)
        except api.OrtError:
            continue
    return found


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _read(info: int, name: bytes, kind: int) -> Any:
    number = ctypes.c_int64 if kind in (values.INT, values.INTS) else ctypes.c_float
    suffix = "int64" if number is ctypes.c_int64 else "float"
    if kind in (values.INT, values.FLOAT):
        return api.get(f"KernelInfoGetAttribute_{suffix}", info, name, kind=number)
    if kind in (values.INTS, values.FLOATS):
        return list(api.get_array(f"KernelInfoGetAttributeArray_{suffix}", info, name, kind=number))
    if kind == values.STRING:
        return _text(api.get_bytes("KernelInfoGetAttribute_string", info, name))
    allocator = api.get("GetAllocatorWithDefaultOptions")
    if kind == values.STRINGS:
        array, count = c_size_t(), c_size_t()
        api.call(
            "KernelInfoGetAttributeArray_string", info, name, allocator, byref(array), byref(count)
        )
        items = api.words_at(array.value, count.value)
        texts = [_text(ctypes.string_at(item)) for item in items]
        for address in filter(None, [*items, array.value]):
            api.call("AllocatorFree", allocator, address)
        return texts
    value = api.get("KernelInfoGetAttribute_tensor", info, name, allocator)
    try:
        tensor = values.tensor(value)
        if problem := values.unfit_type(tensor.type):
            raise TypeError(f"attribute {_text(name)!r} is {problem}")
        return host_view(tensor.address, tensor.shape, values.dtype_of(tensor.type), None).copy()
    finally:
        api.value("ReleaseValue", value)
