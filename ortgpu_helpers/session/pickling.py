"""Session options as plain data. ORT's own cannot be pickled."""

from typing import Any

import numpy as np

from .. import options
from ..graph import io
from ..ort import loader
from . import narrow, probes
from .staging import Recipe

_PROPERTIES = """enable_cpu_mem_arena enable_mem_pattern enable_mem_reuse
    enable_profiling execution_mode execution_order graph_optimization_level
    inter_op_num_threads intra_op_num_threads log_severity_level
    log_verbosity_level logid optimized_model_filepath profile_file_prefix
    use_deterministic_compute use_per_session_threads""".split()


def to_plain(recipe: Recipe) -> dict[str, Any] | None:
    if (settings := recipe.settings) is None:
        return None
    with recipe.source() as source:
        given = io.Given() if source.is_ort_format else recipe.given(source)
    if given.holds_external:
        raise TypeError("a session cannot be pickled if its options hold external initializers")
    return {
        "properties": {name: getattr(settings, name) for name in _PROPERTIES},
        "entries": {key: x for key in probes.entry_keys(settings) if (x := recipe.entry(key))},
        "sizes_by_name": given.sizes_by_name,
        "sizes_by_denotation": given.sizes_by_denotation,
        "weights": given.weights,
    }


def from_plain(plain: dict[str, Any] | None) -> tuple[Any, object]:
    """The options, and what must live as long as their sessions."""
    if plain is None:
        return None, None
    runtime, kept = loader.runtime(), []
    settings = runtime.SessionOptions()
    for name, value in plain["properties"].items():
        setattr(settings, name, value)
    options.add(settings, plain["entries"], ())
    for key in "name", "denotation":
        for axis in plain.get(f"sizes_by_{key}", {}).items():
            getattr(settings, f"add_free_dimension_override_by_{key}")(*axis)
    for name, array in plain.get("weights", {}).items():
        value = narrow.to_ort(array)
        kept.append(
            runtime.OrtValue.ortvalue_from_numpy(value) if isinstance(value, np.ndarray) else value
        )
        settings.add_initializer(name, kept[-1])
    return settings, kept
