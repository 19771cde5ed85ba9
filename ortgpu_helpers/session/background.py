"""The threads that do the work of `run_async`.

A `ThreadPoolExecutor` will not do: at exit Python waits for its threads, even in an endless loop.
"""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue

_MAX_THREADS = min(32, (os.cpu_count() or 1) + 4)  # as in a `ThreadPoolExecutor`
_GRACE = 5.0  # seconds that unfinished work gets when the program ends


class _Pool:
    """Daemon threads that are started as they are needed, and then kept."""

    def __init__(self) -> None:
        self._waiting = SimpleQueue[Callable[[], object]]()
        self._changed = threading.Condition()
        self._threads = self._unfinished = 0
        # It is registered after the hook that stops all runs, and so is called before that one.
        atexit.register(self._finish)

    def submit(self, work: Callable[[], object]) -> None:
        """Have a thread call `work`. Its exception is printed, as nobody waits for it."""
        with self._changed:
            all_busy = self._threads <= self._unfinished
            if all_busy and self._threads < _MAX_THREADS:
                threading.Thread(target=self._serve, name="ortgpu-run", daemon=True).start()
                self._threads += 1
            self._unfinished += 1
            self._waiting.put(work)

    def _serve(self) -> None:
        while True:
            try:
                self._waiting.get()()
            except SystemExit:
                pass
            except BaseException:
                traceback.print_exc()
            with self._changed:
                self._unfinished -= 1
                self._changed.notify_all()

    def _finish(self) -> None:
        """At exit, give unfinished work some time, unless Ctrl-C ended the program."""
        if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            with self._changed:
                self._changed.wait_for(lambda: not self._unfinished, _GRACE)


pool = cache(_Pool)
