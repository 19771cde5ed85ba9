"""The calls that only Linux and its relatives have. A port to another system starts here."""

import ctypes
import fcntl
import itertools
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

SHARED_MEMORY = Path("/dev/shm")
"""A folder that most containers can write to, even if their disk is read-only."""

# A service manager asks every process of a service to end, and this one has yet to clean up.
_SWEEP = 'trap "" HUP INT TERM; read -r line || rm -rf -- "$1"'
_loads = itertools.count(1)


def after_fork(function: Callable[[], object]) -> None:
    """Have each forked child call a function first."""
    os.register_at_fork(after_in_child=function)


def user_cache_folder() -> Path:
    """Where programs keep this user's caches. Raises `RuntimeError` for a user with no home."""
    chosen = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return chosen if chosen.is_absolute() else Path.home() / ".cache"


def others_can_write(status: os.stat_result) -> bool:
    """Whether a file or folder can be changed by anyone but this user and the administrator."""
    return status.st_uid not in (os.geteuid(), 0) or bool(status.st_mode & 0o022)


def try_lock(file: IO[bytes]) -> bool:
    """Lock a file unless another has. Raises `OSError` where the file system has no locks."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock(file: IO[bytes]) -> None:
    """Closing the file is not enough, as a forked child keeps it open."""
    fcntl.flock(file, fcntl.LOCK_UN)


def path_of(file: IO[bytes]) -> Path:
    """A path that leads to an open file, even one with no name. Raises `OSError` if none does."""
    return Path("/proc/self/fd").resolve(strict=True) / str(file.fileno())


def load_from_memory(binary: bytes, mode: int) -> ctypes.CDLL:
    """Load a shared library that is on no disk. Raises `OSError` where that is forbidden."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"ortgpu-kernel", 1)  # MFD_CLOEXEC
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with os.fdopen(descriptor, "wb") as file:
        file.write(binary)
        file.flush()
        # The loader takes a path that it has seen for the same library, and descriptors are used
        # again. So each path spells a serial number, in steps that lead nowhere.
        path, serial = path_of(file), f"{next(_loads):b}".replace("0", "/").replace("1", "./")
        return ctypes.CDLL(f"{path.parent}/{serial}{path.name}", mode)


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A private folder that is removed after the block, even if this process is killed."""
    with ExitStack() as stack:
        temporary = tempfile.TemporaryDirectory(prefix=".ortgpu-", dir=parent)
        folder = Path(temporary.name).absolute()
        with suppress(OSError):  # An image may have no shell.
            # Its input ends when this process does. It shares no group's signals with us.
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
