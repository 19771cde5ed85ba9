"""Loops whose state, reductions or vocabulary are large, as ONNX and in PyTorch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from . import models
from .models import Case, _random


def in_half(case: Case) -> Case:
    weights, feeds = (
        {name: x.astype(np.float16) for name, x in arrays.items()}
        for arrays in (case.weights, case.feeds)
    )
    text = case.text.replace("float[", "float16[")
    return replace(case, name=f"{case.name}, float16", text=text, weights=weights, feeds=feeds)


def linear_attention(batch: int, steps: int, heads: int, width: int, delta: bool) -> Case:
    """Each head's matrix decays by a gate, or else follows the delta rule."""
    state, row = f"float[B, {heads}, {width}, {width}]", f"float[B, {heads}, {width}]"
    widths = {**dict.fromkeys("qkv", width), "g": 1 if delta else width}
    given = ", ".join(f"float[T, B, {heads}, {n}] {name}" for name, n in widths.items())
    pieces = ", ".join(f"float[B, {heads}, {n}] {name}t" for name, n in widths.items())
    update = (
        """seen = Einsum <equation="bhk,bhkv->bhv"> (kt, S)  miss = Sub(vt, seen)
          rate = Sigmoid(gt)  news = Mul(miss, rate)  kept = Identity(S)"""
        if delta
        else """decay = Exp(gt)  kept = Einsum <equation="bhk,bhkv->bhkv"> (decay, S)
          news = Identity(vt)"""
    )
    text = f"""attention ({given}, {state} S0) => ({state} ST, float[T, B, {heads}, {width}] y) {{
      ST, y = Scan(S0, q, k, v, g) <num_scan_inputs=4,
        body=step ({state} S, {pieces}) => ({state} S1, {row} yt) {{
        {update}  added = Einsum <equation="bhk,bhv->bhkv"> (kt, news)  S1 = Add(kept, added)
        yt = Einsum <equation="bhk,bhkv->bhv"> (qt, S1) }}> }}"""

    def in_torch(torch: Any, q: Any, k: Any, v: Any, g: Any, S0: Any) -> tuple[Any, ...]:
        S, ys = S0, []
        for qt, kt, vt, gt in zip(q, k, v, g, strict=True):
            news = (vt - (kt[..., None] * S).sum(2)) * gt.sigmoid() if delta else vt
            S = (S if delta else gt.exp()[..., None] * S) + kt[..., None] * news[:, :, None]
            ys.append((qt[..., None] * S).sum(2))
        return S, torch.stack(ys)

    shapes = {name: (steps, batch, heads, n) for name, n in widths.items()}
    feeds = _random(width**-0.5, **shapes, S0=(batch, heads, width, width))
    feeds["g"] = -abs(feeds["g"])
    name = f"{'delta rule' if delta else 'gated attention'} {batch} x {steps} x {heads} x {width}"
    return Case(name, text, {}, feeds, in_torch)


def jacobi(size: int, steps: int) -> Case:
    plate = f"float[{size}, {size}]"
    sides = {"up": (0, 1), "down": (2, 1), "left": (1, 0), "right": (1, 2)}
    slices = " ".join(f"{side} = Slice(wide, {side}_from, {side}_to)" for side in sides)
    text = f"""jacobi ({plate} u0) => ({plate} uT) {{
      uT = Loop(count, "", u0) <body=step (int64 t, bool go, {plate} u) => (bool on, {plate} u1) {{
        on = Identity(go)  wide = Pad(u, pads)  {slices}  u1 = Mean({", ".join(sides)}) }}> }}"""

    def in_torch(torch: Any, u0: Any, **_: Any) -> tuple[Any, ...]:
        u = u0
        for _step in range(steps):
            wide = torch.nn.functional.pad(u, (1, 1, 1, 1))
            u = sum(wide[i : i + size, j : j + size] for i, j in sides.values()) / 4
        return (u,)

    weights = {"count": np.array(steps), "pads": np.ones(4, np.int64)}
    for side, start in sides.items():
        weights |= {f"{side}_from": np.array(start), f"{side}_to": np.array(start) + size}
    return Case(
        f"Jacobi {size} x {size} x {steps}", text, weights, _random(1, u0=(size, size)), in_torch
    )


def greedy(batch: int, steps: int, width: int, words: int) -> Case:
    """A GRU that is fed its own likeliest word, until every row has given word 0."""
    state = f"float[B, {width}] h{{0}}, int64[B] word{{0}}, bool[B] live{{0}}".format
    text = f"""greedy ({state(0)}) => (int64[T, B] said) {{
      hT, wordT, liveT, said = Loop(count, yes, h0, word0, live0)
        <body=step (int64 t, bool go, {state("")}) => (bool on, {state(1)}, int64[B] out) {{
          e = Gather(table, word)  a = Gemm <transB=1> (e, W, bias)  b = Gemm <transB=1> (h, U)
          ar, az, an = Split <axis=1, num_outputs=3> (a)
          br, bz, bn = Split <axis=1, num_outputs=3> (b)
          r0 = Add(ar, br)  r = Sigmoid(r0)  z0 = Add(az, bz)  z = Sigmoid(z0)
          rn = Mul(r, bn)  n0 = Add(an, rn)  n = Tanh(n0)
          gap = Sub(h, n)  kept = Mul(z, gap)  h1 = Add(n, kept)
          scores = Gemm <transB=1> (h1, V)  word1 = ArgMax <axis=1, keepdims=0> (scores)
          more = Cast <to=9> (word1)  live1 = And(live, more)  out = Identity(word1)
          flags = Cast <to=7> (live1)  any = ReduceMax <keepdims=0> (flags)
          on = Cast <to=9> (any) }}> }}"""

    def in_torch(torch: Any, h0: Any, word0: Any, live0: Any, **given: Any) -> tuple[Any, ...]:
        h, word, live, said = h0, word0, live0, list[Any]()
        while len(said) < steps and live.any():
            ar, az, an = torch.addmm(given["bias"], given["table"][word], given["W"].T).chunk(3, 1)
            br, bz, bn = (h @ given["U"].T).chunk(3, 1)
            n = (an + (ar + br).sigmoid() * bn).tanh()
            h = n + (az + bz).sigmoid() * (h - n)
            said.append(word := (h @ given["V"].T).argmax(1))
            live = live & (word != 0)
        return (torch.stack(said),)

    square = 3 * width, width
    weights = _random(width**-0.5, W=square, U=square, bias=(3 * width,), V=(words, width))
    weights |= _random(1, table=(words, width)) | {"count": np.array(steps), "yes": np.array(True)}
    feeds = _random(1, h0=(batch, width))
    feeds |= {"word0": np.ones(batch, np.int64), "live0": np.ones(batch, bool)}
    name = f"greedy decoder {batch} x {steps} x {width}, {words} words"
    return Case(name, text, weights, feeds, in_torch, replays=False)


def viterbi(batch: int, steps: int, tags: int) -> Case:
    row = f"[B, {tags}]"
    text = f"""viterbi (float[T, B, {tags}] x, float{row} s0)
        => (float{row} sT, int64[T, B, {tags}] back) {{
      sT, back = Scan(s0, x) <num_scan_inputs=1,
        body=step (float{row} s, float{row} xt) => (float{row} s1, int64{row} came) {{
          column = Unsqueeze(s, two)  sums = Add(column, moves)
          best = ReduceMax <keepdims=0> (sums, one)  came = ArgMax <axis=1, keepdims=0> (sums)
          s1 = Add(best, xt) }}> }}"""

    def in_torch(torch: Any, x: Any, s0: Any, moves: Any, **_: Any) -> tuple[Any, ...]:
        s, back = s0, []
        for xt in x:
            best, came = (s[:, :, None] + moves).max(1)
            s = best + xt
            back.append(came)
        return s, torch.stack(back)

    weights = _random(1, moves=(tags, tags)) | {"one": np.array([1]), "two": np.array([2])}
    feeds = _random(1, x=(steps, batch, tags), s0=(batch, tags))
    return Case(f"Viterbi {batch} x {steps} x {tags}", text, weights, feeds, in_torch)


def cases(small: bool) -> list[Callable[[], Case]]:
    """All of the GPU's benchmark."""

    def size(real: int, least: int) -> int:
        return least if small else real

    steps, long = size(1000, 6), size(2048, 6)
    batches = (1, 2, 3) if small else (1, 16, 64)
    return [
        *models.cases(small),
        *(
            partial(cell, batch, steps, size(256, 32))
            for cell in (models.lstm, models.gru)
            for batch in batches
        ),
        lambda: models.lstm(1, steps, size(1024, 8)),
        lambda: in_half(models.lstm(size(16, 9), steps, size(256, 32))),
        lambda: models.mamba(1, long, size(1536, 4)),
        lambda: linear_attention(size(4, 1), long, size(16, 2), size(128, 16), delta=False),
        lambda: linear_attention(size(4, 1), long, size(16, 2), size(128, 16), delta=True),
        lambda: replace(
            models.moving_average(1, size(1_000_000, 2000), time_axis=0), replays=False
        ),
        lambda: replace(
            models.moving_average(8, size(1_000_000, 2000), time_axis=1), replays=False
        ),
        lambda: jacobi(size(4096, 16), size(100, 3)),
        lambda: greedy(1, size(100, 4), size(512, 16), size(32_000, 50)),
        lambda: viterbi(size(32, 2), steps, size(64, 20)),
    ]
