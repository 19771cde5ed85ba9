"""`explain`: what each Loop and Scan will do, and why."""

from argparse import Namespace

from .. import device, pipeline
from ..fuse import aot, preview
from ..fuse.context import stored
from ..fuse.cuda.variants import CudaBackend
from ..tables import printable, table
from .output import busy, rewrites_table, show
from .run import open_session


def main(args: Namespace) -> int:
    report = open_session(args, args.model).report()
    here = device.get(report.device)
    limits = here.limits if isinstance(here, device.Gpu) else aot.limits_of("sm_90")
    with busy("Planning the kernels"):
        staged = pipeline.for_provider(args.model, optimize=args.optimize, loops=args.loops)
        kernels = {
            stored.name_of(node): preview.candidates(
                stored.read_node(node, None).loop, CudaBackend(limits)
            )
            for node in filter(stored.is_ours, staged.model.graph.all_nodes())
        }
    on_gpu = {name: f"not fused: {why}" for name, why in staged.unfused.items()}
    for name, previews in kernels.items():
        scope = f"{previews[0].scope} scope" if previews else "its scope is chosen at the first run"
        on_gpu[name] = f"fused, {scope}"
    rewrites = report.rewrites + report.repairs + report.skipped
    nodes = [(node.name, node.op_type, node.path, node.reason) for node in report.nodes]
    parts = [
        f"Device: {report.device}, in {report.mode} mode ({report.device_reason})",
        table(("node", "op", "path", "reason"), nodes) if nodes else "There is no Loop or Scan.",
        *([table(("node", "on a GPU, with a large batch"), list(on_gpu.items()))] * bool(on_gpu)),
        rewrites_table(rewrites),
    ]
    shown = ["lowered", "schedule"] * args.stages + ["source"] * args.source
    stages = {
        name: {
            stage: previews[0].kernels[-1].text if stage == "source" else str(previews[0])
            for stage in shown
        }
        for name, previews in kernels.items()
        if previews and shown
    }
    for name, texts in stages.items():
        parts += [f"// {printable(name)}: {stage}\n{text}" for stage, text in texts.items()]
    if shown and not stages:
        parts.append("There is no kernel to print: no loop fuses with known input ranks.")
    data = {"report": report, "on_gpu": on_gpu, "rewrites": rewrites, "kernels": stages}
    show(args, data, "\n\n".join(parts))
    return 0
