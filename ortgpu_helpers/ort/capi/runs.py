"""What a callback knows of the call into ONNX Runtime that it serves."""

import ctypes
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

from ...device import host


@cache
def any_abandoned() -> ctypes.c_int:
    """While it is set, the shim asks before each fused run."""
    return ctypes.c_int.in_dll(host.library(), "ortgpu_abandoned")


@dataclass(eq=False, slots=True)
class OrtCall:
    """One call: a run of a model, or the making of a session."""

    options: Any = None  # its RunOptions
    owns_options: bool = False  # The caller gave none, so stopping this run stops no other.
    repeatable: bool = False  # Stopping it and starting again would show in nothing but time.
    error: BaseException | None = None  # the first that a callback raised
    abandoned: bool = False
    interrupted: bool = False  # Ctrl-C stopped it.
    was_terminated: bool = False  # before that

    def should_stop(self) -> bool:
        return self.abandoned or bool(self.options is not None and self.options.terminate)

    def abandon(self) -> None:
        """Stop as soon as may be, without stopping others that share the caller's options."""
        self.abandoned = True
        if self.owns_options:
            self.options.terminate = True
        else:
            any_abandoned().value = True


# None on ORT's own threads, and in sessions that are not ours.
current: ContextVar[OrtCall | None] = ContextVar("run", default=None)


def note(error: BaseException) -> bool:
    """Keep an error for the caller of the run. False if there is no such caller."""
    run = current.get()
    if run is not None and run.error is None:
        run.error = error
    return run is not None
