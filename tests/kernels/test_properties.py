"""Compares random moves with NumPy's, on the emulator and on the CPU with default settings."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortgpu_helpers import device as devices
from ortgpu_helpers.device import counters
from tests.kernels import support
from tests.kernels.support import itemsizes, offsets

on_emulator_and_cpu = pytest.mark.parametrize("name", ["emulator", "cpu"])
misalignments = st.tuples(offsets, offsets)


@on_emulator_and_cpu
@settings(max_examples=300)
@given(data=st.data(), shape=support.shapes(20_000), itemsize=itemsizes, misalign=misalignments)
def test_transpose_keeps_every_bit(name, data, shape, itemsize, misalign):
    axes = data.draw(st.permutations(range(len(shape))))
    steps = data.draw(support.strided(len(shape)))
    support.check_transpose(devices.get(name), shape, axes, itemsize, steps, misalign)


@settings(max_examples=200)
@given(
    data=st.data(),
    shape=st.lists(st.integers(2, 5), min_size=4, max_size=7),
    itemsize=st.sampled_from([1, 2, 4]),
    misalign=misalignments,
)
def test_transpose_of_many_tiny_axes(data, shape, itemsize, misalign):
    axes = data.draw(st.permutations(range(len(shape))))
    support.check_transpose(devices.get("emulator"), shape, axes, itemsize, None, misalign)


def test_padding_never_splits_a_word():
    """Five bytes end inside a word, so shared memory may not be padded after them."""
    support.check_transpose(devices.get("emulator"), (48, 7, 5), (2, 1, 0), 1, misalign=(0, 1))


@settings(max_examples=100)
@given(data=st.data(), itemsize=st.sampled_from([1, 2, 4, 8, 16]))
def test_transpose_of_aligned_rows(data, itemsize):
    """Long enough for tiles, whose sides may be made of several axes."""
    long = st.integers(3, 9).map(lambda n: n * {1: 32, 2: 32, 4: 16}.get(itemsize, 8))
    shape = [data.draw(long), *data.draw(st.lists(st.integers(1, 3), max_size=3)), data.draw(long)]
    axes = [*data.draw(st.permutations(range(1, len(shape)))), 0]
    steps = [data.draw(st.sampled_from([1, -1, 2, 0])) for _ in shape[1:]]
    support.check_transpose(devices.get("emulator"), shape, axes, itemsize, [*steps, 1])


@on_emulator_and_cpu
@given(data=st.data(), long=st.integers(0, 14), itemsize=itemsizes)
def test_transpose_of_rank_32(name, data, long, itemsize):
    shape = data.draw(st.permutations([2] * long + [1] * (32 - long)))
    axes = data.draw(st.permutations(range(32)))
    support.check_transpose(devices.get(name), shape, axes, itemsize)


@on_emulator_and_cpu
@settings(max_examples=200)
@given(data=st.data(), shape=support.shapes(8000, 4), itemsize=itemsizes, misalign=misalignments)
def test_concatenate_keeps_every_bit(name, data, shape, itemsize, misalign):
    axis = data.draw(st.integers(0, len(shape) - 1))
    layout = st.tuples(st.integers(0, shape[axis]) | st.just(1), support.strided(len(shape)))
    runs = data.draw(st.lists(st.tuples(layout, st.integers(1, 3)), min_size=1, max_size=4))
    layouts = [layout for layout, count in runs for _ in range(count)]
    shapes = [(*shape[:axis], length, *shape[axis + 1 :]) for length, _ in layouts]
    steps = [step for _, step in layouts]
    axis -= data.draw(st.sampled_from([0, len(shape)]))
    support.check_concatenate(devices.get(name), shapes, axis, itemsize, steps, misalign)


@settings(max_examples=100)
@given(
    rows=st.integers(16, 150) | st.integers(16, 5000),
    lengths=st.lists(st.integers(0, 5) | st.integers(0, 90), min_size=1, max_size=40),
    itemsize=st.sampled_from([1, 2, 4, 8, 16]),
    step=st.sampled_from([1, -1, 0]),
)
def test_concatenate_of_thin_pieces(rows, lengths, itemsize, step):
    shapes = [(min(rows, 16 + 40_000 // (1 + sum(lengths))), length) for length in lengths]
    steps = [(step, "pad")] * len(shapes)
    support.check_concatenate(devices.get("emulator"), shapes, 1, itemsize, steps)


@given(
    heights=st.lists(st.integers(0, 9), max_size=40),
    row=st.sampled_from([(), (3,), (2, 5), (700,), (2100,)]),
    itemsize=st.sampled_from([1, 2, 4]),
    misalign=misalignments,
)
def test_ragged_slices_share_a_launch(heights, row, itemsize, misalign):
    shapes = [(height, *row) for height in (2, 3, *heights)]
    steps = [[(2, 1, -1, 0)[i % 4], *[1] * len(row)] for i in range(len(shapes))]
    with counters.counting() as counts:
        support.check_concatenate(devices.get("emulator"), shapes, 0, itemsize, steps, misalign)
    assert counts["launches"] == 1


@on_emulator_and_cpu
@settings(max_examples=200)
@given(
    nbytes=st.integers(0, 70) | st.integers(0, 5000) | st.integers(1, 1100).map(lambda n: 16 * n),
    starts=st.lists(st.integers(0, 99), max_size=40),
    unit=st.sampled_from([1, 2, 4, 8, 16]),
    dst_offset=offsets,
)
def test_stack_keeps_every_bit(name, nbytes, starts, unit, dst_offset):
    support.check_stack(devices.get(name), nbytes, [unit * start for start in starts], dst_offset)


@pytest.mark.parametrize("dst_offset", [0, 1, 15, 16, 17, 31])
def test_long_pieces_at_every_alignment(dst_offset):
    for nbytes in (2047, 2048, 2079, 2081):
        support.check_stack(devices.get("emulator"), nbytes, range(32), dst_offset)


@on_emulator_and_cpu
@pytest.mark.parametrize(("count", "nbytes"), [(440, 4), (4000, 3), (8001, 16), (4001, 513)])
def test_a_launch_stacks_4000_inputs(name, count, nbytes):
    launches = support.check_stack(devices.get(name), nbytes, [i * 7 % 61 for i in range(count)])
    assert launches == (-(-count // 4000) if name == "emulator" else 0)


@pytest.mark.parametrize(
    ("rows", "steps", "family"),
    [(1, None, "pieces"), (17, None, "columns"), (3, (1, -1), "rows")],
)
def test_concatenate_of_more_inputs_than_a_table_holds(rows, steps, family):
    count = 4001 if steps else 1161
    shapes = [(rows, 2 if steps else 17 + i % 3) for i in range(count)]
    ran = support.check_concatenate(devices.get("emulator"), shapes, 1, 2, [steps] * count)
    assert ran == {family}
