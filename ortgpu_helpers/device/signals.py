"""Keeps Python's signal handlers from running where their exceptions would do harm.

Python runs a handler on the main thread, between any two steps of whatever Python code runs there.
Inside a callback from ONNX Runtime (ORT), its exception would leave ORT with half a result, or be
taken for an error of ours. So the first callback of a call wraps every handler in a `_Deferred`,
which only notes its signal. The handlers run at the next safe point, and the caller gets their
exception in place of whatever else the call gave. A warm run makes no callback, and pays nothing.

native/handlers.c makes each change of state, as no handler can interrupt C.
"""

import _signal  # type: ignore[import-not-found]  # `signal` takes 50 times as long to get a handler.
import ctypes
import inspect
import signal
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any, TypeVar

from . import host, system

R = TypeVar("R")


class Stopped(BaseException):
    """Unwinds our code once a handler has raised. The caller gets the handler's own exception."""


_waiting: set[int] = set()  # the signals whose handlers have yet to run
_raised: list[BaseException] = []  # by handlers, for the caller
_escaped: list[BaseException] = []  # from handlers, into the code that `interruptible` is running
system.after_fork(_waiting.clear)
system.after_fork(_raised.clear)


class _Deferred:
    """Stands in for a handler. If someone keeps it past the call, it just calls that handler."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        state = shim()
        if state.deferring.value:
            _waiting.add(number)
            return
        presses = 0
        if number == signal.SIGINT:
            presses, state.presses.value = state.presses.value, 0
        try:
            self.handler(number, frame)
            for _ in range(presses - 1):
                _repeat_ctrl_c()
        except BaseException as error:
            _escaped[:] = [error]
            raise


def _wrap(handler: Any) -> _Deferred:
    return handler if type(handler) is _Deferred else _Deferred(handler)


def _unwrap(handler: Any) -> Any:
    return handler.handler if type(handler) is _Deferred else handler


def handler_of(number: int) -> Any:
    """Return the program's own handler of a signal, whether or not it is wrapped at the moment."""
    return _unwrap(_signal.getsignal(number))


def _run_handler(number: int) -> None:
    if callable(handler := _signal.getsignal(number)):
        handler(number, inspect.currentframe())


def _run_waiting() -> None:
    while _waiting:
        _run_handler(_waiting.pop())


def _repeat_ctrl_c() -> None:
    """Run the handler of Ctrl-C for one more press.

    Python runs a handler only once for all the presses that came while it could not. But a program
    may treat a second press differently, as asyncio does.
    """
    _run_handler(signal.SIGINT)


class _Shim:
    """The functions and variables of handlers.c."""

    protect: Callable[..., Any]
    """`protect(function, finish, *args)` returns `function(*args)`, which calls ORT.

    Whatever happens, `finish(*args)` then runs to its end. If a handler interrupts it, it starts
    again. Last, the handlers that waited run, and the exception of any that raised is raised.
    """

    def __init__(self) -> None:
        library = host.library()
        prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_int, ctypes.py_object)
        get_function = prototype(("ortgpu_signal_function", library))
        # The order of these objects, and the numbers of the functions, are those in handlers.c.
        steps = _wrap, _unwrap, _run_waiting, _repeat_ctrl_c
        objects = _signal.getsignal, _signal.signal, *steps, _raised
        self.protect = get_function(0, objects)
        self.defer = get_function(1, objects)
        self.can_allow = get_function(2, objects)
        self.allow = get_function(3, objects)
        self.finalizer = get_function(4, objects)
        self.deferring = ctypes.c_bool.in_dll(library, "ortgpu_deferring")
        self.presses = ctypes.c_int.in_dll(library, "ortgpu_presses")


shim = cache(_Shim)


def deferred(function: Callable[[], R]) -> R:
    """Call a function, during which handlers wait until it ends or calls `interruptible`."""

    def start() -> R:
        shim().defer()
        return function()

    result: R = shim().protect(start, lambda: None)
    return result


def interruptible(function: Callable[[], R], *, may_catch: bool = False) -> R:
    """Call a function that a handler may interrupt at any point. Raises `Stopped` if one raises.

    With `may_catch`, the function is the user's own, and an exception that it catches is over.
    Otherwise a handler's exception reaches the caller even if the function swallows it.
    """
    state = shim()
    if not state.can_allow():
        return function()
    try:
        if not _raised:
            _escaped.clear()
            result: R = state.allow(_after_waiting, function)
    except BaseException as error:
        is_from_handler = bool(_escaped) and (error is _escaped[0] or not may_catch)
        if not _raised and not is_from_handler:
            raise
        _raised.extend(_escaped)
    else:
        if not may_catch:
            _raised.extend(_escaped)
    finally:
        _escaped.clear()
    if _raised:
        raise Stopped
    return result


def _after_waiting(function: Callable[[], R]) -> R:
    _run_waiting()
    return function()


def finalizer(function: Callable[[], object]) -> object:
    """Return an object that calls a function when it is dropped, unless Python is exiting.

    Python would ignore the exception of a handler that ran inside a `weakref.finalize`.
    """
    return shim().finalizer(function)


def poll() -> None:
    """Run the handlers that are waiting. Raises `Stopped` if any has raised during this call."""
    if _waiting or _raised:
        interruptible(lambda: None)
