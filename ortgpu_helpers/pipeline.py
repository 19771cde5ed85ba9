"""Takes a user's model, and gives the one that ONNX Runtime (ORT) gets.

`load` reads it, and `transform` edits it in three steps. Rewrites make its loops faster. Fusion
wraps each loop that can be compiled in a node that only our provider runs. Repairs work round the
faults of ORT in the loops that remain.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnx_ir as ir

from .fuse import aot
from .fuse.backend import Backend
from .fuse.context import stored
from .fuse.context.switch import Switch, add_switches
from .fuse.context.unwrap import unwrap
from .fuse.context.wrap import wrap
from .fuse.cuda.backend import CudaBackend
from .graph import io, ops
from .graph.io import protos
from .graph.records import Rewrite
from .graph.repair import repair
from .graph.rewrite import rewrite, rewrite_unfused
from .ort.state import Mode

Model = io.Model
LOOPS = ("auto", "fused", "helpers")
# Marks a model that is rewritten and fused already. It holds why each other loop is not fused.
PREPARED_KEY = "ortgpu_helpers.prepared"


class UnfusedError(ValueError):
    """Every loop was to be fused, and one cannot be."""


@dataclass
class Staged:
    """A loaded model, with the records of the edits that it has had so far."""

    model: ir.Model
    folder: Path | None  # of the model's file
    has_loops: bool
    rewrites: list[Rewrite] = field(default_factory=list)
    repairs: list[Rewrite] = field(default_factory=list)
    unfused: dict[str, str] = field(default_factory=dict)  # why not, by node name
    switches: dict[str, Switch] = field(default_factory=dict)  # by the fused node's name


def load(
    model: Model | io.Source, folder: Path | None = None, extra: io.Given | None = None
) -> Staged:
    """Read a model, with the `extra` sizes and weights from a session's options.

    `folder` holds the side files of a compiled model that is given in memory.
    """
    source = model if isinstance(model, io.Source) else io.Source(model)
    loaded = io.load(source, given=extra)
    has_loops = any(ops.iterates(node) or stored.is_ours(node) for node in ops.nodes(loaded.graph))
    return Staged(loaded, source.path.parent if source.path else folder, has_loops)


def files_of(source: io.Source) -> set[Path]:
    """Return the model's own file, its files of external data, and its side files."""
    files = {source.path} if source.path else set()
    with suppress(OSError, io.ModelError):  # Loading will report a damaged model.
        files |= source.data_files()
        folder = source.path.parent if source.path else source.folder
        files |= {folder / name for name in _side_file_names(source.proto)}
    return files


def _side_file_names(proto: onnx.ModelProto) -> Iterator[str]:
    """Yield the files that hold a compiled model's contexts and its copy kernels."""
    for node in protos.nodes(proto):
        if node.op_type != "EPContext":
            continue
        attributes = {attribute.name: attribute for attribute in node.attribute}
        embed_mode, context = attributes.get("embed_mode"), attributes.get("ep_cache_context")
        if embed_mode is not None and context is not None and embed_mode.i == 0:
            yield os.fsdecode(context.s)
    for entry in proto.metadata_props:
        if entry.key == stored.KERNELS_KEY:
            scheme, _, name = os.fsdecode(entry.value).partition(":")
            if scheme == "file":
                yield name


def check_loops(loops: str) -> None:
    """Raise `ValueError` for a bad value of the argument `loops`."""
    if loops not in LOOPS:
        raise ValueError(f"loops must be 'auto', 'fused' or 'helpers', not {loops!r}")


def transform(
    staged: Staged,
    *,
    optimize: bool,
    loops: str,
    backend: Backend | str | None = None,
    switches: Mode | None = None,
    ort_runs: Callable[[bytes], bool] = lambda _: True,
    measures: bool = False,
) -> None:
    """Rewrite, fuse and repair the model in place, and note each edit in `staged`.

    Args:
        backend: judges which loops are worth fusing, by default as on an H100. If it is text,
            nothing is fused, and that is the reason.
        switches: the mode of the session that will run the model, or None for a model to be saved.
            In a session, a loop that some shapes leave unfused keeps both of its forms.
        ort_runs: tells whether ORT can run a stored loop. If not, it is fused whatever its speed.
        measures: says that the session will choose between those forms by measuring.
    """
    check_loops(loops)
    if not staged.has_loops:
        return
    model = staged.model
    why_unfused = backend if isinstance(backend, str) else ""
    if loops == "helpers":
        why_unfused = "loops='helpers' was asked for"
    prepared = model.metadata_props.get(PREPARED_KEY)
    if why_unfused:
        unwrap(model, staged.folder)
    if optimize and prepared is None:
        staged.rewrites = rewrite(model)
    if why_unfused:
        names = (node.name or "" for node in model.graph.all_nodes() if ops.is_loop(node))
        staged.unfused = dict.fromkeys(names, why_unfused)
    elif prepared is None or loops == "fused":
        judge = backend if isinstance(backend, Backend) else CudaBackend(aot.limits_of("sm_90"))
        verdicts = wrap(model, loops == "fused", judge, ort_runs, remember=measures)
        staged.unfused = {v.name: v.reason for v in verdicts if not v.fused}
    else:
        staged.unfused = _read_reasons(prepared)
    if loops == "fused" and staged.unfused:
        reasons = "; ".join(f"{name!r}: {why}" for name, why in staged.unfused.items())
        raise UnfusedError(f"loops='fused' was asked for, but not every loop can be: {reasons}")
    if switches and loops == "auto" and isinstance(backend, Backend):
        how = {"on_gpu": switches != "host", "standalone": switches == "standalone"}
        staged.switches = add_switches(
            model, staged.folder, backend, ort_runs, measures=measures, **how
        )
    if optimize and prepared is None:
        staged.rewrites += rewrite_unfused(model)
    staged.repairs = repair(model)


def _read_reasons(text: str) -> dict[str, str]:
    """Return why each loop of a prepared model is not fused, from its metadata."""
    try:
        return {str(name): str(why) for name, why in json.loads(text).items()}
    except (ValueError, AttributeError):
        raise io.ModelError(f"The model's metadata {PREPARED_KEY!r} is damaged.") from None


def plain(model: Model | io.Source) -> Staged:
    """Return the model rewritten and repaired, with no node of ours."""
    staged = load(model)
    transform(staged, optimize=True, loops="helpers")
    if not staged.has_loops:
        staged.repairs = repair(staged.model)
    for key in PREPARED_KEY, stored.KERNELS_KEY:
        staged.model.metadata_props.pop(key, None)
    return staged


def for_provider(model: Model | io.Source, *, optimize: bool = True, loops: str = "auto") -> Staged:
    """Return the model with its loops fused, and with no need of the source's side files."""
    staged = load(model)
    transform(staged, optimize=optimize, loops=loops)
    if not staged.has_loops:  # A custom op may need a repair too.
        staged.repairs = repair(staged.model)
    # Side files belong to the source, and the result may be saved anywhere.
    for node in filter(stored.is_ours, staged.model.graph.all_nodes()):
        context = stored.read_node(node, staged.folder)
        stored.set_attributes(node, stored.store(stored.name_of(node), context, None))
    staged.model.metadata_props.pop(stored.KERNELS_KEY, None)
    if staged.has_loops:
        staged.model.metadata_props[PREPARED_KEY] = json.dumps(staged.unfused)
    return staged


def optimize(model: Model) -> onnx.ModelProto:
    """Return the model with its loops rewritten, as plain ONNX that any runtime loads."""
    return io.to_proto(plain(model).model)


def prepare(model: Model) -> onnx.ModelProto:
    """Return the model rewritten, with its loops wrapped for fusion. Only our provider runs it."""
    return io.to_proto(for_provider(model).model)
