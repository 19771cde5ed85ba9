"""Random bodies give ORT's answers in the interpreter and under every schedule."""

from contextlib import contextmanager, suppress
from unittest import mock

import pytest

from ortgpu_helpers import device
from ortgpu_helpers.fuse import launch
from ortgpu_helpers.fuse.cuda import division, preparation
from ortgpu_helpers.fuse.cuda.schedules import SCHEDULES, grid
from ortgpu_helpers.fuse.runtime import NotFusable
from tests.fuse.bodies import random_loop
from tests.fuse.support import Fused, assert_same, stock


@contextmanager
def as_if_large():
    """Small tensors get the slices, tasks and split reductions of large ones; launches resume."""
    with (
        mock.patch.multiple(launch, SPAN=5, BLOCK_WORK=1),
        mock.patch.multiple(
            division, _LEAST_WEIGHTS=256, _LONG_REDUCTION=60, _SHORT_TILE=32, _LONG_TILE=64
        ),
        mock.patch.multiple(grid, _SLICE_BYTES=4096),
        mock.patch.multiple(preparation, _LEAST_REALIGNED=256),
    ):
        yield


def check_every_schedule(seed, gpu, names=SCHEDULES):
    """Returns the names of those that ran. Odd seeds give wide rows."""
    model, feeds = random_loop(seed, wide=seed % 2)
    inputs = feeds(1 + seed * 7 % 40, 7)
    expected, ran = stock(model, *inputs), []
    for name in names:
        with as_if_large(), suppress(NotFusable):
            assert_same(
                Fused(model, gpu, only=name)(*inputs), expected, [f"{name} {seed}"] * len(expected)
            )
            ran.append(name)
    return ran


@pytest.mark.parametrize("seed", range(60))
def test_lowering_gives_stock_answers(seed):
    model, feeds = random_loop(seed)
    inputs = feeds(3, 5)
    assert_same(Fused(model)(*inputs), stock(model, *inputs))


@pytest.mark.parametrize("first", [100, 110, 120])
def test_every_schedule_gives_stock_answers(first):
    gpu = device.get("emulator")
    ran = {name for seed in range(first, first + 6) for name in check_every_schedule(seed, gpu)}
    assert ran >= {"block", "grid", "wide grid"}
