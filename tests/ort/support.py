"""Watches for ORT's calls into our Python."""

import sys

import numpy as np


def callbacks(run, *args):
    """Its result, and the slots and hooks through which ORT entered our Python meanwhile."""
    seen = []

    def watch(frame, event, _):
        if event == "call" and frame.f_back.f_code.co_qualname.startswith("_method_gate."):
            seen.append(frame.f_code.co_name)

    sys.setprofile(watch)
    try:
        return run(*args), seen
    finally:
        sys.setprofile(None)


def warm(session, **feeds):
    feeds = {name: np.asarray(x) for name, x in feeds.items()}
    session.run(None, feeds)
    results, seen = callbacks(session.run, None, feeds)
    assert not seen
    return results
