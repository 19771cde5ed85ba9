"""Reads and writes ONNX models, without ever holding their weights in Python's memory.

`load` takes a path, bytes or a `ModelProto`, and gives an `onnx_ir.Model` that the rewrites can
edit. `to_proto` and `save` give the result back to a user, and `for_ort` gives it to ONNX Runtime
(ORT). A weight is "embedded" if its bytes stand inside the model, and "external" if the model only
names the file that holds them.
"""

from ..records import ModelError
from .files import refuse_overwrite
from .given import Given
from .handover import FOLDER_ENTRY, OrtModel, for_ort
from .loading import load
from .saving import save, to_proto
from .source import Model, Source

__all__ = [
    "FOLDER_ENTRY",
    "Given",
    "Model",
    "ModelError",
    "OrtModel",
    "Source",
    "for_ort",
    "load",
    "refuse_overwrite",
    "save",
    "to_proto",
]
