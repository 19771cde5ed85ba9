"""`explain`: what each Loop and Scan will do, and why."""

import re
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from .. import device, pipeline
from ..device.base import Limits
from ..fuse import loop, preview
from ..fuse.backend import Backend, Lowered, choose, offers
from ..fuse.backends import backend_for
from ..fuse.context import stored
from ..fuse.context.sizing import Sized, input_shapes
from ..fuse.cuda.cards import limits_of
from ..fuse.cuda.variants import CudaBackend
from ..fuse.ir.program import NotFusable
from ..fuse.ir.shapes import Values
from ..graph import ops
from ..tables import printable, table
from . import files
from .bench import made_up_inputs
from .output import busy, rewrites_table, show
from .run import open_session


@dataclass(frozen=True)
class _Run:
    """A fused node, with the sizes of one run."""

    lowered: Lowered
    sizes: Values
    constants: set[int]
    force: bool

    def on(self, gpu: CudaBackend) -> tuple[str, list[dict[str, Any]]]:
        chosen = choose(gpu, self.lowered, self.sizes, self.constants, force=self.force)
        found = preview.launches(gpu, gpu.card, self.lowered, chosen, self.sizes)
        listed = [
            {"scope": s, "grid": [n, 1, 1], "block": [threads, 1, 1]} for s, n, threads in found
        ]
        return f"fused, {chosen.scope} scope", listed

    def stages(self, backend: Backend, wanted: list[str]) -> dict[str, str]:
        lowered, found = self.lowered, offers(backend, self.lowered, self.sizes, self.constants)
        seconds = [(x.name, x.seconds, x.refusal) for x in found]
        seconds.append(
            (
                "step by step",
                backend.step_by_step(lowered, lowered.for_estimates(self.sizes))[0],
                "",
            )
        )
        rows = [(name, "" if why else f"{1e6 * x:.3g}", why) for name, x, why in seconds]
        texts = {
            "lowered": str(lowered.program),
            "candidates": table(("candidate", "estimated us a step", "why not"), rows),
        }
        if best := found[0].candidate:
            texts["schedule"] = f"{found[0].name}: {best}"
            texts["source"] = "\n".join(k.text for k in best.kernels) if "source" in wanted else ""
        return {stage: texts[stage] for stage in wanted if stage in texts}


def _limits(arch: str | None, here: device.Device) -> Limits:
    if arch is None:
        return here.limits if isinstance(here, device.Gpu) and here.is_cuda else limits_of("sm_90")
    if not re.fullmatch(r"sm_(7[5-9]|[89][0-9]|[1-9][0-9]{2})", arch):
        raise ValueError(f"an architecture is written like 'sm_90', from sm_75 on, not {arch!r}")
    return limits_of(arch)


def _run_of(node: Any, sized: Sized | None, force: bool) -> _Run | None:
    """Without shapes, for a large batch."""
    parsed = loop.parse(stored.read_node(node, None).loop)
    constants = {k for k, x in enumerate(node.inputs) if ops.initializer(x) is not None}
    if sized:
        return _Run(*parsed.for_shapes(sized.shapes), constants, force)
    if not isinstance(lowered := parsed.declared, Lowered):
        return None
    return _Run(lowered, lowered.samples()[0], constants, True)


def main(args: Namespace) -> int:
    gpu = CudaBackend(
        _limits(args.arch, device.get("auto" if args.device == "cpu" else args.device))
    )
    session = open_session(args, args.model)
    report, exact = session.report(), bool(args.inputs or args.dim)
    own = gpu if args.arch or report.device != "cpu" else backend_for(device.get("cpu"))
    shown = ["lowered", "candidates", "schedule"] * args.stages + ["source"] * args.source
    launches, stages, notes = {}, {}, []
    with busy("Planning the kernels"):
        staged = pipeline.for_provider(args.model, optimize=args.optimize, loops=args.loops)
        on_gpu = {name: f"not fused: {why}" for name, why in staged.unfused.items()}
        shapes = {}
        if args.inputs:
            shapes = input_shapes(staged.model, files.read_inputs(session, args.inputs))
        elif args.dim:
            shapes = input_shapes(staged.model, made_up_inputs(session, args.dim, hollow=True))
        for node in filter(stored.is_ours, staged.model.graph.all_nodes()):
            sized = shapes.get(name := stored.name_of(node))
            on_gpu[name] = "fused, its scope is chosen at the first run"
            if exact and not (sized and sized.sure):
                notes.append(
                    f"Some sizes of {name!r} depend on the data; usual ones stand for them."
                )
            try:
                if run := _run_of(node, sized, args.loops == "fused"):
                    if shown:
                        stages[name] = run.stages(gpu if isinstance(own, str) else own, shown)
                    on_gpu[name], launches[name] = run.on(gpu)
            except NotFusable as why:
                on_gpu[name] = f"not fused: {why}"
    rewrites = report.rewrites + report.repairs + report.skipped
    nodes = [(node.name, node.op_type, node.path, node.reason) for node in report.nodes]
    where = f"on {gpu.card.arch}, with {'these inputs' if exact else 'a large batch'}"
    decisions = [
        (name, said, ", ".join(f"{x['grid'][0]} x {x['block'][0]}" for x in launches.get(name, ())))
        for name, said in on_gpu.items()
    ]
    parts = [
        f"Device: {report.device}, in {report.mode} mode ({report.device_reason})",
        table(("node", "op", "path", "reason"), nodes) if nodes else "There is no Loop or Scan.",
        *([table(("node", where, "blocks x threads"), decisions)] * bool(on_gpu)),
        *map(printable, notes),
        rewrites_table(rewrites),
    ]
    for name, texts in stages.items():
        parts += [f"// {printable(name)}: {stage}\n{text}" for stage, text in texts.items()]
    if shown and not stages:
        parts.append("There is no kernel to print: no loop fuses with known input ranks.")
    data = {"report": report, "on_gpu": on_gpu, "launches": launches}
    show(args, data | {"rewrites": rewrites, "kernels": stages}, "\n\n".join(parts))
    return 0
