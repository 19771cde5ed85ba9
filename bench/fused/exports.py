"""Loops as TorchScript exports them: a counted Loop that indexes, and appends to a list."""

import numpy as np

from .models import Case, _random


def _loop(
    head: str, states: dict[str, tuple[str, str]], step: str, tail: str, before: str = ""
) -> str:
    """Each state `s` has a type and a first value. The step makes `s1` of `s`, and `piece`."""
    given = ", ".join(f"{kind} {name}" for name, (kind, _) in states.items())
    made = ", ".join(f"{kind} {name}1" for name, (kind, _) in states.items())
    kind = "int64" if "ArgMax" in step else "float"
    return f"""{head} {{
      {before}  empty = SequenceEmpty <dtype={7 if kind == "int64" else 1}> ()
      {", ".join(f"{name}T" for name in states)}, all = Loop(
          count, yes, {", ".join(first for _, first in states.values())}, empty)
        <body=step (int64 t, bool go, {given}, seq({kind}[]) list)
            => (bool on, {made}, seq({kind}[]) longer) {{
          on = Identity(go)  {step}  longer = SequenceInsert(list, piece) }}>
      {tail} }}"""


def _count(name: str, axis: int) -> str:
    return f"sizes = Shape <start={axis}, end={axis + 1}> ({name})  count = Squeeze(sizes)"


def _case(name: str, text: str, weights: dict, feeds: dict) -> Case:  # type: ignore[type-arg]
    return Case(name, text, {"yes": np.array(True), **weights}, feeds, lambda *_, **__: ())


def lstm(batch: int, steps: int, width: int) -> Case:
    state, sequence = f"float[B, {width}]", f"float[B, T, {width}]"
    text = _loop(
        f"lstm ({sequence} x, {state} h0, {state} c0) => ({state} hT, {state} cT, {sequence} y)",
        {"h": (state, "h0"), "c": (state, "c0")},
        """xt = Gather <axis=1> (x, t)  a = Gemm <transB=1> (xt, W, bias)
          b = Gemm <transB=1> (h, U)
          gates = Add(a, b)  i, f, g, o = Split <axis=1, num_outputs=4> (gates)
          si = Sigmoid(i)  sf = Sigmoid(f)  tg = Tanh(g)  so = Sigmoid(o)
          kept = Mul(sf, c)  added = Mul(si, tg)  c1 = Add(kept, added)
          tc = Tanh(c1)  h1 = Mul(so, tc)  piece = Identity(h1)""",
        "y = ConcatFromSequence <axis=1, new_axis=1> (all)",
        _count("x", 1),
    )
    weights = _random(width**-0.5, W=(4 * width, width), U=(4 * width, width), bias=(4 * width,))
    feeds = _random(1, x=(batch, steps, width), h0=(batch, width), c0=(batch, width))
    return _case(f"exported LSTM {width}, batch {batch}", text, weights, feeds)


def advantages(rows: int, steps: int) -> Case:
    """Generalised advantage estimation, which walks backwards."""
    text = _loop(
        "advantages (float[T, R] rewards, float[U, R] values, float[T, R] ends) => (float[T, R] y)",
        {"a": ("float[R]", "zeros")},
        """end = Sub(count, one)  now = Sub(end, t)  next = Add(now, one)
          r = Gather(rewards, now)  v = Gather(values, now)  w = Gather(values, next)
          e = Gather(ends, now)  alive = Sub(whole, e)  later = Mul(w, gamma)
          worth = Mul(later, alive)
          gain = Add(r, worth)  delta = Sub(gain, v)  fade = Mul(alive, decay)  kept = Mul(fade, a)
          a1 = Add(delta, kept)  piece = Identity(a1)""",
        """stacked = ConcatFromSequence <axis=0, new_axis=1> (all)
          y = Slice(stacked, minus, lowest, front, minus)""",
        _count("rewards", 0) + "  rows = Shape <start=1> (rewards)  zeros = ConstantOfShape(rows)",
    )
    weights = {
        name: np.array(x, np.float32)
        for name, x in {"whole": 1, "gamma": 0.99, "decay": 0.94}.items()
    }
    integers = {"one": 1, "minus": [-1], "lowest": [-(2**62)], "front": [0]}
    feeds = _random(1, rewards=(steps, rows), values=(steps + 1, rows), ends=(steps, rows))
    feeds["ends"] = (feeds["ends"] > 2).astype(np.float32)
    return _case(
        f"exported GAE, {rows} rows",
        text,
        weights | {k: np.array(x) for k, x in integers.items()},
        feeds,
    )


def mamba(batch: int, steps: int, channels: int) -> Case:
    """Two tensors of [batch, steps, channels, 16] are made before the loop."""
    state, wide, narrow = f"float[N, {channels}, 16]", f"float[N, T, {channels}]", "float[N, T, 16]"
    text = _loop(
        f"""mamba ({wide} u, {wide} dt, {narrow} B, {narrow} C, {state} h0)
            => ({state} hT, {wide} y)""",
        {"h": (state, "h0")},
        """a = Gather <axis=1> (decay, t)  b = Gather <axis=1> (push, t)
          c = Gather <axis=1> (C, t)  kept = Mul(a, h)  h1 = Add(kept, b)
          piece = Einsum <equation="bdn,bn->bd"> (h1, c)""",
        "y = ConcatFromSequence <axis=1, new_axis=1> (all)",
        _count("u", 1)
        + """  d = Softplus(dt)  rate = Einsum <equation="btd,dn->btdn"> (d, A)
          decay = Exp(rate)
          du = Mul(d, u)  push = Einsum <equation="btd,btn->btdn"> (du, B)""",
    )
    shapes = {
        name: (batch, steps, channels if name in ("u", "dt") else 16)
        for name in ("u", "dt", "B", "C")
    }
    weights = {"A": -np.exp(_random(0.5, A=(channels, 16))["A"])}
    feeds = _random(0.5, **shapes, h0=(batch, channels, 16))
    return _case(f"exported Mamba {channels} x 16, batch {batch}", text, weights, feeds)


def viterbi(batch: int, steps: int, tags: int) -> Case:
    """The forward pass, which keeps each step's best predecessors."""
    state = f"float[B, {tags}]"
    text = _loop(
        f"viterbi (float[B, T, {tags}] x, {state} s0) => ({state} sT, int64[T, B, {tags}] y)",
        {"s": (state, "s0")},
        """column = Unsqueeze(s, last)  paths = Add(column, moves)  xt = Gather <axis=1> (x, t)
          best = ReduceMax <keepdims=0> (paths, middle)  piece = ArgMax <axis=1, keepdims=0> (paths)
          s1 = Add(best, xt)""",
        "y = ConcatFromSequence <axis=0, new_axis=1> (all)",
        _count("x", 1),
    )
    weights = _random(1, moves=(tags, tags)) | {"last": np.array([2]), "middle": np.array([1])}
    feeds = _random(1, x=(batch, steps, tags), s0=(batch, tags))
    return _case(f"exported Viterbi {tags}, batch {batch}", text, weights, feeds)
