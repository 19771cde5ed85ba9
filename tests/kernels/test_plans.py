"""Tests the GPU planner's promises, with no device."""

import dataclasses
from math import prod

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.kernels import cases
from ortgpu_helpers import raw
from ortgpu_helpers.device import nvrtc
from ortgpu_helpers.moves.plan import variants
from tests.kernels.support import itemsizes, offsets

SRC, DST = 1 << 44, 1 << 46
sizes = st.integers(0, 40) | st.integers(0, 5000) | st.integers(0, 22).map(lambda p: 1 << p)


def launched(plan):
    """Check each launch of a plan against CUDA's limits, and return the set of its kernels."""
    for launch in plan.launches:
        assert 0 < launch.grid[0] < 1 << 31
        assert launch.shared_bytes <= 64 * 1024  # The limit of a Turing GPU.
        assert all(isinstance(arg, np.generic) for arg in launch.args)
        assert sum(-(-arg.nbytes // 16) * 16 for arg in launch.args) <= 32764
    return {(launch.source, launch.options, launch.entry) for launch in plan.launches}


@settings(max_examples=300)
@given(count=st.integers(1, 200) | st.integers(1, 9000), nbytes=sizes, src=offsets, dst=offsets)
def test_for_stack_holds_every_kernel_of_a_stack(count, nbytes, src, dst):
    plan = raw.plan_stack(np.full(count, SRC + src), DST + dst, nbytes)
    assert launched(plan) <= set(variants.for_stack())


@settings(max_examples=500)
@given(shape=st.tuples(sizes, sizes, st.just(1) | sizes), itemsize=itemsizes)
def test_for_scan_transpose_holds_every_kernel_of_a_scan(shape, itemsize):
    while prod(shape) * itemsize > 1 << 40:
        shape = tuple(-(-extent // 2) for extent in shape)
    plan = raw.plan_transpose(SRC, DST, shape, (1, 0, 2), itemsize)
    assert launched(plan) <= set(variants.for_scan_transpose(itemsize))


@settings(max_examples=200)
@given(data=st.data(), shape=st.lists(st.integers(1, 6) | sizes, max_size=12), itemsize=itemsizes)
def test_any_large_transpose_is_one_launch(data, shape, itemsize):
    while prod(shape) * itemsize > 1 << 38:
        shape[shape.index(max(shape))] //= 3
    axes = data.draw(st.permutations(range(len(shape))))
    plan = raw.plan_transpose(SRC + data.draw(offsets), DST, shape, axes, itemsize)
    assert len(plan.launches) == (prod(shape) > 0)
    assert launched(plan) <= set(variants.all_kernels())


def test_the_benchmark_stays_off_narrow_walks():
    """`rows` is slow with narrow items, so it may get them only from tiny inputs."""
    for case in cases.load(cases.SUITE):
        arguments, keywords = case.arguments(SRC, DST)
        plan = getattr(raw, f"plan_{case.op}")(*arguments, **keywords)
        assert launched(plan) <= set(variants.all_kernels())
        first = plan.launches[0]
        if first.entry.startswith("rows") and case.nbytes > 16 * len(case.inputs):
            assert "-DWIDTH=16" in first.options, case.name


def test_plans_differ_only_in_their_addresses():
    plans = [raw.plan_transpose(SRC + at, DST + at, (301, 203), None, 4) for at in (0, 512)]
    first, second = (plan.launches[0] for plan in plans)
    assert second.args[:2] == (SRC + 512, DST + 512)
    assert second.args[2] is first.args[2]
    assert second.source is first.source
    assert "#include" not in first.source


def test_a_plan_says_which_kernel_and_why():
    plan = raw.plan_stack([SRC] * 8000, DST, 4096)
    for text in (str(plan), plan._repr_html_()):
        assert "8,000 inputs" in text
        assert "pieces_4000" in text
        assert "in 2 launches" in text
        assert plan.launches[0].why in text
    assert "nothing to move" in str(raw.plan_transpose(0, 0, (0, 3), None, 4))
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.launches = ()


@pytest.mark.nvrtc
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_every_kernel_compiles(arch):
    if arch not in nvrtc.architectures():
        pytest.skip(f"this NVRTC does not know {arch}")
    for source, options, entry in variants.all_kernels():
        assert entry.encode() in nvrtc.compile(source, options, arch)
