"""Writes a loop nest or a matrix product as a C++ function of its buffers.

The assignment `for i0 < d0: h[i0] = tanh(a[i0])` becomes, in short,

    (const Threads& threads, float* p0, const float* p1, const i64 d0) {
      for (i64 i0 = 0; i0 < d0; i0 += 16)
        v::store(&p0[i0], v::tanh(v::load(&p1[i0], d0 - i0)), d0 - i0);
    }

Buffers are named by position, and the text has no function name. So stages that do the same to
other buffers, as the layers of a network do, get the same text and can share one function.
"""

from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack, contextmanager

from ... import symbolic as sym
from .. import cxx
from ..cxx import TYPES, integer, strip_parens
from ..cxx.writer import Writer
from ..ir import expr, program
from ..ir.expr import TRUE, Buffer, Expr
from ..ir.program import Assign, Axes, Axis, stride
from ..kernel import free_symbols
from .geometry import CACHE_LINE_FLOATS
from .nests import transposed_axes
from .products import MatmulCall
from .reductions import Accumulator, ScalarAccumulator, VectorAccumulator
from .stages import Leaf, LoopNest, flat_statements
from .vectors import VectorWriter

_PREFETCH_STEPS = 2  # How far ahead a step prefetches. Two short steps cover a miss of the cache.
# Reading a product's weights takes as long as multiplying so many rows with them.
_ROWS_PER_L2_READ, _ROWS_PER_MEMORY_READ = 4, 16


def element_text(load: Expr, pointer: str, write_load: Callable[[Expr], str]) -> str:
    """Return the C++ for a load through a `pointer`. `write_load` writes those in its index."""
    assert load.buffer is not None
    offset = expr.flatten(load.args, load.buffer.shape)
    if offset.symbolic is None:
        text = cxx.expression(offset, write_load)
    else:
        text = integer(offset.symbolic)
    return f"{pointer}[{strip_parens(text)}]"


class StageFunction(Writer):
    """The function of one stage. A call passes `threads`, the `buffers` and then the `symbols`."""

    def __init__(
        self,
        stage: Leaf,
        vector_bytes: int,
        parallel_axis: Axis | None,
        weights_exceed_l2: bool,
        tile_starts: Set[sym.Symbol],
        step: sym.Symbol,
    ) -> None:
        """Write the function. With a `parallel_axis`, it does only the range `low` to `high` of it.

        `tile_starts` are the symbols that say where the current tile of rows begins, and `step` is
        the counter of the outermost loop.
        """
        super().__init__()
        block = flat_statements([stage])
        used = program.buffers(block)
        in_registers = stage.in_registers if isinstance(stage, LoopNest) else set()
        self.buffers = [buffer for buffer in used if buffer not in in_registers]
        self.symbols = free_symbols(block)
        self._pointers = {buffer: f"p{k}" for k, buffer in enumerate(self.buffers)}
        registers = (buffer for buffer in used if buffer in in_registers)
        self._registers = {buffer: f"v{k}" for k, buffer in enumerate(registers)}
        self._parameters = self._parameter_types(written=set(program.writes(block)))
        self._parallel_axis = parallel_axis
        self._tile_starts = tile_starts
        self._step = step
        with self.braces():
            if isinstance(stage, MatmulCall):
                self._product(stage, vector_bytes, weights_exceed_l2)
            elif len(stage.assigns) == 1 and (axes := transposed_axes(stage.assigns[0])):
                self._transpose(stage.assigns[0], *axes)
            else:
                self._nest(stage)

    def _parameter_types(self, written: Set[Buffer]) -> dict[str, str]:
        """Return the C++ type of each parameter, by name."""
        types = {"threads": "const Threads&"}
        for buffer, name in self._pointers.items():
            if buffer.kind == "fault":  # It is passed as its number, to be reported in `status`.
                types |= {"status": "Status*", name: "u64"}
            else:
                qualifier = "" if buffer in written else "const "
                types[name] = f"{qualifier}{TYPES[buffer.dtype]}* __restrict"
        return types | dict.fromkeys(self.symbols, "const i64")

    @property
    def _formals(self) -> str:
        return ", ".join(f"{c_type} {name}" for name, c_type in self._parameters.items())

    @property
    def text(self) -> str:
        """The function from its parameter list on."""
        bounds = ", i64 low, i64 high" if self._parallel_axis else ""
        return f"({self._formals}{bounds}) " + "\n".join(self.lines)

    def threaded_wrapper(self, nest: LoopNest, name: str) -> str:
        """Return a function that shares the parallel axis among threads, which call `name`."""
        axis = self._parallel_axis
        assert axis is not None
        unit = CACHE_LINE_FLOATS if axis == nest.vector_axis else 1  # No vector may be split.
        arguments = ", ".join(self._parameters)
        part = f"[&](i64 low, i64 high) OUT_OF_LINE {{ {name}({arguments}, low, high); }}"
        share = f"threads.share({integer(axis.extent)}, {unit}, {integer(nest.cycles)}, {part});"
        return f"({self._formals}) {{\n  {share}\n}}"

    def _element(self, load: Expr) -> str:
        assert load.buffer is not None
        if load.buffer in self._registers:
            return self._registers[load.buffer]
        return element_text(load, self._pointers[load.buffer], self._element)

    def _scalar(self, x: Expr) -> str:
        return strip_parens(cxx.expression(x, self._element))

    @contextmanager
    def _loops(self, axes: Axes, vector_axis: Axis | None = None, lanes: int = 1) -> Iterator[None]:
        """Open a loop for each axis. That of the vectors is innermost."""
        with ExitStack() as stack:
            for axis in sorted(axes, key=lambda axis: axis == vector_axis):
                i, low, high = axis.symbol, "0", integer(axis.extent)
                if axis == self._parallel_axis:
                    low, high = "low", "high"
                step = lanes if axis == vector_axis else 1
                head = f"for (i64 {i} = {low}; {i} < {high}; {i} += {step})"
                stack.enter_context(self.braces(head))
            yield

    def _nest(self, nest: LoopNest) -> None:
        vectors = self._vector_writer(nest)
        with self._loops(nest.axes, nest.vector_axis, nest.lanes):
            if nest.assigns[0].reduce_op:
                self._reductions(nest, vectors)
                return
            for access in dict.fromkeys(self._accesses_to_prefetch(nest)):
                self.line(f"__builtin_prefetch(&{self._element(access)});")
            for assign in nest.assigns:
                text = vectors.vector(assign.value) if vectors else self._scalar(assign.value)
                self._store(assign, text, vectors)

    def _vector_writer(self, nest: LoopNest) -> VectorWriter | None:
        axis = nest.vector_axis
        if axis is None:
            return None
        fills_vectors = sym.mod(axis.extent, nest.lanes) == 0
        remaining = None if fills_vectors else f"{integer(axis.extent)} - {axis.symbol}"
        return VectorWriter(axis.symbol, nest.lanes, remaining, self._element, self._registers)

    def _accesses_to_prefetch(self, nest: LoopNest) -> Iterator[Expr]:
        """Yield the elements of inputs and outputs that the tile will touch in a later step.

        A tile has only a short run of each step's elements, which hardware does not prefetch.
        """
        if nest.vector_axis is None:
            return
        for assign in nest.assigns:
            for access in (*assign.value.nodes(), assign.target[assign.at]):
                if access.buffer is None or access.buffer.kind not in ("input", "output"):
                    continue
                if any(index.symbolic is None for index in access.args):
                    continue
                if self._step not in access.symbols or self._tile_starts.isdisjoint(access.symbols):
                    continue
                if stride(access, nest.vector_axis.symbol) == 1:
                    later_step = sym.of(self._step) + _PREFETCH_STEPS
                    yield expr.substitute(access, {self._step: later_step})

    def _store(self, assign: Assign, text: str, vectors: VectorWriter | None) -> None:
        """Write the store of `text`, which is a vector if there are `vectors`, or else a scalar."""
        target = assign.target
        if target in self._registers:
            self.line(f"const auto {self._registers[target]} = {strip_parens(text)};")
        elif vectors:
            self.line(vectors.store(target[assign.at], text, assign.predicate))
        else:
            with self.only_if(cxx.expression(assign.predicate, self._element)):
                if target.kind == "fault":
                    self.line(f"fail(status, {self._pointers[target]}, {text});")
                else:
                    self.line(f"{self._element(target[assign.at])} = {text};")

    def _reductions(self, nest: LoopNest, vectors: VectorWriter | None) -> None:
        """Write the loops over the reduced axes, which all of the nest's reductions share."""
        reduce_axes = nest.assigns[0].reduce_axes
        folds_lanes = nest.vector_axis in reduce_axes
        accumulators: list[Accumulator] = []
        for number, assign in enumerate(nest.assigns):
            if vectors:
                accumulators.append(VectorAccumulator(self, assign, number, vectors, folds_lanes))
            else:
                accumulators.append(ScalarAccumulator(self, assign, number, self._scalar))
        for accumulator in accumulators:
            accumulator.declare()
        with self._loops(reduce_axes, nest.vector_axis, nest.lanes):
            for accumulator in accumulators:
                accumulator.add_term()
        for assign, accumulator in zip(nest.assigns, accumulators, strict=True):
            self._store(assign, accumulator.result(), None if folds_lanes else vectors)

    def _strided_operand(
        self, access: Expr, inner_axes: Axes, *stride_axes: Axis | None, valid: Expr = TRUE
    ) -> str:
        """Return C++ for an address where the `inner_axes` are 0, and for its strides.

        A stride axis of None gives 0. The address may read an index from memory, so it is worked
        out only where it is `valid`.
        """
        corner = expr.substitute(access, {axis.symbol: 0 for axis in inner_axes})
        address = f"&{self._element(corner)}"
        if valid != TRUE:
            address = f"{cxx.expression(valid, self._element)} ? {address} : nullptr"
        strides = (stride(access, axis.symbol) if axis else None for axis in stride_axes)
        return ", ".join([address, *(integer(elements or 0) for elements in strides)])

    def _transpose(self, copy: Assign, read_axis: Axis, write_axis: Axis) -> None:
        """Write a copy that reads adjacent elements along one axis, and writes along another."""
        pair = read_axis, write_axis
        target = self._strided_operand(copy.target[copy.at], pair, read_axis)
        source = self._strided_operand(copy.value, pair, write_axis)
        rows, columns = integer(write_axis.extent), integer(read_axis.extent)
        with self._loops(tuple(axis for axis in copy.axes if axis not in pair)):
            self.line(f"v::turn({target}, {source}, {rows}, {columns});")

    def _product(self, call: MatmulCall, vector_bytes: int, weights_exceed_l2: bool) -> None:
        """Write the call of a micro-kernel, whose columns the threads share in whole panels."""
        lanes = vector_bytes // int(call.c.dtype.itemsize)
        reading = _ROWS_PER_MEMORY_READ if weights_exceed_l2 else _ROWS_PER_L2_READ
        cycles = f"(p.m + {reading}) * p.n * p.k / {2 * lanes}"  # at two vectors a cycle
        options = f"{call.panel_vectors}, {int(call.rows == 1)}, {int(call.prefetches)}"
        kernel = f"product::{call.kernel}<{options}>"
        with self._loops(call.outer):
            self.line(self._operands_declaration(call))
            self.line(
                f"threads.share(p.n, {call.panel_vectors * lanes}, {cycles}, "
                f"[&](i64 from, i64 to) {{ {kernel}(p, from, to, threads.backwards); }});"
            )

    def _operands_declaration(self, call: MatmulCall) -> str:
        """Return the declaration of `p`, the `product::Operands` of a call."""
        n, k = call.n, call.k
        inner_axes = (*call.m, n, k)
        row = call.m[-1] if call.m else None
        depth = integer(k.extent)
        if call.valid != TRUE:  # A sum of no terms is the 0 that is wanted.
            depth = f"{cxx.expression(call.valid, self._element)} ? {depth} : 0"
        fields = [
            self._strided_operand(call.a, inner_axes, row, k),
            self._strided_operand(call.b, inner_axes, k, n, valid=call.valid),
            self._strided_operand(call.c, inner_axes, row),
            integer(call.rows),
            integer(n.extent),
            depth,
            *(self._strided_operand(load, inner_axes) for load in call.zero_and_scale),
        ]
        is_quantised = 1 if call.zero_and_scale else 0
        types = f"{TYPES[call.c.dtype]}, {TYPES[call.b.dtype]}, {is_quantised}"
        return f"const product::Operands<{types}> p{{{', '.join(fields)}}};"
