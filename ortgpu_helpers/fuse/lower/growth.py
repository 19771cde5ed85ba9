"""Finds how the outermost loop's states change their shapes, so that one body serves all steps.

Take a cache that starts as `[n0, 8]` and gains a row in each step. The body is lowered three times:

    pass 1, on the initial shapes:    [n0, 8]     -> [n0 + 1, 8]
    pass 2, on the results of pass 1: [n0 + 1, 8] -> [n0 + 2, 8]    so guess g0 = n0 + t
    pass 3, on the guess:             [g0, 8]     -> [g0 + 1, 8]    which proves it by induction

The first step may differ from all others, as when a decoder takes a whole prompt and then single
tokens. From the second step on, each size must rise by the same amount in every step. It may stop
at a cap, as a sliding window does. If nothing changes in pass 1, that pass is the only one.

An *induction variable* is an int64 state that adds up sizes, such as the number of tokens so far.
Its value is guessed and proved in the same way, so that shapes may depend on it.

A *pass* is one lowering of the whole stored model, which `lower` repeats until one succeeds.
`Growth.check` asks for the next pass by raising `Restart`. The statements so far are then thrown
away, and only the `Growth` and the `Sizes` keep what was learnt. An *observing pass* is known
beforehand to end like that, so operators may skip all but their shapes. Pass 2 is always one. So is
pass 1 if a state looks like a cache, and it is then repeated in full if nothing grows after all.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from ... import symbolic as sym
from ...graph import ops
from ...symbolic import Int, Shape
from ..ir.expr import INT64
from ..ir.program import Axis, Growing
from ..refusal import Kind, Name, Refusal, RefusalGroup
from .builder import LazyTensor
from .sizes import BroadcastingSize, Restart, Sizes

InductionValues: TypeAlias = dict[int, Int]
"""The value of each induction variable, by the number of its state."""

_OBSERVED_STEPS = 2  # The first step may be special, so the second gives the amount of growth.
_ALL_STEPS = (0, sym.symbol("later", lo=1))  # The two cases of a proof: step 0, and any later one.


class CarriedState(NamedTuple):
    """One state of a loop: the body's input and output for it, and its value before the loop."""

    formal: ir.Value
    returned: ir.Value
    initial: LazyTensor


class StateChange(NamedTuple):
    """One state as it enters the body, and as it leaves."""

    name: Name
    before: LazyTensor
    after: LazyTensor


class _Slot(NamedTuple):
    """A number that may grow: one size of a state, or with no axis an induction variable."""

    state: int
    axis: int | None


class _Window(NamedTuple):
    """A size that rises by `step` in each step until it reaches `cap`."""

    cap: Int
    step: Int


_Snapshot: TypeAlias = dict[_Slot, Int]


def changing_shape(name: Name, old: Shape, new: Shape, remark: str = "") -> Refusal:
    """Return the refusal of a state whose shape changes in a way that does not fuse."""
    detail = "the state {} changes its shape from {} to {}" + remark
    return Refusal(Kind.CHANGING_SHAPE, detail, (name, old, new))


def _snapshot(states: Sequence[LazyTensor], induction: InductionValues) -> _Snapshot:
    """Return every size of every state, and then the value of every induction variable."""
    sizes = {
        _Slot(k, axis): size for k, x in enumerate(states) for axis, size in enumerate(x.shape)
    }
    return sizes | {_Slot(k, None): total for k, total in induction.items()}


def _shape_in(snapshot: _Snapshot, state: int, rank: int) -> Shape:
    return tuple(snapshot[_Slot(state, axis)] for axis in range(rank))


class Growth:
    """What the passes over one loop have found out about its states.

    Each pass calls `induction_variables` and `bind` before it lowers the body, and `check` after.
    """

    def __init__(self, sizes: Sizes, loop: ir.Node) -> None:
        self._sizes = sizes
        self._observed: list[_Snapshot] = []  # After one step, and after two.
        self._windows: dict[_Slot, _Window] = {}
        self._growing: dict[tuple[Int, Int, Int], Growing] = {}  # Slots that grow alike share one.
        self._not_induction: set[int] = set()  # The states that turned out not to add up sizes.
        # An observing pass is cheap, so a loop that seems to carry a cache starts with one.
        producers = (ops.source(value).producer() for value in ops.body(loop).outputs)
        self._expects_growth = any(ops.op(node) in ("Attention", "Concat") for node in producers)

    @property
    def sizes(self) -> tuple[Growing, ...]:
        """The growing sizes that this pass uses."""
        return tuple(self._growing.values())

    def induction_variables(
        self, states: Sequence[CarriedState], outer: Mapping[ir.Value, LazyTensor]
    ) -> InductionValues:
        """Return the first value of each state that may be an induction variable.

        Such a state starts as a size, and each step adds to it something that the body computes. A
        state that adds a value from `outer` needs no guessing, as `control` has its closed form.
        """
        candidates = {}
        for k, (formal, returned, initial) in enumerate(states):
            node = ops.source(returned).producer()
            if node is None or ops.op(node) != "Add":
                continue
            if initial.dtype != INT64 or k in self._not_induction:
                continue
            terms = [ops.source(term) for term in node.inputs if term]
            if formal not in terms or any(term in outer for term in terms):
                continue
            first = initial.fact.scalar
            if first is not None and sym.le(0, first):
                candidates[k] = first
        return candidates

    def bind(
        self, counter: Axis, initial: Sequence[LazyTensor], induction: InductionValues
    ) -> tuple[list[LazyTensor], InductionValues]:
        """Return the states and the induction variables with the sizes that this pass assumes."""
        sizes, steps_seen = self._sizes, len(self._observed)
        self._growing = {}
        self._counter = counter.symbol
        sizes.in_typical_step[counter.symbol] = min(steps_seen, 1)
        assumed = _snapshot(initial, induction)
        if steps_seen == 0:
            sizes.only_observes = self._expects_growth
        elif steps_seen == 1:
            sizes.only_observes = True
            assumed = {slot: sizes.resolve(self._observed[0][slot]) for slot in assumed}
        else:
            assumed = {slot: self._size(slot, first) for slot, first in assumed.items()}
        states = []
        for k, x in enumerate(initial):
            shape = _shape_in(assumed, k, x.rank)
            states.append(x if shape == x.shape else LazyTensor(x.dtype, shape, x.at))
        return states, {k: assumed[_Slot(k, None)] for k in induction}

    def _size(self, slot: _Slot, first: Int) -> Int:
        """Return the guess at a slot's value in any step, given its value in the first."""
        sizes, window = self._sizes, self._windows.get(slot)
        first = sizes.resolve(first)
        second, third = (sizes.resolve(snapshot[slot]) for snapshot in self._observed)
        step = third - second if window is None else sizes.resolve(window.step)
        if first == second and step == 0:
            return first
        if window is None:
            return self._growing_symbol(first, second, step)
        cap = sizes.resolve(window.cap)
        uncapped = self._growing_symbol(first, second, step)
        # The result also stands for the size in step 0, which no window has cut yet.
        too_long = "a state starts longer than the window that it keeps"
        sizes.require_at_least(cap - first, 0, Refusal(Kind.CHANGING_SHAPE, too_long))
        return sym.minimum(uncapped, cap)

    def _growing_symbol(self, first: Int, second: Int, step: Int) -> Int:
        """Return the symbol for a size that is `first`, then `second`, and then rises by `step`."""
        sizes, key = self._sizes, (first, second, step)
        if key not in self._growing:
            sizes.expect_positive(first)
            sizes.expect_positive(second)
            low = 1 if sym.le(1, first) and sym.le(1, second) else 0
            number = len(self._growing)
            below = sym.symbol(f"room{number}") + 1  # The host gives each launch this capacity.
            symbol: sym.Symbol
            if first == 1 and step == 0:
                # Such a state starts with an axis of 1, which the first step broadcasts to its
                # lasting size. Only this kind of size may broadcast in one step and not in others.
                symbol = BroadcastingSize(f"spread{number}", low, below=below)
            else:
                symbol = sym.Symbol(f"g{number}", low, below=below)
            growing = self._growing[key] = Growing(symbol, first, second - step, step)
            sizes.in_typical_step[symbol] = second
            # The body may compute this same size from the step's number, say for a Reshape. This
            # entry lets `Sizes.in_growing_symbols` turn that formula back into the symbol.
            formula = growing.at(sym.of(self._counter))
            sizes.growing_symbols[formula] = sym.of(symbol)
        return sym.of(self._growing[key].symbol)

    def _in_step(self, x: Int, t: Int) -> Int:
        """Return `x` as it is in step `t`, with no counter or growing size left in it."""
        values = {self._counter: t, **{size.symbol: size.at(t) for size in self.sizes}}
        return self._sizes.resolve(sym.substitute(x, values))

    def reserve(self, shape: Shape, axis: int, length: Int) -> bool:
        """Return whether the buffer of a state of this shape can take `length` on that axis.

        It can if the state is at least that long in the next step. The program then depends on it.
        """
        sizes = self._sizes
        margins = [self._in_step(shape[axis], t + 1) - self._in_step(length, t) for t in _ALL_STEPS]
        if not all(sym.le(0, x) or sizes.may_require_nonnegative(x) for x in margins):
            return False
        for margin in margins:
            self._require_no_shrinking(margin)
        return True

    def _require_no_shrinking(self, gain: Int) -> None:
        shrinks = Refusal(Kind.CHANGING_SHAPE, "a state shrinks in each step")
        self._sizes.require_at_least(gain, 0, shrinks)

    def check(self, changes: Sequence[StateChange], induction: InductionValues) -> None:
        """Compare the states before and after the body. Raise `Restart` if another pass is due."""
        totals = self._induction_results(changes, induction)
        old = _snapshot([change.before for change in changes], induction)
        new = _snapshot([change.after for change in changes], totals)
        if len(self._observed) == _OBSERVED_STEPS:
            self._prove(changes, old, new)
        else:
            self._observe(changes, old, new, has_induction=bool(induction))

    def _induction_results(
        self, changes: Sequence[StateChange], induction: InductionValues
    ) -> InductionValues:
        """Return each induction variable's value after the body, which must be no less."""
        totals = {}
        for k, before in induction.items():
            after = changes[k].after.fact.scalar
            if after is not None and self._sizes.is_computable(after) and sym.le(0, after - before):
                totals[k] = after
        if rejected := induction.keys() - totals.keys():
            self._restart_without_induction(rejected)
        return totals

    def _restart_without_induction(self, states: set[int]) -> None:
        """Treat these as ordinary states, and start again from the first pass."""
        self._not_induction |= states
        self._observed, self._windows = [], {}
        raise Restart

    def _observe(
        self, changes: Sequence[StateChange], old: _Snapshot, new: _Snapshot, *, has_induction: bool
    ) -> None:
        """Record the sizes after this step, unless it is the first and none of them changed."""
        sizes, step = self._sizes, len(self._observed)
        is_changing = (
            step > 0 or has_induction or any(self._differ(old[slot], new[slot]) for slot in old)
        )
        observed = {}
        for slot, before in old.items():
            after = new[slot]
            # A size that becomes 1 is how a prompt gives way to single tokens. It may be 1 already
            # in this run, but the program should not depend on that.
            if self._differ(before, after) or slot.axis is None or (is_changing and after == 1):
                observed[slot] = sym.substitute(after, {self._counter: step})
            elif before == after:
                observed[slot] = before
            else:
                change = changes[slot.state]
                refusal = changing_shape(change.name, change.before.shape, change.after.shape)
                observed[slot] = sizes.unify(before, after, refusal)
        if is_changing:
            self._observed.append(observed)
        self._expects_growth = False
        if is_changing or sizes.only_observes:
            raise Restart

    def _differ(self, old: Int, new: Int) -> bool:
        """Return whether a size changes in a step. If not, its two formulas can be unified."""
        sizes = self._sizes
        old, new = sizes.resolve(old), sizes.resolve(new)
        if old == new:
            return False
        if not sizes.is_invariant(new) or sym.lt(old, new) or sym.lt(new, old):
            return True
        if sizes.is_for_a_run:
            return sizes.concrete(old) != sizes.concrete(new)
        # With no run to ask, an empty or broadcast start is taken to change, and so is a sum such
        # as `n0 + n1` after `n0`.
        return old in (0, 1) or (sym.le(old, new) and sym.as_atom(new) is None)

    def _prove(self, changes: Sequence[StateChange], old: _Snapshot, new: _Snapshot) -> None:
        """Require that what step t leaves in each slot is what the guess says of step t + 1."""
        sizes, windows_before = self._sizes, dict(self._windows)
        uneven: dict[_Slot, Refusal] = {}
        for slot, before in old.items():
            after = new[slot]
            if after == before and sizes.is_invariant(before):
                continue
            errors = [self._in_step(after, t) - self._in_step(before, t + 1) for t in _ALL_STEPS]
            window = self._as_window(before, after)
            if window and slot in windows_before:
                # min(min(x, cap) + step, cap) is min(x + step, cap). The prover cannot see that,
                # so for the later steps it is enough that the cap and the step are as guessed.
                cap, step = map(sizes.resolve, windows_before[slot])
                errors = [errors[0], window.cap - cap, window.step - step]
            elif window and slot.axis is not None and any(error != 0 for error in errors):
                self._windows[slot] = window
                continue
            refusal = self._uneven_growth(changes, slot.state)
            if all(map(sizes.is_invariant, errors)):
                for error in errors:
                    sizes.unify(error, 0, refusal)
            else:
                uneven[slot] = refusal
        if self._windows != windows_before:
            raise Restart
        if rejected := {slot.state for slot in uneven if slot.axis is None}:
            self._restart_without_induction(rejected)
        if uneven:
            raise RefusalGroup(uneven.values())
        for size in self.sizes:
            self._require_no_shrinking(size.step)

    def _uneven_growth(self, changes: Sequence[StateChange], state: int) -> Refusal:
        name, before, _ = changes[state]
        second, third = (_shape_in(snapshot, state, before.rank) for snapshot in self._observed)
        return changing_shape(name, second, third, ", and not by the same amount in each step")

    def _as_window(self, old: Int, new: Int) -> _Window | None:
        """Return the window if `new` is `min(old + step, cap)` after the first step, else None."""
        is_invariant, atom = self._sizes.is_invariant, sym.as_atom(new)
        if not isinstance(atom, sym.Call) or atom.op != "min":
            return None
        for cap, grown in (atom.a, atom.b), (atom.b, atom.a):
            if is_invariant(cap) and not is_invariant(grown):
                step = self._in_step(grown - old, _ALL_STEPS[-1])
                return _Window(cap, step) if is_invariant(step) else None
        return None
