"""`doctor`: inspects the installation, and prints each fault with the command that mends it.

Each check is a generator of `Finding`s, so those before a crash are still shown.
"""

import platform
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

from .. import __version__, device
from ..device import compiler, driver, host, nvrtc
from ..fuse.cpu import processor
from ..ort import loader
from ..ort.capi import native
from ..tables import table
from .output import busy, describe, show

_ORT_PACKAGES = ("onnxruntime", "onnxruntime-gpu")
# The CUDA release that each is for. A build from source is taken to be for the oldest that we use.
_CUPY_PACKAGES = {"cupy": 12, "cupy-cuda11x": 11, "cupy-cuda12x": 12, "cupy-cuda13x": 13}
_OLDEST_CUDA = 12010  # 12.1 is the first to take large kernel parameters.
_OLDEST_CUPY = 14, 1  # It is the first to take structs as arguments.
_CUDA_13 = 13000
_FIRST_ORT_FOR_CUDA_13 = 1, 27  # From this release, onnxruntime-gpu needs a driver for CUDA 13.


@dataclass(frozen=True)
class Finding:
    """One row of the report. `fix` is the command that mends the fault or adds the feature."""

    topic: str
    status: Literal["ok", "note", "broken"]
    detail: str
    fix: str = ""


def _installed(names: Iterable[str]) -> dict[str, str]:
    """Return the version of each of these packages that is installed."""
    versions = {}
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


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
    if problem := compiler.problem():
        effect = "no loop is fused" if compiler.absence() else "only cached loops are fused"
        cause, _, advice = problem.rpartition(". ")
        yield Finding("C++ compiler", "note", f"{cause}, so {effect} on the CPU", advice)
    else:
        yield Finding("C++ compiler", "ok", compiler.command())


def _gpu() -> Iterator[Finding]:
    nvidia = driver.probe()
    if nvidia.cuda_version:
        version = f"supports CUDA {nvidia.cuda_version // 1000}.{nvidia.cuda_version % 1000 // 10}"
        if nvidia.cuda_version < _OLDEST_CUDA:
            yield Finding("driver", "broken", version, "install NVIDIA driver 530 or later")
        else:
            yield Finding("driver", "ok", version)
    if nvidia.absence:
        yield Finding("GPU", "note", f"none: {nvidia.absence}. Models run on the CPU.")
    elif not nvrtc.available():
        yield Finding("GPU", "ok", f"{nvidia.count} found; CuPy is needed to say more")
    else:
        for name in (f"cuda:{index}" for index in range(nvidia.count)):
            yield Finding("GPU", "ok", f"{name} is {device.get(name).description}")


def _cupy() -> Iterator[Finding]:
    nvidia, packages = driver.probe(), _installed(_CUPY_PACKAGES)
    install = f"pip install 'cupy-{nvidia.extra}x[ctk]>=14.1'"
    replace = f"pip uninstall -y {' '.join(packages)} && {install}"
    severity: Literal["note", "broken"] = "broken" if nvidia.count else "note"
    if not packages:
        yield Finding("CuPy", severity, "not installed; a GPU and `compile` need it", install)
        return
    (name, version), *others = packages.items()
    built_for = _CUPY_PACKAGES[name]
    if others:
        yield Finding("CuPy", "broken", f"{_listed(packages)} overwrite each other", replace)
    elif built_for < 12 or 0 < nvidia.cuda_version < built_for * 1000:
        detail = f"{name} is for the wrong CUDA; this machine needs cupy-{nvidia.extra}x"
        yield Finding("CuPy", severity, detail, replace)
    elif loader.version_of(version) < _OLDEST_CUPY:
        yield Finding(
            "CuPy",
            severity,
            f"{name} {version} is too old",
            install.replace("install", "install -U"),
        )
    else:
        yield Finding("CuPy", "ok", f"{name} {version}")
    try:
        yield Finding("NVRTC", "ok", _dotted(nvrtc.version()))
    except nvrtc.NotInstalledError as error:
        yield Finding("NVRTC", severity, error.problem, install)
        return
    from ..device import cuda

    if folder := cuda.header_folder():
        yield Finding("CUDA headers", "ok", folder)
    else:
        detail = "missing, and CuPy needs them to build a RawKernel"
        yield Finding("CUDA headers", severity, detail, install)


def _has_cuda_12_driver() -> bool:
    return 0 < driver.probe().cuda_version < _CUDA_13


def _ort_requirement(extras: str = "") -> str:
    """Return pip's requirement for the builds of ONNX Runtime that suit this machine."""
    versions = f">={_dotted(loader.OLDEST)}"
    if not driver.probe().count:
        return f"'onnxruntime{versions}'"
    if _has_cuda_12_driver():
        versions += f",<{_dotted(_FIRST_ORT_FOR_CUDA_13)}"
    return f"'onnxruntime-gpu{extras}{versions}'"


def _ort() -> Iterator[Finding]:
    packages, has_gpu = _installed(_ORT_PACKAGES), driver.probe().count > 0
    replace = f"pip uninstall -y {' '.join(_ORT_PACKAGES)} && pip install {_ort_requirement()}"
    if len(packages) > 1:
        yield Finding(
            "ONNX Runtime", "broken", f"{_listed(packages)} overwrite each other", replace
        )
        return
    try:
        runtime = loader.runtime()
    except loader.UnusableRuntimeError as error:
        yield Finding(
            "ONNX Runtime", "broken", error.problem, replace if has_gpu else error.command
        )
        return
    yield Finding("ONNX Runtime", "ok", _listed(packages) or runtime.__version__)
    if not has_gpu or not nvrtc.available():
        return
    from .. import plugin

    if not plugin.has_cuda_provider():
        detail = "absent, so only fused loops and custom ops use the GPU"
        yield Finding("CUDA provider", "note", detail, replace)
    elif plugin.cuda_provider_starts(0):
        yield Finding("CUDA provider", "ok", "loads, so sessions run in guest mode")
    else:
        detail = "does not load: its CUDA or cuDNN libraries are not found"
        if (
            _has_cuda_12_driver()
            and loader.version_of(runtime.__version__) >= _FIRST_ORT_FOR_CUDA_13
        ):
            detail = "cannot start: this release is built for CUDA 13, and the driver has CUDA 12"
        fix = f"pip install {_ort_requirement('[cuda,cudnn]')}"
        yield Finding("CUDA provider", "broken", detail, fix)


def _self_test(name: str) -> Iterator[Finding]:
    """Run every family of kernels, if the device is a GPU or the emulator."""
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
    """Run one check, and turn its exception into a finding."""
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
    rows = [(finding.topic, finding.status, finding.detail) for finding in findings]
    parts = [table(("what", "status", "detail"), rows)]
    if fixes:
        parts.append("To mend or add:\n  " + "\n  ".join(fixes))
    parts.append("Nothing is broken." if healthy else "Something is broken.")
    show(args, {"healthy": healthy, "findings": findings}, "\n\n".join(parts))
    return 0 if healthy else 1
