"""Finds what `SessionOptions` hold but do not show, by opening tiny models with them."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import onnx
from onnx import helper

from .. import device, options, plugin
from ..graph import io
from ..graph.io import given, protos, weights
from ..ort import loader, state
from ..ort.state import State, Target
from . import narrow

_BYTE = onnx.TensorProto.UINT8
# Entries that are about the real model, and what stands for them here.
_NEUTRAL = {
    "ep.context_enable": "0",
    "session.collect_node_memory_stats_to_file": "",
    "session.load_model_format": "ONNX",
    "session.node_partition_config_file": "",
}


@contextmanager
def overruling_providers() -> Iterator[None]:
    """ORT warns when `providers=` replaces those in the options. Ours include them."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Specified 'providers'")
        yield


def _open(model: bytes, settings: Any, entries: dict[str, str], **keywords: Any) -> Any:
    """It leaves no file, and logs nothing."""
    entries = entries | {key: x for key, x in _NEUTRAL.items() if options.entry(settings, key)}
    quiet: Any = {
        "enable_profiling": False,
        "optimized_model_filepath": "",
        "log_severity_level": 4,
    }
    with options.extended(settings, entries, **quiet) as changed, overruling_providers():
        return loader.runtime().InferenceSession(
            model, changed, enable_fallback=False, read_config_from_model=False, **keywords
        )


def providers(settings: Any) -> options.Providers:
    """Those from `add_provider`, `add_provider_for_devices` or a selection policy."""
    with plugin.keeping_gpu():
        session = _open(loader.empty_model(), settings, {})
        names, found = session.get_providers(), session.get_provider_options()
        del session
    names = names[:-1] or names  # ORT adds the CPU provider by itself.
    return options.providers_of([(name, found.get(name, {})) for name in names], None)


def entry_keys(settings: Any) -> list[str]:
    """Only a provider is shown them."""
    ours = plugin.register_target(Target(device.get("cpu"), "host"))
    token = state.pending.set(made := State())
    with suppress(Exception):  # By then the provider has been made.
        _open(loader.empty_model(), settings, {}, providers=[ours])
    state.pending.reset(token)
    return list(made.config)


def given_for(source: io.Source, settings: Any, disabled_optimizers: Any) -> io.Given:
    """The sizes and weights that the options give this model."""
    held = _holds_external(settings)
    own = source.proto.graph.initializer if held else ()
    external = [x for x in own if weights.location_of(x) not in ("", weights.INSIDE)]
    needs_folder = external and not options.entry(settings, io.FOLDER_ENTRY)
    entries = {io.FOLDER_ENTRY: str(source.folder)} if needs_folder else {}
    return _ask(source.proto, settings, disabled_optimizers, external, entries, held)


def _holds_external(settings: Any) -> bool:
    """If they do, ORT objects to a stranger's weights before it looks for their file."""
    probe = onnx.ModelProto.FromString(loader.empty_model())
    probe.graph.output.append(helper.make_tensor_value_info("ortgpu ?", _BYTE, None))
    stranger = probe.graph.initializer.add(name="ortgpu ?", data_type=_BYTE, dims=[1])
    stranger.data_location = stranger.EXTERNAL
    stranger.external_data.add(key="location", value="ortgpu has no such file")
    try:
        _open(probe.SerializeToString(), settings, {}, providers=_cheapest(settings))
    except Exception as error:
        return "does not exist" not in str(error)
    return True


def _cheapest(settings: Any) -> list[str] | None:
    """Naming a provider keeps an accelerator of the options' from starting."""
    on_cpu = settings.has_providers() and options.entry(settings, options.NO_CPU_ENTRY) != "1"
    return ["CPUExecutionProvider"] if on_cpu else None


def _ask(
    proto: onnx.ModelProto,
    settings: Any,
    disabled_optimizers: Any,
    external: list[onnx.TensorProto],
    entries: dict[str, str],
    held: bool,
) -> io.Given:
    """The probe has an input for each open size, and an empty output for each weight's name."""
    probe = onnx.ModelProto.FromString(loader.empty_model())
    graph, taken = probe.graph, {tensor.name for tensor in external}
    probe.ir_version = max(probe.ir_version, proto.ir_version)
    axis_of, sizes_open = onnx.TensorShapeProto.Dimension, list(given.open_axes(proto))
    axes = [axis_of(dim_param=text) for text in _texts(a.dim_param for a in sizes_open)]
    axes += [axis_of(denotation=text) for text in _texts(a.denotation for a in sizes_open)]
    del graph.output[:], graph.input[0].type.tensor_type.shape.dim[:]
    graph.input[0].name = "ortgpu sizes"
    graph.input[0].type.tensor_type.shape.dim.extend(axes)
    found = [tensor.name for inner in protos.graphs(proto) for tensor in inner.initializer]
    found += (x for n in protos.nodes(proto) if n.op_type == "Constant" for x in n.output)
    names = _texts(found)
    blanks = (onnx.TensorProto(name=x, data_type=_BYTE, dims=[0]) for x in names if x not in taken)
    graph.initializer.extend([*external, *blanks])
    graph.output.extend(
        helper.make_tensor_value_info(t.name, t.data_type, None) for t in graph.initializer
    )
    graph.output.append(graph.input[0])
    keywords = {"providers": _cheapest(settings), "disabled_optimizers": disabled_optimizers}
    session = _open(probe.SerializeToString(), settings, entries, **keywords)
    shape = session.get_inputs()[0].shape
    sizes = [(axis, size) for axis, size in zip(axes, shape, strict=True) if isinstance(size, int)]
    asked = [name for name in names if name not in taken]
    # ORT's Python would insist on the input.
    values = session._sess.run_with_ort_values({}, asked, None) if asked else ()
    return io.Given(
        {axis.dim_param: size for axis, size in sizes if axis.dim_param},
        {axis.denotation: size for axis, size in sizes if axis.denotation},
        {
            name: narrow.to_numpy(value)
            for name, value in zip(asked, values, strict=True)
            if (value.element_type(), value.shape()) != (_BYTE, [0])
        },
        held,
    )


def _texts(found: Iterable[object]) -> list[str]:
    """Protobuf gives bytes for a name that is not UTF-8, which Python could not pass to ORT."""
    return [text for text in dict.fromkeys(found) if text and isinstance(text, str)]
