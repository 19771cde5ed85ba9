"""Each loop nest or product as a C++ function of its buffers. Like ones get the same text."""

from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack

from onnx_ir import DataType

from ... import symbolic as sym
from .. import cxx
from ..cxx import TYPES, integer, strip_parens
from ..cxx.writer import Writer
from ..ir import expr, program
from ..ir.expr import BOOL, INT64, TRUE, Expr
from ..ir.program import ARG_OPS, STEP, Assign, Axes, Axis, stride
from ..kernel import free_symbols
from .nests import transposed_axes
from .products import MatmulCall
from .stages import LoopNest, flat_statements
from .vectors import VectorWriter


def load_text(x: Expr, name: str, load: Callable[[Expr], str]) -> str:
    assert x.buffer is not None
    offset = expr.flatten(x.args, x.buffer.shape)
    text = cxx.expression(offset, load) if offset.symbolic is None else integer(offset.symbolic)
    return f"{name}[{strip_parens(text)}]"


def _streams(nest: LoopNest, tile_starts: Set[sym.Symbol]) -> Iterator[Expr]:
    """What a later step will touch, where a tile has only a short run of each step's elements."""
    for assign in nest.assigns if nest.vector_axis else ():
        for x in (*assign.value.nodes(), assign.target[assign.at]):
            assert nest.vector_axis is not None
            if (
                x.buffer
                and x.buffer.kind in ("input", "output")
                and all(i.symbolic is not None for i in x.args)
            ):
                step = [symbol for symbol in x.symbols if symbol.name == STEP]
                is_tiled = not tile_starts.isdisjoint(x.symbols)
                if step and is_tiled and stride(x, nest.vector_axis.symbol) == 1:
                    yield expr.substitute(x, {step[0]: sym.of(step[0]) + 2})


class Function(Writer):
    """A call passes `threads`, the `buffers` and the `symbols`."""

    def __init__(
        self,
        stage: LoopNest | MatmulCall,
        vector_bytes: int,
        shared: Axis | None,
        far: bool,
        tile_starts: Set[sym.Symbol],
    ) -> None:
        """A loop nest also takes a range of its `shared` axis. `far` weights do not stay in L2.

        `tile_starts` are the symbols that say where the current tile of rows begins.
        """
        super().__init__()
        block, self.shared = flat_statements([stage]), shared
        values = stage.in_registers if isinstance(stage, LoopNest) else set()
        used = program.buffers(block)
        self.buffers = [buffer for buffer in used if buffer not in values]
        self.symbols = free_symbols(block)
        self._names = {buffer: f"p{k}" for k, buffer in enumerate(self.buffers)}
        self._values = {b: f"v{k}" for k, b in enumerate(b for b in used if b in values)}
        self._vector_bytes, self._far = vector_bytes, far
        self._tile_starts = tile_starts
        with self.braces():
            if isinstance(stage, MatmulCall):
                self._product(stage)
            elif len(stage.assigns) == 1 and (pair := transposed_axes(stage.assigns[0])):
                self._transpose(stage.assigns[0], *pair)
            else:
                self._nest(stage)
        written = set(program.writes(block))
        self._parameters = {"threads": "const Threads&"}
        """The C++ type of each parameter, by name."""
        for buffer, name in self._names.items():
            if buffer.kind == "fault":
                self._parameters |= {"status": "Status*", name: "u64"}
            else:
                qualifier = "" if buffer in written else "const "
                self._parameters[name] = f"{qualifier}{TYPES[buffer.dtype]}* __restrict"
        self._parameters |= dict.fromkeys(self.symbols, "const i64")
        self._formals = ", ".join(f"{kind} {name}" for name, kind in self._parameters.items())
        self.text = f"({self._formals}{', i64 low, i64 high' * bool(shared)}) " + "\n".join(
            self.lines
        )

    def threaded_wrapper(self, nest: LoopNest, name: str) -> str:
        """A function that shares the range among threads, given the name of this one."""
        axis = self.shared
        assert axis is not None
        sizes = (
            integer(axis.extent),
            "16" if axis == nest.vector_axis else "1",
            integer(nest.cycles),
        )
        passed = ", ".join(self._parameters)
        part = f"[&](i64 low, i64 high) OUT_OF_LINE {{ {name}({passed}, low, high); }}"
        return f"({self._formals}) {{\n  threads.share({', '.join(sizes)}, {part});\n}}"

    def _load(self, x: Expr) -> str:
        assert x.buffer is not None
        return self._values.get(x.buffer) or load_text(x, self._names[x.buffer], self._load)

    def _scalar(self, x: Expr) -> str:
        return strip_parens(cxx.expression(x, self._load))

    def _loops(self, stack: ExitStack, axes: Axes, nest: LoopNest | None = None) -> None:
        """The axis of a loop nest's vectors is innermost."""
        along = nest.vector_axis if nest else None
        for axis in sorted(axes, key=lambda axis: axis == along):
            name, ranged = axis.symbol, axis == self.shared
            low, high = ("low", "high") if ranged else ("0", integer(axis.extent))
            step = nest.lanes if nest and axis == along else 1
            stack.enter_context(
                self.braces(f"for (i64 {name} = {low}; {name} < {high}; {name} += {step})")
            )

    def _nest(self, nest: LoopNest) -> None:
        lanes = None
        if along := nest.vector_axis:
            fills_vectors = sym.mod(along.extent, nest.lanes) == 0
            left = None if fills_vectors else f"{integer(along.extent)} - {along.symbol}"
            lanes = VectorWriter(along.symbol, nest.lanes, left, self._load, self._values)
        with ExitStack() as stack:
            self._loops(stack, nest.axes, nest)
            if nest.assigns[0].reduce_op:
                self._reduce(nest, lanes)
                return
            for x in dict.fromkeys(_streams(nest, self._tile_starts)):
                self.line(f"__builtin_prefetch(&{self._load(x)});")
            for assign in nest.assigns:
                text = lanes.vector(assign.value) if lanes else self._scalar(assign.value)
                self._store(assign, text, lanes)

    def _store(self, assign: Assign, text: str, lanes: VectorWriter | None) -> None:
        target = assign.target
        if target in self._values:
            self.line(f"const auto {self._values[target]} = {strip_parens(text)};")
        elif lanes:
            self.line(lanes.store(target[assign.at], text, assign.predicate))
        else:
            with self.only_if(cxx.expression(assign.predicate, self._load)):
                if target.kind == "fault":
                    self.line(f"fail(status, {self._names[target]}, {text});")
                else:
                    self.line(f"{self._load(target[assign.at])} = {text};")

    def _reduce(self, nest: LoopNest, lanes: VectorWriter | None) -> None:
        inner = nest.assigns[0].reduce_axes
        across = lanes if nest.vector_axis in inner else None
        for k, assign in enumerate(nest.assigns):
            dtype = assign.value.dtype
            nothing = expr.identity(assign.reduce_op, dtype)
            start = lanes.splat(nothing) if lanes else self._scalar(nothing)
            self.line(f"{lanes.kind(dtype) if lanes else TYPES[dtype]} total{k} = {start};")
            if assign.reduce_op in ARG_OPS:
                self.line(f"{f'v::Mask<{lanes.kind(dtype)}>' if lanes else 'i64'} place{k}{{}};")
        with ExitStack() as stack:
            self._loops(stack, inner, nest)
            for k, assign in enumerate(nest.assigns):
                if lanes:
                    self._add_vector(assign, k, lanes, across is not None)
                else:
                    self._add_scalar(assign, k)
        for k, assign in enumerate(nest.assigns):
            op, dtype = ARG_OPS.get(assign.reduce_op, assign.reduce_op), assign.value.dtype
            result = f"place{k}" if assign.reduce_op in ARG_OPS else f"total{k}"
            if across:
                folded = across.operation(
                    op,
                    DataType.INT32 if dtype.bitwidth < 32 and dtype != BOOL else dtype,
                    dtype,
                    "a",
                    "b",
                )
                fold = f"[](auto a, auto b) LAMBDA {{ return {folded}; }}"
                if assign.reduce_op in ARG_OPS:
                    result = f"v::place_of(total{k}, place{k}, {fold})"
                else:
                    result = f"{TYPES[dtype]}(v::across(total{k}, {fold}))"
            elif lanes and assign.reduce_op in ARG_OPS:
                result = f"v::convert<{lanes.kind(INT64)}>({result})"
            self._store(assign, result, None if across else lanes)

    def _add_scalar(self, assign: Assign, k: int) -> None:
        op, x, total = assign.reduce_op, assign.value, f"total{k}"
        if op in ARG_OPS:
            self.line(f"const auto next{k} = {self._scalar(x)};")
            better = f"next{k} {'>' if op == 'argmax' else '<'} {total}"
            with self.only_if(f"{better} || (next{k} != next{k} && {total} == {total})"):
                self.line(f"{total} = next{k}, place{k} = {assign.reduce_axes[0].symbol};")
        elif (op, x.op) == ("add", "mul") and x.dtype.is_floating_point():
            self.line(f"{total} = fma({', '.join(map(self._scalar, x.args))}, {total});")
        else:
            updated = cxx.operation(op, x.dtype, total, f"({self._scalar(x)})")
            self.line(f"{total} = {strip_parens(updated)};")

    def _add_vector(self, assign: Assign, k: int, lanes: VectorWriter, across: bool) -> None:
        op, x, total = assign.reduce_op, assign.value, f"total{k}"
        ragged = across and lanes.left
        if op in ARG_OPS:
            self.line(f"const auto next{k} = {lanes.vector(x)};")
            better = f"v::{'above' if op == 'argmax' else 'under'}(next{k}, {total})"
            better = f"v::both({better}, v::below<{lanes.count}>({ragged}))" if ragged else better
            iteration = f"{assign.reduce_axes[0].symbol}{f' / {lanes.count}' * across}"
            self.line(f"const auto better{k} = {better};")
            self.line(f"{total} = better{k} ? next{k} : {total};")
            self.line(
                f"place{k} = better{k} ? v::splat<decltype(place{k})>({iteration}) : place{k};"
            )
            return
        if (op, x.op) == ("add", "mul") and x.dtype.is_floating_point():
            new = f"v::fma({', '.join(map(lanes.vector, x.args))}, {total})"
        else:
            new = lanes.operation(op, x.dtype, x.dtype, total, lanes.vector(x))
        if ragged:
            self.line(f"const auto next{k} = {new};")
            some = f"v::choose(v::below<{lanes.count}>({ragged}), next{k}, {total})"
            new = f"{ragged} >= {lanes.count} ? next{k} : {some}"
        self.line(f"{total} = {new};")

    def _operand(self, x: Expr, inner: Axes, *steps: Axis | None, valid: Expr = TRUE) -> str:
        """Write its address where the `inner` axes are 0, and its stride along each of the `steps`.

        The address may read an index from memory, so it is worked out only where it is `valid`.
        """
        corner = expr.substitute(x, {axis.symbol: 0 for axis in inner})
        address = f"&{self._load(corner)}"
        if valid != TRUE:
            address = f"{cxx.expression(valid, self._load)} ? {address} : nullptr"
        strides = (integer((axis and stride(x, axis.symbol)) or 0) for axis in steps)
        return ", ".join([address, *strides])

    def _transpose(self, assign: Assign, read: Axis, written: Axis) -> None:
        pair = read, written
        sides = (
            self._operand(assign.target[assign.at], pair, read),
            self._operand(assign.value, pair, written),
        )
        with ExitStack() as stack:
            self._loops(stack, tuple(axis for axis in assign.axes if axis not in pair))
            self.line(
                f"v::turn({', '.join(sides)}, {integer(written.extent)}, {integer(read.extent)});"
            )

    def _product(self, product: MatmulCall) -> None:
        m, n, k = product.m, product.n, product.k

        def operand(x: Expr, *steps: Axis | None, valid: Expr = TRUE) -> str:
            return self._operand(x, (*m, n, k), *steps, valid=valid)

        row = m[-1] if m else None
        length = integer(k.extent)
        if product.valid != TRUE:
            length = f"{cxx.expression(product.valid, self._load)} ? {length} : 0"
        kinds = TYPES[product.c.dtype], TYPES[product.b.dtype], str(int(bool(product.coding)))
        weights = operand(product.b, k, n, valid=product.valid)
        parts = operand(product.a, row, k), weights, operand(product.c, row)
        sizes = integer(product.rows), integer(n.extent), length
        lanes = self._vector_bytes // int(product.c.dtype.itemsize)
        cycles = f"(p.m + {16 if self._far else 4}) * p.n * p.k / {2 * lanes}"
        flags = f"{int(product.rows == 1)}, {int(product.prefetches)}"
        call = f"product::{product.kernel}<{product.panel_vectors}, {flags}>"
        with ExitStack() as stack:
            self._loops(stack, product.outer)
            fields = ", ".join((*parts, *sizes, *map(operand, product.coding)))
            self.line(f"const product::Operands<{', '.join(kinds)}> p{{{fields}}};")
            self.line(
                f"threads.share(p.n, {product.panel_vectors * lanes}, {cycles}, "
                f"[&](i64 from, i64 to) {{ {call}(p, from, to, threads.backwards); }});"
            )
