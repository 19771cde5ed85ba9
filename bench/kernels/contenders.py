"""Who is timed. Each writes to the workload's output, or else returns a new array."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import cupy
import numpy as np

from ortgpu_helpers import raw
from ortgpu_helpers.device.views import contiguous_strides
from ortgpu_helpers.moves.plan.axes import ceil_div

from .workload import Workload

_ORT_RANK = 8
_MOST_COMPILED_INPUTS = 32


@dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[[], Any]
    capturable: bool = True


def ours(work: Workload) -> Contender:
    arguments, keywords = work.case.arguments(work.pool.data.ptr, work.out.data.ptr)
    call = getattr(raw, work.case.op)
    where = {"stream": work.card.stream.ptr, "device": work.card.gpu.name}
    return Contender("ours", partial(call, *arguments, **keywords, **where))


def copies(work: Workload) -> Iterator[Contender]:
    """The ceiling is the faster of these two."""
    card, src, dst, nbytes = work.card, work.pool.data.ptr, work.out.data.ptr, work.case.nbytes
    yield Contender("memcpy", partial(card.gpu.copy, dst, src, nbytes, card.stream.ptr))
    count = ceil_div(nbytes, 16)
    yield Contender(
        "copy kernel", partial(card.launch, "copy", ceil_div(count, 1024), src, dst, count)
    )


def with_cupy(work: Workload) -> Contender:
    # To join many arrays, CuPy uploads a table of them, which a graph cannot hold.
    return Contender("CuPy", partial(work.with_cupy, work.out), work.case.op == "transpose")


def ort_rebuilt(work: Workload) -> Contender | None:
    """ONNX Runtime's methods for the two jobs that it has: Loop's stack and Scan's transpose."""
    case, dst = work.case, work.out.data.ptr
    if case.op == "stack":
        runtime, size, stream = cupy.cuda.runtime, case.nbytes // case.count, work.card.stream.ptr
        pairs = [(dst + i * size, array.data.ptr) for i, array in enumerate(work.inputs)]
        copy, kind = runtime.memcpyAsync, runtime.memcpyDeviceToDevice

        def one_copy_each() -> None:
            for to, source in pairs:
                copy(to, source, size, kind, stream)

        return Contender("ORT (rebuilt)", one_copy_each)
    if case.op != "transpose" or len(case.shape) > _ORT_RANK:
        return None
    unused = [0] * (_ORT_RANK - len(case.shape))
    out_strides = contiguous_strides(case.output_shape, 1)
    src_strides = [case.strides[0][axis] // case.itemsize for axis in case.axes]
    axes = struct.pack("17q", len(case.shape), *out_strides, *unused, *src_strides, *unused)
    count, src = case.nbytes // case.itemsize, work.inputs[0].data.ptr
    arguments = f"by_item_{case.itemsize}", ceil_div(count, 256), src, dst, count, np.void(axes)
    return Contender("ORT (rebuilt)", partial(work.card.launch, *arguments))


def with_torch(work: Workload, *, compiled: bool) -> Contender | None:
    import torch

    case = work.case
    if compiled and len(case.inputs) > _MOST_COMPILED_INPUTS:
        return None
    torch.cuda.set_stream(torch.cuda.ExternalStream(work.card.stream.ptr, work.card.gpu.index))
    pool, out = torch.from_dlpack(work.pool), torch.from_dlpack(work.out)
    items, size = pool.view(out.dtype), case.itemsize
    inputs = [
        items.as_strided(shape, [stride // size for stride in strides], start // size)
        for start, shape, strides in zip(
            case.pool[0].tolist(), case.inputs, case.strides, strict=True
        )
    ]
    axes, axis = case.axes, case.axis
    if compiled:  # It cannot be given an output, so it allocates from its own cache.
        functions: dict[str, Callable[[list[Any]], Any]] = {
            "transpose": lambda xs: (
                xs[0].permute(axes).clone(memory_format=torch.contiguous_format)
            ),
            "stack": lambda xs: torch.stack(xs),
            "concatenate": lambda xs: torch.cat(xs, axis),
        }
        torch.compiler.reset()  # or it would give up after a few shapes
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


def torch_absence() -> str:
    """Why PyTorch cannot take part, or nothing."""
    try:
        import torch
    except (ImportError, OSError) as error:
        return str(error)
    return "" if torch.cuda.is_available() else "this build of PyTorch finds no GPU"
