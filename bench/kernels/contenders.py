"""Takes a workload on a GPU, and gives the contenders to time on it."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import cupy
import numpy as np

from ortgpu_helpers import raw
from ortgpu_helpers.device.views import contiguous_strides
from ortgpu_helpers.moves.plan.hardware import VECTOR_BYTES, ceil_div

from .workload import BLOCK_THREADS, Workload

_ORT_RANK = 8  # The most axes that `Axes` in support.cu holds.
_MAX_COMPILED_INPUTS = 32  # With more inputs, torch.compile takes too long to compile.
_COPY_VECTORS_PER_BLOCK = 1024  # As in the `copy` kernel of support.cu.


@dataclass(frozen=True)
class Contender:
    """A call to time. `run` writes to the workload's output, or else returns a new array."""

    name: str
    run: Callable[[], Any]
    capturable: bool = True
    """Whether a CUDA graph can capture the call."""


def ours(work: Workload) -> Contender:
    arguments, keywords = work.case.arguments(work.pool.data.ptr, work.out.data.ptr)
    call = getattr(raw, work.case.op)
    where = {"stream": work.card.stream.ptr, "device": work.card.gpu.name}
    return Contender("ours", partial(call, *arguments, **keywords, **where))


def copies(work: Workload) -> Iterator[Contender]:
    """Yield two plain copies of the same size. The faster one is the ceiling for a move."""
    card, src, dst, nbytes = work.card, work.pool.data.ptr, work.out.data.ptr, work.case.nbytes
    yield Contender("memcpy", partial(card.gpu.copy, dst, src, nbytes, card.stream.ptr))
    vectors = ceil_div(nbytes, VECTOR_BYTES)
    blocks = ceil_div(vectors, _COPY_VECTORS_PER_BLOCK)
    yield Contender("copy kernel", partial(card.launch, "copy", blocks, src, dst, vectors))


def with_cupy(work: Workload) -> Contender:
    # To join many arrays, CuPy uploads a table of them, which a graph cannot hold.
    capturable = work.case.op == "transpose"
    return Contender("CuPy", partial(work.with_cupy, work.out), capturable)


def ort_rebuilt(work: Workload) -> Contender | None:
    """Return our rebuild of ONNX Runtime's method, or None if it has none for the case.

    It has one for Loop's stack, and one for Scan's transpose.
    """
    if work.case.op == "stack":
        return Contender("ORT (rebuilt)", _one_copy_per_input(work))
    if work.case.op == "transpose" and len(work.case.shape) <= _ORT_RANK:
        return Contender("ORT (rebuilt)", _one_thread_per_item(work))
    return None


def _one_copy_per_input(work: Workload) -> Callable[[], None]:
    dst, stream = work.out.data.ptr, work.card.stream.ptr
    size = work.case.nbytes // work.case.count
    pairs = [(dst + i * size, array.data.ptr) for i, array in enumerate(work.inputs)]
    copy, kind = cupy.cuda.runtime.memcpyAsync, cupy.cuda.runtime.memcpyDeviceToDevice

    def run() -> None:
        for target, source in pairs:
            copy(target, source, size, kind, stream)

    return run


def _one_thread_per_item(work: Workload) -> Callable[[], None]:
    case, src, dst = work.case, work.inputs[0].data.ptr, work.out.data.ptr
    unused = [0] * (_ORT_RANK - len(case.shape))
    out_strides = contiguous_strides(case.output_shape, 1)
    src_strides = [case.strides[0][axis] // case.itemsize for axis in case.axes]
    fields = len(case.shape), *out_strides, *unused, *src_strides, *unused
    axes = np.void(struct.pack(f"{len(fields)}q", *fields))  # `Axes` in support.cu
    count = case.nbytes // case.itemsize
    blocks = ceil_div(count, BLOCK_THREADS)
    return partial(work.card.launch, f"by_item_{case.itemsize}", blocks, src, dst, count, axes)


def with_torch(work: Workload, *, compiled: bool) -> Contender | None:
    """Return PyTorch's eager or compiled call, or None if there is too much to compile."""
    import torch

    case = work.case
    if compiled and len(case.inputs) > _MAX_COMPILED_INPUTS:
        return None
    torch.cuda.set_stream(torch.cuda.ExternalStream(work.card.stream.ptr, work.card.gpu.index))
    pool, out = torch.from_dlpack(work.pool), torch.from_dlpack(work.out)
    items, size = pool.view(out.dtype), case.itemsize
    inputs = [
        items.as_strided(shape, [stride // size for stride in strides], start // size)
        for start, shape, strides in zip(
            case.pool.starts.tolist(), case.inputs, case.strides, strict=True
        )
    ]
    axes, axis = case.axes, case.axis
    if compiled:  # It cannot be given an output, so it allocates one from PyTorch's cache.
        functions: dict[str, Callable[[list[Any]], Any]] = {
            "transpose": lambda xs: (
                xs[0].permute(axes).clone(memory_format=torch.contiguous_format)
            ),
            "stack": lambda xs: torch.stack(xs),
            "concatenate": lambda xs: torch.cat(xs, axis),
        }
        torch.compiler.reset()  # Otherwise it stops compiling after a few shapes.
        function = torch.compile(functions[case.op], dynamic=False, fullgraph=True)
        return Contender("torch.compile", partial(function, inputs), capturable=False)

    def eager() -> None:
        if case.op == "transpose":
            out.copy_(inputs[0].permute(axes))
        elif case.op == "stack":
            torch.stack(inputs, out=out)
        else:
            torch.cat(inputs, axis, out=out)

    return Contender("PyTorch", eager)


def why_torch_is_absent() -> str:
    """Return why PyTorch cannot take part, or an empty string if it can."""
    try:
        import torch
    except (ImportError, OSError) as error:
        return str(error)
    return "" if torch.cuda.is_available() else "this build of PyTorch finds no GPU"
