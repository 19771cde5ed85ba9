"""Plain-text tables."""

import io
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

Rows = Sequence[Sequence[object]]


def printable(text: object) -> str:
    """Names come from models, and must not steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def table(header: Sequence[str], rows: Rows) -> str:
    """Each row stays on one line, so that it can be searched and copied."""
    made = Table(*map(Column, header), box=box.ASCII2, show_edge=False, pad_edge=False)
    for row in rows:
        made.add_row(*(Text(printable(cell)) for cell in row))
    out = io.StringIO()
    Console(file=out, width=10_000, color_system=None, force_jupyter=False).print(made)
    lines = [line.rstrip() for line in out.getvalue().splitlines()]
    lines[1] = lines[1][: max(100, len(lines[0]))]
    return "\n".join(lines)
