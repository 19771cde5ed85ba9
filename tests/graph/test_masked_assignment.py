"""A masked assignment only moves values, so its rewritten form must keep every bit."""

import numpy as np
import pytest

import ortgpu_helpers as oh
from tests.graph.support import made, optimized, session
from tests.graph.test_idioms import assigning
from tests.support import assert_same

SPECIAL = [-0.0, 0.0, np.inf, -np.inf, np.nan, -1.5]
ELEMENTS = "m = Cast<to = 9>(chosen)", "Identity(m)"
ROWS = "column = Gather<axis = 1>(chosen, o) m = Cast<to = 9>(column)", "Unsqueeze(m, a1)"


@pytest.mark.parametrize(
    ("kind", "dtype", "mask"),
    [("float", "f4", ELEMENTS), ("double", "f8", ROWS), ("float16", "f2", ELEMENTS)],
)
def test_zeros_keep_their_signs(kind, dtype, mask):
    proto = assigning(f"chosen = Gather(x, one) {mask[0]}", spread=mask[1], kind=kind)
    cases = np.meshgrid(SPECIAL, SPECIAL, [0, 1])
    old, new, chosen = (np.repeat(x.reshape(-1, 1), 3, 1).astype(dtype) for x in cases)
    feeds = {"y0": old, "n": np.array(1), "x": np.stack([new, chosen])}
    rewritten, records = optimized(proto)
    assert "masked-assignment" in made(records)
    for runner in session(rewritten), oh.InferenceSession(proto, device="cpu", loops="fused"):
        got, wanted = runner.run(None, feeds)[0], np.where(chosen, new, old)
        np.testing.assert_array_equal(got, wanted)
        assert_same(np.signbit(got[wanted == 0]), np.signbit(wanted[wanted == 0]))
