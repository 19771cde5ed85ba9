"""Chooses where a session runs, and offers the plugin and the helper structs by themselves.

`choose_target` takes a device's name and the caller's providers, and gives a `Target`: the device,
and the mode in which our provider works on it. The rest is public, for plain ONNX Runtime (ORT)
sessions and for other people's providers.
"""

import sys
import warnings
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from functools import cache

from . import device as devices
from .builtin_ops import BUILT_IN
from .device import driver
from .fuse.context.stored import SOURCE
from .ort import helpers, loader
from .ort.capi import api
from .ort.state import Target, cuda_options

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"


def has_cuda_provider() -> bool:
    """Return whether this build of ORT has the CUDA provider, whether or not that can start."""
    return CUDA_PROVIDER in loader.runtime().get_available_providers()


def keeping_gpu(providers: Collection[str] | None = None) -> AbstractContextManager[None]:
    """Restore the thread's GPU after a block that makes a session with these providers (None: any).

    The CUDA provider leaves its own GPU current wherever it is made, run or destroyed. Counting the
    GPUs starts NVIDIA's driver, after which forked children cannot use one, so a session on the CPU
    must not do that.
    """
    on_cpu = providers is not None and set(providers) <= {CPU_PROVIDER}
    if on_cpu or not has_cuda_provider() or driver.probe().count < 2:
        return nullcontext()
    return driver.keeping_current()


def start_failure(provider: str, options: Mapping[str, str]) -> str:
    """Open a tiny model on one provider. Return why that does not start, or "" if it does."""
    try:
        with keeping_gpu([provider]):
            session = loader.runtime().InferenceSession(
                loader.trivial_model(), providers=[(provider, options)], enable_fallback=False
            )
            providers = session.get_providers()
            del session  # Destroying it changes the current GPU too.
    except Exception as error:  # ORT's own errors share no narrower base.
        return " ".join(str(error).split())
    return "" if provider in providers else "it does not load"  # ORT only logs that.


@cache
def cuda_provider_starts(index: int) -> bool:
    """Return whether the CUDA provider starts on a GPU. Guest mode cannot run without it."""
    if not start_failure(CUDA_PROVIDER, cuda_options(index)):
        return True
    with redirect_stdout(sys.stderr):  # Not at first, as pip's libraries would hide the system's.
        loader.runtime().preload_dlls()
    return not start_failure(CUDA_PROVIDER, cuda_options(index))


def choose_target(device: str, providers: Collection[str] | None = None) -> tuple[Target, str]:
    """Return the target of a session with these other providers (None: any), and the reason."""
    has_cuda = has_cuda_provider()
    if device == "auto" and has_cuda and providers and set(providers) == {CPU_PROVIDER}:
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
        why += f"; {CUDA_PROVIDER} cannot start, so other nodes run on the CPU"
        warnings.warn(f"{why}. Run: ortgpu-helpers doctor", stacklevel=4)
    return Target(chosen, "standalone"), why


def _default_target() -> Target:
    return choose_target("auto")[0]


def get_library_path() -> str:
    """Return the path for `onnxruntime.register_execution_provider_library`, in this process."""
    return loader.arm(_default_target, BUILT_IN)


def get_ep_name() -> str:
    """Return the provider's name, as `get_providers()` and `get_ep_devices()` show it."""
    return SOURCE


def get_ep_names() -> list[str]:
    """Return the name of every provider in the library."""
    return [SOURCE]


def register(device: str = "auto") -> str:
    """Register the plugin, unless that is done. Returns the name to put first in `providers`."""
    get_library_path()
    if device == "auto":
        _default_target()  # Its warnings and errors come out here, and not inside ORT.
        return loader.register(None)
    return register_target(choose_target(device)[0])


def register_target(target: Target) -> str:
    """Register the plugin for one device and mode, and return that provider's name."""
    get_library_path()
    return loader.register(target)


class _HelperHandle:
    """Owns one of ORT's helper structs until another provider takes it over."""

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
