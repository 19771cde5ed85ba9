"""Takes the caller's `SessionOptions`, and gives what they hold but have no getter for.

That is their providers, config keys, sizes for open axes, and replacement weights. Each is found
by opening a tiny model, called a probe, with those options, and seeing what ONNX Runtime (ORT)
makes of it.
"""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import onnx
from onnx import helper

from .. import device, options, plugin
from ..graph import io
from ..graph.io import given, protos, weights
from ..ort import compat, loader, state
from ..ort.state import State, Target
from . import ml_dtypes_feeds

_FATAL_ONLY = 4  # ORT's quietest log level
_Axis = onnx.TensorShapeProto.Dimension
_BYTE = onnx.TensorProto.UINT8
# These entries are about the real model. If one is set, a probe gets this harmless value instead.
_NEUTRAL = {
    "ep.context_enable": "0",
    "session.collect_node_memory_stats_to_file": "",
    "session.load_model_format": "ONNX",
    "session.node_partition_config_file": "",
}


@contextmanager
def overruling_providers() -> Iterator[None]:
    """Silence ORT's warning that `providers=` replaces those in the options. Ours include them."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Specified 'providers'")
        yield


def _open(model: bytes, settings: Any, entries: dict[str, str], **keywords: Any) -> Any:
    """Open a probe with the caller's options, but so that it leaves no file and logs nothing."""
    entries = entries | {key: x for key, x in _NEUTRAL.items() if options.entry(settings, key)}
    quiet: Any = {
        "enable_profiling": False,
        "optimized_model_filepath": "",
        "log_severity_level": _FATAL_ONLY,
    }
    with options.extended(settings, entries, **quiet) as changed, overruling_providers():
        return loader.runtime().InferenceSession(
            model, changed, enable_fallback=False, read_config_from_model=False, **keywords
        )


def providers(settings: Any) -> options.Providers:
    """Return the providers that were added to the options, or that their policy selects."""
    with plugin.keeping_gpu():
        session = _open(loader.empty_model(), settings, {})
        names, provider_options = session.get_providers(), session.get_provider_options()
        del session
    names = names[:-1] or names  # ORT adds the CPU provider by itself.
    return options.providers_of([(name, provider_options.get(name, {})) for name in names], None)


def entry_keys(settings: Any) -> list[str]:
    """Return the keys of the options' config entries. ORT lists them only to a provider."""
    ours = plugin.register_target(Target(device.get("cpu"), "host"))
    provider_state = State()
    token = state.pending.set(provider_state)
    with suppress(Exception):  # By then the provider has been made.
        _open(loader.empty_model(), settings, {}, providers=[ours])
    state.pending.reset(token)
    return list(provider_state.config)


def given_for(source: io.Source, settings: Any, disabled_optimizers: Any) -> io.Given:
    """Return the sizes and weights that the options give this model.

    The probe has one input with an axis for each open size, and an empty weight for each of the
    model's. ORT fixes the former and replaces the latter wherever the options say so.
    """
    proto, holds_external = source.proto, _holds_external(settings)
    # Options that hold external weights make ORT refuse any model that lacks one of them.
    external = _external_initializers(proto) if holds_external else []
    entries = {}
    if external and not options.entry(settings, io.FOLDER_ENTRY):
        entries[io.FOLDER_ENTRY] = str(source.folder)
    axes = _distinct_open_axes(proto)
    external_names = {tensor.name for tensor in external}
    names = [name for name in _weight_names(proto) if name not in external_names]

    session = _open(
        _probe_model(proto.ir_version, axes, external, names),
        settings,
        entries,
        providers=_cheapest(settings),
        disabled_optimizers=disabled_optimizers,
    )
    shape = session.get_inputs()[0].shape
    sizes = [(axis, size) for axis, size in zip(axes, shape, strict=True) if isinstance(size, int)]
    # ORT's Python would insist on being fed the input.
    values = compat.native_session(session).run_with_ort_values({}, names, None) if names else ()
    return io.Given(
        {axis.dim_param: size for axis, size in sizes if axis.dim_param},
        {axis.denotation: size for axis, size in sizes if axis.denotation},
        {
            name: ml_dtypes_feeds.to_numpy(value)
            for name, value in zip(names, values, strict=True)
            if (value.element_type(), value.shape()) != (_BYTE, [0])
        },
        holds_external,
    )


def _holds_external(settings: Any) -> bool:
    """Return whether the options hold external weights, from `add_external_initializers`.

    The probe has one external weight whose file is missing. If the options hold any, ORT objects
    that they do not match the model, before it looks for that file. Only its text tells which.
    """
    probe = onnx.ModelProto.FromString(loader.empty_model())
    probe.graph.output.append(helper.make_tensor_value_info("ortgpu ?", _BYTE, None))
    missing = probe.graph.initializer.add(name="ortgpu ?", data_type=_BYTE, dims=[1])
    missing.data_location = missing.EXTERNAL
    missing.external_data.add(key="location", value="ortgpu has no such file")
    try:
        _open(probe.SerializeToString(), settings, {}, providers=_cheapest(settings))
    except Exception as error:
        return not compat.is_missing_weights_file(error)
    return True


def _cheapest(settings: Any) -> list[str] | None:
    """Return the `providers` that keep an accelerator in the options from starting for a probe."""
    on_cpu = settings.has_providers() and options.entry(settings, options.NO_CPU_ENTRY) != "1"
    return [plugin.CPU_PROVIDER] if on_cpu else None


def _external_initializers(proto: onnx.ModelProto) -> list[onnx.TensorProto]:
    embedded = "", weights.INSIDE
    return [x for x in proto.graph.initializer if weights.location_of(x) not in embedded]


def _distinct_open_axes(proto: onnx.ModelProto) -> list[_Axis]:
    """Return one axis for each name, and one for each denotation, of the inputs' open axes."""
    axes = list(given.open_axes(proto))
    by_name = [_Axis(dim_param=text) for text in _texts(axis.dim_param for axis in axes)]
    return by_name + [_Axis(denotation=text) for text in _texts(axis.denotation for axis in axes)]


def _weight_names(proto: onnx.ModelProto) -> list[str]:
    """Return the names of the initializers and Constants of every graph."""
    names = [tensor.name for graph in protos.graphs(proto) for tensor in graph.initializer]
    for node in protos.nodes(proto):
        if node.op_type == "Constant":
            names += node.output
    return _texts(names)


def _probe_model(
    ir_version: int, axes: list[_Axis], external: list[onnx.TensorProto], names: list[str]
) -> bytes:
    """Return a model with one input of these axes, whose outputs are that and all its weights."""
    probe = onnx.ModelProto.FromString(loader.empty_model())
    probe.ir_version = max(probe.ir_version, ir_version)
    graph = probe.graph
    (sizes,) = graph.input
    sizes.name = "ortgpu sizes"
    del sizes.type.tensor_type.shape.dim[:]
    sizes.type.tensor_type.shape.dim.extend(axes)
    graph.initializer.extend(external)
    graph.initializer.extend(onnx.TensorProto(name=x, data_type=_BYTE, dims=[0]) for x in names)
    del graph.output[:]
    for tensor in graph.initializer:
        graph.output.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, None))
    graph.output.append(sizes)
    return probe.SerializeToString()


def _texts(names: Iterable[object]) -> list[str]:
    """Return each name once, but not one that is empty or that Python could not pass to ORT.

    Protobuf gives bytes for a name that is not UTF-8.
    """
    return [text for text in dict.fromkeys(names) if text and isinstance(text, str)]
