"""Runs parts one by one, past any failure, and keeps a record from which a later call resumes."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ortgpu_helpers.tables import table

from .. import common
from .parts import ROOT, Part

LONGEST = 8 * 60  # seconds for one part
_LINES = 150  # of a part's output, in the report


def _run(part: Part, seconds: float, log: Path) -> str:
    with log.open("wb") as out:
        try:
            child = subprocess.Popen(
                part.command, cwd=ROOT, stdout=out, stderr=out, start_new_session=True
            )
        except OSError as error:
            return f"not run: {part.command[0]}: {error.strerror}"
        try:
            code = child.wait(seconds)
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
    return "passed" if code in part.fine else f"FAILED with status {code}"


class Record:
    """`report.md` is for people, and `report.json` beside it has the same for programs."""

    def __init__(self, folder: Path, about: Mapping[str, Any], parts: Sequence[Part]) -> None:
        self.folder, self.about, self.parts = folder, about, parts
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
        for part in parts:
            began, log = time.monotonic(), self.folder / f"{part.name}.log"
            allowed = min(LONGEST, deadline - began)
            result = _run(part, allowed, log)
            if result == "timed out" and allowed < LONGEST and part is not parts[0]:
                return
            output = log.read_text("utf-8", "replace").replace(f"{ROOT}/", "").splitlines()
            kept = _LINES if part.shown or result != "passed" else 1
            self.done[part.name] = {
                "result": result,
                "seconds": round(time.monotonic() - began),
                "commit": self.about["commit"],
                "output": [line.replace(sys.prefix, "PYTHON") for line in output[-kept:]],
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
