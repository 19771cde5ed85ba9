"""Every schedule on its usual loops: small without a card, and filling one where there is one."""

from contextlib import nullcontext
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from bench.fused import large, models
from ortgpu_helpers import device
from ortgpu_helpers.fuse.cuda import schedule
from ortgpu_helpers.fuse.cuda.cards import architecture, number_of
from ortgpu_helpers.fuse.cuda.schedules import SCHEDULES
from ortgpu_helpers.fuse.runtime import NotFusable
from ortgpu_helpers.fuse.runtime.replay import replay
from tests.fuse import support
from tests.fuse.decoders import Decoder
from tests.fuse.launches import as_if_large, run_on
from tests.fuse.models import half_product, stack
from tests.fuse.support import Fused, assert_same, normal, parse, stock
from tests.unmapped import between_unmapped_pages


def from_bench(build, **keywords):
    """Return a builder. Given sizes, a builder returns a model, its inputs and its results."""

    def loop(*sizes):
        case = build(*sizes, **keywords)
        return case.model, case.feeds.values(), stock(case.model, *case.feeds.values())

    return loop


def signs(dtype, transposed=False):
    """Return a builder of 16-bit products whose sums are small integers, and so always exact."""

    def loop(batch, steps, width):
        state = f"{dtype}[B, {width}]"
        text = f"""g ({state} h0, {dtype}[T, B, {width}] x, {dtype}[{width}, {width}] W)
            => ({state} hT) {{
          hT = Scan(h0, x) <num_scan_inputs=1, body=b ({state} h, {state} xt) => ({state} h1) {{
            s = Sign(h)  h1 = Gemm <transB={int(transposed)}> (s, W, xt) }}> }}"""
        shapes = (batch, width), (steps, batch, width), (width, width)
        inputs = h, x, weights = [normal(*shape).round() for shape in shapes]
        for xt in x:
            h = np.sign(h) @ (weights.T if transposed else weights) + xt
        kind = getattr(ml_dtypes, dtype, dtype)
        return parse(text), [array.astype(kind) for array in inputs], [h.astype(kind)]

    return loop


def transformer(layers, heads, head, words, steps):
    """Build a decoder that starts from a prompt of three tokens."""
    decoder = Decoder(layers, heads, head, words, groups=2, rotary=True)
    model, inputs = decoder.model(), decoder.feeds(3, steps, 3)
    return model, inputs, stock(model, *inputs)


AVERAGE, TILED_AVERAGE = (from_bench(models.moving_average, time_axis=k) for k in (0, 1))
LSTM, MAMBA = from_bench(models.lstm), from_bench(models.mamba)
DELTA_RULE = from_bench(large.linear_attention, delta=True)
BARRIERS, SHUFFLES, TENSOR_CORES, MUCH_SHARED = "barriers", "shuffles", "tensor cores", "shared"
# By schedule and loop: the builder, its full and its small sizes, and what the kernel must use.
LOOPS = {
    ("thread", "average"): (AVERAGE, (40_001, 300), (70, 40), []),
    ("thread", "average in tiles"): (TILED_AVERAGE, (40_001, 300), (70, 40), []),
    ("warp", "Mamba"): (MAMBA, (4, 300, 1536), (2, 11, 36), [SHUFFLES]),
    ("warp", "delta rule"): (DELTA_RULE, (4, 100, 16, 128), (2, 5, 3, 64), [SHUFFLES]),
    ("scan", "average"): (TILED_AVERAGE, (8, 100_000), (3, 77), [BARRIERS]),
    ("scan", "Mamba"): (MAMBA, (1, 4096, 128), (1, 77, 5), [BARRIERS, SHUFFLES]),
    ("block", "LSTM"): (LSTM, (300, 100, 128), (5, 7, 16), [MUCH_SHARED]),
    ("block", "Viterbi"): (from_bench(large.viterbi), (300, 100, 64), (2, 7, 20), []),
    ("block of 8 rows", "float16"): (
        *(signs("float16"), (1061, 50, 320), (11, 3, 96)),
        [TENSOR_CORES, MUCH_SHARED],
    ),
    ("block of 8 rows", "bfloat16"): (
        *(signs("bfloat16", transposed=True), (1061, 50, 128), (9, 2, 32)),
        [TENSOR_CORES],
    ),
    ("products first", "LSTM in blocks"): (LSTM, (140, 100, 128), (3, 7, 16), [MUCH_SHARED]),
    ("products first", "LSTM in a grid"): (LSTM, (9, 100, 1024), (2, 2, 160), [BARRIERS]),
    ("grid", "LSTM"): (LSTM, (2, 200, 1024), (3, 7, 32), [BARRIERS, MUCH_SHARED]),
    ("grid", "bfloat16"): (
        *(signs("bfloat16", transposed=True), (19, 50, 2048), (11, 3, 96)),
        [BARRIERS, TENSOR_CORES, MUCH_SHARED],
    ),
    ("grid", "GRU decoder"): (
        *(from_bench(large.greedy), (2, 100, 512, 32_000), (2, 4, 16, 150)),
        [BARRIERS],
    ),
    ("grid", "transformer"): (transformer, (2, 8, 64, 32_001, 50), (1, 4, 16, 51, 3), [BARRIERS]),
    ("wide grid", "Jacobi"): (from_bench(large.jacobi), (2048, 50), (24, 7), [BARRIERS]),
    ("wide grid", "fixed point"): (from_bench(models.fixed_point), (1 << 21,), (300,), [BARRIERS]),
}


def test_no_schedule_is_left_out():
    assert {name for name, _ in LOOPS} == SCHEDULES.keys()


@pytest.mark.parametrize(("name", "loop"), LOOPS)
def test_schedule(gpu, size, name, loop):
    build, full, small, uses = LOOPS[name, loop]
    model, inputs, expected = build(*size(full, small))
    with size(nullcontext, as_if_large)():
        results, launches = run_on(name, gpu, model, inputs)
    assert_same(results, expected, rtol=1e-3, atol=2e-4)

    card = gpu.limits
    arch = card.arch if gpu.is_cuda else "sm_90"
    *early, source = dict.fromkeys(launch.source for launch in launches)
    widest = max((x for x in launches if x.source == source), key=lambda launch: launch.blocks)
    assert bool(early) == (name == "products first")
    assert widest.cooperative == (BARRIERS in uses)
    assert widest.uses_tensor_cores == (TENSOR_CORES in uses and number_of(arch) >= 80)
    if SHUFFLES in uses:
        assert "= across_lanes<" in widest.source.partition("__global__")[2]
    if size(True, False):  # at full size
        # A grid that keeps its weights on chip has a block for each slice of them.
        assert widest.blocks >= min(card.multiprocessors, architecture(arch).slices)
        if MUCH_SHARED in uses and card.shared_bytes >= 227 << 10:
            assert widest.shared_bytes > 48 << 10  # which takes the opt-in


@pytest.mark.parametrize("loop", ["average", "average in tiles"])
def test_loads_ahead_stop_at_the_end_of_the_input(monkeypatch, loop):
    """The emulator's kernels can read host memory, so one load too many ends the process."""
    for steps in 33, 47, 70:
        model, inputs, expected = LOOPS["thread", loop][0](4, steps)
        fenced = {x.shape: between_unmapped_pages(x) for x in inputs}

        def replay_fenced(fused_loop, stream, given, *rest, fenced=fenced):
            given = [(fenced[shape].ctypes.data, shape) for _, shape in given]
            return replay(fused_loop, stream, given, *rest)

        monkeypatch.setattr(support, "replay", replay_fenced)
        assert_same(Fused(model, device.get("emulator"), "thread")(*inputs), expected)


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


def stable_inputs(rows):
    """Return inputs for `recurrence` under which no state grows or goes below 0."""
    a, b = (abs(np.sin(normal(STEPS, rows, seed=seed))) for seed in (1, 2))
    return [np.ones(rows, "f4"), a, b, np.ones(STEPS, "f4")]


@pytest.mark.parametrize("rows", [1, 5, 70])
def test_chunks_of_steps_run_side_by_side(gpu, rows):
    model, inputs = recurrence(), stable_inputs(rows)
    inputs[1] **= 0.001  # so that each chunk's state reaches many later ones
    results, expected = Fused(model, gpu)(*inputs), stock(model, *inputs)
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
def test_doubtful_runs_keep_the_plain_order(gpu, first, a, b):
    model, inputs = recurrence(), stable_inputs(3)
    inputs[0][1], inputs[1][:, 1], inputs[2][:, 1] = first, a, b
    results = Fused(model, gpu, only="scan")(*inputs)
    assert_same(results, stock(model, *inputs), rtol=0, atol=0)


def test_the_first_fault_along_time_is_the_one_reported(gpu):
    inputs = [*stable_inputs(2)[:3], np.ones(1234, "f4")]
    with pytest.raises(IndexError, match="index 1234 is out of range"):
        Fused(recurrence(), gpu, only="scan")(*inputs)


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
        Fused(recurrence(update), device.get("emulator"), only="scan")(*stable_inputs(1))


def test_a_count_that_all_rows_share_is_made_even_with_no_rows(gpu):
    """The state has 8 rows along its last row axis, as tensor cores want, but none in all."""
    state = "float16[A, B, 32]"
    text = f"""g ({state} h0, float16[32, 32] W, int64 n, int64 c0) => ({state} hT, int64 cT) {{
      hT, cT = Loop(n, "", h0, c0) <body=b (int64 t, bool go, {state} h, int64 c)
          => (bool go, {state} h1, int64 c1) {{ h1 = MatMul(h, W)  c1 = Mul(c, three) }}> }}"""
    model = parse(text, three=np.int64(3))
    inputs = np.zeros((0, 8, 32), "f2"), np.eye(32, dtype="f2"), np.int64(3), np.int64(2)
    assert Fused(model, gpu)(*inputs)[1] == 2 * 3**3


def test_an_older_card_multiplies_16_bit_floats_without_tensor_cores(monkeypatch):
    gpu, (model, inputs, expected) = device.get("emulator"), half_product("bfloat16", True)
    monkeypatch.setattr(gpu, "limits", replace(gpu.limits, arch="sm_75"))
    results, launches = run_on("grid", gpu, model, inputs)
    assert_same(results, expected)
    assert not any(launch.uses_tensor_cores for launch in launches)


def test_a_decoder_streams_its_weights_from_a_prompt(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "limits", replace(gpu.limits, shared_bytes=12_000))
    model, inputs, expected = transformer(1, 4, 16, 51, 3)
    with as_if_large():
        assert_same(Fused(model, gpu, "grid")(*inputs), expected, atol=1e-4)


def test_parameters_past_the_limit_go_in_a_table(gpu, monkeypatch):
    monkeypatch.setattr(schedule, "MAX_PARAMETERS", 9)
    model, feeds = stack(3, 80)
    assert_same(Fused(model, gpu, "grid")(*feeds(2, 2)), stock(model, *feeds(2, 2)))


def test_a_session_can_keep_the_steps_in_their_order():
    model, inputs = recurrence(), stable_inputs(1)
    inputs[1] **= 0.001
    feeds, options = dict(zip(["s0", "a", "b", "table"], inputs, strict=True)), ort.SessionOptions()
    options.add_session_config_entry("ortgpu_helpers.parallel_scan", "0")
    results = oh.InferenceSession(model, options, device="emulator").run(None, feeds)
    assert_same(results, stock(model, *inputs), rtol=0, atol=0)
