"""Everything that we rely on in ONNX Runtime (ORT) beyond its documented interface.

That is some private names of its Python package, and the wording of some errors that have no type
of their own. A release may change any of them. tests/ort/test_compat.py tries each on the installed
ORT, so that such a change fails a test that names it, and is mended in this file alone.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

TERMINATED = "terminate flag being set to true"
"""A phrase in the error of a run that `RunOptions.terminate` has stopped. Our nodes use it too."""
_MISSING_FILE = "does not exist"


def is_terminated(error: BaseException | None) -> bool:
    """Return whether this is the error of a run that `RunOptions.terminate` has stopped."""
    return TERMINATED in str(error)


def is_missing_weights_file(error: BaseException) -> bool:
    """Return whether ORT refused a model because it found no file for an external tensor."""
    return _MISSING_FILE in str(error)


def error_types() -> Any:
    """Return the module that has ORT's exception for each status, such as `InvalidGraph`."""
    from onnxruntime.capi import onnxruntime_pybind11_state

    return onnxruntime_pybind11_state


def normalize_providers(
    providers: Any, provider_options: Any, available: Sequence[str]
) -> dict[str, dict[str, str]]:
    """Return each provider's options by its name, given the arguments of `InferenceSession`.

    It raises and warns as ORT's own session does.
    """
    from onnxruntime.capi.onnxruntime_inference_collection import check_and_normalize_provider_args

    names, options = check_and_normalize_provider_args(providers, provider_options, available)
    return dict(zip(names, options, strict=True))


def copy_session_options(options: Any, model: bytes) -> Any:
    """Return a copy of `SessionOptions`, without their providers and custom-op libraries.

    ORT copies options only into a session. So this makes one for `model`, which may be any valid
    model, and never initialises it.
    """
    from onnxruntime.capi import _pybind_state

    is_path = reads_options_from_model = False
    session = _pybind_state.InferenceSession(options, model, is_path, reads_options_from_model)
    return session.session_options


def native_session(session: Any) -> Any:
    """Return the C++ object inside a session. Its `run` methods skip the checks of ORT's Python."""
    return session._sess


def require_inputs(session: Any, names: Iterable[str]) -> None:
    """Raise ORT's own error if a run that feeds these names lacks a required input."""
    session._validate_input(list(names))


def record_origin(session: Any, model: object, options: Any) -> None:
    """Make a session remember the caller's model and options, in place of those that ORT got.

    ORT's Python opens the session again from these, as in `set_providers`.
    """
    session._model_path = str(model) if isinstance(model, Path) else None
    session._model_bytes = model if isinstance(model, bytes) else None
    session._sess_options_initial = options


def show_options(session: Any, options: Any) -> None:
    """Make a session's `get_session_options` return these options."""
    session._sess_options = options
