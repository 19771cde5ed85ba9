"""Loads the package's native library, and reads and sets how its copies on the CPU work."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from itertools import count, takewhile


class _Settings(ctypes.Structure):
    _fields_ = tuple(  # as in moves.h
        (name, ctypes.c_size_t)
        for name in ("instruction_set", "tile_bytes", "stream_bytes", "thread_bytes")
    )


def library_path() -> str:
    """Return the path of the C shim, or raise an `ImportError` that says how to build it."""
    path = files("ortgpu_helpers") / "libortgpu_shim.so"
    if not path.is_file():
        raise ImportError(
            "ortgpu_helpers was not built: its C shim is missing. Install it with pip, "
            "or run tools/build-in-place in the checkout."
        )
    return str(path)


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(library_path())


def instruction_sets() -> list[str]:
    """Return the instruction sets that the copies can use on this processor, best first."""
    name_of = library().ortgpu_instruction_set
    name_of.restype, name_of.argtypes = ctypes.c_char_p, [ctypes.c_size_t]
    names = takewhile(bool, map(name_of, count()))  # A null pointer ends the list.
    return [name.decode() for name in names]


def instruction_set() -> str:
    """Return the instruction set in use: "avx2" or "portable"."""
    return instruction_sets()[int(_settings().instruction_set)]


@contextmanager
def forcing(instruction_set: str, **sizes: int) -> Iterator[None]:
    """Force an instruction set and other settings for a block, in a test or a benchmark.

    They hold for the whole process, so no copy may be under way in another thread.
    """
    settings = _settings()
    wanted = {"instruction_set": instruction_sets().index(instruction_set), **sizes}
    before = {name: getattr(settings, name) for name in wanted}
    try:
        for name, value in wanted.items():
            setattr(settings, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(settings, name, value)


def _settings() -> _Settings:
    return _Settings.in_dll(library(), "ortgpu_settings")
