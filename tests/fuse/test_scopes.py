"""Each kind of loop gets its scope and ORT's answers, from a few kernels that are known ahead."""

import re
from dataclasses import replace

import numpy as np
import pytest

import ortgpu_helpers as oh
from bench.fused.__main__ import main
from ortgpu_helpers import device
from ortgpu_helpers.device import nvrtc
from ortgpu_helpers.device.base import Limits
from ortgpu_helpers.fuse import launch, preview
from ortgpu_helpers.fuse.cuda.backend import CudaBackend
from ortgpu_helpers.fuse.cuda.schedules import block
from tests import support
from tests.fuse import models
from tests.fuse.models import KINDS
from tests.fuse.support import Fused, assert_same, normal, parse, stock, wrapped

LARGE = Limits("sm_90", 132, 227 * 1024)


def previews(model, limits=LARGE):
    (loop,) = wrapped(model)[2]
    return preview.kernels(loop, CudaBackend(limits))


def schedule(model, limits=LARGE):
    return str(preview.candidates(wrapped(model)[2][0], CudaBackend(limits))[0])


@pytest.mark.parametrize("kind", KINDS)
def test_a_session_fuses_it_in_its_scope(kind, gpu):
    build, scope = KINDS[kind]
    small = "warp" if kind == "mamba" else scope  # Few rows would leave most threads idle.
    model, feeds = build()
    session = oh.InferenceSession(model, device=gpu.name, loops="fused")
    inputs = feeds(3, 5)
    names = [value.name for value in session.get_inputs()]
    results = session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))
    assert_same(results, stock(model, *inputs))
    assert {(node.path, node.scope) for node in session.report().nodes} == {("fused", small)}


@pytest.mark.parametrize("kind", KINDS)
def test_any_batch_and_length_uses_a_previewed_kernel(kind, monkeypatch):
    gpu, (model, feeds) = device.get("emulator"), KINDS[kind][0]()
    loaded, load = set(), gpu.load
    monkeypatch.setattr(gpu, "load", lambda text, *rest: loaded.add(text) or load(text, *rest))
    monkeypatch.setattr(launch, "BLOCK_WORK", 16)  # so that a grid has several blocks
    fused = Fused(model, gpu)
    for batch, length in (1, 1), (7, 7), (70, 2), (2, 37):
        inputs = feeds(batch, length)
        assert_same(fused(*inputs), stock(model, *inputs), atol=1e-4)
    expected = previews(model)
    assert expected[0].scope == KINDS[kind][1]
    assert len(loaded) <= 3 and loaded <= {found.text for found in expected}
    assert len(expected) <= 4


@pytest.mark.parametrize("kind", ["average", "lstm", "distances"])
def test_an_empty_batch_or_length_gives_empty_outputs(kind):
    model, feeds = KINDS[kind][0]()
    fused, interpreted = Fused(model, device.get("emulator")), Fused(model)
    for batch, length in (0, 4), (3, 0):
        results = fused(*feeds(batch, length))
        assert results[-1].size == 0
        assert_same(results, interpreted(*feeds(batch, length)))


@pytest.mark.parametrize("kind", ["average", "joined cell", "sinkhorn"])
def test_launches_and_waits_do_not_grow_with_the_steps(kind):
    model, feeds = KINDS[kind][0]()
    session, spent = oh.InferenceSession(model, device="emulator", loops="fused"), []
    for length in 10, 10_000 if kind != "sinkhorn" else 1000:
        before = session.report().counts
        values = map(np.asarray, feeds(1, length))
        session.run(None, {x.name: y for x, y in zip(session.get_inputs(), values, strict=True)})
        spent.append([session.report().counts[key] - before[key] for key in ("launches", "syncs")])
    assert spent[0] == spent[1]
    assert spent[0][0] <= 2 and spent[0][1] <= 2


def test_weights_that_do_not_fit_stay_in_global_memory(monkeypatch):
    gpu, (model, feeds) = device.get("emulator"), models.lstm()
    monkeypatch.setattr(gpu, "limits", replace(gpu.limits, shared_bytes=8192))
    monkeypatch.setattr(block, "_KEPT_REGISTERS", 32)
    kept = [line for line in schedule(model, gpu.limits).splitlines() if "kept on chip" in line]
    assert len(kept) == 1
    assert_same(Fused(model, gpu, "block")(*feeds(2, 6)), stock(model, *feeds(2, 6)))


def test_one_long_row_goes_to_the_whole_grid():
    model, _ = models.heat()
    fused, wide = Fused(model, device.get("emulator")), support.whole_numbers((1, 100_000))
    assert_same(fused(wide, 2), stock(model, wide, 2), rtol=1e-3)
    assert fused.scopes == ["grid"]


def test_threads_never_wait_and_rows_that_stop_together_meet_once_a_step():
    for build, scope in KINDS.values():
        if scope == "thread":
            assert "__syncthreads" not in previews(build()[0])[0].text.split("__global__")[1]
    for build in models.fixed_point, models.decoder:
        assert "1 grid barriers" in schedule(build()[0])


def test_source_is_the_same_in_every_process():
    script = """
        import hashlib
        from tests.fuse.test_scopes import KINDS, previews
        found = [kernel.text for build, _ in KINDS.values() for kernel in previews(build()[0])]
        print(hashlib.sha256("".join(found).encode()).hexdigest())"""
    assert len({support.succeeds(script, PYTHONHASHSEED=seed).stdout for seed in "12"}) == 1


@pytest.mark.nvrtc
@pytest.mark.parametrize("kind", KINDS)
def test_nvrtc_compiles_it_with_no_local_memory(kind):
    kernels = previews(KINDS[kind][0]()[0])
    for kernel in kernels:
        ptx = nvrtc.compile(kernel.text, kernel.options, "compute_75").decode()
        # CUDA's own sine keeps a table of words for huge arguments.
        assert "sin(" in kernel.text or not re.search(r"\.local\b", ptx)
        assert ".ftz" not in re.sub(r"\S+\.approx\S*|fma\.r\w\.ftz\S*", "", ptx)
    assert nvrtc.compile(kernels[0].text, kernels[0].options, nvrtc.architectures()[-1])


def test_the_benchmark_checks_its_results(capsys):
    assert main(["--quick", "--device", "emulator", "--number", "0", "4", "7", "23"]) == 0
    assert capsys.readouterr().out.count("| True") == 4


@pytest.mark.parametrize(
    "nodes",
    [
        "all = Slice(next, zero, billion, zero)  kept = Abs(all)",
        "size = Shape(v)  same = Reshape(next, size)  kept = Abs(same)",
    ],
)
def test_sizes_that_only_look_different_keep_the_thread_scope(nodes):
    text = f"""g (float[B, K, 4] start, float[T, B, 1, 4] x) => (float[T, B, ?, 4] y) {{
      last, y = Scan(start, x) <num_scan_inputs = 1, body = b (float[B, ?, 4] h, float[B, 1, 4] v)
          => (float[B, ?, 4] next, float[B, ?, 4] kept) {{ next = Add(h, v)  {nodes} }}> }}"""
    fused = Fused(parse(text, zero=[0], billion=[10**9]), device.get("emulator"))
    start, x = normal(5, 1, 4), normal(3, 5, 1, 4)
    assert_same(fused(start, x), [abs(start + x.cumsum(0))])
    assert fused.scopes == ["thread"]


def test_with_no_rows_a_loop_still_gives_what_they_have_in_common():
    text = """g (float[B] h0, float[T, B] x, float c0) => (float[B] hT, float cT) {
      hT, cT = Scan(h0, c0, x) <num_scan_inputs=1, body=b (float[B] h, float c, float[B] v)
          => (float[B] h1, float c1) { h1 = Max(h, v)  c1 = Add(c, c) }> }"""
    fused = Fused(parse(text), device.get("emulator"))
    assert fused(normal(0), normal(3, 0), np.float32(1))[1] == 8
