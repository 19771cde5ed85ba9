"""The disk cache of compiled kernels: it takes a key and a way to build, and gives machine code.

An entry is one file, named by the hash of its key. It holds a checksum and then the code, so a
damaged entry is rebuilt and never loaded. As the code gets executed, the default folder is private
to its user, and is refused if anyone else can write to it. A folder that the user names in
`ORTGPU_HELPERS_CACHE` is trusted as it is. If the cache cannot be used, kernels are still built.
"""

import hashlib
import logging
import os
import re
import stat
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from . import children, counters, system

_FOLDER_VARIABLE = "ORTGPU_HELPERS_CACHE"
_SIZE_VARIABLE = "ORTGPU_HELPERS_CACHE_MIB"
_DEFAULT_MIB = 256  # Thousands of kernels fit, and listing them costs little beside one compile.
_BLOCK_BYTES = 4096  # The least that a file is taken to occupy, so that tiny ones count too.
_MAX_WAIT = 300.0  # Seconds to wait for another process's build, as that process may be stopped.
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Entries, and what a killed process leaves of them. A named folder may hold the user's files too.
_OUR_FILE = re.compile(r"[0-9a-f]{64}(\.lock|\.\w+\.part)?")
_UNUSABLE = OSError, RuntimeError  # The latter is raised for a user with no home folder.

_log = logging.getLogger("ortgpu_helpers")


def folder() -> Path:
    """Return the cache's folder, which may not exist yet."""
    return Path(os.environ.get(_FOLDER_VARIABLE) or system.user_cache_folder() / "ortgpu_helpers")


def prepared_folder() -> Path:
    """Create the cache's folder if need be, and return it. Raises `OSError` if it is not safe."""
    path = folder()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_named():
        status = path.stat()
        if system.others_can_write(status):
            raise PermissionError(f"other users can write to {path}; delete it to get a new one")
        if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            with suppress(OSError):  # A folder on a read-only disk is still safe to read.
                path.chmod(0o700)
    return path


def cached(key: object, build: Callable[[], bytes], what: str = "a kernel") -> bytes:
    """Return what `build` gave for the same `repr(key)` in any process, or else call it.

    `what` names the result in the log.
    """
    name = _name_of(key)
    binary = read(key)
    if binary is None:
        with _locked(name):
            binary = read(key)  # Another process may have built it while we waited.
            if binary is None:
                counters.add("compiles")
                _log.debug("Compiling %s, as the cache has no entry %.12s", what, name)
                start = time.monotonic()
                binary = build()
                _log.info("Compiled %s in %.2f s", what, time.monotonic() - start)
                write(key, binary)
                return binary
    _log.debug("Read %s from the cache's entry %.12s", what, name)
    return binary


def read(key: object) -> bytes | None:
    """Return a key's entry, or None if it is missing, damaged or not to be trusted."""
    try:
        path = prepared_folder() / _name_of(key)
        with path.open("rb") as file:
            # The open file is checked too, as someone could swap the folder after its own check.
            if not _is_named() and system.others_can_write(os.fstat(file.fileno())):
                return None
            checksum, binary = file.read(_CHECKSUM_BYTES), file.read()
    except _UNUSABLE:
        return None
    if hashlib.sha256(binary).digest() != checksum:
        return None
    with suppress(OSError):
        os.utime(path)  # Eviction goes by this time.
    return binary


def write(key: object, binary: bytes) -> None:
    """Store an entry whole or not at all, and warn if that fails."""
    name, max_bytes = _name_of(key), _max_bytes()
    try:
        directory = prepared_folder()
        _evict(directory, max_bytes - _CHECKSUM_BYTES - len(binary))
        if _CHECKSUM_BYTES + len(binary) > max_bytes:
            return
        descriptor, staged = tempfile.mkstemp(".part", f"{name}.", directory)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(hashlib.sha256(binary).digest() + binary)
            with suppress(OSError):  # Whoever may read a named folder may read its entries.
                Path(staged).chmod(0o600 | directory.stat().st_mode & 0o044)
            Path(staged).replace(directory / name)
        finally:
            _remove(Path(staged))
    except _UNUSABLE as error:
        cause = getattr(error, "strerror", None) or error  # A file's name would defeat the filter.
        warnings.warn(
            f"Kernels cannot be cached ({cause}). Set {_FOLDER_VARIABLE} to a writable folder.",
            stacklevel=1,
        )


def _name_of(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()


def _is_named() -> bool:
    return bool(os.environ.get(_FOLDER_VARIABLE))


def _max_bytes() -> int:
    text = os.environ.get(_SIZE_VARIABLE) or str(_DEFAULT_MIB)
    if not text.isdecimal():
        raise ValueError(f"{_SIZE_VARIABLE} must be a whole number of MiB, not {text!r}")
    return int(text) << 20


def _evict(directory: Path, max_bytes: int) -> None:
    """Remove the entries that were used longest ago, until the rest fit in `max_bytes`."""
    files = []
    for path in directory.iterdir():
        if _OUR_FILE.fullmatch(path.name):
            with suppress(FileNotFoundError):  # Another process may be evicting too.
                status = path.stat()
                files.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), path))
    total = sum(size for _, size, _ in files)
    for _, size, path in sorted(files):
        if total <= max_bytes:
            break
        _remove(path)
        total -= size


@contextmanager
def _locked(name: str) -> Iterator[None]:
    """Wait for whoever else builds this entry. Where no lock can be had, each builds its own."""
    with ExitStack() as stack:
        try:
            path = prepared_folder() / f"{name}.lock"
            lock = stack.enter_context(path.open("ab"))
            stack.callback(_remove, path)
            deadline = time.monotonic() + _MAX_WAIT
            while time.monotonic() < deadline:
                if system.try_lock(lock):
                    stack.callback(system.unlock, lock)
                    break
                children.pause()
        except InterruptedError:
            raise
        except _UNUSABLE:
            pass
        yield


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
