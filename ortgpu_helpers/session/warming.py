"""Repeats a run until the session has settled how to take its shapes."""

import sys
import time
from collections.abc import Callable, Sequence

from ..fuse.tuning import builds
from ..fuse.tuning.tuned_loop import RECHECK_SECONDS
from ..ort.tuning import Tuning

_QUIET_SECONDS = 1.0  # A shorter wait needs no progress line.
_CLEAR_LINE = "\r\x1b[K"


def warm_up(run: Callable[[], object], nodes: Sequence[Tuning]) -> None:
    """Call `run` until none of these nodes is left with a choice to make for it."""
    began = time.monotonic()
    shows_progress = False
    token = builds.is_awaited.set(True)
    try:
        while True:
            if any(node.loop.is_pending for node in nodes):
                time.sleep(RECHECK_SECONDS)  # Postponed answers expire, so the run asks again.
            before = [node.loop.unsettled_runs for node in nodes]
            run()
            if before == [node.loop.unsettled_runs for node in nodes]:
                break
            while any([node.loop.poll_builds() for node in nodes]):  # noqa: C419
                seconds = time.monotonic() - began
                if seconds > _QUIET_SECONDS and sys.stderr is not None and sys.stderr.isatty():
                    shows_progress = True
                    line = f"{_CLEAR_LINE}Building kernels: {seconds:.0f} s"
                    print(line, end="", file=sys.stderr, flush=True)
                time.sleep(RECHECK_SECONDS)
    finally:
        builds.is_awaited.reset(token)
        if shows_progress:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
    for node in nodes:
        node.close_if_unneeded()
