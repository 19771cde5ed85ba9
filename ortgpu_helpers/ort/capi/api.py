"""Calls the functions of ONNX Runtime's (ORT's) C API by name, and reads and writes raw memory.

Every argument is an integer, bytes or a ctypes reference, and ORT's objects are plain addresses.
Which function to use depends on the C signature:

    value("GetErrorMessage", status)           # returns its result
    call("CustomOpDomain_Add", domain, op)     # returns a status
    get("KernelInfo_GetInputCount", info)      # also has an output parameter, which comes last
"""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

from . import abi

FAIL, INVALID_ARGUMENT = 1, 2  # OrtErrorCode
WORD_BYTES = ctypes.sizeof(c_size_t)

_addresses: dict[str, int] = {}  # of ORT's functions, by name


class OrtError(RuntimeError):
    """A status that ONNX Runtime returned."""


def word_at(address: int, index: int = 0) -> int:
    """Return one item of an array of pointers or sizes."""
    return c_size_t.from_address(address + WORD_BYTES * index).value


def words_at(address: int, count: int) -> list[int]:
    """Return an array of pointers or sizes as a list. An empty one may be at address 0."""
    return list((c_size_t * count).from_address(address)) if count else []


def put(address: int, value: int, index: int = 0) -> None:
    """Store a pointer or a size in an output parameter, or in one item of an array."""
    c_size_t.from_address(address + WORD_BYTES * index).value = value


def text_at(address: int | None) -> str:
    """Return a C string as text. A null pointer gives an empty string."""
    return ctypes.string_at(address).decode(errors="replace") if address else ""


def bind(api_base: int) -> None:
    """Look up ORT's functions, given the `OrtApiBase` that it passed when it loaded the shim."""
    if _addresses:
        return

    def read_table(table: str, address: int) -> None:
        positions = abi.FUNCTIONS[table]
        _addresses.update({name: word_at(address, index) for name, index in positions.items()})

    get_api = ctypes.CFUNCTYPE(c_void_p, ctypes.c_uint32)(word_at(api_base))
    read_table("OrtApi", get_api(abi.VERSION))
    read_table("OrtEpApi", value("GetEpApi"))
    read_table("OrtModelEditorApi", value("GetModelEditorApi"))


def is_bound() -> bool:
    """Return whether ORT has loaded the shim, before which no function here can call ORT."""
    return bool(_addresses)


def address_of(name: str) -> int:
    """Return the address of one of ORT's functions."""
    return _addresses[name]


@cache
def _function(name: str, argument_count: int) -> Any:
    return ctypes.CFUNCTYPE(c_size_t, *[c_void_p] * argument_count)(_addresses[name])


def value(name: str, *args: Any) -> int:
    """Call a function, and return all 64 bits of its result unchecked."""
    result: int = _function(name, len(args))(*args)
    return result


def int32(name: str, *args: Any) -> int:
    """Call a function that returns an enum or a uint32, whose upper bits may hold junk."""
    return value(name, *args) & 0xFFFFFFFF


def check(status: int) -> None:
    """Release a status and raise it as an `OrtError`, unless it is null."""
    if status:
        message = text_at(value("GetErrorMessage", status))
        value("ReleaseStatus", status)
        raise OrtError(message)


def call(name: str, *args: Any) -> None:
    """Call a function that returns a status, and raise `OrtError` if it fails."""
    check(value(name, *args))


def get(name: str, *args: Any, kind: Any = c_size_t) -> int:
    """Call a function, and return its output parameter, whose ctypes type is `kind`."""
    out = kind()
    call(name, *args, byref(out))
    result: int = out.value
    return result


def get_int(name: str, *args: Any) -> int:
    """Call a function, and return its output parameter, which is an int or an enum."""
    return get(name, *args, kind=c_int)


def get_text(name: str, *args: Any) -> str:
    """Call a function, and return its output parameter, which is a C string."""
    return text_at(get(name, *args))


def get_list(name: str, owner: int) -> list[int]:
    """Return the items of a function such as `Graph_GetNodes`, which `Graph_GetNumNodes` counts."""
    count = get(name.replace("_Get", "_GetNum"), owner)
    items = (c_size_t * count)()
    if count:
        call(name, owner, items, count)
    return list(items)


def get_array(name: str, *args: Any, kind: Any = ctypes.c_char) -> Any:
    """Return the array of a function that is called once for its length, and again to fill it."""
    length = c_size_t()
    call(name, *args, None, byref(length))
    items = (kind * length.value)()
    call(name, *args, items, byref(length))
    return items


def get_bytes(name: str, *args: Any) -> bytes:
    """Return the string of such a function, without its final zero."""
    return bytes(get_array(name, *args))[:-1]


def strings(texts: list[bytes]) -> Any:
    """Return a C array of strings."""
    return (c_char_p * len(texts))(*texts)


def read_pairs(pairs: int) -> dict[str, str]:
    """Return an `OrtKeyValuePairs` as a dictionary."""
    key_array, value_array, count = c_size_t(), c_size_t(), c_size_t()
    value("GetKeyValuePairs", pairs, byref(key_array), byref(value_array), byref(count))
    keys = map(text_at, words_at(key_array.value, count.value))
    values = map(text_at, words_at(value_array.value, count.value))
    return dict(zip(keys, values, strict=True))


def status(code: int, message: str) -> int:
    """Return a new `OrtStatus`."""
    return value("CreateStatus", code, message.encode(errors="replace"))
