"""Which input sizes a kernel is specialised on, and which stay its arguments.

Each size starts as its declared number or as a symbol. Lowering then finds that some must be equal,
or 1, and starts again with that knowledge. So sizes that merely happen to agree in one run, or a
batch of 1, give the same kernel as any other.
"""

from collections.abc import Sequence
from operator import itemgetter

import onnx_ir as ir

from ... import symbolic as sym
from ...graph.analysis.site import agreed
from ...symbolic import Int, Shape
from ..ir.shapes import TYPICAL, Shapes, Signature, value
from ..refusal import Kind, Refusal, invalid

_NO_CAP = 10**9
SPREAD = "spread"

EXPECTED = "about "
"""Before a number in the name of a size: it was declared so, but declarations can be stale."""


class Restart(Exception):
    """Something was learnt about the sizes."""


class Sizes:
    """What lowering knows of the input sizes. Without `actual` shapes it expects the usual."""

    def __init__(self, inputs: Sequence[ir.Value], actual: Shapes | None) -> None:
        self.actual = actual is not None
        self._values: dict[str, int] = {}
        self._learnt: dict[sym.Symbol, Int] = {}
        self.ones: set[Int] = set()
        """Formulas that have turned out to be 1, and that broadcast."""
        self.guessed = False
        """A size was taken to be something that it need not be."""
        self._decided: set[sym.Symbol] = set()
        self.labels: dict[str, str] = {}
        """The name under which each symbol was declared."""
        self.start()
        self._named: dict[tuple[str, int], Int] = {}
        self.shapes: list[Shape] = []
        for k, given in enumerate(inputs):
            declared = [str(size) for size in given.shape or ()]
            if actual is None:
                self.shapes.append(tuple(self._size(size, None) for size in declared))
                continue
            if len(declared) != len(actual[k]):
                declared = ["None"] * len(actual[k])
            self.shapes.append(tuple(map(self._size, declared, actual[k])))

    def start(self) -> None:
        """Begin a pass over the model."""
        self._ranges: list[tuple[Int, int, int]] = []
        self.conditions: dict[tuple[Int, int, int], Refusal] = {}
        self.stale = False
        """Something was learnt in this pass, which goes on only to learn more."""
        self.steady: dict[sym.Symbol, Int] = {}
        """The symbols that change from step to step, and what each is in a usual one."""
        self.aliases: dict[Int, Int] = {}
        """The symbol of each growing size, by its formula in the counter."""
        self.trial = False
        """This pass is to guess how the states grow."""

    @property
    def guessing(self) -> bool:
        """Whether this pass's program will be thrown away."""
        return self.stale or self.trial

    def _size(self, declared: str, actual: int | None) -> Int:
        number = declared.removeprefix(EXPECTED)
        if number.isdecimal() and actual in (None, int(number)):
            return int(number)
        name, actual = f"n{len(self._values)}", TYPICAL if actual is None else actual
        if declared != "None" and (declared, actual) in self._named:
            return self._named[declared, actual]
        self._values[name], self.labels[name] = actual, declared
        self._named[declared, actual] = sym.symbol(name)
        return sym.symbol(name)

    @property
    def signature(self) -> Signature:
        return Signature(tuple(self.shapes), tuple(dict.fromkeys(self._ranges)))

    def fixed(self, x: Int) -> bool:
        """Whether `x` follows from the input sizes alone."""
        return isinstance(x, int) or all(found.name in self._values for found in x.symbols)

    def bounded(self, x: Int) -> bool:
        """Whether `x` follows from the input sizes and the step."""
        return isinstance(x, int) or all(
            found.name in self._values or found in self.steady for found in x.symbols
        )

    def now(self, x: Int) -> int:
        """What `x` is in this run."""
        return value(sym.substitute(x, self.steady), self._values)

    def current(self, x: Int) -> Int:
        """`x` in the light of all that has been learnt."""
        return x if isinstance(x, int) else sym.substitute(x, self._learnt)

    def _learn(self, symbol: sym.Symbol, size: Int) -> None:
        new = {symbol: size}
        self._learnt = {old: sym.substitute(x, new) for old, x in self._learnt.items()} | new
        self.shapes = [tuple(sym.substitute(n, new) for n in shape) for shape in self.shapes]
        self.stale = True

    def expect_positive(self, x: Int) -> None:
        """Specialises on the sizes in `x` not being 0, where that is so in this run."""
        for found in sym.symbols(self.current(x)):
            if self._values.get(found.name) and found.lo == 0:
                self._learn(found, sym.symbol(found.name, lo=1))

    def require(self, x: Int, lo: int, hi: int, otherwise: Refusal | str) -> None:
        """Makes the program depend on `lo <= x <= hi`."""
        if sym.le(lo, x) and (hi >= 2**63 or sym.le(x, hi)):
            return
        otherwise = _refusal(otherwise)
        if sym.lt(x, lo) or sym.lt(hi, x) or not self.bounded(x):
            raise otherwise
        if not self.fixed(x):
            self.conditions.setdefault((x, lo, hi), otherwise)
            if lo == hi and not self.actual and self.now(x) == lo:
                # Other inputs may broadcast here, and they get a program of their own.
                self.require(sym.substitute(x, self.steady), lo, hi, otherwise)
        elif self.actual and not lo <= self.now(x) <= hi:
            raise otherwise
        else:
            self._ranges.append((x, lo, hi))

    def may_hold(self, x: Int) -> bool:
        """Whether the program can depend on `0 <= x` at no cost to this run."""
        return self.fixed(x) and (self.now(x) >= 0 if self.actual else not sym.lt(x, 0))

    def decide(self, x: Int) -> bool:
        """A truth value that follows from the sizes. The program is specialised on it."""
        if not self.fixed(x):
            raise Refusal(Kind.IMPLICIT_SQUEEZE, "its rank differs between iterations")
        found = self.now(x)
        self._decided |= sym.symbols(x)
        self._ranges.append((x, found, found))
        return bool(found)

    def try_ones(self) -> bool:
        """A model that branches on a size may be meant only for 1, as is a scripted squeeze."""
        doubted = [] if self.actual else [s for s in self._decided if s not in self._learnt]
        for symbol in doubted:
            self._learn(symbol, 1)
        return bool(doubted)

    def same(self, a: Int, b: Int, otherwise: Refusal | str) -> Int:
        """The one size that both must be."""
        if (a := self.current(a)) == (b := self.current(b)):
            return a
        self.require(a - b, 0, 0, otherwise)
        if not self.fixed(a - b):
            return agreed((a, b))
        for size, other in sorted([(a, b), (b, a)], key=lambda pair: str(pair[0]), reverse=True):
            atom = sym.as_atom(size)
            if isinstance(atom, sym.Symbol) and atom not in sym.symbols(other):
                self._learn(atom, other)
                return other
        for whole, part in (a, b), (b, a):  # as a Reshape's counts, which differ by one size
            factor = whole // part if part != 0 else 0
            lone = sym.as_atom(factor) is not None and factor * part == whole and part != 1
            if lone and not (self.actual and self.now(factor) != 1):
                self.same(factor, 1, otherwise)
        return agreed((a, b))

    def unit(self, size: Int) -> Int:
        """A plain 1 for one of the `ones`."""
        if size not in self.ones:
            return size
        self.require(size, 1, 1, "two shapes do not broadcast")
        return 1

    def alias(self, x: Int) -> Int:
        """A size in terms of a growing one, where the model works that out from the counter."""
        if self.fixed(x):
            return x
        forms = [x]
        for formula, symbol in self.aliases.items():
            forms.append(symbol + (x - formula))
            for counter in sym.symbols(formula) & self.steady.keys():
                if self.fixed(start := formula - sym.of(counter)) and start != 0:
                    forms.append(sym.substitute(x, {counter: symbol - start}))
        return min(map(tidy, forms), key=_length)

    def uncapped(self, size: Int) -> Int:
        """TensorFlow's exports slice up to a billion, to mean the whole axis."""
        atom = sym.as_atom(size)
        if isinstance(atom, sym.Call) and atom.op == "min":
            for cap, whole in (atom.a, atom.b), (atom.b, atom.a):
                if (
                    isinstance(cap, int)
                    and cap >= _NO_CAP
                    and self.bounded(whole)
                    and self.now(whole) <= cap
                ):
                    self.require(whole, 0, cap, "a size is past the end of a Slice")
                    return whole
        return size

    def same_shape(self, a: Shape, b: Shape, otherwise: Refusal | str) -> Shape:
        if len(a) != len(b):
            raise _refusal(otherwise)
        return tuple(self.same(x, y, otherwise) for x, y in zip(a, b, strict=True))

    def broadcast(self, *shapes: Shape) -> Shape:
        """The common shape. Each size is then the result's, a plain 1, or one that `spreads`."""
        rank = max(map(len, shapes))
        result: list[Int] = [1] * rank
        for shape in shapes:
            for k, given in enumerate(shape, rank - len(shape)):
                size, wide = self.unit(self.current(given)), self.current(result[k])
                if 1 in (size, wide) or size == wide:
                    result[k] = wide if size == 1 else size
                    continue
                listed = ", ".join("{}" for _ in shapes)
                why = invalid(f"the shapes {listed} do not broadcast", *shapes)
                size, wide = (self._spread(n) for n in (size, wide))
                if (self.now(size) == 1) != (self.now(wide) == 1):
                    size, wide = (size, wide) if self.now(size) == 1 else (wide, size)
                    self.same(size, 1, why)
                    if self.current(size) != 1 and size not in self.ones:
                        self.ones.add(size)
                        self.stale = True
                    result[k] = wide
                else:
                    self.guessed |= not self.actual and not (
                        isinstance(wide, int) and isinstance(size, int)
                    )
                    result[k] = self.same(wide, size, why)
        return tuple(result)

    def _spread(self, size: Int) -> Int:
        atom = sym.as_atom(size)
        return self.steady[atom] if isinstance(atom, sym.Symbol) and spreads(size) else size


def _refusal(reason: Refusal | str) -> Refusal:
    return invalid(reason) if isinstance(reason, str) else reason


def _length(x: Int) -> int:
    return len(str(x))


def tidy(x: Int) -> Int:
    """The last n elements of an axis are `size - max(size - n, 0)`, which is `min(size, n)`."""
    forms = [x]
    for (cut, *others), scale in filter(itemgetter(0), () if isinstance(x, int) else x.terms):
        if scale == -1 and not others and isinstance(cut, sym.Call) and cut.op == "max":
            rest = x + sym.of(cut)
            forms.append(sym.minimum(rest - cut.a, rest - cut.b))
    return min(forms, key=_length)


def spreads(size: Int) -> bool:
    """Whether it is a state's size that is 1 in the first step, and something else ever after."""
    atom = sym.as_atom(size)
    return isinstance(atom, sym.Symbol) and atom.name.startswith(SPREAD)
