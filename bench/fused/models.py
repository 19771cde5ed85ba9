"""The benchmark's loops, each as an ONNX model and as the same loop in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Case:
    name: str
    text: str
    weights: Arrays
    feeds: Arrays
    in_torch: Callable[..., tuple[Any, ...]]
    """Takes the `torch` module, then the feeds and the weights by name."""
    streams: bool = False
    """Elementwise with many rows, so that it should run at the speed of memory."""
    replays: bool = True
    """Its steps do not depend on the data, so a CUDA graph can hold them."""

    @property
    def model(self) -> onnx.ModelProto:
        made = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {self.text}')
        made.graph.initializer.extend(
            onnx.numpy_helper.from_array(array, name) for name, array in self.weights.items()
        )
        return made


def _random(scale: float, **shapes: tuple[int, ...]) -> Arrays:
    random = np.random.default_rng(list("".join(shapes).encode()))
    return {
        name: random.standard_normal(shape, np.float32) * scale for name, shape in shapes.items()
    }


def lstm(batch: int, steps: int, width: int) -> Case:
    state, sequence = f"float[B, {width}]", f"float[B, T, {width}]"
    text = f"""lstm ({sequence} x, {state} h0, {state} c0)
        => ({state} hT, {state} cT, {sequence} y) {{
      hT, cT, y = Scan(h0, c0, x) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1],
        body=cell ({state} h, {state} c, {state} xt) => ({state} h1, {state} c1, {state} yt) {{
          a = Gemm <transB=1> (xt, W, bias)  gates = Gemm <transB=1> (h, U, a)
          i, f, g, o = Split <axis=1, num_outputs=4> (gates)
          si = Sigmoid(i)  sf = Sigmoid(f)  tg = Tanh(g)  so = Sigmoid(o)
          kept = Mul(sf, c)  added = Mul(si, tg)  c1 = Add(kept, added)
          tc = Tanh(c1)  h1 = Mul(so, tc)  yt = Identity(h1) }}> }}"""

    def in_torch(
        torch: Any, x: Any, h0: Any, c0: Any, W: Any, U: Any, bias: Any
    ) -> tuple[Any, ...]:
        h, c, ys = h0, c0, []
        for xt in x.unbind(1):
            i, f, g, o = torch.addmm(torch.addmm(bias, xt, W.T), h, U.T).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            ys.append(h := o.sigmoid() * c.tanh())
        return h, c, torch.stack(ys, 1)

    weights = _random(width**-0.5, W=(4 * width, width), U=(4 * width, width), bias=(4 * width,))
    feeds = _random(1, x=(batch, steps, width), h0=(batch, width), c0=(batch, width))
    return Case(f"LSTM {batch} x {steps} x {width}", text, weights, feeds, in_torch)


def gru(batch: int, steps: int, width: int) -> Case:
    state, sequence = f"float[B, {width}]", f"float[T, B, {width}]"
    text = f"""gru ({sequence} x, {state} h0) => ({state} hT, {sequence} y) {{
      hT, y = Scan(h0, x) <num_scan_inputs=1,
        body=cell ({state} h, {state} xt) => ({state} h1, {state} yt) {{
          a = Gemm(xt, W, bias)  b = MatMul(h, U)
          ar, az, an = Split <axis=1, num_outputs=3> (a)
          br, bz, bn = Split <axis=1, num_outputs=3> (b)
          r0 = Add(ar, br)  r = Sigmoid(r0)  z0 = Add(az, bz)  z = Sigmoid(z0)
          rn = Mul(r, bn)  n0 = Add(an, rn)  n = Tanh(n0)
          gap = Sub(h, n)  kept = Mul(z, gap)  h1 = Add(n, kept)  yt = Identity(h1) }}> }}"""

    def in_torch(torch: Any, x: Any, h0: Any, W: Any, U: Any, bias: Any) -> tuple[Any, ...]:
        h, ys = h0, []
        for xt in x:
            (ar, az, an), (br, bz, bn) = torch.addmm(bias, xt, W).chunk(3, 1), (h @ U).chunk(3, 1)
            n = (an + (ar + br).sigmoid() * bn).tanh()
            ys.append(h := n + (az + bz).sigmoid() * (h - n))
        return h, torch.stack(ys)

    weights = _random(width**-0.5, W=(width, 3 * width), U=(width, 3 * width), bias=(3 * width,))
    feeds = _random(1, x=(steps, batch, width), h0=(batch, width))
    return Case(f"GRU {batch} x {steps} x {width}", text, weights, feeds, in_torch)


def mamba(batch: int, steps: int, channels: int) -> Case:
    state, row, sequence = (
        f"float[N, {channels}, 16]",
        f"float[N, {channels}]",
        f"float[N, T, {channels}]",
    )
    text = f"""mamba ({sequence} u, {sequence} dt, float[N, T, 16] B, float[N, T, 16] C, {state} h0)
        => ({state} hT, {sequence} y) {{
      hT, y = Scan(h0, u, dt, B, C) <num_scan_inputs=4, scan_input_axes=[1, 1, 1, 1],
        scan_output_axes=[1], body=step ({state} h, {row} ut, {row} dtt, float[N, 16] Bt,
          float[N, 16] Ct) => ({state} h1, {row} yt) {{
          d = Softplus(dtt)  rate = Einsum <equation="bd,dn->bdn"> (d, A)  decay = Exp(rate)
          du = Mul(d, ut)  push = Einsum <equation="bd,bn->bdn"> (du, Bt)
          kept = Mul(decay, h)  h1 = Add(kept, push)
          yt = Einsum <equation="bdn,bn->bd"> (h1, Ct) }}> }}"""

    def in_torch(torch: Any, u: Any, dt: Any, B: Any, C: Any, h0: Any, A: Any) -> tuple[Any, ...]:
        h, ys = h0, []
        for t in range(u.shape[1]):
            d = torch.nn.functional.softplus(dt[:, t, :, None])
            h = (d * A).exp() * h + d * u[:, t, :, None] * B[:, t, None]
            ys.append((h * C[:, t, None]).sum(2))
        return h, torch.stack(ys, 1)

    wide, narrow = (batch, steps, channels), (batch, steps, 16)
    weights = {"A": -np.exp(_random(0.5, A=(channels, 16))["A"])}
    feeds = _random(0.5, u=wide, dt=wide, B=narrow, C=narrow, h0=(batch, channels, 16))
    return Case(f"Mamba {batch} x {steps} x {channels}", text, weights, feeds, in_torch)


def moving_average(rows: int, steps: int, time_axis: int) -> Case:
    sequence = "float[R, T]" if time_axis else "float[T, R]"
    text = f"""average ({sequence} x, float[R] m0) => (float[R] mT, {sequence} y) {{
      mT, y = Scan(m0, x) <num_scan_inputs=1, scan_input_axes=[{time_axis}],
        scan_output_axes=[{time_axis}],
        body=step (float[R] m, float[R] xt) => (float[R] m1, float[R] yt) {{
          gap = Sub(xt, m)  move = Mul(gap, rate)  m1 = Add(m, move)  yt = Identity(m1) }}> }}"""

    def in_torch(torch: Any, x: Any, m0: Any, rate: Any) -> tuple[Any, ...]:
        m, ys = m0, []
        for xt in x.unbind(time_axis):
            ys.append(m := m + (xt - m) * rate)
        return m, torch.stack(ys, time_axis)

    feeds = _random(1, x=(rows, steps) if time_axis else (steps, rows), m0=(rows,))
    name = f"moving average {rows} x {steps}, time {'last' if time_axis else 'first'}"
    return Case(name, text, {"rate": np.array(0.1, np.float32)}, feeds, in_torch, streams=True)


def pendulum(systems: int, steps: int) -> Case:
    """Leapfrog integration, for a fixed number of steps."""
    text = """pendulum (float[N] q0, float[N] p0) => (float[N] qT, float[N] pT) {
      qT, pT = Loop(count, "", q0, p0) <body=step (int64 i, bool go, float[N] q, float[N] p)
        => (bool on, float[N] q1, float[N] p1) {
          on = Identity(go)  force = Sin(q)  kick = Mul(force, dt)  p1 = Sub(p, kick)
          drift = Mul(p1, dt)  q1 = Add(q, drift) }> }"""

    def in_torch(_torch: Any, q0: Any, p0: Any, dt: Any, **_count: Any) -> tuple[Any, ...]:
        q, p = q0, p0
        for _ in range(steps):
            p = p - q.sin() * dt
            q = q + p * dt
        return q, p

    weights = {"count": np.array(steps), "dt": np.array(0.002, np.float32)}
    feeds = _random(0.5, q0=(systems,), p0=(systems,))
    return Case(f"pendulum {systems} x {steps}", text, weights, feeds, in_torch)


def fixed_point(size: int) -> Case:
    """Iterates `x = tanh(0.95 x + b)` until no element moves."""
    text = """solve (float[N] b) => (float[N] xT) {
      xT = Loop("", yes, b) <body=step (int64 i, bool go, float[N] x) => (bool on, float[N] x1) {
          scaled = Mul(x, gain)  shifted = Add(scaled, b)  x1 = Tanh(shifted)
          change = Sub(x1, x)  size = Abs(change)  worst = ReduceMax <keepdims=0> (size)
          on = Greater(worst, tolerance) }> }"""

    def in_torch(_torch: Any, b: Any, gain: Any, tolerance: Any, **_yes: Any) -> tuple[Any, ...]:
        x, old = (b * gain + b).tanh(), b
        while (x - old).abs().max() > tolerance:
            x, old = (x * gain + b).tanh(), x
        return (x,)

    weights = {"gain": np.array(0.95, np.float32), "tolerance": np.array(1e-6, np.float32)}
    weights["yes"], feeds = np.array(True), _random(0.02, b=(size,))
    return Case(f"fixed point {size}", text, weights, feeds, in_torch, replays=False)


def cases(small: bool) -> list[Callable[[], Case]]:
    """Each is built when it is called, since the inputs are large."""

    def size(real: int, least: int) -> int:
        return least if small else real

    steps = size(1000, 12)
    return [
        lambda: lstm(size(32, 2), steps, size(64, 16)),
        lambda: lstm(size(128, 3), steps, size(128, 24)),
        lambda: gru(size(64, 2), steps, size(128, 16)),
        lambda: mamba(size(8, 2), steps, size(1536, 32)),
        lambda: moving_average(size(131072, 96), steps, time_axis=0),
        lambda: moving_average(size(131072, 96), steps, time_axis=1),
        lambda: pendulum(size(65536, 96), steps),
        lambda: fixed_point(size(65536, 96)),
    ]
