"""The stored format: what an EPContext node of ours holds. `docs/compiled-models.md` describes it.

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


@dataclass(frozen=True)
class SideFiles:
    """Where contexts go when they are not embedded."""

    folder: Path
    stem: str
    prefix: str = ""  # the way from the model's folder to `folder`


def _fingerprint(data: bytes) -> str:
    return _HEADER.unpack_from(data)[3].hex()[:16]  # type: ignore[no-any-return]


def store(name: str, context: Context, side: SideFiles | None) -> Attributes:
    """A side file is named by its content, so that writing it harms no model that exists."""
    data = encode(context)
    if side is None:
        return attributes(name, data)
    file = f"{side.stem}_{_fingerprint(data)}.ortgpu"
    with tempfile.TemporaryDirectory(dir=side.folder) as scratch:
        Path(scratch, file).write_bytes(data)
        Path(scratch, file).replace(side.folder / file)
    return attributes(name, str(PurePosixPath(side.prefix, file)).encode(), embedded=False)


def read(name: str, content: bytes, folder: Path | None, *, embedded: bool) -> Context:
    """The context of the node `name`, from its `ep_cache_context`."""
    try:
        return decode(content) if embedded else _read_side_file(content, folder)
    except ContextError as error:
        raise ContextError(f"EPContext {name!r}: {error}") from None


def _read_side_file(content: bytes, folder: Path | None) -> Context:
    file = content[:4096].decode(errors="replace")
    if folder is None:
        raise ContextError(
            f"its side file {file!r} cannot be found from bytes. Load the model by its path, or "
            "set the session entry 'ep.context_file_path' to where the model would be"
        )
    relative, folder = PurePosixPath(file), folder.resolve()
    stays = "\0" not in file and not relative.is_absolute() and ".." not in relative.parts
    if not stays or not Path(os.path.realpath(folder / file)).is_relative_to(folder):
        raise ContextError(f"its side file {file[:200]!r} leaves the model's folder")
    if not os.path.isfile(folder / file):  # noqa: PTH113 (Path.is_file raises for a long name)
        raise ContextError(f"its side file {file[:200]!r} is missing from {folder}")
    context = decode(data := (folder / file).read_bytes())
    named = re.search(r"_([0-9a-f]{16})\.ortgpu$", file)
    if named and named[1] != _fingerprint(data):
        raise ContextError(f"its side file {file!r} is altered: it holds another context")
    return context


def read_node(node: ir.Node, folder: Path | None) -> Context:
    attribute = node.attributes.get("ep_cache_context")
    value = attribute.value if attribute is not None else b""
    content = value if isinstance(value, bytes) else str(value).encode()
    embedded = bool(node.attributes.get_int("embed_mode", 1))
    return read(name_of(node), content, folder, embedded=embedded)


def store_kernels(model: ir.Model, binaries: Binaries, side: SideFiles | None) -> None:
    """They belong to no node, so they go into the metadata, which takes only text."""
    content = bytes(store("", Context(b"", binaries), side)["ep_cache_context"])  # type: ignore[arg-type]
    text = f"file:{content.decode()}" if side else f"base64:{base64.b64encode(content).decode()}"
    model.metadata_props[KERNELS_KEY] = text


def read_kernels(model: ir.Model, folder: Path | None) -> Binaries:
    if KERNELS_KEY not in model.metadata_props:
        return {}
    form, _, text = model.metadata_props[KERNELS_KEY].partition(":")
    try:
        content = text.encode() if form == "file" else base64.b64decode(text, validate=True)
    except ValueError:
        raise ContextError(f"the metadata {KERNELS_KEY!r} is truncated or altered") from None
    return read(KERNELS_KEY, content, folder, embedded=form != "file").binaries


def name_of(node: ir.Node) -> str:
    """The loop's name, which ORT replaces on the node when it compiles."""
    return str(node.attributes.get_string("partition_name", node.name or ""))


def model_of(name: str, context: Context) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(context.loop)
    except DecodeError:
        raise ContextError(
            f"EPContext {name!r}: the context is altered: it holds no ONNX"
        ) from None


def set_attributes(node: ir.Node, given: Attributes) -> None:
    for key, value in given.items():
        kind = ir.AttributeType.INT if isinstance(value, int) else ir.AttributeType.STRING
        node.attributes[key] = ir.Attr(key, kind, value)


def make_node(name: str, inputs: Sequence[ir.Value], num_outputs: int, context: Context) -> ir.Node:
    node = ir.Node("com.microsoft", "EPContext", inputs, num_outputs=num_outputs, name=name)
    set_attributes(node, attributes(name, encode(context)))
    return node


def is_ours(node: ir.Node) -> bool:
    source = node.attributes.get("source")
    is_context = (node.domain, node.op_type) == ("com.microsoft", "EPContext")
    return is_context and source is not None and source.value == SOURCE
