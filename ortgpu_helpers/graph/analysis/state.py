"""What the evaluator takes a loop's state to be: guessed from one pass, and checked by the next."""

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
    """One value that a body carries."""

    scopes: Scopes
    body: ir.Graph
    initial: Fact
    form: Fact
    """Its type and shape."""
    step: Int | None
    """What each iteration adds to its value: 0 if it passes through unchanged."""
    rigid: bool
    """Whether its shape is its first, or the loop fails. That is so in a Scan."""
    growth: tuple[int, Int] | None = None
    """An axis, and what each iteration adds to its size."""

    def _varies(self, x: Int) -> bool:
        return self.scopes.varies(x, self.body)

    def _held(self, x: Int) -> Int | None:
        """What the state's type makes of `x`."""
        dtype = self.initial.dtype
        if dtype is not None and dtype.is_integer():
            return self.scopes.wrap(x, dtype)
        return x if dtype is not None and overflow.fits(x, dtype) else None

    def after(self, count: Int, form: Fact) -> Fact:
        """The state after `count` iterations, if it has this form then."""
        first = self.initial
        if self.step == 0:
            return first
        if self.step is not None and first.scalar is not None:
            value = self._held(first.scalar + self.step * count)
            return facts.of_values(first.dtype, first.shape or (), [value])
        form = first if self.rigid else form
        shape = form.shape
        if self.growth and shape and first.shape:
            axis, step = self.growth
            shape = (*shape[:axis], first.shape[axis] + step * count, *shape[axis + 1 :])
        return Fact(form.dtype, shape, sequence=form.sequence, unsteady=form.unsteady)

    def guess(self, before: Fact, result: Fact) -> bool:
        """Take it for a counter or a growing tensor, if its first iteration looks like one."""
        old, new = before.shape, result.shape
        if self.step is not None or old is None or new is None:
            return False
        if old == new:
            if before.scalar is not None and result.scalar is not None:
                step = result.scalar - before.scalar
                step = self.scopes.unwrap(step, before.dtype.bitwidth if before.dtype else 64)
                if step != 0 and not self._varies(step) and self.initial.scalar is not None:
                    self.step = step
            return self.step is not None
        if self.rigid:
            return False
        if before.sequence and old[0] == 0:
            old = (0, *(RAGGED if self._varies(size) else size for size in new[1:]))
            self.form = Fact(before.dtype, old, sequence=True)
        changed = [k for k, (a, b) in enumerate(zip(old, new, strict=False)) if a != b]
        if len(old) == len(new) and changed and (len(changed) == 1 or before.sequence):
            step = new[changed[0]] - old[changed[0]]
            if not self._varies(step) and sym.le(0, step):
                self.growth = changed[0], step
        return self.growth is not None

    def holds(self, taken: Fact, result: Fact) -> bool:
        """Whether what was taken of one iteration is true of the next. A wrong guess is dropped."""
        if self.step == 0 or taken.shape is None:
            return True
        if self.step is not None:
            wanted = None if taken.scalar is None else self._held(taken.scalar + self.step)
            if result.shape != taken.shape or wanted is None or result.scalar != wanted:
                self.step = None
            return self.step is not None
        if self.rigid:
            return True
        if result.shape is None or len(taken.shape) != len(result.shape):
            self.growth = None
            return False
        if (
            self.growth
            and result.shape[self.growth[0]] != taken.shape[self.growth[0]] + self.growth[1]
        ):
            self.growth = None
            return False
        pairs = zip(taken.shape, result.shape, strict=True)
        return all(a in (b, RAGGED) or self._varies(a) for a, b in pairs)

    def give_up(self) -> None:
        """Claim only what needs no check."""
        self.form, self.growth = Fact(self.initial.dtype, sequence=self.initial.sequence), None
        self.step = 0 if self.step == 0 else None


def join(a: Fact, b: Fact, either: Callable[[Int, Int], Int]) -> Fact:
    """What is true of a value that is one of two. `either` names a size on which they differ."""
    dtype, first, second = a.dtype or b.dtype, a.shape, b.shape
    if a is b:
        return a
    if first is None or second is None:
        return Fact(dtype, sequence=a.sequence or b.sequence, unsteady=a.unsteady or b.unsteady)
    if a.sequence and 0 in (first[0], second[0]):  # An empty sequence agrees with any pieces.
        pieces: Shape = second[1:] if first[0] == 0 else first[1:]
        first, second = (first[0], *pieces), (second[0], *pieces)
    if len(first) != len(second):
        return Fact(dtype, sequence=a.sequence, unsteady=True)
    shape = tuple(
        x if x == y else RAGGED if a.sequence and k else either(x, y)
        for k, (x, y) in enumerate(zip(first, second, strict=True))
    )
    if first != second or a.formula is None or b.formula is None:
        return Fact(dtype, shape, sequence=a.sequence)
    return facts.of_formula(
        dtype, shape, lambda i: x if (x := a.at(i)) == b.at(i) else None, (a, b)
    )
