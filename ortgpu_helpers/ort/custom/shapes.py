"""Calls an op's shape function: with real shapes at run time, and open ones when a model loads."""

import ctypes
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from ..capi import api, values
from . import CustomOp, parameters

DeclaredShape = tuple[Any, ...]
_serial = itertools.count()


class _Open:
    """A size not known yet. Arithmetic gives another; anything that needs its value gives up."""

    def __init__(self, name: bytes = b"") -> None:
        self.name = name

    def _another(self, *_: object) -> "_Open":
        return _Open()

    def _unknown(self, *_: object) -> NoReturn:
        raise TypeError("this size is not known yet")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _another
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _another
    __bool__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __hash__ = _unknown


def _call(op: CustomOp, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
    assert op.shape is not None
    wanted = parameters(op.shape)
    takes_all = any(p.kind is p.VAR_KEYWORD for p in wanted.values())
    result = op.shape(*inputs, **{k: v for k, v in attributes.items() if takes_all or k in wanted})
    return [result] if op.single_output else list(result)


def at_run_time(op: CustomOp, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
    shapes = _call(op, inputs, attributes)
    try:
        checked = [None if s is None else tuple(map(operator.index, s)) for s in shapes]
        if all(0 <= size < 1 << 63 for shape in checked for size in shape or ()):
            return checked
    except TypeError:
        pass
    shown = shapes[0] if op.single_output else shapes
    raise ValueError(f"its shape function returned {shown!r}, which is not a shape for each output")


def can_infer(op: CustomOp) -> bool:
    # ORT crashes on an absent input before it calls us, and a host input's value is not known.
    return op.shape is not None and not any(arg.optional or arg.host for arg in op.inputs)


def infer(op: CustomOp, context: int) -> None:
    """Tell ORT what can be known. Whatever cannot is left open, and checked in the run."""
    assert op.shape is not None
    count = api.get("ShapeInferContext_GetInputCount", context)
    inputs = [
        _read(api.get("ShapeInferContext_GetInputTypeShape", context, i)) for i in range(count)
    ]
    wanted = parameters(op.shape)
    # An unknown rank reads as rank 0, and attributes can be asked for only by name.
    if not all(inputs) or any(p.kind is p.VAR_KEYWORD for p in wanted.values()):
        return
    try:
        shapes = _call(op, inputs, _attributes(context, list(wanted)))
        for index, shape in enumerate(shapes):
            if shape is not None:
                _write(context, index, tuple(shape))
    except Exception:
        return


def _attributes(context: int, names: list[str]) -> dict[str, Any]:
    found = {}
    for name in names:
        try:
            handle = api.get("ShapeInferContext_GetAttribute", context, name.encode())
        except api.OrtError:
            continue
        kind = api.get_int("OpAttr_GetType", handle)
        if kind > values.STRING:
            raise TypeError(f"attribute {name!r} cannot be read yet")
        value = values.read_attribute(kind, handle)
        found[name] = value.decode() if isinstance(value, bytes) else value
    return found


def _read(info: int) -> DeclaredShape:
    rank = api.get("GetDimensionsCount", info)
    sizes, names = (ctypes.c_int64 * rank)(), (ctypes.c_char_p * rank)()
    api.call("GetDimensions", info, sizes, rank)
    api.call("GetSymbolicDimensions", info, names, rank)
    return tuple(n if n >= 0 else _Open(name or b"") for n, name in zip(sizes, names, strict=True))


def _write(context: int, index: int, shape: DeclaredShape) -> None:
    sizes = [-1 if isinstance(size, _Open) else operator.index(size) for size in shape]
    # ORT would store a nameless open size as -1, so each gets a name that equals no other.
    names = [
        size.name or b"unknown_%d" % next(_serial) if isinstance(size, _Open) else b""
        for size in shape
    ]
    if any(size < 0 and not name for size, name in zip(sizes, names, strict=True)):
        return
    info = api.get("CreateTensorTypeAndShapeInfo")
    try:
        api.call("SetDimensions", info, (ctypes.c_int64 * len(sizes))(*sizes), len(sizes))
        api.call("SetSymbolicDimensions", info, api.strings(names), len(names))
        api.call("ShapeInferContext_SetOutputTypeShape", context, index, info)
    finally:
        api.value("ReleaseTensorTypeAndShapeInfo", info)
