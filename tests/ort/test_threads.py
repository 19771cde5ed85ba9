"""The shim's caches, streams and allocator under concurrent runs."""

from concurrent.futures import ThreadPoolExecutor

import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers.device import plans
from tests.support import check_running_sum, running_sum


@pytest.mark.parametrize("loops", ["auto", "helpers"])
def test_plans_come_and_go_under_concurrent_runs_while_sessions_close(device, loops, monkeypatch):
    monkeypatch.setattr(plans, "MAX_PLANS", 2)
    where = {"device": device, "providers": ["CPUExecutionProvider"], "loops": loops}
    where["sess_options"] = ort.SessionOptions()
    where["sess_options"].intra_op_num_threads = 1
    shared = oh.InferenceSession(running_sum(), **where)

    def work(seed):
        own = oh.InferenceSession(running_sum(), **where)
        for turn in range(60 if device == "cpu" else 6):
            check_running_sum(shared if turn % 6 else own, 3, 1 + (seed + turn) % 5, seed)
            shared.report()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(6)))
