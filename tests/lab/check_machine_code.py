"""Compiles the GPU schedules at real sizes, and reads their machine code.

No kernel may spill on any architecture, and those for sm_90 must keep the counts that
docs/gpu-schedules.md gives. Counts are not times. It needs nvdisasm and cuobjdump on the PATH.
"""

import re
import subprocess
import tempfile
import time
from pathlib import Path

import sasslab

from bench.fused import large, models
from ortgpu_helpers.device import nvrtc
from ortgpu_helpers.fuse import aot
from tests.fuse.decoders import Decoder
from tests.fuse.models import resized
from tests.fuse.support import planned

FOLDER = tempfile.TemporaryDirectory()
CUBIN = Path(FOLDER.name, "kernel.cubin")
LOOPS = {
    "LSTM 128": resized(models.lstm(3, 5, 128), 32),
    "LSTM 1024": resized(models.lstm(3, 5, 1024), 1),
    "GRU 256": resized(models.gru(3, 5, 256), 64),
    "LSTM 64 in float16": resized(large.in_half(models.lstm(3, 5, 64)), 16),
    "LSTM 256 in float16": resized(large.in_half(models.lstm(3, 5, 256)), 16),
    "Mamba": resized(models.mamba(3, 5, 1536), 8),
    "Mamba along time": resized(models.mamba(3, 5, 1536), 1),
    "gated attention": resized(large.linear_attention(3, 5, 16, 128, delta=False), 4),
    "delta rule": resized(large.linear_attention(3, 5, 16, 128, delta=True), 4),
    "average": resized(models.moving_average(3, 5, 0), 131072),
    "average in tiles": resized(models.moving_average(3, 5, 1), 131072),
    "average along time": resized(models.moving_average(3, 5, 1), 8),
    "Jacobi": resized(large.jacobi(4096, 100), 1),
    "greedy decoder": resized(large.greedy(3, 100, 512, 32_000), 1),
    "Viterbi": resized(large.viterbi(3, 5, 64), 32),
}


def compiled(loop, arch):
    """Compile a loop, check for spills, and return its schedule. `CUBIN` keeps its last kernel."""
    model, inputs = loop
    chosen, _ = planned(model, *inputs, limits=aot.limits_of(arch), force=True)
    for kernel in chosen.kernels:
        CUBIN.write_bytes(nvrtc.compile(kernel.text, kernel.options, arch))
        usage = subprocess.check_output(["cuobjdump", "-res-usage", CUBIN], text=True)
        assert re.findall(r"(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"], (arch, usage)
    return chosen


def hot_path(name, nested=False):
    """Return a kernel's schedule, and the instructions of one trip round its main loop.

    That is the longest innermost loop or, if `nested`, the longest that holds only such loops.
    """
    chosen = compiled(LOOPS[name], "sm_90")
    (kernel,), _ = sasslab.load(CUBIN)
    loops = [loop for loop, _ in sasslab.walk(kernel.loops())]
    loops = [x for x in loops if bool(x.inner) == nested and not any(y.inner for y in x.inner)]
    loop = max(loops, key=lambda loop: loop.end - loop.head)
    return chosen, [kernel.code[at] for at in kernel.path(loop, {})]


def round_trips(path):
    """Return how often a path waits for memory, from how its time grows with memory's latency."""
    near, far = (sasslab.latency_bound(path, sasslab.LEVELS[level])[0] for level in ("L2", "DRAM"))
    return (far - near) / (sasslab.LEVELS["DRAM"] - sasslab.LEVELS["L2"])


def unrolled_steps(chosen):
    """Return the steps in one trip round a row's main loop, which empties two queues of inputs."""
    return 2 * chosen.depth


def check_lanes():
    """The warp schedule has no barrier, loads no weight in its loop, and has short steps."""
    for name, values_a_lane in ("Mamba", 4), ("gated attention", 32), ("delta rule", 32):
        chosen, path = hot_path(name)
        per_value = len(path) / (unrolled_steps(chosen) * values_a_lane)
        print(f"{name}: {per_value:.1f} instructions for each value of state")
        assert chosen.scope == "warp"
        assert name == "Mamba" or per_value <= 10  # Mamba has an exponential for each value.
        assert not sasslab.invariant_loads(path)
        assert "barrier" not in {x.kind for x in path}


def check_averages():
    """A thread's step is short, and in time tiles it seldom waits for memory."""
    chosen, path = hot_path("average")
    per_step = len(path) / unrolled_steps(chosen)
    print(f"average: {per_step:.1f} instructions a step")
    assert per_step <= 10
    _, path = hot_path("average in tiles", nested=True)
    print(f"tiles: {round_trips(path) / 32:.3f} round trips a step")
    assert sum(x.kind == "load" for x in path) == 32
    assert round_trips(path) / 32 < 0.1


def check_stencil():
    """A thread of a stencil has at least 64 bytes in flight whenever it waits."""
    _, path = hot_path("Jacobi")
    nbytes = sum(16 if ".128" in x.text else 4 for x in path if x.kind == "load")
    print(f"Jacobi: {round_trips(path):.1f} round trips for {nbytes} bytes a thread")
    assert 64 * round_trips(path) <= nbytes


def check_cell():
    """A block's step loads no weight from global memory."""
    _, path = hot_path("LSTM 128")
    assert not sasslab.invariant_loads(path)


def decoder_loop(layers):
    """Return a transformer decoder of the size of a small language model, and its inputs."""
    decoder = Decoder(layers, heads=9, head=64, words=49152, groups=3, rotary=True, hollow=True)
    return decoder.model(), decoder.feeds(1, 64, 8)


def check_spills():
    for arch in aot.COMMON_ARCHITECTURES:
        for loop in LOOPS.values():
            compiled(loop, arch)
        print(f"{arch}: {len(LOOPS)} loops with no spill", flush=True)
    deep_decoder = decoder_loop(30)
    start = time.process_time()
    compiled(deep_decoder, "sm_90")
    print(f"30 layers are planned and compiled in {time.process_time() - start:.0f} s")
    for arch in "sm_75", "sm_120":
        compiled(decoder_loop(1), arch)


if __name__ == "__main__":
    check_lanes()
    check_averages()
    check_stencil()
    check_cell()
    check_spills()
