"""Starts other programs in a way that suits the middle of a call from ONNX Runtime (ORT).

`subprocess` does not. Under gevent, its waits switch to another greenlet, which ends the process
if that one enters ORT too. So nothing here blocks in a call that such a library replaces. A child's
input and output are files in memory, so nobody has to feed or drain a pipe.

A child has a process group of its own, which a terminal's Ctrl-C does not reach. That group is
ended when the `Child` is closed, or when Python exits.
"""

import atexit
import os
import posix
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import IO

from . import system

POLL_SECONDS = 0.005
"""Between two looks at a child: short beside any build, and too long to cost a core."""

_LIFELINE = 3  # In a child, this descriptor reaches its end when the parent has gone.
_LOW_PRIORITY = 19  # The most niceness that there is.
_GRACE_SECONDS = 0.1  # for a child to remove its temporary files, before it is killed

_running: set["Child"] = set()
_should_stop: ContextVar[Callable[[], bool]] = ContextVar("should_stop", default=lambda: False)
_shares_group = False  # Whether this process is itself a child, whose group its own children join.


class Child:
    """A running program. Making one raises `OSError` if it cannot be started."""

    def __init__(
        self,
        words: Sequence[str],
        given_input: bytes,
        environment: Mapping[str, str],
        *,
        low_priority: bool = False,
    ) -> None:
        self._output, self._errors = _scratch_file(), _scratch_file()
        self.status: int | None = None
        """Its exit status once it has ended, unless another part of the program took that."""
        self._has_ended = False
        childs_end, own_end = map(_unbuffered, os.pipe(), ("rb", "wb"))
        self._lifeline = own_end
        with _scratch_file() as source, childs_end:
            source.write(given_input)
            source.seek(0)
            # Copies from number 4 on, so that setting 0 to 3 cannot overwrite a later one's source.
            files = [system.duplicate(x, 4) for x in (source, self._output, self._errors)]
            files.append(system.duplicate(childs_end, 4))
            try:
                self._pid = posix.posix_spawnp(
                    words[0],
                    list(words),
                    environment,
                    file_actions=[(os.POSIX_SPAWN_DUP2, x, k) for k, x in enumerate(files)],
                    setsigdef=(signal.SIGTERM, signal.SIGPIPE, signal.SIGCHLD),
                    setsigmask=(),
                    setpgroup=os.getpgrp() if _shares_group else 0,
                )
            finally:
                for descriptor in files:
                    posix.close(descriptor)
        _running.add(self)
        if low_priority:
            with suppress(OSError):
                os.setpriority(os.PRIO_PGRP, self._pid, _LOW_PRIORITY)

    def has_ended(self) -> bool:
        if not self._has_ended:
            try:
                pid, status = posix.waitpid(self._pid, os.WNOHANG)
            except ChildProcessError:  # The program reaps all children, or ignores SIGCHLD.
                self._has_ended = True
            else:
                if pid:
                    self._has_ended, self.status = True, os.waitstatus_to_exitcode(status)
        return self._has_ended

    def output(self) -> bytes:
        self._output.seek(0)
        return self._output.read()

    def errors(self) -> str:
        self._errors.seek(0)
        return self._errors.read().decode(errors="replace")

    def close(self) -> None:
        """End the program and all that it has started, if it is still running."""
        if not self.has_ended():
            self._signal(signal.SIGTERM)
            deadline = time.monotonic() + _GRACE_SECONDS
            while not self.has_ended() and time.monotonic() < deadline:
                system.sleep(POLL_SECONDS / 5)
            self._signal(signal.SIGKILL)
            if not self.has_ended():
                with suppress(ChildProcessError):
                    posix.waitpid(self._pid, 0)
            self._has_ended = True
        self._let_go()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self._pid if _shares_group else -self._pid, number)

    def _let_go(self) -> None:
        _running.discard(self)
        for file in self._lifeline, self._output, self._errors:
            file.close()


def run(
    words: Sequence[str], given_input: bytes, environment: Mapping[str, str], max_seconds: float
) -> tuple[int | None, bytes, str]:
    """Run a program to its end, and return its exit status, its output and its errors.

    Raises `TimeoutError` after `max_seconds`, and `InterruptedError` as `pause` does.
    """
    child = Child(words, given_input, environment)
    deadline = time.monotonic() + max_seconds
    try:
        while not child.has_ended():
            if time.monotonic() > deadline:
                raise TimeoutError(f"it took over {max_seconds:g} s")
            pause()
        return child.status, child.output(), child.errors()
    finally:
        child.close()


@contextmanager
def stoppable(should_stop: Callable[[], bool]) -> Iterator[None]:
    """Inside the block, waits raise `InterruptedError` once `should_stop` says so."""
    token = _should_stop.set(should_stop)
    try:
        yield
    finally:
        _should_stop.reset(token)


def raise_if_stopped() -> None:
    if _should_stop.get()():
        raise InterruptedError("the wait for a kernel was stopped")


def pause() -> None:
    """Wait a moment, unless the wait has been stopped."""
    raise_if_stopped()
    system.sleep(POLL_SECONDS)


def serve_parent() -> None:
    """In a child that is Python: end, with all its own children, as soon as the parent has gone."""
    global _shares_group
    _shares_group = True

    def watch() -> None:
        os.read(_LIFELINE, 1)
        os.killpg(0, signal.SIGTERM)

    def leave(*_: object) -> None:
        raise SystemExit(1)  # On the way out, temporary files are removed.

    signal.signal(signal.SIGTERM, leave)
    threading.Thread(target=watch, daemon=True).start()


def _scratch_file() -> IO[bytes]:
    try:
        return system.memory_file()
    except OSError:
        return tempfile.TemporaryFile()


def _unbuffered(descriptor: int, mode: str) -> IO[bytes]:
    return os.fdopen(descriptor, mode, buffering=0)


@atexit.register
def _close_all() -> None:
    for child in list(_running):
        child.close()


def _disown_all() -> None:
    """A forked process must neither end its parent's children nor keep their lifelines open."""
    for child in list(_running):
        child._let_go()


system.after_fork(_disown_all)
