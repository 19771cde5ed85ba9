"""Tests the benchmark's command, and the arithmetic of its report."""

import ctypes
import json
import sys

import pytest

from bench.kernels import cases, cpu, report
from bench.kernels.__main__ import main


def test_with_no_gpu_the_cpu_is_timed(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    saved = tmp_path / "run.json"
    custom = ['{"op": "transpose", "shape": [300, 200]}', '{"op": "stack", "shape": [2000000000]}']
    options = ["--tiny", "--device", "cpu", "--instruction-set", "portable", "--output", str(saved)]
    assert main([*options, "--case", custom[0], "--case", custom[1]]) == 0
    assert "PyTorch was skipped" in capsys.readouterr().out
    run = json.loads(saved.read_text())
    case, huge = run["cases"]
    assert (case["kernel"], case["bytes"], huge["error"]) == ("tile", 240_000, "over --most-gib")
    assert set(case["times"]) == {"ours", "array call", "memcpy", "NumPy", "ORT"}
    assert "portable" in run["card"]
    assert saved.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert main(["--compare", str(saved), str(saved)]) == 0
    assert "own-1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no-such-case"], "no case matches"),
        (["--case", '{"op": "transpose", "shape": [2, 3], "perm": [0, 0]}'], "not a permutation"),
        (["--case", '{"op": "stack"}'], "needs a shape"),
        (["--case", '{"op": "stack", "size": 3}'], "size"),
        (["--instruction-set", "mmx"], "not 'mmx'"),
        (["--sweep"], "needs a GPU"),
        (["--compare", "missing.json", "missing.json"], "missing.json"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--device", "cpu", *arguments])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("case", cases.load(cases.TINY), ids=lambda case: case.name)
def test_on_the_cpu_a_wrong_byte_or_a_touched_guard_fails_the_check(case):
    work = cpu.HostWorkload(case)
    run = work.with_raw()

    def spoiled(offset):
        run()
        ctypes.c_uint8.from_address(work.out.ctypes.data + offset).value ^= 1

    assert work.check(run) and work.check(work.with_arrays())
    for offset in (-1, 100, case.nbytes):
        assert work.check(lambda offset=offset: spoiled(offset)) is None


def test_fractions_are_of_the_faster_copy_and_leads_over_the_best_peer():
    us = {"ours": 10, "memcpy": 9, "copy kernel": 8, "CuPy": 40, "PyTorch": 30}
    case = {"times": {name: {"us": value} for name, value in us.items()}}
    assert (report.fraction(case), report.fraction(case, "CuPy")) == (0.8, 0.2)
    assert report.lead(case) == 3
    assert report.fraction(case, "torch.compile") is None


@pytest.mark.gpu
def test_every_contender_is_checked_and_timed(tmp_path):
    saved = tmp_path / "run.json"
    assert main(["--tiny", "--quick", "--device", "cuda", "--output", str(saved)]) == 0
    for case in json.loads(saved.read_text())["cases"]:
        assert not case["skipped"]
        assert {"ours", "memcpy", "copy kernel", "CuPy"} <= set(case["times"])
        assert ("ORT (rebuilt)" in case["times"]) == (case["op"] != "concatenate")


@pytest.mark.gpu
def test_a_wrong_byte_or_a_touched_guard_fails_the_check():
    import cupy

    from bench.kernels import contenders, workload
    from ortgpu_helpers import device

    card = workload.Card(device.get("cuda"), flush=False)
    work = workload.Workload(card, cases.load(cases.TINY)[0])
    run = contenders.ours(work).run

    def spoiled(offset):
        run()
        cupy.cuda.runtime.memsetAsync(work.out.data.ptr + offset, 0, 1, card.stream.ptr)

    assert work.is_right(run)
    for offset in (-1, 100, work.case.nbytes):
        assert not work.is_right(lambda offset=offset: spoiled(offset))
