"""Checks what a GPU would choose for loops of real sizes. Nothing here runs a kernel."""

import io
import itertools
import pickle
import re
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from bench.fused import large
from bench.fused import models as bench
from ortgpu_helpers import device
from ortgpu_helpers.fuse import loop
from ortgpu_helpers.fuse.aot import limits_of
from ortgpu_helpers.fuse.backend import Slower, choose, offers
from ortgpu_helpers.fuse.context.sizing import input_shapes
from ortgpu_helpers.fuse.cuda import schedule
from ortgpu_helpers.fuse.cuda.backend import CudaBackend
from ortgpu_helpers.fuse.cuda.schedules import SCHEDULES
from ortgpu_helpers.fuse.ir.program import NotFusable
from tests.fuse.decoders import Decoder
from tests.fuse.models import resized, stack
from tests.fuse.support import parse, planned, wrapped

recurrent = cache(lambda cell, width: cell(3, 5, width))


def plan(case, batch, steps=1000, **options):
    """Return the schedule that a GPU would choose for a case at these sizes, and its launches."""
    model, shapes = resized(case, batch, steps)
    return planned(model, *shapes, **options)


def barriers(chosen):
    """Return the grid barriers in a step, as `explain --stages` gives them."""
    return int(re.findall(r"(\d+) grid barriers", str(chosen))[-1])


@pytest.mark.parametrize("cell", [bench.lstm, bench.gru])
def test_a_wide_cell_fuses_for_one_row_and_not_for_many(cell):
    case = recurrent(cell, 512)
    assert wrapped(case.model, force=False)[1][0].fused
    chosen, _ = plan(case, 1)
    assert barriers(chosen) == 1 and "kept on chip" in str(chosen).split("and then")[-1]
    with pytest.raises(Slower, match="cuBLAS"):
        plan(case, 512)
    assert plan(case, 512, cpu_alternative=True)


def test_the_card_decides_and_the_emulator_stands_for_an_h100():
    case = recurrent(bench.lstm, 256)
    for limits in limits_of("sm_90"), device.get("emulator").limits:
        assert plan(case, 128, limits=limits)
    assert plan(case, 1, limits=limits_of("sm_75"))
    with pytest.raises(Slower):
        plan(case, 128, limits=limits_of("sm_75"))


def test_source_is_the_same_for_all_cards_of_an_architecture():
    lowered = loop.parse(wrapped(recurrent(bench.lstm, 512).model)[2][0]).declared
    card = limits_of("sm_90")
    other = replace(card, multiprocessors=114, hertz=1.7e9, bandwidth=2e12)

    def sources(limits):
        offered = CudaBackend(limits).candidates(lowered, {}, set()).values()
        return [kernel.text for x in offered if not isinstance(x, str) for kernel in x.kernels]

    assert sources(card)
    assert sources(card) == sources(other)


class DataOnly(pickle.Unpickler):
    """Fails on any class that is part of a schedule or of a program's code."""

    def find_class(self, module, name):
        is_formula = module in ("ortgpu_helpers.symbolic", "ortgpu_helpers.fuse.cuda.geometry")
        is_record = name in ("KernelSource", "Parameter", "Role", "Buffer", "DataType", "Growing")
        assert is_formula or is_record, (module, name)
        return super().find_class(module, name)


def test_launches_can_be_planned_from_pickled_kernels(monkeypatch):
    monkeypatch.setattr(schedule, "MAX_PARAMETERS", 9)  # This adds kernels that fill a table.
    backend, seen = CudaBackend(limits_of("sm_90")), set()
    for case in bench.mamba(3, 5, 36), large.in_half(recurrent(bench.lstm, 64)):
        lowered = loop.parse(wrapped(case.model)[2][0]).declared
        for name, candidate in backend.candidates(lowered, {}, set()).items():
            if isinstance(candidate, str):
                continue
            seen.add(name)
            copies = DataOnly(io.BytesIO(pickle.dumps(candidate.kernels))).load()
            for size in 3, 2000:
                values = lowered.for_estimates(lowered.usual(size))
                for kernel, copy in zip(candidate.kernels, copies, strict=True):
                    assert copy.geometry(values, 264) == kernel.geometry(values, 264)
    assert seen == SCHEDULES.keys()


def test_a_kernel_s_size_checks_travel_with_its_geometry():
    lowered = loop.parse(wrapped(large.in_half(recurrent(bench.lstm, 64)).model)[2][0]).declared
    offered = offers(CudaBackend(limits_of("sm_90")), lowered, lowered.usual(8))
    (candidate,) = (x.candidate for x in offered if x.name == "block of 8 rows")
    geometry = pickle.loads(pickle.dumps(candidate.kernels[-1].geometry))
    geometry.check(lowered.usual(8))
    with pytest.raises(NotFusable, match="fewer than 8 rows"):
        geometry.check(lowered.usual(7))


def test_halves_take_tensor_cores_from_8_rows_and_from_sm_80():
    case = large.in_half(recurrent(bench.lstm, 64))
    for arch, batch, wanted in ("sm_80", 8, True), ("sm_80", 7, False), ("sm_75", 8, False):
        chosen, _ = plan(case, batch, limits=limits_of(arch))
        assert ("mma.sync" in chosen.kernels[-1].text) == wanted


def until_settled(shape, step, **given):
    """Return a loop that repeats `step`, from `z` to `next`, until no element changes."""
    state = f"float{shape}"
    more = "".join(f", float{size} {name}" for name, size in given.items())
    text = f"""g ({state} start{more}) => ({state} end) {{
      end = Loop("", yes, start) <body=b (int64 t, bool go, {state} z) => (bool on, {state} next) {{
        {step}  gap = Sub(next, z)  size = Abs(gap)  worst = ReduceMax <keepdims=0> (size)
        on = Greater(worst, small) }}> }}"""
    return parse(text, yes=True, small=np.float32(1e-6), three=np.float32(3))


@pytest.mark.parametrize("row", [(32768,), (176, 176)])
def test_one_long_row_that_stops_gets_many_blocks(row):
    model = until_settled(f"[B, {str(list(row))[1:]}", "a = Mul(z, three)  next = Cos(a)")
    chosen, (launch,) = planned(model, (1, *row))
    assert launch.blocks >= 24 and barriers(chosen) == 1


def test_square_products_are_tiled_or_left_to_cublas():
    newton = "a = MatMul(A, z)  c = MatMul(z, a)  d = Mul(z, three)  next = Sub(d, c)"
    layer = "a = Gemm <transB=1> (z, W, x)  next = Tanh(a)"
    for model, shapes in [
        (until_settled("[400, 400]", newton, A="[400, 400]"), [(400, 400)] * 2),
        (until_settled("[N, N]", newton, A="[N, N]"), [(400, 400)] * 2),
        (until_settled("[B, 128]", layer, x="[B, 128]", W="[128, 128]"), [(12288, 128)] * 2),
    ]:
        try:
            chosen, _ = planned(model, *shapes)
        except Slower:
            continue
        assert "tasks of 8 of" in str(chosen)


def test_inner_steps_do_not_count_as_width():
    text = """g (float[256] u0, int64 n) => (float[256] uT) {
      uT = Loop(n, "", u0) <body=b (int64 t, bool go, float[256] u) => (bool go, float[256] w) {
        w = Loop(many, "", u) <body=c (int64 j, bool on, float[256] v) => (bool on, float[256] x) {
          wide = Pad(v, pads)  left = Slice(wide, zero, back)  right = Slice(wide, two, end)
          x = Mean(left, v, right) }> }> }"""
    model = parse(text, many=1000, pads=[1, 1], zero=[0], two=[2], back=[-2], end=[999])
    assert planned(model, (256,), np.int64(100))[1] == [("block", 1, 256)]


@pytest.mark.parametrize(("rows", "axis"), [(1, 0), (8, 1)])
def test_a_long_recurrence_with_few_rows_fills_the_card(rows, axis):
    case = bench.moving_average(3, 5, axis)
    chosen, (launch,) = plan(case, rows, 10**6)
    assert launch.blocks >= 132 and rows * 10**6 / (launch.blocks * launch.threads) <= 2000
    assert plan(case, rows, 10)[0] is chosen
    assert plan(case, rows, 10**6, parallel_scan=False)[1] == [("thread", 1, 64)]


def test_rows_go_to_several_lanes():
    for case, batch in (
        (bench.mamba(3, 5, 1536), 8),
        (large.linear_attention(3, 5, 2, 128, False), 32),
    ):
        assert plan(case, batch)[0].name == "warp"


def test_a_long_row_s_largest_is_found_by_many_blocks_in_one_pass():
    case = large.greedy(1, 100, 64, 32_000)
    chosen, (launch,) = planned(case.model, *case.feeds.values())
    assert launch.blocks >= 64 and barriers(chosen) <= 4
    chosen, _ = plan(large.viterbi(3, 5, 64), 32)
    assert chosen.kernels[0].text.count(".take(") == chosen.kernels[0].text.count("deliver<") - 1
    assert "[64, 64]" not in str(chosen)


@pytest.mark.parametrize("options", [{"groups": 4}, {"cross": True}])
def test_a_decoder_s_layers_share_their_code_and_have_few_barriers(options):
    barrier_counts, routine_counts = [], []
    for layers in 3, 4:
        decoder = Decoder(layers, 8, 64, 32_001, rotary=True, hollow=True, **options)
        chosen, _ = planned(decoder.model(), *decoder.feeds(1, 64, 8))
        barrier_counts.append(barriers(chosen))
        routine_counts.append(chosen.kernels[-1].text.count("FUNCTION void stage"))
    assert barrier_counts[1] - barrier_counts[0] == (6 if "cross" in options else 5)
    assert routine_counts[0] == routine_counts[1]


def test_generating_a_kernel_is_linear_in_nodes():
    def calls(layers):
        """Count the calls and returns that planning and writing the kernel take."""
        lowered = loop.StoredLoop(wrapped(stack(layers, 128)[0])[2][0]).declared
        backend, events = CudaBackend(limits_of("sm_90")), itertools.count()
        sys.setprofile(lambda *_: next(events))
        try:
            assert choose(backend, lowered, lowered.usual(1), force=True).kernels
        finally:
            sys.setprofile(None)
        return next(events)

    assert calls(48) < 2.1 * calls(24)


def test_like_batches_share_their_estimates_but_a_size_that_is_cut_stays_exact():
    text = """g (float[B, 4] h, float[T, B, N] x) => (float[B, 4] y) {
      y = Scan(h, x) <num_scan_inputs=1, body=b (float[B, 4] s, float[B, N] v) => (float[B, 4] w) {
        rest = Slice(v, start, end, one)  sum = ReduceSum(rest, one)  w = Add(s, sum) }> }"""
    stored = loop.parse(wrapped(parse(text, start=[17], end=[2**62], one=[1]))[2][0])

    def rounded(batch, width):
        lowered, sizes = stored.for_shapes([(batch, 4), (64, batch, width)])
        return sorted(lowered.rounded(sizes).values())

    batches = [rounded(batch, 1000)[0] for batch in range(2, 17)]
    assert batches == [2, 3, 4, 5, 6, 7, 8, 10, 10, 12, 12, 14, 14, 16, 16]
    assert rounded(1000, 17) == [17, 64, 1024]


def test_a_later_loop_is_sized_by_the_exact_length_of_an_earlier_one():
    text = """g (int64 n, float[4] x) => (float[4, T] z) {
      last, y = Loop(n, "", x) <body=b (int64 t, bool go, float[4] v)
        => (bool go, float[4] w, float[4] k) { w = Neg(v)  k = Abs(v) }>
      z = Scan(y) <num_scan_inputs=1, scan_input_axes=[1],
        body=c (float[T] p) => (float[T] q) { q = Abs(p) }> }"""
    sized = input_shapes(wrapped(parse(text))[0], {"n": np.array(37), "x": np.zeros(4, "f4")})
    assert sized["z"].shapes == [(37, 4)]
