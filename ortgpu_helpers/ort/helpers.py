"""`OrtLoopKernelHelper` and `OrtScanKernelHelper`, bound to our kernels.

The shim serves ordinary calls. Python plans those for a GPU, and gets all others to explain.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from ctypes import addressof, c_uint64
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from ..device import Device, Gpu, counters
from ..device.native import DeviceLink, link
from ..device.plans import PlanCache
from ..moves import dispatch, replay
from .capi import api, native, values
from .capi.native import Struct, hook, slot

Working = Callable[[int], AbstractContextManager[object]]  # told of each use of a stream


class _Helper(Struct):
    ordinary: ClassVar[tuple[str, str]]  # the slot, and the shim's function for it
    planner: ClassVar[Callable[..., list[int]]]  # given the device, and then a key

    def __init__(
        self,
        device: Device,
        where: str,
        counts: counters.Counts | None = None,
        working: Working = nullcontext,
        way: DeviceLink | None = None,
        threads: int = 0,
    ) -> None:
        """On the host it uses at most `threads` threads, unless that is 0."""
        super().__init__()
        self.device, self.counts = device, counts
        self._where, self._working, self._in_session = where, working, way is not None
        self._plans = PlanCache[None]()
        name, function = self.ordinary
        self.set_own(
            way or link(device.table, None),
            self._plans.address if isinstance(device, Gpu) else 0,
            self.plan,
            self.fill(name, native.symbol(f"ortgpu_{function}")),
            sum(1 << number for number in values.PLAIN_TYPES),
            max(threads, 0),
            device.is_cuda,
        )

    @hook()
    def plan(self, words: int, count: int) -> None:
        key = tuple(api.words_at(words, count))
        with self._call("Planning", 0):
            self._plans.add(key, type(self).planner(self.device, *key), None)

    @slot("Release", native.PLAIN)
    def release(self) -> None:
        super().release()

    @contextmanager
    def _call(self, name: str, stream: int) -> Iterator[None]:
        """Errors inside say which node they belong to."""
        try:
            with self._working(stream), self.device.trace(f"{name} {self._where}"):
                yield
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self._where}: {error}") from None

    def _read(self, value: int, what: str) -> values.OrtTensor:
        tensor = values.tensor(value)
        if problem := values.unfit_type(tensor.type):
            raise ValueError(f"{what} is {problem}; only whole-byte types can be moved")
        if tensor.nbytes and self.device.name.startswith("cuda"):
            place = api.value("Value_GetMemoryDevice", value)
            kinds = (api.int32(f"MemoryDevice_Get{k}Type", place) for k in ("Device", "Memory"))
            if not any(kinds):
                raise ValueError(f"{what} is in host memory, but the helper is {self.device.name}")
        return tensor


class LoopHelper(_Helper):
    layout = "OrtLoopKernelHelper"
    ordinary, planner = ("ConcatOutput", "concat_output"), replay.for_stack

    @slot("ConcatOutput")
    def concat_output(self, stream: int, pieces: int, count: int, output: int, room: int) -> None:
        counters.add("concat_output")
        if not count:
            return
        with self._call("ConcatOutput", stream):
            if not pieces:
                raise ValueError(f"the array of {count} per-iteration outputs is null")
            first = self._read(api.word_at(pieces), "the scan output")
            pointers, alike = np.empty(count, np.uint64), c_uint64()
            collect = native.shim().ortgpu_collect
            api.check(collect(pieces, count, pointers.ctypes.data, addressof(alike)))
            if alike.value < count:
                other = values.tensor(api.word_at(pieces, alike.value))
                raise ValueError(
                    f"a scan output's shape or type differs between iterations: iteration 0 gave "
                    f"{first}, but iteration {alike.value} gave {other}. All must be the same."
                )
            if count * first.nbytes > room:
                raise ValueError(
                    f"the output has {room:,} bytes, but {count:,} iterations of {first} "
                    f"need {count * first.nbytes:,}"
                )
            if first.nbytes:
                self._stack(pointers, output, first.nbytes, stream)

    def _stack(self, pointers: NDArray[np.uint64], output: int, nbytes: int, stream: int) -> None:
        """In a session a piece can be an input, onto which the caller has bound the output."""
        device, total = self.device, len(pointers) * nbytes
        if self._in_session and ((pointers < output + total) & (pointers + nbytes > output)).any():
            apart = device.allocate(total, stream)
            dispatch.stack(device, pointers, apart.ptr, nbytes, stream)
            device.copy(output, apart.ptr, total, stream)
        else:
            dispatch.stack(device, pointers, output, nbytes, stream)


class ScanHelper(_Helper):
    layout = "OrtScanKernelHelper"
    ordinary, planner = ("Transpose", "transpose"), replay.for_swap

    @slot("Transpose")
    def transpose(self, permutation: int, count: int, source: int, stream: int, out: int) -> None:
        counters.add("transpose")
        handle = api.value("SyncStream_GetHandle", stream) if stream else 0
        with self._call("Transpose", handle):
            given, made = self._read(source, "the input"), self._read(out, "the output")
            if count != len(given.shape) or (count and not permutation):
                raise ValueError(f"the permutation has {count} axes, but the input is {given}")
            axes = tuple(api.words_at(permutation, count))
            if sorted(axes) != list(range(count)):
                raise ValueError(f"{axes} is not a permutation of the axes of {given}")
            wanted = given._replace(shape=tuple(given.shape[axis] for axis in axes))
            if (made.type, made.shape) != (wanted.type, wanted.shape):
                raise ValueError(f"the output is {made}, but {given} by {axes} gives {wanted}")
            if given.nbytes:
                itemsize = values.dtype_of(given.type).itemsize
                shape = given.shape
                dispatch.transpose(
                    self.device, given.address, made.address, shape, axes, itemsize, None, handle
                )
