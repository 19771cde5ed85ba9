"""Wraps a call into ONNX Runtime, so that errors, Ctrl-C and exit reach it and come back out.

On the main thread the shim holds Ctrl-C back until ORT returns: raised at any point of a callback,
it could leave ORT with half a result. A press wakes a thread of ours, which stops the run.
"""

import ctypes
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from threading import get_ident, main_thread
from typing import Any, TypeVar

from .capi import api, native, runs
from .capi.runs import OrtCall

R = TypeVar("R")

_under_way: set[OrtCall] = set()
_spare_options: list[Any] = []  # Making RunOptions would cost more than all else here.
_exiting = False


def stop_all() -> None:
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
    """The main thread's side of `interrupt.c`."""

    def __init__(self) -> None:
        shim = ctypes.PyDLL(native.library_path())  # Its calls keep the GIL.
        self.hold, self.release = shim.ortgpu_hold, shim.ortgpu_release
        self.presses = ctypes.c_int.in_dll(shim, "ortgpu_presses")
        self.holding = ctypes.c_int.in_dll(shim, "ortgpu_holding")
        self.run = OrtCall()  # its latest
        self._lock = threading.Lock()
        api.put(native.symbol("ortgpu_on_press"), native.gate(self._on_press, 0, native.PLAIN))

    def _on_press(self) -> None:
        with self._lock:
            run = self.run
            # Another handler may choose to go on, but cannot run before ORT returns.
            sure = signal.getsignal(signal.SIGINT) is signal.default_int_handler
            if self.presses.value >= (1 if sure or run.repeatable else 2) and not run.interrupted:
                run.interrupted = run.abandoned = True
                if run.options is not None:
                    run.was_terminated, run.options.terminate = run.options.terminate, True

    def take(self) -> int:
        """The presses that were held back, which from now on stop nothing."""
        with self._lock:
            presses, self.presses.value = self.presses.value, 0
        return presses


_keyboard = cache(_Keyboard)


def _deliver(presses: int) -> None:
    for _ in range(presses):
        signal.raise_signal(signal.SIGINT)


@contextmanager
def user_code() -> Iterator[None]:
    """Part of a callback where Ctrl-C may be raised at any point."""
    run = runs.current.get()
    if run is None or get_ident() != main_thread().ident:
        yield
        return
    keyboard = _keyboard()
    try:
        keyboard.holding.value = 0
        _deliver(keyboard.take() if keyboard.presses.value else 0)
        yield
    except BaseException as error:
        if not isinstance(error, Exception):
            runs.note(error)
            run.abandon()
        raise
    finally:
        keyboard.holding.value, keyboard.run = 1, run


def poll() -> None:
    """Let the caller's own handler of Ctrl-C have its say."""
    if (flag := runs.any_abandoned()).value:
        flag.value = False
        if any(run.abandoned for run in list(_under_way)):
            flag.value = True
    run = runs.current.get() if get_ident() == main_thread().ident else None
    if run and _keyboard().presses.value and not run.interrupted:
        try:
            with user_code():
                pass
        except Exception as error:  # The caller gets it as it is, not as ORT's.
            runs.note(error)
            run.abandon()
            raise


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
    keyboard = _keyboard() if get_ident() == main_thread().ident else None
    token = error = None
    try:
        try:
            if keyboard:
                keyboard.run = call
                keyboard.hold()
            _under_way.add(call)
            if _exiting and not keyboard:
                raise SystemExit
            peers.add(call)
            token = runs.current.set(call)
            result = function(*args)
        except BaseException as raised:
            error = raised
        if token:
            runs.current.reset(token)
        peers.discard(call)
        _under_way.discard(call)
    finally:
        presses = keyboard.take() if keyboard and keyboard.release() else 0
    if error or presses or call.error or call.interrupted or _exiting:
        try:
            if error := _conclude(call, error, presses, bool(keyboard)):
                raise error
        finally:
            error = call.error = None  # A traceback holds the frames that hold them.
    return result


def _conclude(
    call: OrtCall, error: BaseException | None, presses: int, on_main: bool
) -> BaseException | None:
    """Run the handler of Ctrl-C. Unless that raises, the result is what the caller should see."""
    cause = call.error
    if call.interrupted and call.options is not None:
        call.options.terminate = call.was_terminated
    _deliver(presses)
    if _exiting and not on_main:
        return SystemExit()
    if cause is not None and not isinstance(cause, Exception):
        return cause
    if call.interrupted and error:
        return _Again() if call.repeatable else KeyboardInterrupt()
    # Making a session, or a slot with no status, leaves ORT nothing of its own to say.
    if cause is not None and (call.abandoned or call.options is None):
        return cause
    if cause is not None and error:
        if str(cause) not in str(error):
            error.args = (f"{error}: {cause}",)
        error.__cause__ = cause
    return error
