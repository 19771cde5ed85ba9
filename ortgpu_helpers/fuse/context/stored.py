"""The stored format, which takes a `Context` to the attributes of an EPContext node, and back.

An encoded context has four parts, one after another:

    header      the magic bytes, the version, the size of the index, and a SHA-256 of all the rest
    index       JSON with the size of the loop, and each kernel's architecture, key and size
    loop        a serialised ONNX model
    kernels     the machine code of each kernel, in the order of the index

Those bytes are either embedded in the node, or written to a *side file* near the model, which the
node then names. `docs/compiled-models.md` describes the format for users.

Every later release must open what this file has ever written.
"""

import base64
import hashlib
import json
import logging
import os
import re
import struct
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

SOURCE = "OrtGpuHelpersExecutionProvider"  # The `source` attribute that marks a node as ours.
VERSION = 1
# The model's metadata key for the kernels that its unfused loops and `ortgpu` ops need.
KERNELS_KEY = "ortgpu_helpers.kernels"
_MAGIC = b"ORTGPUCX"
_HEADER = struct.Struct("<8sIQ32s")  # magic, version, size of the index, SHA-256 of all the rest

_FINGERPRINT_DIGITS = 16  # hexadecimal digits of the checksum, in the name of a side file
_FINGERPRINTED_NAME = re.compile(rf"_([0-9a-f]{{{_FINGERPRINT_DIGITS}}})\.ortgpu$")
_MAX_PATH_BYTES = 4096  # Linux opens no longer path.
_MAX_QUOTED_CHARACTERS = 200  # of a damaged path, in an error message

# A context is binary, as other providers' are. onnx-ir handles that, but would warn each time.
logging.getLogger("onnx_ir.serde").addFilter(lambda r: "ep_cache_context" not in r.getMessage())

Binaries = Mapping[str, Mapping[str, bytes]]
"""Machine code, by GPU architecture and then by the `source_key` of a kernel's source."""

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
    """Return the bytes of a context. Equal contexts give equal bytes."""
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
    """Return the context that these bytes encode. Raise `ContextError` if they are damaged."""
    body, index_size = _checked_body(data)
    try:
        index = json.loads(bytes(body[:index_size]))
        offset = index_size + index["loop"]
        loop = bytes(body[index_size:offset])
        binaries: dict[str, dict[str, bytes]] = {}
        for kernel in index["kernels"]:
            end = offset + kernel["size"]
            binaries.setdefault(kernel["arch"], {})[kernel["key"]] = bytes(body[offset:end])
            offset = end
        force = bool(index["force"])
    except (ValueError, KeyError, TypeError) as error:
        raise ContextError(f"the context is altered: its index is damaged ({error})") from None
    if offset != len(body):
        raise ContextError("the context is altered: its index does not match its size")
    return Context(loop, binaries, force)


def _checked_body(data: bytes) -> tuple[memoryview, int]:
    """Check the header and the checksum. Return what follows the header, and the index's size."""
    if not data.startswith(_MAGIC[: len(data)]):
        raise ContextError("the context is damaged: it does not start as ours do")
    if len(data) < _HEADER.size:
        raise ContextError(f"the context is truncated: it has {len(data)} bytes")
    _, version, index_size, checksum = _HEADER.unpack_from(data)
    if version > VERSION:
        raise ContextError(
            f"the context has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade ortgpu-helpers, or compile the model again"
        )
    body = memoryview(data)[_HEADER.size :]
    if version < 1 or hashlib.sha256(body).digest() != checksum:
        raise ContextError("the context is truncated or altered: its checksum does not match")
    return body, index_size


def attributes(name: str, content: bytes, *, embedded: bool = True) -> Attributes:
    """Return a fused node's attributes. `content` is an encoded context, or a side file's path."""
    return {
        "ep_cache_context": content,
        "embed_mode": int(embedded),
        "main_context": 1,
        "source": SOURCE,
        "partition_name": name,
    }


@dataclass(frozen=True)
class SideFiles:
    """Where contexts go when they are not embedded."""

    folder: Path
    stem: str
    """How the name of each file starts."""
    prefix: str = ""
    """The relative path from the model's folder to `folder`."""


def _fingerprint(data: bytes) -> str:
    """Return the start of an encoded context's checksum, in hexadecimal."""
    checksum: bytes = _HEADER.unpack_from(data)[-1]
    return checksum.hex()[:_FINGERPRINT_DIGITS]


def store(name: str, context: Context, side: SideFiles | None) -> Attributes:
    """Return the attributes of a fused node, and write its side file if `side` is given.

    The file is named by its contents and appears at once, so writing it harms no existing model.
    """
    data = encode(context)
    if side is None:
        return attributes(name, data)
    file = f"{side.stem}_{_fingerprint(data)}.ortgpu"
    with tempfile.TemporaryDirectory(dir=side.folder) as scratch:
        Path(scratch, file).write_bytes(data)
        Path(scratch, file).replace(side.folder / file)
    return attributes(name, str(PurePosixPath(side.prefix, file)).encode(), embedded=False)


def read(name: str, content: bytes, folder: Path | None, *, embedded: bool) -> Context:
    """Return the context of the node `name`, whose `ep_cache_context` attribute is `content`."""
    try:
        return decode(content) if embedded else _read_side_file(content, folder)
    except ContextError as error:
        raise ContextError(f"EPContext {name!r}: {error}") from None


def _read_side_file(content: bytes, folder: Path | None) -> Context:
    """Read the side file that `content` names, which must lie within the model's `folder`."""
    file = content[:_MAX_PATH_BYTES].decode(errors="replace")
    if folder is None:
        raise ContextError(
            f"its side file {file!r} cannot be found from bytes. Load the model by its path, or "
            "set the session entry 'ep.context_file_path' to where the model would be"
        )
    folder = folder.resolve()
    quoted = repr(file[:_MAX_QUOTED_CHARACTERS])
    if not _stays_within(folder, file):
        raise ContextError(f"its side file {quoted} leaves the model's folder")
    if not os.path.isfile(folder / file):  # noqa: PTH113 (Path.is_file raises for a long name)
        raise ContextError(f"its side file {quoted} is missing from {folder}")
    data = (folder / file).read_bytes()
    context = decode(data)
    fingerprinted = _FINGERPRINTED_NAME.search(file)
    if fingerprinted and fingerprinted[1] != _fingerprint(data):
        raise ContextError(f"its side file {file!r} is altered: it holds another context")
    return context


def _stays_within(folder: Path, file: str) -> bool:
    """Return whether a path from a model stays in `folder`, even once links are followed."""
    path = PurePosixPath(file)
    if "\0" in file or path.is_absolute() or ".." in path.parts:
        return False
    return Path(os.path.realpath(folder / file)).is_relative_to(folder)


def read_node(node: ir.Node, folder: Path | None) -> Context:
    """Return a fused node's context. `folder` is that of the model's file, if there is one."""
    attribute = node.attributes.get("ep_cache_context")
    value = attribute.value if attribute is not None else b""
    content = value if isinstance(value, bytes) else str(value).encode()
    embedded = bool(node.attributes.get_int("embed_mode", 1))
    return read(name_of(node), content, folder, embedded=embedded)


def store_kernels(model: ir.Model, binaries: Binaries, side: SideFiles | None) -> None:
    """Store the kernels that belong to no fused node in the model's metadata, which takes text."""
    content = store("", Context(b"", binaries), side)["ep_cache_context"]
    assert isinstance(content, bytes)
    text = f"file:{content.decode()}" if side else f"base64:{base64.b64encode(content).decode()}"
    model.metadata_props[KERNELS_KEY] = text


def read_kernels(model: ir.Model, folder: Path | None) -> Binaries:
    """Return the kernels that `store_kernels` stored in a model, if any."""
    if KERNELS_KEY not in model.metadata_props:
        return {}
    form, _, text = model.metadata_props[KERNELS_KEY].partition(":")
    try:
        content = text.encode() if form == "file" else base64.b64decode(text, validate=True)
    except ValueError:
        raise ContextError(f"the metadata {KERNELS_KEY!r} is truncated or altered") from None
    return read(KERNELS_KEY, content, folder, embedded=form != "file").binaries


def name_of(node: ir.Node) -> str:
    """Return the name of a fused node's loop. ORT replaces the node's own name as it compiles."""
    return str(node.attributes.get_string("partition_name", node.name or ""))


def model_of(name: str, context: Context) -> onnx.ModelProto:
    """Return the ONNX model in a context. `name` is the node's, for the error message."""
    try:
        return onnx.ModelProto.FromString(context.loop)
    except DecodeError:
        raise ContextError(
            f"EPContext {name!r}: the context is altered: it holds no ONNX"
        ) from None


def set_attributes(node: ir.Node, values: Attributes) -> None:
    """Set attributes on a node. Bytes become a string attribute, as ONNX has no other for them."""
    for key, value in values.items():
        kind = ir.AttributeType.INT if isinstance(value, int) else ir.AttributeType.STRING
        node.attributes[key] = ir.Attr(key, kind, value)


def make_node(name: str, inputs: Sequence[ir.Value], num_outputs: int, context: Context) -> ir.Node:
    """Return a new fused node with its context embedded."""
    node = ir.Node("com.microsoft", "EPContext", inputs, num_outputs=num_outputs, name=name)
    set_attributes(node, attributes(name, encode(context)))
    return node


def is_ours(node: ir.Node) -> bool:
    """Return whether a node is a fused node, and not another provider's EPContext or a switch."""
    source = node.attributes.get("source")
    is_context = (node.domain, node.op_type) == ("com.microsoft", "EPContext")
    return is_context and source is not None and source.value == SOURCE
