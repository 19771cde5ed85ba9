"""Tells a callback which call into ONNX Runtime (ORT) it is serving.

ORT passes a callback nothing that identifies the run. So `interrupts` makes an `OrtCall` for each
call, and sets `current` to it. Through that a callback learns whether to stop, and leaves its
exception for the caller.
"""

import ctypes
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

from ...device import host


@cache
def any_abandoned() -> ctypes.c_int:
    """Return the shim's flag that makes every fused node ask Python before it runs."""
    return ctypes.c_int.in_dll(host.library(), "ortgpu_abandoned")


@dataclass(eq=False, slots=True)
class OrtCall:
    """One call into ORT, which either runs a model or makes a session."""

    options: Any = None
    """The run's `RunOptions`. Making a session has none."""
    owns_options: bool = False
    """The options are ours, not the caller's, so setting their `terminate` stops no other run."""
    repeatable: bool = False
    """The run has no side effects, so it may be stopped and started again."""
    error: BaseException | None = None
    """The first exception that a callback raised."""
    abandoned: bool = False
    """Its result is no longer wanted, so it should stop as soon as it can."""
    interrupted: bool = False
    """Ctrl-C has stopped it, by setting `options.terminate`."""
    was_terminated: bool = False
    """What `options.terminate` was before Ctrl-C, to be restored after the run."""

    def should_stop(self) -> bool:
        """Return whether we or the caller have asked this run to stop."""
        return self.abandoned or bool(self.options is not None and self.options.terminate)

    def abandon(self) -> None:
        """Stop this run soon, without stopping others that share the caller's options."""
        self.abandoned = True
        if self.owns_options:
            self.options.terminate = True
        else:
            any_abandoned().value = True


current: ContextVar[OrtCall | None] = ContextVar("run", default=None)
"""The call that this thread is in. It is None on ORT's own threads, and in others' sessions."""


def keep_error(error: BaseException) -> bool:
    """Keep a callback's exception for the caller of the run. Return False if there is none."""
    call = current.get()
    if call is None:
        return False
    if call.error is None:
        call.error = error
    return True
