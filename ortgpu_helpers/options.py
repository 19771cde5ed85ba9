"""Takes the caller's `SessionOptions` and providers, and gives them with our needs added.

The caller's own options are changed only where a copy would lose something, and then only while
the session is made.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import onnx

from .builtin_ops import BUILT_IN
from .graph.io import protos
from .ort import compat, loader
from .ort.capi import native
from .ort.custom import CustomOp

Providers = dict[str, dict[str, str]]  # in order, each with its options

NO_CPU_ENTRY = "session.disable_cpu_ep_fallback"
_ORT_DOMAINS = "ai.onnx.ml", "com.microsoft"  # ORT has their operators built in.

_editing = threading.RLock()  # It is held while a caller's own options are changed.
# ONNX Runtime (ORT) cannot remove ops from options, so we remember which each object has.
_ops_added: WeakKeyDictionary[Any, tuple[CustomOp, ...]] = WeakKeyDictionary()


def providers_of(providers: Any, provider_options: Any) -> Providers:
    """Return the caller's providers, checked by ORT's own rules, without ours."""
    if isinstance(providers, str):
        raise TypeError(f"providers must be a list, such as [{providers!r}]")
    available = loader.runtime().get_available_providers()
    named = [p[0] if isinstance(p, tuple) and p else p for p in providers or ()]
    ours = [name for name in named if str(name).startswith("OrtGpuHelpers")]
    normalized = compat.normalize_providers(providers, provider_options, available + ours)
    return {name: options for name, options in normalized.items() if name not in ours}


def entry(options: Any, key: str) -> str:
    """Return a config entry, or "" if it is not set or there are no options."""
    try:
        return str(options.get_session_config_entry(key)) if options is not None else ""
    except RuntimeError:
        return ""


def checked_ops(custom_ops: Sequence[CustomOp]) -> tuple[CustomOp, ...]:
    """Return each of the caller's `custom_ops` once. Raises `TypeError` for anything else."""
    if isinstance(custom_ops, CustomOp):
        raise TypeError("custom_ops must be a list of ops")
    ops = tuple(dict.fromkeys(custom_ops))
    for op in ops:
        if not isinstance(op, CustomOp):
            raise TypeError(f"custom_ops holds {op!r}, which was not made by `custom_op`")
    return ops


def ops_for(model: onnx.ModelProto, given: Sequence[CustomOp]) -> tuple[tuple[CustomOp, ...], bool]:
    """Return our ops that the model uses, and whether it also uses another library's."""
    used = {(node.domain, node.op_type) for node in protos.nodes(model)}
    used -= {(function.domain, function.name) for function in model.functions}
    opsets = [opset for function in model.functions for opset in function.opset_import]
    imports = {opset.domain: opset.version for opset in (*opsets, *model.opset_import)}
    ops = [op for op in (*given, *BUILT_IN) if (op.domain, op.name) in used]
    # ORT keeps one schema for a name, so of several versions it gets the one in use.
    fitting = [op for op in ops if op.versions[0] <= imports.get(op.domain, 0) <= op.versions[1]]
    served = {(op.domain, op.name) for op in fitting}
    chosen = tuple(op for op in ops if op in fitting or (op.domain, op.name) not in served)
    other_domains = {domain for domain, _ in used - {(op.domain, op.name) for op in ops}}
    return chosen, any(domain and not domain.startswith(_ORT_DOMAINS) for domain in other_domains)


def can_copy(options: Any) -> bool:
    """Return whether `copy_of` works on these options, and loses no provider."""
    return not options.has_providers() and entry(options, "session.load_model_format") != "ORT"


def copy_of(options: Any) -> Any:
    """Return a copy of the options, without their providers and custom-op libraries."""
    with _editing:
        profiling, options.enable_profiling = options.enable_profiling, False
        try:
            copy = compat.copy_session_options(options, loader.trivial_model())
        finally:
            options.enable_profiling = profiling
    copy.enable_profiling = profiling
    return copy


@contextmanager
def extended(
    options: Any,
    entries: Mapping[str, str],
    ops: tuple[CustomOp, ...] = (),
    *,
    foreign_ops: bool = False,
    **properties: object,
) -> Iterator[Any]:
    """Yield options with these config entries, ops and properties.

    They are a copy if possible. Otherwise the caller's own are changed, and put back afterwards but
    for the ops. `foreign_ops` says that the model needs a custom-op library, which a copy loses.
    """
    if not entries and not ops and not properties:
        yield options
        return
    with ExitStack() as stack:
        if options is not None and (foreign_ops or not can_copy(options)):
            stack.enter_context(_editing)
            stack.callback(add, options, {key: entry(options, key) for key in entries}, ())
            for name in properties:
                stack.callback(setattr, options, name, getattr(options, name))
        else:
            options = loader.runtime().SessionOptions() if options is None else copy_of(options)
        add(options, entries, ops)
        for name, value in properties.items():
            setattr(options, name, value)
        yield options


def add(options: Any, entries: Mapping[str, str], ops: tuple[CustomOp, ...]) -> None:
    """Add config entries and custom ops to the options themselves."""
    for key, value in entries.items():
        if entry(options, key) != value:
            options.add_session_config_entry(key, value)
    if not ops or _ops_added.get(options) == ops:
        return
    if options in _ops_added:
        raise ValueError("these SessionOptions hold other custom ops of ours already: use new ones")
    token = loader.pending_ops.set(ops)
    try:
        options.register_custom_ops_library(native.library_path())
    finally:
        loader.pending_ops.reset(token)
    _ops_added[options] = ops
