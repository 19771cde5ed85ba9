"""`run`: takes a model and inputs from files, prints the report, and saves the outputs."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import device, pipeline, plugin
from ..graph import io
from ..session import InferenceSession
from ..session.report import Report
from ..tables import table
from . import files
from .compare import NO_TF32
from .output import busy, show


def open_session(args: Namespace, model: Path, *, exact: bool = False) -> InferenceSession:
    """Open a model as the command's flags say.

    With `exact`, the CUDA provider keeps float32's precision, for results that are checked.
    """
    with busy(f"Loading {model}"):
        guest = exact and plugin.choose_target(args.device)[0].mode == "guest"
        return InferenceSession(
            model,
            providers=[(plugin.CUDA_PROVIDER, NO_TF32)] if guest else None,
            device=args.device,
            loops=args.loops,
            optimize=args.optimize,
        )


def run_settled(session: InferenceSession, feeds: Mapping[str, Any]) -> Any:
    """Return the outputs of the way that the session settles on for these inputs."""
    outputs = session.run(None, feeds)
    if any(node.pending for node in session.report().nodes):
        session.warm_up(feeds)
        outputs = session.run(None, feeds)
    return outputs


def stock_provider(report: Report) -> tuple[str, dict[str, str]]:
    """Return the provider, and its options, on which stock ONNX Runtime is a fair rival."""
    gpu = device.get(report.device)
    if report.mode == "guest" and isinstance(gpu, device.Gpu):
        return plugin.CUDA_PROVIDER, {"device_id": str(gpu.index)}
    return plugin.CPU_PROVIDER, {}


def main(args: Namespace) -> int:
    if args.output:
        files.check_writable(args.output)
        with io.Source(args.model) as source:
            read = pipeline.files_of(source) | files.touched_by(args.inputs)
        io.refuse_overwrite([args.output], read)
    session = open_session(args, args.model)
    feeds = files.read_inputs(session, args.inputs)
    with busy("Running"):
        results = session.run(None, feeds)
    arrays = {}
    for meta, result in zip(session.get_outputs(), results, strict=True):
        arrays.update(files.flatten(meta.name, result))
    if args.output:
        files.write_npz(args.output, arrays)
    header, report = ("output", "type", "shape"), session.report()
    rows = [(name, str(array.dtype), array.shape) for name, array in arrays.items()]
    saved = f"Saved to {args.output}" if args.output else "Not saved: pass --output OUT.npz."
    outputs = [dict(zip(header, row, strict=True)) for row in rows]
    show(
        args,
        {"outputs": outputs, "report": report},
        f"{report}\n\n{table(header, rows)}\n\n{saved}",
    )
    return 0
