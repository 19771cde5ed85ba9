"""Runs a launch that may never end, and stops it when the caller asks.

An inner loop cannot be resumed in the middle of a step, so such a launch has to go on for as long
as it takes. Its kernel reads a word of host memory now and then, and gives up once that is set.
The launch blocks a thread of its own, because only the caller's thread can run signal handlers.
"""

import gc
from collections.abc import Callable

from ...device import system
from ...device.base import Device
from .executor import Executor
from .plan import LaunchPlan

_POLL_SECONDS = 0.002  # between two questions to the caller: 1% of a launch that needs watching


def _without_collections(should_stop: Callable[[], bool]) -> bool:
    """Ask whether to stop, without letting the garbage collector run on this thread.

    A finalizer that frees device memory waits for the launch, which only this thread can end.
    """
    collects = gc.isenabled()
    gc.disable()
    try:
        return should_stop()
    finally:
        if collects:
            gc.enable()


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
        outcome: list[Exception | None] = []

        def launch_and_wait() -> None:
            try:
                run.span(plan)
            except Exception as error:
                outcome.append(error)
            else:
                outcome.append(None)

        # CUDA's per-thread stream is another one on the new thread, so earlier work must be over.
        self._device.synchronize(run.stream)
        with system.on_new_thread(launch_and_wait):
            try:
                while True:
                    system.sleep(_POLL_SECONDS)
                    if outcome or _without_collections(should_stop):
                        break
            finally:
                if not outcome:
                    self._word[0] = 1
        if outcome[0] is not None:
            raise outcome[0]
