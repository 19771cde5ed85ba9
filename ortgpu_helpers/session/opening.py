"""Takes a `Recipe` and the caller's providers, and makes ONNX Runtime's (ORT's) session.

ORT gets the model with our edits if it has work for us. It gets the model untouched if it has none,
or if editing fails. A listed provider that cannot start is passed over, as stock ORT does.
"""

import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from .. import device as devices
from .. import options, pipeline, plugin
from ..device import DeviceError, signals
from ..fuse.context.stored import ContextError
from ..graph import io
from ..graph.io.files import OverwriteError
from ..ort import compat, fallback, interrupts, loader, state
from ..ort.capi.runs import OrtCall
from ..ort.claims import StringLoopError
from ..ort.registry import UncopyableError
from ..ort.state import Outcome, State, Target
from ..plugin import CPU_PROVIDER, CUDA_PROVIDER
from . import errors, probes, staging
from .staging import Loading, Outline, Recipe

_ORT_FORMAT = "it is in ORT's own format, which cannot be edited"

SessionMaker = Callable[..., object]
"""It takes the arguments of `onnxruntime.InferenceSession`."""


@dataclass
class Opened:
    """What is known of a session once ORT has made it."""

    target: Target
    why: str  # why it runs on this target
    state: State
    plan: Loading
    has_ops: bool  # It runs custom ops of ours.
    changed_options: bool  # Its SessionOptions are not the caller's.
    untouched: str = ""  # why ORT got the model as it was given, although it has loops
    passed_over: dict[str, str] = field(default_factory=dict)  # why each provider cannot start


def open_session(recipe: Recipe, providers: options.Providers, make: SessionMaker) -> Opened:
    """Choose a target, and call `make` with our provider and the caller's `providers`."""
    if not providers and recipe.settings is not None and recipe.settings.has_providers():
        providers = probes.providers(recipe.settings)
    target, why = _choose_target(recipe, providers)
    if target.mode == "standalone":  # If it is listed, it is known not to start.
        providers = {name: x for name, x in providers.items() if name != CUDA_PROVIDER}
    plugin.get_library_path()  # It also sees to a clean exit.
    opener = _Opener(recipe, target, why, providers, make)
    try:
        return opener.open()
    except Exception as error:
        # Starting a provider can take seconds, so each is tried alone only after a failure.
        failures = _start_failures(providers) if recipe.passes_over_providers else {}
        if not failures:
            raise
        traceback.clear_frames(error.__traceback__)  # They hold the edited model.
    opened = opener.without(failures).open()
    opened.passed_over = failures
    return opened


def _choose_target(recipe: Recipe, providers: options.Providers) -> tuple[Target, str]:
    """Return the target and the reason for it. The CUDA provider's `device_id` chooses the GPU."""
    device, index = recipe.device, providers.get(CUDA_PROVIDER, {}).get("device_id")
    is_default = device == "auto" and index == "0"
    if index is None or is_default or not str(device).startswith(("auto", "cuda")):
        return plugin.choose_target(device, providers)
    if device not in ("auto", "cuda", f"cuda:{index}"):
        raise ValueError(f"device is {device!r}, but the CUDA provider's is {index}")
    try:
        return plugin.choose_target(f"cuda:{index}", providers)
    except DeviceError as error:
        if device != "auto" or not recipe.passes_over_providers:
            raise
        warnings.warn(f"Loops run on the CPU, as {error}", stacklevel=1)
        return Target(devices.get("cpu"), "host"), str(error)


def _start_failures(providers: options.Providers) -> dict[str, str]:
    """Return the reason for each provider that does not start with its options."""
    accelerators = (name for name in providers if name != CPU_PROVIDER)
    failures = {name: plugin.start_failure(name, providers[name]) for name in accelerators}
    return {name: reason for name, reason in failures.items() if reason}


@dataclass(frozen=True)
class _Opener:
    """Opens a recipe on one target, with one list of the caller's providers."""

    recipe: Recipe
    target: Target
    why: str
    providers: options.Providers
    make: SessionMaker

    def without(self, failures: dict[str, str]) -> "_Opener":
        """Return an opener that leaves these providers out."""
        target = self.target
        if target.mode == "guest" and CUDA_PROVIDER in failures:
            target = Target(target.device, "standalone")
        providers = {name: x for name, x in self.providers.items() if name not in failures}
        why = f"{self.why}; {' and '.join(failures)} cannot start"
        return replace(self, target=target, why=why, providers=providers)

    def open(self) -> Opened:
        """Make the session, in standalone mode if the CUDA provider would crash on the model."""
        try:
            return self._open_edited_or_untouched()
        except StringLoopError as error:
            why = f"{self.why}; without the CUDA provider, as {error}"
            target = Target(self.target.device, "standalone")
            return replace(self, target=target, why=why, providers={})._open_edited_or_untouched()

    def _open_edited_or_untouched(self) -> Opened:
        recipe, outline, fault = self.recipe, Outline(self.recipe.ops), None
        try:
            outline = staging.outline(recipe)
            if (outline.is_ours and not outline.ort_format_needs_us) or staging.is_huge(recipe):
                return self._open_edited(outline)
        except (StringLoopError, OverwriteError, pipeline.UnfusedError):
            raise
        except Exception as error:
            if outline.stored or isinstance(error, staging.NotForOrt | ContextError):
                raise errors.also(error, compat.error_types().InvalidGraph) from error.__cause__
            traceback.clear_frames(error.__traceback__)  # They hold the edited model.
            fault = error
        return self._open_untouched(outline, fault)

    def _open_untouched(self, outline: Outline, fault: Exception | None) -> Opened:
        """Give ORT the model as it is. `fault` is what went wrong with editing it, if anything."""
        try:
            opened = self._create(staging.untouched(self.recipe, outline), outline)
        except StringLoopError:
            raise
        except Exception as refusal:
            fault = fault or self._diagnosis()
            if fault:
                both = errors.joined(fault, refusal)
                raise both from both.__cause__
            raise
        if fault:
            opened.untouched = f"{type(fault).__name__}: {errors.one_line(fault)}"
            if not opened.state.outcomes:
                reason = "ONNX Runtime has the model untouched"
                declined = (Outcome(*loop, "declined", reason) for loop in outline.loops)
                opened.state.outcomes = {str(k): node for k, node in enumerate(declined)}
        elif outline.ort_format_needs_us and opened.state.outcomes:
            opened.untouched = _ORT_FORMAT
        if opened.untouched and self.recipe.loops == "fused":
            raise pipeline.UnfusedError(
                f"loops='fused' was asked for, but we cannot process the model: {opened.untouched}"
            ) from fault
        return opened

    def _diagnosis(self) -> Exception | None:
        """Load a model that went straight to ORT, and return what is wrong with it, or None."""
        try:
            with self.recipe.source() as source:
                if not source.is_ort_format:
                    io.load(source, given=self.recipe.given(source))
        except Exception as error:
            return error if isinstance(error, io.ModelError | OSError) else None
        return None

    def _open_edited(self, outline: Outline) -> Opened:
        """Give ORT the model rewritten, fused and repaired."""
        recipe, properties = self.recipe, {}
        if recipe.saves:
            # ORT cannot save fused nodes, and would save references to our temporary files. So a
            # separate session does the saving.
            host = Target(devices.get("cpu"), "host")
            saver = replace(self, target=host, make=loader.runtime().InferenceSession)
            with staging.edited(recipe, outline, host, saved=True) as plan:
                saver._create(plan, outline, enable_profiling=False)
            properties["optimized_model_filepath"] = ""
        with staging.edited(recipe, outline, self.target, saved=False) as plan:
            try:
                return self._create(plan, outline, **properties)
            except fallback.load_error_types():
                if recipe.loops != "auto" or not (plan.switches or plan.unfused):
                    raise
        # ORT may lack a kernel for a plain loop that we could fuse. Finding that out takes time.
        recipe = replace(recipe, tries_loops=True)
        with staging.edited(recipe, outline, self.target, saved=False) as plan:
            return self._create(plan, outline, **properties)

    def _provider_orders(self, plan: Loading) -> tuple[options.Providers, options.Providers]:
        """Return all providers in the best order, and in the one to try if ORT cannot copy."""
        target, others = self.target, dict(self.providers)
        if target.gpu and target.mode == "guest":
            required = state.cuda_options(target.gpu.index)
            others[CUDA_PROVIDER] = {**others.get(CUDA_PROVIDER, {}), **required}
        if self.recipe.entry(options.NO_CPU_ENTRY) != "1":  # Unlisted, it makes ORT log a warning.
            others.setdefault(CPU_PROVIDER, {})
        # With no CUDA provider, only ours copies the GPU arrays that a run may be given.
        copies_for_runs = target.mode == "standalone" and target.device.is_cuda
        if not plan.with_us and not copies_for_runs:
            return others, others
        ours: options.Providers = {plugin.register_target(target): {}}
        cpu = {CPU_PROVIDER: others.pop(CPU_PROVIDER)} if CPU_PROVIDER in others else {}
        in_front, behind = ours | others | cpu, others | ours | cpu
        # On the CPU we have nothing to offer over an accelerator that the caller named. And the
        # first provider on a GPU makes all copies, which the CUDA provider does better.
        if target.mode == "host" or (target.mode == "guest" and not plan.claims):
            return behind, behind
        return in_front, behind

    def _create(self, plan: Loading, outline: Outline, **properties: Any) -> Opened:
        """Make one session. `properties` replace those of the caller's SessionOptions."""
        best_order, second_order = self._provider_orders(plan)
        with ExitStack() as stack:
            settings = stack.enter_context(
                options.extended(
                    self.recipe.settings,
                    plan.entries,
                    outline.ops,
                    foreign_ops=outline.foreign_ops,
                    **properties,
                )
            )
            if settings is not None and settings.has_providers():
                stack.enter_context(probes.overruling_providers())
            stack.enter_context(plugin.keeping_gpu(None if self.target.gpu else self.providers))
            try:
                session_state = self._call_ort(plan, settings, best_order)
            except UncopyableError:
                session_state = self._call_ort(plan, settings, second_order)
        return Opened(
            self.target,
            self.why,
            session_state,
            replace(plan, model=b"", plain_models={}),
            has_ops=bool(outline.ops),
            changed_options=bool(plan.entries or outline.ops or properties),
        )

    def _call_ort(self, plan: Loading, settings: Any, providers: options.Providers) -> State:
        """Call ORT's constructor, and return the state that our provider took up during it."""
        session_state = State(self.recipe.loops, settings.intra_op_num_threads if settings else 0)
        session_state.folder = self.recipe.folder
        session_state.unfused = plan.unfused
        session_state.branches = plan.switches
        session_state.measures, session_state.plain_models = plan.measures, plan.plain_models
        session_state.optimize = self.recipe.optimize
        session_state.disabled_optimizers = self.recipe.keywords.get("disabled_optimizers")
        if settings is not None:
            copied = {name: getattr(settings, name) for name in fallback.COPIED_OPTIONS}
            session_state.session_options = copied
        session_state.cuda_options = providers.get(CUDA_PROVIDER, {})
        # ORT's own fallback would drop our provider too.
        keywords = {**self.recipe.keywords, "enable_fallback": False}
        signals.poll()  # This is the last chance before ORT takes its time.
        token = state.pending.set(session_state)
        try:
            interrupts.guarded(
                OrtCall(),
                session_state.runs,
                lambda: self.make(plan.model, settings, list(providers.items()), **keywords),
            )
        finally:
            state.pending.reset(token)
            session_state.plain_models = {}
        return session_state
