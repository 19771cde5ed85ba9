"""Runs a launch that may never end, and stops it when the caller asks.

An inner loop cannot be resumed in the middle of a step, so such a launch has to go on for as long
as it takes. Its kernel reads a word of host memory now and then, and gives up once that is set.
The launch blocks a thread of its own, because only the caller's thread can run signal handlers.
"""

import threading
from collections.abc import Callable

from ...device.base import Device
from .executor import Executor
from .plan import LaunchPlan

_POLL_SECONDS = 0.01  # between two questions to the caller; far below what a person notices


class Watch:
    """The stop word of one run, which its watched launches share."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._word = device.shared_word()

    @property
    def stop_word(self) -> int:
        """The word's address, for the plans of the watched launches."""
        return int(self._word.ctypes.data)

    def launch(self, run: Executor, plan: LaunchPlan, should_stop: Callable[[], bool]) -> None:
        """Launch a plan, and wait for it. Its status says `starved` only if it was stopped."""
        errors: list[Exception] = []

        def launch_and_wait() -> None:
            try:
                run.span(plan)
            except Exception as error:
                errors.append(error)

        # CUDA's per-thread stream is another one on the new thread, so earlier work must be over.
        self._device.synchronize(run.stream)
        thread = threading.Thread(target=launch_and_wait, name="ortgpu-launch", daemon=True)
        thread.start()
        try:
            while True:
                thread.join(_POLL_SECONDS)
                if not thread.is_alive() or should_stop():
                    break
        finally:
            if thread.is_alive():
                self._word[0] = 1
                thread.join()
        if errors:
            raise errors.pop()
