"""Reading and writing models, as users save them."""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from .. import ops
from ..records import ModelError
from . import protos, weights, wire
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


def _pieces(model: ir.Model) -> list[bytes]:
    """The model's bytes, with each weight where the source had it."""

    def change(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, weights.Embedded):
            return weights.pointer(tensor, weights.INSIDE, tensor.span.start)
        return _as_named(tensor)

    return wire.fill(_serialize(model, change).SerializeToString(), model.meta.get("data", b""))


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model, self-contained if it fits in 2 GB. Else external data stays where it was."""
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
    external, embedded = _survey(model)
    inputs = {*inputs, *(Path(tensor.path) for tensor in external)}
    refuse_overwrite([target], inputs)
    with tempfile.TemporaryDirectory(prefix=".ortgpu-", dir=target.parent) as scratch:
        staged, data = Path(scratch, "model"), Path(scratch, "data")
        if external or embedded > MOST_EMBEDDED:
            numbers = itertools.chain([""], (f".{n}" for n in itertools.count(1)))
            choices = (Path(f"{target.name}{number}.data") for number in numbers)
            name = next(c for c in choices if not same_file(target.parent / c, inputs))
            with data.open("wb") as file:
                proto = _serialize(
                    model, lambda t: weights.append(t, file, name) if weights.is_large(t) else t
                )
            staged.write_bytes(proto.SerializeToString())
            data.replace(target.parent / name)
        else:
            with staged.open("wb") as file:
                file.writelines(_pieces(model))
        staged.replace(target)


@dataclass(frozen=True)
class OrtModel:
    """What opens an ORT session."""

    data: bytes | str
    """The model, or its path."""
    config: dict[str, str]
    """For `SessionOptions.add_session_config_entry`. Empty unless weights are in files."""


@contextlib.contextmanager
def for_ort(model: ir.Model, *, as_given: bool = False) -> Iterator[OrtModel]:
    """The model for ORT, which reads external data in place.

    Large embedded weights go through temporary files, one each, so that each is gone as soon as
    ORT has packed or uploaded it. Sessions must be made inside the `with` block, and work on after
    it. With `as_given`, embedded weights stay so, and external ones keep their locations.
    """
    with contextlib.ExitStack() as stack:
        if as_given:
            yield _as_given(model, stack)
            return
        places = {id(t): (Path(t.path), t.offset) for t in _survey(model)[0]}
        # With no room for them, embedded weights stay so.
        with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:
            if moving := _to_move(model):
                scratch = Path(attempt.enter_context(tempfile.TemporaryDirectory())).resolve()
                for key, tensor in moving.items():
                    with (scratch / str(key)).open("wb") as file:
                        weights.append(tensor, file, scratch)
                places |= {key: (scratch / str(key), 0) for key in moving}
                stack.push(attempt.pop_all())
        folders = {path.parent for path, _ in places.values()}
        root = model.meta.get("folder")
        if not root or not all(folder.is_relative_to(root) for folder in folders):
            root = os.path.commonpath(list(folders)) if folders else ""

        def change(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if id(tensor) not in places:
                return tensor
            path, offset = places[id(tensor)]
            return weights.pointer(tensor, path.relative_to(root), offset)

        data = _serialize(model, change).SerializeToString()
        yield OrtModel(data, {FOLDER_ENTRY: str(root)} if places else {})


def _as_given(model: ir.Model, stack: contextlib.ExitStack) -> OrtModel:
    pieces = _pieces(model)
    if any(isinstance(tensor, ir.ExternalTensor) for tensor in weights.tensors(model)):
        return OrtModel(b"".join(pieces), {FOLDER_ENTRY: str(model.meta["folder"])})
    if sum(map(len, pieces)) > _MOST_HANDED_OVER:
        with contextlib.suppress(OSError):
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.onnx")
            with path.open("wb") as file:
                file.writelines(pieces)
            return OrtModel(str(path), {})
    return OrtModel(b"".join(pieces), {})


def _to_move(model: ir.Model) -> dict[int, ir.TensorProtocol]:
    """The weights that ORT is to read from files of ours, by `id`."""
    embedded, linked = {}, {}
    for graph in model.graphs():
        constants = (ops.attribute(n, "value") for n in graph if ops.op(n) == "Constant")
        for tensor in (*(value.const_value for value in graph.initializers.values()), *constants):
            if isinstance(tensor, ir.ExternalTensor):
                # ONNX's checker refuses a subgraph whose weights' file has a second name.
                if graph is not model.graph and Path(tensor.path).stat().st_nlink > 1:
                    linked[id(tensor)] = tensor
            elif tensor is not None and weights.is_large(tensor) and tensor.nbytes >= _OWN_FILE:
                embedded[id(tensor)] = tensor
    many = sum(tensor.nbytes for tensor in embedded.values()) > _MOST_HANDED_OVER
    return {**linked, **(embedded if many else {})}
