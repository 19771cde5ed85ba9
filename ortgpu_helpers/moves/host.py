"""Runs a move in host memory, with the C kernels of native/moves.

Each function looks up a cached plan, and hands it to C with the addresses as the caller gave them.
The C code checks the addresses quickly, and declines the call if any is invalid or of an unusual
type. Only then do the slower checks in Python run. They either raise an error that names the
fault, or convert the addresses for a second try.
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
from .plan.launch import Pointers

_ON_ADDRESSES, _ON_ARRAYS = 0, 1  # The indices that `ortgpu_python_function` takes.


def _native_function(index: int) -> Callable[..., Any]:
    """Return one of the Python functions that native/moves/python.c defines."""
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_int, ctypes.py_object)
    factory = prototype(("ortgpu_python_function", host.library()))
    constants = object.__basicsize__, np.ndarray, np.dtype(np.uint64), np.empty
    function: Callable[..., Any] = factory(index, constants)
    return function


@cache
def _on_addresses() -> Callable[[bytes, Any, Any], bytes | None]:
    """Return the C function of (plan, srcs, dst), which returns None if it declines a call."""
    return _native_function(_ON_ADDRESSES)


@cache
def on_arrays() -> Callable[[Any, Any, Any, Any], Any]:
    """Return the C function of (planner, arrays, axes, out), for a planner from `ndarrays`.

    That function returns the output array, or None if it declines a call.
    """
    return _native_function(_ON_ARRAYS)


def transpose(src: int, dst: int, shape: Any, axes: Any, itemsize: int, strides: Any) -> None:
    """Do `raw.transpose` in host memory."""
    plan = host_plans.transpose(checks.transposition(shape, axes, itemsize, strides))
    if _on_addresses()(plan, (src,), dst):
        return
    _, pointers, dst = checks.transpose(src, dst, shape, axes, itemsize, strides)
    _run_checked(plan, pointers, dst)


def concatenate(
    srcs: Addresses, dst: int, shapes: Any, axis: int, itemsize: int, strides: Any
) -> None:
    """Do `raw.concatenate` in host memory."""
    job = checks.concatenation(shapes, axis, itemsize, strides)
    plan = host_plans.concatenate(job)
    if _on_addresses()(plan, srcs, dst):
        return
    nonempty_pointers, dst, _ = checks.concatenate_addresses(job, srcs, dst)
    pointers = np.zeros(job.inputs, np.uint64)  # The plan expects the empty inputs too.
    pointers[job.nonempty] = nonempty_pointers
    _run_checked(plan, pointers, dst)


def stack(srcs: Addresses, dst: int, nbytes: int) -> None:
    """Do `raw.stack` in host memory."""
    try:
        has_valid_size = type(nbytes) is int and 0 < nbytes * len(srcs) <= checks.MAX_BYTES
    except TypeError:  # `srcs` has no length.
        has_valid_size = False
    if has_valid_size and _on_addresses()(host_plans.stack(len(srcs), nbytes), srcs, dst):
        return
    pointers, dst, nbytes, _ = checks.stack(srcs, dst, nbytes)
    if nbytes:
        _run_checked(host_plans.stack(len(pointers), nbytes), pointers, dst)


def _run_checked(plan: bytes, srcs: Pointers, dst: int) -> None:
    """Run a plan on addresses that have passed the checks in Python."""
    if not _on_addresses()(plan, srcs.tolist(), dst):
        raise ValueError(f"an input, or the output at {dst:#x}, lies outside the address space")
