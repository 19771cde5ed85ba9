"""Finds, checks and swaps a model's tensors, wherever their data is.

A tensor is one of three kinds. An `Embedded` one is a span of the source model's bytes. An
`ir.ExternalTensor` is a span of another file. Any other is an ordinary tensor in memory.
"""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import onnx_ir as ir

from .. import ops
from ..records import ModelError

SMALL_BYTES = 1024
"""Smaller tensors are always kept in memory, as shape inference cannot read external ones."""

MAX_EMBEDDED_BYTES = 2**31 - 2**27
"""The weights that one model can embed: protobuf's limit of 2 GiB, less 128 MiB for the graph."""

GIVEN_LOCATION = "location"
"""The key in an external tensor's `meta` of its location as the source spelled it."""

INSIDE = "/in the model"
"""The location of data that stands in the model's own bytes. No valid location is absolute."""

_PAGE_BYTES = 65536  # Any system can map a tensor that starts on such a boundary.
_MIN_MAPPED_BYTES = 16 * _PAGE_BYTES  # For a smaller tensor, that padding would waste too much.
_CACHE_LINE_BYTES = 64  # Smaller tensors are aligned to this.

Change = Callable[[ir.TensorProtocol], ir.TensorProtocol]
"""Takes a tensor, and returns the one to put in its place."""


class Embedded(ir.LazyTensor):
    """A tensor that is read from the model's bytes only when it is wanted."""

    def __init__(self, tensor: ir.ExternalTensor, data: bytes | mmap.mmap) -> None:
        start, dtype, sizes = tensor.offset or 0, tensor.dtype, tensor.shape.numpy()
        if tensor.length != tensor.nbytes or start + tensor.nbytes > len(data):
            raise ModelError(
                f"Tensor {tensor.name!r} has {tensor.length} bytes, "
                f"where its shape needs {tensor.nbytes}."
            )
        self._data = data
        self.span = span = slice(start, start + tensor.nbytes)
        super().__init__(
            lambda: ir.tensor(onnx.TensorProto(data_type=dtype, dims=sizes, raw_data=data[span])),
            dtype,
            ir.Shape(sizes),
            name=tensor.name,
            doc_string=tensor.doc_string,
            metadata_props=tensor.metadata_props,
        )

    def tobytes(self) -> bytes:
        return self._data[self.span]

    def tofile(self, file: Any) -> None:
        with memoryview(self._data) as model, model[self.span] as part:
            file.write(part)


def location_of(tensor: onnx.TensorProto) -> str:
    """Return the name of the file that holds a tensor's data, or "" if the data is embedded."""
    entries = tensor.external_data if tensor.data_location == tensor.EXTERNAL else ()
    return next((os.fsdecode(entry.value) for entry in entries if entry.key == "location"), "")


def replace(model: ir.Model, change: Change) -> None:
    """Put `change(tensor)` in the place of each initializer and tensor attribute."""
    for top in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (top, *top.subgraphs()):
            for value in graph.initializers.values():
                if value.const_value is not None:
                    value.const_value = change(value.const_value)
        for node in top.all_nodes():
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, change(attribute.value))


def tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    """Return every tensor, in the order in which `replace` meets them."""
    seen: list[ir.TensorProtocol] = []

    def note(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        seen.append(tensor)
        return tensor

    replace(model, note)
    return seen


def tensors_of(graph: ir.Graph) -> list[ir.TensorProtocol]:
    """Return the initializers and Constants of one graph, without those of its subgraphs."""
    constants = (ops.attribute(node, "value") for node in graph if ops.op(node) == "Constant")
    initializers = (value.const_value for value in graph.initializers.values())
    return [tensor for tensor in (*initializers, *constants) if tensor is not None]


def survey(model: ir.Model) -> tuple[list[ir.ExternalTensor], int]:
    """Return the large external tensors, and the total bytes of the other large tensors."""
    large = [tensor for tensor in tensors(model) if is_large(tensor)]
    external = [tensor for tensor in large if isinstance(tensor, ir.ExternalTensor)]
    return external, sum(t.nbytes for t in large) - sum(t.nbytes for t in external)


@contextlib.contextmanager
def replaced(model: ir.Model, change: Change) -> Iterator[None]:
    """Do as `replace` for the length of a block, and then put the original tensors back."""
    before = tensors(model)
    try:
        replace(model, change)
        yield
    finally:
        originals = iter(before)
        replace(model, lambda _: next(originals))


def is_large(tensor: ir.TensorProtocol) -> bool:
    """Return whether a tensor is worth keeping outside the model, and can be."""
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes > SMALL_BYTES


def to_embed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Return a stand-in whose data is read, and embedded, when the model is serialised."""
    if tensor.dtype == ir.DataType.STRING:
        return tensor
    return ir.LazyTensor(
        lambda: tensor, tensor.dtype, ir.Shape(tensor.shape.numpy()), name=tensor.name
    )


def pointer(
    tensor: ir.TensorProtocol, location: str | Path, offset: int | None
) -> ir.ExternalTensor:
    """Return a reference to this tensor's bytes in a file."""
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(
        location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=tensor.name or ""
    )


def at_given_location(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Return an external tensor under the location that the source gave it, and others as is."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    return pointer(tensor, tensor.meta[GIVEN_LOCATION], tensor.offset)


def locate(tensor: ir.ExternalTensor, folder: Path, real_folder: Path) -> ir.TensorProtocol:
    """Check a reference to external data, and return one with its file's real, absolute path.

    The file must be in the model's `folder`. A link there may also lead into `real_folder`, where
    the model's own link leads, as in a Hugging Face cache. A small tensor is read at once.
    """
    location = Path(tensor.location)
    claim = f"Tensor {tensor.name!r} has its data in {str(location)!r}"
    path = (folder / location).resolve()
    escapes = location.is_absolute() or Path(os.path.normpath(location)).parts[:1] == ("..",)
    if escapes or not (path.is_relative_to(folder) or path.is_relative_to(real_folder)):
        raise ModelError(f"{claim}, which is outside the model's folder, {folder}.")
    if not path.is_file():
        raise ModelError(f"{claim}, but there is no such file in {folder}.")
    if tensor.length not in (None, 0, tensor.nbytes):
        raise ModelError(f"{claim}: {tensor.length} bytes, where its shape needs {tensor.nbytes}.")
    end, file_size = (tensor.offset or 0) + tensor.nbytes, path.stat().st_size
    if end > file_size:
        raise ModelError(f"{claim}, up to byte {end}, but that file has only {file_size} bytes.")
    located = pointer(tensor, path, tensor.offset)
    if not is_large(located):
        return _read(located, path)
    located.meta[GIVEN_LOCATION] = location
    return located


def _read(tensor: ir.ExternalTensor, path: Path) -> ir.TensorProtocol:
    """Return a copy in memory of an external tensor."""
    proto = ir.serde.serialize_tensor(tensor)
    proto.ClearField("external_data")
    proto.ClearField("data_location")
    with path.open("rb") as file:
        file.seek(tensor.offset or 0)
        proto.raw_data = file.read(tensor.nbytes)
    return ir.serde.deserialize_tensor(proto)


def append(tensor: ir.TensorProtocol, file: BinaryIO, location: Path) -> ir.ExternalTensor:
    """Write a tensor at the end of `file`, and return the reference that a model holds."""
    alignment = _PAGE_BYTES if tensor.nbytes >= _MIN_MAPPED_BYTES else _CACHE_LINE_BYTES
    padding = -file.tell() % alignment
    offset = file.seek(padding, os.SEEK_CUR)
    if isinstance(tensor, ir.ExternalTensor | Embedded):
        tensor.tofile(file)
    else:
        file.write(tensor.tobytes())
    return pointer(tensor, location, offset)
