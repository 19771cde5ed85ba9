"""Choosing by measuring: builds beside the caller, trials, verdicts, and what the user sees."""

import gc
import io
import os
import sys
import time
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ortgpu_helpers as oh
from ortgpu_helpers.device import children
from ortgpu_helpers.fuse import loop as stored_loops
from ortgpu_helpers.fuse.tuning import agreement, builds, sizes, trial, tuned_loop
from ortgpu_helpers.fuse.tuning.short_list import build_short_list
from ortgpu_helpers.fuse.tuning.verdicts import PLAIN
from ortgpu_helpers.ort.fallback import FallbackSession
from ortgpu_helpers.session import warming
from tests.fuse.support import assert_same, normal, parse, stock
from tests.support import succeeds

SUMS = """g (float[B] s, float[T, B] x) => (float[T, B] y) {
  last, y = Scan(s, x) <num_scan_inputs=1, body=b (float[B] h, float[B] v)
      => (float[B] next, float[B] kept) { next = Add(h, v)  kept = Identity(next) }> }"""


def feeds(steps=40, width=8):
    return {"s": normal(width), "x": normal(steps, width)}


def run_sums(session, given=None):
    given = given or feeds()
    assert_same(session.run(None, given), [given["s"] + given["x"].cumsum(0)], atol=1e-3)
    return session.report().nodes[0]


@pytest.fixture(scope="module")
def kernel_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def measuring(monkeypatch, kernel_cache, request):
    """Each test has verdicts of its own, and a trial is never disturbed."""
    monkeypatch.setenv("ORTGPU_HELPERS_MEASURE", "1")
    monkeypatch.setenv("ORTGPU_HELPERS_CACHE", str(kernel_cache))
    monkeypatch.setattr("ortgpu_helpers.fuse.records._source_hash", lambda: request.node.name)
    monkeypatch.setattr(trial, "_MIN_CPU_SHARE", 0)
    monkeypatch.setattr(tuned_loop, "_RETRIAL_SECONDS", 0)
    yield
    for build in builds._workshop.under_way:
        build._worker.close()
    builds._workshop.under_way.clear()


@pytest.fixture
def short_lists(monkeypatch):
    """Builds in this process, which is quicker. Each function in the list edits the result."""
    edits = []

    def start(build):
        short_list = build_short_list(build._order)
        for edit in edits:
            short_list = edit(build._order, short_list)
        build._delivery = builds.Delivery(short_list)

    monkeypatch.setattr(builds.Build, "_start", start)
    return edits


def script(monkeypatch, seconds_per_step, others=1e-3):
    """Script the trial's clock, and return the list of the contenders that it is asked about."""
    asked = []

    def clock(name, steps, _seconds):
        asked.append(name)
        return 1e-5 + steps * seconds_per_step.get(name, others)

    monkeypatch.setattr(trial, "clock", clock)
    return asked


def settled(device="cpu", model=SUMS, given=None, **keywords):
    session = oh.InferenceSession(parse(model), device=device, **keywords)
    session.warm_up(given or feeds())
    return session


def test_runs_take_the_plain_loop_until_a_worker_has_built_the_kernel(monkeypatch):
    script(monkeypatch, {PLAIN: 1e-3}, others=1e-6)
    session = oh.InferenceSession(parse(SUMS), device="cpu")
    monkeypatch.setattr(stored_loops.StoredLoop, "for_shapes", pytest.fail)  # Not in this process.
    first = run_sums(session)
    assert (first.path, first.pending) == ("helpers", True)
    assert "helpers (pending)" in str(session.report())
    (build,) = builds._workshop.under_way
    assert os.getpriority(os.PRIO_PROCESS, build._worker._pid) == 19
    session.warm_up(feeds())
    later = run_sums(session)
    assert (later.path, later.pending) == ("fused", False)
    assert later.times[PLAIN] == pytest.approx(0.04, rel=0.01) and "measured ms" in str(
        session.report()
    )


@pytest.mark.parametrize("winner", ["block", "grid", PLAIN])
def test_the_fastest_wins_against_the_estimates(winner, gpu, short_lists, monkeypatch):
    monkeypatch.setattr("ortgpu_helpers.fuse.tuning.short_list._MAX_ESTIMATE_RATIO", 1e6)
    monkeypatch.setattr(build_short_list, "__defaults__", (9,))
    script(monkeypatch, {winner: 1e-4}, others=2e-4)
    node = run_sums(settled(gpu.name, providers=["CPUExecutionProvider"]))
    assert {"block", "grid", PLAIN} < node.times.keys()
    assert (node.scope or PLAIN, node.pending) == (winner, False)


@pytest.mark.guest
def test_a_trial_beside_the_cuda_provider(short_lists, monkeypatch):
    """The body has no kernel of that provider's, which would do nothing on mock libraries."""
    script(monkeypatch, {PLAIN: 1e-3}, others=1e-6)
    model = SUMS.replace("Add(h, v)", "Identity(v)")
    session = settled("cuda", model)
    assert_same(session.run(None, feeds()), [feeds()["x"]])
    assert session.report().mode == "guest" and session.report().nodes[0].path == "fused"


def compile_another_loop(order, short_list):
    """Have each kernel subtract where it should add, as a fault of the compiler might."""
    data = order.data.replace(b"Add", b"Sub")
    return build_short_list(replace(order, data=data), max_candidates=1)


def test_a_damaged_kernel_is_refused(device, short_lists, monkeypatch):
    short_lists.append(compile_another_loop)
    script(monkeypatch, {PLAIN: 1e-3}, others=1e-6)
    with pytest.warns(oh.FallbackWarning, match="off by .* Please report this"):
        session = settled(device, providers=["CPUExecutionProvider"])
    node = run_sums(session)
    assert node.path != "fused" and "differs from the plain loop" in node.reason


@pytest.mark.parametrize("winner", ["vectors inside rows", PLAIN])
def test_a_later_session_neither_lowers_nor_tries(winner, short_lists, monkeypatch):
    asked = script(monkeypatch, {winner: 1e-5})
    first = run_sums(settled())
    assert (first.path == "fused") == (winner != PLAIN)
    asked.clear()
    stored_loops.parse.cache_clear()
    monkeypatch.setattr(stored_loops, "lower", pytest.fail)
    session = oh.InferenceSession(parse(SUMS), device="cpu")
    assert run_sums(session, feeds(50, 7)) == first and not asked
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    monkeypatch.setattr(builds.Build, "_start", lambda _: None)
    assert run_sums(oh.InferenceSession(parse(SUMS), options, device="cpu")).pending


@pytest.mark.parametrize("steps", [2, 5000])
@pytest.mark.parametrize("plain_seconds", [1e-9, 1e-3])
def test_the_run_that_holds_a_trial_is_right(
    device, steps, plain_seconds, short_lists, monkeypatch
):
    """A short run gets the trial's own outputs, and the emulator poisons what has been freed."""
    asked = script(monkeypatch, {PLAIN: plain_seconds * 100}, others=1e-5)
    session = oh.InferenceSession(parse(SUMS), providers=["CPUExecutionProvider"], device=device)
    deliver = tuned_loop.TunedLoop._deliver
    monkeypatch.setattr(tuned_loop.TunedLoop, "_deliver", lambda *x: (gc.collect(), deliver(*x)))
    while not asked:
        time.sleep(tuned_loop.RECHECK_SECONDS)
        node = run_sums(session, feeds(steps))
    assert (node.path == "fused", node.pending) == (plain_seconds == 1e-3, False)


def test_a_disturbed_trial_is_repeated_and_not_stored(short_lists, monkeypatch):
    monkeypatch.setattr(trial, "_MIN_CPU_SHARE", 2)
    monkeypatch.setattr(trial, "_MIN_JUDGED_SECONDS", 0)
    script(monkeypatch, {PLAIN: 1.5e-4}, others=1e-4)
    held, decide = [], trial.Trial.decide
    monkeypatch.setattr(trial.Trial, "decide", lambda self: held.append(1) or decide(self))
    assert run_sums(settled()).path == "fused" and len(held) == 3
    assert run_sums(oh.InferenceSession(parse(SUMS), device="cpu")).pending


def test_a_long_run_waits_for_its_kernel_and_its_trial_is_short(monkeypatch):
    monkeypatch.setattr(builds.Build, "_start", pytest.fail)
    steps = []
    monkeypatch.setattr(trial, "clock", lambda name, n, _: steps.append(n) or n * 1e-6 / len(name))
    given = {"s": normal(1), "x": normal(5_000_000, 1, scale=1e-4)}
    session = oh.InferenceSession(parse(SUMS), device="cpu")
    session.run(None, given)
    assert session.report().nodes[0].path == "fused" and max(steps) < 100_000


def test_a_trial_leaves_the_inputs_alone_and_off_the_disk(short_lists, monkeypatch, kernel_cache):
    short_lists.append(compile_another_loop)  # So that it nudges the inputs too.
    script(monkeypatch, {PLAIN: 1e-3}, others=1e-6)
    given = feeds()
    with pytest.warns(oh.FallbackWarning):
        settled(given=given)
    assert_same(list(given.values()), list(feeds().values()), rtol=0, atol=0)
    assert not any(given["x"][0].tobytes() in x.read_bytes() for x in kernel_cache.iterdir())


UNSTEADY = {
    "chaos": "big = Mul(h, huge)  wide = Add(big, v)  next = Sin(wide)",
    "ties": "a = Mul(v, third)  b = Div(v, three)  less = Less(a, b)  next = Cast <to=1> (less)",
    "draws": "noise = RandomNormalLike(h)  next = Add(noise, v)",
}


@pytest.mark.parametrize("kind", UNSTEADY)
def test_no_false_alarm(kind, short_lists, monkeypatch):
    script(monkeypatch, {PLAIN: 1e-3}, others=1e-6)
    numbers = {"huge": 3e4, "third": 1 / 3, "three": 3}
    weights = {name: np.float32(x) for name, x in numbers.items() if name in UNSTEADY[kind]}
    model = parse(SUMS.replace("next = Add(h, v)", UNSTEADY[kind]), **weights)
    session = oh.InferenceSession(model, device="cpu")
    session.warm_up(feeds())
    assert session.report().nodes[0].path == "fused"


@pytest.mark.parametrize(
    ("fused", "complaint"),
    [
        (np.float32([1, 2.001, np.inf]), ""),
        (np.float32([1, 2, 7]), ""),  # ORT overflowed.
        (np.float32([1, 2.1, np.inf]), "off by 0.048"),
        (np.float32([np.nan, 2, np.inf]), "off by inf"),
        (np.float32([1, 2]), "has the shape (2,), not (3,)"),
    ],
)
def test_what_counts_as_a_difference(fused, complaint):
    outputs = [np.float32([1, 2, np.inf])], [fused]
    said = agreement.disagreement(*outputs, lambda _: outputs, rounds_coarsely=False)
    assert complaint in said and bool(said) == bool(complaint)


def test_a_build_that_is_killed_is_tried_again(monkeypatch):
    script(monkeypatch, {PLAIN: 1e-3}, others=1e-6)
    session = oh.InferenceSession(parse(SUMS), device="cpu")
    run_sums(session)
    os.kill(builds._workshop.under_way[0]._worker._pid, 9)
    session.warm_up(feeds())
    assert run_sums(session).path == "fused"


def test_a_build_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(builds, "MAX_SECONDS", 0)
    node = run_sums(settled())
    assert not node.pending and "building it took over 0 s" in node.reason
    assert not children._running


def test_inputs_on_which_the_plain_loop_fails_give_its_error(short_lists):
    text = """g (float[N] table, int64[T] at) => (float[T] y) {
      y = Scan(at) <num_scan_inputs=1, body=b (int64 i) => (float v) { v = Gather(table, i) }> }"""
    session = oh.InferenceSession(parse(text), device="cpu")
    for _ in range(6):
        time.sleep(tuned_loop.RECHECK_SECONDS)
        with pytest.raises(Exception, match=r"out of (data )?bounds|out of range"):
            session.run(None, {"table": normal(3), "at": np.array([7, 0, 1])})


@pytest.mark.parametrize("how", ["variable", "deterministic", "fused", "emulator"])
def test_some_sessions_measure_nothing(how, monkeypatch):
    monkeypatch.setattr(trial.Trial, "decide", pytest.fail)
    monkeypatch.setenv("ORTGPU_HELPERS_MEASURE", "0" if how == "variable" else "")
    options = onnxruntime.SessionOptions()
    options.use_deterministic_compute = how == "deterministic"
    device, loops = (
        "emulator" if how == "emulator" else "cpu",
        "fused" if how == "fused" else "auto",
    )
    node = run_sums(oh.InferenceSession(parse(SUMS), options, device=device, loops=loops))
    assert (node.path, node.pending, node.times) == ("fused", False, {})


def test_a_bad_value_of_the_variable_is_named(monkeypatch):
    monkeypatch.setenv("ORTGPU_HELPERS_MEASURE", "yes")
    with pytest.raises(ValueError, match="ORTGPU_HELPERS_MEASURE must be 0 or 1, not 'yes'"):
        oh.InferenceSession(parse(SUMS), device="cpu")


PRODUCTS = """g (float[B, 64] s, int64 n) => (float[B, 64] y) {
  y = Loop(n, "", s) <body=b (int64 t, bool go, float[B, 64] h) => (bool go, float[B, 64] next) {
    p = MatMul(h, W)  next = Tanh(p) }> }"""


@pytest.mark.parametrize("winner", ["vectors inside rows", PLAIN])
def test_a_loop_with_large_weights_has_them_packed_in_its_second_session(
    winner, short_lists, monkeypatch
):
    monkeypatch.setattr("ortgpu_helpers.fuse.context.switch._MAX_COPIED_BYTES", 0)
    script(monkeypatch, {winner: 1e-5})
    opened, open_session = [], FallbackSession._open
    monkeypatch.setattr(
        FallbackSession, "_open", lambda *args: opened.append(open_session(*args)) or opened[-1]
    )
    model, given = (
        parse(PRODUCTS, W=normal(64, 64, scale=0.1)),
        {"s": normal(2, 64), "n": np.array(9)},
    )
    options = onnxruntime.SessionOptions()
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    session = oh.InferenceSession(model, options, device="cpu")
    (second,) = opened  # No run has to wait for it.
    assert (64, 64) not in [tuple(x.shape) for x in second.get_inputs()]
    theirs = second.get_session_options()
    assert not theirs.enable_mem_pattern
    assert theirs.get_session_config_entry("session.set_denormal_as_zero") == "0"
    session.warm_up(given)
    assert_same(session.run(None, given), stock(model, *given.values()))
    (tuning,) = session._opened.state.tunings
    assert (tuning._fallback._session is None) == (winner != PLAIN)
    oh.InferenceSession(model, options, device="cpu")
    assert len(opened) == (2 if winner == PLAIN else 1)


def test_shapes_whose_runs_keep_proving_unfit_take_the_plain_loop(short_lists, monkeypatch):
    script(monkeypatch, {PLAIN: 1e-3}, others=1e-6)
    text = """g (float[N] x, int64[T] at) => (float[T] y) {
      y = Scan(at) <num_scan_inputs=1, body=b (int64 i) => (float v) {
        start = Unsqueeze(i, zero)  end = Add(start, three)  part = Slice(x, start, end)
        v = ReduceSum <keepdims=0> (part) }> }"""
    model, given = parse(text, zero=[0], three=[3]), {"x": normal(9), "at": np.arange(8)}
    session = oh.InferenceSession(model, device="cpu")
    session.warm_up(given)
    assert_same(session.run(None, given), stock(model, *given.values()))
    assert session.report().nodes[0].path == "helpers"


def test_a_long_warm_up_shows_progress_on_a_terminal(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(warming, "_QUIET_SECONDS", 0)
    settled()
    assert "Building kernels" in terminal.getvalue() and terminal.getvalue().endswith("\r\x1b[K")


@given(st.integers(0, 2**62), st.integers(0, 2**62))
def test_size_classes_are_few_and_keep_their_order(a, b):
    ((low, high),) = sizes.size_class([tuple(sorted((a, b)))])
    assert low <= high and {low, high} <= {0, *(4**k for k in range(9))}
    assert min(min(a, b), 4**8) <= low < 4 * min(a, b) + 1


def test_exit_and_fork_leave_no_process_behind(tmp_path):
    slow = tmp_path / "c++"
    slow.write_text(
        f'#!/bin/sh\ncase "$*" in *-O*) echo $$ > {tmp_path}/pid; exec sleep 600;; esac\n'
        'exec c++ "$@"\n'
    )
    slow.chmod(0o755)
    code = """
        import os, pathlib, time
        from tests.fuse.test_tuning import SUMS, oh, parse, run_sums
        os.environ["ORTGPU_HELPERS_MEASURE"], os.environ["CXX"] = "1", sys.argv[1] + "/c++"
        session = oh.InferenceSession(parse(SUMS), device="cpu")
        assert run_sums(session).pending
        while not (pid := pathlib.Path(sys.argv[1], "pid")).exists() or not pid.read_text():
            time.sleep(0.05)
        if not os.fork():
            sys.modules["atexit"]._run_exitfuncs()
            os._exit(0)
        os.wait()
        os.kill(int(pid.read_text()), 0)  # The child's exit has left our build alone.
        """
    succeeds(code, tmp_path)
    state = f"/proc/{int((tmp_path / 'pid').read_text())}/stat"
    for _ in range(200):
        if not os.path.exists(state) or " Z " in open(state).read():  # noqa: PTH110, PTH123, SIM115
            return
        time.sleep(0.05)
    pytest.fail("the compiler is still running")


def test_a_wait_for_a_program_can_be_stopped_and_has_a_limit():
    with children.stoppable(lambda: True), pytest.raises(InterruptedError):
        children.run(["sleep", "600"], b"", os.environ, 600)
    with pytest.raises(TimeoutError):
        children.run(["sleep", "600"], b"", os.environ, 0.01)
    assert children.run(["cat"], b"x" * 10**6, os.environ, 600) == (0, b"x" * 10**6, "")
    assert not children._running


LEFT_TO_ORT = {
    "sort": ("float", "8, 2048", "next, places = TopK(h, k)"),
    "running sum down columns": ("float", "512, 512", "next = CumSum(h, zero)"),
}


@pytest.mark.parametrize("kind", LEFT_TO_ORT)
def test_the_estimates_leave_to_ort_what_our_kernels_do_with_more_work(kind, monkeypatch):
    dtype, shape, node = LEFT_TO_ORT[kind]
    text = f"""g ({dtype}[{shape}] s, int64 n) => ({dtype}[{shape}] y) {{
      y = Loop(n, "", s) <body=b (int64 t, bool go, {dtype}[{shape}] h)
          => (bool go, {dtype}[{shape}] next) {{ {node} }}> }}"""
    model = parse(text, **({"k": [2048]} if kind == "sort" else {"zero": 0}))
    monkeypatch.setenv("ORTGPU_HELPERS_MEASURE", "0")
    session = oh.InferenceSession(model, device="cpu")
    session.run(None, {"s": normal(*map(int, shape.split(","))), "n": np.array(2)})
    assert "should be faster" in session.report().nodes[0].reason
