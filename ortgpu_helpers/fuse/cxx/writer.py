"""Collects lines of C++, and indents them by the braces that are open.

with writer.braces("for (int i = 0; i < 4; ++i)"), writer.only_if("i < n"):
    writer.line("y[i] = x[i];")
"""

from collections.abc import Iterator
from contextlib import contextmanager

from . import strip_parens


class Writer:
    """Source text that is being written. `lines` holds the result."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._indent = ""

    def line(self, text: str) -> None:
        """Add a line at the current depth. A preprocessor directive is not indented."""
        self.lines.append(text if text.startswith("#") else self._indent + text)

    @contextmanager
    def braces(self, head: str = "", unroll: int | None = None) -> Iterator[None]:
        """Put the lines that are written inside the `with` between `head {` and `}`.

        If the head is a loop, `unroll` asks to unroll it that many times, or completely for 0.
        """
        if unroll is not None:
            self.line(f"#pragma unroll {unroll or ''}".rstrip())
        self.line(f"{head} {{".lstrip())
        self._indent += "  "
        yield
        self._indent = self._indent[:-2]
        self.line("}")

    @contextmanager
    def only_if(self, *conditions: str) -> Iterator[None]:
        """Put the lines that are written inside the `with` under an `if`, if one is needed."""
        tests = [condition for condition in conditions if condition != "true"]
        if not tests:
            yield
            return
        with self.braces(f"if ({strip_parens(' && '.join(tests))})"):
            yield
