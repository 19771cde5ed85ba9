"""Imports the heavy part of this package in half the time that it would otherwise take.

onnx-ir imports SymPy, for arithmetic on named sizes that we never ask of it. That takes longer than
all our other imports together, and 35 MiB. So while onnx-ir is imported, a stand-in takes SymPy's
place. It imports the real one as soon as anything is called on it.
"""

import gc
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_LISTED_FUNCTIONS = frozenset({"Max", "Min", "Mod", "floor", "sqrt"})
"""onnx-ir puts these in a table while it is imported, and calls them only later."""


class _DeferredSympy(ModuleType):
    is_deferring = True

    def __getattr__(self, name: str) -> Any:
        if self.is_deferring and name.startswith("__"):
            raise AttributeError(name)  # The import system asks a module about itself.
        if self.is_deferring and name in _LISTED_FUNCTIONS:
            return lambda *args, **keywords: getattr(self, name)(*args, **keywords)
        self.step_aside()
        return getattr(import_module("sympy"), name)

    def step_aside(self) -> None:
        self.is_deferring = False
        if sys.modules.get("sympy") is self:
            del sys.modules["sympy"]


def load(name: str) -> ModuleType:
    """Import one of this package's modules that needs onnx-ir."""
    collects = gc.isenabled()
    gc.disable()  # Imports make many objects and no garbage.
    try:
        if "onnx_ir" not in sys.modules and "sympy" not in sys.modules:
            stand_in = sys.modules["sympy"] = _DeferredSympy("sympy")
            try:
                import_module("onnx_ir")
            finally:
                stand_in.step_aside()
        return import_module(f"{__package__}.{name}")
    finally:
        if collects:
            gc.enable()
