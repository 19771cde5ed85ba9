"""Devices and markers for all tests. With --gpu, a test that needs a GPU cannot skip."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["ORTGPU_HELPERS_VERIFY"] = "1"
os.environ["ORTGPU_HELPERS_MEASURE"] = (
    "0"  # A trial would hide a wrong kernel behind the plain loop.
)

import faulthandler
import sys
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import HealthCheck, settings

from ortgpu_helpers import device as devices
from ortgpu_helpers.device import nvrtc

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_addoption(parser):
    parser.addoption(
        "--gpu", action="store_true", help="fail, and do not skip, tests that need a GPU"
    )
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--sizes",
        choices=["small", "full"],
        help="of the schedules' tests: by default, full on a physical GPU and small elsewhere",
    )
    parser.addoption(
        "--multiprocessors", type=int, help="of the emulator, to rehearse a card's grids on it"
    )
    parser.addoption(
        "--hang-seconds",
        type=float,
        help="end the process, with tracebacks, if a test takes so long",
    )


STDERR = pytest.StashKey[int]()


def pytest_configure(config):
    config.stash[STDERR] = os.dup(sys.__stderr__.fileno())  # It is captured during a test.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Enforce --hang-seconds with a watchdog, as a thread that waits for a GPU takes no signal."""
    if not (seconds := item.config.getoption("--hang-seconds")):
        return (yield)
    faulthandler.dump_traceback_later(seconds, exit=True, file=item.config.stash[STDERR])
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


@cache
def lack_of(need):
    """Return why the tests with that marker cannot run here, or nothing if they can."""
    try:
        if need == "nvrtc":
            nvrtc.version()
        else:
            devices.get("cuda")
    except devices.DeviceError as error:
        return str(error)
    if need == "guest":
        import onnxruntime

        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            return "onnxruntime-gpu is not installed"
    return ""


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("guest") or item.get_closest_marker("hardware"):
            item.add_marker("gpu")


def pytest_runtest_setup(item):
    wants_all = item.config.getoption("--slow") or item.config.getoption("--gpu")
    if item.get_closest_marker("slow") and not wants_all:
        pytest.skip("it is slow: pass --slow")
    for need in ("gpu", "guest", "nvrtc"):
        if item.get_closest_marker(need) and lack_of(need):
            pytest.skip(lack_of(need))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--gpu") and item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"--gpu was given, but: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", params=["cpu", "emulator", CUDA])
def device(request):
    """The name of each device."""
    return request.param


@pytest.fixture(scope="session", params=["emulator", CUDA])
def gpu(request):
    """The emulator, and then a CUDA device if there is one."""
    gpu = devices.get(request.param)
    if gpu.is_emulated and (count := request.config.getoption("--multiprocessors")):
        gpu.limits = replace(gpu.limits, multiprocessors=count)
    return gpu


@pytest.fixture(scope="session")
def size(request, gpu):
    """A function that picks from two values: one that fills a card, and one that is quick."""
    is_physical = gpu.is_cuda and "STANDIN_LIBRARIES" not in os.environ
    chosen = request.config.getoption("--sizes") or ("full" if is_physical else "small")
    return lambda full, small: full if chosen == "full" else small


def _places(*guest_marks):
    return [
        pytest.param({"device": "cpu"}, id="host"),
        pytest.param({"device": "emulator"}, id="emulator"),
        pytest.param(
            {"device": "cuda", "providers": ["CPUExecutionProvider"]},
            id="standalone",
            marks=pytest.mark.gpu,
        ),
        pytest.param({"device": "cuda"}, id="guest", marks=[pytest.mark.guest, *guest_marks]),
    ]


@pytest.fixture(scope="session", params=_places(pytest.mark.hardware))
def place(request):
    """A session's keywords for each mode: host, standalone (emulated and real) and guest."""
    return request.param


@pytest.fixture(scope="session", params=_places())
def any_place(request):
    """Like `place`, for a model that needs no kernel of the CUDA provider, so that mocks run it."""
    return request.param


@pytest.fixture(
    scope="session", params=[None, "cpu", "emulator", CUDA], ids=lambda name: name or "interpreter"
)
def engine(request):
    """Each device that can run a fused loop, and None for the IR's interpreter."""
    return request.param and devices.get(request.param)
