"""The package's native library, and what its kernels find in this processor."""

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
    """Those that the moves can use here, best first."""
    name = library().ortgpu_instruction_set
    name.restype, name.argtypes = ctypes.c_char_p, [ctypes.c_size_t]
    return [found.decode() for found in takewhile(bool, map(name, count()))]


def instruction_set() -> str:
    """The one in use: "avx2" or "portable"."""
    return instruction_sets()[int(_settings().instruction_set)]


@contextmanager
def forcing(instruction_set: str, **sizes: int) -> Iterator[None]:
    """For tests and benchmarks. It holds for the whole process, so no move may be under way."""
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
