"""`InferenceSession`: ONNX Runtime's session, with our provider in front."""

import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import options, pipeline, plugin
from ..fuse import aot
from ..fuse.context import stored
from ..graph import io
from ..ort import interrupts, loader, state
from ..ort.capi.runs import OrtCall
from ..ort.claims import StringLoopError
from ..ort.custom import CustomOp
from ..ort.interrupts import Guard
from ..ort.registry import UncopyableError
from ..ort.state import State, Target
from . import gpu_feeds, ml_dtypes_feeds
from .report import Report

if TYPE_CHECKING:
    import onnxruntime
else:
    onnxruntime = loader.runtime()

_CPU_PROVIDER = "CPUExecutionProvider"
_background = ThreadPoolExecutor(thread_name_prefix="ortgpu-run")


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """A drop-in for `onnxruntime.InferenceSession` that runs Loop and Scan our way.

    Args:
        path_or_bytes: a path, bytes or a `ModelProto`.
        device: "auto", "cuda", "cuda:N", "cpu" or "emulator". Only "auto" ever falls back.
        loops: "auto" for the fastest way that is right, "fused" (or an error), or "helpers".
        optimize: whether to rewrite exported loops. Repairs of ORT's faults are always made.
        custom_ops: ops made with `custom_op`.
    """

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
        if not isinstance(sess_options, onnxruntime.SessionOptions | None):
            raise TypeError(f"sess_options must be SessionOptions, not {sess_options!r}")
        source = path_or_bytes
        self._source = Path(source).absolute() if isinstance(source, str | os.PathLike) else source
        self._given_options, self._ort_keywords = sess_options, kwargs
        self._device, self._loops, self._optimize = device, loops, optimize
        self._ops = options.checked_ops(custom_ops)
        self._open(options.providers_of(providers, provider_options))

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Make the session again with other providers behind ours."""
        self._open(options.providers_of(providers, provider_options))

    def _open(self, theirs: options.Providers) -> None:
        target, why = plugin.choose_target(self._device_among(theirs), theirs)
        try:
            self._open_on(target, why, theirs)
        except StringLoopError as error:
            alone = Target(target.device, "standalone")
            self._open_on(alone, f"{why}; without the CUDA provider, as {error}", {})
        self._their_providers = theirs

    def _open_on(self, target: Target, why: str, theirs: options.Providers) -> None:
        ours = plugin.register_target(target)
        with ExitStack() as stack:
            source, entries, staged = self._stage(target, stack)
            ops, foreign = options.ops_for(staged.model, self._ops) if staged else (self._ops, True)
            extended = options.extended(self._given_options, entries, ops, foreign_ops=foreign)
            create = partial(self._create, source, stack.enter_context(extended), staged)
            others = dict(theirs)
            if target.gpu and target.mode == "guest":
                chosen = state.cuda_options(target.gpu.index)
                others[plugin.CUDA_PROVIDER] = {**others.get(plugin.CUDA_PROVIDER, {}), **chosen}
            others.pop(_CPU_PROVIDER, None)
            last = {_CPU_PROVIDER: theirs.get(_CPU_PROVIDER, {})}
            # On the CPU we have nothing to offer over an accelerator that the caller named.
            first, second = {ours: {}, **others, **last}, {**others, ours: {}, **last}
            try:
                create(second if target.mode == "host" else first)
            except UncopyableError:
                create(second)
        self._target, self._why = target, why
        self._calls_back = target.mode != "host" or bool(ops)
        self._rewrites, self._repairs = (staged.rewrites, staged.repairs) if staged else ([], [])
        self._gives_bfloat16 = any(out.type == "tensor(bfloat16)" for out in self.get_outputs())
        self._model_path = str(self._source) if isinstance(self._source, Path) else None
        self._model_bytes = self._source if isinstance(self._source, bytes) else None

    def _device_among(self, theirs: options.Providers) -> str:
        """The CUDA provider's `device_id` chooses the GPU, unless `device` does."""
        index = theirs.get(plugin.CUDA_PROVIDER, {}).get("device_id")
        if index is None or not str(self._device).startswith(("auto", "cuda")):
            return self._device
        if self._device not in ("auto", "cuda", f"cuda:{index}"):
            raise ValueError(f"device is {self._device!r}, but the CUDA provider's is {index}")
        return "auto" if self._device == "auto" and index == "0" else f"cuda:{index}"

    def _stage(
        self, target: Target, stack: ExitStack
    ) -> tuple[str | bytes, dict[str, str], pipeline.Staged | None]:
        """What ORT is to load, and the session entries that go with it."""
        source = self._source
        if isinstance(source, Path) and source.suffix == ".ort":  # Its graph cannot be edited.
            return str(source), {}, None
        beside = options.entry(self._given_options, "ep.context_file_path")
        data_folder = options.entry(self._given_options, io.FOLDER_ENTRY)
        staged = pipeline.load(source, Path(beside).parent if beside else None, data_folder)
        if target.gpu:
            kernels = stored.read_kernels(staged.model, staged.folder)
            target.gpu.preload(aot.matching(kernels, target.gpu.limits.arch))
        if not staged.has_loops and isinstance(source, Path | bytes):
            return source if isinstance(source, bytes) else str(source), {}, staged
        no_fusion = "" if target.gpu else "the cpu device runs no kernels"
        pipeline.transform(staged, optimize=self._optimize, loops=self._loops, no_fusion=no_fusion)
        edited = stack.enter_context(io.for_ort(staged.model))
        return edited.data, edited.config, staged

    def _create(
        self,
        source: str | bytes,
        session_options: Any,
        staged: pipeline.Staged | None,
        providers: options.Providers,
    ) -> None:
        made = State(self._loops, session_options.intra_op_num_threads if session_options else 0)
        if staged:
            made.folder, made.unfused = staged.folder, staged.unfused
        keywords = {**self._ort_keywords, "enable_fallback": False}
        token = state.pending.set(made)
        try:
            with Guard(OrtCall(), made.runs):
                super().__init__(source, session_options, list(providers.items()), **keywords)
        finally:
            state.pending.reset(token)
        self._state = made

    def report(self) -> Report:
        """Which device and path each Loop and Scan takes, why, and the counts so far."""
        counts = dict(self._state.counts)
        for name, calls in self._state.host_calls.items():
            counts[name] += calls.value
        return Report(
            self._target.device.name,
            self._target.mode,
            f"{self._target.device.description}; {self._why}",
            list(self.get_providers()),
            [replace(outcome) for outcome in self._state.outcomes.values()],
            [rewrite for rewrite in self._rewrites if rewrite.made],
            [rewrite for rewrite in self._rewrites + self._repairs if not rewrite.made],
            [repair for repair in self._repairs if repair.made],
            counts,
        )

    def _guard(self, run_options: Any) -> Guard:
        if run_options is None:
            own = onnxruntime.RunOptions()
            own.add_run_config_entry("gpu_graph_id", "0")  # ORT finds this default by an exception.
            return Guard(OrtCall(own, owns_options=True), self._state.runs)
        if not isinstance(run_options, onnxruntime.RunOptions):
            raise TypeError(f"run_options must be RunOptions, not {run_options!r}")
        return Guard(OrtCall(run_options), self._state.runs)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
        *,
        stream: object = None,
    ) -> Any:
        """As ORT's. If any input is a GPU array, the outputs are CuPy arrays.

        The run then follows the work queued on `stream`, by default CuPy's current one.
        """
        if gpu_feeds.has_gpu_arrays(input_feed):
            self._validate_input(list(input_feed))
            device = self._target.device
            return gpu_feeds.run(self, device, output_names, input_feed, run_options, stream)
        if self._gives_bfloat16 or ml_dtypes_feeds.is_needed(input_feed):
            self._validate_input(list(input_feed))
            return ml_dtypes_feeds.run(self, output_names, input_feed, run_options)
        if run_options is None and not self._calls_back and interrupts.is_plain_call():
            return interrupts.watched(super().run, output_names, input_feed)
        with self._guard(run_options) as run:
            return super().run(output_names, input_feed, run.options)

    def run_with_iobinding(
        self, iobinding: Any, run_options: Any = None, *, stream: object = None
    ) -> None:
        """As ORT's, but after the work queued on `stream`, by default CuPy's current one."""
        gpu_feeds.wait_for_caller(self._target.device, stream)
        with self._guard(run_options) as run:
            super().run_with_iobinding(iobinding, run.options)

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
    ) -> Any:
        with self._guard(run_options) as run:
            return super().run_with_ort_values(output_names, input_dict_ort_values, run.options)

    def run_with_ortvaluevector(self, run_options: Any, *args: Any, **keywords: Any) -> None:
        with self._guard(run_options) as run:
            super().run_with_ortvaluevector(run.options, *args, **keywords)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[Any, Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """As ORT's, but on a Python thread, which keeps the session alive until it is done."""
        self._validate_input(list(input_feed))
        feeds = dict(input_feed)
        if gpu_feeds.has_gpu_arrays(feeds):
            gpu_feeds.wait_for_caller(self._target.device, None)

        def work() -> None:
            try:
                outputs, error = self.run(output_names, feeds, run_options), ""
            except Exception as failure:
                outputs, error = [], str(failure) or repr(failure)
            try:
                callback(outputs, user_data, error)
            except Exception:
                traceback.print_exc()  # The pool would keep it to itself.

        _background.submit(work)

    def __reduce__(self) -> tuple[Any, ...]:
        """A session pickles as its recipe, and is made again where it is loaded."""
        plain = options.to_plain(self._given_options, self._state.config)
        keywords = {
            "providers": list(self._their_providers.items()) or None,
            "device": self._device,
            "loops": self._loops,
            "optimize": self._optimize,
            "custom_ops": self._ops,
            **self._ort_keywords,
        }
        return _reopen, (type(self), self._source, plain, keywords)


def _reopen(kind: type[InferenceSession], source: Any, plain: Any, keywords: Any) -> Any:
    session = kind.__new__(kind)
    InferenceSession.__init__(session, source, options.from_plain(plain), **keywords)
    return session
