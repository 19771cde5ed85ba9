"""`doctor`: what is installed, what is wrong with it, and the command that mends it."""

import platform
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

from .. import __version__, device
from ..device import DeviceError, compiler, driver, host, nvrtc
from ..fuse.cpu import processor
from ..ort import loader
from ..ort.capi import native
from ..tables import table
from .output import busy, describe, show

_ORT_PACKAGES = ("onnxruntime", "onnxruntime-gpu")
_CUPY_PACKAGES = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")
_OLDEST_CUDA, _OLDEST_CUPY = 12010, (14, 1)  # for large kernel parameters, and struct arguments


@dataclass(frozen=True)
class Finding:
    topic: str
    status: Literal["ok", "note", "broken"]
    detail: str
    fix: str = ""


def _installed(names: tuple[str, ...]) -> dict[str, str]:
    found = {}
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _listed(packages: dict[str, str]) -> str:
    return " and ".join(f"{name} {version}" for name, version in packages.items())


def _package() -> Iterator[Finding]:
    try:
        native.shim()
        yield Finding(
            "ortgpu-helpers", "ok", f"{__version__}, on Python {platform.python_version()}"
        )
    except (ImportError, OSError) as error:
        yield Finding(
            "ortgpu-helpers", "broken", str(error), "pip install --force-reinstall --no-deps ."
        )


def _cpu() -> Iterator[Finding]:
    vectors = f"{host.instruction_set()} moves, and {processor.best().name} vectors in fused loops"
    yield Finding("CPU", "ok", vectors)
    if problem := compiler.absence():
        detail = f"{problem.partition('. ')[0]}, so no loop is fused on the CPU"
        yield Finding("C++ compiler", "note", detail, compiler.HOW_TO_GET)
    else:
        yield Finding("C++ compiler", "ok", compiler.command())


def _gpu() -> Iterator[Finding]:
    found = driver.probe()
    if found.cuda_version:
        version = f"supports CUDA {found.cuda_version // 1000}.{found.cuda_version % 1000 // 10}"
        if found.cuda_version < _OLDEST_CUDA:
            yield Finding("driver", "broken", version, "install NVIDIA driver 530 or later")
        else:
            yield Finding("driver", "ok", version)
    if found.absence:
        yield Finding("GPU", "note", f"none: {found.absence}. Models run on the CPU.")
    elif not nvrtc.available():
        yield Finding("GPU", "ok", f"{found.count} found; CuPy is needed to say more")
    else:
        for name in (f"cuda:{index}" for index in range(found.count)):
            yield Finding("GPU", "ok", f"{name} is {device.get(name).description}")


def _cupy() -> Iterator[Finding]:
    found, packages = driver.probe(), _installed(_CUPY_PACKAGES)
    install = f"pip install 'cupy-{found.extra}x[ctk]>=14.1'"
    replace = f"pip uninstall -y {' '.join(packages)} && {install}"
    lack: Literal["note", "broken"] = "broken" if found.count else "note"
    if not packages:
        yield Finding("CuPy", lack, "not installed; a GPU and `compile` need it", install)
        return
    (name, version), *others = packages.items()
    built_for = int(name[9:11]) if name != "cupy" else 12
    if others:
        yield Finding("CuPy", "broken", f"{_listed(packages)} overwrite each other", replace)
    elif built_for < 12 or 0 < found.cuda_version < built_for * 1000:
        detail = f"{name} is for the wrong CUDA; this machine needs cupy-{found.extra}x"
        yield Finding("CuPy", lack, detail, replace)
    elif loader.version_of(version) < _OLDEST_CUPY:
        yield Finding(
            "CuPy", lack, f"{name} {version} is too old", install.replace("install", "install -U")
        )
    else:
        yield Finding("CuPy", "ok", f"{name} {version}")
    try:
        yield Finding("NVRTC", "ok", ".".join(map(str, nvrtc.version())))
    except DeviceError as error:
        yield Finding("NVRTC", lack, str(error).partition(". Run:")[0], install)
        return
    from ..device import cuda

    if folder := cuda.header_folder():
        yield Finding("CUDA headers", "ok", folder)
    else:
        detail = "missing, and CuPy needs them to build a RawKernel"
        yield Finding("CUDA headers", lack, detail, install)


def _ort() -> Iterator[Finding]:
    packages, has_gpu = _installed(_ORT_PACKAGES), driver.probe().count > 0
    best = f"'{_ORT_PACKAGES[has_gpu]}>={'.'.join(map(str, loader.OLDEST))}'"
    replace = f"pip uninstall -y {' '.join(_ORT_PACKAGES)} && pip install {best}"
    if len(packages) > 1:
        yield Finding(
            "ONNX Runtime", "broken", f"{_listed(packages)} overwrite each other", replace
        )
        return
    try:
        runtime = loader.runtime()
    except ImportError as error:
        detail, _, command = str(error).partition(". Run: ")
        yield Finding("ONNX Runtime", "broken", detail, command)
        return
    yield Finding("ONNX Runtime", "ok", _listed(packages) or runtime.__version__)
    if not has_gpu or not nvrtc.available():
        return
    from .. import plugin

    if plugin.CUDA_PROVIDER not in runtime.get_available_providers():
        detail = "absent, so only fused loops and custom ops use the GPU"
        yield Finding("CUDA provider", "note", detail, replace)
    elif plugin.cuda_provider_starts(0):
        yield Finding("CUDA provider", "ok", "loads, so sessions run in guest mode")
    else:
        detail = "does not load: its CUDA or cuDNN libraries are not found"
        fix = "pip install 'onnxruntime-gpu[cuda,cudnn]'"
        yield Finding("CUDA provider", "broken", detail, fix)


def _self_test(name: str) -> Iterator[Finding]:
    gpu = device.get(name)
    if not isinstance(gpu, device.Gpu):
        return
    from . import selftest

    for title, test in selftest.tests(gpu).items():
        with busy(f"Testing {title}"):
            problem = test()
        yield Finding(
            f"test: {title}", "broken" if problem else "ok", problem or f"right on {gpu.name}"
        )


def _gather(topic: str, source: Callable[[], Iterator[Finding]], into: list[Finding]) -> None:
    try:
        for finding in source():
            into.append(finding)  # Those before a failure are kept.
    except Exception as error:
        into.append(Finding(topic, "broken", describe(error)))


def main(args: Namespace) -> int:
    findings: list[Finding] = []
    with warnings.catch_warnings(action="ignore"):  # The findings say the same.
        sources = {
            "ortgpu-helpers": _package,
            "CPU": _cpu,
            "GPU": _gpu,
            "CuPy": _cupy,
            "ONNX Runtime": _ort,
        }
        for topic, source in sources.items():
            _gather(topic, source, findings)
        if args.device != "auto" or all(finding.status != "broken" for finding in findings):
            _gather("self-test", lambda: _self_test(args.device), findings)
    healthy = all(finding.status != "broken" for finding in findings)
    fixes = [f"{finding.topic}: {finding.fix}" for finding in findings if finding.fix]
    parts = [
        table(("what", "status", "detail"), [(f.topic, f.status, f.detail) for f in findings]),
        *["To mend or add:\n  " + "\n  ".join(fixes)] * bool(fixes),
        "Nothing is broken." if healthy else "Something is broken.",
    ]
    show(args, {"healthy": healthy, "findings": findings}, "\n\n".join(parts))
    return int(not healthy)
