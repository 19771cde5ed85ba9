"""Threads, injected failures, Ctrl-C and exit."""

import ctypes
import gc
import itertools
import multiprocessing
import queue
import signal
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import device as devices
from ortgpu_helpers.device import DeviceError
from ortgpu_helpers.ort.capi import api, native
from tests.support import (
    assert_same,
    check_running_sum,
    endless_loop,
    python,
    repeat_loop,
    running_sum,
    succeeds,
    whole_numbers,
)

LOOPS = pytest.mark.parametrize("loops", ["helpers", "auto"])


@LOOPS
@pytest.mark.parametrize("sessions", [1, 4])
def test_eight_threads(place, loops, sessions):
    def work(seed):
        for turn in range(6):
            check_running_sum(made[seed % sessions], 2 + seed % 3, 3 + turn, seed)

    with ThreadPoolExecutor(8) as pool:
        made = list(
            pool.map(
                lambda _: oh.InferenceSession(running_sum(), loops=loops, **place), range(sessions)
            )
        )
        list(pool.map(work, range(8)))


@pytest.mark.parametrize("plain", [False, True])
def test_run_async(plain):
    options, results = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 3
    if plain:  # Then it is ORT's own threads that call us.
        data = oh.prepare(running_sum()).SerializeToString()
        session = ort.InferenceSession(data, options, providers=[oh.register("emulator")])
    else:
        session = oh.InferenceSession(running_sum(), options, device="emulator")
    inputs, start = [whole_numbers((3, 5, 4), seed) for seed in range(8)], np.zeros((3, 4), "f4")
    for index, x in enumerate([*inputs, inputs[0].astype("f8")]):
        session.run_async(["sums"], {"h": start, "x": x}, lambda *got: results.put(got), index)
    done = {
        index: (out, error) for out, index, error in (results.get(timeout=60) for _ in range(9))
    }
    for index, x in enumerate(inputs):
        assert_same(done[index][0][0], x.cumsum(1))
    assert "tensor(double)" in done[8][1]


def holdings():
    gc.collect()
    return native.live_count(), devices.get("emulator").memory.used


@LOOPS
def test_sessions_leave_nothing_behind(loops):
    check_running_sum(oh.InferenceSession(running_sum(), device="emulator", loops=loops))
    before = holdings()
    for length in range(1, 12):
        session = oh.InferenceSession(running_sum(), device="emulator", loops=loops)
        check_running_sum(session, length=length)
    del session
    assert holdings() == before


@contextmanager
def failing(seam, fails):
    """One of the emulator's methods, or of the functions that the shim calls."""
    emulator, text = devices.get("emulator"), ctypes.create_string_buffer(b"injected")
    table, refuse = emulator.table, native.c_function(lambda *_: 2, 2)
    if not (count := {"launch": 11, "copy": 4, "wait": 1}.get(seam)):

        def method(*args, real=getattr(emulator, seam)):  # noqa: B008
            if fails():
                raise MemoryError("injected") if seam == "malloc" else DeviceError("injected")
            return real(*args)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(emulator, seam, method)
            patch.setattr(table, "allocate", refuse)  # Then the allocator asks Python.
            yield
        return
    before = {name: getattr(table, name) for name in (seam, "explain")}
    real = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * count)(before[seam])

    def function(*args):
        failure = fails()
        # A wait that reports a fault has still ended the work.
        return (real(*args) if seam == "wait" or not failure else 0) or int(failure)

    setattr(table, seam, native.c_function(function, count))
    table.explain = native.c_function(lambda _, out: api.put(out, ctypes.addressof(text)) or 0, 2)
    try:
        yield
    finally:
        for name, address in before.items():
            setattr(table, name, address)


def check_repeat(session):
    x = whole_numbers((2, 3))
    assert_same(session.run(None, {"n": np.array(2), "x": x})[1], np.stack([x, -x]))


@pytest.mark.parametrize("seam", ["malloc", "launch", "copy", "create_stream", "wait"])
@pytest.mark.parametrize(
    ("made", "check"), [(running_sum(), check_running_sum), (repeat_loop(op="Neg"), check_repeat)]
)
@LOOPS
@pytest.mark.slow
def test_a_failure_at_any_point_is_an_error_and_leaks_nothing(made, check, loops, seam):
    check(oh.InferenceSession(made, device="emulator", loops=loops))
    before = holdings()
    for point in itertools.count():
        calls = itertools.count()
        session = oh.InferenceSession(made, device="emulator", loops=loops)
        with failing(seam, lambda point=point, calls=calls: next(calls) >= point):
            try:
                check(session)
                failed = False
            except AssertionError:
                raise
            except Exception as error:
                failed = "injected" in str(error)
                assert failed, error
        reached = next(calls) > point
        assert failed == reached
        check(session)
        del session
        assert holdings() == before
        if not reached:
            break
    assert point > 0


@LOOPS
def test_terminate_stops_an_endless_loop(device, loops):
    session = oh.InferenceSession(endless_loop(), device=device, loops=loops)
    options, x = ort.RunOptions(), np.ones(2, "f4")
    threading.Timer(0.3, setattr, (options, "terminate", True)).start()
    with pytest.raises(Exception, match="terminate"):
        session.run(None, {"start": np.array(True), "x": x}, options)
    assert_same(session.run(None, {"start": np.array(False), "x": x})[0], x)


@pytest.mark.parametrize(
    ("where", "loops"), [("cpu", "helpers"), ("emulator", "helpers"), ("emulator", "fused")]
)
def test_ctrl_c_stops_an_endless_loop_and_the_session_goes_on(where, loops):
    succeeds(
        """
        import os, signal, threading, onnxruntime
        signal.signal(signal.SIGINT, signal.default_int_handler)
        session = oh.InferenceSession(support.endless_loop(), device=sys.argv[1], loops=sys.argv[2])
        x, options = np.ones(2, "f4"), onnxruntime.RunOptions()
        for given in None, options:
            assert (session.run(None, {"start": np.array(False), "x": x}, given)[0] == x).all()
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                session.run(None, {"start": np.array(True), "x": x}, given)
                sys.exit("it ended by itself")
            except KeyboardInterrupt:
                pass
        assert not options.terminate
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        """,
        where,
        loops,
    )


def test_ctrl_c_means_after_a_run_what_the_caller_last_chose():
    code = """
        import signal
        session, heard = oh.InferenceSession(support.running_sum(), loops="helpers"), []
        own = lambda *_: heard.append(1)
        for handler in own, signal.SIG_IGN, signal.SIG_IGN, own, own, signal.SIG_DFL:
            signal.signal(signal.SIGINT, handler)
            support.check_running_sum(session)
            print(len(heard), end=" ", flush=True)
            signal.raise_signal(signal.SIGINT)
    """
    done = python(code)
    assert (done.stdout, done.returncode) == ("0 1 1 1 2 3 ", -signal.SIGINT)


def test_ctrl_c_goes_to_the_caller_s_own_handler():
    succeeds(
        """
        import asyncio, os, signal, threading, time, onnxruntime
        onnxruntime.set_default_logger_severity(4)
        x, heard = np.ones(2, "f4"), []
        endless = {"start": np.array(True), "x": x}

        def press(times=1):
            for k in range(times):
                threading.Timer(0.1 * (k + 1), os.kill, (os.getpid(), signal.SIGINT)).start()

        def stops(kind, call, *args):
            try:
                call(*args)
            except kind:
                return True

        def third(*_):
            heard.append(1)
            if len(heard) == 3:
                raise EOFError

        for loops in "helpers", "fused":  # Only the second enters Python while it runs.
            session = oh.InferenceSession(support.endless_loop(), device="cpu", loops=loops)
            session.run(None, {**endless, "start": np.array(False)})
            signal.signal(signal.SIGINT, third)
            heard.clear(), press(3)  # The run goes on until the handler raises.
            assert stops(EOFError, session.run, None, endless) and len(heard) == 3

            options = onnxruntime.RunOptions()  # Others may share these, so it takes two presses.
            heard[:] = [1]
            press(2)
            assert stops(Exception, session.run, None, endless, options) and len(heard) == 3
            assert not options.terminate

            async def serve():
                press(2)
                session.run(None, endless)

            signal.signal(signal.SIGINT, signal.default_int_handler)
            assert stops(KeyboardInterrupt, asyncio.run, serve())
            assert (session.run(None, {**endless, "start": np.array(False)})[0] == x).all()

        @oh.custom_op("test", "Sleep", inputs=["float32"], outputs=["float32"])
        def sleep(x):
            session.run(None, {**endless, "start": np.array(False)})
            time.sleep(100)

        made = support.model("g (float[2] x) => (float[2] y) { y = test.Sleep(x) }", test=1)
        sleeper = oh.InferenceSession(made, device="cpu", custom_ops=[sleep])
        press()
        assert stops(KeyboardInterrupt, sleeper.run, None, {"x": x})

        nodes = " ".join(f"x{k + 1} = MatMul(x{k}, x{k})" for k in range(2000))
        made = support.model(f"g (float[N, N] x0) => (float[N, N] x2000) {{ {nodes} }}")
        no_loop = oh.InferenceSession(made, device="cpu")
        press()
        assert stops(KeyboardInterrupt, no_loop.run, None, {"x0": np.zeros((1500, 1500), "f4")})
        """,
        timeout=60,
    )


@pytest.mark.parametrize("end", ["pass", "raise KeyboardInterrupt"])
def test_run_async_gets_a_while_at_exit_but_none_after_ctrl_c(end):
    done = python(
        f"""
        import time, onnxruntime
        from ortgpu_helpers.session import background
        onnxruntime.set_default_logger_severity(4)
        background._GRACE = 1 if "{end}" == "pass" else 1000
        session = oh.InferenceSession(support.endless_loop(), device="cpu")
        for go in True, False:
            feeds = {{"start": np.array(go), "x": np.ones(2, "f4")}}
            session.run_async(None, feeds, lambda *_: time.sleep(0.3) or print("done"), None)
        {end}
        """,
        timeout=60,
    )
    wanted = (0, "done\n") if end == "pass" else (-signal.SIGINT, done.stdout)
    assert (done.returncode, done.stdout) == wanted


@pytest.mark.parametrize("given", [None, ort.RunOptions()])
def test_a_warm_run_adds_little_to_ort_s_own(given):
    def calls(run):
        seen = []
        sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame.f_code))
        try:
            run(session, None, feeds, given)
        finally:
            sys.setprofile(None)
        return len(seen)

    session = oh.InferenceSession(repeat_loop(op="Neg"), device="cpu", loops="helpers")
    feeds = {"n": np.array(2), "x": whole_numbers((2, 3))}
    check_repeat(session)
    assert calls(oh.InferenceSession.run) - calls(ort.InferenceSession.run) <= 6


def test_exit_is_clean_with_sessions_alive_and_work_in_flight(device):
    done = succeeds(
        """
        import atexit, threading, time, onnxruntime
        onnxruntime.set_default_logger_severity(4)
        where = {"device": sys.argv[1], "providers": ["CPUExecutionProvider"]}
        atexit.register(lambda: support.check_running_sum(kept) or print("last"))
        kept = oh.InferenceSession(support.running_sum(), loops="helpers", **where)
        kept.cycle = kept
        binding = kept.io_binding()
        binding.bind_cpu_input("h", np.zeros((3, 4), "f4"))
        feeds = {"start": np.array(True), "x": np.ones(2, "f4")}
        busy = oh.InferenceSession(support.endless_loop(), loops="helpers", **where)
        threading.Thread(target=busy.run, args=(None, feeds), daemon=True).start()
        time.sleep(0.3)
        """,
        device,
    )
    assert (done.stdout, done.stderr) == ("last\n", "")


def test_a_session_goes_to_a_spawned_worker(tmp_path):
    (path := tmp_path / "sum.onnx").write_bytes(running_sum().SerializeToString())
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = oh.InferenceSession(path, options, device="emulator", loops="helpers")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(check_running_sum, session).result()
        report = pool.submit(oh.InferenceSession.report, session).result()
    assert (report.device, report.nodes[0].path) == ("emulator", "helpers")
