"""Moves: each adds a few nodes to a graph, and raises LookupError if it finds no operand."""

import numpy as np

from .graphs import (
    BOOL,
    DOUBLE,
    END,
    FLOAT,
    INT32,
    INT64,
    ONE,
    Val,
    broadcast,
    dim,
    each,
    put,
    volume,
)


def unary(g):
    m = g.m
    if m.coin(0.3):
        return g.like(
            m.pick(
                ["Neg", "Abs", "Floor", "Ceil", "Round", "Sign", "Relu"]
                if m.real == FLOAT
                else ["Neg", "Abs"]
            ),
            g.real(exact=True),
        )
    x = g.real()
    kind = m.pick(
        "Tanh Sigmoid Sin Cos Erf Softsign Softplus Elu Selu HardSigmoid LeakyRelu Atan".split()
        if m.real == FLOAT
        else ["Tanh", "Sigmoid", "Sin"]
    )
    return g.like(kind, x, exact=False)


def binary(g):
    x = g.some(lambda x: x.dtype != BOOL)
    kind = g.m.pick(["Add", "Sub", "Mul"] + ["Max", "Min"] * (g.m.opset >= 12 and not g.m.nasty))
    y = g.two(kind, x, g.partner(x))
    return g.tame(y) if kind == "Mul" else y


def divide(g):
    x = g.some(lambda x: x.dtype != BOOL and x.exact)
    y = g.two("Add", g.like("Abs", g.partner(x, exact=True)), 1)
    y = g.like("Neg", y) if g.m.coin(0.3) else y
    if g.m.coin():
        return g.two("Div", x, y)
    return g.two("Mod", x, y, fmod=int(x.dtype.kind == "f" or g.m.coin()))


def compare(g):
    x = g.some(lambda x: x.dtype != BOOL and x.exact)
    kinds = ["Less", "Greater", "Equal"] + ["LessOrEqual", "GreaterOrEqual"] * (g.m.opset >= 12)
    return g.two(g.m.pick(kinds), x, g.partner(x, exact=True), BOOL)


def logic(g):
    x = g.some(lambda x: x.dtype == BOOL)
    return (
        g.like("Not", x)
        if g.m.coin(0.25)
        else g.two(g.m.pick(["And", "Or", "Xor"]), x, g.partner(x))
    )


def where(g):
    x = g.some(lambda x: x.dtype != BOOL)
    y = g.partner(x)
    both = Val("", x.dtype, broadcast(x.shape, y.shape))
    c = g.partner(both, BOOL)
    return g.op("Where", [c, x, y], x.dtype, broadcast(both.shape, c.shape))


def cast(g):
    x = g.some(lambda x: x.exact and not (g.m.nasty and x.dtype.kind == "f"))
    if x.dtype.kind == "i" and g.m.coin(0.3):
        x = g.cast(x, np.dtype(g.m.pick(["i1", "u1", "i2"])))
    return g.cast(x, g.m.pick([g.m.real, g.m.real, INT64, INT32, BOOL]))


def reduction(g):
    m, x = g.m, g.some(lambda x: x.rank and x.dtype != BOOL)
    axes = sorted({g.axis(x) for _ in range(m.int(1, 2))})
    kinds = ["ReduceSum"] + ["ReduceSumSquare", "ReduceL1", "ReduceL2"] * (x.dtype == FLOAT)
    if all(min(x.shape[a]) for a in axes) and not m.nasty:
        kinds += ["ReduceMax", "ReduceMin"] + ["ReduceMean", "ReduceLogSumExp"] * (
            x.dtype.kind == "f"
        )
    return g.tame(g.reduce(m.pick(kinds), x, axes, m.coin()))


def order(g):
    m, x = g.m, g.real(1, exact=True)
    if m.nasty:
        raise LookupError
    axis, keep = g.axis(x, min), m.coin()
    if m.coin(0.6):
        last = {"select_last_index": m.int(0, 1)} if m.opset >= 12 else {}
        return g.op(
            m.pick(["ArgMax", "ArgMin"]),
            [x],
            INT64,
            put(x.shape, axis, *[ONE] * keep),
            axis=g.signed(axis, x.rank),
            keepdims=int(keep),
            **last,
        )
    k = m.int(1, min(3, *x.shape[axis]))
    values = g.op(
        "TopK",
        [x, g.const([k])],
        x.dtype,
        put(x.shape, axis, dim(k)),
        axis=g.signed(axis, x.rank),
        largest=m.int(0, 1),
    )
    g.nodes[-1].output.append(name := m.name())
    return [values, Val(name, INT64, values.shape)]


def along(g):
    m, x = g.m, g.real(1)
    axis = g.axis(x, min)
    if m.coin(0.4):
        return g.like(
            "CumSum",
            x,
            g.const(g.signed(axis, x.rank)),
            exact=False,
            exclusive=m.int(0, 1),
            reverse=m.int(0, 1),
        )
    if m.opset >= 17 and m.coin(0.3) and all(map(min, x.shape)) and x.dtype == FLOAT:
        return g.like(
            "LayerNormalization",
            x,
            g.fresh(FLOAT, x.shape[axis:]),
            exact=False,
            axis=axis,
            epsilon=0.1,
        )
    return g.like(
        m.pick(["Softmax", "LogSoftmax"]),
        x,
        exact=False,
        axis=g.signed(axis if m.opset >= 13 else x.rank - 1, x.rank),
    )


def product(g):
    m, x = g.m, g.real(1)
    n = m.pick(m.dims[1 + bool(m.apart) :])
    if x.shape[-1] == m.apart:
        raise LookupError
    if m.coin(0.3):
        x = g.concat([x, g.make(x.dtype, put(x.shape, x.rank - 1, m.pick(m.dims[2:])))], x.rank - 1)
    if x.rank == 2 and m.coin(0.4):
        turned = m.int(0, 1)
        w = g.fresh(x.dtype, (n, x.shape[1]) if turned else (x.shape[1], n))
        y = g.op(
            "Gemm",
            [x, w, g.fresh(x.dtype, (n,))],
            x.dtype,
            (x.shape[0], n),
            False,
            transB=turned,
            alpha=0.25,
            beta=0.5,
        )
    elif x.rank >= 2 and m.coin(0.3):
        other = g.transpose(g.make(x.dtype, x.shape), [*range(x.rank - 2), x.rank - 1, x.rank - 2])
        y = g.op("MatMul", [x, other], x.dtype, (*x.shape[:-1], x.shape[-2]), False)
    elif m.opset >= 12 and m.coin(0.3) and all(map(min, (*x.shape, n))):
        axis, letters = g.axis(x), "abcde"[: x.rank]
        equation = f"{letters},{letters[axis]}z->{letters.replace(letters[axis], 'z')}"
        y = g.op(
            "Einsum",
            [x, g.fresh(x.dtype, (x.shape[axis], n))],
            x.dtype,
            put(x.shape, axis, n),
            False,
            equation=equation,
        )
    else:
        y = g.op(
            "MatMul", [x, g.fresh(x.dtype, (x.shape[-1], n))], x.dtype, (*x.shape[:-1], n), False
        )
    return g.tame(y)


def layout(g):
    m, x = g.m, g.some(lambda x: x.rank)
    axis, kind = g.axis(x), m.int(0, 8)
    d = x.shape[axis]
    if m.apart and kind in (2, 3):
        raise LookupError
    if kind == 0:
        return g.transpose(x, [int(k) for k in m.rng.permutation(x.rank)])
    if kind == 1:
        return g.squeeze(x, axis) if d == ONE else g.unsqueeze(x, m.int(0, x.rank))
    if kind == 2:
        return g.op(
            "Flatten",
            [x],
            x.dtype,
            (volume(x.shape[:axis]), volume(x.shape[axis:])),
            axis=g.signed(axis, x.rank),
        )
    if kind == 3:
        shape = [x.shape[k] for k in m.rng.permutation(x.rank)]
        shape = [volume(shape[:2]), *shape[2:]] if m.coin() else shape
        free = m.int(0, len(shape))
        target = g.vector(
            [
                -1 if k == free else 0 if x.shape[k : k + 1] == (n,) and m.coin(0.3) else g.size(n)
                for k, n in enumerate(shape)
            ]
        )
        if not all(map(min, shape)):
            raise LookupError
        return g.op("Reshape", [x, target], x.dtype, shape)
    if kind == 4:
        parts = [
            x,
            *(
                g.make(x.dtype, put(x.shape, axis, m.pick([d, ONE, dim(2)])))
                for _ in range(m.int(1, 2))
            ),
        ]
        return g.concat([parts[k] for k in m.rng.permutation(len(parts))], axis)
    if kind == 5:
        return g.expand(x, (m.pick(m.dims), *(m.pick(m.dims) if n == ONE else n for n in x.shape)))
    if kind == 6:
        times = [m.pick([1, 1, 2]) for _ in x.shape]
        return g.op(
            "Tile",
            [x, g.const(times)],
            x.dtype,
            [each(t.__mul__, n) for n, t in zip(x.shape, times, strict=False)],
        )
    if kind == 7 and x.dtype != BOOL and all(map(min, x.shape)):
        mode = m.pick(["constant", "edge", "reflect"] + ["wrap"] * (m.opset >= 19))
        most = 2 if mode in ("constant", "edge") else min(2, min(d) - 1)
        a, b = m.int(0, most), m.int(-1 if mode == "constant" and min(d) > 1 else 0, most)
        pads = [a * (k == axis) for k in range(x.rank)] + [b * (k == axis) for k in range(x.rank)]
        return g.op(
            "Pad",
            [x, g.const(pads)],
            x.dtype,
            put(x.shape, axis, each(lambda n: n + a + b, d)),
            mode=mode,
        )
    if x.rank >= 2 and m.opset >= 14 and x.dtype in (FLOAT, DOUBLE, INT64) and m.coin():
        return g.like("Trilu", x, g.integer(), upper=m.int(0, 1))
    if min(d) < 2 or m.opset < 13:
        raise LookupError
    rest = each(lambda n: n - 1, d)
    first = g.op(
        "Split",
        [x, g.sizes([ONE, rest])],
        x.dtype,
        put(x.shape, axis, ONE),
        axis=g.signed(axis, x.rank),
    )
    g.nodes[-1].output.append(name := m.name())
    return [first, Val(name, x.dtype, put(x.shape, axis, rest), x.exact)]


def cut(g):
    m, x = g.m, g.some(lambda x: x.rank)
    axis, step = g.axis(x), m.pick([1, 1, 1, 2, -1, -1, -2])
    d = x.shape[axis]
    if min(d) and m.coin(0.3):
        i = g.two("Mod", g.integer(), g.size(d))
        y = g.slice(x, axis, i, g.two("Add", i, 1), ONE)
        return g.squeeze(y, axis) if m.coin() else y
    start, end = (
        m.pick([0, 0, 1, 2, -1, -2, END]),
        m.pick([END if step > 0 else -END, 1, 3, -1, -2]),
    )
    if step < 0 and not all(-n <= start for n in d):  # The specification and NumPy differ here.
        raise LookupError
    return g.slice(x, axis, start, end, each(lambda n: len(range(n)[start:end:step]), d), step)


def ragged(g):
    """A slice whose length changes from step to step, and what can be measured of it."""
    m, x = g.m, g.real(1)
    axis = g.axis(x)
    y = g.slice(
        x, axis, m.pick([0, g.integer()]), m.pick([END, g.integer()]), None, m.pick([1, 1, 2, 3])
    )
    if m.coin():
        return g.exactly(g.length(y, axis))
    return g.reduce("ReduceSum", y, [axis], m.coin())


def pick(g):
    m, x = g.m, g.some(lambda x: x.rank)
    axis, kind = g.axis(x, min), m.int(0, 4)
    d, n = x.shape[axis], m.pick(m.dims[2:])
    if kind <= 1:
        return g.gather(x, g.indices(d, m.pick([(), (), (n,)])), axis)
    if kind == 2:
        shape = put(x.shape, axis, n)
        return g.op(
            "GatherElements", [x, g.indices(d, shape)], x.dtype, shape, axis=g.signed(axis, x.rank)
        )
    if kind == 3 and all(map(min, x.shape)):
        columns = [g.indices(x.shape[k], (n, ONE)) for k in range(axis + 1)]
        return g.op("GatherND", [x, g.concat(columns, 1)], x.dtype, (n, *x.shape[axis + 1 :]))
    shape = x.shape[:axis] or (n,)
    if not all(map(min, shape)):
        raise LookupError
    return g.cast(
        g.op(
            "OneHot", [g.indices(d, shape), g.size(d), g.const([0.5, 2], FLOAT)], FLOAT, (*shape, d)
        ),
        m.real,
    )


def scatter(g, x=None):
    m, x = g.m, x or g.some(lambda x: x.rank and x.dtype != BOOL)
    fold = m.pick(
        ["none"]
        + ["add", "mul"] * (m.opset >= 16)
        + ["max", "min"] * (m.opset >= 18 and not m.nasty)
    )
    n, options = (ONE, {}) if fold == "none" else (m.pick(m.dims[2:]), {"reduction": fold})
    exact = x.dtype.kind != "f" or fold not in ("add", "mul")
    if m.coin():
        axis = g.axis(x, min)
        shape = put(x.shape, axis, n)
        y = g.like(
            "ScatterElements",
            x,
            g.indices(x.shape[axis], shape),
            g.make(x.dtype, shape, x.exact),
            exact=exact,
            axis=g.signed(axis, x.rank),
            **options,
        )
    else:
        depth = m.int(1, x.rank)
        if not all(map(min, x.shape[:depth])) or m.apart in x.shape[:depth]:
            raise LookupError
        table = g.concat([g.indices(d, (n, ONE)) for d in x.shape[:depth]], 1)
        y = g.like(
            "ScatterND",
            x,
            table,
            g.make(x.dtype, (n, *x.shape[depth:]), x.exact),
            exact=exact,
            **options,
        )
    return g.tame(y) if fold == "mul" else y


def arithmetic(g):
    """Sums on counters and sizes, which the product evaluates symbolically."""
    m, x = g.m, g.integer()
    y = g.integer() if m.coin() else g.const(m.pick([-3, -2, -1, 0, 1, 2, 3, 4, 6, 100]))
    kind = m.pick(
        """Add Add Sub Sub Mul Div Mod Mod Max Min Neg Abs Sign Where Less Narrow Ratio Range Table
        Clip""".split()
    )
    if kind in ("Div", "Mod"):
        y = (
            g.const(m.pick([-3, -2, -1, 1, 2, 3, 4]))
            if m.coin(0.7)
            else g.two("Add", g.like("Abs", y), 1)
        )
        return g.two(kind, x, y, **({"fmod": m.int(0, 1)} if kind == "Mod" else {}))
    if kind in ("Neg", "Abs", "Sign"):
        return g.like(kind, x)
    if kind == "Where":
        return g.op("Where", [g.flag(), x, y], INT64, ())
    if kind == "Less":
        return g.cast(g.two(m.pick(["Less", "Equal", "Greater"]), x, y, BOOL), INT64)
    if kind == "Narrow":
        return g.cast(
            g.cast(
                g.two("Add", g.cast(x, INT32), g.cast(y, INT32)),
                np.dtype(m.pick(["i4", "u1", "i1", "?"])),
            ),
            INT64,
        )
    if kind == "Ratio":
        ratio = g.two(
            "Div", g.cast(g.two("Mod", x, 50) if m.coin() else x, FLOAT), m.pick([2, 3, -2, 4])
        )
        return g.cast(g.like(m.pick(["Ceil", "Floor", "Round", "Identity"]), ratio), INT64)
    if kind == "Range":
        whole = g.op(
            "Range", [g.tame(x), g.tame(y), g.const(m.pick([1, 2, -1, -3]))], INT64, (None,)
        )
        return g.length(whole, 0) if m.coin() else g.reduce("ReduceSum", whole, [0], False)
    if kind == "Table":
        table = (
            g.const(m.pick([[0, 1, 2], [5, 3, 1], [2, 2, 2], [1, 0, 4]]))
            if m.coin()
            else g.vector([x, y, g.integer()])
        )
        return g.gather(table, g.two("Mod", g.integer(), 3, fmod=m.int(0, 1)), 0)
    if m.opset < 12 and kind in ("Max", "Min", "Clip"):
        raise LookupError
    if kind == "Clip":
        return g.like("Clip", x, y, g.integer())
    out = g.two(kind, x, y)
    return g.two("Mod", out, 1009, fmod=1) if kind == "Mul" and m.coin() else out


def choose(g):
    if g.depth > 2:
        raise LookupError
    wanted = [g.some() for _ in range(g.m.int(1, 2))]

    def fill(inner):
        inner.grow(g.m.int(0, 4))
        return [x if g.m.coin(0.25) else inner.make(x.dtype, x.shape, x.exact) for x in wanted]

    return g.branch(g.flag(), fill, fill)
