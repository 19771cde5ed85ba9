"""Keeps what is written away from what is read."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path


class OverwriteError(ValueError):
    """An output names an input."""


def same_file(path: Path, among: Iterable[Path]) -> Path | None:
    """The one that is this file, by whatever name or link."""
    existing = filter(os.path.exists, among) if path.exists() else ()
    return next(filter(path.samefile, existing), None)


def refuse_overwrite(outputs: Iterable[Path], inputs: Collection[Path]) -> None:
    for output in outputs:
        if found := same_file(output, inputs):
            raise OverwriteError(f"Cannot write {str(output)!r}: it is the input {str(found)!r}.")
