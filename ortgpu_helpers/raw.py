"""Transpose, concatenate and stack on raw addresses.

Addresses are integers and strides are in bytes. Items are opaque, so any fixed-size type moves bit
for bit. The output is C-contiguous, and must not overlap the span of any source. Work is queued
on `stream` (None, a handle, a CuPy stream, or anything with `__cuda_stream__`); nothing here
synchronises or allocates, so every call can be captured in a CUDA graph.

Each call has a `plan_` twin, which needs no GPU and touches no memory.
"""

from collections.abc import Sequence

from .device import get, stream_handle
from .moves import dispatch, host
from .moves.plan import checks
from .moves.plan.checks import Addresses, alignment
from .moves.plan.concatenate import steps as concatenate_steps
from .moves.plan.launch import Plan, bind
from .moves.plan.stack import steps as stack_steps
from .moves.plan.transpose import steps as transpose_steps

__all__ = ["concatenate", "plan_concatenate", "plan_stack", "plan_transpose", "stack", "transpose"]


def transpose(
    src: int,
    dst: int,
    shape: Sequence[int],
    axes: Sequence[int] | None,
    itemsize: int,
    *,
    src_strides: Sequence[int] | None = None,
    stream: object = None,
    device: str = "cuda",
) -> None:
    """Write the array at `src` to `dst` with its axes permuted, as `numpy.transpose` does."""
    if device == "cpu" and stream is None:  # This skips calls that would show in a small move.
        return host.transpose(src, dst, shape, axes, itemsize, src_strides)
    handle = stream_handle(stream)
    dispatch.transpose(get(device), src, dst, shape, axes, itemsize, src_strides, handle)


def concatenate(
    srcs: Addresses,
    dst: int,
    shapes: Sequence[Sequence[int]],
    axis: int,
    itemsize: int,
    *,
    src_strides: Sequence[Sequence[int] | None] | None = None,
    stream: object = None,
    device: str = "cuda",
) -> None:
    """Join arrays along `axis`, as `numpy.concatenate` does. An empty one may have address 0."""
    if device == "cpu" and stream is None:
        return host.concatenate(srcs, dst, shapes, axis, itemsize, src_strides)
    handle = stream_handle(stream)
    dispatch.concatenate(get(device), srcs, dst, shapes, axis, itemsize, src_strides, handle)


def stack(
    srcs: Addresses, dst: int, nbytes: int, *, stream: object = None, device: str = "cuda"
) -> None:
    """Lay buffers of `nbytes` each end to end. `srcs` is quickest as a NumPy uint64 vector."""
    if device == "cpu" and stream is None:
        return host.stack(srcs, dst, nbytes)
    dispatch.stack(get(device), srcs, dst, nbytes, stream_handle(stream))


def plan_transpose(
    src: int,
    dst: int,
    shape: Sequence[int],
    axes: Sequence[int] | None,
    itemsize: int,
    *,
    src_strides: Sequence[int] | None = None,
) -> Plan:
    """Return what `transpose` would launch on a GPU."""
    job, srcs, dst = checks.transpose(src, dst, shape, axes, itemsize, src_strides)
    task = f"transpose {job.shape} by {job.axes}, {job.itemsize}-byte items"
    return bind(task, transpose_steps(job, alignment(int(srcs[0])), alignment(dst)), srcs, dst)


def plan_concatenate(
    srcs: Addresses,
    dst: int,
    shapes: Sequence[Sequence[int]],
    axis: int,
    itemsize: int,
    *,
    src_strides: Sequence[Sequence[int] | None] | None = None,
) -> Plan:
    """Return what `concatenate` would launch on a GPU."""
    job, pointers, dst, source_alignment = checks.concatenate(
        srcs, dst, shapes, axis, itemsize, src_strides
    )
    task = f"concatenate {job.inputs:,} inputs on axis {job.axis} into {job.shape}"
    task += f", {job.itemsize}-byte items"
    return bind(task, concatenate_steps(job, source_alignment, alignment(dst)), pointers, dst)


def plan_stack(srcs: Addresses, dst: int, nbytes: int) -> Plan:
    """Return what `stack` would launch on a GPU."""
    pointers, dst, size, source_alignment = checks.stack(srcs, dst, nbytes)
    task = f"stack {len(pointers):,} inputs of {nbytes:,} bytes"
    return bind(task, stack_steps(len(pointers), size, source_alignment), pointers, dst)
