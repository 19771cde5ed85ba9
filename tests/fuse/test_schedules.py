"""Schedules that random bodies do not reach: along time, on tensor cores, and of decoders."""

from dataclasses import replace

import numpy as np
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from bench.fused import large
from ortgpu_helpers import device
from ortgpu_helpers.fuse import launch
from ortgpu_helpers.fuse.cuda import schedule
from ortgpu_helpers.fuse.runtime import NotFusable
from tests.fuse.decoders import Decoder
from tests.fuse.models import half_product, stack
from tests.fuse.support import Fused, assert_same, normal, parse, stock
from tests.fuse.test_random import as_if_large

RECURRENCE = """g (float[B] s0, float[T, B] a, float[T, B] b, float[N] table)
    => (float[B] sT, float[T, B] y) {{
  sT, y = Loop(count, "", s0) <body=step (int64 t, bool go, float[B] s)
      => (bool go, float[B] s1, float[B] out) {{
    at = Gather(a, t)  bt = Gather(b, t)  gain = Gather(table, t)
    {update}  root = Sqrt(s1)  out = Mul(root, gain) }}> }}"""
LINEAR = "kept = Mul(at, s)  s1 = Add(kept, bt)"
STEPS = 3000


def recurrence(update=LINEAR):
    return parse(RECURRENCE.format(update=update), count=STEPS)


def steady(rows):
    a, b = (abs(np.sin(normal(STEPS, rows, seed=seed))) for seed in (1, 2))
    return [np.ones(rows, "f4"), a, b, np.ones(STEPS, "f4")]


@pytest.mark.parametrize("rows", [1, 5, 70])
def test_chunks_of_steps_run_side_by_side(rows):
    model, inputs = recurrence(), steady(rows)
    inputs[1] **= 0.001  # so that each chunk's state reaches many later ones
    results, expected = Fused(model, device.get("emulator"))(*inputs), stock(model, *inputs)
    assert_same(results, expected)
    assert not np.array_equal(results[1], expected[1])


@pytest.mark.parametrize(
    ("first", "a", "b"),
    [(0, 1e30, 0), (1, 2, -1), (1, 0.5, np.nan), (1, -np.inf, 1), (1, 1, -1e-3)],
    ids=[
        "nothing times an overflow",
        "an unstable rest",
        "NaN",
        "infinity",
        "a root of less than 0",
    ],
)
def test_doubtful_runs_keep_the_plain_order(first, a, b):
    model, inputs = recurrence(), steady(3)
    inputs[0][1], inputs[1][:, 1], inputs[2][:, 1] = first, a, b
    results = Fused(model, device.get("emulator"), only="scan")(*inputs)
    assert_same(results, stock(model, *inputs), rtol=0, atol=0)


def test_the_first_fault_along_time_is_the_one_reported():
    inputs = [*steady(2)[:3], np.ones(1234, "f4")]
    with pytest.raises(IndexError, match="index 1234 is out of range"):
        Fused(recurrence(), device.get("emulator"), only="scan")(*inputs)


@pytest.mark.parametrize(
    "update",
    [
        "s1 = Mul(s, s)",
        "s1 = Div(at, s)",
        "s1 = Max(s, bt)",
        "low = Less(s, at)  s1 = Where(low, s, bt)",
    ],
)
def test_other_updates_are_not_scanned(update):
    with pytest.raises(NotFusable, match=r"a \* state \+ b"):
        Fused(recurrence(update), device.get("emulator"), only="scan")(*steady(1))


def test_lanes_of_one_row_are_scanned_too(monkeypatch):
    monkeypatch.setattr(launch, "BLOCK_WORK", 256)
    case = large.models.mamba(1, 77, 5)
    fused, inputs = Fused(case.model, device.get("emulator"), only="scan"), case.feeds.values()
    assert_same(fused(*inputs), stock(case.model, *inputs))
    assert fused.scopes == ["warp"]


def test_lanes_take_several_columns_of_a_matrix():
    case = large.linear_attention(2, 5, 3, 64, delta=True)
    fused, inputs = Fused(case.model, device.get("emulator"), only="warp"), case.feeds.values()
    assert_same(fused(*inputs), stock(case.model, *inputs))


@pytest.mark.parametrize(
    ("only", "dtype", "arch"),
    [
        ("block of 8 rows", "float16", "sm_80"),
        ("grid", "bfloat16", "sm_80"),
        ("grid", "bfloat16", "sm_75"),
    ],
)
def test_tensor_cores_and_plain_tiles_agree(only, dtype, arch, monkeypatch):
    gpu, (model, inputs, expected) = device.get("emulator"), half_product(dtype, only == "grid")
    monkeypatch.setattr(gpu, "limits", replace(gpu.limits, arch=arch))
    assert_same(Fused(model, gpu, only)(*inputs), expected)


def test_a_decoder_streams_its_weights_from_a_prompt(monkeypatch):
    gpu, decoder = device.get("emulator"), Decoder(1, 4, 16, 51, groups=2, rotary=True)
    monkeypatch.setattr(gpu, "limits", replace(gpu.limits, shared_bytes=12_000))
    model, inputs = decoder.model(), decoder.feeds(3, 3, 3)
    with as_if_large():
        assert_same(Fused(model, gpu, "grid")(*inputs), stock(model, *inputs), atol=1e-4)


def test_parameters_past_the_limit_go_in_a_table(monkeypatch):
    monkeypatch.setattr(schedule, "MOST_PARAMETERS", 9)
    model, feeds = stack(3, 80)
    assert_same(
        Fused(model, device.get("emulator"), "grid")(*feeds(2, 2)), stock(model, *feeds(2, 2))
    )


def test_a_session_can_keep_the_steps_in_their_order():
    model, inputs = recurrence(), steady(1)
    inputs[1] **= 0.001
    feeds, options = dict(zip(["s0", "a", "b", "table"], inputs, strict=True)), ort.SessionOptions()
    options.add_session_config_entry("ortgpu_helpers.parallel_scan", "0")
    results = oh.InferenceSession(model, options, device="emulator").run(None, feeds)
    assert_same(results, stock(model, *inputs), rtol=0, atol=0)
