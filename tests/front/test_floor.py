"""The loops and the verdicts of `bench.floor`."""

import numpy as np
import onnxruntime
import pytest

from bench.floor import __main__ as floor
from bench.floor import parts
from bench.floor.loops import LOOPS


@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.name)
def test_a_loop_runs_on_stock_and_its_check_can_fail(loop):
    case, options = loop.build(True), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        case.model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    assert {"Loop", "Scan"} & {node.op_type for node in case.model.graph.node}
    for sizes in case.sizes, *case.random_sizes(3):
        outputs = session.run(None, case.feeds_for(sizes))
        assert all(x.size and np.isfinite(x).all() for x in outputs)
        assert case.agrees(outputs, outputs)
        spoilt = [-x - 1 if x.dtype.kind == "f" else ~x for x in outputs]
        assert not case.agrees(spoilt, outputs)


def test_names_are_distinct_and_cold_loops_have_free_sizes():
    assert len({loop.name for loop in LOOPS}) == len(LOOPS)
    assert all(loop.build(True).sizes for loop in LOOPS if "cold" in loop.parts)


@pytest.mark.parametrize(
    ("stock", "ours", "flags", "status", "verdict"),
    [
        (1.0, 1.05, [], 0, "met"),
        (1.0, 1.06, [], 1, "MISSED"),
        (10e-6, 19e-6, [], 0, "met"),
        (10e-6, 21e-6, [], 1, "MISSED"),
        (1.0, 2.0, ["--quick"], 0, "MISSED"),
    ],
)
def test_a_missed_target_sets_the_status(stock, ours, flags, status, verdict, monkeypatch, capsys):
    monkeypatch.setattr(parts, "_least_seconds", lambda runs, quick: [stock, ours])
    assert floor.main(["settled", "one tiny step", *flags]) == status
    assert f"| {stock / ours:.2f} | {verdict} |" in capsys.readouterr().out
