"""Wraps a call into ONNX Runtime (ORT), so that errors, Ctrl-C and exit reach it and come back out.

`signals` sees to the exceptions of signal handlers. But no handler can run while the main thread
is in ORT's own code, so Ctrl-C also wakes a thread of ours, which stops the run.
"""

import atexit
import signal
import threading
import time
from collections.abc import Callable
from threading import get_ident, main_thread
from typing import Any, TypeVar

from ..device import signals, system
from .capi import api, native, runs
from .capi.runs import OrtCall

R = TypeVar("R")

_TERMINATED = "terminate flag"  # It is in the error of every run that its options have stopped.

_under_way: set[OrtCall] = set()
_spare_options: list[Any] = []  # Making RunOptions would cost more than all else here.
_set_current = runs.current.set
_exiting = False


def arm() -> None:
    """From now on, Ctrl-C and the end of the program stop runs."""
    _keyboard.connect()
    atexit.register(_stop_all)


def _stop_all() -> None:
    """A daemon thread that is still inside ORT when Python ends aborts the process."""
    global _exiting
    _exiting = True
    for run in list(_under_way):
        run.owns_options = run.options is not None
        run.abandon()
    deadline = time.monotonic() + 10
    while _under_way and time.monotonic() < deadline:
        time.sleep(0.001)


class _Keyboard:
    """The other side of `interrupt.c`, which stops the main thread's run on Ctrl-C."""

    def __init__(self) -> None:
        self._reset()
        system.after_fork(self._reset)

    def _reset(self) -> None:
        self.thread = main_thread().ident
        self.run: OrtCall | None = None
        self.lock = threading.Lock()
        self.was_pressed = False  # Until it ever is, runs need not take the lock.

    def connect(self) -> None:
        api.put(native.symbol("ortgpu_on_press"), native.gate(self._on_press, 0, native.PLAIN))

    def _on_press(self) -> None:
        self.was_pressed = True
        with self.lock:
            if (run := self.run) is None or run.interrupted:
                return
            # Another handler may choose to go on, but cannot run before ORT returns.
            sure = signals.handler_of(signal.SIGINT) is signal.default_int_handler
            if signals.shim().presses.value >= (1 if sure or run.repeatable else 2):
                run.interrupted = run.abandoned = True
                if run.options is not None:
                    run.was_terminated, run.options.terminate = run.options.terminate, True


_keyboard = _Keyboard()


def user_code(function: Callable[[], R]) -> R:
    """Call the user's function from a callback. A signal's handler may raise at any point of it."""
    try:
        return signals.interruptible(function, may_catch=True)
    except BaseException as error:
        if not isinstance(error, Exception) and (run := runs.current.get()):
            runs.note(error)
            run.abandon()
        raise


def poll() -> None:
    """Let the handlers of signals have their say. Raises `signals.Stopped` if one raises."""
    if (flag := runs.any_abandoned()).value:
        flag.value = False
        if any(run.abandoned for run in list(_under_way)):
            flag.value = True
    signals.poll()


def _new_options() -> Any:
    import onnxruntime

    options = onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", "0")  # ORT finds this default by an exception.
    return options


def run(
    peers: set[OrtCall],
    options: Any,
    repeatable: bool,
    function: Callable[..., R],
    args: tuple[Any, ...],
) -> R:
    """`function(*args, options)`, with RunOptions of our own if there are none."""
    if options is not None:
        return guarded(OrtCall(options), peers, function, (*args, options))
    while True:
        try:
            options = _spare_options.pop()
        except IndexError:
            options = _new_options()
        call = OrtCall(options, True, repeatable)
        try:
            return guarded(call, peers, function, (*args, options))
        except _Again:
            pass
        finally:
            call.owns_options = False
            if not call.abandoned:
                _spare_options.append(options)


class _Again(Exception):
    """Ctrl-C stopped a repeatable run, but its handler chose to go on."""


def guarded(
    call: OrtCall, peers: set[OrtCall], function: Callable[..., R], args: tuple[Any, ...] = ()
) -> R:
    """`function(*args)`, which calls ORT. `peers` holds the calls under way in its session."""
    on_main = get_ident() == _keyboard.thread
    result: R
    result, error = signals.shim().protect(
        _enter, _leave, call, peers, on_main, runs.current.get(), function, args
    )
    if error or call.error or _exiting:
        try:
            if error := _conclude(call, error, on_main):
                raise error
        finally:
            error = call.error = None  # A traceback holds the frames that hold them.
    return result


def _enter(
    call: OrtCall,
    peers: set[OrtCall],
    on_main: bool,
    outer: OrtCall | None,
    function: Callable[..., Any],
    args: tuple[Any, ...],
) -> tuple[Any, BaseException | None]:
    """Make the call, and return its result or else its error."""
    try:
        _under_way.add(call)
        if on_main:
            _keyboard.run = call
        elif _exiting:
            raise SystemExit
        peers.add(call)
        _set_current(call)
        return function(*args), None
    except BaseException as error:
        return None, error


def _leave(
    call: OrtCall,
    peers: set[OrtCall],
    on_main: bool,
    outer: OrtCall | None,
    function: object,
    args: object,
) -> None:
    """Undo however much of `_enter` was done. It may be called again."""
    _set_current(outer)
    peers.discard(call)
    _under_way.discard(call)
    if on_main:
        _keyboard.run = outer
        if _keyboard.was_pressed:
            with _keyboard.lock:  # Its thread may be stopping this very call.
                if call.interrupted and call.options is not None:
                    call.options.terminate = call.was_terminated


def _conclude(call: OrtCall, error: BaseException | None, on_main: bool) -> BaseException | None:
    """What the caller should see, given what ORT or a handler raised and what a callback did."""
    cause = call.error
    if _exiting and not on_main:
        return SystemExit()
    if cause is not None and not isinstance(cause, Exception):
        return cause
    if call.interrupted and _TERMINATED in str(error):
        return _Again() if call.repeatable else KeyboardInterrupt()
    # Making a session, or a slot with no status, leaves ORT nothing of its own to say.
    if cause is not None and (call.abandoned or call.options is None):
        return cause
    if cause is not None and error:
        if str(cause) not in str(error):
            error.args = (f"{error}: {cause}",)
        error.__cause__ = cause
    return error
