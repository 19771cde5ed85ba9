"""Random bodies whose states grow, shrink and are cut give ORT's answers, or decline."""

import random
from contextlib import suppress

from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from ortgpu_helpers.fuse.runtime import NotFusable
from tests.fuse.launches import as_if_large, watching
from tests.fuse.support import Fused, assert_same, normal, parse, stock, wrapped

KIND = "float[?, ?, 2]"
NUMBERS = {f"k{k + 4}": [k] for k in range(-4, 5)} | {"far": [2**62], "axis": 1, "nought": [0]}
ALONG = "k5"


def random_loop(seed):
    """Two states change along their middle axis, and a third may add up their lengths."""
    rng, lines = random.Random(seed), []
    tensors, sizes = ["a", "b", "w"], ["seen", *rng.sample([*NUMBERS][:10], 3)]

    def node(text, into=None):
        lines.append(f"v{len(lines)} = {text}")
        (into if into is not None else []).append(name := f"v{len(lines) - 1}")
        return name

    def cut(x):
        ends = (rng.choice(sizes), rng.choice([*sizes, "far"]))
        ends = rng.choice([ends, (rng.choice([*NUMBERS][:4]), "far")])
        return f"Slice({x}, {ends[0]}, {ends[1]}, {ALONG})"

    node("Unsqueeze(t, k4)", sizes)
    length = node("Shape <start=1, end=2> (b)", sizes)
    count = node(f"Add(seen, {length})", sizes)
    for _ in range(rng.randint(2, 7)):
        x, y = rng.choices(tensors, k=2)
        choices = [
            (f"Concat <axis=1> ({rng.choice('ab')}, {y})", tensors),
            (f"Concat <axis=1> ({x}, {y})", tensors),
            (f"{rng.choice(['Add', 'Max'])}({x}, {y})", tensors),
            (f"ReduceMean({x}, {ALONG})", tensors),
            (f"CumSum({x}, axis)", tensors),
            (cut(x), tensors),
            (f"Shape <start=1, end=2> ({x})", sizes),
            (f"Add({rng.choice(sizes)}, {rng.choice(sizes)})", sizes),
        ]
        node(*rng.choice(choices))
    piece = node(rng.choice([f"Sin({rng.choice(tensors)})", f"ReduceMean({tensors[-1]}, {ALONG})"]))
    longer = node(f"Concat <axis=1> (a, {piece})")
    first = rng.choice([longer, longer, node(cut(longer)), tensors[-1]])
    second = rng.choice([piece, piece, "b", tensors[-1]])
    total = node(f"ReduceSum({node(f'Concat <axis=1> ({first}, {tensors[-1]})')}, {ALONG})")
    text = f"""g (int64 n, float[B, P, 2] a0, float[B, Q, 2] b0, float[B, R, 2] w)
        => ({KIND} a1, {KIND} b1, int64[1] all, float[?, ?, 1, 2] totals) {{
      a1, b1, all, totals = Loop(n, "", a0, b0, nought) <body=s (int64 t, bool go, {KIND} a,
          {KIND} b, int64[1] seen)
          => (bool go, {KIND} c, {KIND} d, int64[1] {count}, {KIND} {total})
        {{ {"  ".join(lines)}  c = Identity({first})  d = Identity({second}) }}> }}"""
    runs = [[rng.choice([1, 2, 6]), *rng.choices([0, 1, 1, 2, 3, 5], k=3)] for _ in range(4)]
    return parse(text, **NUMBERS), [
        (steps, *(normal(2, n, 2, seed=k) for k, n in enumerate(lengths)))
        for steps, *lengths in runs
    ]


def runs_that_fuse(seed, engine=None):
    model, runs = random_loop(seed)
    if not wrapped(model)[1][0].fused:
        return 0
    fused, count = Fused(model, engine), 0
    for inputs in runs:
        with suppress(NotFusable, Fail, InvalidArgument, RuntimeException):
            expected = stock(model, *inputs)
            assert_same(fused(*inputs), expected, [seed] * 4, atol=1e-4)
            count += 1
    return count


def test_states_that_change_at_random():
    assert sum(map(runs_that_fuse, range(12))) > 12


def test_states_that_change_at_random_on_a_gpu(gpu, size):
    seeds = range(size(12, 2))
    with as_if_large(), watching(gpu) as launches:
        assert sum(runs_that_fuse(seed, gpu) for seed in seeds) > len(seeds)
    assert any(launch.cooperative for launch in launches)
