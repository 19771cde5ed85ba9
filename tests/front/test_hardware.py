"""The command for a first run on a GPU."""

import sys

import pytest

from bench.hardware import __main__ as hardware
from bench.hardware import parts, runner
from bench.hardware.parts import Part
from ortgpu_helpers.device import driver

ABOUT = {"card": "a card", "commit": "abc"}


def python(name, code):
    return Part(name, (sys.executable, "-S", "-c", code))


def test_it_goes_on_past_every_kind_of_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "LONGEST", 3)
    listed = [
        python("raises", "print('before'); 1 / 0"),
        python("crashes", "import os; os.kill(os.getpid(), 9)"),
        python("hangs", "import time; time.sleep(600)"),
        Part("absent", ("no-such-program",)),
        python("fine", "print('all is well')"),
    ]
    record = runner.Record(tmp_path, ABOUT, listed)
    record.run(listed, 1000)
    assert record.failed == ["raises", "crashes", "hangs", "absent"]
    report = (tmp_path / "report.md").read_text()
    assert all(words in report for words in ("ZeroDivisionError", "timed out", "all is well"))


def test_it_resumes_with_the_part_that_time_cut_short(tmp_path):
    listed = [python("first", ""), python("long", "import time; time.sleep(600)"), python("z", "")]
    runner.Record(tmp_path, ABOUT, listed).run(listed, 2)
    assert runner.Record(tmp_path, ABOUT, listed).left == listed[1:]
    with pytest.raises(ValueError, match="results of a card"):
        runner.Record(tmp_path, ABOUT | {"card": "another"}, listed)


def test_every_file_that_a_part_names_exists(tmp_path):
    words = {word for part in parts.parts(tmp_path, guest=True) for word in part.command}
    files = [word for word in words if word.startswith("tests/")]
    assert files and [name for name in files if not (parts.ROOT / name).exists()] == []


@pytest.mark.skipif(driver.probe().count > 0, reason="there is a GPU")
def test_with_no_gpu_it_says_so(tmp_path, capsys):
    assert hardware.main(["--output", str(tmp_path / "out")]) == 1
    assert "There is no GPU" in capsys.readouterr().err and not any(tmp_path.iterdir())
