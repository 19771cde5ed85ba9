"""Random loops, and the values that they carry."""

from onnx import helper

from .graphs import (
    BOOL,
    DOUBLE,
    END,
    INT32,
    INT64,
    ONE,
    Graph,
    Val,
    dim,
    each,
    onnx_type,
    put,
)
from .moves import scatter


def nest(g):
    if g.depth > 2:
        raise LookupError
    return [
        x
        for x in loop(g, g.m.pick([dim(2), dim(3), ONE, g.m.varied(1, 4)]), g.m.int(1, 5))
        if None not in x.shape
    ]


# Each carried value has `initial`, `read` at the top of the body, `write` at its end, and `after`.


class Plain:
    def __init__(self, g, trips):
        m = g.m
        dtype = m.pick([m.real] * 5 + [INT64, INT32, BOOL])
        self.initial = (
            g.some() if g.vals and m.coin(0.5 if g.depth else 0.15) else g.fresh(dtype, m.shape())
        )
        self.exact = (
            self.initial.exact
            and (self.initial.dtype.kind != "f" or m.coin(0.3))
            and self.initial.dtype != DOUBLE
        )

    def current(self, m):
        return Val(m.name(), self.initial.dtype, self.initial.shape, self.exact)

    def read(self, g, now, i):
        g.vals.append(now)

    def write(self, g, now, i):
        m = g.m
        if m.coin(0.08):
            return now
        if (
            m.coin(0.2)
            and now.rank
            and now.dtype != BOOL
            and not (now.exact and now.dtype.kind == "f")
        ):
            try:
                return scatter(g, now)
            except LookupError:
                pass
        new = g.make(now.dtype, now.shape, now.exact)
        return new if now.dtype == BOOL or m.coin(0.3) else g.tame(g.two("Sub", new, now))

    def after(self, g, final):
        return [final]


class Counter(Plain):
    def __init__(self, g, trips):
        m = g.m
        self.initial, self.exact = (
            m.pick([g.const(m.int(-2, 3)), g.size(trips), m.given(INT64, ())]),
            True,
        )
        self.initial = g.cast(self.initial, INT32) if m.coin(0.25) else self.initial

    def read(self, g, now, i):
        g.vals.append(g.cast(now, INT64))

    def write(self, g, now, i):
        return g.two(
            g.m.pick(["Add", "Sub"]),
            now,
            g.cast(g.integer(), now.dtype) if g.m.coin(0.2) else g.m.int(1, 3),
        )


class Prompt(Plain):
    """A state with one shape in the first step and another ever after, as a prompt has."""

    def __init__(self, g, trips):
        m = g.m
        self.piece, self.exact = m.shape(), False
        self.axis, self.later = m.int(0, len(self.piece)), dim(m.int(1, 4))
        first = m.pick([dim(m.int(1, 6)), m.varied(1, 6)])
        self.initial = g.fresh(m.real, put(self.piece, self.axis, first, drop=0))

    def current(self, m):
        return Val(m.name(), self.initial.dtype, put(self.piece, self.axis, None, drop=0), False)

    def read(self, g, now, i):
        g.vals.append(g.tame(g.reduce("ReduceSum", now, [self.axis], False)))

    def write(self, g, now, i):
        return g.make(now.dtype, put(self.piece, self.axis, self.later, drop=0))


class Collector(Plain):
    """What buffers, lists and growing tensors share: additions under an If, and later reads."""

    def add(self, g, now, i):
        m, way = g.m, g.m.rng.random()
        if way < 0.15:
            (new,) = g.branch(g.flag(), *[lambda inner: [self.extend(inner, now, i)]] * 2)
        elif way < 0.2 and m.opset >= 14 and not self.looks:
            (new,) = g.branch(
                g.flag(), lambda inner: [self.extend(inner, now, i)], lambda inner: [now]
            )
        else:
            new = self.extend(g, now, i)
        return new

    def read(self, g, now, i):
        for _ in range(g.m.int(1, 2) * self.looks):
            g.vals.append(self.look(g, now, i, False))

    def write(self, g, now, i):
        new = self.add(g, now, i)
        if g.m.coin(0.25) and self.looks:
            g.vals.append(self.look(g, new, i, True))
        return new


class Buffer(Collector):
    def __init__(self, g, trips):
        m = g.m
        self.piece, self.pad, self.trips = m.shape(), m.pick([0, 0, 0, 1, 2]), trips
        self.axis, self.way = (
            m.int(0, len(self.piece)),
            m.pick(["up", "up", "down", "negative", "wrap"]),
        )
        self.size = each(lambda n: n + self.pad, trips)
        shape = put(self.piece, self.axis, self.size, drop=0)
        self.initial = (
            g.fresh(m.real, shape) if m.coin(0.7) else g.expand(g.const(0, m.real), shape)
        )
        self.exact, self.looks, self.form = False, m.coin(0.6), m.int(0, 2)

    def place(self, g, i, back=0):
        if self.way == "down":
            return g.two("Sub", g.two("Add", g.size(self.trips), back - 1), i)
        if self.way == "negative":
            return g.two("Sub", g.const(back - 1 - self.pad), i)
        return g.two("Add", i, (self.pad if self.way == "up" else -1) - back)

    def look(self, g, now, i, written):
        m = g.m
        back = m.pick([0, 1, 1, 1, 2, -1])
        at = self.place(g, i, back)

        def take(inner):
            if m.coin(0.7):
                return [inner.gather(now, at, self.axis)]
            start = (
                inner.two("Mod", at, inner.size(self.size))
                if self.way != "up" or back > self.pad
                else at
            )
            return [
                inner.squeeze(
                    inner.slice(now, self.axis, start, inner.two("Add", start, 1), ONE), self.axis
                )
            ]

        if 0 <= back <= self.pad + (self.way == "up") and self.way != "wrap":
            return take(g)[0]
        inside = (
            g.two("Greater", i, back - 1, BOOL)
            if back >= 0
            else g.two("Less", i, g.two("Sub", g.size(self.trips), 1), BOOL)
        )
        return g.branch(inside, take, lambda inner: [inner.fresh(now.dtype, self.piece)])[0]

    def extend(self, g, now, i):
        m, at, piece = g.m, self.place(g, i), g.make(now.dtype, self.piece)
        if self.form == 0:
            piece = g.unsqueeze(piece, self.axis)
            return g.like(
                "ScatterElements",
                now,
                g.expand(at, piece.shape),
                piece,
                axis=g.signed(self.axis, now.rank),
            )
        if self.form == 1 or not self.axis:
            perm = [self.axis, *(k for k in range(now.rank) if k != self.axis)]
            turned, lead = g.transpose(now, perm) if self.axis else now, m.int(0, 1)
            new = g.like(
                "ScatterND",
                turned,
                g.unsqueeze(at, *range(lead + 1)),
                g.unsqueeze(piece, *range(lead)),
            )
            return g.transpose(new, [perm.index(k) for k in range(now.rank)]) if self.axis else new
        lead, columns = self.piece[: self.axis], []  # as TorchScript spells out every index
        for k, d in enumerate(lead):
            steps = g.op("Range", [g.const(0), g.size(d), g.const(1)], INT64, (d,))
            columns.append(g.unsqueeze(steps, *range(1, len(lead) - k)))
        table = g.concat(
            [g.unsqueeze(g.expand(c, lead), len(lead)) for c in (*columns, at)], len(lead)
        )
        return g.like("ScatterND", now, table, piece)


class Growing(Collector):
    def __init__(self, g, trips):
        m = g.m
        self.piece = m.shape()
        self.axis, self.front, self.width = (
            m.int(0, len(self.piece)),
            m.coin(0.25),
            m.pick([ONE, ONE, dim(2), m.varied(1, 2)]),
        )
        self.start = m.pick([dim(0), ONE, dim(2), m.varied(1, 3)])
        self.initial = g.fresh(m.real, put(self.piece, self.axis, self.start, drop=0))
        self.exact, self.looks = False, min(self.start) and m.coin(0.7)

    def current(self, m):
        return Val(m.name(), self.initial.dtype, put(self.piece, self.axis, None, drop=0), False)

    def look(self, g, now, i, written):
        m, kind = g.m, g.m.int(0, 4)
        if kind == 0:
            return g.exactly(g.length(now, self.axis))
        if kind == 1:
            return g.reduce(
                "ReduceSum",
                g.slice(
                    now, self.axis, -m.int(1, 4), m.pick([END, END, -1]), None, m.pick([1, 1, 2])
                ),
                [self.axis],
                False,
            )
        if kind == 2:
            return g.gather(now, g.two("Add", i, m.int(-1, min(self.start) - 1)), self.axis)
        return g.gather(now, g.const(-m.int(1, min(self.start) + written)), self.axis)

    def extend(self, g, now, i):
        piece = g.make(now.dtype, put(self.piece, self.axis, self.width, drop=0))
        return g.op(
            "Concat",
            [piece, now] if self.front else [now, piece],
            now.dtype,
            now.shape,
            axis=g.signed(self.axis, now.rank),
        )

    def write(self, g, now, i):
        return super().write(g, self.extend(g, now, i) if g.m.coin(0.1) else now, i)

    def after(self, g, final):
        return [final, g.reduce("ReduceSum", final, [self.axis], False)]


class List(Growing):
    def __init__(self, g, trips):
        m = g.m
        self.piece, self.front, self.start = m.shape(), m.coin(0.25), m.pick([0, 0, 1, 2])
        if self.start:
            self.initial = g.op(
                "SequenceConstruct",
                [g.fresh(m.real, self.piece) for _ in range(self.start)],
                m.real,
                None,
            )
        else:
            self.initial = g.op("SequenceEmpty", [], m.real, None, dtype=onnx_type(m.real))
        self.exact, self.looks = False, self.start and m.coin(0.7)

    def current(self, m):
        return Val(m.name(), self.initial.dtype, None, False)

    def look(self, g, now, i, written):
        m = g.m
        if m.coin(0.2):
            return g.exactly(g.op("SequenceLength", [now], INT64, ()))
        at = (
            g.two("Add", i, m.int(-1, self.start - 1 + written))
            if m.coin()
            else g.const(-m.int(1, self.start + written))
        )
        return g.op("SequenceAt", [now, at], now.dtype, self.piece)

    def extend(self, g, now, i):
        return g.like(
            "SequenceInsert",
            now,
            g.make(now.dtype, self.piece),
            *([g.const(0)] if self.front else []),
        )

    def after(self, g, final):
        m, rank = g.m, len(self.piece)
        if m.coin(0.3):
            final = g.like(
                "SequenceInsert",
                final,
                g.fresh(final.dtype, self.piece),
                *([g.const(0)] if m.coin() else []),
            )
        new = not rank or m.coin(0.7)
        axis = m.int(0, rank - 1 + new)
        shape = put(self.piece, axis, None, drop=1 - new)
        outs = [
            g.op(
                "ConcatFromSequence",
                [final],
                final.dtype,
                shape,
                axis=g.signed(axis, len(shape)),
                new_axis=int(new),
            )
        ]
        outs += [
            g.op("SequenceAt", [final, g.const(m.int(-1, 0))], final.dtype, self.piece)
        ] * m.coin(0.3)
        return outs + [g.exactly(g.op("SequenceLength", [final], INT64, ()))] * m.coin(0.3)


def loop(g, trips, moves):
    m = g.m
    is_scan = m.coin(0.35) and min(trips) > 0
    kinds = (
        [Plain, Plain, Plain, Counter]
        + [Buffer] * 3 * (m.family == "idioms")
        + [Growing, List if m.opset >= 13 else Growing] * 2 * (m.family == "idioms" and not is_scan)
    )
    if m.family in ("idioms", "edges") and not is_scan and not g.depth:
        kinds.append(Prompt)
    carried = [m.pick(kinds)(g, trips) for _ in range(m.pick([0, 1, 1, 2, 2, 3]))]
    body, now = Graph(m, g), [c.current(m) for c in carried]
    scanned, ways = [], []
    for _ in range(m.int(1, 2)):
        piece = m.shape()
        axis = m.int(0, len(piece)) if all(map(min, piece)) else 0
        whole = g.fresh(m.real, put(piece, axis, trips, drop=0))
        if m.coin(0.25) and whole.rank > 1 and all(map(min, piece)):
            perm = [int(k) for k in m.rng.permutation(whole.rank)]
            whole, axis = g.transpose(whole, perm), perm.index(axis)
        if m.coin(0.15):
            whole = g.slice(whole, axis, -1, -END, trips, -1)
        scanned.append(whole)
        ways.append(axis)
    if is_scan:
        i = Val(m.name(), INT64, ())
        pieces = [
            Val(m.name(), x.dtype, put(x.shape, axis))
            for x, axis in zip(scanned, ways, strict=False)
        ]
    else:
        i, go, pieces = Val(m.name(), INT64, ()), Val(m.name(), BOOL, ()), []
        for x, axis in zip(scanned, ways, strict=False):
            if m.coin(0.2):
                split = g.op(
                    "SplitToSequence", [x], x.dtype, None, axis=g.signed(axis, x.rank), keepdims=0
                )
                pieces.append(body.op("SequenceAt", [split, i], x.dtype, put(x.shape, axis)))
            else:
                pieces.append(
                    body.gather(body.slice(x, 0, 0, END, x.shape[0]) if m.coin(0.2) else x, i, axis)
                )
    body.counters.append((i, trips))
    body.vals += [i, *pieces]
    for c, x in zip(carried, now, strict=False):
        c.read(body, x, i)
    body.grow(moves)
    results = [c.write(body, x, i) for c, x in zip(carried, now, strict=False)]
    finals = [
        Val(m.name(), x.dtype, x.shape, x.exact and y.exact)
        for x, y in zip(now, results, strict=False)
    ]
    made = body.vals[body.own :]
    kept = [x for x in made if m.coin(0.5 if g.depth == 0 and m.family != "idioms" else 0.2)][
        -12:
    ] + made[-1:] * (m.coin(0.7) or not carried)
    if m.family == "edges" and m.coin(0.7):
        kept = made[-12:]
    declare = m.coin(0.6)
    if is_scan:
        axes = [m.int(0, x.rank) if all(map(min, x.shape)) else 0 for x in kept]
        stacks = [
            Val(m.name(), x.dtype, put(x.shape, axis, trips, drop=0), x.exact)
            for x, axis in zip(kept, axes, strict=False)
        ]
        graph = body.graph([i, *now, *pieces], [body.two("Add", i, 1), *results, *kept], True)
        options = {
            "scan_input_axes": [g.signed(a, x.rank) for a, x in zip(ways, scanned, strict=False)],
            "scan_input_directions": [m.int(0, 1) for _ in ways],
        }
        if kept:
            options |= {
                "scan_output_axes": [
                    g.signed(a, x.rank) for a, x in zip(axes, stacks, strict=False)
                ],
                "scan_output_directions": [m.int(0, 1) for _ in kept],
            }
        inputs = [g.const(0), *(c.initial for c in carried), *scanned]
        g.nodes.append(
            helper.make_node(
                "Scan",
                [x.name for x in inputs],
                [m.name(), *(x.name for x in finals + stacks)],
                body=graph,
                num_scan_inputs=len(scanned),
                **options,
            )
        )
    else:
        count = m.given(INT64, (), lambda k, _: trips[k]) if m.coin(0.25) else g.size(trips)
        start, more, length, style = g.const(True, BOOL), go, trips, m.rng.random()
        if style < 0.4:  # a while loop
            start, more = (
                g.two("Less", g.const(0), count, BOOL),
                body.two("Less", body.two("Add", i, 1), count, BOOL),
            )
            count = m.pick([None, g.const(END), count])
        if m.coin(0.2):  # a break
            more, length = body.two("And", more, body.like("Not", body.flag())), None
        stacks = [Val(m.name(), x.dtype, (length, *x.shape), x.exact) for x in kept]
        graph = body.graph([i, go, *now], [more, *results, *kept], declare)
        inputs = [count, start, *(c.initial for c in carried)]
        g.nodes.append(
            helper.make_node(
                "Loop",
                [x.name if x else "" for x in inputs],
                [x.name for x in finals + stacks],
                body=graph,
            )
        )
    for stack, x in zip(stacks, kept, strict=True):
        m.origins[stack.name] = m.origins.get(x.name, "")
    if min(trips):
        stacks = [
            g.transpose(x, [int(k) for k in m.rng.permutation(x.rank)]) if m.coin(0.2) else x
            for x in stacks
        ]
    return [y for c, x in zip(carried, finals, strict=False) for y in c.after(g, x)] + stacks
