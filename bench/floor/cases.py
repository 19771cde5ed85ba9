"""What the benchmark knows about a loop: how to build it, feed it and check its results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

Feeds = dict[str, Any]
Sizes = Mapping[str, int]
Outputs = Sequence[Any]

# Errors are shares of an output's largest magnitude.
ROUNDING_ERROR = 2e-3  # Sums in another order, over thousands of steps.
COARSE_ERROR = 5e-2  # Values that are rounded to 8 or 16 bits may round the other way.
_MIN_EQUAL_INTEGERS = 0.99  # A share, since rounding flips a few near ties of ArgMax and TopK.


def close(actual: Outputs, expected: Outputs, error: float = ROUNDING_ERROR) -> bool:
    """Return whether the outputs have the same types and shapes, and nearly the same values."""
    if [(x.dtype, x.shape) for x in actual] != [(x.dtype, x.shape) for x in expected]:
        return False
    for ours, theirs in zip(actual, expected, strict=True):
        if theirs.size == 0:
            continue
        if theirs.dtype.kind == "f":
            if not np.allclose(ours, theirs, rtol=0, atol=error * np.abs(theirs).max()):
                return False
        elif np.mean(ours == theirs) < _MIN_EQUAL_INTEGERS:
            return False
    return True


@dataclass(frozen=True)
class Case:
    """A model with its inputs."""

    model: onnx.ModelProto
    feeds_for: Callable[[Sizes], Feeds]
    sizes: Sizes = field(default_factory=dict)
    """The usual value of each size that a request may choose."""
    agrees: Callable[[Outputs, Outputs], bool] = close
    """Takes our outputs, then stock ORT's."""

    def feeds(self) -> Feeds:
        """Return inputs of the usual sizes."""
        return self.feeds_for(self.sizes)

    def random_sizes(self, count: int) -> list[Sizes]:
        """Return the sizes of `count` requests, each log-uniform from 1 to its usual value."""
        random = np.random.default_rng(0)
        return [
            {name: int((size + 1) ** random.random()) for name, size in self.sizes.items()}
            for _ in range(count)
        ]


@dataclass(frozen=True)
class Loop:
    """An entry of the benchmark's list."""

    name: str
    build: Callable[[bool], Case]
    """Takes whether the sizes are to be tiny."""
    parts: tuple[str, ...] = ("settled",)
    """The parts of the benchmark that measure this loop when no words pick the loops."""

    def also(self, *parts: str) -> "Loop":
        """Return the same loop, measured by these parts too."""
        return Loop(self.name, self.build, self.parts + parts)
