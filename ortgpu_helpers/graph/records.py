"""The records and the error through which loading, rewriting and repairing report to a caller."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Rewrite:
    """One change to a Loop or Scan, or one that was considered and not made."""

    node: str
    """The name of the Loop or Scan."""
    rule: str
    """The name of the rewrite or repair."""
    made: bool
    """Whether the model was changed."""
    detail: str
    """What was done, or why nothing was."""


class ModelError(ValueError):
    """The model is damaged, incomplete or past a limit."""


class _Named(Protocol):
    """Anything that has a name, such as a node."""

    @property
    def name(self) -> str | None: ...


def note(node: _Named, rule: str, detail: str, *, made: bool = True) -> Rewrite:
    """Return a record that `rule` changed this node or, with `made=False`, left it alone."""
    return Rewrite(node.name or "", rule, made, detail)


def count(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 node" or "2 nodes"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"
