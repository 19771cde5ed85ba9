"""Trip counts, early stops, faults, and loops that do not end."""

import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_uint64
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import device as devices
from ortgpu_helpers.device import counters
from ortgpu_helpers.fuse import launch
from ortgpu_helpers.fuse.backend import choose
from ortgpu_helpers.fuse.backends import backend_for
from ortgpu_helpers.fuse.cuda.backend import CudaBackend
from ortgpu_helpers.fuse.loop import StoredLoop
from ortgpu_helpers.fuse.outline import Executable
from ortgpu_helpers.fuse.runtime import FusedLoop, NotFusable
from ortgpu_helpers.fuse.runtime.job import Job, estimated_pace
from ortgpu_helpers.fuse.runtime.loaded import LoadedCandidate
from tests import support
from tests.fuse import models
from tests.fuse.support import LARGE, Fused, assert_same, normal, parse, stock, wrapped
from tests.fuse.support import launch as launch_loop


@pytest.fixture
def emulator():
    return devices.get("emulator")


COUNT_UP = """g (int64 most, bool start, int64 stop, int64[N] x)
    => (int64[N] last, uint8[T] steps) {
  last, steps = Loop(most, start, x) <body=b (int64 t, bool go, int64[N] v)
      => (bool on, int64[N] w, uint8 small) {
    next = Add(t, one)  on = Less(next, stop)  w = Add(v, next)  small = Cast <to=2> (t) }> }"""


@pytest.mark.parametrize(
    ("most", "start", "stop", "steps"),
    [
        (5, True, 9, 5),
        (9, True, 5, 5),
        (2**63 - 1, True, 3, 3),
        (0, True, 3, 0),
        (-3, True, 3, 0),
        (4, False, 3, 0),
    ],
)
def test_the_count_and_the_condition_each_end_it(gpu, most, start, stop, steps):
    x = np.array([2**60, -7])
    results = Fused(parse(COUNT_UP, one=1), gpu)(most, start, stop, x)
    assert_same(results, [x + steps * (steps + 1) // 2, np.arange(steps, dtype=np.uint8)])


def test_an_output_of_unknown_length_grows_in_few_launches(emulator, monkeypatch):
    monkeypatch.setattr(launch, "ROOM", 4)
    with counters.counting() as counts:
        last, steps = Fused(parse(COUNT_UP, one=1), emulator)(
            2**63 - 1, True, 70_001, np.zeros(1, int)
        )
    assert_same([last, steps], [[70_001 * 35_001], np.arange(70_001).astype(np.uint8)])
    assert 5 <= counts["launches"] <= 15


@pytest.mark.parametrize("kind", ["average along the last axis", "lstm", "distances", "decoder"])
def test_it_resumes_where_a_launch_ended(kind, emulator, monkeypatch):
    monkeypatch.setattr(launch, "SPAN", 2)
    model, feeds = models.KINDS[kind][0]()
    with counters.counting() as counts:
        assert_same(Fused(model, emulator)(*feeds(9, 45)), stock(model, *feeds(9, 45)))
    assert counts["launches"] > 1


def test_tensors_need_only_the_alignment_of_their_elements(gpu):
    model, feeds = models.mamba()
    assert_same(Fused(model, gpu, offset=4)(*feeds(2, 3)), stock(model, *feeds(2, 3)))


def test_states_that_feed_each_other_see_the_old_values(gpu):
    text = """g (int64 n, int64[N] a0, int64[N] b0)
        => (int64[N] aT, int64[N] bT, int64[T, N] seen, int64[T] ts) {
      aT, bT, seen, ts = Loop(n, "", a0, b0) <body=s (int64 t, bool go, int64[N] a, int64[N] b)
        => (bool go, int64[N] b, int64[N] c, int64[N] a, int64 t) { c = Add(a, b) }> }"""
    results = Fused(parse(text), gpu)(5, [0], [1])
    assert_same(results, [[5], [8], [[0], [1], [1], [2], [3]], np.arange(5)])


PICK = """g (float[N, 2] x, int64[T] picks) => (float[T, 2] y) {
  y = Scan(picks) <num_scan_inputs=1,
    body=b (int64 i) => (float[2] row) { row = Gather(x, i) }> }"""
PUT = """g (float[N] x, int64[T, 1, 1] picks) => (float[N] y) {
  y = Scan(x, picks) <num_scan_inputs=1, body=b (float[N] v, int64[1, 1] i) => (float[N] w) {
    w = ScatterND(v, i, nine) }> }"""


@pytest.mark.parametrize(("size", "bad"), [(3, 3), (3, -4), (3, 2**63 - 1), (3, -(2**63)), (0, 0)])
def test_an_index_out_of_range_is_named(gpu, size, bad):
    message = f"index {bad} is out of range for an axis of size {size}"
    with pytest.raises(IndexError, match=f"Gather 'row': {message}"):
        Fused(parse(PICK), gpu)(normal(size, 2), [0, bad])
    with pytest.raises(IndexError, match=f"ScatterND 'w': {message}"):
        Fused(parse(PUT, nine=np.float32([9])), gpu)(normal(size), np.reshape([bad], (1, 1, 1)))


def test_a_state_that_is_only_scattered_to_is_never_copied(emulator):
    fused = Fused(parse(PUT, nine=np.float32([9])), emulator)
    picks = np.arange(-1, 10_000).reshape(-1, 1, 1) * 2
    (y,) = fused(np.zeros(200_000, "f4"), picks)  # Copies would come to 8 GB.
    assert_same([np.flatnonzero(y)], [np.sort(picks.ravel() % 200_000)])


def test_a_branch_that_is_not_taken_cannot_fail(gpu):
    text = """g (int64 n, int64[N] x, int64 s0) => (int64 sT) {
      size = Size(x)
      sT = Loop(n, "", s0) <body=b (int64 t, bool go, int64 s) => (bool go, int64 s1) {
        inside = Less(t, size)
        s1 = If(inside) <
          then_branch=y () => (int64 a) { v = Gather(x, t)  a = Div(s, v) },
          else_branch=z () => (int64 c) { c = Neg(s) }> }> }"""
    fused = Fused(parse(text), gpu)
    assert fused(3, [2, -5], 101) == [10]
    with pytest.raises(ValueError, match="Div 'a': integer division by zero"):
        fused(3, [2, 0], 101)


def test_scan_inputs_must_be_equally_long(gpu):
    text = """g (float[T] a, float[U] b) => (float[T] y) {
      y = Scan(a, b) <num_scan_inputs=2,
        body=s (float p, float q) => (float r) { r = Add(p, q) }> }"""
    with pytest.raises(ValueError, match="sequence lengths differ: 4 and 5"):
        Fused(parse(text), gpu)(normal(4), normal(5))


WINDOWS = """g (int64 n, float[N] x) => (float[T] y) {{
  y = Loop(n, "") <body=b (int64 t, bool go) => (bool go, float out) {{
    start = Unsqueeze(t, zero)  end = Add(start, width)
    part = Slice(x, start, end)  out = {} }}> }}"""


def windows(last, width):
    return parse(WINDOWS.format(last), zero=[0], width=[width])


def test_a_slice_that_feeds_a_squeeze_must_have_one_element(gpu):
    fused, x = Fused(windows("Squeeze(part, zero)", 1), gpu), normal(4)
    assert_same(fused(4, x), [x])
    with pytest.raises(IndexError, match="the range from 4, on an axis of size 4, is not the one"):
        fused(5, x)


def test_a_window_that_is_cut_short_is_still_right(emulator):
    model, x = windows("ReduceSum <keepdims=0> (part)", 3), support.whole_numbers(6)
    with pytest.raises(NotFusable, match="the range from 4 is cut short by a size of 6"):
        Fused(model, emulator)(5, x)
    session = oh.InferenceSession(model, device="emulator")
    for n, path in (4, "fused"), (6, "declined"), (6, "helpers"), (4, "fused"):
        expected = np.array([x[k : k + 3].sum() for k in range(n)])
        assert_same(session.run(None, {"n": np.array(n), "x": x}), [expected])
        assert session.report().nodes[0].path == path


def test_sizes_that_turn_out_to_be_one_broadcast(emulator):
    text = """g (float[A, B] h0, float[T, C, D] x) => (float[?, ?] hT) {
      hT = Scan(h0, x) <num_scan_inputs=1,
        body=b (float[?, ?] h, float[?, ?] v) => (float[?, ?] w) {
        w = Add(h, v) }> }"""
    fused = Fused(parse(text), emulator)
    for shape in (3, 4), (1, 4), (3, 1), (3, 4):
        h, x = normal(3, 4), normal(5, *shape)
        assert_same(fused(h, x), [h + x.sum(0)])
    h, x = normal(1, 4), normal(5, 3, 4)
    assert_same(fused(h, x), [h + x.sum(0)])
    assert_same(fused(h, x[:0]), [h])


NESTED = """g (int64 n, int64 m, int64[N] x) => (int64[N] y) {{
  y = Loop(n, "", x) <body=b (int64 t, bool go, int64[N] v) => (bool go, int64[N] w) {{
    w = Loop("", go, v) <body=c (int64 k, bool on, int64[N] p) => (bool more, int64[N] q) {{
      q = Add(p, k)  {} }}> }}> }}"""
OWN_COUNT = "same = Equal(k, m)  more = Not(same)"
SHARED_COUNT = "low = ReduceMin <keepdims=0> (q)  same = Equal(low, m)  more = Not(same)"


@pytest.fixture
def machine(device):
    """Each device that runs generated code."""
    return devices.get(device)


def test_a_long_inner_loop_is_started_again_only_once(machine, monkeypatch):
    monkeypatch.setattr(launch, "FUEL", 2)
    monkeypatch.setattr(launch, "SECONDS", 1e-9)
    fused = Fused(parse(NESTED.format(OWN_COUNT)), machine)
    for launches in 2, 1:  # The second run is watched from its start.
        with counters.counting() as counts:
            assert fused(1, 100, [1]) == [[1 + 5050]]
        assert counts["launches"] == launches
    assert fused(3, 100, [1]) == [[1 + 3 * 5050]]


def test_an_endless_loop_stops_when_asked(machine):
    polls = itertools.count()
    fused = Fused(support.endless_loop(), machine, should_stop=lambda: next(polls) == stop_at)
    stop_at = -1
    fused(False, normal(2))  # The wait for the compiler polls too.
    polls, stop_at = itertools.count(), 3
    with pytest.raises(InterruptedError, match="stopped after"):
        fused(True, normal(2))


@pytest.mark.parametrize(
    ("inner", "width", "only"),
    [
        (OWN_COUNT, 2, "thread"),
        (SHARED_COUNT, 2, "thread"),
        (SHARED_COUNT, 40, "warp"),
        (SHARED_COUNT, 600, "block"),
        (SHARED_COUNT, 600, "grid"),
    ],
)
def test_an_endless_inner_loop_stops_inside_its_launch(inner, width, only, gpu, monkeypatch):
    monkeypatch.setattr(launch, "FUEL", 16)
    monkeypatch.setattr(launch, "BLOCK_WORK", 32)
    polls = itertools.count()
    model = parse(NESTED.format(inner).replace("[N]", f"[{width}]"))
    fused = Fused(model, gpu, only, should_stop=lambda: next(polls) == stop_at)
    x, stop_at = np.arange(width), -1
    fused(1, 1, x)  # The wait for the compiler polls too.
    polls, stop_at = itertools.count(), 8
    with counters.counting() as counts, pytest.raises(InterruptedError):
        fused(2, -1, x)
    assert counts["launches"] == 2
    assert_same(fused(1, 55, x), stock(model, np.array(1), np.array(55), x))


def test_no_finalizer_runs_on_the_thread_that_must_stop_a_launch(machine, monkeypatch):
    monkeypatch.setattr(launch, "FUEL", 16)
    collecting, stops = [], False

    def should_stop():
        collecting.append(gc.isenabled())
        return stops and len(collecting) > 20

    fused = Fused(parse(NESTED.format(OWN_COUNT)), machine, should_stop=should_stop)
    fused(1, 1, [0])
    collecting, stops = [], True
    with pytest.raises(InterruptedError):
        fused(2, -1, [0])
    assert not collecting[-1] and gc.isenabled()


def test_a_loop_that_can_stop_takes_memory_for_the_steps_that_it_takes(machine, monkeypatch):
    text = """g (float[8, 1, 256] x, int64 n, int64 end) => (float[8, L, 256] y) {
      y = Loop(n, on, x) <body=b (int64 t, bool go, float[8, M, 256] cache)
          => (bool more, float[8, P, 256] longer) {
        mean = ReduceMean(cache, one)  row = Sin(mean)  longer = Concat <axis=1> (cache, row)
        more = Less(t, end) }> }"""
    model, sizes, allocate = parse(text, on=True, one=[1]), [], machine.allocate
    monkeypatch.setattr(launch, "ROOM", 1 << 17)
    monkeypatch.setattr(machine, "allocate", lambda n, s: sizes.append(n) or allocate(n, s))
    fused = Fused(model, machine)
    for end in 3, 70:
        inputs = normal(8, 1, 256), np.array(2**63 - 1), np.array(end)
        results = fused(*inputs)
        assert_same(results, stock(model, *inputs))
        assert max(sizes) < 2 * launch.ROOM + 8 * results[0].nbytes


def test_a_loop_ends_with_an_error_at_the_most_steps(machine, monkeypatch):
    monkeypatch.setattr("ortgpu_helpers.fuse.runtime.job.MAX_STEPS", 100)
    with pytest.raises(ValueError, match="at most 100 steps"):
        Fused(support.endless_loop(), machine)(True, normal(2))


@pytest.mark.parametrize("device", ["emulator", "cpu"])
def test_terminate_stops_a_nested_endless_loop(device):
    session = oh.InferenceSession(parse(NESTED.format(OWN_COUNT)), device=device, loops="fused")
    options = onnxruntime.RunOptions()
    feeds = {"n": np.array(2), "m": np.array(3), "x": np.array([1])}
    assert session.run(None, feeds, options) == [[13]]
    threading.Timer(0.4, setattr, (options, "terminate", True)).start()
    with pytest.raises(Exception, match="terminate"):
        session.run(None, feeds | {"m": np.array(-1)}, options)


def test_other_shapes_are_planned_while_one_compiles(emulator, monkeypatch):
    text = """g (float[N] s, float[T, M] x) => (float[N] y) {
      y = Scan(s, x) <num_scan_inputs=1, body=b (float[N] h, float[M] v) => (float[N] w) {
        w = Add(h, v) }> }"""
    loop = FusedLoop(wrapped(parse(text))[2][0], emulator, backend_for(emulator), force=True)

    def check(steps, width):
        h, x = normal(3), normal(steps, width)
        assert_same(launch_loop(loop, emulator, ["f4"], [h, x]), [h + x.sum(0)], atol=1e-3)

    check(5, 3)
    compiling, may_finish, load = threading.Event(), threading.Event(), emulator.load

    def slow_load(*args):
        compiling.set()
        assert may_finish.wait(60)
        return load(*args)

    monkeypatch.setattr(emulator, "load", slow_load)
    with ThreadPoolExecutor(1) as pool:
        broadcasting = pool.submit(check, 2, 1)
        assert compiling.wait(20)
        check(6, 3)
        may_finish.set()
        broadcasting.result()


def test_runs_on_many_threads_do_not_meet(emulator):
    model, feeds = models.lstm()
    session = oh.InferenceSession(model, device="emulator", loops="fused")

    def check(length):
        inputs = feeds(2, length)
        results = session.run(None, dict(zip(("x", "h0", "c0"), inputs, strict=True)))
        assert_same(results, stock(model, *inputs))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(1, 9)))


def test_states_that_swap_are_both_read_before_either_is_written(engine):
    text = """g (int64 n, int64[N] a0, int64[N] b0) => (int64[N] aT, int64[N] bT) {
      aT, bT = Loop(n, "", a0, b0) <body=s (int64 t, bool go, int64[N] a, int64[N] b)
        => (bool go, int64[N] b, int64[N] a) { }> }"""
    assert_same(Fused(parse(text), engine)(3, [1, 2], [3, 4]), [[3, 4], [1, 2]])


def test_one_session_takes_both_sides_of_an_if_on_the_length(engine):
    text = """g (float[T] x) => (float[T] y) {
      y = Scan(x) <num_scan_inputs=1, body=b (float v) => (float w) {
        length = Size(x)  long = Greater(length, three)
        w = If(long) <then_branch=p () => (float a) { a = Neg(v) },
                      else_branch=q () => (float c) { c = Add(v, v) }> }> }"""
    fused = Fused(parse(text, three=3), engine)
    for length in 2, 5, 3:
        x = normal(length)
        assert_same(fused(x), [-x if length > 3 else 2 * x])


def test_scratch_comes_from_the_session_s_allocator(emulator, monkeypatch):
    monkeypatch.setattr(emulator, "allocate", pytest.fail)
    session = oh.InferenceSession(parse(COUNT_UP, one=1), device="emulator")
    feeds = {"most": 2**62, "start": True, "stop": 9, "x": [0]}
    before = emulator.memory.used
    assert session.run(None, {k: np.array(v) for k, v in feeds.items()})[0] == [45]
    assert emulator.memory.used - before < 1 << 20


def test_the_first_launch_is_short_where_a_step_is_long():
    lowered = StoredLoop(wrapped(models.heat()[0])[2][0]).declared
    backend = CudaBackend(LARGE)

    def first_span(width):
        sizes = {
            str(n): {3: 10**6, 2: width}[len(shape)]
            for shape in lowered.signature.shapes
            for n in shape
            if not isinstance(n, int)
        }
        sizes[str(lowered.signature.shapes[0][1])] = 0
        unloaded = SimpleNamespace(
            is_emulated=False,
            load=lambda *_: SimpleNamespace(handle=0, resident_blocks=lambda *_: 132),
        )
        chosen = choose(backend, lowered, sizes, force=True)
        loaded = LoadedCandidate(unloaded, Executable.of(chosen, lowered, backend.alignment))
        return Job(
            loaded, sizes, estimated_pace(loaded, chosen, lowered, sizes), c_uint64()
        ).first_plan.last

    assert first_span(4) > 10_000 > 2000 > first_span(16384)


def check_memory_limit(*args, **keywords):
    """With 1 MiB, which is less than an output of unknown length is first given."""
    text = COUNT_UP.replace("uint8[T]", "int64[T, N]").replace("uint8 small", "int64[N] small")
    made = parse(text.replace("Cast <to=2> (t)", "Identity(w)"), one=1)
    session = oh.InferenceSession(made, *args, **keywords, loops="fused")
    feeds = {"most": 2**62, "start": True, "stop": 9, "x": [0] * 512}
    with pytest.raises(Exception, match="Available memory"):
        session.run(None, {k: np.array(v) for k, v in feeds.items()})
    feeds["most"] = 20
    assert session.run(None, {k: np.array(v) for k, v in feeds.items()})[0][0] == 45


def test_scratch_past_the_session_s_limit_is_an_error():
    support.succeeds(
        """
        import onnxruntime as ort
        from tests.fuse.test_control import check_memory_limit
        arena = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
        place = ort.OrtMemoryInfo("Cpu", arena, 0, ort.OrtMemType.DEFAULT)
        ort.create_and_register_allocator(place, ort.OrtArenaCfg({"max_mem": 1 << 20}))
        options = ort.SessionOptions()
        options.add_session_config_entry("session.use_env_allocators", "1")
        check_memory_limit(options, device="cpu")
        """
    )


@pytest.mark.gpu
@pytest.mark.guest
def test_scratch_past_gpu_mem_limit_is_an_error():
    check_memory_limit(providers=[("CUDAExecutionProvider", {"gpu_mem_limit": 1 << 20})])
