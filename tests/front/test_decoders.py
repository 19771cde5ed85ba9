"""The decoders' benchmark and the Dask example."""

import json

import numpy as np
import onnxruntime
import pytest

from bench.decoders import __main__ as decoders
from bench.decoders import models
from bench.decoders.contender import Contender
from tests.support import ROOT


def test_the_benchmark_runs(tmp_path, capsys):
    path = tmp_path / "figures.json"
    assert decoders.main(["smol", "--quick", "--device", "cpu", "--json", str(path)]) == 0
    (case,) = json.loads(path.read_text())["cases"]
    stock, cold, warm = case["contenders"].values()
    assert stock["tokens"] == cold["tokens"] == warm["tokens"]
    assert (warm["path"], cold["compiles"], warm["compiles"]) == ("fused", 1, 0)
    assert stock["peak_bytes"] < warm["peak_bytes"]  # It imports nothing of ours.
    assert "first token, ms" in capsys.readouterr().out


@pytest.mark.parametrize("case", models.cases(small=True), ids=lambda case: case.name)
def test_a_decoder_s_tokens_can_show_a_fault(case, tmp_path):
    step_bytes = models.save(case, path := tmp_path / "model.onnx")
    feeds, session = case.feeds(2), onnxruntime.InferenceSession(path)
    tokens, _ = session.run(None, feeds)
    assert tokens.shape == (2 * case.beams, case.steps)
    assert len(np.unique(tokens)) > 2 and (tokens[0] != tokens[-1]).any()
    columns = {  # of all matrices in a layer that have `width` on one side
        "gpt2": 4 * case.width + 2 * case.inner,
        "llama": 2 * case.width + 2 * case.cached_heads * case.head + 3 * case.inner,
        "t5": 6 * case.width + 2 * case.inner,
    }
    assert step_bytes == 4 * case.width * (case.layers * columns[case.family] + case.vocabulary)


def test_wrong_tokens_fail_the_benchmark_and_get_no_times(monkeypatch, capsys):
    def measure(self):
        return [np.array([bool(self.device)]), np.ones(1)], {"open_seconds": 7 + bool(self.device)}

    monkeypatch.setattr(Contender, "measure", measure)
    assert decoders.main(["t5", "--quick", "--device", "cpu"]) == 1
    printed = capsys.readouterr().out
    assert "7.00" in printed and "8.00" not in printed


@pytest.mark.parametrize("separate", [False, True])
def test_one_dask_worker_compiles_for_all(separate, tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setenv("ORTGPU_HELPERS_CACHE", str(tmp_path / "shared"))
    import dask_batch

    worst, reports = dask_batch.run(["cpu", "cpu"], 8, tmp_path if separate else None)
    prices = np.hstack([dask_batch.prices(seed) for seed in range(8)])
    np.testing.assert_array_equal(worst, (np.maximum.accumulate(prices) - prices).max(0))
    assert all(report.counts["launches"] for report in reports)
    assert sorted(report.counts["compiles"] for report in reports) == [0, 1]
