"""Run ONNX Loop and Scan fast on NVIDIA GPUs.

The names in `__all__` are the public interface; every other module is private. Each loads on first
use, so importing the package needs neither CuPy nor ONNX Runtime.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import imports
from .version import __version__ as __version__

if TYPE_CHECKING:
    from . import raw
    from .arrays import concatenate, stack, transpose
    from .compiling import compile_model
    from .ort.custom import OpArg, custom_op
    from .pipeline import optimize, prepare
    from .plugin import (
        LoopKernelHelper,
        ScanKernelHelper,
        get_ep_name,
        get_ep_names,
        get_library_path,
        register,
    )
    from .session import InferenceSession

__all__ = [
    "FallbackWarning",
    "InferenceSession",
    "LoopKernelHelper",
    "OpArg",
    "ScanKernelHelper",
    "compile_model",
    "concatenate",
    "custom_op",
    "get_ep_name",
    "get_ep_names",
    "get_library_path",
    "optimize",
    "prepare",
    "raw",
    "register",
    "stack",
    "transpose",
]


class FallbackWarning(UserWarning):
    """A model's loops could not be processed, so ONNX Runtime runs it as it was given."""


_HOMES = {
    "arrays": "concatenate stack transpose",
    "compiling": "compile_model",
    "ort.custom": "OpArg custom_op",
    "pipeline": "optimize prepare",
    "plugin": "LoopKernelHelper ScanKernelHelper get_ep_name get_ep_names "
    "get_library_path register",
    "session": "InferenceSession",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "raw":
            return import_module(".raw", __name__)
        for home, names in _HOMES.items():
            if name in names.split():
                is_light = home == "arrays"
                module = import_module(".arrays", __name__) if is_light else imports.load(home)
                globals()[name] = getattr(module, name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
