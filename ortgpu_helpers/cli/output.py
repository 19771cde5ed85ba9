"""What the commands print: text or JSON on standard output, progress on standard error."""

import json
from argparse import Namespace
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.status import Status
from rich.text import Text

from ..graph.records import Rewrite
from ..tables import printable, table


def show(args: Namespace, data: object, text: str) -> None:
    """Print a command's result: `data` under `--json`, and otherwise `text`."""
    print(json.dumps(data, indent=2, default=asdict) if args.json else text)


def describe(error: BaseException) -> str:
    """Return an error's message in a form that is safe to print."""
    text = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.filename:
        text = f"{str(error.filename)!r}: {error.strerror}"
    return "\n".join(map(printable, text.strip().splitlines()))


def busy(doing: str) -> AbstractContextManager[Any]:
    """Show a spinner during a block, if standard error is a terminal."""
    return Status(Text(printable(doing)), console=Console(stderr=True))


def rewrites_table(rewrites: Sequence[Rewrite]) -> str:
    rows = [(r.node, r.rule, "made" if r.made else "not made", r.detail) for r in rewrites]
    return table(("node", "rewrite", "outcome", "detail"), rows) if rows else "No rewrite applies."
