"""The disk cache of compiled kernels. A damaged entry is rebuilt, never loaded."""

import fcntl
import hashlib
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from . import counters

_PATIENCE = 300.0  # seconds to wait for another process's build, as that process may be stopped


def folder() -> Path:
    if chosen := os.environ.get("ORTGPU_HELPERS_CACHE"):
        return Path(chosen)
    import platformdirs  # A checkout that is run with no install may lack it.

    return platformdirs.user_cache_path("ortgpu_helpers")


def cached(key: object, build: Callable[[], bytes]) -> bytes:
    """What `build` gave for the same `repr(key)` in any process, or else its result now."""
    name = hashlib.sha256(repr(key).encode()).hexdigest()
    if (binary := _read(name)) is None:
        with _turn(name):
            if (binary := _read(name)) is None:
                counters.add("compiles")
                _write(name, binary := build())
    return binary


@contextmanager
def _turn(name: str) -> Iterator[None]:
    """Waits for whoever else builds this entry. Where no lock can be had, each builds its own."""
    with ExitStack() as stack:
        with suppress(OSError, RuntimeError):
            folder().mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((path := folder() / f"{name}.lock").open("ab"))
            stack.callback(_remove, path)
            deadline = time.monotonic() + _PATIENCE
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # A fork keeps the file open.
                    break
                time.sleep(0.02)
        yield


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _read(name: str) -> bytes | None:
    try:
        entry = (folder() / name).read_bytes()
    except (OSError, RuntimeError):  # The latter is for a user with no home folder.
        return None
    return entry[32:] if hashlib.sha256(entry[32:]).digest() == entry[:32] else None


def _write(name: str, binary: bytes) -> None:
    try:
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder()) as scratch:
            staged = Path(scratch, "entry")
            staged.write_bytes(hashlib.sha256(binary).digest() + binary)
            staged.replace(folder() / name)
    except (OSError, RuntimeError) as error:
        warnings.warn(
            f"Kernels cannot be cached ({error}). Set ORTGPU_HELPERS_CACHE to a writable folder.",
            stacklevel=3,
        )
