"""Takes C++ source and gives a loaded library, by way of the machine's compiler and the disk cache.

It builds the CPU's fused loops and the emulator's kernels. Only building needs a compiler and a
writable disk. A cached library is loaded straight from memory.
"""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from . import cache, children, counters, system
from .base import DeviceError

R = TypeVar("R")

LIBRARIES = ["-nodefaultlibs", "-lm", "-lc", "-lgcc"]  # Not C++'s own, which takes long to link.
HOW_TO_GET = "Install g++ or clang (apt install g++, or conda install gxx), or set CXX"

MAX_SECONDS = 600.0
"""A compiler's time limit. A large transformer's kernel needs under a minute."""

_COMMON = ["-std=c++17", "-shared", "-fPIC", "-w", "-fno-exceptions", "-fno-strict-aliasing"]
_PROBE_SOURCE = "template <int N> int f() { if constexpr (N) return 1; }"
_LAST_COMPILER = "the compiler that last built a library"  # This is a key in the disk cache.
_BUILD_BYTES = 8 << 20  # Free space for a build: a large kernel's assembly, object and library.
_MAX_LOG_LENGTH = 4000  # Characters of the compiler's errors to show. The first ones matter most.


class _NoFolderError(DeviceError):
    """No folder can hold a build's files."""


class _Compiler(NamedTuple):
    """The compiler that the environment selects."""

    words: tuple[str, ...]
    """Its command, such as `("ccache", "g++")`. It is empty if there is no such program."""
    identity: str
    """Its command and version, for the keys of what it builds."""


def command() -> str:
    """Return the compiler's command line: `CXX`, or the first usual name that is on the path."""
    return os.environ.get("CXX") or next(filter(shutil.which, ("c++", "g++", "clang++")), "c++")


def absence() -> str:
    """Return why no library can be had, or "" if the compiler works or the cache replaces it."""
    return "" if _inherited_identity() else problem()


def problem() -> str:
    """Return why no new library can be built, or "" if one can."""
    try:
        return _problem(command(), os.environ.get("PATH"))
    except _NoFolderError as error:  # This may pass, so it is not remembered.
        return str(error)


def library(source: str, flags: Sequence[str], mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    """Build a shared library unless it is cached, and load it. Raises `DeviceError`."""
    return load(binary(source, flags), mode)


def load(code: bytes, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    """Load a shared library from its bytes. Raises `DeviceError`."""
    try:
        return system.load_from_memory(code, mode)
    except OSError:
        pass  # Some systems forbid executing memory that no file backs.

    def load_from(folder: Path) -> ctypes.CDLL:
        path = folder / "kernel.so"
        path.write_bytes(code)
        return ctypes.CDLL(str(path), mode)

    return _in_some_folder(load_from, "loaded")


@functools.cache
def _find(command_line: str, search_path: str | None) -> _Compiler:
    """Split a command as make would, and ask the compiler for its version."""
    try:
        is_program = shutil.which(command_line, path=search_path)  # Its path may hold spaces.
        words = (command_line,) if is_program else tuple(shlex.split(command_line))
        if words:
            _, version, _ = children.run([*words, "--version"], b"", _environment(), MAX_SECONDS)
            return _Compiler(words, repr((words, version)))
    except InterruptedError:
        raise
    except (ValueError, OSError):
        pass
    return _Compiler((), "")


def _current() -> _Compiler:
    return _find(command(), os.environ.get("PATH"))


def _environment(**more: str) -> dict[str, str]:
    """Return the compiler's environment, in which its version reads the same for every user."""
    return {**os.environ, "LC_ALL": "C", **more}


def _inherited_identity() -> str:
    """On a machine with no compiler, return the identity of the one that filled the cache."""
    if os.environ.get("CXX") or _current().words:
        return ""
    return (cache.read(_LAST_COMPILER) or b"").decode()


def _missing() -> str:
    return f"there is no C++ compiler {command()!r}. {HOW_TO_GET}"


@functools.cache
def _problem(command_line: str, search_path: str | None) -> str:
    """Build a tiny library. It is cached, so only the first process pays for that."""
    if not _find(command_line, search_path).words:
        return _missing()
    try:
        with counters.counting():  # It is no compile of the caller's.
            binary(_PROBE_SOURCE, LIBRARIES)
    except _NoFolderError:
        raise
    except DeviceError:
        return f"the C++ compiler {command_line!r} cannot build a library. {HOW_TO_GET}"
    return ""


def binary(source: str, flags: Sequence[str]) -> bytes:
    """Return the bytes of the library, from the cache or from the compiler."""
    compiler, inherited = _current(), _inherited_identity()

    def build() -> bytes:
        if not compiler.words:
            if inherited:
                warnings.warn(f"A kernel is not in the cache, and {_missing()}", stacklevel=1)
            raise DeviceError(_missing())
        code = _in_some_folder(functools.partial(_compile, compiler, source, flags), "built")
        cache.write(_LAST_COMPILER, compiler.identity.encode())
        return code

    host = platform.machine(), platform.libc_ver()
    key = compiler.identity or inherited, host, source, _COMMON, flags
    return cache.cached(key, build, f"{len(source):,} characters of C++")


def _compile(compiler: _Compiler, source: str, flags: Sequence[str], folder: Path) -> bytes:
    """Run the compiler with all its files in `folder`. Raises `OSError` if that is unfit."""
    with tempfile.TemporaryFile(dir=folder) as file:
        # A compiler tells of a full disk only in its text, so the space is tried first.
        os.posix_fallocate(file.fileno(), 0, _BUILD_BYTES)
    output = folder / "kernel.so"
    words = [*compiler.words, "-x", "c++", "-", "-o", str(output), *_COMMON, *flags]
    try:
        status, _, log = children.run(
            words, source.encode(), _environment(TMPDIR=str(folder)), MAX_SECONDS
        )
    except InterruptedError:
        raise
    except OSError as error:
        cause = error.strerror or error
        raise DeviceError(f"{command()!r} does not run ({cause}). {HOW_TO_GET}") from None
    if status or not output.exists():
        raise DeviceError(f"{command()!r} could not compile a kernel:\n{log[:_MAX_LOG_LENGTH]}")
    return output.read_bytes()


def _in_some_folder(action: Callable[[Path], R], verb: str) -> R:
    """Call `action` with a new private folder, trying each place until it raises no `OSError`.

    The temporary folder comes first. If that will not do, the user is warned.
    """
    places = tempfile.gettempdir, cache.prepared_folder, lambda: system.SHARED_MEMORY
    first_cause = ""
    for place in places:
        try:
            parent = place()
            with tempfile.TemporaryDirectory(prefix="ortgpu-", dir=parent) as folder:
                result = action(Path(folder).absolute())
        except (DeviceError, InterruptedError):
            raise
        except (OSError, RuntimeError) as error:  # The latter is for a user with no home folder.
            first_cause = first_cause or getattr(error, "strerror", None) or str(error)
            continue
        if first_cause:
            warnings.warn(
                f"Kernels are {verb} in {parent}, as the temporary folder will not do "
                f"({first_cause}). Set TMPDIR to another.",
                stacklevel=1,
            )
        return result
    reason = f"kernels cannot be {verb} in any folder ({first_cause}). Set TMPDIR to a usable one"
    warnings.warn(f"Loops on the CPU are slower, as {reason}.", stacklevel=1)
    raise _NoFolderError(reason)
