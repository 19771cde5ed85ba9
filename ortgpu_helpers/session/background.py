"""The threads of `run_async`. Python would wait for a `ThreadPoolExecutor`'s without end."""

import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue

_MOST_THREADS = min(32, (os.cpu_count() or 1) + 4)
_GRACE = 5.0  # seconds that unfinished work gets when the program ends


class _Pool:
    def __init__(self) -> None:
        self._waiting = SimpleQueue[Callable[[], object]]()
        self._changed = threading.Condition()
        self._threads = self._unfinished = 0
        atexit.register(self._finish)  # It runs before what stops all runs.

    def submit(self, work: Callable[[], object]) -> None:
        with self._changed:
            if self._threads <= min(self._unfinished, _MOST_THREADS - 1):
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
        if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            with self._changed:
                self._changed.wait_for(lambda: not self._unfinished, _GRACE)


pool = cache(_Pool)
