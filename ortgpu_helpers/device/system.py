"""The calls that only Linux and its relatives have: forks, locks, permissions and nameless files.

A port to another system starts here.
"""

import ctypes
import fcntl
import functools
import itertools
import os
import stat
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

SHARED_MEMORY = Path("/dev/shm")
"""A folder that most containers can write to, even if their disk is read-only."""

UNWRITABLE_FOLDER = Path("/proc/self")
"""A folder that always exists, and in which nobody can create a file."""

# This script removes a folder if its input ends without a line. It ignores the signals by which a
# service manager ends all the processes of a service, as it has yet to clean up then.
_SWEEP = 'trap "" HUP INT TERM; read -r line || rm -rf -- "$1"'
_MFD_CLOEXEC = 1
_loads = itertools.count(1)


def after_fork(function: Callable[[], object]) -> None:
    """Have each forked child call a function first."""
    os.register_at_fork(after_in_child=function)


@functools.cache
def processor_name() -> str:
    """Return the first processor's make and model."""
    with Path("/proc/cpuinfo").open(encoding="utf-8") as file:
        lines = itertools.takewhile(str.strip, file)
        return " ".join(x.strip() for x in lines if x.startswith(("model", "CPU part", "cache")))


def memory_file() -> IO[bytes]:
    """Return an empty file that is on no disk. Raises `OSError` where that is forbidden."""
    libc = ctypes.CDLL(None, use_errno=True)  # Some builds of Python lack `os.memfd_create`.
    if not hasattr(libc, "memfd_create"):
        raise OSError("the C library has no memfd_create")
    descriptor = libc.memfd_create(b"ortgpu", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(descriptor, "w+b")


def duplicate(file: IO[bytes], least: int) -> int:
    """Return another descriptor of a file, numbered `least` or higher, which no child inherits."""
    return fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, least)


def return_free_memory() -> None:
    """Have the C library give back to the system what has been freed, if it can do that."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def sleep(seconds: float) -> None:
    """Block this thread. Under gevent, `time.sleep` would switch to another greenlet instead."""
    _libc().usleep(int(seconds * 1e6))


@contextmanager
def on_new_thread(function: Callable[[], object]) -> Iterator[None]:
    """Call a function on a thread of the system's own, even under gevent, during the block.

    The block's end waits for it. The function must not raise.
    """

    def call(_argument: int) -> None:
        function()

    libc, thread = ctypes.CDLL(None), ctypes.c_void_p()
    start = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(call)
    error = libc.pthread_create(ctypes.byref(thread), None, start, None)
    if error:
        raise OSError(error, os.strerror(error))
    try:
        yield
    finally:
        libc.pthread_join(thread, None)


def user_cache_folder() -> Path:
    """Return the folder of this user's caches. Raises `RuntimeError` for a user with no home."""
    chosen = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return chosen if chosen.is_absolute() else Path.home() / ".cache"


def others_can_write(status: os.stat_result) -> bool:
    """Return whether anyone but this user and the administrator can change a file or folder."""
    return status.st_uid not in (os.geteuid(), 0) or bool(
        status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    )


def try_lock(file: IO[bytes]) -> bool:
    """Lock a file, or return False if it is locked. Raises `OSError` where there are no locks."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock(file: IO[bytes]) -> None:
    """Release a lock. Closing the file is not enough, as a forked child keeps it open."""
    fcntl.flock(file, fcntl.LOCK_UN)


def path_of(file: IO[bytes]) -> Path:
    """Return a path to an open file, even one with no name. Raises `OSError` without /proc."""
    return Path("/proc/self/fd").resolve(strict=True) / str(file.fileno())


def load_from_memory(binary: bytes, mode: int) -> ctypes.CDLL:
    """Load a shared library that is on no disk. Raises `OSError` where that is forbidden."""
    with memory_file() as file:
        file.write(binary)
        file.flush()
        # Given a path that it has seen, the loader returns the earlier library, and descriptors are
        # reused. So each path spells a serial number in binary, with "./" for 1 and "/" for 0.
        path = path_of(file)
        serial = f"{next(_loads):b}".replace("0", "/").replace("1", "./")
        return ctypes.CDLL(f"{path.parent}/{serial}{path.name}", mode)


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a private folder that is removed after the block, even if this process is killed."""
    with ExitStack() as stack:
        temporary = tempfile.TemporaryDirectory(prefix=".ortgpu-", dir=parent)
        folder = Path(temporary.name).absolute()
        with suppress(OSError):  # An image may have no shell.
            # Its input ends when this process does. In a session of its own, it outlives our group.
            sweeper = subprocess.Popen(
                ["/bin/sh", "-c", _SWEEP, "sh", folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.defpath},
                start_new_session=True,
            )
            stack.callback(sweeper.communicate, b"\n")
        stack.enter_context(temporary)
        yield folder
