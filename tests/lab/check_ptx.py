"""Runs every GPU schedule's real PTX for sm_90 in an interpreter, against stock ORT's results.

It also checks the counts that docs/gpu-schedules.md gives. What one step costs is found as the
difference between a run of two steps and a run of one.

Words on the command line pick the checks whose names contain them.
"""

import sys
import time
from collections import Counter

import numpy as np
from ptx_device import Lab

from bench.fused import large, models
from tests.fuse.decoders import Decoder
from tests.fuse.models import half_product
from tests.fuse.support import GUARD, Fused, assert_same, stock
from tests.fuse.test_random import check_every_schedule

GUARD_BYTES = 2 * GUARD  # round each input. The interpreter tells inputs apart by their size.


def run(model, inputs, expected=None, only=None, multiprocessors=132, **tolerances):
    """Run a model, check its results and that it uses no local memory, and return its launches."""
    lab = Lab(multiprocessors)
    results = Fused(model, lab, only)(*inputs)
    assert_same(results, expected or stock(model, *inputs), **{"atol": 1e-4, **tolerances})
    assert not any(launch.report.local_bytes for launch in lab.launches)
    return lab.launches


def run_case(case, **options):
    return run(case.model, [*case.feeds.values()], **options)


def count(launch, *prefixes):
    """Return how many of the instructions that a launch ran start with one of these prefixes."""
    return sum(n for op, n in launch.report.opcodes.items() if op.startswith(prefixes))


def barriers_a_step(short, long):
    """Return the grid barriers that one more step adds. Each is one atomic in every block."""
    return (long.report.atomics - short.report.atomics) / long.blocks


def weights_stay_on_chip():
    """A step of a recurrent cell loads no weight, and has at most one grid barrier."""
    sizes = [(128, 8), (128, 33), (256, 1), (256, 16), (1024, 1)]
    for cell, width, batch in [*((models.lstm, *size) for size in sizes), (models.gru, 256, 64)]:
        cases = [cell(batch, steps, width) for steps in (1, 2)]
        short, long = (run_case(case)[-1] for case in cases)
        weights = {x.nbytes + GUARD_BYTES for x in cases[0].weights.values()}
        assert not any(size in weights for size, _ in long.loaded - short.loaded)
        barriers = barriers_a_step(short, long)
        fmas = count(long, "fma") - count(short, "fma")
        load_opcodes = "ld.global", "ld.shared", "ld.v", "ld.f", "ld.u"
        loads = count(long, *load_opcodes) - count(short, *load_opcodes)
        print(f"  {cases[1].name}: {barriers:.0f} grid barriers, {fmas / loads:.1f} fma a load")
        assert barriers <= 1
        if batch >= 8:
            assert fmas >= 4 * loads


def tensor_cores():
    """Products of 16-bit floats run on tensor cores, in blocks and in a grid."""
    for width, batch in (32, 11), (256, 16):
        case = large.in_half(models.lstm(batch, 2, width))
        assert count(run_case(case, atol=1e-2)[-1], "mma")
    for only in "block of 8 rows", "grid":
        for dtype, transposed in ("float16", False), ("bfloat16", True):
            model, inputs, expected = half_product(dtype, transposed)
            assert count(run(model, inputs, expected, only)[-1], "mma")


def rows_on_lanes():
    """The warp schedule reduces by shuffles, and has no barrier."""
    cases = [large.linear_attention(1, 5, 1, 128, delta) for delta in (False, True)]
    for case in *cases, models.mamba(1, 11, 36):
        (launch,) = run_case(case, only="warp")
        assert count(launch, "shfl") and not count(launch, "bar")


def along_time():
    """A long scan takes several blocks, and three grid barriers in all."""
    for case in models.moving_average(3, 3000, 1), models.mamba(1, 1100, 4):
        (launch,) = run_case(case)
        assert launch.blocks > 1 and launch.report.atomics == 3 * launch.blocks


def tiles_and_sweeps():
    """Time tiles are coalesced and free of bank conflicts, and a stencil keeps memory busy."""
    (launch,) = run_case(models.moving_average(70, 100, 1), only="thread")
    assert launch.report.load.efficiency > 0.7 and launch.report.shared_load.max_ways == 1
    (launch,) = run_case(large.jacobi(512, 2), only="wide grid", multiprocessors=8)
    print(f"  Jacobi: {launch.report.bytes_in_flight:.0f} bytes in flight")
    assert launch.report.bytes_in_flight >= 64 and launch.report.store.bytes_per_access > 15
    run_case(models.fixed_point(20_000), multiprocessors=2)


def reductions():
    """Viterbi never stores its table of scores, and a decoder's ArgMax takes few barriers."""
    short, long = (run_case(large.viterbi(2, steps, 64))[0].report for steps in (1, 2))
    stored = (long.shared_store.requests - short.shared_store.requests) * 32 / 2
    assert stored < 64 * 64 / 4 and long.shared_load.ways <= 2
    short, long = (run_case(large.greedy(2, steps, 64, 20_000))[0] for steps in (1, 2))
    barriers = barriers_a_step(short, long)
    print(f"  greedy decoder: {barriers:.0f} grid barriers")
    assert barriers <= 4


def decoders():
    """Weights that cannot stay on chip are read once, in vectors, even in rows of odd length."""
    decoder = Decoder(1, heads=8, head=64, words=8193, groups=2, rotary=True, cross=True)
    model = decoder.model()
    (launch,) = run(model, decoder.feeds(1, 1, 1), rtol=1e-3, atol=1e-3)
    matrices = (x for x in decoder.weights.values() if x.nbytes >= 512 * 256 * 4)
    matrix_sizes = {x.nbytes + GUARD_BYTES for x in matrices}
    loaded = Counter()  # the bytes of those matrices, by the width of the load
    for (size, width), nbytes in launch.loaded.items():
        if size in matrix_sizes:
            loaded[width] += nbytes
    print(f"  {loaded[16] / decoder.matrix_bytes:.3f} of the weights' bytes come in 16-byte loads")
    assert decoder.matrix_bytes <= loaded[16] <= loaded.total() <= 1.02 * decoder.matrix_bytes
    decoder = Decoder(1, heads=2, head=32, words=70, rotary=True)
    run(decoder.model(), decoder.feeds(2, 2, 5), multiprocessors=3, rtol=1e-3, atol=1e-3)


def random_bodies():
    """Random bodies give ORT's results under every schedule that takes them."""
    ran = {name for seed in (100, 101, 104, 110) for name in check_every_schedule(seed, Lab(3))}
    assert ran >= {"thread", "warp", "block", "grid", "wide grid"}


CHECKS = [
    weights_stay_on_chip,
    tensor_cores,
    rows_on_lanes,
    along_time,
    tiles_and_sweeps,
    reductions,
    decoders,
    random_bodies,
]


def main(words):
    for check in CHECKS:
        if words and not any(word in check.__name__ for word in words):
            continue
        start = time.process_time()
        with np.errstate(all="ignore"):
            check()
        print(f"{check.__name__}: passed in {time.process_time() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
