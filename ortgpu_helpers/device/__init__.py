"""Takes a device's name, and gives its one `Device` object: `cuda:N`, `emulator` or `cpu`.

Nothing heavy is imported until a device is asked for.
"""

import re
import threading
import warnings
from typing import Any

from . import driver
from .base import Device, DeviceError, Gpu
from .cpu import Cpu

__all__ = ["Cpu", "Device", "DeviceError", "Gpu", "choose", "get", "stream_handle"]

_devices: dict[str, Device] = {}
_opening = threading.RLock()


def get(name: str) -> Device:
    """Return the device of that name, or raise an error that says why it cannot be had."""
    try:
        return _devices[name]
    except (KeyError, TypeError):
        pass
    if not isinstance(name, str) or not re.fullmatch(r"auto|cpu|emulator|cuda(:[0-9]+)?", name):
        raise ValueError(
            f"device must be 'auto', 'cuda', 'cuda:N', 'cpu' or 'emulator', not {name!r}"
        )
    with _opening:
        if name not in _devices:
            _devices[name] = _open(name)
    return _devices[name]


def choose(name: str) -> tuple[Device, str]:
    """Return the device for a name that may be "auto", and why it is that one."""
    if name != "auto":
        return get(name), "asked for by name"
    if absence := driver.probe().absence:
        return get("cpu"), absence
    try:
        return get("cuda"), "a GPU is present"
    except DeviceError as error:
        warnings.warn(f"Running on the CPU, although there is a GPU: {error}", stacklevel=3)
        return get("cpu"), str(error)


def _open(name: str) -> Device:
    """Make a device, or return the one that this is another name for."""
    if name == "auto":
        return choose(name)[0]
    if name == "cpu":
        return Cpu()
    if name == "emulator":
        from .emulator import Emulator

        return Emulator()
    index = int(name.partition(":")[2] or 0)
    if name != f"cuda:{index}":
        return get(f"cuda:{index}")
    nvidia = driver.probe()
    if nvidia.absence:
        raise DeviceError(f"device {name!r} is not available: {nvidia.absence}. Use device='cpu'.")
    if index >= nvidia.count:
        raise DeviceError(f"device {name!r} is not available: there are {nvidia.count} GPU(s)")
    from . import nvrtc

    nvrtc.version()  # Names the package to install, if CuPy or NVRTC is missing.
    from .cuda import Cuda

    return Cuda(index, nvrtc.compile_for)


def stream_handle(stream: Any) -> int:
    """Return the `cudaStream_t` of None, an integer, or anything with `__cuda_stream__`."""
    if stream is None:
        return 0
    handle = stream
    if type(stream) is not int:
        if hasattr(stream, "__cuda_stream__"):
            handle = stream.__cuda_stream__()[1]
        if isinstance(handle, bool) or not hasattr(handle, "__index__"):
            raise TypeError(
                "stream must be None, an integer, a CuPy stream or an object with "
                f"__cuda_stream__, not {type(stream).__name__}"
            )
    if not 0 <= handle < 1 << 64:
        raise ValueError(f"stream {handle} is not a stream handle")
    return int(handle)
