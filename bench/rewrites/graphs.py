"""Large graphs of each shape that could make the rewrites slow, by their number of nodes."""

from collections.abc import Callable

import onnx

_HEAD = """<ir_version: 8, opset_import: ["": 18]>
g (float[B, T, 4] x, float[B, 4] h0, float[4, 4] w, float[4, 4, 2] taps, int64 n) => ({outputs})
<int64 one = {{1}}, int64[1] a0 = {{0}}, int64[1] a1 = {{1}}, int64[1] a2 = {{2}},
 int64[1] back = {{-1}}, int64[1] end = {{9223372036854775807}}> {{ {nodes} }}"""


def _model(nodes: str, outputs: str = "float[] y") -> onnx.ModelProto:
    return onnx.parser.parse_model(_HEAD.format(nodes=nodes, outputs=outputs))


def _each(text: str, count: int, between: str = " ") -> str:
    """The text for each k, with @ for k and # for k + 1."""
    return between.join(text.replace("@", str(k)).replace("#", str(k + 1)) for k in range(count))


def _chain(nodes: int) -> onnx.ModelProto:
    """WaveNet's layers, each of which adds a crop of its input."""
    layer = "c@ = Conv(v@, taps) r@ = Slice(v@, a1, end, a2) v# = Add(c@, r@)"
    return _model(f"""v0 = Transpose<perm = [0, 2, 1]>(x) {_each(layer, nodes // 3)}
        y = Scan(h0, v{nodes // 3}) <num_scan_inputs = 1, scan_input_axes = [2],
            body = b (float[?, 4] h, float[?, 4] e) => (float[?, 4] h2) {{ h2 = Add(h, e) }}>""")


def _wide(nodes: int) -> onnx.ModelProto:
    """One loop that appends to many lists."""
    count = nodes // 6
    step = "p@ = Gather(x, i) q@ = Neg(p@) r@ = Abs(q@) t@ = SequenceInsert(s@, r@)"
    return _model(
        f"""{_each("e@ = SequenceEmpty()", count)}
        {_each("l@", count, ",")} = Loop(n, "", {_each("e@", count, ",")})
            <body = b (int64 i, bool c, {_each("seq(float[]) s@", count, ",")})
                => (bool c, {_each("seq(float[]) t@", count, ",")}) {{ {_each(step, count)} }}>
        {_each("y@ = ConcatFromSequence<axis = 0, new_axis = 1>(l@)", count)}""",
        _each("float[] y@", count, ","),
    )


def _many(nodes: int) -> onnx.ModelProto:
    """Loops in a row."""
    layer = """z@ = Shape(v@) n@ = Gather(z@, one) e@ = SequenceEmpty()
        l@ = Loop(n@, "", e@) <body = b (int64 i, bool c, seq(float[]) s)
            => (bool c, seq(float[]) t) { p = Gather<axis = 1>(v@, i) q = Neg(p)
                t = SequenceInsert(s, q) }>
        v# = ConcatFromSequence<axis = 1, new_axis = 1>(l@)"""
    return _model(f"v0 = Neg(x) {_each(layer, nodes // 8)} y = Neg(v{nodes // 8})")


def _deep(nodes: int, depth: int = 6) -> onnx.ModelProto:
    """Loops within loops, whose states all grow."""
    count = nodes // depth
    inner = f"r{depth} = Concat<axis = 0>(d{depth}_{count}, x)"
    for k in range(depth, 0, -1):
        steps = _each(f"d{k}_# = Add(d{k}_@, x)", count)
        inner = f"""r{k - 1} = Loop(n, "", d{k - 1}_{count}) <body = b (int64 i{k}, bool c{k},
            float[] d{k}_0) => (bool c{k}, float[] r{k}) {{ {steps} {inner} }}>"""
    return _model(f"d0_{count} = Neg(x) {inner} y = Neg(r0)")


_LAYER = """s@ = Shape(v@) o@ = Constant<value = int64 {0}>() b@ = Gather(s@, o@)
    t@ = Gather(s@, one) ub@ = Unsqueeze(b@, a0) ut@ = Unsqueeze(t@, a0)
    heads@ = Concat<axis = 0>(ub@, ut@, a2, a2) q@ = MatMul(v@, w) qr@ = Reshape(q@, heads@)
    qt@ = Transpose<perm = [0, 2, 1, 3]>(qr@) k@ = MatMul(v@, w) kr@ = Reshape(k@, heads@)
    kt@ = Transpose<perm = [0, 2, 1, 3]>(kr@) new@ = Concat<axis = 2>(old@, kt@)
    keys@ = Transpose<perm = [0, 1, 3, 2]>(new@) score@ = MatMul(qt@, keys@) p@ = Softmax(score@)
    mix@ = MatMul(p@, new@) mt@ = Transpose<perm = [0, 2, 1, 3]>(mix@) m@ = Reshape(mt@, s@)
    sum@ = Add(v@, m@) mean@ = ReduceMean(sum@, back) norm@ = Sub(sum@, mean@)
    wt@ = Transpose(w) f@ = MatMul(norm@, wt@) g@ = Tanh(f@) v# = Add(g@, sum@)"""


def _decoder(nodes: int) -> onnx.ModelProto:
    """Attention layers with growing caches. The first step takes the whole prompt."""
    count = nodes // 27
    return _model(f"""size = Concat<axis = 0>(a0, a2, back, a2) past = Reshape(x, size)
        v, {_each("z@", count, ",")}, y = Loop(n, "", x, {_each("past", count, ",")})
            <body = b (int64 i, bool c, float[] v0, {_each("float[] old@", count, ",")})
                => (bool c, float[] next, {_each("float[] new@", count, ",")}, float[] next) {{
                {_each(_LAYER, count)} next = Slice(v{count}, back, end, a1) }}>""")


GRAPHS: dict[str, Callable[[int], onnx.ModelProto]] = {
    "chain": _chain,
    "wide": _wide,
    "many": _many,
    "deep": _deep,
    "decoder": _decoder,
}
