"""A model as the user gave it, which is mapped, skimmed and parsed only as far as is needed.

Most models have no loop. Searching their bytes shows that in far less time than parsing would.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Self

import onnx
from google.protobuf.message import DecodeError

from ..records import ModelError
from . import protos, weights, wire

Model = str | os.PathLike[str] | bytes | onnx.ModelProto
MAX_MODEL_BYTES = 2**31 - 1
"""The largest model that protobuf reads."""


def snapshot(model: Model) -> Path | bytes:
    """Return the model in a form that survives a change of the caller's proto or directory."""
    if isinstance(model, onnx.ModelProto):
        return b"".join(wire.serialize(model))
    if not isinstance(model, str | os.PathLike | bytes):
        raise TypeError(f"A model is a path, bytes or a ModelProto, not {type(model).__name__}.")
    return model if isinstance(model, bytes) else Path(model).absolute()


class Source:
    """One model's file or bytes.

    Leaving a `with` block unmaps the file. The embedded weights of a model that was loaded from it
    cannot be read after that.
    """

    def __init__(self, model: Model, folder: str | os.PathLike[str] | None = None) -> None:
        """`folder` holds external data. By default it is the file's, or the working directory."""
        self.model = snapshot(model)
        self.path = self.model if isinstance(self.model, Path) else None
        self.description = "The model" if self.path is None else repr(str(self.path))
        self.folder = Path(folder or (self.path.parent if self.path else ".")).resolve()
        # If the model is a link, as in a Hugging Face cache, its weights' links may lead here too.
        self.real_folder = self.path.resolve().parent if self.path else self.folder

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if isinstance(data := vars(self).get("data"), mmap.mmap):
            with suppress(BufferError):  # A traceback holds a view, and the last view unmaps it.
                data.close()
        for name in "data", "_skimmed", "proto":
            vars(self).pop(name, None)

    @cached_property
    def data(self) -> wire.Data:
        """The model's bytes. A file is mapped, and not read."""
        if isinstance(self.model, bytes):
            return self.model
        if self.model.exists() and not self.model.is_file():
            raise ModelError(f"{self.description} is not a file.")
        with self.model.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > MAX_MODEL_BYTES:
                raise ModelError(
                    f"{self.description} has {size:,} bytes, and an ONNX file holds at most 2 GiB."
                )
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b""

    @property
    def is_ort_format(self) -> bool:
        """Whether it is in ONNX Runtime's own format, a flatbuffer with this identifier."""
        return self.data[4:8] == b"ORTM"

    def _not_onnx(self, error: Exception) -> ModelError:
        if self.is_ort_format:
            return ModelError(f"{self.description} is in ORT's own format, which cannot be edited.")
        return ModelError(
            f"{self.description} is not an ONNX model, is cut short, or nests graphs more than "
            f"{protos.MAX_NESTING} deep: {error}"
        )

    @cached_property
    def _skimmed(self) -> bytes:
        data = self.data
        try:
            return wire.skim(data)
        except (ValueError, IndexError) as error:
            raise self._not_onnx(error) from None

    @cached_property
    def proto(self) -> onnx.ModelProto:
        """The parsed model. Its large embedded weights look external, at `weights.INSIDE`."""
        try:
            return onnx.ModelProto.FromString(self._skimmed)
        except DecodeError as error:
            raise self._not_onnx(error) from None

    def may_use(self, op_types: Iterable[str]) -> bool:
        """Return False only if no node has one of these types. It searches, and parses nothing."""
        if self.is_ort_format:
            # A flatbuffer stores a string behind its length.
            names = (op_type.encode() for op_type in op_types)
            return any(self.data.find(len(x).to_bytes(4, "little") + x) >= 0 for x in names)
        nodes = (onnx.NodeProto(op_type=op_type) for op_type in op_types)
        return any(node.SerializeToString() in self._skimmed for node in nodes)

    def may_import(self, domain: str) -> bool:
        """Return False only if no node is of this domain. It searches, and parses nothing."""
        if self.is_ort_format:
            return self.may_use([domain])  # Any text is stored in the same way.
        return onnx.NodeProto(domain=domain).SerializeToString() in self._skimmed

    @property
    def parsed_bytes(self) -> int:
        """The size of the model without its large weights."""
        return len(self._skimmed)

    @property
    def has_functions(self) -> bool:
        """Whether the model defines local functions. Finding that out parses nothing."""
        fields = wire.fields(self._skimmed, 0, len(self._skimmed))
        return any(field.number == onnx.ModelProto.FUNCTIONS_FIELD_NUMBER for field in fields)

    def data_files(self) -> set[Path]:
        """Return the files that hold its external data."""
        tensors = (m for m in protos.messages(self.proto) if isinstance(m, onnx.TensorProto))
        names = {weights.location_of(tensor) for tensor in tensors} - {"", weights.INSIDE}
        return {self.folder / name for name in names}
