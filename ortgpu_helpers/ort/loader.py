"""Imports ONNX Runtime, arms the shim, and registers a factory for each target in use."""

import atexit
import re
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache
from types import ModuleType

import onnx.parser

from ..device import driver
from ..fuse.context.stored import SOURCE
from . import interrupts
from .capi import api, native
from .custom import CustomOp
from .custom.structs import domains_of
from .factory import Factory
from .state import Target

OLDEST = (1, 25, 1)  # the first in which `providers=` takes a plugin by name

_lock = threading.RLock()
_targets: dict[str, Target] = {}  # by registration name
_factories: dict[int, Factory] = {}
# The ops that the next `register_custom_ops_library` adds, if not just the built-in ones.
pending_ops: ContextVar[tuple[CustomOp, ...]] = ContextVar("ops", default=())


def version_of(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"[0-9]+", text)[:3])


@cache
def runtime() -> ModuleType:
    """The `onnxruntime` module, or an error with the command that installs it."""
    try:
        import onnxruntime
    except ImportError as error:
        package = "onnxruntime-gpu" if driver.probe().count else "onnxruntime"
        raise ImportError(
            f"ONNX Runtime cannot be imported ({error}). Run: pip install {package}"
        ) from error
    if version_of(onnxruntime.__version__) < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        name = getattr(onnxruntime, "package_name", "") or "onnxruntime"
        raise ImportError(
            f"ONNX Runtime {onnxruntime.__version__} is too old: {oldest} or later is needed. "
            f"Run: pip install -U '{name}>={oldest}'"
        )
    module: ModuleType = onnxruntime
    return module


@cache
def trivial_model() -> bytes:
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
    return onnx.parser.parse_model(text).SerializeToString()


@cache
def empty_model() -> bytes:
    """It has no node, so any provider will do for it."""
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] x) {}'
    return onnx.parser.parse_model(text).SerializeToString()


@cache
def arm(default: Callable[[], Target], built_in: Sequence[CustomOp]) -> str:
    """Make the library usable, and return its path.

    Registered under a name that is not one of ours, it offers the `default` target.
    """
    runtime()

    def create(name: int, base: int, _logger: int, out: int, room: int, count: int) -> None:
        native.bind(base)
        target = _targets.get(api.text_at(name))
        public = target.name if target else SOURCE
        factory = Factory(
            public, target or default(), lambda: domains_of(built_in), listed=not _has(public)
        )
        if room:
            _factories[factory.address] = factory
            api.put(out, factory.address)
        api.put(count, min(room, 1))

    def release(factory: int) -> None:
        del _factories[factory]  # The struct stays, for the sessions that outlive it.

    def register_ops(options: int, base: int) -> None:
        native.bind(base)
        for domain in domains_of(pending_ops.get() or built_in):
            api.call("AddCustomOpDomain", options, domain)

    hooks = {
        "create_factories": native.gate(create, 6),
        "release_factory": native.gate(release, 1, native.PLAIN),
        "register_ops": native.gate(register_ops, 2),
    }
    for name, address in hooks.items():
        api.put(native.symbol(f"ortgpu_{name}"), address)
    atexit.register(native.close_gates)
    interrupts.arm()  # At exit it stops all runs, before the gates close.
    return native.library_path()


def _has(name: str) -> bool:
    return any(factory.name == name and factory.listed for factory in _factories.values())


def register(target: Target | None) -> str:
    """Register a target, or else the default one, if that is still to do. Returns its name."""
    name = target.name if target else SOURCE
    with _lock:
        if not _has(name):
            if target:
                _targets[name] = target
            runtime().register_execution_provider_library(name, native.library_path())
    return name
