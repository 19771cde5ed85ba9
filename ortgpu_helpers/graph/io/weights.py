"""Where a model's tensors are: in memory, or in files of external data."""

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
"""Smaller tensors are always embedded: shape inference cannot read external ones."""

INSIDE = "/in the model"
"""The location of data that stands in the model's own bytes. No valid location is absolute."""

_PAGE = 65536  # Large tensors start on a boundary at which any system can map them.

Change = Callable[[ir.TensorProtocol], ir.TensorProtocol]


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
        with memoryview(self._data) as whole, whole[self.span] as part:
            file.write(part)


def location_of(tensor: onnx.TensorProto) -> str:
    """Empty unless its data is external."""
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
            for name, found in list(node.attributes.items()):
                if found.type == ir.AttributeType.TENSOR and not found.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, change(found.value))


def tensors(model: ir.Model) -> list[ir.TensorProtocol]:
    """Every tensor, in the order in which `replace` meets them."""
    found: list[ir.TensorProtocol] = []

    def note(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        found.append(tensor)
        return tensor

    replace(model, note)
    return found


def tensors_of(graph: ir.Graph) -> list[ir.TensorProtocol]:
    """The initializers and Constants of one graph, without those of its subgraphs."""
    constants = (ops.attribute(node, "value") for node in graph if ops.op(node) == "Constant")
    initializers = (value.const_value for value in graph.initializers.values())
    return [tensor for tensor in (*initializers, *constants) if tensor is not None]


@contextlib.contextmanager
def replaced(model: ir.Model, change: Change) -> Iterator[None]:
    """`replace`, for a while."""
    before = tensors(model)
    try:
        replace(model, change)
        yield
    finally:
        originals = iter(before)
        replace(model, lambda _: next(originals))


def is_large(tensor: ir.TensorProtocol) -> bool:
    """Whether a tensor is worth keeping outside the model, and can be."""
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes > SMALL_BYTES


def lazy(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The same data under a name of its own. It is embedded when the model is serialised."""
    if tensor.dtype == ir.DataType.STRING:
        return tensor
    return ir.LazyTensor(
        lambda: tensor, tensor.dtype, ir.Shape(tensor.shape.numpy()), name=tensor.name
    )


def pointer(
    tensor: ir.TensorProtocol, location: str | Path, offset: int | None
) -> ir.ExternalTensor:
    """A reference to this tensor's bytes in a file."""
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(
        location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=tensor.name or ""
    )


def locate(tensor: ir.TensorProtocol, folder: Path, also: Path) -> ir.TensorProtocol:
    """Check a reference to external data, and give it its file's real, absolute path.

    A link may lead into `also`, the folder of the real model file, as in the Hugging Face cache.
    """
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor
    location = Path(tensor.location)
    what = f"Tensor {tensor.name!r} has its data in {str(location)!r}"
    path = (folder / location).resolve()
    leaves = location.is_absolute() or Path(os.path.normpath(location)).parts[:1] == ("..",)
    if leaves or not (path.is_relative_to(folder) or path.is_relative_to(also)):
        raise ModelError(f"{what}, which is outside the model's folder, {folder}.")
    if not path.is_file():
        raise ModelError(f"{what}, but there is no such file in {folder}.")
    if tensor.length not in (None, 0, tensor.nbytes):
        raise ModelError(f"{what}: {tensor.length} bytes, where its shape needs {tensor.nbytes}.")
    if (end := (tensor.offset or 0) + tensor.nbytes) > (size := path.stat().st_size):
        raise ModelError(f"{what}, up to byte {end}, but that file has only {size} bytes.")
    found = pointer(tensor, path, tensor.offset)
    if is_large(found):
        found.meta["location"] = location
        return found
    with path.open("rb") as file:
        file.seek(tensor.offset or 0)
        embedded = ir.serde.serialize_tensor(found)
        embedded.ClearField("external_data")
        embedded.ClearField("data_location")
        embedded.raw_data = file.read(tensor.nbytes)
    return ir.serde.deserialize_tensor(embedded)


def append(tensor: ir.TensorProtocol, file: BinaryIO, location: Path) -> ir.ExternalTensor:
    """Write a tensor at the end of `file`, and return the reference that a model holds."""
    offset = file.seek(-file.tell() % (_PAGE if tensor.nbytes >= 16 * _PAGE else 64), os.SEEK_CUR)
    if isinstance(tensor, ir.ExternalTensor | Embedded):
        tensor.tofile(file)
    else:
        file.write(tensor.tobytes())
    return pointer(tensor, location, offset)
