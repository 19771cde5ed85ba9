"""Wraps a call into ONNX Runtime, so that errors, Ctrl-C and exit reach it and come back out."""

import _signal as signal  # type: ignore[import-not-found]  # The wrappers would add 30 us to a run.
import threading
import time
from collections.abc import Callable
from ctypes import c_size_t
from functools import cache
from types import FrameType, TracebackType
from typing import Any

from .capi import native, runs
from .capi.runs import OrtCall

_under_way: set[OrtCall] = set()
_exiting = threading.Event()


def stop_all() -> None:
    """A daemon thread that is still inside ORT when Python ends aborts the process."""
    _exiting.set()
    for run in list(_under_way):
        run.owns_options = run.options is not None
        run.abandon()
    deadline = time.monotonic() + 10
    while _under_way and time.monotonic() < deadline:
        time.sleep(0.001)


@cache
def _watched_thread() -> c_size_t:
    """While it is this thread's id, the shim lets Ctrl-C stop the run that this thread starts."""
    return c_size_t.from_address(native.symbol("ortgpu_watched_thread"))


def is_plain_call() -> bool:
    """On the main thread, inside no other run, and with Ctrl-C as Python sets it up."""
    return (
        threading.get_ident() == threading.main_thread().ident
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        and runs.current.get() is None
    )


def watched(call: Callable[..., Any], *args: object) -> Any:
    """All that a plain call needs if it has no callbacks. A `Guard` costs a small run a third."""
    thread = _watched_thread()
    try:
        thread.value = threading.get_ident()
        return call(*args)
    except BaseException:
        native.shim().ortgpu_on_run_end(None, None)
        raise
    finally:
        thread.value = 0


class Guard:
    """On the main thread, Ctrl-C is held back until ORT returns.

    Raised at any point of a callback, it could leave ORT with half a result. So it only stops the
    run, and is raised afterwards.
    """

    def __init__(self, run: OrtCall, peers: set[OrtCall]) -> None:
        self._run, self._peers = run, peers
        self._main = threading.current_thread() is threading.main_thread()
        self._handler: Any = signal.getsignal(signal.SIGINT) if self._main else None
        self._interrupt: BaseException | None = None
        self._was_terminated = run.options is not None and run.options.terminate
        self._watched = is_plain_call()

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        try:
            self._handler(number, frame)
        except BaseException as error:
            self._interrupt = error
            self._run.abandon()
            if self._run.in_user_code:
                raise

    def __enter__(self) -> OrtCall:
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._on_interrupt)
        _under_way.add(self._run)
        if _exiting.is_set() and not self._main:
            _under_way.discard(self._run)
            raise SystemExit
        self._peers.add(self._run)
        self._token = runs.current.set(self._run)
        if self._watched:
            _watched_thread().value = threading.get_ident()
        return self._run

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        run = self._run
        if self._watched:
            native.shim().ortgpu_on_run_end(None, None)
            _watched_thread().value = 0
        runs.current.reset(self._token)
        self._peers.discard(run)
        _under_way.discard(run)
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._handler)
        # These are cleared because a traceback holds the frames that hold them.
        cause, run.error, interrupt, self._interrupt = run.error, None, self._interrupt, None
        if interrupt:
            if run.options is not None:
                run.options.terminate = self._was_terminated
            raise interrupt from None
        if _exiting.is_set() and not self._main:
            raise SystemExit
        if cause is None or not (error or run.abandoned or run.options is None):
            return
        # Making a session, or a slot with no status, leaves ORT nothing of its own to say.
        if not error or run.abandoned or run.options is None or not isinstance(cause, Exception):
            raise cause from cause.__cause__
        if str(cause) not in str(error):
            error.args = (f"{error}: {cause}",)
        raise error from cause
