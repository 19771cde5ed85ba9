"""What ONNX Runtime is to load for a session: the model with our edits, or as it was given."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from .. import options, pipeline
from ..builtin_ops import BUILT_IN
from ..device import signals
from ..fuse import aot
from ..fuse.backends import backend_for
from ..fuse.context import stored
from ..graph import io, ops
from ..graph.io import given, outermost, protos, weights
from ..graph.io.source import MOST_BYTES
from ..graph.records import Rewrite
from ..graph.repair import repair
from ..ort import loader
from ..ort.custom import CustomOp
from ..ort.fallback import Stepwise
from ..ort.state import Branch, State, Target
from . import probes

_LOOPS = ops.ITERATING
_CONTEXT_PATH = "ep.context_file_path"
_DISABLED_OPTIMIZERS = "optimization.disable_specified_optimizers"
_HOPELESS = 20 * protos.MAX_NODES  # ORT would run out of memory while it inlines functions.
_MUCH_GARBAGE = 2**24


def _folder_serves_paths() -> bool:
    """Older ORTs heed the entry that names the weights' folder only for a model in memory."""
    return loader.version_of(loader.runtime().__version__) >= (1, 28)


class NotForOrt(io.ModelError):
    """Handed the model, ORT could crash or never return."""


@dataclass(frozen=True)
class Recipe:
    """What the caller asked for."""

    model: Path | bytes
    settings: Any  # its SessionOptions, or None
    keywords: Mapping[str, Any]  # for ORT's session
    device: str
    loops: str
    optimize: bool
    ops: tuple[CustomOp, ...]
    tries_loops: bool = False  # Before a loop is left to ORT, see whether ORT can open it alone.

    def entry(self, key: str) -> str:
        return options.entry(self.settings, key)

    @property
    def folder(self) -> Path | None:
        """That of the model's side files."""
        path = self.model if isinstance(self.model, Path) else self.entry(_CONTEXT_PATH)
        return Path(path).parent if path else None

    @property
    def saves(self) -> bool:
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
        """Then ORT may replace the session's options, and what we add to them, by the model's."""
        default = os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1"
        return int(self.keywords.get("read_config_from_model", default)) == 1

    def source(self) -> io.Source:
        folder = self.entry(io.FOLDER_ENTRY)
        if isinstance(self.model, bytes):
            return io.Source(self.model, folder or self.folder)
        return io.Source(self.model, folder if _folder_serves_paths() else None)

    def given(self, source: io.Source) -> io.Given:
        if self.settings is None:
            return io.Given()
        return probes.given_for(source, self.settings, self.keywords.get("disabled_optimizers"))

    def context_path(self) -> str:
        """Where ORT saves a compiled model, if it is to."""
        if self.entry("ep.context_enable") != "1":
            return ""
        stem = self.model.with_suffix("") if isinstance(self.model, Path) else None
        return self.entry(_CONTEXT_PATH) or (f"{stem}_ctx.onnx" if stem else "")

    def outputs(self) -> Iterator[Path]:
        """The files that the options have ORT write."""
        optimized = self.settings.optimized_model_filepath if self.settings else ""
        for path, kind in (optimized, "session.optimized"), (self.context_path(), "ep.context"):
            if path:
                yield Path(path)
                if name := self.entry(f"{kind}_model_external_initializers_file_name"):
                    yield Path(path).parent / name


@dataclass(frozen=True)
class Outline:
    """What a first look at a model tells."""

    ops: tuple[CustomOp, ...] = ()  # those of ours that it uses
    foreign_ops: bool = True  # It may use another library's.
    loops: list[tuple[str, str]] = field(default_factory=list)  # names and operators
    stored: bool = False  # It has loops that only our provider runs.
    sealed: bool = False  # It is in ORT's format, and has work for our provider.

    @property
    def is_ours(self) -> bool:
        return bool(self.ops or self.loops or self.stored)


def outline(recipe: Recipe) -> Outline:
    """A model with nothing for us in it is not even parsed."""
    with recipe.source() as source:
        if outputs := list(recipe.outputs()):
            io.refuse_overwrite(outputs, pipeline.files_of(source))
        wanted = [*_LOOPS, "EPContext", *(op.name for op in recipe.ops)]
        built_in = source.may_import(BUILT_IN[0].domain)
        if source.is_ort_format:
            return Outline(recipe.ops, sealed=built_in or source.may_use(wanted))
        if source.has_functions:
            parsed = source.proto
            try:
                protos.check_limits(parsed, _HOPELESS, _HOPELESS)
            except io.ModelError as error:
                raise NotForOrt(*error.args) from None
        if not built_in and not source.may_use(wanted):
            return Outline()
        nodes = list(protos.nodes(source.proto))
        return Outline(
            *options.ops_for(source.proto, recipe.ops),
            [(str(node.name), node.op_type) for node in nodes if node.op_type in _LOOPS],
            any(
                a.name == "source" and a.s == stored.SOURCE.encode()
                for node in nodes
                if node.op_type == "EPContext"
                for a in node.attribute
            ),
        )


@dataclass
class Loading:
    model: str | bytes
    entries: dict[str, str] = field(default_factory=dict)  # to add to the session's
    with_us: bool = False  # Our provider is in the session.
    claims: bool = True  # It may take nodes.
    rewrites: list[Rewrite] = field(default_factory=list)
    repairs: list[Rewrite] = field(default_factory=list)
    unfused: dict[str, str] = field(default_factory=dict)
    switches: dict[str, Branch] = field(default_factory=dict)


def untouched(recipe: Recipe, found: Outline) -> Loading:
    model = recipe.model if isinstance(recipe.model, bytes) else str(recipe.model)
    return Loading(model, with_us=bool(found.ops) or found.sealed)


def is_huge(recipe: Recipe) -> bool:
    """ORT cannot read it as it is."""
    return isinstance(recipe.model, bytes) and len(recipe.model) > MOST_BYTES


@contextmanager
def edited(recipe: Recipe, found: Outline, target: Target, *, saved: bool) -> Iterator[Loading]:
    """With `saved`, it is a model that ORT can save: unfused, with its weights as given."""
    with ExitStack() as stack:
        with recipe.source() as source, _without_collections():
            plan = _edit(recipe, found, target, saved, source, stack)
            garbage = source.parsed_bytes
        if garbage > _MUCH_GARBAGE:
            gc.collect()  # A graph is full of cycles, and ORT's own peak comes next.
        yield plan


@contextmanager
def _without_collections() -> Iterator[None]:
    """They would take nearly half of the time for a large model, and free little."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _edit(
    recipe: Recipe, found: Outline, target: Target, saved: bool, source: io.Source, stack: ExitStack
) -> Loading:
    extra = recipe.given(source)
    staged = signals.interruptible(partial(pipeline.load, source, recipe.folder, extra))
    model = staged.model
    if target.gpu:
        kernels = stored.read_kernels(model, staged.folder)
        target.gpu.preload(aot.matching(kernels, target.gpu.limits.arch))
    loops = "helpers" if saved else recipe.loops
    transform = partial(
        pipeline.transform,
        staged,
        optimize=recipe.optimize,
        loops=loops,
        backend=backend_for(target.device, standalone=target.mode == "standalone"),
        switches=target.mode if _allows_switches(recipe) else None,
        ort_runs=lambda loop: not recipe.tries_loops or Stepwise(loop, target, State()).is_possible,
    )
    signals.interruptible(transform)
    given.release(model, extra)
    if target.gpu and not saved and not staged.has_loops:  # A custom op may need a repair too.
        staged.repairs = repair(model)
    if not (staged.has_loops or staged.repairs or is_huge(recipe)):
        return untouched(recipe, found)
    as_given = saved or extra.holds_external or recipe.reads_config
    if recipe.folds_constants and not as_given:
        outermost.restore(model, weights.Embedded)
    ready = stack.enter_context(
        io.for_ort(model, as_given=as_given, folder_serves_paths=_folder_serves_paths())
    )
    entries = dict(ready.config)
    if entries and recipe.reads_config:
        raise io.ModelError("With read_config_from_model, only the file leads to external weights.")
    theirs = recipe.entry(io.FOLDER_ENTRY)
    if theirs and str(Path(theirs).resolve()) == entries.get(io.FOLDER_ENTRY):
        del entries[io.FOLDER_ENTRY]  # ORT logs a warning for an entry that is set twice.
    if path := recipe.context_path():
        entries[_CONTEXT_PATH] = path
    nodes = list(model.graph.all_nodes())
    claims = any(stored.is_ours(n) or (ops.is_loop(n) and _of_tensors(n)) for n in nodes)
    branches = {
        name: Branch(s.sources, s.choice.name or "", s.loops())
        for name, s in staged.switches.items()
    }
    records = staged.rewrites, staged.repairs, staged.unfused, branches
    return Loading(ready.data, entries, True, claims or bool(found.ops), *records)


def _allows_switches(recipe: Recipe) -> bool:
    """A compiled model may hold none. A plain loop needs the CPU, if only for its sizes."""
    return "1" not in (recipe.entry("ep.context_enable"), recipe.entry(options.NO_CPU_ENTRY))


def _of_tensors(loop: ir.Node) -> bool:
    """False only for a loop that the provider is sure to decline."""
    held = [*ops.reads(loop), *loop.outputs, *(x for g in ops.subgraphs(loop) for x in g.inputs)]
    return not any(isinstance(value.type, ir.SequenceType | ir.OptionalType) for value in held)
