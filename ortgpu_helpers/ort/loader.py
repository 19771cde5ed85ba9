"""Imports ONNX Runtime (ORT), and registers the C shim with it as a plugin library.

The shim's entry points do nothing by themselves. `arm` connects them to Python, after which ORT may
load the library. `register` has it do so once for each target, under that target's name.
"""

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

OLDEST = (1, 25, 1)
"""The oldest release of ORT that works: the first in which `providers=` takes a plugin by name."""

pending_ops: ContextVar[tuple[CustomOp, ...]] = ContextVar("ops", default=())
"""The ops that this thread's next `register_custom_ops_library` adds, if not the built-in ones."""

_registration_lock = threading.RLock()
_targets: dict[str, Target] = {}  # by the name under which the library is registered
_factories: dict[int, Factory] = {}  # those that ORT has not released, by address


class UnusableRuntimeError(ImportError):
    """ORT is missing or too old. `command` is what the user should run to mend that."""

    def __init__(self, problem: str, command: str) -> None:
        super().__init__(problem, command)
        self.problem = problem
        self.command = command

    def __str__(self) -> str:
        return f"{self.problem}. Run: {self.command}"


def version_of(text: str) -> tuple[int, ...]:
    """Return the first three numbers of a version, such as (1, 26, 0) for "1.26.0.dev1"."""
    return tuple(int(number) for number in re.findall(r"[0-9]+", text)[:3])


@cache
def runtime() -> ModuleType:
    """Return the `onnxruntime` module. If it is missing or too old, the error says what to run."""
    try:
        import onnxruntime
    except ImportError as error:
        package = "onnxruntime-gpu" if driver.probe().count else "onnxruntime"
        raise UnusableRuntimeError(
            f"ONNX Runtime cannot be imported ({error})", f"pip install {package}"
        ) from error
    if version_of(onnxruntime.__version__) < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        package = getattr(onnxruntime, "package_name", "") or "onnxruntime"
        raise UnusableRuntimeError(
            f"ONNX Runtime {onnxruntime.__version__} is too old: {oldest} or later is needed",
            f"pip install -U '{package}>={oldest}'",
        )
    module: ModuleType = onnxruntime
    return module


@cache
def trivial_model() -> bytes:
    """Return a serialised model with one node, for finding out how ORT opens a session."""
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
    return onnx.parser.parse_model(text).SerializeToString()


@cache
def empty_model() -> bytes:
    """Return a serialised model with no node, which therefore opens on any provider."""
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] x) {}'
    return onnx.parser.parse_model(text).SerializeToString()


@cache
def arm(default_target: Callable[[], Target], built_in: Sequence[CustomOp]) -> str:
    """Connect the shim's entry points to Python, and return the shim's path.

    A user may register the library under any name. It then serves `default_target()`.
    """
    runtime()

    def create_factories(
        name: int, api_base: int, _logger: int, out: int, capacity: int, out_count: int
    ) -> None:
        native.bind(api_base)
        target = _targets.get(api.text_at(name))
        provider_name = target.name if target else SOURCE
        factory = Factory(
            provider_name,
            target or default_target(),
            lambda: domains_of(built_in),
            listed=not _is_registered(provider_name),
        )
        if capacity:
            _factories[factory.address] = factory
            api.put(out, factory.address)
        api.put(out_count, min(capacity, 1))

    def release_factory(address: int) -> None:
        del _factories[address]  # The struct stays, for the sessions that outlive it.

    def register_ops(options: int, api_base: int) -> None:
        native.bind(api_base)
        for domain in domains_of(pending_ops.get() or built_in):
            api.call("AddCustomOpDomain", options, domain)

    entry_points = {
        "ortgpu_create_factories": native.gate(create_factories, 6),
        "ortgpu_release_factory": native.gate(release_factory, 1, native.Returns.PLAIN),
        "ortgpu_register_ops": native.gate(register_ops, 2),
    }
    for variable, gate in entry_points.items():
        api.put(native.symbol(variable), gate)
    # Exit handlers run last to first, so all runs are stopped before the gates close.
    atexit.register(native.close_gates)
    interrupts.arm()
    return native.library_path()


def _is_registered(name: str) -> bool:
    return any(factory.name == name and factory.listed for factory in _factories.values())


def register(target: Target | None) -> str:
    """Register a target with ORT unless it already is, and return its name for `providers=`.

    None stands for the default target.
    """
    name = target.name if target else SOURCE
    with _registration_lock:
        if not _is_registered(name):
            if target:
                _targets[name] = target
            runtime().register_execution_provider_library(name, native.library_path())
    return name
