"""The `Report` of a session: what ran where and why, as fields, as text and as HTML."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..graph.records import Rewrite
from ..ort.state import Outcome
from ..tables import Rows, printable, table


def _path_of(node: Outcome) -> str:
    return f"{node.path} (pending)" if node.pending else node.path


@dataclass(frozen=True, repr=False)
class Report:
    """A snapshot of a session."""

    device: str
    mode: str
    device_reason: str
    providers: list[str]
    nodes: list[Outcome]  # each Loop and Scan
    rewrites: list[Rewrite]  # those made for speed
    skipped: list[Rewrite]  # those considered and not made
    repairs: list[Rewrite]  # those made because ORT would get the loop wrong
    counts: dict[str, int]
    untouched: str = ""  # why ORT got the model as it was given, although it has loops

    def _heading(self) -> list[str]:
        lines = [
            f"Device: {self.device}, in {self.mode} mode ({self.device_reason})",
            f"Providers: {', '.join(self.providers)}",
        ]
        if self.untouched:
            lines.append(f"Untouched: {printable(self.untouched)}")
        return lines

    def _tables(self) -> Iterator[tuple[Sequence[str], Rows]]:
        """Yield the header and the rows of each table."""
        rows = [(n.name, n.op_type, _path_of(n), n.scope or "", n.reason) for n in self.nodes]
        yield ("node", "op", "path", "scope", "reason"), rows or [("no Loop or Scan",)]
        times = [(n.name, way, f"{1e3 * t:.3g}") for n in self.nodes for way, t in n.times.items()]
        if times:
            yield ("node", "way", "measured ms"), times
        if changes := self.rewrites + self.repairs:
            yield ("node", "rewrite", "detail"), [(r.node, r.rule, r.detail) for r in changes]
        yield list(self.counts), [list(self.counts.values())]

    def __repr__(self) -> str:
        return "\n\n".join(["\n".join(self._heading()), *(table(*t) for t in self._tables())])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[object]) -> str:
            style = 'style="text-align:left"'
            inner = "".join(f"<{tag} {style}>{html.escape(str(cell))}</{tag}>" for cell in cells)
            return f"<tr>{inner}</tr>"

        heading = "<br>".join(map(html.escape, self._heading()))
        return f"<p>{heading}</p>" + "".join(
            f"<table>{row('th', header)}{''.join(row('td', r) for r in rows)}</table>"
            for header, rows in self._tables()
        )
