"""The helpers that ONNX Runtime's (ORT's) own Loop and Scan kernels call to move data.

A Loop calls `ConcatOutput` to stack a scan output's values, and a Scan calls `Transpose` to move
its axis to or from the front. native/run/slots.c serves every ordinary call. It comes here for two
things: to have a GPU's launches planned for a new size, and to hand over a call that is not
ordinary, which the methods below either carry out or refuse with a clear error.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from ctypes import addressof, c_uint64
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from ..device import Device, Gpu, counters
from ..device import native as device_native
from ..device.native import DeviceLink
from ..device.plans import PlanCache
from ..moves import dispatch, replay
from .capi import api, fields, native, values
from .capi.native import Returns, Struct, hook, slot

UsingStream = Callable[[int], AbstractContextManager[object]]
"""Given a stream's handle, it returns a context to enter while work is queued on that stream."""

_CPU_DEVICE = 0  # OrtMemoryInfoDeviceType
_DEFAULT_MEMORY = 0  # OrtDeviceMemoryType: memory that is not pinned


class _Helper(Struct):
    """What both helpers share. A subclass has the Python version of its one slot."""

    slot_name: ClassVar[str]
    shim_function: ClassVar[str]
    """The C function that takes the Python version's place in the slot."""

    def __init__(
        self,
        device: Device,
        label: str,
        *,
        counts: counters.Counts | None = None,
        using_stream: UsingStream = nullcontext,
        link: DeviceLink | None = None,
        threads: int = 0,
    ) -> None:
        """`label` names the node in errors. A session of ours passes the keywords too.

        On the host a call uses at most `threads` threads, unless that is 0.
        """
        super().__init__()
        self.device = device
        self.counts = counts
        self._label = label
        self._using_stream = using_stream
        self._in_session = link is not None
        self._plans = PlanCache[None]()
        python_slot = self.fill(self.slot_name, native.symbol(self.shim_function))
        self.set_fields(
            fields.Helper,
            link=link or device_native.link(device.table, None),
            cache=self._plans.address if isinstance(device, Gpu) else None,
            plan=self.plan,
            python_slot=python_slot,
            plain_types=sum(1 << element_type for element_type in values.PLAIN_TYPES),
            threads=max(threads, 0),
            refuses_host_memory=device.is_cuda,
        )

    def _make_plan(self, key: tuple[int, ...]) -> list[int]:
        """Return the launches for a key of the shim's, as the words that it reads."""
        raise NotImplementedError

    @hook()
    def plan(self, key_address: int, key_words: int) -> None:
        """Add the plan for a key that the shim did not find in the cache."""
        key = tuple(api.words_at(key_address, key_words))
        with self._serving("Planning", 0):
            self._plans.add(key, self._make_plan(key), None)

    @slot("Release", Returns.PLAIN)
    def release(self) -> None:
        super().release()

    @contextmanager
    def _serving(self, action: str, stream: int) -> Iterator[None]:
        """Wrap work on a stream, and name the node in its trace and in its errors."""
        try:
            with self._using_stream(stream), self.device.trace(f"{action} {self._label}"):
                yield
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self._label}: {error}") from None

    def _movable_tensor(self, value: int, role: str) -> values.OrtTensor:
        """Describe an OrtValue. Raise `ValueError` if this helper's device cannot move it."""
        tensor = values.tensor(value)
        if problem := values.why_not_plain(tensor.type):
            raise ValueError(f"{role} is {problem}; only whole-byte types can be moved")
        if tensor.nbytes and self.device.is_cuda and _is_in_pageable_memory(value):
            raise ValueError(f"{role} is in host memory, but the helper is {self.device.name}")
        return tensor


def _is_in_pageable_memory(value: int) -> bool:
    device = api.value("Value_GetMemoryDevice", value)
    return (
        api.int32("MemoryDevice_GetDeviceType", device) == _CPU_DEVICE
        and api.int32("MemoryDevice_GetMemoryType", device) == _DEFAULT_MEMORY
    )


class LoopHelper(_Helper):
    """An `OrtLoopKernelHelper`."""

    layout = "OrtLoopKernelHelper"
    slot_name, shim_function = "ConcatOutput", "ortgpu_concat_output"

    def _make_plan(self, key: tuple[int, ...]) -> list[int]:
        return replay.for_stack(self.device, *key)

    @slot("ConcatOutput")
    def concat_output(
        self, stream: int, pieces: int, count: int, output: int, capacity: int
    ) -> None:
        """Stack an array of `count` OrtValues into the `capacity` bytes at `output`."""
        counters.add("concat_output")
        if not count:
            return
        with self._serving("ConcatOutput", stream):
            if not pieces:
                raise ValueError(f"the array of {count} per-iteration outputs is null")
            first = self._movable_tensor(api.word_at(pieces), "the scan output")
            pointers = _data_pointers(pieces, count, first)
            if count * first.nbytes > capacity:
                raise ValueError(
                    f"the output has {capacity:,} bytes, but {count:,} iterations of {first} "
                    f"need {count * first.nbytes:,}"
                )
            if first.nbytes:
                self._stack(pointers, output, first.nbytes, stream)

    def _stack(self, pointers: NDArray[np.uint64], output: int, nbytes: int, stream: int) -> None:
        """Lay pieces of `nbytes` each end to end.

        In a session, a piece can be an input of the model onto which the caller has bound the
        output. The stack then goes through a temporary. Anywhere else, an overlap is refused.
        """
        device, total_bytes = self.device, len(pointers) * nbytes
        overlaps = (pointers < output + total_bytes) & (pointers + nbytes > output)
        if self._in_session and overlaps.any():
            temporary = device.allocate(total_bytes, stream)
            dispatch.stack(device, pointers, temporary.ptr, nbytes, stream)
            device.copy(output, temporary.ptr, total_bytes, stream)
        else:
            dispatch.stack(device, pointers, output, nbytes, stream)


def _data_pointers(pieces: int, count: int, first: values.OrtTensor) -> NDArray[np.uint64]:
    """Return the address of each piece. Raise `ValueError` if one differs from the first."""
    pointers, matching = np.empty(count, np.uint64), c_uint64()
    collect = native.shim().ortgpu_collect
    api.check(collect(pieces, count, pointers.ctypes.data, addressof(matching)))
    if matching.value < count:
        other = values.tensor(api.word_at(pieces, matching.value))
        raise ValueError(
            f"a scan output's shape or type differs between iterations: iteration 0 gave "
            f"{first}, but iteration {matching.value} gave {other}. All must be the same."
        )
    return pointers


class ScanHelper(_Helper):
    """An `OrtScanKernelHelper`."""

    layout = "OrtScanKernelHelper"
    slot_name, shim_function = "Transpose", "ortgpu_transpose"

    def _make_plan(self, key: tuple[int, ...]) -> list[int]:
        return replay.for_swap(self.device, *key)

    @slot("Transpose")
    def transpose(
        self, permutation: int, rank: int, input_value: int, ort_stream: int, output_value: int
    ) -> None:
        """Transpose one OrtValue into another, by any permutation."""
        counters.add("transpose")
        stream = api.value("SyncStream_GetHandle", ort_stream) if ort_stream else 0
        with self._serving("Transpose", stream):
            source = self._movable_tensor(input_value, "the input")
            target = self._movable_tensor(output_value, "the output")
            axes = _checked_axes(permutation, rank, source, target)
            if not source.nbytes:
                return
            itemsize = values.dtype_of(source.type).itemsize
            addresses = source.address, target.address
            dispatch.transpose(self.device, *addresses, source.shape, axes, itemsize, None, stream)


def _checked_axes(
    permutation: int, rank: int, source: values.OrtTensor, target: values.OrtTensor
) -> tuple[int, ...]:
    """Read a permutation. Raise `ValueError` unless it takes `source` to the shape of `target`."""
    if rank != len(source.shape) or (rank and not permutation):
        raise ValueError(f"the permutation has {rank} axes, but the input is {source}")
    axes = tuple(api.words_at(permutation, rank))
    if sorted(axes) != list(range(rank)):
        raise ValueError(f"{axes} is not a permutation of the axes of {source}")
    expected = source._replace(shape=tuple(source.shape[axis] for axis in axes))
    if (target.type, target.shape) != (expected.type, expected.shape):
        raise ValueError(f"the output is {target}, but {source} by {axes} gives {expected}")
    return axes
