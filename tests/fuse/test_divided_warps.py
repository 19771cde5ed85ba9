"""With no state, several steps share a warp, and each may take a way of its own."""

import numpy as np
import pytest

from tests.fuse.support import Fused, assert_same, normal, parse, stock

STEPS = {
    "one branch reduces": """on = Cast <to=9> (count)  out = If(on) <
        then_branch = centre () => (float[?] a) { mean = ReduceMean(row)  a = Sub(row, mean) },
        else_branch = negate () => (float[?] b) { b = Neg(row) }>""",
    "both branches reduce": """on = Cast <to=9> (count)  out = If(on) <
        then_branch = mean () => (float[?] a) { a = ReduceMean(row) },
        else_branch = top () => (float[?] b) { b = ReduceMax(row) }>""",
    "an inner loop reduces": """out = Loop(count, "", row) <body = inner (int64 i, bool go,
        float[?] v) => (bool go, float[?] w) { top = ReduceMax(v)  w = Add(v, top) }>""",
}


@pytest.mark.parametrize(("step", "width"), list(zip(STEPS, (128, 64, 16), strict=True)))
def test_steps_that_share_a_warp_part_and_reduce(gpu, step, width):
    model = parse(f"""g (float[T, {width}] x, int64[T] counts) => (float[T, ?] y) {{
      y = Scan(x, counts) <num_scan_inputs = 2, body = step (float[{width}] row, int64 count)
          => (float[?] out) {{ {STEPS[step]} }}> }}""")
    inputs = normal(101, width), np.arange(101) % 3
    assert_same(Fused(model, gpu, only="warp")(*inputs), stock(model, *inputs))
