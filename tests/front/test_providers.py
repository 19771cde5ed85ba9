"""Listed providers that cannot start, and sessions that must leave NVIDIA's driver alone."""

import numpy as np
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import plugin
from ortgpu_helpers.device import driver
from tests.front.cells import no_loop
from tests.support import check_running_sum, running_sum

CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))
pytestmark = pytest.mark.filterwarnings("ignore:Specified provider")


@pytest.fixture
def break_provider(monkeypatch):
    """Make a provider raise as ORT's do when their libraries or their driver do not fit."""
    create = ort.InferenceSession._create_inference_session

    def break_provider(name):
        def unless_listed(session, providers, *args):
            if name in [x if isinstance(x, str) else x[0] for x in providers or ()]:
                raise RuntimeError("driver version is insufficient")
            create(session, providers, *args)

        monkeypatch.setattr(ort.InferenceSession, "_create_inference_session", unless_listed)

    plugin.cuda_provider_starts.cache_clear()
    yield break_provider
    plugin.cuda_provider_starts.cache_clear()


@pytest.mark.parametrize("providers", [[TENSORRT], [TENSORRT, CPU]])
def test_a_provider_that_cannot_start_is_passed_over(any_place, break_provider, providers):
    break_provider(TENSORRT)
    where = {"device": any_place["device"], "providers": providers}
    with pytest.warns(UserWarning, match=f"{TENSORRT} cannot start.*insufficient"):
        session = oh.InferenceSession(running_sum(), **where)
    check_running_sum(session)
    report = session.report()
    assert TENSORRT in report.device_reason and TENSORRT not in report.providers
    assert report.nodes[0].path == "fused" or report.device != "cpu"
    with pytest.warns(UserWarning, match="cannot start"):
        oh.InferenceSession(no_loop(), **where)
    with pytest.raises(RuntimeError, match="insufficient"):
        oh.InferenceSession(running_sum(), **where, enable_fallback=False)


def test_a_device_id_that_names_no_gpu_is_passed_over():
    providers = [(CUDA, {"device_id": 99}), CPU]
    with pytest.warns(UserWarning, match="cuda:99"):
        session = oh.InferenceSession(running_sum(), providers=providers)
    check_running_sum(session)
    with pytest.raises(RuntimeError, match="cuda:99"):
        oh.InferenceSession(running_sum(), providers=providers, device="cuda")


@pytest.mark.guest
@pytest.mark.parametrize("providers", [None, [CUDA, CPU], [TENSORRT, CUDA, CPU]])
def test_without_the_cuda_provider_a_gpu_runs_standalone(break_provider, providers):
    break_provider(CUDA)
    with pytest.warns(UserWarning, match=CUDA):
        session = oh.InferenceSession(running_sum(), providers=providers)
    check_running_sum(session)
    assert session.report().mode == "standalone"


@pytest.mark.guest
def test_a_cuda_provider_that_refuses_its_options_is_passed_over():
    with pytest.warns(UserWarning, match=f"{CUDA} cannot start"):
        session = oh.InferenceSession(running_sum(), providers=[(CUDA, {"no_such_option": 1})])
    check_running_sum(session)
    assert session.report().mode == "standalone"


@pytest.mark.parametrize("providers", [None, [CPU]])
def test_a_session_on_the_cpu_does_not_start_the_driver(monkeypatch, providers):
    """A process that is forked after `cuInit` cannot use a GPU."""
    monkeypatch.setattr(driver, "probe", lambda: pytest.fail("the driver was started"))
    where = {"device": "cpu", "providers": providers, "sess_options": ort.SessionOptions()}
    check_running_sum(oh.InferenceSession(running_sum(), **where))
    oh.InferenceSession(no_loop(), **where).run(None, {"h": np.ones((1, 24), "f4")})
