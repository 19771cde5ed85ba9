"""Standalone mode's allocator, with ORT itself making one stream wait on another."""

import json
from ctypes import CFUNCTYPE, c_int, c_size_t

import numpy as np
import onnxruntime as ort
import pytest

import ortgpu_helpers as oh
from ortgpu_helpers import device as devices
from ortgpu_helpers.device import counters
from ortgpu_helpers.device.native import function, link
from ortgpu_helpers.ort.capi import native
from ortgpu_helpers.ort.standalone.allocator import Allocator
from ortgpu_helpers.ort.standalone.streams import Stream, Streams
from tests import support
from tests.support import assert_same, check_running_sum, model, running_sum, whole_numbers

X, Y = whole_numbers((4, 4), 1), whole_numbers((4, 4), 2)


def two_streams(tmp_path, late_input, device="emulator", parallel=False):
    """The first stream frees `a2` while a kernel that reads it is queued.

    The second then needs a block of that size class, after waiting for `late_input` if it is the
    first's. Its shapes differ, or ORT's planner would share the buffers by itself.
    """
    made = model(
        f"""g (float[4, 4] x, float[4, 4] y) => (float[4, 4] a1, float[4, 4] a3, float[4, 8] b2) {{
          a1 = ortgpu.Transpose(x)
          a2 = ortgpu.Transpose(a1)
          a3 = ortgpu.Transpose(a2)
          b1 = ortgpu.Concat({late_input}, {late_input})
          b2 = ortgpu.Transpose(b1) }}""",
        ortgpu=1,
    )
    config = tmp_path / "streams.json"
    streams = [["a1", "a2", "a3"], ["b1", "b2"]]
    config.write_text(
        json.dumps({"type": "DeviceBasedPartitioner", "streams": streams, "devices": ["1", "1"]})
    )
    options = ort.SessionOptions()
    options.enable_mem_pattern = options.enable_mem_reuse = False
    options.add_session_config_entry("session.node_partition_config_file", str(config))
    if parallel:
        options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    return oh.InferenceSession(made, options, ["CPUExecutionProvider"], device=device)


@pytest.fixture
def grown(gpu, monkeypatch):
    """The sizes of the blocks that allocators ask the device for."""
    oh.InferenceSession(running_sum(), providers=["CPUExecutionProvider"], device=gpu.name)
    sizes, real = [], CFUNCTYPE(c_int, c_size_t, c_size_t)(gpu.table.allocate)
    spy = native.c_function(lambda out, nbytes: sizes.append(nbytes) or real(out, nbytes), 2)
    monkeypatch.setattr(gpu.table, "allocate", spy)
    return sizes


def is_right(session, late_input):
    a1, a3, b2 = session.run(None, {"x": X, "y": Y})
    wanted = np.tile(Y.T if late_input == "y" else X, 2)
    return np.array_equal(a1, X.T) and np.array_equal(a3, X.T) and np.array_equal(b2, wanted)


@pytest.mark.parametrize("late_input", ["y", "a1"])
def test_a_block_stays_with_a_stream_that_was_not_awaited(gpu, tmp_path, late_input):
    # After a1, the first stream went on to use more blocks, which that wait does not cover.
    assert is_right(two_streams(tmp_path, late_input, gpu.name), late_input)


def test_a_block_passes_on_once_the_sync_id_proves_a_wait(gpu, tmp_path, grown, monkeypatch):
    assert is_right(two_streams(tmp_path, "a3", gpu.name), "a3")
    proved, name = len(grown), "GetSyncIdForLastWaitOnSyncStream"
    session = two_streams(tmp_path, "a3", gpu.name)
    monkeypatch.setattr(native.shim_api(), name, native.c_function(lambda *_streams: 0, 2))
    assert is_right(session, "a3")
    assert len(grown) - proved > proved


@pytest.mark.parametrize("late_input", ["y", "a1", "a3"])
def test_streams_on_ort_s_own_threads(tmp_path, late_input):
    session = two_streams(tmp_path, late_input, parallel=True)
    assert all(is_right(session, late_input) for _ in range(20))


@pytest.mark.parametrize("loops", ["helpers", "fused"])
def test_steady_state_allocates_nothing(gpu, grown, loops):
    session = oh.InferenceSession(
        running_sum(), providers=["CPUExecutionProvider"], device=gpu.name, loops=loops
    )
    for _ in range(3):
        check_running_sum(session)
    assert grown
    grown.clear()
    for seed in range(10):
        check_running_sum(session, seed=seed)
    assert not grown


def test_a_pool_that_has_run_far_ahead_of_the_gpu_waits_before_it_reuses_a_block():
    gpu, counts = devices.get("emulator"), counters.NativeCounts()
    streams = Streams(gpu)
    counting_link = link(gpu.table, counts, streams.address)
    allocator, stream = Allocator(gpu, counting_link, 0), Stream(gpu, counting_link, None)

    def use_a_block():
        """Ask for a block that no queued work uses, queue work on it, and free it at once."""
        block = function("allocate", 2)(allocator.address, 1000)
        with streams.queueing(stream._handle):
            gpu.fill(block, 1, 1000, stream._handle)
        function("free", 2)(allocator.address, block)
        return block

    blocks = {use_a_block() for _ in range(16)}
    assert (len(blocks), counts.syncs) == (16, 0)
    assert use_a_block() in blocks and counts.syncs == 1
    allocator.release()
    stream.release()


def test_io_binding_keeps_values_on_the_emulator():
    session = oh.InferenceSession(running_sum(), device="emulator")
    place, x = ("gpu", 0, devices.get("emulator").vendor_id), whole_numbers((3, 5, 4))
    sums = ort.OrtValue.ortvalue_from_shape_and_type(x.shape, np.float32, *place)
    binding = session.io_binding()
    binding.bind_cpu_input("h", np.zeros((3, 4), "f4"))
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_output("sums", sums)
    session.run_with_iobinding(binding)
    again = session.io_binding()
    again.bind_cpu_input("h", np.zeros((3, 4), "f4"))
    again.bind_ortvalue_input("x", sums)
    again.bind_output("sums")
    session.run_with_iobinding(again)
    assert devices.get("emulator").memory.holds(sums.data_ptr())
    assert_same(again.copy_outputs_to_cpu()[0], x.cumsum(1).cumsum(1))


@pytest.mark.parametrize("loops", ["fused", "helpers"])
@pytest.mark.parametrize("side", ["inputs", "outputs"])
@pytest.mark.parametrize("where", ["emulator", pytest.param("cuda", marks=pytest.mark.guest)])
def test_a_binding_s_waits_wait(where, side, loops):
    model = support.model("""g (float[2, 3] x) => (float[2, 3] y) {
      y = Scan(x) <num_scan_inputs=1, body=b (float[3] v) => (float[3] w) { w = Neg(v) }> }""")
    session = oh.InferenceSession(model, device=where, loops=loops)
    binding = session.io_binding()
    binding.bind_cpu_input("x", np.ones((2, 3), "f4"))
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    before = session.report().counts["syncs"]
    getattr(binding, f"synchronize_{side}")()
    assert session.report().counts["syncs"] == before + 1
