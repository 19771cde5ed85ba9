"""Which path each model of a corpus takes, and the same models compiled: check_corpus.py CORPUS OUT

OUT gets each model compiled twice, beside its data sets, for `ortgpu-helpers check`.
"""

import shutil
import sys
from pathlib import Path
from unittest import mock

import onnx

import ortgpu_helpers as oh
from bench.rewrites.cases import Case, from_folder
from ortgpu_helpers import device
from ortgpu_helpers.device import nvrtc
from ortgpu_helpers.device.base import source_key
from ortgpu_helpers.fuse import aot, preview
from ortgpu_helpers.fuse.context import stored
from ortgpu_helpers.fuse.cuda.backend import CudaBackend
from ortgpu_helpers.graph import io

# Words of a model's name.
SCOPES = {
    "thread": "ema gae lru gated rk4 mamba kalman knn",
    "block": "lstm gru keras birnn viterbi heat spiking",
    "grid": "newton sinkhorn greedy rollout nms",
}
AS_EXPORTED = {"concat_output": "keras spiking lru heat rollout", "transpose": "birnn gated"}
REWRITTEN = {"concat_output": "lstm mamba viterbi kalman ema gae greedy", "transpose": "gru knn"}
ARCH = "sm_90"


def listed(case: Case, table: dict[str, str]) -> list[str]:
    return [key for key, words in table.items() if {*words.split()} & {*case.name.split("_")}]


def check_slots(case: Case) -> None:
    for optimize, table in (False, AS_EXPORTED), (True, REWRITTEN):
        for where in "cpu", "emulator":
            for slot in listed(case, table):
                options = {"device": where, "loops": "helpers", "optimize": optimize}
                session = oh.InferenceSession(case.model, **options)
                session.run(None, case.samples[0])
                assert session.report().counts[slot], (slot, options)


def check_compiled(case: Case, path: Path) -> None:
    """The stored code is a fresh compile's, and covers every kernel that a run loads."""
    limits, emulator = aot.limits_of(ARCH), device.get("emulator")
    nodes = filter(stored.is_ours, io.load(path).graph.all_nodes())
    contexts = [stored.read_node(node, path.parent) for node in nodes]
    kernels = [preview.kernels(context.loop, CudaBackend(limits)) for context in contexts]
    assert [kernels[0][0].scope] == listed(case, SCOPES)
    for context, previews in zip(contexts, kernels, strict=True):
        assert context.binaries[ARCH] == {
            source_key(p.text, p.options): nvrtc.compile(p.text, p.options, ARCH) for p in previews
        }
    with mock.patch.object(emulator, "load", wraps=emulator.load) as load:
        session = oh.InferenceSession(path, device="emulator")
        for feeds in case.samples:
            session.run(None, feeds)
            few = "warp" if "mamba" in case.name else kernels[0][0].scope
            assert session.report().nodes[0].scope == few
    expected = {
        p.text for c in contexts for p in preview.kernels(c.loop, CudaBackend(emulator.limits))
    }
    assert load.called and {call.args[0] for call in load.call_args_list} <= expected


def main(corpus: Path, out: Path) -> None:
    for case in from_folder(corpus):
        print(case.name, flush=True)
        onnx.checker.check_model(oh.optimize(case.model))
        check_slots(case)
        for embed in True, False:
            folder = out / f"{case.name}-{'embedded' if embed else 'beside'}"
            shutil.copytree(corpus / case.name, folder, ignore=shutil.ignore_patterns("*.onnx"))
            folder.chmod(0o755)
            oh.compile_model(case.model, folder / "model.onnx", arch=ARCH, embed=embed)
            check_compiled(case, folder / "model.onnx")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
