"""What the rewrites tell their caller."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Rewrite:
    """One change to a Loop or Scan, or one that was considered and not made."""

    node: str
    """The name of the Loop or Scan."""
    rule: str
    made: bool
    detail: str
    """What was done, or why not."""


class ModelError(ValueError):
    """The model is damaged, incomplete or past a limit."""


class _Named(Protocol):
    @property
    def name(self) -> str | None: ...


def note(node: _Named, rule: str, detail: str, *, made: bool = True) -> Rewrite:
    """A record about this node."""
    return Rewrite(node.name or "", rule, made, detail)


def count(number: int, noun: str) -> str:
    """`1 node`, `2 nodes`."""
    return f"{number} {noun}{'' if number == 1 else 's'}"
