"""The three moves on host memory, by the native kernels of native/moves.

Those check the addresses themselves, and decline a call with any that is unusual. Only then do the
checks in Python run, to name the fault.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ..device import host
from . import host_plans
from .plan import checks
from .plan.checks import Addresses


def _function(index: int) -> Callable[..., Any]:
    """One of python.c's."""
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_int, ctypes.py_object)
    known = object.__basicsize__, np.ndarray, np.dtype(np.uint64), np.empty
    made: Callable[..., Any] = make(("ortgpu_python_function", host.library()))(index, known)
    return made


@cache
def _on_addresses() -> Callable[[bytes, Any, Any], bytes | None]:
    return _function(0)


@cache
def on_arrays() -> Callable[[Any, Any, Any, Any], Any]:
    return _function(1)


def transpose(src: int, dst: int, shape: Any, axes: Any, itemsize: int, strides: Any) -> None:
    plan = host_plans.transpose(checks.transposition(shape, axes, itemsize, strides))
    if not _on_addresses()(plan, (src,), dst):
        _checked(plan, *checks.transpose(src, dst, shape, axes, itemsize, strides)[1:])


def concatenate(
    srcs: Addresses, dst: int, shapes: Any, axis: int, itemsize: int, strides: Any
) -> None:
    job = checks.concatenation(shapes, axis, itemsize, strides)
    if not _on_addresses()(plan := host_plans.concatenate(job), srcs, dst):
        pointers, dst, _ = checks.concatenated(job, srcs, dst)
        every = np.zeros(job.inputs, np.uint64)
        every[job.kept] = pointers
        _checked(plan, every, dst)


def stack(srcs: Addresses, dst: int, nbytes: int) -> None:
    try:
        usual = type(nbytes) is int and 0 < nbytes * len(srcs) <= checks.MAX_BYTES
    except TypeError:
        usual = False
    if not (usual and _on_addresses()(host_plans.stack(len(srcs), nbytes), srcs, dst)):
        pointers, dst, nbytes, _ = checks.stack(srcs, dst, nbytes)
        if nbytes:
            _checked(host_plans.stack(len(pointers), nbytes), pointers, dst)


def _checked(plan: bytes, srcs: Any, dst: int) -> None:
    if not _on_addresses()(plan, srcs.tolist(), dst):
        raise ValueError(f"an input, or the output at {dst:#x}, lies outside the address space")
