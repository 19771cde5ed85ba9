"""The benchmark's command, and the arithmetic of its report."""

import json

import pytest

from bench.kernels import report
from bench.kernels.__main__ import main


def test_with_no_gpu_only_the_host_is_timed(tmp_path, capsys):
    saved = tmp_path / "run.json"
    own = '{"op": "transpose", "shape": [300, 200]}'
    assert main(["--device", "cpu", "--case", own, "--output", str(saved)]) == 0
    assert "no kernel was timed" in capsys.readouterr().out
    (case,) = json.loads(saved.read_text())["cases"]
    assert (case["kernel"], case["bytes"], "times" in case) == ("tile", 240_000, False)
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
        (["--sweep"], "needs a GPU"),
        (["--compare", "missing.json", "missing.json"], "missing.json"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--device", "cpu", *arguments])
    assert message in capsys.readouterr().err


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

    from bench.kernels import cases, contenders, workload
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
