"""Values that pass between threads or blocks. The emulator runs one of them ahead of the rest."""

import numpy as np
import pytest

from tests.fuse.launches import run_on
from tests.fuse.support import assert_same, parse, stock

MOVES = {
    "reversed": "moved = Slice(x, minus, least, zero, minus)",
    "rotated": "a = Slice(x, one, most)  c = Slice(x, zero, one)  moved = Concat <axis=0> (a, c)",
    "less its largest": "top = ReduceMax(x)  moved = Sub(x, top)",
}


@pytest.mark.parametrize("move", MOVES)
def test_a_state_crosses_from_block_to_block(gpu, size, move):
    """Each step is one to one on integers, so a stale value in any step shows at the end."""
    length, steps = size(1_000_000, 100_000), size(200, 3)
    state = f"int32[{length}]"
    text = f"""g (int64 n, {state} start) => ({state} end) {{
      end = Loop(n, "", start) <body = b (int64 t, bool go, {state} old)
          => (bool go, {state} new) {{
        spread = Mul(old, factor)  x = BitwiseAnd(spread, mask)  {MOVES[move]}
        twice = Add(moved, moved)  new = Add(twice, x) }}> }}"""
    numbers = {"minus": [-1], "least": [-(2**62)], "most": [2**62], "zero": [0], "one": [1]}
    model = parse(text, factor=np.int32(75), mask=np.int32(2**22 - 1), **numbers)
    inputs = np.int64(steps), np.random.default_rng(0).integers(0, 2**22, length, np.int32)
    results, launches = run_on("grid", gpu, model, inputs)
    assert_same(results, stock(model, *inputs))
    assert launches[0].cooperative
    assert launches[0].blocks >= size(gpu.limits.multiprocessors, 2)


@pytest.mark.parametrize("reversing", ["then", "else"])
def test_a_state_that_one_branch_reads_across_threads_is_not_overwritten_early(gpu, reversing):
    state = "int32[200]"
    branches = {"then": "Neg(old)", "else": "Neg(old)"}
    branches[reversing] = "Slice(old, minus, least, zero, minus)"
    text = f"""g (int64 n, {state} start) => ({state} end) {{
      end = Loop(n, "", start) <body = b (int64 t, bool go, {state} old)
          => (bool go, {state} new) {{
        later = Cast <to=9> (t)
        x = If(later) <then_branch = p () => ({state} a) {{ a = {branches["then"]} }},
                       else_branch = q () => ({state} c) {{ c = {branches["else"]} }}>
        new = Add(x, x) }}> }}"""
    model = parse(text, minus=[-1], least=[-(2**62)], zero=[0])
    inputs = np.int64(4), np.arange(200, dtype=np.int32)
    assert_same(run_on("block", gpu, model, inputs)[0], stock(model, *inputs))


@pytest.mark.parametrize("reading", ["Mul({0}, {0})", "ReduceSum({0})"])
@pytest.mark.parametrize(("schedule", "length"), [("block", 50), ("grid", "N")])
def test_a_thread_reads_its_own_elements_anew_after_a_scatter(gpu, schedule, length, reading):
    """No barrier parts the two reads. With a free length, the write between has a predicate."""
    state = f"int32[{length}]"
    text = f"""g (int64 n, {state} start, int32[40] x) => ({state} end, int32[?, ?] y) {{
      end, y = Loop(n, "", start) <body = b (int64 t, bool go, {state} old)
          => (bool go, {state} new, int32[?] change) {{
        count = Size(x)  places = Range(zero, count, one)
        a = Gather(old, places)  before = {reading.format("a")}
        updates = Add(a, x)  new = ScatterElements(old, places, updates)
        c = Gather(new, places)  after = {reading.format("c")}
        change = Sub(after, before) }}> }}"""
    model = parse(text, zero=np.int64(0), one=np.int64(1))
    inputs = np.int64(3), np.arange(50, dtype=np.int32), np.arange(1, 41, dtype=np.int32)
    assert_same(run_on(schedule, gpu, model, inputs)[0], stock(model, *inputs))
