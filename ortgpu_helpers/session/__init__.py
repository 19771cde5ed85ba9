"""`InferenceSession`: ONNX Runtime's (ORT's) session, with our provider in front.

The class itself only runs models and reports on them. `staging` edits the model, and `opening`
chooses the providers and has ORT make the session.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from .. import FallbackWarning, options, pipeline, plugin
from ..device import driver, signals
from ..graph.io.source import snapshot
from ..ort import compat, interrupts, loader, tuning
from ..ort.custom import CustomOp
from . import background, gpu_feeds, ml_dtypes_feeds, opening, pickling, probes, warming
from .binding import Binding
from .report import Report
from .staging import Recipe

if TYPE_CHECKING:
    import onnxruntime
else:
    onnxruntime = loader.runtime()

_OrtSession, _RunOptions = onnxruntime.InferenceSession, onnxruntime.RunOptions


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """A drop-in for `onnxruntime.InferenceSession` that runs Loop and Scan our way.

    Args:
        path_or_bytes: a path, bytes or a `ModelProto`.
        device: "auto", "cuda", "cuda:N", "cpu" or "emulator". Only "auto" ever falls back.
        loops: "auto" for the fastest way that is right, "fused" (or an error), or "helpers".
        optimize: whether to rewrite exported loops. Repairs of ORT's faults are always made.
        custom_ops: ops made with `custom_op`.
    """

    _weights: object  # It keeps the weights of an unpickled session's options alive.

    def __init__(
        self,
        path_or_bytes: pipeline.Model,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        device: str = "auto",
        loops: str = "auto",
        optimize: bool = True,
        custom_ops: Sequence[CustomOp] = (),
        **kwargs: Any,
    ) -> None:
        pipeline.check_loops(loops)
        tuning.check_variable()
        if not isinstance(sess_options, onnxruntime.SessionOptions | None):
            raise TypeError(f"sess_options must be SessionOptions, not {sess_options!r}")
        model, ops = snapshot(path_or_bytes), options.checked_ops(custom_ops)
        self._recipe = Recipe(model, sess_options, kwargs, device, loops, optimize, ops)
        self._open(providers, provider_options)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Make the session again with other providers behind ours."""
        self._open(providers, provider_options)

    def _open(self, providers: Any, provider_options: Any) -> None:
        """Open the recipe, and warn of whatever had to be left out."""
        # Opening recovers from many errors, and must not take a signal handler's for one of them.
        signals.deferred(lambda: self._replace(options.providers_of(providers, provider_options)))
        for provider, cause in self._opened.passed_over.items():
            warnings.warn(f"{provider} cannot start, and is passed over: {cause}", stacklevel=3)
        if reason := self._opened.untouched:
            warnings.warn(
                "ONNX Runtime gets the model untouched, so its loops are neither made faster nor "
                f"repaired: {reason}",
                FallbackWarning,
                stacklevel=3,
            )

    def _replace(self, providers: options.Providers) -> None:
        """Make ORT's session, with these providers behind ours, in place of any earlier one."""
        self._opened = opening.open_session(self._recipe, providers, super().__init__)
        self._listed_providers = providers
        self._runs = self._opened.state.runs
        self._hide_our_changes()
        self._prepare_runs()

    def _hide_our_changes(self) -> None:
        """Make ORT's own attributes show the caller's model and options, and not our versions."""
        model, settings = self._recipe.model, self._recipe.settings
        compat.record_origin(self, model, settings)
        if not self._opened.changed_options:
            return
        if settings is None:
            settings = onnxruntime.SessionOptions()
        elif options.can_copy(settings):
            settings = options.copy_of(settings)
        compat.show_options(self, settings)

    def _prepare_runs(self) -> None:
        """Work out once what each run would otherwise have to ask."""
        providers = self.get_providers()
        inputs = *self.get_inputs(), *self.get_overridable_initializers()
        self._native_run = compat.native_session(self).run
        self._required = frozenset(meta.name for meta in self.get_inputs())
        self._output_names = [meta.name for meta in self.get_outputs()]
        self._ml_dtype_outputs = ml_dtypes_feeds.ml_dtypes_of(self.get_outputs())
        # A run that Ctrl-C stopped may start again, unless a custom op could have had side effects.
        self._repeatable = not self._opened.has_ops
        self._changes_current_gpu = plugin.CUDA_PROVIDER in providers and driver.probe().count > 1
        self._takes_fast_path = not (
            self._ml_dtype_outputs
            or ml_dtypes_feeds.ml_dtypes_of(inputs)
            or self._changes_current_gpu
            or "WebGpuExecutionProvider" in providers  # ORT's Python makes more checks for it.
        )

    def report(self) -> Report:
        """Return which device and path each Loop and Scan takes, why, and the counts so far."""
        opened = self._opened
        state, target, plan = opened.state, opened.target, opened.plan
        return Report(
            target.device.name,
            target.mode,
            f"{target.device.description}; {opened.why}",
            list(self.get_providers()),
            state.current_outcomes(),
            [rewrite for rewrite in plan.rewrites if rewrite.made],
            [rewrite for rewrite in plan.rewrites + plan.repairs if not rewrite.made],
            [repair for repair in plan.repairs if repair.made],
            state.native_counts.plus(state.counts),
            opened.untouched,
        )

    def _call(
        self, run_options: Any, repeatable: bool, method: Callable[..., Any], *args: Any
    ) -> Any:
        """Call a run method of ORT's, which takes `run_options` last, so that signals stop it."""
        if run_options is not None and not isinstance(run_options, _RunOptions):
            raise TypeError(f"run_options must be RunOptions, not {run_options!r}")
        if self._changes_current_gpu:
            method = driver.keeping_current()(method)
        return interrupts.run(self._runs, run_options, repeatable, method, (self, *args))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
        *,
        stream: object = None,
    ) -> Any:
        """Run the model as ORT does. If any input is a GPU array, the outputs are CuPy arrays.

        The run then follows the work queued on `stream`, by default CuPy's current one.
        """
        # With only NumPy's own arrays, skip ORT's Python, which would show in a short run.
        if self._takes_fast_path and (run_options is None or type(run_options) is _RunOptions):
            for value in input_feed.values():
                if type(value) is not ndarray:
                    break
            else:
                # Of all that ORT's Python checks, only this applies to arrays.
                if not self._required <= input_feed.keys():
                    compat.require_inputs(self, input_feed)
                run, args = self._native_run, (output_names or self._output_names, input_feed)
                return interrupts.run(self._runs, run_options, self._repeatable, run, args)
        if gpu_feeds.has_gpu_arrays(input_feed):
            compat.require_inputs(self, input_feed)
            device = self._opened.target.device
            return gpu_feeds.run(self, device, output_names, input_feed, run_options, stream)
        return self._run_on_host(output_names, input_feed, run_options)

    def _run_on_host(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any
    ) -> Any:
        """Run on any feeds in host memory, converting the types that NumPy lacks."""
        feeds = {name: ml_dtypes_feeds.to_ort(value) for name, value in input_feed.items()}
        dtypes = self._ml_dtype_outputs
        if not dtypes:
            return self._call(run_options, self._repeatable, _OrtSession.run, output_names, feeds)
        names = output_names or self._output_names
        if not ml_dtypes_feeds.need_binding(dtypes, names):
            results = self._call(run_options, self._repeatable, _OrtSession.run, names, feeds)
            return list(map(ml_dtypes_feeds.from_bytes, results, map(dtypes.get, names)))
        compat.require_inputs(self, feeds)
        binding, _bound_inputs = ml_dtypes_feeds.bind(self, names, feeds)
        self._call(run_options, False, _OrtSession.run_with_iobinding, binding)
        vector = binding.get_outputs_as_ortvaluevector()  # `get_outputs` crashes on an empty value.
        outputs = dict(zip(dict.fromkeys(names), vector, strict=True))
        return [ml_dtypes_feeds.from_binding(self, x, outputs[x], x in dtypes) for x in names]

    def warm_up(self, input_feed: Mapping[str, Any]) -> None:
        """Run these inputs until the way for their shapes is settled: built, checked and timed."""
        warming.warm_up(lambda: self.run(None, input_feed), self._opened.state.tunings)

    def io_binding(self) -> Any:
        """Return an IOBinding, in which an output may be bound onto the memory of an input."""
        opened = self._opened
        has_loops = opened.state.outcomes or opened.plan.rewrites
        return Binding(self, opened.target.device) if has_loops else super().io_binding()

    def run_with_iobinding(
        self, iobinding: Any, run_options: Any = None, *, stream: object = None
    ) -> None:
        """Run as ORT does, but after the work queued on `stream`, by default CuPy's current one."""
        gpu_feeds.wait_for_caller(self._opened.target.device, stream)
        in_place = isinstance(iobinding, Binding) and iobinding.outputs_on_inputs()
        with iobinding.outputs_apart() if in_place else nullcontext():
            self._call(run_options, False, _OrtSession.run_with_iobinding, iobinding)

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
    ) -> Any:
        method = _OrtSession.run_with_ort_values
        return self._call(
            run_options, self._repeatable, method, output_names, input_dict_ort_values
        )

    def run_with_ortvaluevector(self, run_options: Any, *args: Any, **keywords: Any) -> None:
        def method(session: Any, chosen: Any) -> None:
            _OrtSession.run_with_ortvaluevector(session, chosen, *args, **keywords)

        self._call(run_options, False, method)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[Any, Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run as ORT does, but on a Python thread, which keeps the session alive meanwhile."""
        compat.require_inputs(self, input_feed)
        feeds = dict(input_feed)
        if gpu_feeds.has_gpu_arrays(feeds):
            gpu_feeds.wait_for_caller(self._opened.target.device, None)

        def work() -> None:
            try:
                outputs, error = self.run(output_names, feeds, run_options), ""
            except Exception as failure:
                outputs, error = [], str(failure) or repr(failure)
            callback(outputs, user_data, error)

        background.pool().submit(work)

    def __reduce__(self) -> tuple[Any, ...]:
        """A session pickles as its recipe, and is made again where it is loaded."""
        recipe = self._recipe
        keywords = {
            "providers": list(self._listed_providers.items()) or None,
            "device": recipe.device,
            "loops": recipe.loops,
            "optimize": recipe.optimize,
            "custom_ops": recipe.ops,
            **recipe.keywords,
        }
        if not self._listed_providers and recipe.settings and recipe.settings.has_providers():
            keywords["providers"] = list(probes.providers(recipe.settings).items())
        return _reopen, (type(self), recipe.model, pickling.to_plain(recipe), keywords)


def _reopen(kind: type[InferenceSession], source: Any, plain: Any, keywords: Any) -> Any:
    """Unpickle a session, without calling a subclass's own constructor."""
    session = kind.__new__(kind)
    settings, weights = pickling.from_plain(plain)
    InferenceSession.__init__(session, source, settings, **keywords)
    session._weights = weights  # ORT only points to them.
    return session
