"""The `explain` command, which says what each Loop and Scan of a model will do, and why.

It prints the report of a real session on this machine, and then what a GPU would do, which needs
no GPU. With `--stages` or `--source` it also prints the steps of compiling each fused loop.
"""

import re
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from .. import device, pipeline
from ..device.base import Limits
from ..fuse import loop, preview
from ..fuse.backend import Backend, Lowered, Offer, choose, offers
from ..fuse.backends import backend_for
from ..fuse.context import stored
from ..fuse.context.sizing import Sized, input_shapes
from ..fuse.cuda.backend import CudaBackend
from ..fuse.cuda.cards import limits_of
from ..fuse.ir.program import NotFusable
from ..fuse.ir.shapes import Values
from ..graph import ops
from ..session import InferenceSession
from ..tables import printable, table
from . import files
from .bench import made_up_inputs
from .output import busy, rewrites_table, show
from .run import open_session

_DEFAULT_ARCH = "sm_90"  # Where neither `--arch` nor this machine names a GPU.
_SUPPORTED_ARCH = r"sm_(7[5-9]|[89][0-9]|[1-9][0-9]{2})"


@dataclass(frozen=True)
class _Run:
    """A fused node, with the sizes of one run."""

    lowered: Lowered
    sizes: Values
    constants: set[int]
    """The positions of the inputs that are weights."""
    force: bool

    def on(self, gpu: CudaBackend) -> tuple[str, list[preview.LaunchShape]]:
        """Return the scope that a GPU would choose, and its launches. Raises `NotFusable`."""
        chosen = choose(gpu, self.lowered, self.sizes, self.constants, force=self.force)
        return chosen.scope, preview.launches(gpu, gpu.card, self.lowered, chosen, self.sizes)

    def stages(self, backend: Backend, args: Namespace) -> dict[str, str]:
        """Return the text of each stage of compiling that the flags ask for, by its name."""
        ranked = offers(backend, self.lowered, self.sizes, self.constants)
        best = ranked[0]
        texts = {}
        if args.stages:
            texts["lowered"] = str(self.lowered.program)
            texts["candidates"] = self._estimates_table(backend, ranked)
            if best.candidate:
                texts["schedule"] = f"{best.name}: {best.candidate}"
        if args.source and best.candidate:
            texts["source"] = "\n".join(kernel.text for kernel in best.candidate.kernels)
        return texts

    def _estimates_table(self, backend: Backend, ranked: list[Offer]) -> str:
        def row(name: str, seconds: float, refusal: str = "") -> tuple[str, str, str]:
            return name, "" if refusal else f"{1e6 * seconds:.3g}", refusal

        rows = [row(offer.name, offer.seconds, offer.refusal) for offer in ranked]
        unfused = backend.step_by_step(self.lowered, self.lowered.for_estimates(self.sizes))
        rows.append(row("step by step", unfused[0]))
        return table(("candidate", "estimated us a step", "why not"), rows)


@dataclass
class _Prediction:
    """What a GPU would do with a model. Each mapping is by the name of a loop's node."""

    decisions: dict[str, str] = field(default_factory=dict)
    launches: dict[str, list[preview.LaunchShape]] = field(default_factory=dict)
    stages: dict[str, dict[str, str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def _gpu_limits(args: Namespace) -> Limits:
    """Return the limits of the GPU that `--arch` names, or else of this machine's if it has one."""
    local = device.get("auto" if args.device == "cpu" else args.device)
    if args.arch is None:
        if isinstance(local, device.Gpu) and local.is_cuda:
            return local.limits
        return limits_of(_DEFAULT_ARCH)
    if not re.fullmatch(_SUPPORTED_ARCH, args.arch):
        raise ValueError(
            f"an architecture is written like 'sm_90', from sm_75 on, not {args.arch!r}"
        )
    return limits_of(args.arch)


def _run_of(node: ir.Node, sized: Sized | None, force: bool) -> _Run | None:
    """Return a run of a fused node with these shapes, or without any for a large batch.

    Return None if there are no shapes, and the declared ones are not enough to lower the loop.
    """
    parsed = loop.parse(stored.read_node(node, None).loop)
    constants = {k for k, x in enumerate(node.inputs) if x and ops.initializer(x) is not None}
    if sized:
        lowered, sizes = parsed.for_shapes(sized.shapes)
        return _Run(lowered, sizes, constants, force)
    declared = parsed.declared
    if not isinstance(declared, Lowered):
        return None
    return _Run(declared, declared.samples()[0], constants, force=True)


def _shapes(args: Namespace, session: InferenceSession, model: ir.Model) -> dict[str, Sized]:
    """Return the input shapes of each fused node, if `--inputs` or `--dim` gives the model's."""
    if args.inputs:
        return input_shapes(model, files.read_inputs(session, args.inputs))
    if args.dim:
        return input_shapes(model, made_up_inputs(session, args.dim, hollow=True))
    return {}


def _predict(
    args: Namespace, session: InferenceSession, gpu: CudaBackend, for_stages: Backend
) -> _Prediction:
    """Plan each loop for `gpu`. The stages that the flags ask for are those of `for_stages`."""
    staged = pipeline.for_provider(args.model, optimize=args.optimize, loops=args.loops)
    prediction = _Prediction({name: f"not fused: {why}" for name, why in staged.unfused.items()})
    shapes = _shapes(args, session, staged.model)
    for node in filter(stored.is_ours, staged.model.graph.all_nodes()):
        name = stored.name_of(node)
        sized = shapes.get(name)
        if (args.inputs or args.dim) and not (sized and sized.is_exact):
            note = f"Some sizes of {name!r} depend on the data; usual ones stand for them."
            prediction.notes.append(note)
        try:
            run = _run_of(node, sized, force=args.loops == "fused")
            if run is None:
                prediction.decisions[name] = "fused, its scope is chosen at the first run"
                continue
            if args.stages or args.source:
                prediction.stages[name] = run.stages(for_stages, args)
            scope, prediction.launches[name] = run.on(gpu)
            prediction.decisions[name] = f"fused, {scope} scope"
        except NotFusable as reason:
            prediction.decisions[name] = f"not fused: {reason}"
    return prediction


def _gpu_table(args: Namespace, prediction: _Prediction, arch: str) -> str:
    sizes = "these inputs" if args.inputs or args.dim else "a large batch"
    rows = []
    for name, decision in prediction.decisions.items():
        launches = prediction.launches.get(name, ())
        rows.append((name, decision, ", ".join(f"{x.blocks} x {x.threads}" for x in launches)))
    return table(("node", f"on {arch}, with {sizes}", "blocks x threads"), rows)


def _stage_paragraphs(args: Namespace, prediction: _Prediction) -> Iterator[str]:
    for name, texts in prediction.stages.items():
        for stage, text in texts.items():
            yield f"// {printable(name)}: {stage}\n{text}"
    if (args.stages or args.source) and not prediction.stages:
        yield "There is no kernel to print: no loop fuses with known input ranks."


def _as_json(launch: preview.LaunchShape) -> dict[str, Any]:
    return {"scope": launch.scope, "grid": [launch.blocks, 1, 1], "block": [launch.threads, 1, 1]}


def main(args: Namespace) -> int:
    gpu = CudaBackend(_gpu_limits(args))
    session = open_session(args, args.model)
    report = session.report()
    # The stages are those of the session's own device, unless `--arch` asks for a GPU's.
    for_stages: Backend = gpu
    if report.device == "cpu" and not args.arch:
        cpu = backend_for(device.get("cpu"))
        if not isinstance(cpu, str):  # Text says why this machine cannot compile for its CPU.
            for_stages = cpu
    with busy("Planning the kernels"):
        prediction = _predict(args, session, gpu, for_stages)

    rewrites = report.rewrites + report.repairs + report.skipped
    nodes = [(node.name, node.op_type, node.path, node.reason) for node in report.nodes]
    paragraphs = [
        f"Device: {report.device}, in {report.mode} mode ({report.device_reason})",
        table(("node", "op", "path", "reason"), nodes) if nodes else "There is no Loop or Scan.",
    ]
    if prediction.decisions:
        paragraphs.append(_gpu_table(args, prediction, gpu.card.arch))
    paragraphs += map(printable, prediction.notes)
    paragraphs.append(rewrites_table(rewrites))
    paragraphs += _stage_paragraphs(args, prediction)
    data = {
        "report": report,
        "on_gpu": prediction.decisions,
        "launches": {name: [*map(_as_json, xs)] for name, xs in prediction.launches.items()},
        "rewrites": rewrites,
        "kernels": prediction.stages,
    }
    show(args, data, "\n\n".join(paragraphs))
    return 0
