"""Values that pass between the blocks of a grid. The emulator runs one block ahead of the rest."""

import numpy as np
import pytest

from ortgpu_helpers import device
from tests.fuse.support import Fused, assert_same, normal, parse, stock

MOVES = {
    "reversed": "moved = Slice(x, minus, least, zero, minus)",
    "rotated": "a = Slice(x, one, most)  c = Slice(x, zero, one)  moved = Concat <axis=0> (a, c)",
    "less its largest": "top = ReduceMax(x)  moved = Sub(x, top)",
}


@pytest.mark.parametrize("move", MOVES)
def test_a_state_crosses_from_block_to_block(move):
    text = f"""g (int64 n, float[100000] start) => (float[100000] end) {{
      end = Loop(n, "", start) <body = b (int64 t, bool go, float[100000] old)
          => (bool go, float[100000] new) {{
        x = Sin(old)  {MOVES[move]}  new = Add(moved, x) }}> }}"""
    model = parse(text, minus=[-1], least=[-(2**62)], most=[2**62], zero=[0], one=[1])
    fused, start = Fused(model, device.get("emulator"), only="grid"), normal(100_000)
    assert_same(fused(3, start), stock(model, np.int64(3), start))
