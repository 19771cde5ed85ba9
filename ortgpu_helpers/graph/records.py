"""Defines how the `graph` package reports to its caller.

Each rewrite and repair gives a `Rewrite` record for a loop that it changes, or declines to change.
Loading and saving raise `ModelError` for a model that they cannot handle.
"""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Rewrite:
    """Describes one change to a Loop or Scan, or one that was considered and not made."""

    node: str
    """The name of the Loop or Scan."""
    rule: str
    """The name of the rewrite or repair."""
    made: bool
    """Whether the model was changed."""
    detail: str
    """A phrase for the user that says what was changed, or why the rule did not apply."""


class ModelError(ValueError):
    """The model is damaged, lacks some of its data, or exceeds a limit such as protobuf's size."""


class _Named(Protocol):
    """Stands for a node, so that this module need not import onnx-ir."""

    @property
    def name(self) -> str | None: ...


def note(node: _Named, rule: str, detail: str, *, made: bool = True) -> Rewrite:
    """Return a record that `rule` changed this node or, with `made=False`, left it alone."""
    return Rewrite(node.name or "", rule, made, detail)


def count(number: int, noun: str) -> str:
    """Return a number with its noun, such as "1 node" or "2 nodes"."""
    if number == 1:
        return f"1 {noun}"
    return f"{number} {noun}s"
