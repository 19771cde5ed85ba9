"""Decides which input sizes a program is specialised on, and which stay arguments of its kernel.

`Sizes` takes the declared shapes of a loop's inputs, and perhaps those of one run. It gives a shape
for each input in numbers and symbols (`n0`, `n1`...), and a `Signature` that says for which other
shapes the program holds too.

Operators tell it what they need, such as that two sizes are equal. If that fixes a symbol, lowering
starts again with the symbol replaced:

    first pass:   x: [n0, n1], w: [n2, 8]     MatMul(x, w) needs n1 == n2
    second pass:  x: [n0, n1], w: [n1, 8]

Nothing is assumed that no operator needs. So sizes that merely happen to agree in one run, or a
batch of 1, give the same kernel as any other.

A size is *invariant* if it is a formula in the input sizes. It is *computable* if the formula may
also hold the step's number and the growing sizes. Any other size depends on the data.
"""

from collections.abc import Sequence
from typing import TypeAlias

import onnx_ir as ir

from ... import symbolic as sym
from ...graph.analysis.site import simplest_size
from ...symbolic import Int, Shape
from ..ir.shapes import TYPICAL, Shapes, Signature, value
from ..refusal import Kind, Refusal, invalid

EXPECTED = "about "
"""In a stored model, a size named "about 7" was declared as 7 but is not proved to be."""

_UNBOUNDED = 2**63  # As an upper bound: no int64 reaches it.
_MIN_SENTINEL_END = 10**9  # Elements. TensorFlow's exports slice up to this to mean "to the end".

Reason: TypeAlias = Refusal | str
"""What to raise if a requirement fails. Plain text stands for a refusal of `Kind.INVALID`."""


class Restart(Exception):
    """Something was learnt about the sizes, so lowering must start again."""


class BroadcastingSize(sym.Symbol):
    """A state's size that is 1 in the first step, and has one other value in every later step.

    An axis of this size broadcasts in the first step only.
    """


def broadcasts_in_first_step(size: Int) -> bool:
    return isinstance(sym.as_atom(size), BroadcastingSize)


class Sizes:
    """What lowering knows of the input sizes. One object serves all passes over a loop."""

    def __init__(self, inputs: Sequence[ir.Value], actual: Shapes | None) -> None:
        """Without a run's `actual` shapes, each free size is expected to be a typical one."""
        self.is_for_a_run = actual is not None
        self.has_guessed = False
        """Whether a free size was taken to be something that it need not be."""
        self.labels: dict[str, str | None] = {}
        """The name under which each input symbol was declared, by the symbol's name."""
        self.unit_formulas: set[Int] = set()
        """Formulas that are 1 in this run, and that the program broadcasts."""
        self._concrete: dict[str, int] = {}  # The value of each input symbol in this run.
        self._learnt: dict[sym.Symbol, Int] = {}
        self._branched_on: set[sym.Symbol] = set()
        self._shared: dict[tuple[str | None, int], Int] = {}  # By declared name and value.
        self.start_pass()
        self.shapes: list[Shape] = [
            self._input_shape(declared, None if actual is None else actual[k])
            for k, declared in enumerate(inputs)
        ]

    def start_pass(self) -> None:
        """Forget what the last pass over the model required, but keep what it learnt."""
        self._ranges: list[tuple[Int, int, int]] = []
        self.conditions: dict[tuple[Int, int, int], Refusal] = {}
        """Each `(size, low, high)` that the host must check for every step, and why."""
        self.must_restart = False
        """Something was learnt in this pass, which goes on only to learn more."""
        self.only_observes = False
        """This is an observing pass: it serves only to see how the states grow. See `growth`."""
        self.in_typical_step: dict[sym.Symbol, Int] = {}
        """The symbols that change from step to step, each with its value in a typical step."""
        self.growing_symbols: dict[Int, Int] = {}
        """The symbol of each growing size, by its formula in the step's number.

        `Growth` fills it, and `in_growing_symbols` reads it.
        """

    @property
    def is_throwaway(self) -> bool:
        """Whether this pass's program will be discarded."""
        return self.must_restart or self.only_observes

    @property
    def signature(self) -> Signature:
        return Signature(tuple(self.shapes), tuple(dict.fromkeys(self._ranges)))

    def _input_shape(self, declared: ir.Value, actual: tuple[int, ...] | None) -> Shape:
        labels = [
            None if isinstance(size, ir.SymbolicDim) and size.value is None else str(size)
            for size in declared.shape or ()
        ]
        if actual is None:
            return tuple(self._input_size(label, None) for label in labels)
        if len(labels) != len(actual):
            return tuple(self._input_size(None, size) for size in actual)
        return tuple(map(self._input_size, labels, actual))

    def _input_size(self, label: str | None, actual: int | None) -> Int:
        """Return the declared number if the run agrees with it, and otherwise a symbol.

        Sizes share a symbol if they have both the same declared name and the same value.
        """
        digits = (label or "").removeprefix(EXPECTED)
        if digits.isdecimal() and actual in (None, int(digits)):
            return int(digits)
        concrete = TYPICAL if actual is None else actual
        if label is None or (label, concrete) not in self._shared:
            name = f"n{len(self._concrete)}"
            self._concrete[name] = concrete
            self.labels[name] = label
            self._shared[label, concrete] = sym.symbol(name)
        return self._shared[label, concrete]

    # Questions

    def is_invariant(self, x: Int) -> bool:
        """Return whether `x` follows from the input sizes alone."""
        return isinstance(x, int) or all(symbol.name in self._concrete for symbol in x.symbols)

    def is_computable(self, x: Int) -> bool:
        """Return whether `x` follows from the input sizes and the step."""
        return isinstance(x, int) or all(
            symbol.name in self._concrete or symbol in self.in_typical_step for symbol in x.symbols
        )

    def concrete(self, x: Int) -> int:
        """Return the value of `x` in a typical step of this run."""
        return value(sym.substitute(x, self.in_typical_step), self._concrete)

    def resolve(self, x: Int) -> Int:
        """Return `x` with each symbol replaced by what has been learnt of it."""
        return x if isinstance(x, int) else sym.substitute(x, self._learnt)

    def may_require_nonnegative(self, x: Int) -> bool:
        """Return whether the program could depend on `0 <= x` and still serve this run."""
        if not self.is_invariant(x):
            return False
        return self.concrete(x) >= 0 if self.is_for_a_run else not sym.lt(x, 0)

    # Requirements

    def require(self, x: Int, low: int, high: int, otherwise: Reason) -> None:
        """Make the program depend on `low <= x <= high`, or raise if that is false or unknowable.

        A range on an invariant size goes into the signature. One on a size that changes between
        steps becomes a condition, which the host checks before each launch.
        """
        if sym.le(low, x) and (high >= _UNBOUNDED or sym.le(x, high)):
            return
        if sym.lt(x, low) or sym.lt(high, x) or not self.is_computable(x):
            raise _as_refusal(otherwise)
        if self.is_invariant(x):
            if self.is_for_a_run and not low <= self.concrete(x) <= high:
                raise _as_refusal(otherwise)
            self._ranges.append((x, low, high))
            return
        self.conditions.setdefault((x, low, high), _as_refusal(otherwise))
        if low == high and not self.is_for_a_run and self.concrete(x) == low:
            # Inputs of other shapes may broadcast here, and must get a program of their own.
            self.require(sym.substitute(x, self.in_typical_step), low, high, otherwise)

    def require_at_least(self, x: Int, low: int, otherwise: Reason) -> None:
        self.require(x, low, _UNBOUNDED, otherwise)

    def unify(self, a: Int, b: Int, otherwise: Reason) -> Int:
        """Require two sizes to be equal, and return the simpler. This may fix a symbol."""
        a, b = self.resolve(a), self.resolve(b)
        if a == b:
            return a
        self.require(a - b, 0, 0, otherwise)
        if not self.is_invariant(a - b):
            return simplest_size((a, b))
        # Of two symbols, the later is replaced, whichever operand it is.
        for size, other in sorted([(a, b), (b, a)], key=lambda pair: str(pair[0]), reverse=True):
            atom = sym.as_atom(size)
            if isinstance(atom, sym.Symbol) and atom not in sym.symbols(other):
                self._learn(atom, other)
                return other
        self._unify_factor(a, b, otherwise)
        self._unify_factor(b, a, otherwise)
        return simplest_size((a, b))

    def _unify_factor(self, product: Int, part: Int, otherwise: Reason) -> None:
        """From `n * part == part`, as a Reshape may ask, conclude that `n` is 1."""
        if part in (0, 1):
            return
        factor = product // part
        if sym.as_atom(factor) is None or factor * part != product:
            return
        if not self.is_for_a_run or self.concrete(factor) == 1:  # In a run, `part` may be 0.
            self.unify(factor, 1, otherwise)

    def unify_shapes(self, a: Shape, b: Shape, otherwise: Reason) -> Shape:
        """Require two shapes to be equal, and return the one that both are."""
        if len(a) != len(b):
            raise _as_refusal(otherwise)
        return tuple(self.unify(x, y, otherwise) for x, y in zip(a, b, strict=True))

    def broadcast(self, *shapes: Shape) -> Shape:
        """Return the shape that these broadcast to.

        Once lowering has settled, each size of an operand is the result's, a plain 1, or a
        `BroadcastingSize`. `LazyTensor.broadcast` relies on that.
        """
        rank = max(map(len, shapes))
        result: list[Int] = [1] * rank
        for shape in shapes:
            for axis, unresolved in enumerate(shape, rank - len(shape)):
                size = self.one_if_unit(self.resolve(unresolved))
                so_far = self.resolve(result[axis])
                if size == 1:
                    result[axis] = so_far
                elif so_far in (1, size):
                    result[axis] = size
                else:
                    listed = ", ".join("{}" for _ in shapes)
                    refusal = invalid(f"the shapes {listed} do not broadcast", *shapes)
                    result[axis] = self._broadcast_unlike(size, so_far, refusal)
        return tuple(result)

    def _broadcast_unlike(self, a: Int, b: Int, otherwise: Refusal) -> Int:
        """Broadcast two different formulas. This run shows whether one is 1, or both are equal."""
        a, b = self._after_first_step(a), self._after_first_step(b)
        a_is_one, b_is_one = self.concrete(a) == 1, self.concrete(b) == 1
        if a_is_one == b_is_one:
            if not self.is_for_a_run and not (isinstance(a, int) and isinstance(b, int)):
                self.has_guessed = True
            return self.unify(b, a, otherwise)
        narrow, wide = (a, b) if a_is_one else (b, a)
        self.unify(narrow, 1, otherwise)
        if self.resolve(narrow) != 1 and narrow not in self.unit_formulas:
            self.unit_formulas.add(narrow)
            self.must_restart = True
        return wide

    def _after_first_step(self, size: Int) -> Int:
        atom = sym.as_atom(size)
        return self.in_typical_step[atom] if isinstance(atom, BroadcastingSize) else size

    # Specialisation

    def _learn(self, symbol: sym.Symbol, size: Int) -> None:
        """Replace a symbol in all later passes."""
        change = {symbol: size}
        self._learnt = {old: sym.substitute(x, change) for old, x in self._learnt.items()} | change
        self.shapes = [tuple(sym.substitute(n, change) for n in shape) for shape in self.shapes]
        self.must_restart = True

    def expect_positive(self, x: Int) -> None:
        """Specialise on the input sizes in `x` not being 0, where that is so in this run."""
        for symbol in sym.symbols(self.resolve(x)):
            if self._concrete.get(symbol.name) and symbol.lo == 0:
                self._learn(symbol, sym.symbol(symbol.name, lo=1))

    def branch_on(self, condition: Int) -> bool:
        """Return the truth of a formula in this run, and specialise the program on it."""
        if not self.is_invariant(condition):
            # Only a Squeeze without axes asks about a size that changes.
            raise Refusal(Kind.IMPLICIT_SQUEEZE, "its rank differs between iterations")
        truth = self.concrete(condition)
        self._branched_on |= sym.symbols(condition)
        self._ranges.append((condition, truth, truth))
        return bool(truth)

    def holds_throughout(self, condition: Int) -> bool:
        """Return whether a condition is invariant and true. An invariant one is specialised on."""
        return self.is_invariant(condition) and self.branch_on(condition)

    def retry_with_ones(self) -> bool:
        """Take each free size that the model branched on to be 1. Return whether there was any.

        A model that branches on a size may be meant only for 1, as a scripted `squeeze` is.
        """
        if self.is_for_a_run:
            return False
        free = [symbol for symbol in self._branched_on if symbol not in self._learnt]
        for symbol in free:
            self._learn(symbol, 1)
        return bool(free)

    # Simpler forms of a size

    def one_if_unit(self, size: Int) -> Int:
        """Return a plain 1 for one of the `unit_formulas`, and any other size as it is."""
        if size not in self.unit_formulas:
            return size
        self.require(size, 1, 1, "two shapes do not broadcast")
        return 1

    def in_growing_symbols(self, x: Int) -> Int:
        """Return the shortest form of `x`, which may use a growing size in place of the counter.

        A model may work out the length of its cache from the step's number. If the growing size
        `g0` is `n0 + t`, then `n0 + t + 1` becomes `g0 + 1`, which matches the cache's own shape.
        """
        if self.is_invariant(x):
            return x
        forms = [x]
        for formula, symbol in self.growing_symbols.items():
            forms.append(symbol + (x - formula))
            for counter in sym.symbols(formula) & self.in_typical_step.keys():
                start = formula - sym.of(counter)
                if self.is_invariant(start) and start != 0:
                    forms.append(sym.substitute(x, {counter: symbol - start}))
        return min(map(simplify_suffix_length, forms), key=_text_length)

    def without_sentinel_end(self, size: Int) -> Int:
        """Return `n` for `min(n, 10**9)`, and make the program depend on `n` being below that."""
        atom = sym.as_atom(size)
        if not isinstance(atom, sym.Call) or atom.op != "min":
            return size
        for end, length in (atom.a, atom.b), (atom.b, atom.a):
            if (
                isinstance(end, int)
                and end >= _MIN_SENTINEL_END
                and self.is_computable(length)
                and self.concrete(length) <= end
            ):
                self.require(length, 0, end, "a size is past the end of a Slice")
                return length
        return size


def simplify_suffix_length(x: Int) -> Int:
    """Rewrite `size - max(size - n, 0)`, the length of an axis's last n, as `min(size, n)`."""
    if isinstance(x, int):
        return x
    forms: list[Int] = [x]
    for atoms, scale in x.terms:
        if scale != -1 or len(atoms) != 1:
            continue
        (start,) = atoms
        if isinstance(start, sym.Call) and start.op == "max":
            end = x + sym.of(start)
            forms.append(sym.minimum(end - start.a, end - start.b))
    return min(forms, key=_text_length)


def _text_length(x: Int) -> int:
    """Return how long a formula is when written out, as a measure of how simple it is."""
    return len(str(x))


def _as_refusal(reason: Reason) -> Refusal:
    return invalid(reason) if isinstance(reason, str) else reason
