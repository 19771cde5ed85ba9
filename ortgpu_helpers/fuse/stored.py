"""The stored format: what an EPContext node of ours holds. `docs/compiled-models.md` describes it.

Every later release must open what this file has ever written.
"""

import hashlib
import json
import logging
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

SOURCE = "OrtGpuHelpersExecutionProvider"  # The `source` attribute that marks a node as ours.
VERSION = 1
_MAGIC = b"ORTGPUCX"
_HEADER = struct.Struct("<8sIQ32s")  # magic, version, size of the index, SHA-256 of all the rest

# A context is binary, as other providers' are. onnx-ir handles that, but would warn each time.
logging.getLogger("onnx_ir.serde").addFilter(lambda r: "ep_cache_context" not in r.getMessage())

Binaries = Mapping[str, Mapping[str, bytes]]  # by architecture, then by `source_key`
Attributes = dict[str, int | str | bytes]


class ContextError(ValueError):
    """A stored context cannot be used."""


@dataclass(frozen=True)
class Context:
    """A loop's own ONNX, and any machine code made for it."""

    loop: bytes
    binaries: Binaries = field(default_factory=dict)
    force: bool = False  # Fuse even where going step by step is expected to be faster.


def encode(context: Context) -> bytes:
    kernels = [
        (arch, key, code)
        for arch, codes in sorted(context.binaries.items())
        for key, code in sorted(codes.items())
    ]
    index = {
        "loop": len(context.loop),
        "force": context.force,
        "kernels": [{"arch": arch, "key": key, "size": len(code)} for arch, key, code in kernels],
    }
    text = json.dumps(index, separators=(",", ":")).encode()
    body = b"".join([text, context.loop, *(code for *_, code in kernels)])
    return _HEADER.pack(_MAGIC, VERSION, len(text), hashlib.sha256(body).digest()) + body


def decode(data: bytes) -> Context:
    if not data.startswith(_MAGIC[: len(data)]):
        raise ContextError("the context is damaged: it does not start as ours do")
    if len(data) < _HEADER.size:
        raise ContextError(f"the context is truncated: it has {len(data)} bytes")
    _, version, size, checksum = _HEADER.unpack_from(data)
    if version > VERSION:
        raise ContextError(
            f"the context has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade ortgpu-helpers, or compile the model again"
        )
    body = memoryview(data)[_HEADER.size :]
    if version < 1 or hashlib.sha256(body).digest() != checksum:
        raise ContextError("the context is truncated or altered: its checksum does not match")
    try:
        index = json.loads(bytes(body[:size]))
        at = size + index["loop"]
        loop = bytes(body[size:at])
        binaries: dict[str, dict[str, bytes]] = {}
        for kernel in index["kernels"]:
            code, at = bytes(body[at : at + kernel["size"]]), at + kernel["size"]
            binaries.setdefault(kernel["arch"], {})[kernel["key"]] = code
        force = bool(index["force"])
    except (ValueError, KeyError, TypeError) as error:
        raise ContextError(f"the context is altered: its index is damaged ({error})") from None
    if at != len(body):
        raise ContextError("the context is altered: its index does not match its size")
    return Context(loop, binaries, force)


def attributes(name: str, content: bytes, *, embedded: bool = True) -> Attributes:
    """Those of a node whose `content` is an encoded context, or else the name of its file."""
    return {
        "ep_cache_context": content,
        "embed_mode": int(embedded),
        "main_context": 1,
        "source": SOURCE,
        "partition_name": name,
    }


def set_content(node: ir.Node, content: bytes, *, embedded: bool = True) -> None:
    for key, value in attributes(node.name or "", content, embedded=embedded).items():
        kind = ir.AttributeType.INT if isinstance(value, int) else ir.AttributeType.STRING
        node.attributes[key] = ir.Attr(key, kind, value)


def make_node(name: str, inputs: Sequence[ir.Value], num_outputs: int, context: Context) -> ir.Node:
    node = ir.Node("com.microsoft", "EPContext", inputs, num_outputs=num_outputs, name=name)
    set_content(node, encode(context))
    return node


def is_ours(node: ir.Node) -> bool:
    source = node.attributes.get("source")
    is_context = (node.domain, node.op_type) == ("com.microsoft", "EPContext")
    return is_context and source is not None and source.value == SOURCE
