"""Turns a Python function that writes a Loop or a Scan into an entry of the benchmark.

A *width* is a size that is fixed in the model. A *free size* has a capital letter for a name, and
each request chooses its value.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from bench.decoders.builder import Builder
from bench.fused import models

from .cases import ROUNDING_ERROR, Case, Feeds, Loop, Sizes, close

Dims = Sequence[int | str]
Step = Callable[..., list[str]]

MICROSOFT = "com.microsoft"
_QUICK_WIDTH, _QUICK_SIZE = 16, 6


class Graph(Builder):
    """A builder that also writes inputs and loops.

    A loop's first states and sequences must be inputs or constants, whose types it copies.
    """

    def __init__(self) -> None:
        super().__init__()
        self.error = ROUNDING_ERROR
        """How far our results may be from stock ORT's."""
        self._types: dict[str, tuple[int, Dims | None]] = {}
        self._inputs: dict[str, Callable[[np.random.Generator, Sizes], Any]] = {}

    def feed(self, dims: Dims, dtype: str, draw: Callable[[np.random.Generator, Any], Any]) -> str:
        """Add an input whose values `draw` makes from a generator and a shape."""

        def values(random: np.random.Generator, sizes: Sizes) -> Any:
            shape = [sizes[n] if isinstance(n, str) else n for n in dims]
            return np.asarray(draw(random, shape)).astype(dtype)

        name = self._name("input")
        self._inputs[name] = values
        self._types[name] = helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dims
        return name

    def normal(self, *dims: int | str, dtype: str = "f4") -> str:
        return self.feed(dims, dtype, lambda random, shape: random.standard_normal(shape))

    def uniform(self, *dims: int | str, low: float = 0, high: float = 1, dtype: str = "f4") -> str:
        return self.feed(dims, dtype, lambda random, shape: random.uniform(low, high, shape))

    def filled(self, *dims: int | str, value: float = 0, dtype: str = "f4") -> str:
        return self.feed(dims, dtype, lambda _, shape: np.full(shape, value))

    def count(self, size: str) -> str:
        """Add a scalar input that holds a free size."""
        name = self.filled(dtype="i8")
        self._inputs[name] = lambda _, sizes: np.array(sizes[size])
        return name

    def typed(self, value: Any, dtype: str) -> str:
        """Add a constant of exactly this type."""
        name = self.constant(value)
        self.constants[name] = np.asarray(value).astype(dtype)
        return name

    def integers(self, *shape: int, low: int, high: int, dtype: str) -> str:
        """Add a constant of random integers from `low` up to, but without, `high`."""
        return self.typed(self._random.integers(low, high, shape), dtype)

    def scan(
        self, step: Step, states: list[str], sequences: list[str], stacks: Sequence[int] = ()
    ) -> list[str]:
        """Add a Scan along axis 0, and return its outputs.

        `step` takes the states and a slice of each sequence. It returns the next states, then a
        piece of each stacked output. `stacks` holds the element types of those pieces.
        """
        state_types = [self._type_of(x) for x in states]
        slices = [(kind, dims and dims[1:]) for kind, dims in map(self._type_of, sequences)]
        results = [*state_types, *((kind, None) for kind in stacks)]
        body = self._body(step, state_types + slices, results)
        inputs = *states, *sequences
        return self._node("Scan", inputs, results, body=body, num_scan_inputs=len(sequences))

    def while_loop(
        self, step: Step, limit: str, states: list[str], stacks: Sequence[int] = ()
    ) -> list[str]:
        """Add a Loop of at most `limit` steps, or with no trip count if `limit` is empty.

        `step` takes the step's number, the condition and the states. It returns the next
        condition, and then what the step of a Scan returns.
        """
        state_types = [self._type_of(x) for x in states]
        number, condition = (TensorProto.INT64, ()), (TensorProto.BOOL, ())
        results = [*state_types, *((kind, None) for kind in stacks)]
        body = self._body(step, [number, condition, *state_types], [condition, *results])
        return self._node("Loop", (limit, self.constant(True), *states), results, body=body)

    def for_loop(
        self, step: Step, count: str, states: list[str], stacks: Sequence[int] = ()
    ) -> list[str]:
        """Add a Loop of `count` steps, whose `step` neither takes nor returns a condition."""
        return self.while_loop(
            lambda number, going, *values: [going, *step(number, *values)], count, states, stacks
        )

    def case(self, outputs: list[str], sizes: Sizes) -> Case:
        """Return the finished model, which gives these outputs of its loops."""

        def described(names: Sequence[str]) -> list[onnx.ValueInfoProto]:
            return [helper.make_tensor_value_info(name, *self._types[name]) for name in names]

        def feeds_for(sizes: Sizes) -> Feeds:
            random = np.random.default_rng(1)
            return {name: values(random, sizes) for name, values in self._inputs.items()}

        weights = [numpy_helper.from_array(x, name) for name, x in self.constants.items()]
        inputs = described(list(self._inputs))
        graph = helper.make_graph(self.nodes, "main", inputs, described(outputs), weights)
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid(MICROSOFT, 1)]
        model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
        return Case(model, feeds_for, sizes, partial(close, error=self.error))

    def _type_of(self, name: str) -> tuple[int, Dims | None]:
        if name in self.constants:
            array = self.constants[name]
            return helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
        return self._types[name]

    def _body(self, step: Step, inputs: Sequence[Any], outputs: Sequence[Any]) -> onnx.GraphProto:
        """Return the graph that `step` writes, given the types of its inputs and outputs."""
        outer_nodes = self.take_nodes()
        parameters = [helper.make_tensor_value_info(self._name("value"), *x) for x in inputs]
        taken = [parameter.name for parameter in parameters]
        results = []
        for name, kind in zip(step(*taken), outputs, strict=True):
            distinct = self("Identity", name) if name in taken else name
            taken.append(distinct)
            results.append(helper.make_tensor_value_info(distinct, *kind))
        body = helper.make_graph(self.nodes, self._name("body"), parameters, results)
        self.nodes = outer_nodes
        return body

    def _node(
        self, op: str, inputs: Sequence[str], types: Sequence[Any], **attributes: Any
    ) -> list[str]:
        outputs = self.several(len(types), op, *inputs, **attributes)
        self._types.update(zip(outputs, types, strict=True))
        return outputs


def written(name: str, write: Callable[..., list[str]], *widths: int, **sizes: int) -> Loop:
    """Return the entry for `write`, which takes a `Graph` and the widths, and returns outputs."""

    def build(quick: bool) -> Case:
        g = Graph()
        if not quick:
            return g.case(write(g, *widths), sizes)
        outputs = write(g, *(min(width, _QUICK_WIDTH) for width in widths))
        return g.case(outputs, {key: min(size, _QUICK_SIZE) for key, size in sizes.items()})

    return Loop(name, build)


def borrowed(name: str, make: Callable[..., models.Case], *sizes: int) -> Loop:
    """Return the entry for a loop of `bench.fused`, whose inputs have fixed sizes."""

    def build(quick: bool) -> Case:
        case = make(*(min(size, _QUICK_SIZE) if quick else size for size in sizes))
        return Case(case.model, lambda _: case.feeds)

    return Loop(name, build)
