"""The evaluator's hypothesis about one loop-carried value, and the join of two facts.

`fixed_point` guesses a hypothesis from one pass over the body, and checks it with the next. Besides
an invariant, there are two kinds of state whose value in iteration `i` has a closed form:

    k2 = k + 2                      an induction variable: k is k0 + 2*i
    s2 = Concat(s, row, axis=0)     a growing tensor: s has len(s0) + i rows
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int, Shape
from .. import facts
from ..facts import RAGGED, Fact
from . import overflow
from .scopes import Scopes


@dataclass
class StateFacts:
    """What the evaluator takes to be true of one state in every iteration."""

    scopes: Scopes
    body: ir.Graph
    initial: Fact
    assumed: Fact
    """The type and shape with which the state is taken to enter an iteration."""
    step: Int | None
    """What each iteration adds to the state's value. It is 0 if the state is invariant."""
    has_fixed_shape: bool
    """Whether the loop fails unless the state keeps its initial shape, as a Scan does."""
    growth: tuple[int, Int] | None = None
    """The axis along which the state grows, and what each iteration adds to its size."""

    def _varies(self, x: Int) -> bool:
        return self.scopes.varies(x, self.body)

    def _in_state_type(self, x: Int) -> Int | None:
        """Return `x` as the state's element type stores it, or None if that is unknown."""
        dtype = self.initial.dtype
        if dtype is None:
            return None
        if dtype.is_integer():
            return self.scopes.wrap(x, dtype)
        return x if overflow.fits(x, dtype) else None

    def after(self, count: Int, base: Fact) -> Fact:
        """Return the state's fact after `count` iterations.

        `base` supplies the type and the sizes that no closed form gives.
        """
        initial = self.initial
        if self.step == 0:
            return initial
        if self.step is not None and initial.scalar is not None:
            value = self._in_state_type(initial.scalar + self.step * count)
            return facts.of_values(initial.dtype, initial.shape or (), [value])
        if self.has_fixed_shape:
            base = initial
        shape = base.shape
        if self.growth and shape and initial.shape:
            axis, increment = self.growth
            shape = (*shape[:axis], initial.shape[axis] + increment * count, *shape[axis + 1 :])
        return Fact(base.dtype, shape, sequence=base.sequence, rank_varies=base.rank_varies)

    def guess(self, current: Fact, returned: Fact) -> bool:
        """Guess from the first iteration that the state counts or grows. Return whether it may."""
        if self.step is not None or current.shape is None or returned.shape is None:
            return False
        if current.shape == returned.shape:
            self._guess_step(current, returned)
            return self.step is not None
        if self.has_fixed_shape:
            return False
        self._guess_growth(current, current.shape, returned.shape)
        return self.growth is not None

    def _guess_step(self, current: Fact, returned: Fact) -> None:
        """Set `step` if one iteration adds an invariant amount to a single number."""
        if current.scalar is None or returned.scalar is None:
            return
        bits = current.dtype.bitwidth if current.dtype else 64
        step = self.scopes.unwrap(returned.scalar - current.scalar, bits)
        if step != 0 and not self._varies(step) and self.initial.scalar is not None:
            self.step = step

    def _guess_growth(self, current: Fact, old: Shape, new: Shape) -> None:
        """Set `growth` if one iteration adds an invariant amount to the size of one axis."""
        if current.sequence and old[0] == 0:  # An empty sequence takes the shape of its pieces.
            old = (0, *(RAGGED if self._varies(size) else size for size in new[1:]))
            self.assumed = Fact(current.dtype, old, sequence=True)
        if len(old) != len(new):
            return
        changed_axes = [axis for axis in range(len(old)) if old[axis] != new[axis]]
        if len(changed_axes) == 1 or (changed_axes and current.sequence):
            axis = changed_axes[0]
            increment = new[axis] - old[axis]
            if not self._varies(increment) and sym.le(0, increment):
                self.growth = axis, increment

    def check(self, current: Fact, returned: Fact) -> bool:
        """Return whether the hypothesis holds for the next iteration, and drop a guess that fails.

        `current` is what the body was given under the hypothesis, and `returned` is what it gave.
        """
        if self.step == 0 or current.shape is None:
            return True
        if self.step is not None:
            if self._advances_by(self.step, current, returned):
                return True
            self.step = None
            return False
        if self.has_fixed_shape:
            return True
        if returned.shape is None or len(current.shape) != len(returned.shape):
            self.growth = None
            return False
        if self.growth:
            axis, increment = self.growth
            if returned.shape[axis] != current.shape[axis] + increment:
                self.growth = None
                return False
        sizes = zip(current.shape, returned.shape, strict=True)
        return all(old in (new, RAGGED) or self._varies(old) for old, new in sizes)

    def _advances_by(self, step: Int, current: Fact, returned: Fact) -> bool:
        """Return whether `returned` is proved to be `current + step`, in the state's type."""
        if current.scalar is None:
            return False
        expected = self._in_state_type(current.scalar + step)
        if expected is None:
            return False
        return returned.shape == current.shape and returned.scalar == expected

    def give_up(self) -> None:
        """Keep only the claims that need no check: the type, and whether the state is invariant."""
        self.assumed = Fact(self.initial.dtype, sequence=self.initial.sequence)
        self.growth = None
        if self.step != 0:
            self.step = None


def join(a: Fact, b: Fact, either: Callable[[Int, Int], Int]) -> Fact:
    """Return what is true of a value that has either the fact `a` or the fact `b`.

    Where two sizes differ, `either` is called with them and gives the symbol to use.
    """
    if a is b:
        return a
    dtype, a_shape, b_shape = a.dtype or b.dtype, a.shape, b.shape
    if a_shape is None or b_shape is None:
        return Fact(
            dtype, sequence=a.sequence or b.sequence, rank_varies=a.rank_varies or b.rank_varies
        )
    if a.sequence and 0 in (a_shape[0], b_shape[0]):  # An empty sequence agrees with any pieces.
        piece: Shape = b_shape[1:] if a_shape[0] == 0 else a_shape[1:]
        a_shape, b_shape = (a_shape[0], *piece), (b_shape[0], *piece)
    if len(a_shape) != len(b_shape):
        return Fact(dtype, sequence=a.sequence, rank_varies=True)
    sizes: list[Int] = []
    for axis, (a_size, b_size) in enumerate(zip(a_shape, b_shape, strict=True)):
        if a_size == b_size:
            sizes.append(a_size)
        elif a.sequence and axis > 0:
            sizes.append(RAGGED)
        else:
            sizes.append(either(a_size, b_size))
    if a_shape != b_shape or a.formula is None or b.formula is None:
        return Fact(dtype, tuple(sizes), sequence=a.sequence)

    def common_element(index: Shape) -> Int | None:
        element = a.at(index)
        return element if element == b.at(index) else None

    return facts.of_formula(dtype, tuple(sizes), common_element, (a, b))
