"""Takes rows of cells, and gives a plain-text table for reports and the command."""

import io
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

Rows = Sequence[Sequence[object]]

_NO_WRAPPING = 10_000  # Columns, which is more than any row needs.
_RULE_WIDTH = 100  # Columns of the rule under the header, which one long cell should not stretch.


def printable(text: object) -> str:
    """Escape control characters. Names come from models, and must not steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def table(header: Sequence[str], rows: Rows) -> str:
    """Return the table with each row on one line, so that it can be searched and copied."""
    layout = Table(*map(Column, header), box=box.ASCII2, show_edge=False, pad_edge=False)
    for row in rows:
        layout.add_row(*(Text(printable(cell)) for cell in row))
    out = io.StringIO()
    Console(file=out, width=_NO_WRAPPING, color_system=None, force_jupyter=False).print(layout)
    lines = [line.rstrip() for line in out.getvalue().splitlines()]
    lines[1] = lines[1][: max(_RULE_WIDTH, len(lines[0]))]
    return "\n".join(lines)
