"""Calls into ONNX Runtime's C API, by name. Every argument is an integer, bytes or a reference."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

from . import abi

FAIL, INVALID_ARGUMENT = 1, 2

_addresses: dict[str, int] = {}


class OrtError(RuntimeError):
    """A status that ONNX Runtime returned."""


def word_at(address: int, index: int = 0) -> int:
    return c_size_t.from_address(address + 8 * index).value


def words_at(address: int, count: int) -> list[int]:
    return list((c_size_t * count).from_address(address)) if count else []


def put(address: int, value: int, index: int = 0) -> None:
    c_size_t.from_address(address + 8 * index).value = value


def text_at(address: int | None) -> str:
    return ctypes.string_at(address).decode(errors="replace") if address else ""


def bind(base: int) -> None:
    """Find the functions, given the `OrtApiBase` of the ORT that loaded us."""
    if _addresses:
        return

    def read(table: str, address: int) -> None:
        _addresses.update({n: word_at(address, i) for n, i in abi.FUNCTIONS[table].items()})

    get_api = ctypes.CFUNCTYPE(c_void_p, ctypes.c_uint32)(word_at(base))
    read("OrtApi", get_api(abi.VERSION))
    read("OrtEpApi", value("GetEpApi"))
    read("OrtModelEditorApi", value("GetModelEditorApi"))


def is_bound() -> bool:
    return bool(_addresses)


def address_of(name: str) -> int:
    return _addresses[name]


@cache
def _function(name: str, count: int) -> Any:
    return ctypes.CFUNCTYPE(c_size_t, *[c_void_p] * count)(_addresses[name])


def value(name: str, *args: Any) -> int:
    """The result of a function that returns no status, as one whole register."""
    result: int = _function(name, len(args))(*args)
    return result


def int32(name: str, *args: Any) -> int:
    return value(name, *args) & 0xFFFFFFFF


def check(status: int) -> None:
    if status:
        message = text_at(value("GetErrorMessage", status))
        value("ReleaseStatus", status)
        raise OrtError(message)


def call(name: str, *args: Any) -> None:
    check(value(name, *args))


def get(name: str, *args: Any, kind: Any = c_size_t) -> int:
    """The last, output parameter of a function."""
    out = kind()
    check(value(name, *args, byref(out)))
    result: int = out.value
    return result


def get_int(name: str, *args: Any) -> int:
    return get(name, *args, kind=c_int)


def get_text(name: str, *args: Any) -> str:
    return text_at(get(name, *args))


def get_list(name: str, owner: int) -> list[int]:
    """The result of a pair of functions such as `Graph_GetNumNodes` and `Graph_GetNodes`."""
    count = get(name.replace("_Get", "_GetNum"), owner)
    items = (c_size_t * count)()
    if count:
        call(name, owner, items, count)
    return list(items)


def get_array(name: str, *args: Any, kind: Any = ctypes.c_char) -> Any:
    """The result of a function that is called once for the size and once more for the items."""
    size = c_size_t()
    call(name, *args, None, byref(size))
    items = (kind * size.value)()
    call(name, *args, items, byref(size))
    return items


def get_bytes(name: str, *args: Any) -> bytes:
    return bytes(get_array(name, *args))[:-1]


def strings(texts: list[bytes]) -> Any:
    return (c_char_p * len(texts))(*texts)


def read_pairs(pairs: int) -> dict[str, str]:
    keys, values, count = c_size_t(), c_size_t(), c_size_t()
    value("GetKeyValuePairs", pairs, byref(keys), byref(values), byref(count))
    both = words_at(keys.value, count.value), words_at(values.value, count.value)
    return {text_at(key): text_at(item) for key, item in zip(*both, strict=True)}


def status(code: int, message: str) -> int:
    return value("CreateStatus", code, message.encode(errors="replace"))
