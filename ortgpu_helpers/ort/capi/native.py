"""Makes Python objects that ONNX Runtime (ORT) can call as C structs.

Each of ORT's plugin interfaces is a struct of function pointers, which we call slots. A subclass of
`Struct` names its interface, and fills each slot in one of three ways:

    class Example(Struct):
        layout = "OrtSyncStreamImpl"
        shim_slots = {"Flush": "flush"}     # with the shim's C function `ortgpu_flush`

        def __init__(self, handle):
            super().__init__(GetHandle=handle)    # with a function that returns a constant

        @slot("Release", Returns.PLAIN)     # with a gate: a C function that calls this method
        def release(self): ...

The shim's functions find their data in the struct's fields, which `set_fields` fills. A field may
hold a gate too. Its method is called a hook.
"""

import ctypes
import inspect
import sys
import time
import traceback
from collections.abc import Callable
from ctypes import c_size_t, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any, ClassVar, NamedTuple, TypeVar

from ...device import counters, host, signals
from . import abi, api, fields, runs

F = TypeVar("F", bound=Callable[..., Any])

SLOTS = 64
"""The words in each part of a struct's memory: its slots, their constants, and its fields."""
_CONSTANTS_START, _FIELDS_START, _TOTAL_WORDS = SLOTS, 2 * SLOTS, 3 * SLOTS

EXIT_WAIT_SECONDS = 10
"""How long Python's exit waits for other threads to leave ORT, so that it cannot hang for good."""
EXIT_POLL_SECONDS = 0.001

# Structs are in C's heap, not Python's, as ORT may read them after the interpreter has gone.
_libc = ctypes.CDLL(None)
_libc.calloc.restype, _libc.calloc.argtypes = c_size_t, (c_size_t, c_size_t)
_libc.free.restype, _libc.free.argtypes = None, (c_size_t,)
_live: dict[int, Any] = {}  # each `Struct` that has not been released, by its address


class Returns(IntEnum):
    """What C expects from a callback, which decides how it learns of an exception."""

    PLAIN = 0  # a number or nothing; an exception gives 0
    STATUS = 1  # an OrtStatus; an exception becomes one
    MEMORY = 2  # an address; an exception is thrown as std::bad_alloc


def library_path() -> str:
    """Return the path of the shim, which is what ORT loads."""
    return host.library_path()


@cache
def shim() -> ctypes.CDLL:
    """Load the shim, and declare the functions that this package calls on it directly."""
    library = host.library()
    for name, argument_count in {"gate": 3, "getter": 1, "describe": 2, "collect": 4}.items():
        function = getattr(library, f"ortgpu_{name}")
        function.restype = c_size_t
        function.argtypes = [c_void_p] * argument_count
    return library


@cache
def symbol(name: str, library: ctypes.CDLL | None = None) -> int:
    """Return the address of a function or variable of the shim, or of another library."""
    return ctypes.addressof(ctypes.c_char.in_dll(library or shim(), name))


def shim_api() -> fields.Api:
    """Return the shim's table of ORT's functions."""
    return fields.Api.in_dll(shim(), "ortgpu_api")


def bind(api_base: int) -> None:
    """Look up ORT's functions for Python and for the shim, given its `OrtApiBase`."""
    api.bind(api_base)
    table = shim_api()
    for name, *_ in table._fields_:
        setattr(table, name, api.address_of(name))


def close_gates() -> None:
    """Keep other threads out of Python from now on, and wait for those inside to leave."""
    deadline = time.monotonic() + EXIT_WAIT_SECONDS
    while shim().ortgpu_close(ctypes.pythonapi.Py_IsInitialized) and time.monotonic() < deadline:
        time.sleep(EXIT_POLL_SECONDS)


def keep_forever(target: object) -> None:
    """Keep alive an object that C points to, even while Python tears its modules down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(target))


keep_forever(_live)


def c_function(function: Callable[..., int], argument_count: int) -> int:
    """Return the address of a plain ctypes callback, for Python code that cannot fail.

    It has none of a gate's protection, but there is no limit to the number of these.
    """
    callback = ctypes.CFUNCTYPE(c_size_t, *[c_size_t] * argument_count)(function)
    keep_forever(callback)
    return ctypes.cast(callback, c_void_p).value or 0


def gate(
    function: Callable[..., int | None], argument_count: int, returns: Returns = Returns.STATUS
) -> int:
    """Return the address of a C function that calls `function` on integers.

    No exception escapes into C. Each is kept for the caller of the run, and is also reported in
    the way that `returns` names. native/gate.c has a fixed number of gates, and frees none.
    """

    def guarded(*args: int) -> int:
        try:
            return function(*args) or 0
        except BaseException as error:
            has_caller = runs.keep_error(error)
            if returns == Returns.STATUS:
                return _status_for(error)
            if not has_caller:
                print("ortgpu_helpers: a callback failed:", file=sys.stderr)
                traceback.print_exc()
            return 0

    if returns == Returns.MEMORY:
        throw_bad_alloc = symbol("_ZSt17__throw_bad_allocv", ctypes.CDLL("libstdc++.so.6"))
        api.put(symbol("ortgpu_throw_bad_alloc"), throw_bad_alloc)
    signals.shim()  # This gives the shim what it needs to defer signal handlers in a gate.
    keep_forever(guarded)
    address: int = shim().ortgpu_gate(id(guarded), argument_count, returns)
    if not address:
        raise RuntimeError("the shim has no gate left")
    return address


def _status_for(error: BaseException) -> int:
    """Return an OrtStatus. It is never ORT_EP_FAIL, after which ORT would retry on the CPU."""
    if isinstance(error, ValueError | IndexError | TypeError):
        return api.status(api.INVALID_ARGUMENT, str(error))
    return api.status(api.FAIL, str(error) or type(error).__name__)


class _Callback(NamedTuple):
    """The mark on a method that C calls."""

    slot: str | None  # None for a hook
    returns: Returns


def _marking(callback: _Callback) -> Callable[[F], F]:
    def mark(method: F) -> F:
        vars(method)["callback"] = callback
        return method

    return mark


def slot(name: str, returns: Returns = Returns.STATUS) -> Callable[[F], F]:
    """Mark a method as the one that fills a slot. Its parameters are the C ones, as integers."""
    return _marking(_Callback(name, returns))


def hook(returns: Returns = Returns.STATUS) -> Callable[[F], F]:
    """Mark a method as one that the shim calls through a field. Pass it to `set_fields`."""
    return _marking(_Callback(None, returns))


class Struct:
    """A C struct whose slots call this object. Both live until `release` is called."""

    layout: ClassVar[str]
    """The name of ORT's struct, in `abi.STRUCTS`."""
    shim_slots: ClassVar[dict[str, str]] = {}
    """For each slot that the shim serves by itself, its function's name without `ortgpu_`."""
    released = False
    counts: counters.Counts | None = None
    """Where the device work that its methods do is counted."""

    def __init__(self, **constants: int | str) -> None:
        """Allocate the struct. Each keyword names a slot, and the value that it always returns."""
        self.address: int = _libc.calloc(_TOTAL_WORDS, api.WORD_BYTES)
        if not self.address:
            raise MemoryError(f"no memory for an {self.layout}")
        self._referents: list[object] = []  # the ctypes objects that the struct points to
        api.put(self.address, abi.VERSION)  # Each of ORT's structs starts with its version.
        for name, function in self._slot_functions().items():
            self.fill(name, function)
        for name, constant in constants.items():
            self._fill_with_constant(name, constant)
        _live[self.address] = self

    @classmethod
    @cache
    def _slot_functions(cls) -> dict[str, int]:
        """Return the C function of each slot that is the same in all objects of this class."""
        functions = {}
        for _, method in inspect.getmembers(cls, lambda member: hasattr(member, "callback")):
            if method.callback.slot is not None:
                functions[method.callback.slot] = _method_gate(method)
        for name, function in cls.shim_slots.items():
            functions[name] = symbol(f"ortgpu_{function}")
        return functions

    def _fill_with_constant(self, name: str, constant: int | str) -> None:
        is_text = isinstance(constant, str)
        member = ctypes.create_string_buffer(str(constant).encode()) if is_text else constant
        index = abi.STRUCTS[self.layout][name]
        api.put(self.address, self._word_for(member), _CONSTANTS_START + index)
        self.fill(name, shim().ortgpu_getter(index))

    def fill(self, name: str, function: int) -> int:
        """Put a C function into a slot, and return the one that was there."""
        index = abi.STRUCTS[self.layout][name]
        previous = api.word_at(self.address, index)
        api.put(self.address, function, index)
        return previous

    def set_fields(self, layout: type[ctypes.Structure], **members: Any) -> None:
        """Fill the fields that the shim's functions read. `layout` is a class of `fields`.

        Each member is a number, a hook, None for a null pointer, or a ctypes object to point to.
        """
        names = [name for name, *_ in layout._fields_]
        if members.keys() != set(names):
            raise TypeError(f"{layout.__name__} has the fields {names}, not {list(members)}")
        struct = layout.from_address(self.address + _FIELDS_START * api.WORD_BYTES)
        for name, member in members.items():
            setattr(struct, name, self._word_for(member))

    def _word_for(self, member: Any) -> int:
        """Return a member as C sees it. A ctypes object is kept alive as long as this one."""
        if member is None:
            return 0
        if isinstance(member, int):
            return member
        if inspect.ismethod(member):
            return _method_gate(member.__func__)
        self._referents.append(member)
        return ctypes.addressof(member)

    def release(self) -> None:
        """Free the struct. ORT must not use it again."""
        self.released = True
        del _live[self.address]
        _libc.free(self.address)


def find(address: int) -> Any:
    """Return the `Struct` at an address that ORT has passed back to us."""
    return _live[address]


def live_count() -> int:
    """Return the number of structs that have not been released, by which a leak shows."""
    return len(_live)


@cache
def _method_gate(method: Any) -> int:
    """Return the gate of a marked method. Its first argument, the struct, selects the object."""

    def dispatch(address: int, *args: int) -> int | None:
        target = _live[address]
        token = counters.current.set(target.counts)
        try:
            result: int | None = method(target, *args)
            return result
        finally:
            counters.current.reset(token)

    return gate(dispatch, len(inspect.signature(method).parameters), method.callback.returns)
