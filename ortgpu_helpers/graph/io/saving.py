"""Takes an edited model, and gives a `ModelProto`, its bytes, or files that any runtime reads."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from ...device import system
from . import outermost, protos, weights, wire
from .files import refuse_overwrite, same_file


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Return the model, self-contained if it fits in 2 GB. Else external data stays where it is."""
    outermost.restore_all(model)
    external, embedded_bytes = weights.survey(model)
    if embedded_bytes + sum(tensor.nbytes for tensor in external) > weights.MAX_EMBEDDED_BYTES:
        return _serialize(model, weights.at_given_location)

    def embed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return weights.to_embed(tensor) if isinstance(tensor, ir.ExternalTensor) else tensor

    return _serialize(model, embed)


def to_pieces(
    model: ir.Model, relocate: weights.Change = weights.at_given_location
) -> list[wire.Piece]:
    """Return the model's bytes in pieces, of which the embedded weights are views of the source.

    `relocate` may put a tensor elsewhere. By default each is where the source had it.
    """

    def change(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        tensor = relocate(tensor)
        if isinstance(tensor, weights.Embedded):
            return weights.pointer(tensor, weights.INSIDE, tensor.span.start)
        return tensor

    skimmed = _serialize(model, change).SerializeToString()
    return wire.fill(skimmed, model.meta.get("data", b""))


def save(model: ir.Model, path: str | os.PathLike[str], inputs: Collection[Path] = ()) -> None:
    """Write the model whole or not at all, and never over its own weights or one of `inputs`.

    If it had external data or passes 2 GB, its weights go in `PATH.data`, or in `PATH.1.data` if
    the former is an input.
    """
    target = Path(path)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {str(target)!r}: its folder does not exist.")
    if target.exists() and not target.is_file():
        raise IsADirectoryError(f"Cannot write {str(target)!r}: it exists and is not a file.")
    outermost.restore_all(model)
    external, embedded_bytes = weights.survey(model)
    inputs = {*inputs, *(Path(tensor.path) for tensor in external)}
    refuse_overwrite([target], inputs)
    with system.scratch_folder(target.parent) as scratch:
        staged_model, staged_data = scratch / "model", scratch / "data"
        if external or embedded_bytes > weights.MAX_EMBEDDED_BYTES:
            location = _data_file_name(target, inputs)
            with staged_data.open("wb") as file:
                proto = _write_external_data(model, file, location)
            staged_model.write_bytes(proto.SerializeToString())
            staged_data.replace(target.parent / location)
        else:
            with staged_model.open("wb") as file:
                file.writelines(to_pieces(model))
        staged_model.replace(target)


def _data_file_name(target: Path, inputs: Collection[Path]) -> Path:
    """Return the first of `NAME.data`, `NAME.1.data` and so on that is not an input."""
    name, numbers = f"{target.name}.data", itertools.count(1)
    while same_file(target.parent / name, inputs):
        name = f"{target.name}.{next(numbers)}.data"
    return Path(name)


def _write_external_data(model: ir.Model, file: BinaryIO, location: Path) -> onnx.ModelProto:
    """Write the large weights to `file`, and return the model that finds them at `location`.

    Subgraphs keep their weights embedded if they fit, as ORT would not read those through a link.
    """
    inner = [tensor for graph in model.graph.subgraphs() for tensor in weights.tensors_of(graph)]
    inner_bytes = sum(tensor.nbytes for tensor in inner if weights.is_large(tensor))
    embedded = set(map(id, inner)) if inner_bytes <= weights.MAX_EMBEDDED_BYTES else set()

    def change(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not weights.is_large(tensor):
            return tensor
        if id(tensor) in embedded:
            return weights.to_embed(tensor)
        return weights.append(tensor, file, location)

    return _serialize(model, change)


def _serialize(model: ir.Model, change: weights.Change) -> onnx.ModelProto:
    """Return the model's proto with `change` applied to each tensor. The model stays as it is."""
    with weights.replaced(model, change):
        proto = ir.serde.serialize_model(model)
    protos.restore_types(proto, model.meta.get("types", {}))
    return proto
