"""The C shim, and Python objects that ONNX Runtime sees as C structs."""

import ctypes
import inspect
import sys
import time
import traceback
from collections.abc import Callable
from ctypes import c_size_t, c_void_p
from functools import cache
from typing import Any, ClassVar, TypeVar

from ...device import counters, host, signals
from . import abi, api, runs

F = TypeVar("F", bound=Callable[..., Any])

PLAIN, STATUS, MEMORY = range(3)  # what a callback returns, as in gate.c
_SLOTS = 64  # as in shim.h
_SHIM_API = """CreateStatus ReleaseStatus GetErrorMessage GetTensorData GetTensorSizeInBytes
    GetTensorElementTypeAndShapeDataReference KernelContext_GetInput KernelContext_GetOutput
    KernelContext_GetGPUComputeStream KernelContext_GetAllocator
    KernelContext_ParallelFor AllocatorAlloc AllocatorFree ReleaseAllocator SyncStream_GetHandle
    SyncStream_GetSyncId GetSyncIdForLastWaitOnSyncStream Value_GetMemoryDevice
    MemoryDevice_GetDeviceType MemoryDevice_GetMemoryType MemoryDevice_GetVendorId
    MemoryDevice_GetDeviceId""".split()
_libc = ctypes.CDLL(None)
_libc.calloc.restype, _libc.calloc.argtypes = c_size_t, (c_size_t, c_size_t)
_libc.free.restype, _libc.free.argtypes = None, (c_size_t,)
_live: dict[int, Any] = {}


def library_path() -> str:
    return host.library_path()


@cache
def shim() -> ctypes.CDLL:
    library = host.library()
    for name, count in ("gate", 3), ("getter", 1), ("describe", 2), ("collect", 4):
        function = getattr(library, f"ortgpu_{name}")
        function.restype, function.argtypes = c_size_t, [c_void_p] * count
    return library


@cache
def symbol(name: str, library: ctypes.CDLL | None = None) -> int:
    """The address of a function or variable of the shim, or of another library."""
    return ctypes.addressof(ctypes.c_char.in_dll(library or shim(), name))


def bind(base: int) -> None:
    api.bind(base)
    for index, name in enumerate(_SHIM_API):
        api.put(symbol("ortgpu_api"), api.address_of(name), index)


def close_gates() -> None:
    """Keep other threads out of Python from now on, and give those inside a moment to leave."""
    deadline = time.monotonic() + 10
    while shim().ortgpu_close(ctypes.pythonapi.Py_IsInitialized) and time.monotonic() < deadline:
        time.sleep(0.001)


def keep(thing: object) -> None:
    """Never free what C points to, not even while modules are torn down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def c_function(function: Callable[..., int], count: int) -> int:
    """A C function with no `gate` round it, for Python code that cannot fail."""
    callback = ctypes.CFUNCTYPE(c_size_t, *[c_size_t] * count)(function)
    keep(callback)
    return ctypes.cast(callback, c_void_p).value or 0


def gate(function: Callable[..., int | None], count: int, returns: int = STATUS) -> int:
    """A C function that calls Python. No exception escapes it: each becomes a status, if it can."""

    def guarded(*args: int) -> int:
        try:
            return function(*args) or 0
        except BaseException as error:
            noted = runs.note(error)
            if returns == STATUS:
                return api.status(*_describe(error))
            if not noted:
                print("ortgpu_helpers: a callback failed:", file=sys.stderr)
                traceback.print_exc()
            return 0

    if returns == MEMORY:
        throw = symbol("_ZSt17__throw_bad_allocv", ctypes.CDLL("libstdc++.so.6"))
        api.put(symbol("ortgpu_throw_bad_alloc"), throw)
    signals.shim()  # Every gate needs it.
    keep(guarded)
    address: int = shim().ortgpu_gate(id(guarded), count, returns)
    if not address:
        raise RuntimeError("the shim has no gate left")
    return address


def _describe(error: BaseException) -> tuple[int, str]:
    # Never ORT_EP_FAIL, after which ORT's Python would retry on the CPU.
    if isinstance(error, ValueError | IndexError | TypeError):
        return api.INVALID_ARGUMENT, str(error)
    return api.FAIL, str(error) or type(error).__name__


def slot(name: str, returns: int = STATUS) -> Callable[[F], F]:
    """Marks the method that fills a slot. Its parameters are the C ones, as integers."""

    def mark(method: F) -> F:
        vars(method)["slot"] = name, returns
        return method

    return mark


def hook(returns: int = STATUS) -> Callable[[F], F]:
    """Marks a method that the shim calls. `set_own` gives it the way."""
    return slot("", returns)


class Struct:
    """A C struct whose slots call this object's marked methods. It lives until `release`."""

    layout: ClassVar[str]
    in_shim: ClassVar[dict[str, str]] = {}  # the slots that the shim's own functions fill
    released = False
    counts: counters.Counts | None = None  # where the device work of its calls is counted

    def __init__(self, **constants: int | str) -> None:
        """Each constant names a slot that always returns it."""
        self.address: int = _libc.calloc(3 * _SLOTS, 8)
        if not self.address:
            raise MemoryError(f"no memory for an {self.layout}")
        self._texts: list[Any] = []
        api.put(self.address, abi.VERSION)
        for name, address in self._gates().items():
            self.fill(name, address)
        for name, constant in constants.items():
            if isinstance(constant, str):
                self._texts.append(text := ctypes.create_string_buffer(constant.encode()))
                constant = ctypes.addressof(text)
            index = abi.STRUCTS[self.layout][name]
            api.put(self.address, constant, _SLOTS + index)
            self.fill(name, shim().ortgpu_getter(index))
        _live[self.address] = self

    @classmethod
    @cache
    def _gates(cls) -> dict[str, int]:
        marked = [method for _, method in inspect.getmembers(cls) if hasattr(method, "slot")]
        gates = {method.slot[0]: _method_gate(method) for method in marked if method.slot[0]}
        return gates | {name: symbol(f"ortgpu_{own}") for name, own in cls.in_shim.items()}

    def fill(self, name: str, function: int) -> int:
        """Put a C function into a slot, and return what was there."""
        index = abi.STRUCTS[self.layout][name]
        before = api.word_at(self.address, index)
        api.put(self.address, function, index)
        return before

    def set_own(self, *members: Any) -> None:
        """Fill the struct that the shim's functions read: with numbers, hooks and C objects."""
        self._members = [member for member in members if not inspect.ismethod(member)]
        for index, member in enumerate(members):
            if inspect.ismethod(member):
                member = _method_gate(member.__func__)
            word = member if isinstance(member, int) else ctypes.addressof(member)
            api.put(self.address, word, 2 * _SLOTS + index)

    def release(self) -> None:
        self.released = True
        del _live[self.address]
        _libc.free(self.address)


keep(_live)


def find(address: int) -> Any:
    """The object behind a struct of ours."""
    return _live[address]


def live_count() -> int:
    return len(_live)


@cache
def _method_gate(method: Any) -> int:
    def dispatch(this: int, *args: int) -> int | None:
        target = _live[this]
        token = counters.current.set(target.counts)
        try:
            result: int | None = method(target, *args)
            return result
        finally:
            counters.current.reset(token)

    return gate(dispatch, len(inspect.signature(method).parameters), method.slot[1])
