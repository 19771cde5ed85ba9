"""Keeps what the compiler has worked out about a loop in the disk cache, for later processes.

A record is a pickled value. It lies beside machine code that we execute anyway, so it needs no more
trust than that. Every key includes a hash of the compiler's own source and of its libraries'
versions, so no record outlives the code that wrote it.
 No record holds a run's data, or any tensor that is not part of a stored loop.
"""

import hashlib
import pickle
import platform
import sys
from collections.abc import Callable
from functools import cache as once
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from ..device import cache

T = TypeVar("T")

_SOURCE_SUFFIXES = ".py", ".h", ".cuh"


@once
def _source_hash() -> str:
    package = Path(__file__).parents[1]
    paths = [*package.glob("*.py"), *package.glob("fuse/**/*"), *package.glob("graph/**/*")]
    versions = sys.version, platform.libc_ver(), np.__version__, ir.__version__
    digest = hashlib.sha256(repr(versions).encode())
    for path in sorted(paths):
        if path.suffix in _SOURCE_SUFFIXES:
            digest.update(path.read_bytes())
    return digest.hexdigest()


def name_of(data: bytes) -> str:
    """Return a short name for a stored loop, for use in keys."""
    return hashlib.sha256(data).hexdigest()


def read(key: object) -> Any:
    """Return the value that any process wrote under the same `repr(key)`, or else None."""
    data = cache.read((_source_hash(), key))
    return None if data is None else pickle.loads(data)


def write(key: object, value: object) -> None:
    cache.write((_source_hash(), key), pickle.dumps(value))


def remembered(key: object, compute: Callable[[], T]) -> T:
    """Return the value under a key, after computing and writing it if there is none."""
    stored: tuple[T] | None = read(key)
    if stored is None:
        stored = (compute(),)
        write(key, stored)
    return stored[0]
