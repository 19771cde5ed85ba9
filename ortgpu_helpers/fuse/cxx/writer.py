"""Lines of C++, indented."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from . import strip_parens


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._indent = ""

    def line(self, text: str) -> None:
        self.lines.append(text if text.startswith("#") else self._indent + text)

    @contextmanager
    def braces(self, head: str = "", unroll: int | None = None) -> Iterator[None]:
        """With `unroll`, the head is a loop to unroll that many times, or wholly for 0."""
        if unroll is not None:
            self.line(f"#pragma unroll {unroll or ''}".rstrip())
        self.line(f"{head} {{".lstrip())
        self._indent += "  "
        yield
        self._indent = self._indent[:-2]
        self.line("}")

    @contextmanager
    def only_if(self, *conditions: str) -> Iterator[None]:
        with ExitStack() as stack:
            if given := [condition for condition in conditions if condition != "true"]:
                stack.enter_context(self.braces(f"if ({strip_parens(' && '.join(given))})"))
            yield
