"""Takes a `Recipe`, and gives a `Loading`: the model that ONNX Runtime (ORT) is to load.

A `Recipe` holds the arguments of a session. `outline` takes a quick look at its model, to see
whether there is work for us. If so, `edited` rewrites, fuses and repairs the model. If not,
`untouched` passes it on as it was given.
"""

import gc
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from .. import options, pipeline
from ..builtin_ops import BUILT_IN
from ..device import signals
from ..fuse import aot
from ..fuse.backends import backend_for
from ..fuse.context import stored
from ..fuse.context.unwrap import plain_model
from ..graph import io, ops
from ..graph.io import given, outermost, protos
from ..graph.io.source import MAX_MODEL_BYTES
from ..graph.records import Rewrite
from ..graph.repair import repair
from ..ort import loader, tuning
from ..ort.custom import CustomOp
from ..ort.fallback import FallbackSession
from ..ort.state import Branch, PlainModel, State, Target
from . import probes

_CONTEXT_PATH = "ep.context_file_path"
_DISABLED_OPTIMIZERS = "optimization.disable_specified_optimizers"
# Past this many nodes, ORT would run out of memory while it inlines a model's functions.
_MAX_NODES_FOR_ORT = 20 * protos.MAX_NODES
# A graph of this size, without its weights, leaves enough garbage to be worth a full collection.
_MIN_COLLECTED_BYTES = 2**24


def _folder_serves_paths() -> bool:
    """Return whether ORT heeds the entry for the weights' folder if the model is a path too."""
    return loader.version_of(loader.runtime().__version__) >= (1, 28)


class NotForOrt(io.ModelError):
    """The model must not reach ORT even untouched, as ORT could crash or never return."""


@dataclass(frozen=True)
class Recipe:
    """The arguments of a session, from which it can be opened any number of times."""

    model: Path | bytes
    settings: Any  # its SessionOptions, or None
    keywords: Mapping[str, Any]  # for ORT's session
    device: str
    loops: str
    optimize: bool
    ops: tuple[CustomOp, ...]
    tries_loops: bool = False  # Before a loop is left to ORT, see whether ORT can open it alone.

    def entry(self, key: str) -> str:
        """Return a config entry of the options, or "" if it is not set."""
        return options.entry(self.settings, key)

    @property
    def folder(self) -> Path | None:
        """The folder of a compiled model's side files, if it is known."""
        path = self.model if isinstance(self.model, Path) else self.entry(_CONTEXT_PATH)
        return Path(path).parent if path else None

    @property
    def saves(self) -> bool:
        """Whether the options have ORT save the optimized model."""
        return bool(self.settings and self.settings.optimized_model_filepath)

    @property
    def passes_over_providers(self) -> bool:
        """Whether a listed provider that cannot start is left out, and is not an error."""
        return int(self.keywords.get("enable_fallback", 1)) == 1

    @property
    def folds_constants(self) -> bool:
        """Whether ORT is sure to work out constant nodes once, as it loads the model."""
        level = int(self.settings.graph_optimization_level) if self.settings else 1
        disabled = self.keywords.get("disabled_optimizers") or self.entry(_DISABLED_OPTIMIZERS)
        return level > 0 and not disabled

    @property
    def reads_config(self) -> bool:
        """Whether ORT may replace the options, and our additions, by those in the model."""
        default = os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1"
        return int(self.keywords.get("read_config_from_model", default)) == 1

    def source(self) -> io.Source:
        """Return the model, with its external data where ORT would look for it."""
        folder = self.entry(io.FOLDER_ENTRY)
        if isinstance(self.model, bytes):
            return io.Source(self.model, folder or self.folder)
        return io.Source(self.model, folder if _folder_serves_paths() else None)

    def given(self, source: io.Source) -> io.Given:
        """Return the sizes and weights that the options give the model."""
        if self.settings is None:
            return io.Given()
        return probes.given_for(source, self.settings, self.keywords.get("disabled_optimizers"))

    def context_path(self) -> str:
        """Return where the options have ORT save a compiled model, or "" if they do not."""
        if self.entry("ep.context_enable") != "1":
            return ""
        stem = self.model.with_suffix("") if isinstance(self.model, Path) else None
        return self.entry(_CONTEXT_PATH) or (f"{stem}_ctx.onnx" if stem else "")

    def outputs(self) -> Iterator[Path]:
        """Yield the files that the options have ORT write."""
        optimized = self.settings.optimized_model_filepath if self.settings else ""
        for path, kind in (optimized, "session.optimized"), (self.context_path(), "ep.context"):
            if path:
                yield Path(path)
                if name := self.entry(f"{kind}_model_external_initializers_file_name"):
                    yield Path(path).parent / name


@dataclass(frozen=True)
class Outline:
    """What a first look at a model tells."""

    ops: tuple[CustomOp, ...] = ()  # the custom ops of ours that it uses
    foreign_ops: bool = True  # It may use another library's custom ops.
    loops: list[tuple[str, str]] = field(default_factory=list)  # each one's name and operator
    stored: bool = False  # It has loops that only our provider runs.
    ort_format_needs_us: bool = False  # It is in ORT's format, and has work for our provider.

    @property
    def is_ours(self) -> bool:
        """Whether the model has any work for us."""
        return bool(self.ops or self.loops or self.stored)


def outline(recipe: Recipe) -> Outline:
    """Take a first look at the model. One with no work for us is not even parsed."""
    with recipe.source() as source:
        if outputs := list(recipe.outputs()):
            io.refuse_overwrite(outputs, pipeline.files_of(source))
        wanted = [*ops.ITERATING, "EPContext", *(op.name for op in recipe.ops)]
        built_in = source.may_import(BUILT_IN[0].domain)
        if source.is_ort_format:
            return Outline(recipe.ops, ort_format_needs_us=built_in or source.may_use(wanted))
        if source.has_functions:
            parsed = source.proto
            try:
                protos.check_limits(parsed, _MAX_NODES_FOR_ORT, _MAX_NODES_FOR_ORT)
            except io.ModelError as error:
                raise NotForOrt(*error.args) from None
        if not built_in and not source.may_use(wanted):
            return Outline()
        nodes = list(protos.nodes(source.proto))
        return Outline(
            *options.ops_for(source.proto, recipe.ops),
            [(str(node.name), node.op_type) for node in nodes if node.op_type in ops.ITERATING],
            any(map(_is_stored_loop, nodes)),
        )


def _is_stored_loop(node: onnx.NodeProto) -> bool:
    """Return whether this is an EPContext node that we made."""
    if node.op_type != "EPContext":
        return False
    return any(a.name == "source" and a.s == stored.SOURCE.encode() for a in node.attribute)


@dataclass
class Loading:
    """The model for ORT, what its session needs, and the records of our edits for the report."""

    model: str | bytes
    entries: dict[str, str] = field(default_factory=dict)  # config entries to add to the options
    with_us: bool = False  # Our provider is in the session.
    claims: bool = True  # Our provider may take nodes.
    rewrites: list[Rewrite] = field(default_factory=list)
    repairs: list[Rewrite] = field(default_factory=list)
    unfused: dict[str, str] = field(default_factory=dict)  # why not, by node name
    switches: dict[str, Branch] = field(default_factory=dict)
    measures: bool = False  # Its fused nodes choose their way by measuring.
    plain_models: dict[str, PlainModel] = field(default_factory=dict)  # by the fused node's name


def untouched(recipe: Recipe, model_outline: Outline) -> Loading:
    """Return the model as it was given."""
    model = recipe.model if isinstance(recipe.model, bytes) else str(recipe.model)
    return Loading(model, with_us=bool(model_outline.ops) or model_outline.ort_format_needs_us)


def is_huge(recipe: Recipe) -> bool:
    """Return whether the model is past protobuf's limit, so that ORT cannot read it as it is."""
    return isinstance(recipe.model, bytes) and len(recipe.model) > MAX_MODEL_BYTES


@contextmanager
def edited(
    recipe: Recipe, model_outline: Outline, target: Target, *, saved: bool
) -> Iterator[Loading]:
    """Yield the model with our edits. Its session must be made inside the block.

    With `saved`, it is a model that ORT can save: unfused, and with its weights where they were.
    """
    with ExitStack() as stack:
        with recipe.source() as source, _without_collections():
            plan = _edit(recipe, model_outline, target, saved, source, stack)
            garbage = source.parsed_bytes
        if garbage > _MIN_COLLECTED_BYTES:
            gc.collect()  # A graph is full of cycles, and ORT's own peak comes next.
        yield plan


@contextmanager
def _without_collections() -> Iterator[None]:
    """Pause the garbage collector, which would take nearly half of the time and free little."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _edit(
    recipe: Recipe,
    model_outline: Outline,
    target: Target,
    saved: bool,
    source: io.Source,
    stack: ExitStack,
) -> Loading:
    """Load and edit the model. `stack` keeps any temporary file until ORT has read it."""
    from_options = recipe.given(source)
    staged = signals.interruptible(partial(pipeline.load, source, recipe.folder, from_options))
    model = staged.model
    if target.gpu:
        kernels = stored.read_kernels(model, staged.folder)
        target.gpu.preload(aot.matching(kernels, target.gpu.limits.arch))
    measures = (
        not saved
        and _allows_switches(recipe)
        and tuning.measures(target.device, recipe.loops, recipe.settings)
    )
    transform = partial(
        pipeline.transform,
        staged,
        optimize=recipe.optimize,
        loops="helpers" if saved else recipe.loops,
        backend=backend_for(
            target.device, standalone=target.mode == "standalone", measures=measures
        ),
        switches=target.mode if _allows_switches(recipe) else None,
        ort_runs=lambda loop: (
            not recipe.tries_loops or FallbackSession(loop, target, State()).is_possible
        ),
        measures=measures,
    )
    signals.interruptible(transform)
    plain_models = {}
    if measures and not from_options.holds_external:
        plain_models = _plain_models(recipe, staged, target, stack)
    given.release(model, from_options)
    if target.gpu and not saved and not staged.has_loops:  # A custom op may need a repair too.
        staged.repairs = repair(model)
    if not (staged.has_loops or staged.repairs or is_huge(recipe)):
        return untouched(recipe, model_outline)

    as_given = saved or from_options.holds_external or recipe.reads_config
    if recipe.folds_constants and not as_given:
        outermost.restore_embedded(model)
    for_ort = stack.enter_context(
        io.for_ort(model, as_given=as_given, folder_serves_paths=_folder_serves_paths())
    )
    return Loading(
        for_ort.data,
        _entries(recipe, for_ort),
        with_us=True,
        claims=bool(model_outline.ops) or any(map(_may_be_claimed, model.graph.all_nodes())),
        rewrites=staged.rewrites,
        repairs=staged.repairs,
        unfused=staged.unfused,
        measures=measures,
        plain_models=plain_models,
        switches={
            name: Branch(switch.sources, switch.choice.name or "", switch.loops())
            for name, switch in staged.switches.items()
        },
    )


def _plain_models(
    recipe: Recipe, staged: pipeline.Staged, target: Target, stack: ExitStack
) -> dict[str, PlainModel]:
    """Return, by name, the plain form of each fused node whose first run is likely to need it.

    Such a node has no switch, so it needs a second session, which a run should not wait for.
    """
    plain_models = {}
    threads = recipe.settings.intra_op_num_threads if recipe.settings else 0
    nodes = list(filter(stored.is_ours, staged.model.graph.all_nodes()))
    name_counts = Counter(map(stored.name_of, nodes))
    for node in nodes:
        name, context = stored.name_of(node), stored.read_node(node, staged.folder)
        if name in staged.switches or name_counts[name] > 1 or context.force:
            continue
        if tuning.verdict_store(context.loop, target.device, threads).kernels_always_won():
            continue
        tensors = (None if value is None else ops.fixed_tensor(value) for value in node.inputs)
        weights = {k: tensor for k, tensor in enumerate(tensors) if tensor is not None}
        if target.mode == "guest":  # Both sessions read the one copy on the GPU.
            weights = {}
        model = plain_model(context.loop, weights, recipe.optimize)
        model.meta.update(staged.model.meta)  # It says where the weights' bytes are.
        for_ort = io.for_ort(model, folder_serves_paths=_folder_serves_paths())
        plain_models[name] = PlainModel(stack.enter_context(for_ort), frozenset(weights))
    return plain_models


def _entries(recipe: Recipe, for_ort: io.OrtModel) -> dict[str, str]:
    """Return the config entries that make up for ORT not knowing the model's own path."""
    entries = dict(for_ort.config)
    if entries and recipe.reads_config:
        raise io.ModelError("With read_config_from_model, only the file leads to external weights.")
    callers_folder = recipe.entry(io.FOLDER_ENTRY)
    if callers_folder and str(Path(callers_folder).resolve()) == entries.get(io.FOLDER_ENTRY):
        del entries[io.FOLDER_ENTRY]  # ORT logs a warning for an entry that is set twice.
    if path := recipe.context_path():
        entries[_CONTEXT_PATH] = path
    return entries


def _allows_switches(recipe: Recipe) -> bool:
    """Return whether a fused loop may keep its plain form beside it, for shapes that it refuses.

    The stored format has no place for that. And a plain loop needs the CPU, if only for its sizes.
    """
    return "1" not in (recipe.entry("ep.context_enable"), recipe.entry(options.NO_CPU_ENTRY))


def _may_be_claimed(node: ir.Node) -> bool:
    """Return whether a node is a fused loop, or a plain one that our provider may take."""
    if stored.is_ours(node):
        return True
    if not ops.is_loop(node):
        return False
    body_inputs = [value for graph in ops.subgraphs(node) for value in graph.inputs]
    values = [*ops.reads(node), *node.outputs, *body_inputs]
    return not any(isinstance(value.type, ir.SequenceType | ir.OptionalType) for value in values)
