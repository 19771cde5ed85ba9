"""A signal's handler may raise at any point, and the caller gets that very exception."""

import itertools
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import device as devices
from ortgpu_helpers import pipeline
from ortgpu_helpers.ort import interrupts
from ortgpu_helpers.ort.capi import runs
from tests.support import (
    assert_same,
    check_running_sum,
    endless_loop,
    model,
    running_sum,
    succeeds,
    whole_numbers,
)

# Our own code catches several of these types, for reasons that have nothing to do with signals.
ERRORS = [TimeoutError, ValueError, RuntimeError, InterruptedError, SystemExit, KeyboardInterrupt]
SIGNALS = [signal.SIGALRM, signal.SIGUSR1, signal.SIGTERM, signal.SIGINT]
ENDLESS = {"start": np.array(True), "x": np.ones(2, "f4")}
X = whole_numbers((2, 3))


@pytest.fixture(autouse=True)
def handlers_are_restored():
    before = {number: signal.getsignal(number) for number in SIGNALS}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def raising(error):
    def handler(*_):
        raise error

    return handler


def op_session(function, kernel_api=2):
    types = {"inputs": ["float32"], "outputs": ["float32"], "kernel_api": kernel_api}
    op = oh.custom_op("my", "Op", **types)(function)
    made = model("g (float[2, 3] x) => (float[2, 3] y) { t = my.Op(x)  y = my.Op(t) }", my=1)
    return oh.InferenceSession(made, device="cpu", custom_ops=[op])


def workload(name):
    """A function that does the named work once, and checks its result."""
    lengths = itertools.count(130)
    if name == "opening":
        data = running_sum().SerializeToString()
        return lambda: check_running_sum(oh.InferenceSession(data, device="cpu", loops="helpers"))
    if name.startswith("custom op"):
        session = op_session(lambda x: x + 1, kernel_api=int(name[-1]))
        return lambda: assert_same(session.run(None, {"x": X})[0], X + 2)
    if name == "plain session":
        data = oh.prepare(running_sum()).SerializeToString()
        session = ort.InferenceSession(data, providers=[oh.register("cpu")])
    else:
        device, loops = name.split()[-2:]
        session = oh.InferenceSession(running_sum(), device=device, loops=loops)
    if name.startswith("warm"):
        return lambda: check_running_sum(session)
    return lambda: check_running_sum(session, length=next(lengths))  # Each length needs a plan.


def signal_at_call(work, point, number):
    """Do the work, and send a signal as its `point`th Python call begins. Returns their count."""
    calls = itertools.count()

    def watch(frame, event, _):
        if event == "call" and "ortgpu_helpers" in frame.f_code.co_filename:
            resumes = frame.f_code.co_flags & 0x20  # Python ignores errors as it drops a generator.
            if not resumes and next(calls) == point:
                signal.raise_signal(number)

    sys.setprofile(watch)
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(calls)


def sweep(name):
    work = workload(name)
    count = min(signal_at_call(work, -1, 0) for _ in range(4))  # The first runs do more.
    points = sorted(random.Random(0).sample(range(count), min(count, 40)))
    arrived = 0
    for point, kind, number in zip(points, itertools.cycle(ERRORS), itertools.cycle(SIGNALS)):
        signal.signal(number, handler := raising(error := kind("from the handler")))
        try:
            assert signal_at_call(work, point, number) <= point, f"lost at call {point}"
        except BaseException as caught:
            if caught is not error:
                raise
            arrived += 1
        assert signal.getsignal(number) is handler
        assert not interrupts._under_way and runs.current.get() is None
    assert arrived > len(points) / 2, name
    work()


def release():
    """Python ignores what is raised inside a finalizer, unless the shim calls it."""
    signal.signal(signal.SIGUSR1, raising(TimeoutError()))
    for make in lambda: devices.get("emulator").allocate(8, 0), lambda: workload("plain session"):
        held = [make()]
        with pytest.raises(TimeoutError):
            signal_at_call(held.clear, 0, signal.SIGUSR1)
            time.sleep(0)


WORKLOADS = ["cpu fused", "warm cpu fused", "warm cpu helpers", "emulator fused"]
WORKLOADS += ["emulator helpers", "custom op 1", "custom op 2", "plain session", "opening"]


def test_an_exception_arrives_as_itself_from_any_point():
    """It runs in a process of its own, as a failure may be an abort."""
    done = succeeds(
        """
        import onnxruntime
        from tests.ort import test_signals
        onnxruntime.set_default_logger_severity(4)
        for name in test_signals.WORKLOADS:
            test_signals.sweep(name)
        test_signals.release()
        """
    )
    assert done.stderr == ""


@pytest.mark.parametrize("options", [None, ort.RunOptions()])
def test_a_long_fused_run_goes_on_until_a_handler_raises(options):
    session = oh.InferenceSession(endless_loop(), device="cpu", loops="fused")
    session.run(None, {**ENDLESS, "start": np.array(False)})
    heard = []

    def handler(number, _):
        heard.append(number)
        if len(heard) == 3:
            raise TimeoutError("enough")
        signal.setitimer(signal.ITIMER_REAL, 0.01)

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    with pytest.raises(TimeoutError, match=r"^enough$"):
        session.run(None, ENDLESS, options)
    assert heard == [signal.SIGALRM] * 3 and not (options and options.terminate)


def test_a_handler_interrupts_a_custom_op_which_may_catch_its_exception():
    def sleeps(x):
        threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        time.sleep(100)

    def catches(x):
        with pytest.raises(TimeoutError):
            sleeps(x)
        return -x

    signal.signal(signal.SIGUSR1, raising(TimeoutError()))
    with pytest.raises(TimeoutError):
        op_session(sleeps).run(None, {"x": X})
    assert np.array_equal(op_session(catches).run(None, {"x": X})[0], X)


def test_a_handler_interrupts_the_editing_of_a_model(monkeypatch):
    def rewrite(_):
        signal.raise_signal(signal.SIGUSR1)
        pytest.fail("the handler had to wait")

    monkeypatch.setattr(pipeline, "rewrite", rewrite)
    signal.signal(signal.SIGUSR1, raising(ValueError("from the handler")))
    with pytest.raises(ValueError, match=r"^from the handler$"):
        oh.InferenceSession(running_sum(), device="cpu")


def test_a_handler_that_is_set_during_a_run_stays():
    def sets(x):
        signal.signal(signal.SIGUSR1, later)
        return x

    later = raising(EOFError())
    signal.signal(signal.SIGUSR1, raising(TimeoutError()))
    op_session(sets).run(None, {"x": X})
    assert signal.getsignal(signal.SIGUSR1) is later


def test_a_handler_in_c_stays_in_front_of_python_s():
    done = succeeds(
        """
        import faulthandler, signal
        signal.signal(signal.SIGUSR1, lambda *_: print("Python's"))
        faulthandler.register(signal.SIGUSR1, sys.stdout, chain=True)
        support.check_running_sum(oh.InferenceSession(support.running_sum(), device="cpu"))
        signal.raise_signal(signal.SIGUSR1)
        """
    )
    assert "most recent call first" in done.stdout and done.stdout.endswith("Python's\n")
