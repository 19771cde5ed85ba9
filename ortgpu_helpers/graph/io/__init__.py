"""Reading and writing models, as users save them."""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from ...device import system
from ..records import ModelError
from . import outermost, protos, weights, wire
from .files import refuse_overwrite, same_file
from .given import Given, fix_sizes, pin, substitute
from .normalize import normalize
from .source import Model, Source

__all__ = [
    "Given", "Model", "ModelError", "OrtModel", "Source", "for_ort", "load", "refuse_overwrite",
    "save", "to_proto",
]  # fmt: skip

FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"

MOST_EMBEDDED = 2**31 - 2**27  # Protobuf's limit, less room for the graph.
_MOST_HANDED_OVER = 2**20  # ORT holds the weights in bytes twice more while it loads them.
_OWN_FILE = 2**13  # Shape inference may want to read a smaller tensor.


def load(
    source: Model | Source, folder: Path | None = None, given: Given | None = None
) -> ir.Model:
    """Read a model, leaving `source` as it is and its weights where they are.

    `folder` is as for a `Source`. Raises `OSError` or `ModelError`.
    """
    source = source if isinstance(source, Source) else Source(source, folder)
    given, proto = given or Given(), source.proto
    if not proto.graph.output or not proto.opset_import:
        missing = "opset" if proto.graph.output else "graph with outputs"
        raise ModelError(f"{source.what} is empty or incomplete: it has no {missing}.")
    protos.check_limits(proto)
    try:
        protos.mend_text(proto)
        fix_sizes(proto, given)
        types = protos.remove_exotic_parts(proto)
        model = ir.serde.deserialize_model(proto)
        del source.proto  # It is the model's now, and no longer as it was given.
        model.meta.update(types=types, folder=source.folder, data=source.data)
        substitute(model, given.weights)
        _find_weights(model, source, given.holds_external)
        normalize(model)
        outermost.mark(model)
        if given.holds_external:
            pin(model)
    except ModelError:
        raise
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise ModelError(f"{source.what} is damaged: {str(cause)[:500]}") from error
    return model


def _find_weights(model: ir.Model, source: Source, holds_external: bool) -> None:
    held = {id(v.const_value) for v in model.graph.initializers.values() if holds_external}

    def find(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        if tensor.location == weights.INSIDE:
            return weights.Embedded(tensor, source.data)
        if id(tensor) in held:
            tensor.meta["location"] = tensor.location
            return tensor
        return weights.locate(tensor, source.folder, source.store)

    weights.replace(model, find)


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


def _as_named(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """External data under the location that the source gave it."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    return weights.pointer(tensor, tensor.meta["location"], tensor.offset)


def _pieces(model: ir.Model, relocate: weights.Change = _as_named) -> list[wire.Piece]:
    """The model's bytes. By default each weight is where the source had it."""

    def change(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor := relocate(tensor), weights.Embedded):
            return weights.pointer(tensor, weights.INSIDE, tensor.span.start)
        return tensor

    return wire.fill(_serialize(model, change).SerializeToString(), model.meta.get("data", b""))


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model, self-contained if it fits in 2 GB. Else external data stays where it was."""
    outermost.restore(model)
    external, embedded = _survey(model)
    if embedded + sum(tensor.nbytes for tensor in external) > MOST_EMBEDDED:
        return _serialize(model, _as_named)
    return _serialize(model, lambda t: weights.lazy(t) if isinstance(t, ir.ExternalTensor) else t)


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
    outermost.restore(model)
    external, embedded = _survey(model)
    inputs = {*inputs, *(Path(tensor.path) for tensor in external)}
    refuse_overwrite([target], inputs)
    with system.scratch_folder(target.parent) as scratch:
        staged, data = scratch / "model", scratch / "data"
        if external or embedded > MOST_EMBEDDED:
            numbers = itertools.chain([""], (f".{n}" for n in itertools.count(1)))
            choices = (Path(f"{target.name}{number}.data") for number in numbers)
            name = next(c for c in choices if not same_file(target.parent / c, inputs))
            with data.open("wb") as file:
                proto = _with_external_data(model, file, name)
            staged.write_bytes(proto.SerializeToString())
            data.replace(target.parent / name)
        else:
            with staged.open("wb") as file:
                file.writelines(_pieces(model))
        staged.replace(target)


def _with_external_data(model: ir.Model, file: BinaryIO, location: Path) -> onnx.ModelProto:
    """Subgraphs keep their weights if they fit, as ORT would not read those through a link."""
    inner = [tensor for graph in model.graph.subgraphs() for tensor in weights.tensors_of(graph)]
    fit = sum(tensor.nbytes for tensor in filter(weights.is_large, inner)) <= MOST_EMBEDDED
    embedded = set(map(id, inner if fit else ()))

    def change(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not weights.is_large(tensor):
            return tensor
        return (
            weights.lazy(tensor)
            if id(tensor) in embedded
            else weights.append(tensor, file, location)
        )

    return _serialize(model, change)


@dataclass(frozen=True)
class OrtModel:
    """What opens an ORT session."""

    data: bytes | str
    """The model, or its path."""
    config: dict[str, str]
    """For `SessionOptions.add_session_config_entry`. Empty unless weights are in files."""


@contextlib.contextmanager
def for_ort(
    model: ir.Model, *, as_given: bool = False, folder_serves_paths: bool = False
) -> Iterator[OrtModel]:
    """The model for ORT, which reads external data in place.

    A large model goes through a file with no name, so a killed process leaves nothing behind.
    Sessions must be made inside the `with` block, and work on after it. With `as_given`, external
    weights keep their locations. `folder_serves_paths` says that this ORT heeds `FOLDER_ENTRY` for
    a model in a file too.
    """
    with contextlib.ExitStack() as stack:
        if as_given:
            pieces, root = _pieces(model), model.meta["folder"] if _has_external(model) else None
        else:
            pieces, root = _relocated(model, stack)
        config = {FOLDER_ENTRY: str(root)} if root else {}
        path = None
        if sum(map(len, pieces)) > _MOST_HANDED_OVER and (folder_serves_paths or not config):
            path = _unnamed_file(pieces, stack)
        data = path or b"".join(pieces)
        del pieces  # Some are views of the model's file, which may close before ORT is done.
        yield OrtModel(data, config)


def _has_external(model: ir.Model) -> bool:
    return any(isinstance(tensor, ir.ExternalTensor) for tensor in weights.tensors(model))


def _unnamed_file(pieces: list[wire.Piece], stack: contextlib.ExitStack) -> str | None:
    """The path of a file that holds the pieces until `stack` closes, if there is room for one."""
    try:
        with contextlib.ExitStack() as attempt:
            file = attempt.enter_context(tempfile.TemporaryFile())
            path = system.path_of(file)
            file.writelines(pieces)
            file.flush()
            stack.push(attempt.pop_all())
            return str(path)
    except OSError as error:
        warnings.warn(
            f"Opening the model takes more memory, as no temporary file can be written ({error}). "
            "Set TMPDIR to a folder with room for it.",
            stacklevel=2,
        )
        return None


def _relocated(
    model: ir.Model, stack: contextlib.ExitStack
) -> tuple[list[wire.Piece], Path | None]:
    """The model's bytes, and the one folder from which they name all its external weights."""
    external, embedded_bytes = _survey(model)
    linked = {id(tensor): tensor for tensor in _linked_in_subgraphs(model)}
    places = {id(t): (Path(t.path), t.offset) for t in external if id(t) not in linked}
    if embedded_bytes + sum(tensor.nbytes for tensor in linked.values()) > MOST_EMBEDDED:
        # They do not fit in a model, and ORT reads external data only from files with names.
        scratch = stack.enter_context(system.scratch_folder()).resolve()
        for tensor in weights.tensors(model):
            if tensor.nbytes >= _OWN_FILE and weights.is_large(tensor) and id(tensor) not in places:
                with (path := scratch / str(id(tensor))).open("wb") as file:
                    weights.append(tensor, file, scratch)
                places[id(tensor)] = path, 0
    folders = {path.parent for path, _ in places.values()}
    root = Path(model.meta.get("folder", "/"))
    if not (all(folder.is_relative_to(root) for folder in folders)):
        root = Path(os.path.commonpath(list(folders)))

    def change(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if id(tensor) in places:
            path, offset = places[id(tensor)]
            return weights.pointer(tensor, path.relative_to(root), offset)
        return weights.lazy(tensor) if id(tensor) in linked else tensor

    return _pieces(model, change), root if places else None


def _linked_in_subgraphs(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    """ONNX's checker refuses a subgraph whose weights' file has a second name."""
    for graph in model.graph.subgraphs():
        for tensor in weights.tensors_of(graph):
            if isinstance(tensor, ir.ExternalTensor) and Path(tensor.path).stat().st_nlink > 1:
                yield tensor
