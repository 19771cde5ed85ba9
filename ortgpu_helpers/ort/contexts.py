"""Our EPContext nodes through the C API: recognising, reading and saving them."""

import ctypes
from pathlib import Path

from ..fuse import aot
from ..fuse.context import stored, switch
from .capi import api, values
from .state import State


def _attribute(node: int, name: str, kind: int, default: int | bytes) -> int | bytes:
    found = values.attributes_of(node).get(name)
    value: int | bytes = values.read_attribute(*found) if found and found[0] == kind else default
    return value


def _text(node: int, name: str) -> bytes:
    return bytes(_attribute(node, name, values.STRING, b""))


def is_ours(node: int) -> bool:
    return _text(node, "source") == stored.SOURCE.encode()


def switch_of(node: int) -> str | None:
    """The fused node's name, if this is a switch."""
    is_switch = _text(node, "source") == switch.SOURCE.encode()
    return _text(node, "partition_name").decode(errors="replace") if is_switch else None


def read(node: int, folder: Path | None) -> tuple[str, stored.Context]:
    """The loop's name and context."""
    name = _text(node, "partition_name").decode(errors="replace")
    embedded = bool(_attribute(node, "embed_mode", values.INT, 1))
    return name, stored.read(name, _text(node, "ep_cache_context"), folder, embedded=embedded)


def save(name: str, context: stored.Context, node: int, fused: int, state: State) -> int:
    """The node that stands for `node` in a compiled model. ORT wants it named as `fused`."""
    attributes = _store(name, context, state)
    handles = (ctypes.c_size_t * len(attributes))()
    for index, (key, value) in enumerate(attributes.items()):
        if isinstance(value, int):
            content: tuple[object, int, int] = ctypes.byref(ctypes.c_int64(value)), 1, values.INT
        else:
            data = value.encode() if isinstance(value, str) else value
            content = data, len(data), values.STRING
        handles[index] = api.get("CreateOpAttr", key.encode(), *content)
    # The stored loop takes its inputs and outputs by position, so all stay, and in their order.
    inputs, outputs = (
        api.strings([text.encode() for text in values.names_of(f"Node_Get{side}", node)])
        for side in ("Inputs", "Outputs")
    )
    title = b"EPContext", b"com.microsoft", api.get("Node_GetName", fused)
    ends = inputs, len(inputs), outputs, len(outputs)
    return api.get("CreateNode", *title, *ends, handles, len(handles))


def _store(name: str, context: stored.Context, state: State) -> stored.Attributes:
    context = aot.with_binaries(context, aot.architectures(state.architectures))
    # With no output path there is no folder for a side file, so the context is embedded.
    model = state.config.get("ep.context_file_path")
    if not model or state.config.get("ep.context_embed_mode", "0") != "0":
        return stored.store(name, context, None)
    side = state.side or stored.SideFiles(Path(model).parent, Path(model).stem)
    return stored.store(name, context, side)
