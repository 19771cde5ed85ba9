"""Takes the paths that a command reads and writes, and keeps outputs from replacing inputs."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path


class OverwriteError(ValueError):
    """An output names an input."""


def same_file(path: Path, among: Iterable[Path]) -> Path | None:
    """Return the path that leads to the same file, by whatever name or link, or None."""
    if not path.exists():
        return None
    return next(filter(path.samefile, filter(os.path.exists, among)), None)


def refuse_overwrite(outputs: Iterable[Path], inputs: Collection[Path]) -> None:
    """Raise `OverwriteError` if any output is one of the inputs."""
    for output in outputs:
        if victim := same_file(output, inputs):
            raise OverwriteError(f"Cannot write {str(output)!r}: it is the input {str(victim)!r}.")
