"""The command for a first run on a GPU."""

import sys

import numpy as np
import pytest

from bench.fused import __main__ as fused
from bench.fused import contenders, models
from bench.hardware import __main__ as hardware
from bench.hardware import parts, runner
from bench.hardware.parts import Part, Stage
from ortgpu_helpers.device import driver
from tests import support

ABOUT = {"card": "a card", "commit": "abc"}


def python(name, code):
    return Part(name, (sys.executable, "-S", "-c", code))


def one_by_one(listed, seconds=600):
    return [Stage([part], seconds) for part in listed]


def test_it_goes_on_past_every_kind_of_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "HANG_SECONDS", 2)
    talks = "import time\nfor _ in range({}): print('on'); time.sleep(0.1)"
    failing = [
        python("raises", "print('before'); 1 / 0"),
        python("crashes", "import os; os.kill(os.getpid(), 9)"),
        python("hangs", "import time; print('begun'); time.sleep(600)"),
        Part("absent", ("no-such-program",)),
    ]
    stages = [
        Stage([*failing, python("outlasts a hang", talks.format(25))], 600),
        Stage([python("never ends", talks.format(6000))], 0.3),
        Stage([python("fine", "print('all is well')")], 600),
    ]
    record = runner.Record(tmp_path, ABOUT, stages)
    record.run(record.parts, 6000)
    assert set(record.failed) == {part.name for part in failing} | {"never ends"}
    report = (tmp_path / "report.md").read_text()
    for words in "ZeroDivisionError", "HUNG", "begun", "timed out", "all is well":
        assert words in report


def test_the_parts_of_a_stage_run_at_the_same_time(tmp_path):
    meets = "import os, time\nopen({!r}, 'w')\nwhile not os.path.exists({!r}): time.sleep(0.01)"
    a, b = str(tmp_path / "a"), str(tmp_path / "b")
    stage = Stage([python("a", meets.format(a, b)), python("b", meets.format(b, a))], 20)
    record = runner.Record(tmp_path, ABOUT, [stage])
    record.run(record.parts, 600)
    assert not record.failed and not record.left


def test_it_resumes_with_the_part_that_time_cut_short(tmp_path):
    listed = [python("first", ""), python("long", "import time; time.sleep(600)"), python("z", "")]
    runner.Record(tmp_path, ABOUT, one_by_one(listed)).run(listed, 1)
    assert runner.Record(tmp_path, ABOUT, one_by_one(listed)).left == listed[1:]
    with pytest.raises(ValueError, match="results of a card"):
        runner.Record(tmp_path, ABOUT | {"card": "another"}, one_by_one(listed))


def test_the_first_8_minutes_give_the_verdict_and_the_next_8_the_sanitizers(tmp_path):
    ends, elapsed = {}, 0
    for stage in parts.stages(tmp_path, guest=False):
        elapsed += stage.seconds
        ends |= {part.name: elapsed for part in stage.parts}
    headlines = [f"fused-{number}" for number in parts.HEADLINES]
    assert (
        max(ends[name] for name in ["schedules", "random", "copies", "prices", *headlines]) <= 480
    )
    assert 480 < ends["sanitizer-racecheck-schedules"] == ends["sanitizer-memcheck-copies"] <= 960


def test_a_word_selects_whole_pieces_of_names(tmp_path):
    every = [part for stage in parts.stages(tmp_path, guest=True) for part in stage.parts]
    assert [part.name for part in parts.selected(every, ["fused-1"])] == ["fused-1"]
    assert len(parts.selected(every, ["fused"])) == len(fused.cases(small=True))
    assert len(parts.selected(every, ["racecheck", "doctor"])) == 4 + 1


def test_every_file_that_a_part_names_has_tests_for_a_gpu(tmp_path):
    stages = parts.stages(tmp_path, guest=True)
    words = {word for stage in stages for part in stage.parts for word in part.command}
    files = {word for word in words if word.startswith("tests/")}
    assert (
        files and [name for name in files if "(gpu, " not in (parts.ROOT / name).read_text()] == []
    )


def test_a_test_that_hangs_outside_python_ends_with_its_traceback(tmp_path):
    (path := tmp_path / "test_hang.py").write_text(
        "import ctypes\ndef test_stuck(): ctypes.PyDLL(None).sleep(100)"
    )
    options = "-p", "tests.conftest", "-p", "no:cacheprovider", "--hang-seconds=0.2"
    done = support.python("import pytest; pytest.main(sys.argv[1:])", *options, path)
    assert done.returncode == 1 and "in test_stuck" in done.stderr


def test_a_peer_that_fails_or_is_slow_does_not_cost_our_own_time(monkeypatch, capsys):
    case, runs = models.pendulum(4, 3), []
    right = contenders.stock(case, contenders.CPU)
    peers = {
        "broken": lambda *_: np.empty(-1),
        "slow": lambda *_: contenders.Contender(lambda: runs.append(1) or right.run()),
    }
    monkeypatch.setattr(contenders, "PEERS", peers)
    monkeypatch.setattr(contenders, "ours", lambda *_: right)
    monkeypatch.setattr(fused, "_SLOW", 0)
    record = fused.measure(case, "cpu", 3)
    assert "ValueError" in record["absent"]["broken"] and len(runs) == 1
    assert [len(record["seconds"][name]) for name in ("fused", "slow")] == [3, 1]
    assert "before any peer" in capsys.readouterr().out


@pytest.mark.skipif(driver.probe().count > 0, reason="there is a GPU")
def test_with_no_gpu_it_says_so(tmp_path, capsys):
    assert hardware.main(["--output", str(tmp_path / "out")]) == 1
    assert "There is no GPU" in capsys.readouterr().err and not any(tmp_path.iterdir())
