"""Writes the C++ that accumulates a reduction: its variables, each term, and the result.

The assignment `y[i] = sum over k of x[i, k]` takes one of three forms:

    scalar              float total = 0;  for k: total += x[i, k];            y[i] = total
    vectors along i     vec total = 0;    for k: total += x[i:i+16, k];       y[i:i+16] = total
    vectors along k     vec total = 0;    for k by 16: total += x[i, k:k+16]; y[i] = fold(total)

In the last form, the lanes past the end of `k` must leave `total` as it is. ArgMax and ArgMin keep
a second variable, `place`, with the iteration in which `total` last changed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

from onnx_ir import DataType

from .. import cxx
from ..cxx import TYPES, strip_parens
from ..cxx.writer import Writer
from ..ir import expr
from ..ir.expr import BOOL, INT64, Expr
from ..ir.program import ARG_OPS, Assign
from .vectors import VectorWriter


class Accumulator(ABC):
    """Writes one reduction of a loop nest. Its `number` tells its variables from the others'."""

    def __init__(self, writer: Writer, assign: Assign, number: int) -> None:
        self._writer = writer
        self._op = assign.reduce_op
        self._term = assign.value
        self._counter = assign.reduce_axes[0].symbol if self._op in ARG_OPS else None
        self._identity = expr.identity(self._op, self._term.dtype)
        self._total = f"total{number}"
        self._place = f"place{number}"
        self._next = f"next{number}"
        self._better = f"better{number}"

    @property
    def _is_dot_product(self) -> bool:
        """Whether each term is a product of floats, which a fused multiply-add can take."""
        term = self._term
        return self._op == "add" and term.op == "mul" and term.dtype.is_floating_point()

    @abstractmethod
    def declare(self) -> None:
        """Write the variables, before the loops over the reduced axes."""

    @abstractmethod
    def add_term(self) -> None:
        """Write the body of those loops."""

    def result(self) -> str:
        """Return the value to store after those loops."""
        return self._place if self._op in ARG_OPS else self._total


class ScalarAccumulator(Accumulator):
    """Writes a reduction with no vectors. `scalar` writes an expression."""

    def __init__(
        self, writer: Writer, assign: Assign, number: int, scalar: Callable[[Expr], str]
    ) -> None:
        super().__init__(writer, assign, number)
        self._scalar = scalar

    def declare(self) -> None:
        total_type = TYPES[self._term.dtype]
        self._writer.line(f"{total_type} {self._total} = {self._scalar(self._identity)};")
        if self._op in ARG_OPS:
            self._writer.line(f"i64 {self._place}{{}};")

    def add_term(self) -> None:
        total, term = self._total, self._term
        if self._op in ARG_OPS:
            self._keep_if_better()
        elif self._is_dot_product:
            self._writer.line(f"{total} = fma({', '.join(map(self._scalar, term.args))}, {total});")
        else:
            updated = cxx.operation(self._op, term.dtype, total, f"({self._scalar(term)})")
            self._writer.line(f"{total} = {strip_parens(updated)};")

    def _keep_if_better(self) -> None:
        best, term = self._total, self._next
        self._writer.line(f"const auto {term} = {self._scalar(self._term)};")
        is_better = f"{term} {'>' if self._op == 'argmax' else '<'} {best}"
        is_first_nan = f"{term} != {term} && {best} == {best}"
        with self._writer.only_if(f"{is_better} || ({is_first_nan})"):
            self._writer.line(f"{best} = {term}, {self._place} = {self._counter};")


class VectorAccumulator(Accumulator):
    """Writes a reduction on vectors. It `folds_lanes` if they run along a reduced axis."""

    def __init__(
        self, writer: Writer, assign: Assign, number: int, vectors: VectorWriter, folds_lanes: bool
    ) -> None:
        super().__init__(writer, assign, number)
        self._vectors = vectors
        self._folds_lanes = folds_lanes
        # Along any other axis, the lanes past the end are simply never stored.
        self._tail_mask = vectors.tail_mask if folds_lanes else None

    def declare(self) -> None:
        total_type = self._vectors.vector_type(self._term.dtype)
        self._writer.line(f"{total_type} {self._total} = {self._vectors.splat(self._identity)};")
        if self._op in ARG_OPS:
            self._writer.line(f"v::Mask<{total_type}> {self._place}{{}};")

    def add_term(self) -> None:
        if self._op in ARG_OPS:
            self._keep_if_better()
            return
        vectors, total, term = self._vectors, self._total, self._term
        if self._is_dot_product:
            updated = f"v::fma({', '.join(map(vectors.vector, term.args))}, {total})"
        else:
            updated = vectors.operation(
                self._op, term.dtype, term.dtype, total, vectors.vector(term)
            )
        if self._tail_mask:
            self._writer.line(f"const auto {self._next} = {updated};")
            masked = f"v::choose({self._tail_mask}, {self._next}, {total})"
            updated = f"{vectors.remaining} >= {vectors.lanes} ? {self._next} : {masked}"
        self._writer.line(f"{total} = {updated};")

    def _keep_if_better(self) -> None:
        best, place, term, better = self._total, self._place, self._next, self._better
        is_better = f"v::{'above' if self._op == 'argmax' else 'under'}({term}, {best})"
        if self._tail_mask:
            is_better = f"v::both({is_better}, {self._tail_mask})"
        iteration = str(self._counter)
        if self._folds_lanes:
            iteration += f" / {self._vectors.lanes}"
        line = self._writer.line
        line(f"const auto {term} = {self._vectors.vector(self._term)};")
        line(f"const auto {better} = {is_better};")
        line(f"{best} = {better} ? {term} : {best};")
        line(f"{place} = {better} ? v::splat<decltype({place})>({iteration}) : {place};")

    def result(self) -> str:
        if self._op in ARG_OPS:
            if self._folds_lanes:
                return f"v::place_of({self._total}, {self._place}, {self._fold()})"
            return f"v::convert<{self._vectors.vector_type(INT64)}>({self._place})"
        if self._folds_lanes:
            return f"{TYPES[self._term.dtype]}(v::across({self._total}, {self._fold()}))"
        return self._total

    def _fold(self) -> str:
        """Return a lambda that combines two vectors of partial results, of any width."""
        dtype = self._term.dtype
        lane_type = DataType.INT32 if dtype.bitwidth < 32 and dtype != BOOL else dtype
        op = ARG_OPS.get(self._op, self._op)
        combined = self._vectors.operation(op, lane_type, dtype, "a", "b")
        return f"[](auto a, auto b) LAMBDA {{ return {combined}; }}"
