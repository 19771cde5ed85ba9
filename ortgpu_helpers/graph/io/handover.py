"""Takes an edited model, and gives what an ONNX Runtime (ORT) session is opened with.

The aim is that weights are copied as little as possible. ORT reads external ones from the user's
own files. A model with large embedded ones goes through a temporary file that has no name, so a
killed process leaves nothing behind.
"""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from ...device import system
from . import weights, wire
from .saving import to_pieces

FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"
"""The session's config entry that tells ORT where a model's external data is."""

# A larger model goes through a file, as ORT makes two more copies of one that it gets as bytes.
_MAX_IN_MEMORY_BYTES = 2**20
# A smaller tensor is never moved to a temporary file, as shape inference may want to read it.
_MIN_FILE_BYTES = 2**13

_Places = dict[int, tuple[Path, int | None]]
"""The file and the offset of each external tensor, by the tensor's `id`."""


@dataclass(frozen=True)
class OrtModel:
    """The arguments that open an ORT session."""

    data: bytes | str
    """The model, or its path."""
    config: dict[str, str]
    """Entries for `SessionOptions.add_session_config_entry`. Empty unless weights are external."""


@contextmanager
def for_ort(
    model: ir.Model, *, as_given: bool = False, folder_serves_paths: bool = False
) -> Iterator[OrtModel]:
    """Yield the model for ORT. Sessions must be made inside the block, and work on after it.

    With `as_given`, external weights keep the very locations that the source gave them.
    `folder_serves_paths` says that this ORT heeds `FOLDER_ENTRY` for a model in a file too.
    """
    with ExitStack() as stack:
        if as_given:
            pieces = to_pieces(model)
            folder = model.meta["folder"] if _has_external(model) else None
        else:
            pieces, folder = _relocated(model, stack)
        config = {FOLDER_ENTRY: str(folder)} if folder else {}
        path = None
        if sum(map(len, pieces)) > _MAX_IN_MEMORY_BYTES and (folder_serves_paths or not folder):
            path = _unnamed_file(pieces, stack)
        data = path or b"".join(pieces)
        del pieces  # Some are views of the model's file, which may close before ORT is done.
        yield OrtModel(data, config)


def _has_external(model: ir.Model) -> bool:
    return any(isinstance(tensor, ir.ExternalTensor) for tensor in weights.tensors(model))


def _unnamed_file(pieces: list[wire.Piece], stack: ExitStack) -> str | None:
    """Return the path of a file that holds the pieces until `stack` closes, or None."""
    try:
        with ExitStack() as attempt:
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


def _relocated(model: ir.Model, stack: ExitStack) -> tuple[list[wire.Piece], Path | None]:
    """Return the model's bytes, and the one folder from which they name all external weights.

    Each file is named by its real path, so that ORT meets no symbolic link.
    """
    external, embedded_bytes = weights.survey(model)
    to_embed = {id(tensor): tensor for tensor in _hard_linked_in_subgraphs(model)}
    places: _Places = {
        id(tensor): (Path(tensor.path), tensor.offset)
        for tensor in external
        if id(tensor) not in to_embed
    }
    embedded_bytes += sum(tensor.nbytes for tensor in to_embed.values())
    if embedded_bytes > weights.MAX_EMBEDDED_BYTES:
        _spill(model, places, stack.enter_context(system.scratch_folder()).resolve())
    folders = {path.parent for path, _ in places.values()}
    root = Path(model.meta.get("folder", "/"))
    if not all(folder.is_relative_to(root) for folder in folders):
        root = Path(os.path.commonpath(list(folders)))

    def change(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if id(tensor) in places:
            path, offset = places[id(tensor)]
            return weights.pointer(tensor, path.relative_to(root), offset)
        return weights.to_embed(tensor) if id(tensor) in to_embed else tensor

    return to_pieces(model, change), root if places else None


def _spill(model: ir.Model, places: _Places, folder: Path) -> None:
    """Write each large tensor that has no place yet to a file of its own, and note that place.

    This is for weights that no model can embed. ORT reads external data only from files with names.
    """
    for tensor in weights.tensors(model):
        is_worth_a_file = weights.is_large(tensor) and tensor.nbytes >= _MIN_FILE_BYTES
        if is_worth_a_file and id(tensor) not in places:
            path = folder / str(id(tensor))
            with path.open("wb") as file:
                weights.append(tensor, file, path)
            places[id(tensor)] = path, 0


def _hard_linked_in_subgraphs(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    """Yield the subgraphs' weights whose file has a second name, which ONNX's checker refuses."""
    for graph in model.graph.subgraphs():
        for tensor in weights.tensors_of(graph):
            if isinstance(tensor, ir.ExternalTensor) and Path(tensor.path).stat().st_nlink > 1:
                yield tensor
