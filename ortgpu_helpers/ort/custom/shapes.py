"""Calls a custom op's shape function, which maps the inputs' shapes to the outputs'.

In a run, the function gets real shapes. While a model loads, it gets the declared shapes, in which
some sizes are unknown, and its result feeds ONNX Runtime's (ORT's) shape inference. For example,
`lambda shape: (shape[0], 2 * shape[1])` maps ("batch", 8) to ("batch", 16).
"""

import ctypes
import inspect
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from ..capi import api, values
from ..capi.values import AttributeType
from . import CustomOp, parameters

DeclaredShape = tuple[Any, ...]
"""Each size is an int or an `_UnknownSize`."""

_MAX_SIZE = 2**63 - 1  # ORT's sizes are int64.
_name_numbers = itertools.count()


class _UnknownSize:
    """A size that only a run will tell. Arithmetic gives another, and a comparison raises."""

    def __init__(self, name: bytes = b"") -> None:
        self.name = name

    def _another(self, *_: object) -> "_UnknownSize":
        return _UnknownSize()

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("this size is not known yet")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _another
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _another
    __bool__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __hash__ = _refuse


def _takes_any_keyword(declared: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared.values())


def _call(op: CustomOp, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
    """Call the shape function with the attributes that it asks for, and return a list of shapes."""
    assert op.shape is not None
    declared = parameters(op.shape)
    if not _takes_any_keyword(declared):
        attributes = {name: value for name, value in attributes.items() if name in declared}
    result = op.shape(*inputs, **attributes)
    return [result] if op.single_output else list(result)


def at_run_time(op: CustomOp, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
    """Return a tuple of sizes, or None, for each output. Raise `ValueError` for anything else."""
    shapes = _call(op, inputs, attributes)
    try:
        checked = [None if shape is None else tuple(map(operator.index, shape)) for shape in shapes]
        if all(0 <= size <= _MAX_SIZE for shape in checked for size in shape or ()):
            return checked
    except TypeError:
        pass
    result = shapes[0] if op.single_output else shapes
    raise ValueError(
        f"its shape function returned {result!r}, which is not a shape for each output"
    )


def can_infer(op: CustomOp) -> bool:
    """Return whether the op's shape function can serve ORT's shape inference.

    ORT crashes on an absent input before it calls us, and a host input's values are not known yet.
    """
    return op.shape is not None and not any(arg.optional or arg.host for arg in op.inputs)


def infer(op: CustomOp, context: int) -> None:
    """Set the output shapes in an OrtShapeInferContext, if they can be worked out before a run."""
    assert op.shape is not None
    count = api.get("ShapeInferContext_GetInputCount", context)
    inputs = [_input_shape(context, index) for index in range(count)]
    declared = parameters(op.shape)
    # An unknown rank reads as rank 0, and attributes can be asked for only by name.
    if not all(inputs) or _takes_any_keyword(declared):
        return
    try:
        shapes = _call(op, inputs, _read_attributes(context, declared))
        for index, shape in enumerate(shapes):
            if shape is not None:
                _set_output_shape(context, index, tuple(shape))
    except Exception:
        return  # The function may need an unknown size. If it is at fault, the first run says so.


def _read_attributes(context: int, names: Iterable[str]) -> dict[str, Any]:
    """Return those of the named attributes that the node has."""
    attributes = {}
    for name in names:
        try:
            handle = api.get("ShapeInferContext_GetAttribute", context, name.encode())
        except api.OrtError:
            continue
        attribute = values.attribute_at(handle)
        if attribute.type > AttributeType.STRING:  # a list of strings, a graph or a tensor
            raise TypeError(f"attribute {name!r} cannot be read yet")
        value = values.read_attribute(attribute)
        attributes[name] = value.decode() if isinstance(value, bytes) else value
    return attributes


def _input_shape(context: int, index: int) -> DeclaredShape:
    """Return the shape that ORT has inferred for an input, with the names of unknown sizes."""
    info = api.get("ShapeInferContext_GetInputTypeShape", context, index)
    rank = api.get("GetDimensionsCount", info)
    sizes, names = (ctypes.c_int64 * rank)(), (ctypes.c_char_p * rank)()
    api.call("GetDimensions", info, sizes, rank)
    api.call("GetSymbolicDimensions", info, names, rank)
    return tuple(
        size if size >= 0 else _UnknownSize(name or b"")
        for size, name in zip(sizes, names, strict=True)
    )


def _set_output_shape(context: int, index: int, shape: DeclaredShape) -> None:
    """Tell ORT an output's shape, unless it has a negative size."""
    sizes, names = [], []
    for size in shape:
        if isinstance(size, _UnknownSize):
            sizes.append(-1)
            # ORT would store a nameless one as the size -1, so each gets a name of its own.
            names.append(size.name or b"unknown_%d" % next(_name_numbers))
        elif operator.index(size) < 0:
            return
        else:
            sizes.append(operator.index(size))
            names.append(b"")
    info = api.get("CreateTensorTypeAndShapeInfo")
    try:
        api.call("SetDimensions", info, (ctypes.c_int64 * len(sizes))(*sizes), len(sizes))
        api.call("SetSymbolicDimensions", info, api.strings(names), len(names))
        api.call("ShapeInferContext_SetOutputTypeShape", context, index, info)
    finally:
        api.value("ReleaseTensorTypeAndShapeInfo", info)
