"""The disk cache of compiled kernels. A damaged entry is rebuilt, never loaded."""

import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

from . import counters


def folder() -> Path:
    if chosen := os.environ.get("ORTGPU_HELPERS_CACHE"):
        return Path(chosen)
    import platformdirs  # A checkout that is run with no install may lack it.

    return platformdirs.user_cache_path("ortgpu_helpers")


def cached(key: object, build: Callable[[], bytes]) -> bytes:
    """What `build` gave for the same `repr(key)` in any process, or else its result now."""
    name = hashlib.sha256(repr(key).encode()).hexdigest()
    try:
        entry = (folder() / name).read_bytes()
    except (OSError, RuntimeError):  # The latter is for a user with no home folder.
        entry = b""
    if hashlib.sha256(entry[32:]).digest() == entry[:32]:
        return entry[32:]
    counters.add("compiles")
    binary = build()
    try:
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder()) as scratch:
            staged = Path(scratch, "entry")
            staged.write_bytes(hashlib.sha256(binary).digest() + binary)
            staged.replace(folder() / name)
    except (OSError, RuntimeError) as error:
        warnings.warn(
            f"Kernels cannot be cached ({error}). Set ORTGPU_HELPERS_CACHE to a writable folder.",
            stacklevel=2,
        )
    return binary
