"""Runs a move on any device, given addresses and layouts.

Each function checks its arguments, plans the move and launches it. If a check fails, nothing is
written. The arguments are those of the functions of the same names in `raw`.
"""

from collections.abc import Sequence

from ..device import Cpu, Device
from . import host
from .plan import checks
from .plan.checks import Addresses, alignment
from .plan.concatenate import steps as concatenate_steps
from .plan.launch import Pointers, Step
from .plan.stack import steps as stack_steps
from .plan.transpose import steps as transpose_steps


def transpose(
    device: Device,
    src: int,
    dst: int,
    shape: Sequence[int],
    axes: Sequence[int] | None,
    itemsize: int,
    src_strides: Sequence[int] | None,
    stream: int,
) -> None:
    """Write the array at `src` to `dst`, with its axes in the order `axes`."""
    if type(device) is Cpu:
        return host.transpose(src, dst, shape, axes, itemsize, src_strides)
    job, srcs, dst = checks.transpose(src, dst, shape, axes, itemsize, src_strides)
    steps = transpose_steps(job, alignment(int(srcs[0])), alignment(dst))
    launch(device, steps, srcs, dst, stream)


def concatenate(
    device: Device,
    srcs: Addresses,
    dst: int,
    shapes: Sequence[Sequence[int]],
    axis: int,
    itemsize: int,
    src_strides: Sequence[Sequence[int] | None] | None,
    stream: int,
) -> None:
    """Write the arrays at `srcs` to `dst`, joined along `axis`."""
    if type(device) is Cpu:
        return host.concatenate(srcs, dst, shapes, axis, itemsize, src_strides)
    job, pointers, dst, src_alignment = checks.concatenate(
        srcs, dst, shapes, axis, itemsize, src_strides
    )
    launch(device, concatenate_steps(job, src_alignment, alignment(dst)), pointers, dst, stream)


def stack(device: Device, srcs: Addresses, dst: int, nbytes: int, stream: int) -> None:
    """Write `nbytes` bytes from each of `srcs` to `dst`, end to end."""
    if type(device) is Cpu:
        return host.stack(srcs, dst, nbytes)
    pointers, dst, nbytes, min_alignment = checks.stack(srcs, dst, nbytes)
    launch(device, stack_steps(len(pointers), nbytes, min_alignment), pointers, dst, stream)


def launch(gpu: Device, steps: Sequence[Step], srcs: Pointers, dst: int, stream: int) -> None:
    """Queue the steps of a plan on `stream`, with these addresses."""
    for step in steps:
        kernel = gpu.load(*step.variant)
        gpu.launch(kernel, step.grid, step.block, step.args(srcs, dst), step.shared_bytes, stream)
