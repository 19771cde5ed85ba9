"""Writing new nodes, in the model's own opset, with their facts."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ... import symbolic as sym
from ...symbolic import Int
from .. import ops
from ..analysis import Analysis
from ..analysis.overflow import wrapped
from ..facts import Fact

END = 2**63 - 1
"""A Slice's end that is past any axis."""

# How many earlier values are looked at for a symbol, and for what could be computed instead.
_SEARCHED = 2000
_GLANCED = 40

_BY_SHAPE = ("Reshape", "Shape", "Size", "Transpose")

Size = Int | ir.Value
"""An integer: known by an expression, or held in an int64 tensor of shape [1]."""


def new_value() -> ir.Value:
    """A value whose name `names.make_unique` will settle."""
    return ir.Value(name="ortgpu")


class Builder:
    """Adds nodes just before or after a node, or at the end of a graph.

    An expression is computed from the shapes and values that `near` depends on. Where none of them
    holds one of its symbols, `ops.Unknown` is raised; the nodes added until then are dead.
    """

    def __init__(
        self,
        analysis: Analysis,
        graph: ir.Graph,
        anchor: ir.Node | None,
        near: ir.Node | None,
        after: bool = False,
    ) -> None:
        self.analysis, self.graph, self._anchor, self._near = analysis, graph, anchor, near
        self._after = after
        self.opset = analysis.opsets[""]
        self.divides_by_zero = False
        """Whether a size may be computed as if a divisor of 0 were 1."""
        self._shapes: dict[ir.Value, ir.Value] = {}
        self._computed: dict[Int, ir.Value] = {}

    @classmethod
    def before(cls, analysis: Analysis, node: ir.Node) -> Builder:
        return cls(analysis, ops.home(node), node, node)

    @classmethod
    def after(cls, analysis: Analysis, node: ir.Node) -> Builder:
        return cls(analysis, ops.home(node), node, node, after=True)

    @classmethod
    def at_end(cls, analysis: Analysis, graph: ir.Graph) -> Builder:
        return cls(analysis, graph, None, None)

    def add(self, node: ir.Node) -> None:
        if self._anchor is None:
            self.graph.append(node)
        elif self._after:
            self.graph.insert_after(self._anchor, node)
            self._anchor = node
        else:
            self.graph.insert_before(self._anchor, node)

    def op(self, name: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        dtype = self.analysis[inputs[0]].dtype if name in _BY_SHAPE and self.opset < 21 else None
        if dtype is not None and dtype.name.startswith("FLOAT8"):  # ORT has no such kernel.
            wide = self.op("Cast", inputs[0], to=int(ir.DataType.FLOAT))
            wide = self.op("Neg", wide) if name == "Shape" else wide  # It would drop a bare Cast.
            result = self.op(name, wide, *inputs[1:], **attributes)
            return (
                result
                if name in ("Shape", "Size")
                else self.op("Cast", result, to=int(dtype), saturate=0)
            )
        node = ir.node(name, inputs, attributes, outputs=[new_value()], name="")
        self.add(node)
        self.analysis.visit(node)
        return node.outputs[0]

    def constant(self, values: Any, dtype: Any = np.int64) -> ir.Value:
        tensor = ir.Tensor(np.array(values, dtype))
        if self.opset >= 9:
            return self.op("Constant", value=ir.AttrTensor("value", tensor))
        weight = new_value()  # Until then a Constant held only floats.
        weight.const_value = tensor
        ops.adopt(self.graph, weight)
        return weight

    def _with_axes(self, name: str, value: ir.Value, axes: Sequence[int]) -> ir.Value:
        if self.opset < 13:
            return self.op(name, value, axes=list(axes))
        return self.op(name, value, self.constant(axes))

    def unsqueeze(self, value: ir.Value, *axes: int) -> ir.Value:
        return self._with_axes("Unsqueeze", value, axes) if axes else value

    def squeeze(self, value: ir.Value, *axes: int) -> ir.Value:
        return self._with_axes("Squeeze", value, axes) if axes else value

    def concat(self, parts: Sequence[ir.Value], axis: int) -> ir.Value:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def transpose(self, value: ir.Value, perm: Sequence[int]) -> ir.Value:
        return value if sorted(perm) == list(perm) else self.op("Transpose", value, perm=list(perm))

    def move_axis(self, value: ir.Value, source: int, target: int) -> ir.Value:
        if source == target:
            return value
        perm = list(range(len(self.analysis.shape(value))))
        perm.insert(ops.axis(target, len(perm)), perm.pop(source))
        return self.transpose(value, perm)

    def slice(self, value: ir.Value, axis: int, start: Size, end: Size, step: int = 1) -> ir.Value:
        if self.opset >= 10:
            return self.op("Slice", value, *(self.size(x) for x in (start, end, axis, step)))
        if step != 1 or not isinstance(start, int) or not isinstance(end, int):
            raise ops.Unknown(f"opset {self.opset} has no Slice with steps or computed ends")
        return self.op("Slice", value, starts=[start], ends=[end], axes=[axis])

    def flip(self, value: ir.Value) -> ir.Value:
        return self.slice(value, 0, -1, -END, -1)

    def reshape(self, value: ir.Value, sizes: Sequence[Size]) -> ir.Value:
        """A Reshape in which a size of 0 means 0."""
        target = self.target(sizes)
        if self.opset >= 14:
            return self.op("Reshape", value, target, allowzero=1)
        if sizes and not all(not isinstance(x, ir.Value) and sym.le(1, x) for x in sizes):
            # Here 0 copies the old size, so an empty tensor first gets 0 for all its sizes.
            count = self.op("Size", value)
            full = self.cast(self.cast(count, ir.DataType.BOOL), ir.DataType.INT64)
            flat = self.op("Reshape", value, self.constant([1] * (len(sizes) - 1) + [-1]))
            value = self.op("Expand", flat, self.concat([self.unsqueeze(full, 0)] * len(sizes), 0))
        result = self.op("Reshape", value, target)
        held = tuple(self.analysis[self.size(x)].scalar or 0 for x in sizes)
        self.analysis.facts[result] = Fact(self.analysis[value].dtype, held)
        return result

    def reshape_as(self, value: ir.Value, parts: Sequence[ir.Value]) -> ir.Value:
        """A Reshape to sizes that are given in parts, however many they are."""
        exact = {"allowzero": 1} if self.opset >= 14 else {}
        return self.op("Reshape", value, self.op("Abs", self.concat(parts, 0)), **exact)

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return (
            value if self.analysis[value].dtype == dtype else self.op("Cast", value, to=int(dtype))
        )

    def filled(self, number: int, dtype: ir.DataType | None, shape: ir.Value) -> ir.Value:
        """A tensor of any type, some of which Expand does not take."""
        if dtype is None:
            raise ops.Unknown("a type is not known")
        return self.cast(self.op("Expand", self.constant(number, np.float32), shape), dtype)

    def fold(self, name: str, values: Iterable[ir.Value]) -> ir.Value:
        """The sum, product or conjunction of one value or more."""
        return functools.reduce(functools.partial(self.op, name), values)

    def is_zero(self, value: ir.Value) -> ir.Value:
        """1 or 0, as int64."""
        return self.cast(self.op("Not", self.cast(value, ir.DataType.BOOL)), ir.DataType.INT64)

    def length(self, value: ir.Value, axis: int) -> ir.Value:
        """One of a tensor's actual sizes."""
        if value not in self._shapes:
            self._shapes[value] = self.op("Shape", value)
        return self.op("Gather", self._shapes[value], self.constant([axis]))

    def sizes(self, sizes: Sequence[Size]) -> ir.Value:
        """A 1-D int64 tensor."""
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
        return self.concat([self.size(size) for size in sizes], 0)

    def target(self, sizes: Sequence[Size]) -> ir.Value:
        """A Reshape's shape. ORT would put -1 in a bare Concat, which fails for empty tensors."""
        value = self.sizes(sizes)
        return value if ops.is_constant(value) else self.op("Abs", value)

    def scalar(self, x: Size) -> ir.Value:
        return self.constant(x) if isinstance(x, int) else self.squeeze(self.size(x), 0)

    def size(self, x: Size) -> ir.Value:
        """An int64 tensor of shape [1]."""
        if isinstance(x, ir.Value):
            return x
        if x not in self._computed:
            self._computed[x] = (
                self.constant([wrapped(x, ir.DataType.INT64)])  # A coefficient may be any number.
                if isinstance(x, int)
                else self._compute(x)
            )
        return self._computed[x]

    def _compute(self, x: sym.Polynomial) -> ir.Value:
        atom = sym.as_atom(x)
        if (found := self._find(x)) is not None:
            return found
        if isinstance(atom, sym.Symbol) and atom in self.analysis.residues:
            exact, dtype = self.analysis.residues[atom]
            return self.cast(self.cast(self.size(exact), dtype), ir.DataType.INT64)
        if isinstance(atom, sym.Symbol):
            raise ops.Unknown("a size is not known before the loop runs")
        if atom is None:
            terms = []
            for atoms, scale in x.terms:
                factors = [self.size(sym.of(each)) for each in atoms]
                factors += [] if atoms and scale == 1 else [self.size(scale)]
                terms.append(self.fold("Mul", factors))
            return self.fold("Add", terms)
        a, b = self.size(atom.a), self.size(atom.b)
        if atom.op == "broadcast":
            is_one = self.cast(self.op("Equal", a, self.size(1)), ir.DataType.INT64)
            return self.op("Add", a, self.op("Mul", is_one, self.op("Sub", b, a)))
        if atom.op in ("min", "max") and self.opset >= 12:
            return self.op(atom.op.title(), a, b)
        if atom.op in ("min", "max") and self.opset >= 9:
            return self.op(
                "Where", self.op("Less", a, b), *((a, b) if atom.op == "min" else (b, a))
            )
        if not sym.le(1, atom.b) and self.divides_by_zero and sym.le(0, atom.b):
            b = self.op("Add", b, self.is_zero(b))
        elif not sym.le(1, atom.b):
            raise ops.Unknown("a size cannot be computed before the loop runs")
        if self.opset < 10:
            raise ops.Unknown("a size cannot be computed before the loop runs")
        rest = self.op("Mod", a, b)
        return rest if atom.op == "mod" else self.op("Div", self.op("Sub", a, rest), b)

    def _find(self, x: Int) -> ir.Value | None:
        """Read `x` off a value, outside every loop in which `x` does not change."""
        is_symbol = isinstance(sym.as_atom(x), sym.Symbol)
        for value in itertools.islice(self._earlier(), _SEARCHED if is_symbol else _GLANCED):
            fact = self.analysis[value]
            is_size = x in (fact.shape or ()) and not fact.sequence
            if not is_size and (x not in (fact.elements or ()) or not _is_index(fact.dtype)):
                continue
            loop = self.analysis.loop_round(value.graph)
            if loop is not None and not (
                sym.as_atom(x) and self.analysis.varies(x, ops.body(loop))
            ):
                continue
            if is_size:
                return self.length(value, (fact.shape or ()).index(x))
            flat = self.cast(value, ir.DataType.INT64)
            if fact.rank != 1:
                flat = self.op("Reshape", flat, self.constant([-1]))
            if fact.scalar is not None:
                return flat
            return self.op("Gather", flat, self.constant([(fact.elements or ()).index(x)]))
        return None

    def _earlier(self) -> Iterator[ir.Value]:
        """The iteration numbers, the model's inputs, then what `near` reads, nearest first."""
        graphs = list(self.analysis.enclosing(self.graph))
        owners = [owner for graph in graphs if (owner := self.analysis.owner(graph)) is not None]
        yield from (ops.body(node).inputs[0] for node in owners if ops.op(node) == "Loop")
        yield from graphs[-1].inputs[: _SEARCHED // 2]
        queue, seen = collections.deque([self._near, *owners] if self._near else owners), set()
        while queue:
            for value in self.analysis.reads(queue.popleft()):
                if value not in seen and value.graph is not None:
                    seen.add(value)
                    yield value
                    if (producer := value.producer()) is not None:
                        queue.append(producer)


def _is_index(dtype: ir.DataType | None) -> bool:
    return dtype is not None and (dtype.is_integer() or dtype == ir.DataType.BOOL)
