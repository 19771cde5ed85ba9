"""Random bodies give ORT's answers in the interpreter and under every schedule."""

from contextlib import suppress

import pytest

from ortgpu_helpers import device
from ortgpu_helpers.fuse import launch
from ortgpu_helpers.fuse.runtime import NotFusable
from tests.fuse.bodies import random_loop
from tests.fuse.support import Fused, assert_same, stock


def check_every_schedule(seed, gpu, monkeypatch):
    """Returns the scopes that ran. Launches are short, so that each kernel also resumes."""
    model, feeds = random_loop(seed)
    inputs = feeds(1 + seed * 7 % 40, 7)
    expected, ran = stock(model, *inputs), []
    monkeypatch.setattr(launch, "SPAN", 5)
    monkeypatch.setattr(launch, "BLOCK_WORK", 1)
    for name in "thread", "block", "products first", "grid":
        with suppress(NotFusable):
            assert_same(Fused(model, gpu, only=name)(*inputs), expected)
            ran.append(name)
    return ran


@pytest.mark.parametrize("seed", range(60))
def test_lowering_gives_stock_answers(seed):
    model, feeds = random_loop(seed)
    inputs = feeds(3, 5)
    assert_same(Fused(model)(*inputs), stock(model, *inputs))


@pytest.mark.parametrize("first", [100, 110, 120])
def test_every_schedule_gives_stock_answers(first, monkeypatch):
    gpu = device.get("emulator")
    ran = {
        s for seed in range(first, first + 10) for s in check_every_schedule(seed, gpu, monkeypatch)
    }
    assert ran >= {"thread", "block", "grid"}
