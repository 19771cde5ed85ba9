"""The three moves on any device: check, plan, launch. Nothing is written if a check fails."""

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
    if type(device) is Cpu:
        return host.transpose(src, dst, shape, axes, itemsize, src_strides)
    job, srcs, dst = checks.transpose(src, dst, shape, axes, itemsize, src_strides)
    launch(device, transpose_steps(job, alignment(int(srcs[0])), alignment(dst)), srcs, dst, stream)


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
    if type(device) is Cpu:
        return host.concatenate(srcs, dst, shapes, axis, itemsize, src_strides)
    job, pointers, dst, least = checks.concatenate(srcs, dst, shapes, axis, itemsize, src_strides)
    launch(device, concatenate_steps(job, least, alignment(dst)), pointers, dst, stream)


def stack(device: Device, srcs: Addresses, dst: int, nbytes: int, stream: int) -> None:
    if type(device) is Cpu:
        return host.stack(srcs, dst, nbytes)
    pointers, dst, nbytes, least = checks.stack(srcs, dst, nbytes)
    launch(device, stack_steps(len(pointers), nbytes, least), pointers, dst, stream)


def launch(gpu: Device, steps: Sequence[Step], srcs: Pointers, dst: int, stream: int) -> None:
    for step in steps:
        kernel = gpu.load(*step.variant)
        gpu.launch(kernel, step.grid, step.block, step.args(srcs, dst), step.shared_bytes, stream)
