"""Loops of the usual kinds. Each gives a model, and its inputs for a batch and a length."""

import ml_dtypes
import numpy as np

from bench.fused import models as bench
from tests.fuse.support import normal, parse


def _from_bench(build):
    return build(2, 3).model, lambda batch, length: list(build(batch, length).feeds.values())


def lstm():
    return _from_bench(lambda batch, length: bench.lstm(batch, length, 32))


def mamba():
    return _from_bench(lambda batch, length: bench.mamba(batch, length, 8))


def average(time_axis=0):
    return _from_bench(lambda rows, length: bench.moving_average(rows, length, time_axis))


def fixed_point():
    return _from_bench(lambda size, _: bench.fixed_point(size))


def joined_cell():
    """The input and the state are concatenated before one product, as in Keras."""
    text = """g (float[B, T, 6] x, float[B, 20] h0) => (float[B, 20] hT) {
      hT = Scan(h0, x) <num_scan_inputs=1, scan_input_axes=[1],
        body=b (float[B, 20] h, float[B, 6] xt) => (float[B, 20] h1) {
          both = Concat <axis=1> (xt, h)  a = MatMul(both, W)
          n = LayerNormalization(a, gain)  h1 = Tanh(n) }> }"""
    model = parse(text, W=normal(26, 20, scale=0.3), gain=normal(20, scale=0.5))
    return model, lambda batch, length: [normal(batch, length, 6), normal(batch, 20)]


def two_ways():
    """Two recurrences that never meet."""
    text = """g (float[B, T, 12] x, float[B, 12] h0)
        => (float[B, 12] f, float[B, 12] r, float[B, T, 12] y) {
      f, r, y = Scan(h0, h0, x, x) <num_scan_inputs=2, scan_input_axes=[1, -2],
        scan_input_directions=[0, 1], scan_output_axes=[1], scan_output_directions=[1],
        body=b (float[B, 12] p, float[B, 12] q, float[B, 12] u, float[B, 12] v)
            => (float[B, 12] p1, float[B, 12] q1, float[B, 12] out) {
          a = Gemm(p, W, u)  p1 = Tanh(a)  c = Gemm <transB=1> (q, W, v)  q1 = Tanh(c)
          out = Identity(q1) }> }"""
    model = parse(text, W=normal(12, 12, scale=0.3))
    return model, lambda batch, length: [normal(batch, length, 12), normal(batch, 12)]


def viterbi():
    text = """g (float[T, B, 9] x, float[B, 9] s0) => (float[B, 9] sT, int64[T, B, 9] back) {
      sT, back = Scan(s0, x) <num_scan_inputs=1,
        body=b (float[B, 9] s, float[B, 9] xt) => (float[B, 9] s1, int64[B, 9] from) {
          column = Unsqueeze(s, two)  all = Add(column, moves)
          best = ReduceMax <keepdims=0> (all, one)  from = ArgMax <axis=1, keepdims=0> (all)
          s1 = Add(best, xt) }> }"""
    model = parse(text, moves=normal(9, 9), one=[1], two=[2])
    return model, lambda batch, length: [normal(length, batch, 9), normal(batch, 9)]


def heat():
    """The width is an input's size too, so the row cannot lie in shared memory."""
    text = """g (float[B, N] u0, int64 n) => (float[B, N] uT, float[T, B] energy) {
      uT, energy = Loop(n, "", u0) <body=b (int64 t, bool go, float[B, N] u)
          => (bool on, float[B, N] u1, float[B] e) {
        on = Identity(go)  wide = Pad(u, pads)  left = Slice(wide, zero, back, one)
        right = Slice(wide, two, end, one)  u1 = Mean(left, u, right)
        e = ReduceSumSquare <keepdims=0> (u1, one) }> }"""
    model = parse(text, pads=[0, 1, 0, 1], zero=[0], one=[1], two=[2], back=[-2], end=[2**63 - 1])
    return model, lambda batch, length: [normal(batch, 300), length]


def kalman():
    """An inner loop over two sensors."""
    state = "float[B, 4, 1] {}, float[B, 4, 4] {}".format
    text = f"""g (float[B, T, 2] z, {state("x0", "P0")})
        => ({state("xT", "PT")}, float[T, B, 4, 1] xs) {{
      xT, PT, xs = Scan(x0, P0, z) <num_scan_inputs=1, scan_input_axes=[1],
        body=b ({state("x", "P")}, float[B, 2] zt) => ({state("x2", "P2")}, float[B, 4, 1] out) {{
          x1 = MatMul(F, x)  P1 = Einsum <equation="ij,bjk,lk->bil"> (F, P, F)
          x2, P2 = Loop(sensors, "", x1, P1) <body=c (int64 j, bool go, {state("m", "C")})
              => (bool on, {state("m1", "C1")}) {{
            on = Identity(go)  h = Gather(H, j)  hC = MatMul(h, C)
            Ct = Transpose <perm=[0, 2, 1]> (hC)
            hCh = MatMul(h, Ct)  spread = Add(hCh, noise)  K = Div(Ct, spread)
            seen = Gather <axis=1> (zt, j)  column = Reshape(seen, shape)  hm = MatMul(h, m)
            miss = Sub(column, hm)  move = Mul(K, miss)  m1 = Add(m, move)
            less = MatMul(K, hC)  C1 = Sub(C, less) }}>
          out = Identity(x2) }}> }}"""
    weights = {"F": normal(4, 4, scale=0.5), "H": normal(2, 1, 4), "noise": np.float32(0.5)}
    model = parse(text, sensors=2, shape=[-1, 1, 1], **weights)
    start = np.eye(4, dtype="f4")
    return model, lambda b, length: [
        normal(b, length, 2),
        normal(b, 4, 1),
        np.tile(start, (b, 1, 1)),
    ]


def distances():
    """No state changes, so the steps are independent."""
    text = """g (float[B, 10] x, float[T, 10] points) => (float[B, 10] same, float[B, T] d) {
      same, d = Scan(x, points) <num_scan_inputs=1, scan_output_axes=[1],
        body=b (float[B, 10] q, float[10] p) => (float[B, 10] q1, float[B] out) {
          q1 = Identity(q)  gap = Sub(q, p)  out = ReduceSumSquare <keepdims=0> (gap, one) }> }"""
    return parse(text, one=[1]), lambda batch, length: [
        normal(batch, 10),
        normal(length, 10, seed=1),
    ]


def sinkhorn():
    text = """g (float[N, M] K, float[M] v0, int64 n) => (float[M] vT) {
      vT = Loop(n, "", v0) <body=b (int64 t, bool go, float[M] v) => (bool on, float[M] v1) {
        on = Identity(go)  Kv = MatMul(K, v)  u = Reciprocal(Kv)  Ku = MatMul(u, K)
        w = Reciprocal(Ku)  total = ReduceSum(w)  v1 = Div(w, total) }> }"""
    return parse(text), lambda rows, length: [np.exp(normal(rows, 50)), np.ones(50, "f4"), length]


def decoder():
    """It stops when every row has given token 0."""
    text = """g (float[B, 24] h0, int64[B] first, bool[B] live0, int64 n) => (int64[T, B] tokens) {
      hT, last, liveT, tokens = Loop(n, "", h0, first, live0)
        <body=b (int64 t, bool go, float[B, 24] h, int64[B] token, bool[B] live)
            => (bool on, float[B, 24] h1, int64[B] next, bool[B] live1, int64[B] out) {
          e = Gather(table, token)  a = Gemm <transB=1> (e, W, h)  h1 = Sin(a)
          scores = MatMul(h1, V)  next = ArgMax <axis=1, keepdims=0> (scores)
          more = Cast <to=9> (next)  live1 = And(live, more)  out = Identity(next)
          flags = Cast <to=7> (live1)  any = ReduceMax <keepdims=0> (flags)
          on = Cast <to=9> (any) }> }"""
    model = parse(text, table=normal(5, 24), W=normal(24, 24), V=normal(24, 5))
    return model, lambda b, length: [normal(b, 24), np.ones(b, np.int64), np.ones(b, bool), length]


def resized(case, batch, steps=1000):
    """A benchmark's model, built for 3 rows and 5 steps, and its inputs' shapes for others."""
    sizes = {3: batch, 5: steps}
    return case.model, [tuple(sizes.get(n, n) for n in x.shape) for x in case.feeds.values()]


def half_product(dtype, transposed):
    """A model, its inputs, and NumPy's answer. All sums are small whole numbers, and so exact."""
    kind, state = np.dtype(getattr(ml_dtypes, dtype, dtype)), f"{dtype}[B, 96]"
    text = f"""g ({state} h0, {dtype}[T, B, 96] x, {dtype}[96, 96] W) => ({state} hT) {{
      hT = Scan(h0, x) <num_scan_inputs=1, body=b ({state} h, {state} xt) => ({state} h1) {{
        s = Sign(h)  h1 = Gemm <transB={int(transposed)}> (s, W, xt) }}> }}"""
    inputs = [normal(*shape).round() for shape in ((11, 96), (3, 11, 96), (96, 96))]
    h, x, weights = inputs
    for xt in x:
        h = np.sign(h) @ (weights.T if transposed else weights) + xt
    return parse(text), [x.astype(kind) for x in inputs], [h.astype(kind)]


def stack(layers, width=32):
    """Four nodes a layer. All weights but one are the same, so that the model is small."""
    nodes = " ".join(
        f"a{k} = MatMul(h{k}, W)  b{k} = Add(a{k}, bias{k})  n{k} = LayerNormalization(b{k}, gain)"
        f"  h{k + 1} = Tanh(n{k})"
        for k in range(layers)
    )
    row = f"float[B, {width}]"
    text = f"""g ({row} start, int64 n) => ({row} end) {{ end = Loop(n, "", start)
      <body=b (int64 t, bool go, {row} h0) => (bool go, {row} h{layers}) {{ {nodes} }}> }}"""
    biases = {f"bias{k}": normal(width, seed=k) for k in range(layers)}
    model = parse(text, W=normal(width, width, scale=0.03), gain=normal(width, scale=0.5), **biases)
    return model, lambda batch, length: [normal(batch, width), np.int64(length)]


KINDS = {
    "average": (average, "thread"),
    "average along the last axis": (lambda: average(1), "thread"),
    "mamba": (mamba, "thread"),
    "kalman": (kalman, "thread"),
    "distances": (distances, "thread"),
    "lstm": (lstm, "block"),
    "joined cell": (joined_cell, "block"),
    "two ways": (two_ways, "block"),
    "viterbi": (viterbi, "block"),
    "heat": (heat, "block"),
    "fixed point": (fixed_point, "grid"),
    "sinkhorn": (sinkhorn, "grid"),
    "decoder": (decoder, "grid"),
}
