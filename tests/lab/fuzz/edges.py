"""Moves that go where a compiler's assumptions fail: changing extents, wrapping, extreme numbers.

Each brings its result back to a moderate size, so that one tolerance serves every output.
"""

import numpy as np

from .graphs import BOOL, END, FLOAT, HALF, INT32, INT64, ONE, dim, each, put

_ODD_WIDTHS = [3, 5, 7, 8, 12, 20, 33, 64]
_MULTIPLIERS = [31, 1_000_003, 16_777_619, 1_103_515_245]
_LONG_MULTIPLIERS = [1_000_003, 1_099_511_628_211, 6_364_136_223_846_793_005]


def _counter(g):
    if not g.counters:
        raise LookupError
    return g.m.pick(g.counters)


def _needs(g, opset):
    if g.m.opset < opset:
        raise LookupError


def _width(g):
    return dim(g.m.pick(_ODD_WIDTHS))


def _rows(g):
    """No axis, or one of rows that are never empty."""
    m = g.m
    return m.pick([(), (m.varied(1, 5),), (m.varied(8, 40),), (dim(m.int(1, 20)),)])


def _data(g, dtype, shape, draw):
    """An input, or perhaps a weight, whose values `draw` makes for a list of sizes."""
    if all(len(set(d)) == 1 for d in shape) and g.m.coin(0.3):
        return g.const(draw([d[0] for d in shape]), dtype)
    return g.m.given(dtype, tuple(shape), lambda _, sizes: draw(sizes))


def _now(g, dtype, shape, draw):
    """Such values, which may differ from step to step."""
    if not g.counters or g.m.coin(0.3):
        return _data(g, dtype, shape, draw)
    counter, trips = _counter(g)
    steps = each(lambda n: max(n, 1), trips)
    return g.gather(_data(g, dtype, (steps, *shape), draw), counter, 0)


def _normal(g, scale=1.0, offset=0.0):
    return lambda sizes: g.m.rng.standard_normal(sizes) * scale + offset


def _integers(g, low, high):
    return lambda sizes: g.m.rng.integers(low, high, sizes)


def _matmul(g, x, weights):
    return g.op("MatMul", [x, weights], x.dtype, (*x.shape[:-1], weights.shape[-1]), False)


def _projected(g, x):
    weights = _data(g, FLOAT, (x.shape[-1], _width(g)), _normal(g, 0.3))
    return _matmul(g, x, weights)


def _embedded(g, ids, size):
    table = _data(g, FLOAT, (dim(size), _width(g)), _normal(g))
    return g.gather(table, ids, 0)


def _folded(g, x, axis):
    """Takes away an axis of any length but 0."""
    kind = g.m.pick(["ReduceSum", "ReduceMean", "ReduceMax", "last"])
    if kind == "last":
        return g.gather(x, g.const(-1), axis)
    return g.reduce(kind, x, [axis], False)


def prefix(g):
    """A slice that starts or ends at the counter, and feeds lookups, products and reductions."""
    m, (counter, trips) = g.m, _counter(g)
    lead, length = _rows(g), each(lambda n: n + 1, trips)
    axis, looks_up = len(lead), m.coin(0.3)
    if looks_up:
        x = _data(g, INT64, (*lead, length), _integers(g, -9, 9))
    else:
        x = _data(g, FLOAT, (*lead, length, *[_width(g)] * m.coin(0.6)), _normal(g))
    start, end = (0, g.two("Add", counter, 1)) if m.coin(0.75) else (counter, END)
    x = g.slice(x, axis, start, end, None)
    x = _embedded(g, x, 9) if looks_up else x
    for _ in range(m.int(0, 2)):
        kind = m.pick(["product", "product", "Tanh", "Softmax", "CumSum"])
        if kind == "product" and x.rank > axis + 1:
            x = _projected(g, x)
        elif kind == "Softmax":
            x = g.like(kind, x, exact=False, axis=axis)
        elif kind == "CumSum":
            x = g.like(kind, x, g.const(axis), exact=False, reverse=m.int(0, 1))
        else:
            x = g.like("Tanh", x, exact=False)
    return g.tame(_folded(g, x, axis))


def hashed(g):
    """Integer arithmetic that wraps round, on counters, sizes and long ranges."""
    m, dtype = g.m, g.m.pick([INT32, INT64])
    first = _counter(g)[0]
    x = first
    if m.coin(0.8):
        length = m.pick([dim(m.int(2, 8)), dim(m.int(65, 130)), m.varied(1, 90)])
        start = first if m.coin() else g.const(m.int(0, 3))
        x = g.op(
            "Range", [start, g.two("Add", start, g.size(length)), g.const(1)], INT64, (length,)
        )
        if m.coin(0.3):
            longer = each(lambda n: n + 2, length)
            x = g.op("Pad", [x, g.const([1, 1])], INT64, (longer,), mode="edge")
    x = g.cast(x, dtype)
    for _ in range(m.int(1, 3)):
        x = g.two("Mul", x, m.pick(_MULTIPLIERS if dtype == INT32 else _LONG_MULTIPLIERS))
        x = g.two("Add", x, g.cast(first, dtype) if m.coin() else m.int(0, 12345))
    kind = m.pick(["Mod", "Mod", "Div", "Less", "Max"])
    if kind == "Less":
        return g.two(kind, x, 0, BOOL)
    return g.two("Mod", g.two(kind, x, m.pick([7, 1000, 65537])), 11)


def looked_up(g):
    """Several indices from the data, into rows of odd lengths."""
    m, count = g.m, g.m.int(2, 3)
    sizes = [m.pick([2, 3, 5, 7]) for _ in range(count)]
    width = m.pick([4, 5, 6, 7, 9, 13, 21])
    x = _data(g, FLOAT, [*map(dim, (*sizes, width))], _normal(g))
    for size in sizes:
        x = g.gather(x, _now(g, INT64, (), _integers(g, -size, size)), 0)
    kept = m.pick([4, width // 4 * 4, width])
    x = g.slice(x, 0, 0, kept, dim(kept))
    return g.like("Tanh", _projected(g, x) if m.coin(0.7) else x, exact=False)


def padded(g):
    """A long pad round rows that are looked up, and perhaps a product of one of them."""
    m, length = g.m, g.m.pick([dim(3), g.m.varied(1, 6)])
    x = _embedded(g, _now(g, INT64, (length,), _integers(g, -9, 9)), 9)
    before, after = (m.pick([0, 1, 40, 700]) for _ in range(2))
    side = m.pick([0, 1, 3])
    shape = each(lambda n: n + before + after, length), each(lambda n: n + side, x.shape[1])
    x = g.op("Pad", [x, g.const([before, side, after, 0])], FLOAT, shape)
    x = _projected(g, x) if m.coin(0.3) else g.like("Tanh", x, exact=False)
    return g.reduce("ReduceSum", x, [m.int(0, 1)], False)


def rescaled(g):
    """Huge or tiny values that the model scales to a moderate size before a product."""
    m, size = g.m, 10.0 ** g.m.pick([-37, -25, -18, 18, 25, 37])
    heads, depth, sides = (dim(m.int(1, 3)),), _width(g), m.pick([(1, 0), (0, 1), (1, 1)])

    def operand(shape, is_scaled):
        x = _now(g, FLOAT, shape, _normal(g, size if is_scaled else 1))
        return g.two("Mul", x, 1 / size) if is_scaled else x

    left = operand((*heads, dim(m.int(1, 9)), depth), sides[0])
    return g.tame(_matmul(g, left, operand((*heads, depth, _width(g)), sides[1])))


def standardised(g):
    """A normalisation of values that lie far from 0, or close together."""
    m = g.m
    spread, offset = m.pick([(100, 101_325), (1, 3000), (1e-6, 0), (1e12, 0)])
    shape = dim(m.int(1, 3)), dim(m.int(2, 4)), dim(m.int(9, 70))
    x = _now(g, FLOAT, shape, _normal(g, spread, offset))
    kind = m.pick(["MeanVarianceNormalization", "LayerNormalization", "InstanceNormalization"])
    if kind == "MeanVarianceNormalization":
        return g.like(kind, x, exact=False, axes=m.pick([[2], [0, 2]]))
    each_one = shape[2 if kind == "LayerNormalization" else 1]
    return g.like(kind, x, g.fresh(FLOAT, (each_one,)), g.fresh(FLOAT, (each_one,)), exact=False)


def near_the_limit(g):
    """A mean or a norm that fits its integer type, although the sum behind it does not."""
    m, dtype = g.m, g.m.pick([INT32, INT64])
    kind, length = m.pick(["ReduceMean", "ReduceL2"]), m.pick([2, 4, 16])
    # Whole multiples of a power of two, so that ORT's float64 holds their mean exactly.
    unit = 2 ** (8 * dtype.itemsize - (8 if kind == "ReduceMean" else 12))
    sign = m.pick([-1, 1])
    x = _now(g, dtype, (*_rows(g), dim(length)), lambda n: m.rng.integers(70, 127, n) * unit * sign)
    return g.two("Div", g.reduce(kind, x, [x.rank - 1], False), unit)


def multiplied(g):
    """A product whose prefixes stay in range, although other parts of it do not."""
    m, length = g.m, g.m.pick([6, 40, 300])

    def draw(sizes):
        huge = np.full(sizes, 1e20)
        if m.coin():
            huge[..., 0] = 0
        else:
            huge[..., 1::2] = 1e-20
        return huge

    x = _now(g, FLOAT, (*_rows(g), dim(length)), draw)
    if m.opset >= 26 and m.coin(0.7):
        y = g.like("CumProd", x, g.const(-1), exact=False, exclusive=m.int(0, 1))
    else:
        y = g.reduce("ReduceProd", x, [x.rank - 1], False)
    return g.like("Tanh", y, exact=False)


def dequantised(g):
    """A product with weights of 8 or 16 bits, which may lie close to a large zero point."""
    m, depth, width = g.m, _width(g), _width(g)
    dtype = np.dtype(m.pick(["i1", "u1", "u2", "i2"] if m.opset >= 21 else ["i1", "u1"]))
    middle, reach = int(np.iinfo(dtype).max * m.pick([0.5, 0.9])), m.pick([2, 9])
    each_one = m.pick([(), (width,)])
    parts = [
        _data(g, dtype, (depth, width), _integers(g, middle - reach, middle + reach)),
        _data(g, FLOAT, each_one, lambda sizes: 2.0 ** m.rng.integers(-3, 2, sizes)),
        _data(g, dtype, each_one, _integers(g, middle - 1, middle + 1)),
    ]
    weights = g.op("DequantizeLinear", parts, FLOAT, (depth, width), axis=1)
    return _matmul(g, _now(g, FLOAT, (*_rows(g), depth), _normal(g)), weights)


def quantised(g):
    """Integer products, and quantising. Scales are powers of two, so every runtime rounds alike."""
    m, x = g.m, g.tame(g.real(1, exact=True))
    if not x.exact or not all(map(min, x.shape)) or x.shape[-1] == m.apart:
        raise LookupError
    byte, width = np.dtype(m.pick(["i1", "u1"])), _width(g)
    scale, zero = g.const(2.0 ** m.int(-5, 0), FLOAT), g.const(m.int(0, 100), byte)
    levels = g.op("QuantizeLinear", [x, scale, zero], byte, x.shape)
    kind, shape = m.int(0, 2), (*x.shape[:-1], width)
    if kind == 0:
        return g.op("DequantizeLinear", [levels, scale, zero], FLOAT, x.shape)
    # Small weights, since ORT's products of unlike signs saturate on some processors.
    weights, offset = _data(g, byte, (x.shape[-1], width), _integers(g, 0, 40)), g.const(20, byte)
    if kind == 1:
        return g.tame(g.op("MatMulInteger", [levels, weights, zero, offset], INT32, shape))
    parts = [
        levels,
        scale,
        zero,
        weights,
        g.const(2**-4, FLOAT),
        offset,
        g.const(0.25, FLOAT),
        zero,
    ]
    return g.tame(g.cast(g.op("QLinearMatMul", parts, byte, shape), INT32))


def in_blocks(g):
    """A product with weights of 4 bits."""
    m, block = g.m, g.m.pick([16, 32, 64])
    depth, width = m.pick([block, 3 * block, block + 6]), m.pick(_ODD_WIDTHS)
    blocks = -(-depth // block)
    x = _now(g, FLOAT, (*_rows(g), ONE, dim(depth)), _normal(g, 0.3))
    packed = g.const(m.rng.integers(0, 256, (width, blocks, block // 2)), np.dtype("u1"))
    scales = g.const(m.rng.uniform(-0.1, 0.1, width * blocks), FLOAT)
    sizes = {"K": depth, "N": width, "bits": 4, "block_size": block, "domain": "com.microsoft"}
    shape = put(x.shape, x.rank - 1, dim(width))
    return g.op("MatMulNBits", [x, packed, scales], FLOAT, shape, False, **sizes)


def attention(g):
    """Grouped, masked or causal, on keys that may grow with the step, and values of any size."""
    _needs(g, 23)
    m, (counter, trips) = g.m, _counter(g)
    batch, groups, width = m.varied(1, 3), m.int(1, 2), dim(m.pick([2, 4, 16]))
    heads, queries = dim(groups * m.int(1, 3)), m.pick([ONE, m.varied(1, 5)])
    keys, size = each(lambda n: n + 5, trips), m.pick([1, 1, 1e38])
    query = _now(g, FLOAT, (batch, heads, queries, width), _normal(g))
    shape = batch, dim(groups), keys, width
    key = _data(g, FLOAT, shape, _normal(g))
    value = _data(g, FLOAT, shape, lambda sizes: m.rng.uniform(1, 2, sizes) * size)
    parts, options = [query, key, value], {"softcap": 2.0} if m.coin(0.2) else {}
    if m.coin():
        parts[1:] = (g.slice(x, 2, 0, g.two("Add", counter, 5), None) for x in (key, value))
        options["is_causal"] = m.int(0, 1)
    elif m.coin():
        parts.append(_data(g, FLOAT, (queries, keys), _normal(g)))
    return g.two("Mul", g.op("Attention", parts, FLOAT, query.shape, False, **options), 1 / size)


def halves(g):
    """Arithmetic in float16 on values that it holds exactly, or that exceed it for a while."""
    m, x = g.m, g.tame(g.real(1, exact=True))
    if not x.exact or x.shape[-1] == m.apart:
        raise LookupError
    y = g.cast(g.like("Round", x), HALF)

    def number(value):
        return g.cast(g.const(value, FLOAT), HALF)

    for _ in range(m.int(1, 3)):
        kind = m.pick(["Add", "Neg", "MatMul", "large"])
        if kind == "Add":
            y = g.two(kind, y, number(m.int(-3, 3)))
        elif kind == "Neg":
            y = g.like(kind, y)
        elif kind == "MatMul":
            weights = _data(g, FLOAT, (y.shape[-1], _width(g)), _integers(g, -1, 2))
            y = g.like("Clip", _matmul(g, y, g.cast(weights, HALF)), number(-9), number(9))
        else:
            factor = number(4096 if m.promotes_halves else 16)
            y = g.two("Mul", g.two("Mul", y, factor), factor)
            y = g.two("Div", g.two("Div", y, factor), factor)
    return g.cast(y, FLOAT)


EDGES = [
    *((move, 6) for move in (prefix, hashed)),
    *((move, 2) for move in (looked_up, padded, rescaled, standardised, near_the_limit)),
    *((move, 2) for move in (multiplied, dequantised, quantised, in_blocks, attention, halves)),
]
