"""Random bodies give ORT's answers in the interpreter and under every schedule."""

from contextlib import nullcontext, suppress

import pytest

from ortgpu_helpers.fuse.cuda.schedules import SCHEDULES
from ortgpu_helpers.fuse.runtime import NotFusable
from tests.fuse.bodies import random_loop
from tests.fuse.launches import as_if_large, run_on
from tests.fuse.support import Fused, assert_same, stock

# The grids take any body. These are the other schedules that each seed's body must reach.
# Scans along time and tensor cores need floats, and so are left to test_schedules.py.
REACHED = {
    **dict.fromkeys([100, 102, 104, 110, 112, 113, 114, 115], ("thread", "block")),
    **dict.fromkeys([101, 121], ("warp", "block")),
    **dict.fromkeys([103, 105, 111, 123], ("block",)),
    120: ("block", "products first"),
    122: ("products first",),
    124: ("thread", "block", "products first"),
    125: (),
}


def check_every_schedule(seed, gpu, full_size=False):
    """Returns the launches of each schedule that ran, by its name. Odd seeds give wide rows."""
    model, feeds = random_loop(seed, wide=seed % 2)
    inputs = feeds(1100 + seed, 30) if full_size else feeds(1 + seed * 7 % 40, 7)
    expected, ran = stock(model, *inputs), {}
    for name in SCHEDULES:
        with nullcontext() if full_size else as_if_large(), suppress(NotFusable):
            results, ran[name] = run_on(name, gpu, model, inputs)
            assert_same(results, expected, [f"{name} {seed}"] * len(expected))
    return ran


@pytest.mark.parametrize("seed", range(60))
def test_lowering_gives_stock_answers(seed):
    model, feeds = random_loop(seed)
    inputs = feeds(3, 5)
    assert_same(Fused(model)(*inputs), stock(model, *inputs))


@pytest.mark.parametrize("seed", sorted(REACHED))
def test_every_schedule_gives_stock_answers(gpu, size, seed):
    ran = check_every_schedule(seed, gpu, full_size=size(True, False))
    assert ran.keys() >= {"grid", "wide grid", *REACHED[seed]}
