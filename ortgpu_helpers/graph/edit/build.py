"""Adds nodes to a graph, in the model's own opset, and keeps the analysis up to date.

A `Builder` takes operator names and values, and gives the new nodes' outputs. It can also turn a
symbolic size back into nodes that compute it. If `x` has the shape `[n, 3]`:

    Builder.before(analysis, node).size(2 * n)   ->   Mul(Gather(Shape(x), [0]), [2])
"""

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
"""An end for Slice that lies past any axis."""

PLACEHOLDER_NAME = "ortgpu"
"""The placeholder that every new value has for a name, until `names.make_unique` runs."""

# How many earlier values are searched for one that holds an expression. A symbol has no other
# source, so its search is long. A compound expression can be computed from its parts instead.
_MAX_VALUES_FOR_SYMBOL = 2000
_MAX_VALUES_FOR_COMPOUND = 40
_MAX_MODEL_INPUTS = _MAX_VALUES_FOR_SYMBOL // 2  # The rest of a search is kept for nearby values.

# Before opset 21, ORT has no kernels of these operators for 8-bit floats.
_LACKING_FLOAT8 = ("Reshape", "Shape", "Size", "Transpose")

Size = Int | ir.Value
"""An integer, given either as an expression or as an int64 tensor of shape [1]."""


def new_value() -> ir.Value:
    """Return a value with a placeholder name, which `names.make_unique` will make unique."""
    return ir.Value(name=PLACEHOLDER_NAME)


class Builder:
    """Adds nodes just before or after an `anchor` node, or at the end of a graph.

    A symbolic size is computed from the shapes and elements of the values that the node `near`
    depends on. If none of those holds one of its symbols, the method raises `ops.Unknown`. The
    nodes added until then stay in the graph as dead code.
    """

    def __init__(
        self,
        analysis: Analysis,
        graph: ir.Graph,
        anchor: ir.Node | None,
        near: ir.Node | None,
        after: bool = False,
    ) -> None:
        self.analysis = analysis
        self.graph = graph
        self.opset = analysis.opsets[""]
        self.allows_zero_divisor = False
        """Whether to allow a divisor that may be 0, by dividing by 1 in that case."""
        self._anchor = anchor
        self._near = near
        self._after = after
        self._shapes: dict[ir.Value, ir.Value] = {}
        self._computed: dict[Int, ir.Value] = {}

    @classmethod
    def before(cls, analysis: Analysis, node: ir.Node) -> Builder:
        """Return a builder that inserts nodes just before `node`."""
        return cls(analysis, ops.home(node), anchor=node, near=node)

    @classmethod
    def after(cls, analysis: Analysis, node: ir.Node) -> Builder:
        """Return a builder that inserts nodes just after `node`, in the order they are made."""
        return cls(analysis, ops.home(node), anchor=node, near=node, after=True)

    @classmethod
    def at_end(cls, analysis: Analysis, graph: ir.Graph) -> Builder:
        """Return a builder that appends nodes to `graph`."""
        return cls(analysis, graph, anchor=None, near=None)

    def add(self, node: ir.Node) -> None:
        """Insert a node at the builder's position, without analysing it."""
        if self._anchor is None:
            self.graph.append(node)
        elif self._after:
            self.graph.insert_after(self._anchor, node)
            self._anchor = node
        else:
            self.graph.insert_before(self._anchor, node)

    def op(self, name: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Add a node with one output, infer the output's fact, and return the output."""
        if name in _LACKING_FLOAT8 and self.opset < 21:
            dtype = self.analysis[inputs[0]].dtype
            if dtype is not None and dtype.name.startswith("FLOAT8"):
                return self._op_in_float32(name, dtype, inputs, attributes)
        node = ir.node(name, inputs, attributes, outputs=[new_value()], name="")
        self.add(node)
        self.analysis.visit(node)
        return node.outputs[0]

    def _op_in_float32(
        self,
        name: str,
        dtype: ir.DataType,
        inputs: Sequence[ir.Value | None],
        attributes: dict[str, Any],
    ) -> ir.Value:
        """Apply an operator to a float32 copy of its first input, which has type `dtype`."""
        widened = self.op("Cast", inputs[0], to=int(ir.DataType.FLOAT))
        if name == "Shape":  # ORT's optimiser would remove a Cast that only a Shape reads.
            widened = self.op("Neg", widened)
        result = self.op(name, widened, *inputs[1:], **attributes)
        if name in ("Shape", "Size"):
            return result
        return self.op("Cast", result, to=int(dtype), saturate=0)

    def constant(self, values: Any, dtype: Any = np.int64) -> ir.Value:
        """Return a constant tensor, made of anything that `np.array` accepts."""
        tensor = ir.Tensor(np.array(values, dtype))
        if self.opset >= 9:
            return self.op("Constant", value=ir.AttrTensor("value", tensor))
        weight = new_value()  # Before opset 9, a Constant node can hold only floats.
        weight.const_value = tensor
        ops.adopt(self.graph, weight)
        return weight

    # Tensor operations. Most add no node where they would change nothing.

    def _op_with_axes(self, name: str, value: ir.Value, axes: Sequence[int]) -> ir.Value:
        if self.opset < 13:
            return self.op(name, value, axes=list(axes))
        return self.op(name, value, self.constant(axes))

    def unsqueeze(self, value: ir.Value, *axes: int) -> ir.Value:
        return self._op_with_axes("Unsqueeze", value, axes) if axes else value

    def squeeze(self, value: ir.Value, *axes: int) -> ir.Value:
        return self._op_with_axes("Squeeze", value, axes) if axes else value

    def concat(self, parts: Sequence[ir.Value], axis: int) -> ir.Value:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def transpose(self, value: ir.Value, perm: Sequence[int]) -> ir.Value:
        return value if sorted(perm) == list(perm) else self.op("Transpose", value, perm=list(perm))

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if self.analysis[value].dtype == dtype:
            return value
        return self.op("Cast", value, to=int(dtype))

    def move_axis(self, value: ir.Value, source: int, target: int) -> ir.Value:
        """Move one axis to another position, as `np.moveaxis` does."""
        if source == target:
            return value
        perm = list(range(len(self.analysis.shape(value))))
        target = ops.axis(target, len(perm))
        moved = perm.pop(source)
        perm.insert(target, moved)
        return self.transpose(value, perm)

    def slice(self, value: ir.Value, axis: int, start: Size, end: Size, step: int = 1) -> ir.Value:
        """Slice along one axis. Raise `ops.Unknown` if the opset cannot express the slice."""
        if self.opset >= 10:
            return self.op("Slice", value, *(self.size(x) for x in (start, end, axis, step)))
        if step != 1 or not isinstance(start, int) or not isinstance(end, int):
            raise ops.Unknown(f"opset {self.opset} has no Slice with steps or computed ends")
        return self.op("Slice", value, starts=[start], ends=[end], axes=[axis])

    def flip(self, value: ir.Value) -> ir.Value:
        """Reverse the first axis."""
        return self.slice(value, axis=0, start=-1, end=-END, step=-1)

    def reshape(self, value: ir.Value, sizes: Sequence[Size]) -> ir.Value:
        """Reshape to exactly these sizes. A size of 0 means 0, in every opset."""
        target = self.target(sizes)
        if self.opset >= 14:
            return self.op("Reshape", value, target, allowzero=1)
        if any(isinstance(size, ir.Value) or not sym.le(1, size) for size in sizes):
            value = self._zero_sizes_if_empty(value, len(sizes))
        result = self.op("Reshape", value, target)
        shape = tuple(self.analysis[self.size(size)].scalar or 0 for size in sizes)
        self.analysis.facts[result] = Fact(self.analysis[value].dtype, shape)
        return result

    def _zero_sizes_if_empty(self, value: ir.Value, rank: int) -> ir.Value:
        """Reshape to `[1, ..., 1, count]`, or to `[0, ..., 0]` if the tensor is empty.

        Before opset 14, a 0 in a Reshape's target copies the input's size on that axis. After this
        step, the size that it copies is 0.
        """
        count = self.op("Size", value)
        one_or_zero = self.cast(self.cast(count, ir.DataType.BOOL), ir.DataType.INT64)
        flat = self.op("Reshape", value, self.constant([1] * (rank - 1) + [-1]))
        return self.op("Expand", flat, self.concat([self.unsqueeze(one_or_zero, 0)] * rank, 0))

    def reshape_as(self, value: ir.Value, parts: Sequence[ir.Value]) -> ir.Value:
        """Reshape to the concatenation of some lists of sizes, whose lengths need not be known."""
        attributes = {"allowzero": 1} if self.opset >= 14 else {}
        target = self.op("Abs", self.concat(parts, 0))  # See `target` for the Abs.
        return self.op("Reshape", value, target, **attributes)

    def filled(self, number: int, dtype: ir.DataType | None, shape: ir.Value) -> ir.Value:
        """Return a tensor full of one number. It is cast afterwards, as Expand lacks some types."""
        if dtype is None:
            raise ops.Unknown("a type is not known")
        return self.cast(self.op("Expand", self.constant(number, np.float32), shape), dtype)

    def fold(self, name: str, values: Iterable[ir.Value]) -> ir.Value:
        """Combine one or more values from left to right, with a binary operator such as "Add"."""
        return functools.reduce(functools.partial(self.op, name), values)

    def is_zero(self, value: ir.Value) -> ir.Value:
        """Return an int64 tensor that is 1 where `value` is 0, and 0 elsewhere."""
        return self.cast(self.op("Not", self.cast(value, ir.DataType.BOOL)), ir.DataType.INT64)

    # Sizes as int64 tensors

    def length(self, value: ir.Value, axis: int) -> ir.Value:
        """Return the size that `value` has on one axis at run time, as a tensor of shape [1]."""
        if value not in self._shapes:
            self._shapes[value] = self.op("Shape", value)
        return self.op("Gather", self._shapes[value], self.constant([axis]))

    def sizes(self, sizes: Sequence[Size]) -> ir.Value:
        """Return the sizes as a 1-D tensor."""
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
        return self.concat([self.size(size) for size in sizes], 0)

    def target(self, sizes: Sequence[Size]) -> ir.Value:
        """Return the sizes as the second input of a Reshape.

        ORT's optimiser replaces one computed size of a Concat that feeds a Reshape by -1, which
        fails for empty tensors. An Abs in between prevents that.
        """
        value = self.sizes(sizes)
        return value if ops.is_constant(value) else self.op("Abs", value)

    def scalar(self, x: Size) -> ir.Value:
        """Return `x` as a tensor of rank 0."""
        return self.constant(x) if isinstance(x, int) else self.squeeze(self.size(x), 0)

    def size(self, x: Size) -> ir.Value:
        """Return `x` as a tensor of shape [1]. Each expression is computed only once."""
        if isinstance(x, ir.Value):
            return x
        if x not in self._computed:
            if isinstance(x, int):  # A polynomial's coefficient may lie outside int64.
                self._computed[x] = self.constant([wrapped(x, ir.DataType.INT64)])
            else:
                self._computed[x] = self._compute(x)
        return self._computed[x]

    def _compute(self, x: sym.Polynomial) -> ir.Value:
        """Read an expression from an earlier value, or else compute it from its parts."""
        existing = self._read_from_earlier_value(x)
        if existing is not None:
            return existing
        atom = sym.as_atom(x)
        if atom is None:
            return self._compute_terms(x)
        if isinstance(atom, sym.Call):
            return self._compute_call(atom)
        if atom not in self.analysis.residues:
            raise ops.Unknown("a size is not known before the loop runs")
        exact, dtype = self.analysis.residues[atom]
        return self.cast(self.cast(self.size(exact), dtype), ir.DataType.INT64)

    def _compute_terms(self, x: sym.Polynomial) -> ir.Value:
        """Compute a polynomial as a sum of products."""
        terms = []
        for atoms, coefficient in x.terms:
            factors = [self.size(sym.of(atom)) for atom in atoms]
            if coefficient != 1 or not atoms:
                factors.append(self.size(coefficient))
            terms.append(self.fold("Mul", factors))
        return self.fold("Add", terms)

    def _compute_call(self, call: sym.Call) -> ir.Value:
        """Compute a broadcast, a minimum, a maximum, a quotient or a remainder."""
        a, b = self.size(call.a), self.size(call.b)
        if call.op == "broadcast":
            a_is_one = self.cast(self.op("Equal", a, self.size(1)), ir.DataType.INT64)
            return self.op("Add", a, self.op("Mul", a_is_one, self.op("Sub", b, a)))
        if call.op in ("min", "max") and self.opset >= 12:
            return self.op("Min" if call.op == "min" else "Max", a, b)
        if call.op in ("min", "max") and self.opset >= 9:  # Min and Max take only floats here.
            if_less, otherwise = (a, b) if call.op == "min" else (b, a)
            return self.op("Where", self.op("Less", a, b), if_less, otherwise)
        if not sym.le(1, call.b):
            if not (self.allows_zero_divisor and sym.le(0, call.b)):
                raise ops.Unknown("a size cannot be computed before the loop runs")
            b = self.op("Add", b, self.is_zero(b))
        if self.opset < 10:  # There is no Mod yet. An older minimum or maximum ends here too.
            raise ops.Unknown("a size cannot be computed before the loop runs")
        remainder = self.op("Mod", a, b)
        if call.op == "mod":
            return remainder
        return self.op("Div", self.op("Sub", a, remainder), b)  # Div alone rounds towards zero.

    def _read_from_earlier_value(self, x: Int) -> ir.Value | None:
        """Read `x` from an earlier value's shape or elements, or return None if none holds it."""
        is_symbol = isinstance(sym.as_atom(x), sym.Symbol)
        limit = _MAX_VALUES_FOR_SYMBOL if is_symbol else _MAX_VALUES_FOR_COMPOUND
        for value in itertools.islice(self._earlier_values(), limit):
            fact = self.analysis[value]
            shape = fact.shape or ()
            is_size = x in shape and not fact.sequence
            holds_x = is_size or (_is_integer_or_bool(fact.dtype) and x in (fact.elements or ()))
            if not holds_x or not self._is_good_source(value, x):
                continue
            if is_size:
                return self.length(value, shape.index(x))
            return self._read_element(value, fact, x)
        return None

    def _is_good_source(self, value: ir.Value, x: Int) -> bool:
        """Return whether to read `x` from `value`.

        A value in a loop serves only for an atom that changes in that loop. Anything else is better
        read outside, where later rewrites can hoist the nodes that depend on it.
        """
        loop = self.analysis.enclosing_loop(value.graph)
        if loop is None:
            return True
        return sym.as_atom(x) is not None and self.analysis.varies(x, ops.body(loop))

    def _read_element(self, value: ir.Value, fact: Fact, x: Int) -> ir.Value:
        """Return the element of `value` that equals `x`, as a tensor of shape [1]."""
        flat = self.cast(value, ir.DataType.INT64)
        if fact.rank != 1:
            flat = self.op("Reshape", flat, self.constant([-1]))
        if fact.scalar is not None:
            return flat
        return self.op("Gather", flat, self.constant([(fact.elements or ()).index(x)]))

    def _earlier_values(self) -> Iterator[ir.Value]:
        """Yield values that are available at the builder's position, the best sources first.

        The iteration numbers come first, then the model's inputs. Then come the values that `near`
        and the enclosing nodes depend on, breadth first.
        """
        graphs = list(self.analysis.enclosing(self.graph))
        owners = [owner for owner in map(self.analysis.owner, graphs) if owner is not None]
        yield from (ops.body(node).inputs[0] for node in owners if ops.op(node) == "Loop")
        yield from graphs[-1].inputs[:_MAX_MODEL_INPUTS]
        queue = collections.deque([self._near, *owners] if self._near else owners)
        seen = set()
        while queue:
            for value in self.analysis.reads(queue.popleft()):
                if value not in seen and value.graph is not None:
                    seen.add(value)
                    yield value
                    producer = value.producer()
                    if producer is not None:
                        queue.append(producer)


def _is_integer_or_bool(dtype: ir.DataType | None) -> bool:
    return dtype is not None and (dtype.is_integer() or dtype == ir.DataType.BOOL)
