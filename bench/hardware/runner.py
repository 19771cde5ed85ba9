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

_LINES = 150  # of a part's output, in the report
_POLL_SECONDS = 0.1
_TIMED_OUT = "timed out"


class _Process:
    """A part that has been started, with all that it starts in turn."""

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
                self._absence = f"not run: {part.command[0]}: {error.strerror}"

    def result(self, deadline: float) -> str | None:
        """None while it should go on."""
        if self._child is None:
            return self._absence
        if (code := self._child.poll()) is not None:
            return f"FAILED with status {code}" if code else "passed"
        now = time.monotonic()
        if (nbytes := self.log.stat().st_size) != self._printed_bytes:
            self._printed_bytes, self._printed_at = nbytes, now
        if now - self._printed_at > HANG_SECONDS:
            return f"HUNG: no output for {HANG_SECONDS} s"
        return _TIMED_OUT if now > deadline else None

    def stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # The driver can hold a process back.
                child.wait(5)


class Record:
    """`report.md` is for people, and `report.json` beside it has the same for programs."""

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
        return [part for part in self.parts if part.name not in self.done]

    @property
    def failed(self) -> list[str]:
        return [name for name, found in self.done.items() if found["result"] != "passed"]

    def run(self, parts: Sequence[Part], seconds: float) -> None:
        """A part that this call's time cuts short is left for the next, unless it came first."""
        deadline = time.monotonic() + seconds
        for stage in self._stages:
            if wanted := [part for part in stage.parts if part in parts]:
                is_first, limit = parts[0] in wanted, time.monotonic() + stage.seconds
                if time.monotonic() >= deadline and not is_first:
                    return
                self._run_together(wanted, min(limit, deadline), is_first or limit <= deadline)

    def _run_together(self, parts: Sequence[Part], deadline: float, final: bool) -> None:
        """Unless the deadline is `final`, a part that it stops is not recorded."""
        with ExitStack() as stack:
            running = []
            for part in parts:
                running.append(process := _Process(part, self.folder / f"{part.name}.log"))
                stack.callback(process.stop)
            while running:
                time.sleep(_POLL_SECONDS)
                for process in list(running):
                    if result := process.result(deadline):
                        process.stop()
                        running.remove(process)
                        if final or result != _TIMED_OUT:
                            self._record(process, result)

    def _record(self, process: _Process, result: str) -> None:
        part, text = process.part, process.log.read_text("utf-8", "replace")
        output = text.replace(f"{ROOT}/", "").replace(sys.prefix, "PYTHON").splitlines()
        kept = _LINES if part.shown or result != "passed" else 1
        self.done[part.name] = {
            "result": result,
            "seconds": round(time.monotonic() - process.began),
            "commit": self.about["commit"],
            "output": output[-kept:],
        }
        print(f"{part.name}: {result}", flush=True)
        self._save()

    def _save(self) -> None:
        common.save_json(self.folder / "report.json", {**self.about, "parts": self.done})
        rows, sections = [], []
        for part in self.parts:
            found = self.done.get(part.name, {"result": "not yet run", "output": []})
            short = len(found["output"]) == 1
            cells = (found.get(key, "") for key in ("result", "seconds", "commit"))
            rows.append([part.name, *cells, found["output"][0] if short else ""])
            if found["output"] and not short:
                sections.append("\n".join([f"## {part.name}\n", "````", *found["output"], "````"]))
        facts = "\n".join(f"- {key}: {value}" for key, value in self.about.items())
        overview = table(("part", "result", "seconds", "commit", "last line"), rows)
        text = [f"# A run on {self.about['card']}", facts, f"```\n{overview}\n```", *sections]
        common.save_text(self.folder / "report.md", "\n\n".join(text) + "\n")
