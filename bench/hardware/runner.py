"""Runs stages one by one, past any failure, and keeps a record from which a later call resumes."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ortgpu_helpers.tables import table

from .. import common
from .parts import HANG_SECONDS, ROOT, Part, Stage

_REPORTED_LINES = 150  # the most of one part's output that goes into the report
_KILL_WAIT_SECONDS = 5  # The driver can keep a killed process alive, so the wait for it is bounded.
_POLL_SECONDS = 0.1
_TIMED_OUT = "timed out"


class _Process:
    """A part that has been started, together with the processes that it starts."""

    def __init__(self, part: Part, log: Path) -> None:
        self.part, self.log, self.began = part, log, time.monotonic()
        self._printed_bytes, self._printed_at = 0, self.began
        self._child: subprocess.Popen[bytes] | None = None
        with log.open("wb") as out:
            try:
                self._child = subprocess.Popen(
                    part.command,
                    cwd=ROOT,
                    env=os.environ | {"PYTHONUNBUFFERED": "1"},
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=out,
                    start_new_session=True,
                )
            except OSError as error:
                self._start_failure = f"not run: {part.command[0]}: {error.strerror}"

    def result(self, deadline: float) -> str | None:
        """Return the words for how the part has ended, or None if it should go on."""
        if self._child is None:
            return self._start_failure
        if (code := self._child.poll()) is not None:
            return f"FAILED with status {code}" if code else "passed"
        now = time.monotonic()
        if (nbytes := self.log.stat().st_size) != self._printed_bytes:
            self._printed_bytes, self._printed_at = nbytes, now
        if now - self._printed_at > HANG_SECONDS:
            return f"HUNG: no output for {HANG_SECONDS} s"
        return _TIMED_OUT if now > deadline else None

    def stop(self) -> None:
        """Kill the part's process group. It is safe to call this twice."""
        child, self._child = self._child, None
        if child is not None:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                child.wait(_KILL_WAIT_SECONDS)


class Record:
    """Runs parts, and saves their results after each one.

    `report.md` is for people. `report.json` has the same, and is read back to resume.
    """

    def __init__(self, folder: Path, about: Mapping[str, Any], stages: Sequence[Stage]) -> None:
        self.folder, self.about, self._stages = folder, about, stages
        self.parts = [part for stage in stages for part in stage.parts]
        self.done: dict[str, dict[str, Any]] = {}
        if (saved := folder / "report.json").exists():
            earlier = json.loads(saved.read_text(encoding="utf-8"))
            if earlier["card"] != about["card"]:
                raise ValueError(
                    f"{folder} has results of {earlier['card']}. Pass another --output"
                )
            self.done = earlier["parts"]
        self._save()

    @property
    def left(self) -> list[Part]:
        """The parts that have not run yet."""
        return [part for part in self.parts if part.name not in self.done]

    @property
    def failed(self) -> list[str]:
        """The names of the parts that have run, and did not pass."""
        return [name for name, entry in self.done.items() if entry["result"] != "passed"]

    def run(self, parts: Sequence[Part], seconds: float) -> None:
        """Run these parts, in the order of their stages, for at most so many seconds.

        A part that runs out of those seconds is left for the next call. But if it was the first,
        it is recorded as timed out, so that repeated calls always make progress.
        """
        deadline = time.monotonic() + seconds
        for stage in self._stages:
            chosen = [part for part in stage.parts if part in parts]
            if not chosen:
                continue
            is_first = parts[0] in chosen
            if time.monotonic() >= deadline and not is_first:
                return
            stage_deadline = time.monotonic() + stage.seconds
            records_timeouts = is_first or stage_deadline <= deadline
            self._run_together(chosen, min(stage_deadline, deadline), records_timeouts)

    def _run_together(self, parts: Sequence[Part], deadline: float, records_timeouts: bool) -> None:
        """Start the parts at once, and record each as it ends."""
        with ExitStack() as stack:
            running = []
            for part in parts:
                process = _Process(part, self.folder / f"{part.name}.log")
                running.append(process)
                stack.callback(process.stop)
            while running:
                time.sleep(_POLL_SECONDS)
                for process in list(running):
                    if result := process.result(deadline):
                        process.stop()
                        running.remove(process)
                        if records_timeouts or result != _TIMED_OUT:
                            self._record(process, result)

    def _record(self, process: _Process, result: str) -> None:
        """Save a part's result, with the end of its output and without this machine's paths."""
        part, text = process.part, process.log.read_text("utf-8", "replace")
        output = text.replace(f"{ROOT}/", "").replace(sys.prefix, "PYTHON").splitlines()
        lines = _REPORTED_LINES if part.shown or result != "passed" else 1
        self.done[part.name] = {
            "result": result,
            "seconds": round(time.monotonic() - process.began),
            "commit": self.about["commit"],
            "output": output[-lines:],
        }
        print(f"{part.name}: {result}", flush=True)
        self._save()

    def _save(self) -> None:
        """Write both reports. Output of one line goes into the table, and more into a section."""
        common.save_json(self.folder / "report.json", {**self.about, "parts": self.done})
        rows, sections = [], []
        for part in self.parts:
            entry = self.done.get(part.name, {"result": "not yet run", "output": []})
            output = entry["output"]
            cells = (entry.get(key, "") for key in ("result", "seconds", "commit"))
            rows.append([part.name, *cells, output[0] if len(output) == 1 else ""])
            if len(output) > 1:
                sections.append("\n".join([f"## {part.name}\n", "````", *output, "````"]))
        facts = "\n".join(f"- {key}: {value}" for key, value in self.about.items())
        overview = table(("part", "result", "seconds", "commit", "last line"), rows)
        text = [f"# A run on {self.about['card']}", facts, f"```\n{overview}\n```", *sections]
        common.save_text(self.folder / "report.md", "\n\n".join(text) + "\n")
