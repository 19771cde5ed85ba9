"""Takes a model as the user gave it, and gives a checked `onnx_ir.Model` in normal form.

The model's `meta` keeps what writing it again needs: `types` holds the types that onnx-ir cannot
represent, `folder` the folder of its external data, and `data` the bytes that hold its embedded
weights.
"""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from ..records import ModelError
from . import outermost, protos, weights
from .given import Given, fix_sizes, pin, substitute
from .normalize import normalize
from .source import Model, Source

_MAX_CAUSE_LENGTH = 500  # Characters to quote of onnx-ir's error, which may print a whole graph.


def load(
    source: Model | Source, folder: Path | None = None, given: Given | None = None
) -> ir.Model:
    """Read a model, leaving `source` as it is and its weights where they are.

    `folder` holds its external data, as for a `Source`. Raises `OSError` or `ModelError`.
    """
    if not isinstance(source, Source):
        source = Source(source, folder)
    given = given or Given()
    proto = source.proto
    if not proto.graph.output or not proto.opset_import:
        missing = "opset" if proto.graph.output else "graph with outputs"
        raise ModelError(f"{source.description} is empty or incomplete: it has no {missing}.")
    protos.check_limits(proto)
    try:
        protos.mend_text(proto)
        fix_sizes(proto, given)
        types = protos.remove_exotic_parts(proto)
        model = ir.serde.deserialize_model(proto)
        del source.proto  # The proto has been changed, so the source must parse a fresh one.
        model.meta.update(types=types, folder=source.folder, data=source.data)
        substitute(model, given.weights)
        _locate_weights(model, source, given.holds_external)
        normalize(model)
        outermost.mark(model)
        if given.holds_external:
            pin(model)
    except ModelError:
        raise
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        cause = str(_root_cause(error))[:_MAX_CAUSE_LENGTH]
        raise ModelError(f"{source.description} is damaged: {cause}") from error
    return model


def _root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _locate_weights(model: ir.Model, source: Source, ort_supplies_external: bool) -> None:
    """Replace each reference to data by a checked one, from which the data can be read.

    If ORT supplies the main graph's external weights from the session's options, their files need
    not exist, and they are left as they are.
    """
    supplied = set()
    if ort_supplies_external:
        supplied = {id(value.const_value) for value in model.graph.initializers.values()}

    def locate(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        if tensor.location == weights.INSIDE:
            return weights.Embedded(tensor, source.data)
        if id(tensor) in supplied:
            tensor.meta[weights.GIVEN_LOCATION] = tensor.location
            return tensor
        return weights.locate(tensor, source.folder, source.real_folder)

    weights.replace(model, locate)
