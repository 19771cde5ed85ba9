"""Takes a session's options and gives plain data, and back. ONNX Runtime's cannot be pickled."""

from typing import Any

import numpy as np

from .. import options
from ..graph import io
from ..ort import loader
from . import ml_dtypes_feeds, probes
from .staging import Recipe

_PROPERTIES = """enable_cpu_mem_arena enable_mem_pattern enable_mem_reuse
    enable_profiling execution_mode execution_order graph_optimization_level
    inter_op_num_threads intra_op_num_threads log_severity_level
    log_verbosity_level logid optimized_model_filepath profile_file_prefix
    use_deterministic_compute use_per_session_threads""".split()


def to_plain(recipe: Recipe) -> dict[str, Any] | None:
    """Return all that can be read of the recipe's SessionOptions, or None if it has none."""
    settings = recipe.settings
    if settings is None:
        return None
    with recipe.source() as source:
        given = io.Given() if source.is_ort_format else recipe.given(source)
    if given.holds_external:
        raise TypeError("a session cannot be pickled if its options hold external initializers")
    entries = {key: recipe.entry(key) for key in probes.entry_keys(settings)}
    return {
        "properties": {name: getattr(settings, name) for name in _PROPERTIES},
        "entries": {key: value for key, value in entries.items() if value},
        "sizes_by_name": given.sizes_by_name,
        "sizes_by_denotation": given.sizes_by_denotation,
        "weights": given.weights,
    }


def from_plain(plain: dict[str, Any] | None) -> tuple[Any, object]:
    """Return new SessionOptions, and the weights that must live as long as their sessions."""
    if plain is None:
        return None, None
    runtime, weights = loader.runtime(), []
    settings = runtime.SessionOptions()
    for name, value in plain["properties"].items():
        setattr(settings, name, value)
    options.add(settings, plain["entries"], ())
    for name, size in plain.get("sizes_by_name", {}).items():
        settings.add_free_dimension_override_by_name(name, size)
    for denotation, size in plain.get("sizes_by_denotation", {}).items():
        settings.add_free_dimension_override_by_denotation(denotation, size)
    for name, array in plain.get("weights", {}).items():
        value = ml_dtypes_feeds.to_ort(array)
        if isinstance(value, np.ndarray):
            value = runtime.OrtValue.ortvalue_from_numpy(value)
        settings.add_initializer(name, value)
        weights.append(value)
    return settings, weights
