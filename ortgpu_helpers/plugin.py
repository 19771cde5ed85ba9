"""The plugin by itself, and the two helper structs for other people's providers."""

import sys
import warnings
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from functools import cache, partial

from . import device as devices
from .builtin_ops import BUILT_IN
from .device import driver
from .fuse.context.stored import SOURCE
from .ort import helpers, loader
from .ort.capi import api
from .ort.state import Target, cuda_options

CUDA_PROVIDER = "CUDAExecutionProvider"


def keeping_gpu() -> AbstractContextManager[None]:
    """The CUDA provider leaves its own GPU current wherever it is made, run or destroyed."""
    return driver.keeping_current() if driver.probe().count > 1 else nullcontext()


@cache
def cuda_provider_starts(index: int) -> bool:
    """ORT only logs a CUDA provider that fails to load, and a guest cannot run without it."""

    def starts() -> bool:
        providers = [(CUDA_PROVIDER, cuda_options(index))]
        with keeping_gpu():
            open_session = partial(loader.runtime().InferenceSession, enable_fallback=False)
            found = open_session(loader.trivial_model(), providers=providers).get_providers()
        return CUDA_PROVIDER in found

    if starts():
        return True
    with redirect_stdout(sys.stderr):  # Not at first, as pip's libraries would hide the system's.
        loader.runtime().preload_dlls()
    return starts()


def choose_target(device: str, providers: Collection[str] | None = None) -> tuple[Target, str]:
    """The device and mode for a session with these other providers (None: any), and why."""
    has_cuda = CUDA_PROVIDER in loader.runtime().get_available_providers()
    if device == "auto" and has_cuda and providers and set(providers) == {"CPUExecutionProvider"}:
        return Target(devices.get("cpu"), "host"), "`providers` names only the CPU"
    chosen, why = devices.choose(device)
    wants_cuda = has_cuda and (not providers or CUDA_PROVIDER in providers)
    if not isinstance(chosen, devices.Gpu):
        return Target(chosen, "host"), why
    if chosen.is_emulated:
        if providers and wants_cuda:
            raise ValueError(f"the emulator cannot share a session with {CUDA_PROVIDER}")
        return Target(chosen, "standalone"), why
    if wants_cuda and cuda_provider_starts(chosen.index):
        return Target(chosen, "guest"), why
    if wants_cuda:
        why += f"; {CUDA_PROVIDER} does not load, so other nodes run on the CPU"
        warnings.warn(f"{why}. Run: ortgpu-helpers doctor", stacklevel=4)
    return Target(chosen, "standalone"), why


def _default_target() -> Target:
    return choose_target("auto")[0]


def get_library_path() -> str:
    """The plugin, for `onnxruntime.register_execution_provider_library`, in this process only."""
    return loader.arm(_default_target, BUILT_IN)


def get_ep_name() -> str:
    """The provider's name, as `session.get_providers()` and `onnxruntime.get_ep_devices()` show."""
    return SOURCE


def get_ep_names() -> list[str]:
    """Every provider in the library."""
    return [SOURCE]


def register(device: str = "auto") -> str:
    """Register the plugin, unless that is done. Returns the name to put first in `providers`."""
    get_library_path()
    if device == "auto":
        _default_target()  # Its warnings and errors come out here, and not inside ORT.
        return loader.register(None)
    return register_target(choose_target(device)[0])


def register_target(target: Target) -> str:
    get_library_path()
    return loader.register(target)


class _HelperHandle:
    _kind: type[helpers.LoopHelper] | type[helpers.ScanHelper]

    def __init__(self, device: str = "cuda") -> None:
        chosen = devices.get(device)
        if not api.is_bound():  # The only way to ORT's C API is to be loaded by it.
            register_target(Target(devices.get("cpu"), "host"))
        self._struct = self._kind(chosen, type(self).__name__)

    @property
    def address(self) -> int:
        """The C struct. It lives until its `Release` is called, even if this object is dropped."""
        if self._struct.released:
            raise ValueError(f"this {type(self).__name__} was released; make one for each kernel")
        return self._struct.address

    def __repr__(self) -> str:
        where = "released" if self._struct.released else f"at {self._struct.address:#x}"
        return f"<{type(self).__name__} for {self._struct.device.name}, {where}>"


class LoopKernelHelper(_HelperHandle):
    """An `OrtLoopKernelHelper`. Give `address` to `OrtEpApi.CreateLoopKernel`, which owns it."""

    _kind = helpers.LoopHelper


class ScanKernelHelper(_HelperHandle):
    """An `OrtScanKernelHelper`. Give `address` to `OrtEpApi.CreateScanKernel`, which owns it."""

    _kind = helpers.ScanHelper
