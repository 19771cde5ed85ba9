"""Wraps each call into ONNX Runtime (ORT), so that it can be stopped, and raises the right error.

Three things are not safe in a plain call:

- ORT turns a callback's exception into text. Here the exception itself is kept, and raised again.
- No signal handler can run while the main thread is in ORT's own code. So Ctrl-C also wakes a
  thread of ours (native/interrupt.c), which sets the run's `RunOptions.terminate`.
- A daemon thread that is still inside ORT when Python ends aborts the process. So all runs are
  stopped at exit.

`device.signals` takes care of the exceptions that signal handlers raise. *The shim* is our C
library, and a *callback* is Python code of ours that ORT calls through it.

Each call has an `OrtCall`, whose flags keep to these rules:

- `abandoned` says that the result is not wanted, for any reason: Ctrl-C, a callback's request to
  exit, or the end of the program. Callbacks and fused loops stop when they see it. It is never
  cleared, and the call's options are not reused, as their `terminate` may be set.
- `interrupted` says that the reason was Ctrl-C, so it implies `abandoned`. Only `_on_press` sets
  it: on the main thread's call, and under the lock. That sets `terminate` even on a caller's
  options, and `_leave` puts the old value back.
- `owns_options` says that `abandon` may set `terminate` for good. It holds while a run has options
  from `_spare_options`, and is cleared before they go back, so that a late `abandon` cannot stop
  the next run to use them. At exit it is set for callers' options too.
"""

import atexit
import signal
import threading
import time
from collections.abc import Callable
from threading import get_ident, main_thread
from typing import Any, TypeVar

from ..device import signals, system
from . import compat
from .capi import api, native, runs
from .capi.runs import OrtCall

R = TypeVar("R")

_under_way: set[OrtCall] = set()  # in all sessions
_spare_options: list[Any] = []  # for reuse, as making RunOptions would cost more than all else here
_set_current = runs.current.set  # looked up once, as every run calls it twice
_exiting = False


def arm() -> None:
    """Make Ctrl-C and the end of the program stop runs from now on."""
    _ctrl_c.connect()
    atexit.register(_stop_all)


def _stop_all() -> None:
    """Stop every call at exit, and wait for their threads to leave ORT."""
    global _exiting
    _exiting = True
    for call in list(_under_way):
        call.owns_options = call.options is not None  # All that share them must stop too.
        call.abandon()
    deadline = time.monotonic() + native.EXIT_WAIT_SECONDS
    while _under_way and time.monotonic() < deadline:
        time.sleep(native.EXIT_POLL_SECONDS)


class _CtrlC:
    """Stops the main thread's call on Ctrl-C. The shim's watcher thread calls `_on_press`."""

    def __init__(self) -> None:
        self._reset()
        system.after_fork(self._reset)

    def _reset(self) -> None:
        self.main_thread = main_thread().ident
        self.call: OrtCall | None = None  # the innermost one that the main thread is in
        self.lock = threading.Lock()  # The watcher holds it while it changes that call.
        self.was_pressed = False  # Until the first press, calls need not take the lock.

    def connect(self) -> None:
        """Give the watcher a gate, which is a C function that calls a Python one."""
        gate = native.gate(self._on_press, argument_count=0, returns=native.Returns.PLAIN)
        api.put(native.symbol("ortgpu_on_press"), gate)

    def _on_press(self) -> None:
        """Stop the main thread's call, if that is safe or if the user insists.

        Python's default handler is sure to raise. Any other may choose to go on, but cannot run
        before ORT returns. So only a second press stops a run that cannot be started again.
        """
        self.was_pressed = True
        with self.lock:
            call = self.call
            if call is None or call.interrupted:
                return
            handler_will_raise = signals.handler_of(signal.SIGINT) is signal.default_int_handler
            presses_needed = 1 if handler_will_raise or call.repeatable else 2
            if signals.shim().presses.value < presses_needed:
                return
            call.interrupted = True
            call.abandoned = True
            if call.options is not None:
                call.was_terminated = call.options.terminate
                call.options.terminate = True


_ctrl_c = _CtrlC()


def user_code(function: Callable[[], R]) -> R:
    """Call the user's function from a callback, and let signal handlers interrupt it as usual.

    A request to exit, such as `KeyboardInterrupt`, also stops the run.
    """
    try:
        return signals.interruptible(function, may_catch=True)
    except BaseException as error:
        call = runs.current.get()
        if call and not isinstance(error, Exception):
            runs.keep_error(error)
            call.abandon()
        raise


def poll() -> None:
    """Run the signal handlers that are waiting, and raise `signals.Stopped` if one raises.

    Also let fused nodes run without Python again, if no abandoned run is left.
    """
    flag = runs.any_abandoned()
    if flag.value:
        flag.value = False  # It is cleared first, so that a run abandoned meanwhile is not missed.
        if any(call.abandoned for call in list(_under_way)):
            flag.value = True
    signals.poll()


def _new_options() -> Any:
    import onnxruntime

    options = onnxruntime.RunOptions()
    # This is the default. Without the entry, ORT would throw and catch an exception in every run.
    options.add_run_config_entry("gpu_graph_id", "0")
    return options


def run(
    peers: set[OrtCall],
    options: Any,
    repeatable: bool,
    function: Callable[..., R],
    args: tuple[Any, ...],
) -> R:
    """Run a model by calling `function(*args, options)`, as `guarded` does.

    If `options` is None, the run gets `RunOptions` of ours, so that it can be stopped. A
    `repeatable` run then starts again if Ctrl-C stopped it but the handler chose to go on.
    """
    if options is not None:
        return guarded(OrtCall(options), peers, function, (*args, options))
    while True:
        try:
            options = _spare_options.pop()
        except IndexError:
            options = _new_options()
        call = OrtCall(options, True, repeatable)  # Keywords would make every run slower.
        try:
            return guarded(call, peers, function, (*args, options))
        except _RunAgain:
            pass
        finally:
            call.owns_options = False
            if not call.abandoned:
                _spare_options.append(options)


class _RunAgain(Exception):
    """Ctrl-C stopped a repeatable run, but its handler chose to go on."""


def guarded(
    call: OrtCall, peers: set[OrtCall], function: Callable[..., R], args: tuple[Any, ...] = ()
) -> R:
    """Return `function(*args)`, which calls ORT, with `call` as the current call meanwhile.

    `peers` is the set of the session's calls that are under way, which this call joins.
    """
    on_main = get_ident() == _ctrl_c.main_thread
    result: R
    # `protect(enter, leave, *arguments)`, in native/handlers.c, is a try and a finally that no
    # signal handler can break. It returns `enter(*arguments)`, and always runs `leave(*arguments)`
    # to its end. If a handler has raised meanwhile, it then raises that exception instead.
    result, error = signals.shim().protect(
        _enter, _leave, call, peers, on_main, runs.current.get(), function, args
    )
    if error or call.error or _exiting:
        try:
            error = _error_for_caller(call, error, on_main)
            if error:
                raise error
        finally:
            error = call.error = None  # Their tracebacks hold this frame, which is a cycle.
    return result


def _enter(
    call: OrtCall,
    peers: set[OrtCall],
    on_main: bool,
    outer: OrtCall | None,
    function: Callable[..., Any],
    args: tuple[Any, ...],
) -> tuple[Any, BaseException | None]:
    """Register the call and make it. Return its result and None, or None and its exception."""
    try:
        _under_way.add(call)
        if on_main:
            _ctrl_c.call = call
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
    _function: object,
    _args: object,
) -> None:
    """Undo as much of `_enter` as was done. It runs again if a signal handler interrupts it.

    `protect` gives it the same arguments as `_enter`, so it takes two that it does not need. That
    spares each run the making of a closure. `outer` is the call that this one is nested in, if any.
    """
    _set_current(outer)
    peers.discard(call)
    _under_way.discard(call)
    if on_main:
        _ctrl_c.call = outer
        if _ctrl_c.was_pressed:
            with _ctrl_c.lock:  # The watcher may be stopping this very call.
                if call.interrupted and call.options is not None:
                    call.options.terminate = call.was_terminated


def _error_for_caller(
    call: OrtCall, error: BaseException | None, on_main: bool
) -> BaseException | None:
    """Choose what a call raises, given ORT's `error` and any exception of a callback."""
    cause = call.error
    if _exiting and not on_main:
        return SystemExit()
    if cause is not None and not isinstance(cause, Exception):
        return cause
    if call.interrupted and compat.is_terminated(error):
        return _RunAgain() if call.repeatable else KeyboardInterrupt()
    # ORT's error adds nothing if we stopped the run ourselves, or if a session was being made.
    if cause is not None and (call.abandoned or call.options is None):
        return cause
    if cause is not None and error:
        if str(cause) not in str(error):
            error.args = (f"{error}: {cause}",)
        error.__cause__ = cause
    return error
