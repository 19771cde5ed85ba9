"""Builds a random graph node by node, knowing each value's shape in every data set."""

from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

SETS = 3
FLOAT, DOUBLE, INT64, INT32, BOOL = map(np.dtype, ("f4", "f8", "i8", "i4", "?"))
HALF = np.dtype("f2")
END = 2**63 - 1
onnx_type = helper.np_dtype_to_tensor_dtype


def dim(n):
    """A size is its value in each data set."""
    return (n,) * SETS


ONE = dim(1)


def each(f, *dims):
    return tuple(map(f, *dims))


def fixed(d):
    return len(set(d)) == 1


def broadcast(a, b):
    a, b = (ONE,) * (len(b) - len(a)) + a, (ONE,) * (len(a) - len(b)) + b
    if any(
        p != q and 1 not in (p, q)
        for x, y in zip(a, b, strict=False)
        for p, q in zip(x, y, strict=False)
    ):
        return None
    return tuple(each(lambda p, q: q if p == 1 else p, x, y) for x, y in zip(a, b, strict=False))


def volume(shape):
    return tuple(int(np.prod([d[k] for d in shape])) for k in range(SETS))


def put(shape, axis, *new, drop=1):
    return (*shape[:axis], *new, *shape[axis + drop :])


@dataclass
class Val:
    name: str
    dtype: np.dtype
    shape: tuple
    exact: bool = (
        True  # Every runtime gives the same bits, so it may be compared, rounded or sorted.
    )

    @property
    def rank(self):
        return len(self.shape)


class Model:
    def __init__(self, seed, shapes, promotes_halves):
        self.promotes_halves = promotes_halves
        self.origins = {}  # which move made each value
        self.rng = r = np.random.default_rng(seed)
        self.opset = self.pick([11, 12, 13, 14, 16, 17, 18, 18, 19, 20, 21])
        self.inputs, self.weights, self.data, self.serial, self.sources = [], [], {}, 0, {}
        self.real = DOUBLE if r.random() < 0.1 else FLOAT
        self.nasty = r.random() < 0.1
        self.family = self.pick(["ops", "ops", "idioms", "idioms", "integers"])
        big = r.random() < 0.25
        self.batch = tuple(
            int(x) for x in r.choice([0, 1, 1, 2, 3, 3, 4, 5] + [33, 70] * big, SETS)
        )
        self.width = self.pick(
            [
                dim(self.int(2, 6)),
                dim(self.int(17, 70) if big else 3),
                self.varied(1, 40 if big else 6),
            ]
        )
        self.apart = None  # the size along which nothing may mix
        if shapes != "any":
            self.width = dim(self.pick([4, 7, 19, 32, 45, 70]))
            self.batch = (
                dim(self.pick([1, 2, 5]))
                if shapes == "fixed"
                else (self.pick([2, 5, 70 if self.width[0] < 8 else 9]), 1, 3)
            )
            self.apart, self.family = (
                self.batch if shapes == "rows" else None,
                self.pick(["ops", "ops", "ops", "idioms"]),
            )
        if self.coin(0.4):
            self.family, self.opset, self.real, self.nasty = (
                "edges",
                self.pick([18, 21, 23, 26]),
                FLOAT,
                False,
            )
        self.dims = [self.batch, self.batch, self.width, self.width, dim(2), dim(3), ONE]

    def int(self, lo, hi):
        return int(self.rng.integers(lo, hi + 1))

    def coin(self, p=0.5):
        return self.rng.random() < p

    def pick(self, items):
        return items[self.int(0, len(items) - 1)]

    def varied(self, lo, hi):
        return tuple(self.int(lo, hi) for _ in range(SETS))

    def name(self):
        self.serial += 1
        return f"v{self.serial}"

    def shape(self):
        shape = (self.batch,) * self.coin(0.7) + tuple(
            self.pick(self.dims[2:]) for _ in range(self.pick([0, 1, 1, 1, 2]))
        )
        return shape if max(volume(shape)) < 3000 else shape[:2]

    def numbers(self, dtype, sizes):
        if dtype == BOOL:
            return self.rng.random(sizes) < 0.5
        if dtype.kind == "i":
            return self.rng.integers(-6, 7, sizes).astype(dtype)
        x = np.array(self.rng.integers(-8, 9, sizes) / 4, dtype)
        return (
            np.where(self.rng.random(sizes) < 0.03, self.pick([np.inf, -np.inf, -0.0]), x).astype(
                dtype
            )
            if self.nasty
            else x
        )

    def given(self, dtype, shape, make=None):
        """A new input, weight, or weight that an input overrides."""
        name, make = self.name(), make or (lambda k, sizes: self.numbers(dtype, sizes))
        sets = [np.asarray(make(k, [d[k] for d in shape]), dtype) for k in range(SETS)]
        self.data[name] = sets
        declared = [
            d[0]
            if fixed(d) and self.coin(0.85)
            else "n" + "_".join(map(str, d))
            if self.coin(0.9)
            else None
            for d in shape
        ]
        self.inputs.append(helper.make_tensor_value_info(name, onnx_type(dtype), declared))
        if all(map(fixed, shape)) and self.coin(0.1):
            self.weights.append(numpy_helper.from_array(np.zeros_like(sets[0]), name))
        value = Val(name, dtype, shape)
        for axis, d in enumerate(shape):
            self.sources.setdefault(d, (value, axis))
        return value


class Graph:
    def __init__(self, m, parent=None):
        self.m, self.nodes, self.vals = m, [], list(parent.vals) if parent else []
        self.counters = (
            list(parent.counters) if parent else []
        )  # each with a size that it stays below
        self.depth, self.own = parent.depth + 1 if parent else 0, len(self.vals)

    # Plumbing.

    def op(self, kind, inputs, dtype, shape, exact=True, /, **attributes):
        out = Val(
            self.m.name(),
            dtype,
            shape if shape is None else tuple(shape),
            exact and all(x.exact for x in inputs if x),
        )
        self.nodes.append(
            helper.make_node(kind, [x.name if x else "" for x in inputs], [out.name], **attributes)
        )
        return out

    def like(self, kind, x, *others, exact=True, **attributes):
        return self.op(kind, [x, *others], x.dtype, x.shape, exact, **attributes)

    def two(self, kind, x, y, dtype=None, exact=True, **attributes):
        y = y if isinstance(y, Val) else self.const(y, x.dtype)
        return self.op(
            kind, [x, y], dtype or x.dtype, broadcast(x.shape, y.shape), exact, **attributes
        )

    def const(self, value, dtype=INT64):
        array = np.array(value, dtype)
        shape = tuple(map(dim, array.shape))
        if self.m.coin():
            return self.op("Constant", [], dtype, shape, value=numpy_helper.from_array(array))
        self.m.weights.append(numpy_helper.from_array(array, name := self.m.name()))
        return Val(name, dtype, shape)

    def fresh(self, dtype, shape):
        if all(map(fixed, shape)) and self.m.coin():
            return self.const(self.m.numbers(dtype, [d[0] for d in shape]), dtype)
        return self.m.given(dtype, shape)

    def with_axes(self, kind, x, axes, shape, since=13, **attributes):
        if self.m.opset >= since:
            return self.op(kind, [x, self.const(axes)], x.dtype, shape, **attributes)
        return self.op(kind, [x], x.dtype, shape, axes=axes, **attributes)

    def signed(self, axis, rank):
        return axis - rank * self.m.coin(0.3)

    def unsqueeze(self, x, *axes):
        shape = x.shape
        for axis in axes:
            shape = put(shape, axis, ONE, drop=0)
        return (
            self.with_axes("Unsqueeze", x, [self.signed(a, len(shape)) for a in axes], shape)
            if axes
            else x
        )

    def squeeze(self, x, axis):
        return self.with_axes("Squeeze", x, [self.signed(axis, x.rank)], put(x.shape, axis))

    def transpose(self, x, perm):
        return self.op("Transpose", [x], x.dtype, [x.shape[k] for k in perm], perm=list(perm))

    def cast(self, x, dtype):
        return (
            x
            if x.dtype == dtype and self.m.coin(0.9)
            else self.op("Cast", [x], dtype, x.shape, to=onnx_type(dtype))
        )

    def concat(self, parts, axis):
        size = each(lambda *ns: sum(ns), *(p.shape[axis] for p in parts))
        return self.op(
            "Concat",
            parts,
            parts[0].dtype,
            put(parts[0].shape, axis, size),
            axis=self.signed(axis, parts[0].rank),
        )

    def length(self, x, axis):
        return self.op(
            "Gather",
            [self.op("Shape", [x], INT64, [dim(x.rank)]), self.const(self.signed(axis, x.rank))],
            INT64,
            (),
        )

    def size(self, d):
        """A scalar that holds a size."""
        if fixed(d) and self.m.coin(0.6):
            return self.const(d[0])
        found = [(x, x.shape.index(d)) for x in self.vals if d in x.shape]
        if found and self.m.coin(0.7):
            return self.exactly(self.length(*self.m.pick(found)))
        if d not in self.m.sources:
            self.m.given(FLOAT, (d,))
        return self.length(*self.m.sources[d])

    def exactly(self, x):
        x.exact = True
        return x

    def vector(self, scalars):
        parts = [self.unsqueeze(x, 0) if isinstance(x, Val) else self.const([x]) for x in scalars]
        return self.concat(parts, 0) if parts else self.const([])

    def sizes(self, shape):
        return self.vector([self.size(d) for d in shape])

    def gather(self, x, i, axis):
        return self.op(
            "Gather", [x, i], x.dtype, put(x.shape, axis, *i.shape), axis=self.signed(axis, x.rank)
        )

    def slice(self, x, axis, start, end, size, step=1):
        bounds = [self.vector([v]) for v in (start, end, self.signed(axis, x.rank), step)]
        return self.op(
            "Slice",
            [x, *bounds[: 3 if step == 1 and self.m.coin() else 4]],
            x.dtype,
            put(x.shape, axis, size),
        )

    def reduce(self, kind, x, axes, keep):
        shape = [ONE if k in axes else d for k, d in enumerate(x.shape) if keep or k not in axes]
        since = 13 if kind == "ReduceSum" else 18
        out = self.with_axes(
            kind, x, [self.signed(a, x.rank) for a in axes], shape, since, keepdims=int(keep)
        )
        out.exact &= x.dtype.kind != "f" or kind in ("ReduceMax", "ReduceMin")
        return out

    def expand(self, x, shape):
        return self.op("Expand", [x, self.sizes(shape)], x.dtype, broadcast(x.shape, tuple(shape)))

    def some(self, test=lambda x: True):
        found = [x for x in self.vals if test(x)]
        if not found:
            raise LookupError
        return self.m.pick(found[-4:] if self.m.coin(0.6) else found)

    def real(self, rank=0, exact=False):
        return self.some(
            lambda x: x.dtype == self.m.real and x.rank >= rank and (x.exact or not exact)
        )

    def axis(self, x, test=lambda d: True):
        found = [k for k, d in enumerate(x.shape) if test(d) and d != self.m.apart]
        if not found:
            raise LookupError
        return self.m.pick(found)

    def partner(self, x, dtype=None, exact=False):
        def fits(y):
            shape = broadcast(x.shape, y.shape)
            return (
                y.dtype == (dtype or x.dtype)
                and shape is not None
                and max(volume(shape)) < 5000
                and (y.exact or not exact)
            )

        if self.m.coin(0.8) and any(map(fits, self.vals)):
            return self.some(fits)
        return self.fresh(
            dtype or x.dtype,
            tuple(d if self.m.coin(0.7) else ONE for d in x.shape[self.m.int(0, x.rank) :]),
        )

    def tame(self, x):
        if x.dtype == BOOL:
            return x
        if x.dtype.kind == "i":
            return self.two("Mod", x, self.m.pick([7, 11, -5]))
        return (
            self.like("Clip", x, self.const(-3, x.dtype), self.const(3, x.dtype))
            if x.dtype == FLOAT and (x.exact or self.m.coin())
            else self.like("Tanh", x, exact=False)
        )

    def make(self, dtype, shape, exact=False):
        """A value of this type and shape that depends on recent ones."""
        shape = tuple(shape)

        def usable(x):
            mixes = any(
                d == self.m.apart != w
                for d, w in zip(x.shape[::-1], (*shape[::-1], *[ONE] * x.rank), strict=False)
            )
            return not mixes and (x.exact or (dtype.kind == "f" and not exact))

        same = [
            x for x in self.vals[self.own :] if (x.dtype, x.shape) == (dtype, shape) and usable(x)
        ]
        if same and self.m.coin(0.75):
            return self.m.pick(same[-3:])
        x = self.some(
            lambda x: usable(x) and not (self.m.nasty and x.dtype.kind == "f" and dtype.kind != "f")
        )
        x = self.cast(x, INT64 if dtype == BOOL else dtype)
        wanted = ((None,) * x.rank + shape)[len(shape) :] if x.rank else ()
        axes = [
            k
            for k, (d, w) in enumerate(zip(x.shape, wanted, strict=False))
            if w is None or d not in (w, ONE)
        ]
        if axes:
            exact_float = exact and x.dtype.kind == "f"
            finite = self.two("Greater", x, 0, BOOL) if exact_float and self.m.nasty else x
            total = self.reduce(
                "ReduceSum", self.cast(finite, INT64) if exact_float else x, axes, True
            )
            x = self.cast(total, x.dtype)
        while x.rank > len(shape):
            x = self.squeeze(x, 0)
        if x.shape != shape:
            x = (
                self.expand(x, shape)
                if self.m.coin(0.4)
                else self.two("Add", x, self.fresh(x.dtype, shape))
            )
        return self.two("Greater", x, 0, BOOL) if dtype == BOOL else self.tame(x)

    def integer(self):
        if self.counters and self.m.coin(0.35):
            return self.m.pick(self.counters)[0]
        if self.m.coin(0.2):
            return self.size(self.m.pick(self.m.dims))
        return self.some(lambda x: x.dtype == INT64 and not x.shape)

    def flag(self):
        if self.m.coin(0.3):
            return self.make(BOOL, ())
        return self.two(
            self.m.pick(["Less", "Greater", "Equal"]), self.integer(), self.m.int(0, 3), BOOL
        )

    def indices(self, d, shape):
        """Valid indices of both signs into an axis that is never empty."""
        m = self.m
        if (
            not shape
            and (
                found := [
                    c
                    for c, limit in self.counters
                    if all(a <= b for a, b in zip(limit, d, strict=False))
                ]
            )
            and m.coin(0.8)
        ):
            i = m.pick(found)
            return m.pick(
                [
                    lambda: i,
                    lambda: self.two("Sub", i, 1),
                    lambda: self.two("Sub", self.const(-1), i),
                ]
            )()
        if m.coin(0.3):
            return m.given(INT64, tuple(shape), lambda k, sizes: m.rng.integers(-d[k], d[k], sizes))
        n = self.size(d)
        i = self.two("Mod", self.make(INT64, shape), n)
        return self.two("Sub", i, n) if m.coin(0.3) else i

    def graph(self, inputs, outputs, declare=False):
        def info(x, shaped):
            if x.shape is None:
                return helper.make_tensor_sequence_value_info(x.name, onnx_type(x.dtype), None)
            shape = [d[0] if d and fixed(d) else None for d in x.shape]
            return helper.make_tensor_value_info(
                x.name, onnx_type(x.dtype), shape if shaped else None
            )

        made = {name for node in self.nodes for name in node.output}
        # Stock ORT needs each output to come from a node of its own.
        outputs = [
            x if x.shape is None and x.name in made else self.like("Identity", x) for x in outputs
        ]
        return helper.make_graph(
            self.nodes,
            self.m.name(),
            [info(x, declare or x.shape == ()) for x in inputs],
            [info(x, declare) for x in outputs],
        )

    def grow(self, count):
        moves, weights = zip(*self.m.moves, strict=False)
        for _ in range(count):
            move = moves[self.m.rng.choice(len(moves), p=np.array(weights) / sum(weights))]
            try:
                made = move(self)
            except LookupError:
                continue
            for x in made if isinstance(made, list) else [made]:
                self.m.origins.setdefault(x.name, move.__name__)
            self.vals += [
                x
                for x in (made if isinstance(made, list) else [made])
                if x.rank < 5 and max(volume(x.shape)) < 20000
            ]

    def branch(self, flag, then, otherwise):
        """An If. Each function fills a graph and returns its outputs."""
        graphs = [Graph(self.m, self) for _ in range(2)]
        results = [fill(g) for fill, g in zip((then, otherwise), graphs, strict=False)]
        outs = [
            Val(self.m.name(), a.dtype, a.shape, a.exact and b.exact)
            for a, b in zip(*results, strict=False)
        ]
        a, b = (g.graph([], r) for g, r in zip(graphs, results, strict=False))
        self.nodes.append(
            helper.make_node(
                "If", [flag.name], [x.name for x in outs], then_branch=a, else_branch=b
            )
        )
        return outs
