"""What the rewrites tell their caller."""

from dataclasses import dataclass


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
