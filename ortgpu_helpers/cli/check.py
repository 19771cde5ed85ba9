"""`check`: takes folders in ONNX's test layout, and prints whether each model gives its outputs.

A data set with `refuse.txt` in place of outputs must end in an error.
"""

from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path

from ..session import InferenceSession
from ..session.report import Report
from ..tables import printable
from . import files
from .compare import difference
from .output import busy, describe, show
from .run import open_session, run_settled


@dataclass
class _Result:
    """The verdict on one model, over all its data sets."""

    folder: str
    passed: bool = False
    problems: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)  # expected ones
    report: Report | None = None

    def __str__(self) -> str:
        line = f"{'ok  ' if self.passed else 'FAIL'} {printable(self.folder)}"
        if self.report:
            paths = (f"{n.path} ({n.scope})" if n.scope else n.path for n in self.report.nodes)
            calls = (f"{key}={self.report.counts[key]}" for key in ("concat_output", "transpose"))
            line += f"  [{self.report.device}] {', '.join(paths) or 'no loops'}  {' '.join(calls)}"
        lines = [line]
        if self.report and self.report.untouched:
            lines.append(f"ONNX Runtime had it untouched: {printable(self.report.untouched)}")
        lines += self.problems
        lines += [f"refused, as expected: {text}" for text in self.refusals]
        return "\n     ".join(lines)


def _model_folders(given: Path) -> list[Path]:
    """Return this folder if it holds a model, or else those in it that do."""
    if not given.is_dir():
        raise NotADirectoryError(f"{str(given)!r} is not a folder")
    if (given / "model.onnx").exists():
        return [given]
    if folders := sorted(model.parent for model in given.glob("*/model.onnx")):
        return folders
    raise FileNotFoundError(f"neither {str(given)!r} nor a folder in it holds a model.onnx")


def _check_set(args: Namespace, session: InferenceSession, data: Path, result: _Result) -> str:
    """Run one data set, and return what is wrong with the outcome, or ""."""
    feeds = files.read_inputs(session, [str(data)])
    must_refuse = (data / "refuse.txt").exists()
    try:
        with busy(f"Running {data}"):
            got = run_settled(session, feeds)
    except Exception as error:
        if not must_refuse:
            raise
        result.refusals.append(describe(error))
        return ""
    if must_refuse:
        return "it should have been refused"
    metas, paths = session.get_outputs(), files.numbered(data, "output")
    if len(paths) != len(metas):
        return f"the model has {len(metas)} outputs, but there are {len(paths)} output files"
    wanted = [files.read_pb(path, meta.type) for path, meta in zip(paths, metas, strict=True)]
    return difference([meta.name for meta in metas], got, wanted, args.rtol, args.atol)


def _check(args: Namespace, folder: Path) -> _Result:
    """Run every data set of one model. Errors become part of the verdict, unless debugging."""
    result = _Result(str(folder))
    try:
        sets = files.numbered(folder, "test_data_set")
        if not sets:
            raise FileNotFoundError("there is no test_data_set_N folder")
        session = open_session(args, folder / "model.onnx", exact=True)
    except Exception as error:
        if args.debug:
            raise
        result.problems.append(describe(error))
        return result
    for data in sets:
        try:
            problem = _check_set(args, session, data, result)
        except Exception as error:
            if args.debug:
                raise
            problem = describe(error)
        if problem:
            result.problems.append(f"{data.name}: {problem}")
    result.passed, result.report = not result.problems, session.report()
    return result


def main(args: Namespace) -> int:
    results = []
    for folder in [folder for given in args.folders for folder in _model_folders(given)]:
        results.append(_check(args, folder))
        if not args.json:
            print(results[-1], flush=True)
    failed = sum(not result.passed for result in results)
    totals = {"passed": len(results) - failed, "failed": failed}
    show(args, {"models": results, **totals}, "{passed} passed, {failed} failed".format(**totals))
    return 1 if failed else 0
