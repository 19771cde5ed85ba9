"""Makes ORT's session from a recipe. A model that we cannot process goes to ORT untouched."""

import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from .. import device as devices
from .. import options, pipeline, plugin
from ..device import signals
from ..fuse.context.stored import ContextError
from ..graph import io
from ..graph.io.files import OverwriteError
from ..ort import fallback, interrupts, loader, state
from ..ort.capi.runs import OrtCall
from ..ort.claims import StringLoopError
from ..ort.registry import UncopyableError
from ..ort.state import Outcome, State, Target
from . import errors, probes, staging
from .staging import Loading, Outline, Recipe

_CPU_PROVIDER = "CPUExecutionProvider"
_SEALED = "it is in ORT's own format, which cannot be edited"

Make = Callable[..., object]  # as `onnxruntime.InferenceSession`


@dataclass
class Opened:
    target: Target
    why: str  # this target
    state: State
    plan: Loading
    has_ops: bool
    changed_options: bool  # The session's own are not the caller's.
    untouched: str = ""  # why


def open_session(recipe: Recipe, theirs: options.Providers, make: Make) -> Opened:
    if not theirs and recipe.settings is not None and recipe.settings.has_providers():
        theirs = probes.providers(recipe.settings)
    target, why = plugin.choose_target(_device_among(recipe.device, theirs), theirs)
    plugin.get_library_path()  # It also sees to a clean exit.
    try:
        return _Opener(recipe, target, why, theirs, make).open()
    except StringLoopError as error:
        why += f"; without the CUDA provider, as {error}"
        return _Opener(recipe, Target(target.device, "standalone"), why, {}, make).open()


def _device_among(device: str, theirs: options.Providers) -> str:
    """The CUDA provider's `device_id` chooses the GPU, unless `device` does."""
    index = theirs.get(plugin.CUDA_PROVIDER, {}).get("device_id")
    if index is None or not str(device).startswith(("auto", "cuda")):
        return device
    if device not in ("auto", "cuda", f"cuda:{index}"):
        raise ValueError(f"device is {device!r}, but the CUDA provider's is {index}")
    return "auto" if device == "auto" and index == "0" else f"cuda:{index}"


@dataclass(frozen=True)
class _Opener:
    recipe: Recipe
    target: Target
    why: str
    theirs: options.Providers
    make: Make

    def open(self) -> Opened:
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidGraph

        recipe, found, fault = self.recipe, Outline(self.recipe.ops), None
        try:
            found = staging.outline(recipe)
            if (found.is_ours and not found.sealed) or staging.is_huge(recipe):
                return self._edited(found)
        except (StringLoopError, OverwriteError, pipeline.UnfusedError):
            raise
        except Exception as error:
            if found.stored or isinstance(error, staging.NotForOrt | ContextError):
                raise errors.also(error, InvalidGraph) from error.__cause__
            traceback.clear_frames(error.__traceback__)  # They hold the edited model.
            fault = error
        try:
            opened = self._create(staging.untouched(recipe, found), found)
        except StringLoopError:
            raise
        except Exception as refusal:
            if fault := fault or self._diagnosis():
                both = errors.joined(fault, refusal)
                raise both from both.__cause__
            raise
        if fault:
            opened.untouched = f"{type(fault).__name__}: {errors.one_line(fault)}"
            if not opened.state.outcomes:
                reason = "ONNX Runtime has the model untouched"
                declined = (Outcome(*loop, "declined", reason) for loop in found.loops)
                opened.state.outcomes = {str(k): node for k, node in enumerate(declined)}
        elif found.sealed and opened.state.outcomes:
            opened.untouched = _SEALED
        if opened.untouched and recipe.loops == "fused":
            raise pipeline.UnfusedError(
                f"loops='fused' was asked for, but we cannot process the model: {opened.untouched}"
            ) from fault
        return opened

    def _diagnosis(self) -> Exception | None:
        """What we would have found wrong with a model that went straight to ORT."""
        try:
            with self.recipe.source() as source:
                if not source.is_ort_format:
                    io.load(source, given=self.recipe.given(source))
        except Exception as error:
            return error if isinstance(error, io.ModelError | OSError) else None
        return None

    def _edited(self, found: Outline) -> Opened:
        recipe, changes = self.recipe, {}
        if recipe.saves:
            # ORT cannot save fused nodes, and would save references to our temporary files.
            host = Target(devices.get("cpu"), "host")
            saver = replace(self, target=host, make=loader.runtime().InferenceSession)
            with staging.edited(recipe, found, host, saved=True) as plan:
                saver._create(plan, found, enable_profiling=False)
            changes["optimized_model_filepath"] = ""
        with staging.edited(recipe, found, self.target, saved=False) as plan:
            try:
                return self._create(plan, found, **changes)
            except fallback.refusals():
                if recipe.loops != "auto" or not (plan.switches or plan.unfused):
                    raise
        # ORT may lack a kernel for a plain loop that we could fuse. Finding that out takes time.
        recipe = replace(recipe, tries_loops=True)
        with staging.edited(recipe, found, self.target, saved=False) as plan:
            return self._create(plan, found, **changes)

    def _create(self, plan: Loading, found: Outline, **properties: Any) -> Opened:
        recipe, target, others = self.recipe, self.target, dict(self.theirs)
        if target.gpu and target.mode == "guest":
            chosen = state.cuda_options(target.gpu.index)
            others[plugin.CUDA_PROVIDER] = {**others.get(plugin.CUDA_PROVIDER, {}), **chosen}
        if recipe.entry(options.NO_CPU_ENTRY) != "1":  # Unlisted, it makes ORT log a warning.
            others.setdefault(_CPU_PROVIDER, {})
        orders = [others]
        # With no CUDA provider, only ours copies the GPU arrays that a run may be given.
        if plan.with_us or (target.mode == "standalone" and target.device.is_cuda):
            ours: options.Providers = {plugin.register_target(target): {}}
            last = {_CPU_PROVIDER: others.pop(_CPU_PROVIDER)} if _CPU_PROVIDER in others else {}
            # On the CPU we have nothing to offer over an accelerator that the caller named. And
            # the first on a GPU makes all copies, which the CUDA provider does better.
            behind = target.mode == "host" or (target.mode == "guest" and not plan.claims)
            orders = [ours | others | last, others | ours | last][behind:]
        changed = bool(plan.entries or found.ops or properties)
        with ExitStack() as stack:
            settings = stack.enter_context(
                options.extended(
                    recipe.settings,
                    plan.entries,
                    found.ops,
                    foreign_ops=found.foreign_ops,
                    **properties,
                )
            )
            if settings is not None and settings.has_providers():
                stack.enter_context(probes.overruling_providers())
            stack.enter_context(plugin.keeping_gpu())
            try:
                made = self._make(plan, settings, orders[0])
            except UncopyableError:
                made = self._make(plan, settings, orders[-1])
        return Opened(target, self.why, made, replace(plan, model=b""), bool(found.ops), changed)

    def _make(self, plan: Loading, settings: Any, providers: options.Providers) -> State:
        made = State(self.recipe.loops, settings.intra_op_num_threads if settings else 0)
        made.folder, made.unfused, made.branches = self.recipe.folder, plan.unfused, plan.switches
        made.cuda_options = providers.get("CUDAExecutionProvider", {})
        keywords = {**self.recipe.keywords, "enable_fallback": False}
        signals.poll()  # This is the last chance before ORT takes its time.
        token = state.pending.set(made)
        try:
            interrupts.guarded(
                OrtCall(),
                made.runs,
                lambda: self.make(plan.model, settings, list(providers.items()), **keywords),
            )
        finally:
            state.pending.reset(token)
        return made
