"""The GPU schedules at real sizes, as machine code: no spill anywhere, and the counts on sm_90.

It needs nvdisasm and cuobjdump on the PATH. Counts are not times.
"""

import re
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import sasslab

from bench.fused import large, models
from ortgpu_helpers.device import nvrtc
from ortgpu_helpers.fuse import aot
from tests.fuse.decoders import Decoder
from tests.fuse.models import resized
from tests.fuse.support import planned

SCRATCH = Path((folder := tempfile.TemporaryDirectory()).name, "kernel.cubin")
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
    """Leaves the last kernel in SCRATCH."""
    model, inputs = loop
    chosen, _ = planned(model, *inputs, limits=aot.limits_of(arch), force=True)
    for kernel in chosen.kernels:
        SCRATCH.write_bytes(nvrtc.compile(kernel.text, kernel.options, arch))
        usage = subprocess.check_output(["cuobjdump", "-res-usage", SCRATCH], text=True)
        assert re.findall(r"(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"], (arch, usage)
    return chosen


def hot_path(name, inner):
    """The instructions once round a loop: the longest that holds none, or so many, loops."""
    chosen = compiled(LOOPS[name], "sm_90")
    (kernel,), _ = sasslab.load(SCRATCH)
    loops = [loop for loop, _ in sasslab.walk(kernel.loops())]
    loops = [x for x in loops if bool(x.inner) == inner and not any(y.inner for y in x.inner)]
    loop = max(loops, key=lambda loop: loop.end - loop.head)
    return chosen, [kernel.code[at] for at in kernel.path(loop, {})]


def round_trips(path):
    near, far = (sasslab.latency_bound(path, sasslab.LEVELS[level])[0] for level in ("L2", "DRAM"))
    return (far - near) / (sasslab.LEVELS["DRAM"] - sasslab.LEVELS["L2"])


def counts():
    for name, values in ("Mamba", 4), ("gated attention", 32), ("delta rule", 32):
        chosen, path = hot_path(name, inner=False)
        each = len(path) / (2 * chosen.depth * values)
        print(f"{name}: {each:.1f} instructions for each value of state")
        assert chosen.scope == "warp" and (name == "Mamba" or each <= 10)
        assert not sasslab.invariant_loads(path) and "barrier" not in {x.kind for x in path}
    chosen, path = hot_path("average", inner=False)
    print(f"average: {len(path) / (2 * chosen.depth):.1f} instructions a step")
    assert len(path) / (2 * chosen.depth) <= 10
    _, path = hot_path("average in tiles", inner=True)
    print(f"tiles: {round_trips(path) / 32:.3f} round trips a step")
    assert sum(x.kind == "load" for x in path) == 32 and round_trips(path) / 32 < 0.1
    _, path = hot_path("Jacobi", inner=False)
    widths = Counter(16 if ".128" in x.text else 4 for x in path if x.kind == "load")
    nbytes = sum(width * n for width, n in widths.items())
    print(f"Jacobi: {round_trips(path):.1f} round trips for {nbytes} bytes a thread")
    assert 64 * round_trips(path) <= nbytes
    _, path = hot_path("LSTM 128", inner=False)
    assert not sasslab.invariant_loads(path)


def decoder(layers, **options):
    made = Decoder(
        layers, heads=9, head=64, words=49152, groups=3, rotary=True, hollow=True, **options
    )
    return made.model(), made.feeds(1, 64, 8)


counts()
for arch in aot.COMMON_ARCHITECTURES:
    for loop in LOOPS.values():
        compiled(loop, arch)
    print(f"{arch}: {len(LOOPS)} loops with no spill", flush=True)
model, inputs = decoder(30)
began = time.process_time()
compiled((model, inputs), "sm_90")
print(f"30 layers are planned and compiled in {time.process_time() - began:.0f} s")
for arch in "sm_75", "sm_120":
    compiled(decoder(1), arch)
