"""Reading and writing models, as users save them."""

from __future__ import annotations

import contextlib
import copy
import itertools
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ..records import ModelError
from . import protos, weights
from .normalize import normalize

__all__ = ["ModelError", "OrtModel", "for_ort", "load", "save", "to_proto"]

FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"

MOST_EMBEDDED = 2**31 - 2**27  # Protobuf's limit, less room for the graph.
_MOST_HANDED_OVER = 2**27  # ORT would hold weights above this twice more: as bytes, and parsed.


def load(
    source: str | os.PathLike[str] | bytes | onnx.ModelProto,
    folder: str | os.PathLike[str] | None = None,
) -> ir.Model:
    """Read a model, leaving `source` as it is and external data on disk.

    `folder` holds the external data of a model given as bytes or as a proto; by default it is the
    working directory, as in ORT. Raises `FileNotFoundError` or `ModelError`.
    """
    if isinstance(source, str | os.PathLike):
        what, path = repr(os.fspath(source)), Path(source)
        if path.exists() and not path.is_file():
            raise ModelError(f"{what} is not a file.")
        if (size := path.stat().st_size) >= 2**31:
            raise ModelError(f"{what} has {size:,} bytes, and an ONNX file holds at most 2 GiB.")
        proto = _parse(path.read_bytes(), what)
        folders = path.parent.resolve(), path.resolve().parent
    elif isinstance(source, bytes | onnx.ModelProto):
        what = "The model"
        proto = _parse(source, what) if isinstance(source, bytes) else source
        folders = (Path(folder or ".").resolve(),) * 2
    else:
        raise TypeError(f"A model is a path, bytes or a ModelProto, not {type(source).__name__}.")
    if not proto.graph.output or not proto.opset_import:
        missing = "opset" if proto.graph.output else "graph with outputs"
        raise ModelError(f"{what} is empty or incomplete: it has no {missing}.")
    protos.check_limits(proto)
    try:
        types = {}
        if protos.has_exotic_parts(proto):
            proto = copy.deepcopy(proto) if proto is source else proto
            types = protos.remove_exotic_parts(proto)
        model = ir.serde.deserialize_model(proto)
        model.meta["types"] = types
        weights.replace(model, lambda tensor: weights.locate(tensor, *folders))
        if proto is source:  # Renaming a weight would write through to the caller's proto.
            weights.replace(
                model, lambda t: t if isinstance(t, ir.ExternalTensor) else weights.lazy(t)
            )
        normalize(model)
    except ModelError:
        raise
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ModelError(f"{what} is damaged: {str(cause)[:500]}") from error
    return model


def _parse(data: bytes, what: str) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise ModelError(
            f"{what} is not an ONNX model, is cut short, or nests graphs more than "
            f"{protos.MAX_NESTING} deep: {error}"
        ) from error


def _serialize(model: ir.Model, change: weights.Change) -> onnx.ModelProto:
    with weights.replaced(model, change):
        proto = ir.serde.serialize_model(model)
    protos.restore_types(proto, model.meta.get("types", {}))
    return proto


def _survey(model: ir.Model) -> tuple[list[ir.ExternalTensor], int]:
    """The external tensors, and the bytes in the other large ones."""
    large = [tensor for tensor in weights.tensors(model) if weights.is_large(tensor)]
    external = [tensor for tensor in large if isinstance(tensor, ir.ExternalTensor)]
    return external, sum(t.nbytes for t in large) - sum(t.nbytes for t in external)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model, self-contained if it fits in 2 GB. Else external data stays where it was."""
    external, embedded = _survey(model)
    fits = embedded + sum(tensor.nbytes for tensor in external) <= MOST_EMBEDDED

    def change(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        if fits:
            return weights.lazy(tensor)
        return weights.pointer(tensor, tensor.meta["location"], tensor.offset)

    return _serialize(model, change)


def save(model: ir.Model, path: str | os.PathLike[str]) -> None:
    """Write the model whole or not at all.

    If it had external data or passes 2 GB, its weights go in `PATH.data`, or in `PATH.1.data` if
    the source's weights are in the former.
    """
    target = Path(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {str(target)!r}: its folder does not exist.")
    if target.exists() and not target.is_file():
        raise IsADirectoryError(f"Cannot write {str(target)!r}: it exists and is not a file.")
    external, embedded = _survey(model)
    with tempfile.TemporaryDirectory(prefix=".ortgpu-", dir=target.parent) as scratch:
        staged, data = Path(scratch, "model"), Path(scratch, "data")
        if external or embedded > MOST_EMBEDDED:
            in_use = {Path(tensor.path) for tensor in external}
            numbers = itertools.chain([""], (f".{n}" for n in itertools.count(1)))
            choices = (Path(f"{target.name}{number}.data") for number in numbers)
            name = next(c for c in choices if (target.parent / c).resolve() not in in_use)
            with data.open("wb") as file:
                proto = _serialize(
                    model, lambda t: weights.append(t, file, name) if weights.is_large(t) else t
                )
            staged.write_bytes(proto.SerializeToString())
            data.replace(target.parent / name)
        else:
            staged.write_bytes(to_proto(model).SerializeToString())
        staged.replace(target)


@dataclass(frozen=True)
class OrtModel:
    """What opens an ORT session."""

    data: bytes
    config: dict[str, str]
    """For `SessionOptions.add_session_config_entry`. Empty unless weights are in files."""


@contextlib.contextmanager
def for_ort(model: ir.Model) -> Iterator[OrtModel]:
    """The model for ORT, which reads external data in place.

    Over 128 MiB of embedded weights go through a temporary file. Sessions must be made inside the
    `with` block, and work on after it.
    """
    external, embedded = _survey(model)
    with contextlib.ExitStack() as stack:
        files = {Path(tensor.path) for tensor in external}
        spill = None
        if embedded > _MOST_HANDED_OVER:
            spill = Path(stack.enter_context(tempfile.TemporaryDirectory()), "weights").resolve()
            file = stack.enter_context(spill.open("wb"))
            files.add(spill)
        root = os.path.commonpath([path.parent for path in files]) if files else ""

        def change(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if isinstance(tensor, ir.ExternalTensor):
                return weights.pointer(tensor, Path(tensor.path).relative_to(root), tensor.offset)
            if spill is not None and weights.is_large(tensor):
                return weights.append(tensor, file, spill.relative_to(root))
            return tensor

        data = _serialize(model, change).SerializeToString()
        if spill is not None:
            file.flush()
        yield OrtModel(data, {FOLDER_ENTRY: root} if files else {})
