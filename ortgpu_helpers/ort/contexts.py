"""Recognises, reads and saves our EPContext nodes through ONNX Runtime's (ORT's) C API.

EPContext is ORT's operator for a node that only one provider understands. We use it for two things,
which its `source` attribute tells apart: a fused loop, whose "context" is the stored loop, and a
switch. `fuse/context/` defines both, and makes them in an ONNX graph.
"""

import ctypes
import re
from pathlib import Path

from ..fuse import aot
from ..fuse.context import stored, switch
from .capi import api, values
from .capi.values import AttributeType
from .state import State

DOMAIN, OP_TYPE = "com.microsoft", "EPContext"
COMPATIBILITY_INFO = f"ortgpu_helpers;format={stored.VERSION}"
"""What ORT writes into a compiled model's metadata, and may later ask us to judge."""


def format_version(compatibility_info: str) -> int | None:
    """Return the version of the stored format that such metadata names, or None if not ours."""
    match = re.match(r"ortgpu_helpers;format=([0-9]{1,9})", compatibility_info)
    return int(match[1]) if match else None


def _attribute(node: int, name: str, kind: AttributeType, default: int | bytes) -> int | bytes:
    """Return an attribute's value, or the default if the node has none of that name and type."""
    attribute = values.attributes_of(node).get(name)
    if attribute is None or attribute.type != kind:
        return default
    value: int | bytes = values.read_attribute(attribute)
    return value


def _string_attribute(node: int, name: str) -> bytes:
    return bytes(_attribute(node, name, AttributeType.STRING, b""))


def _loop_name(node: int) -> str:
    return _string_attribute(node, "partition_name").decode(errors="replace")


def is_fused_loop(node: int) -> bool:
    """Return whether an EPContext node stands for one of our fused loops."""
    return _string_attribute(node, "source") == stored.SOURCE.encode()


def switched_loop(node: int) -> str | None:
    """Return the name of the loop that an EPContext node switches, or None if it is no switch."""
    is_switch = _string_attribute(node, "source") == switch.SOURCE.encode()
    return _loop_name(node) if is_switch else None


def read(node: int, folder: Path | None) -> tuple[str, stored.Context]:
    """Return a fused loop's name and context. A side file is looked for in `folder`."""
    name = _loop_name(node)
    embedded = bool(_attribute(node, "embed_mode", AttributeType.INT, 1))
    data = _string_attribute(node, "ep_cache_context")
    return name, stored.read(name, data, folder, embedded=embedded)


def save(name: str, context: stored.Context, node: int, fused_node: int, state: State) -> int:
    """Return a new OrtNode that stands for `node` in a compiled model, with its machine code.

    `fused_node` is ORT's own replacement for `node`, whose name the new node must have.
    """
    attributes = _stored_attributes(name, context, state)
    handles = (ctypes.c_size_t * len(attributes))(
        *(_create_attribute(key, value) for key, value in attributes.items())
    )
    # The stored loop takes its inputs and outputs by position, so all stay, and in their order.
    inputs = api.strings([text.encode() for text in values.names_of("Node_GetInputs", node)])
    outputs = api.strings([text.encode() for text in values.names_of("Node_GetOutputs", node)])
    return api.get(
        "CreateNode",
        OP_TYPE.encode(),
        DOMAIN.encode(),
        api.get("Node_GetName", fused_node),
        inputs,
        len(inputs),
        outputs,
        len(outputs),
        handles,
        len(handles),
    )


def _create_attribute(name: str, value: int | str | bytes) -> int:
    """Return a new OrtOpAttr."""
    if isinstance(value, int):
        number = ctypes.byref(ctypes.c_int64(value))
        return api.get("CreateOpAttr", name.encode(), number, 1, AttributeType.INT)
    data = value.encode() if isinstance(value, str) else value
    return api.get("CreateOpAttr", name.encode(), data, len(data), AttributeType.STRING)


def _stored_attributes(name: str, context: stored.Context, state: State) -> stored.Attributes:
    """Compile a loop ahead of time, and store it where the session's options say."""
    context = aot.with_binaries(context, aot.architectures(state.architectures))
    # With no output path there is no folder for a side file, so the context is embedded.
    model_path = state.config.get("ep.context_file_path")
    if not model_path or state.config.get("ep.context_embed_mode", "0") != "0":
        return stored.store(name, context, None)
    side_files = state.side or stored.SideFiles(Path(model_path).parent, Path(model_path).stem)
    return stored.store(name, context, side_files)
