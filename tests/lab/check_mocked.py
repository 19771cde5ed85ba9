"""A corpus's kernels as real PTX, through real CuPy: check_mocked.py CORPUS

The mock driver faults on a stray access or a race.
"""

import sys
from pathlib import Path

import onnxruntime
import standin

import ortgpu_helpers as oh
from bench.rewrites.cases import from_folder
from ortgpu_helpers.cli.compare import difference

CPU = ["CPUExecutionProvider"]  # The CUDA provider's own kernels do nothing here.
STEPS, BATCH = 32, 32
MIN_EFFICIENCY = 0.7

onnxruntime.set_default_logger_severity(3)
standin.launch_options["max_steps"] = 10**8
for case in from_folder(Path(sys.argv[1])):
    feeds = case.resized(STEPS, BATCH) or case.samples[0]
    standin.launches.clear()
    session = oh.InferenceSession(case.model, providers=CPU, device="cuda", loops="fused")
    found = session.run(None, feeds)
    wanted = onnxruntime.InferenceSession(case.model, providers=CPU).run(None, feeds)
    problem = difference([x.name for x in session.get_outputs()], found, wanted, None, None)
    assert not problem, f"{case.name}: {problem}"
    assert standin.launches
    for launch in standin.launches:
        report = launch.report
        read, written = report.load.block_efficiency, report.store.block_efficiency
        print(f"{case.name}: {read:.2f} of each sector read is used, {written:.2f} of each written")
        assert not report.local_bytes
        if session.report().nodes[0].scope == "grid":  # Its single values fill no sector.
            continue
        assert written >= MIN_EFFICIENCY
        # Viterbi's backtrace follows pointers, so it needs one item of each sector.
        backtrace = "viterbi" in case.name and launch is standin.launches[-1]
        assert read >= MIN_EFFICIENCY or backtrace
