"""Forces a schedule on a loop, and tells what the device was really asked to launch."""

from contextlib import ExitStack, contextmanager
from ctypes import CFUNCTYPE, c_int, c_size_t, c_uint, c_void_p, cast
from typing import NamedTuple
from unittest import mock

from ortgpu_helpers.device import DeviceError
from ortgpu_helpers.fuse import launch
from ortgpu_helpers.fuse.cuda import division, preparation
from ortgpu_helpers.fuse.cuda.schedules import grid
from tests.fuse.support import Fused

_COOPERATIVE = c_size_t, *[c_uint] * 7, c_size_t, c_size_t
_SIGNATURES = {"launch": (*_COOPERATIVE, c_size_t), "launch_cooperative": _COOPERATIVE}


class Launch(NamedTuple):
    """One call of the device's launch function."""

    source: str
    blocks: int
    shared_bytes: int
    cooperative: bool

    @property
    def uses_tensor_cores(self):
        return "on_tensor_cores(totals" in self.source


@contextmanager
def as_if_large():
    """Give small tensors the slices, tasks and split reductions of large ones, and short spans."""
    with (
        mock.patch.multiple(launch, SPAN=5, BLOCK_WORK=1),
        mock.patch.multiple(
            division, _MIN_WEIGHTS=256, _LONG_REDUCTION=60, _SHORT_TILE=32, _LONG_TILE=64
        ),
        mock.patch.multiple(grid, _SLICE_BYTES=4096),
        mock.patch.multiple(preparation, _MIN_REALIGNED=256),
    ):
        yield


@contextmanager
def watching(gpu):
    """Yield a list that collects the shim's launches. A kernel that does not load is a failure."""
    launches, sources, table, load = [], {}, gpu.table, gpu.load

    def loading(source, *rest):
        try:
            kernel = load(source, *rest)
        except DeviceError as error:  # It would pass for a schedule that does not apply.
            raise AssertionError(error) from error
        sources[kernel.handle] = source
        return kernel

    def spy(name):
        """Return a C function that records a launch, and passes it on."""
        function_type = CFUNCTYPE(c_int, *_SIGNATURES[name])
        real = function_type(getattr(table, name))

        def call(*args):
            kernel, blocks, shared_bytes = args[0], args[1], args[7]
            cooperative = name == "launch_cooperative"
            launches.append(Launch(sources[kernel], blocks, shared_bytes, cooperative))
            return real(*args)

        return function_type(call)

    spies = {name: spy(name) for name in _SIGNATURES}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(gpu, "load", loading))
        for name, function in spies.items():
            stack.callback(setattr, table, name, getattr(table, name))
            setattr(table, name, cast(function, c_void_p).value)
        yield launches


def run_on(schedule, gpu, model, inputs):
    """Return the results and the launches. Raise `NotFusable` if the schedule does not apply."""
    with watching(gpu) as launches:
        results = Fused(model, gpu, only=schedule)(*inputs)
    assert launches
    return results, launches
