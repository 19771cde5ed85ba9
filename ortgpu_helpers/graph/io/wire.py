"""Skims a serialised model, so that its weights never pass through protobuf."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Callable, Collection, Iterator
from functools import partial

import onnx
from google.protobuf.message import EncodeError, Message

from .weights import INSIDE, SMALL_BYTES, location_of

Data = bytes | mmap.mmap
Piece = bytes | memoryview

FUNCTIONS = onnx.ModelProto.FUNCTIONS_FIELD_NUMBER

_Tensor = onnx.TensorProto
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # wire types
_DEEPEST = 100  # Protobuf refuses deeper messages.
# The fields that lead to tensors.
_CHILDREN = {
    "model": {7: "graph", FUNCTIONS: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}
_ATTRIBUTE_LISTS = 7, 8, 9  # Each item is a field, and a forest has millions.
_DATA_TYPE, _RAW_DATA = 2, 9
_LABELS = 1, _DATA_TYPE, 8, 12, 16  # dims, name, doc_string, metadata_props
# float_data and double_data are laid out as raw_data is, for the types that they serve.
_AS_RAW = {4: (_Tensor.FLOAT, _Tensor.COMPLEX64), 10: (_Tensor.DOUBLE, _Tensor.COMPLEX128)}
_DATA_LOCATION = 14
_GRAPH, _OUTPUT, _VALUE_INFO = 7, 12, 13


def _read_varint(data: Data, at: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        number |= (byte & 127) << shift
        if byte < 128:
            return number, at
    raise ValueError(f"the number before byte {at} has no end")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _sized(number: int, pieces: list[Piece]) -> list[Piece]:
    return [_varint(number << 3 | _SIZED), _varint(sum(map(len, pieces))), *pieces]


def serialize(message: Message) -> list[Piece]:
    """A message's bytes, in pieces. Unlike protobuf, this goes past 2 GiB."""
    with contextlib.suppress(EncodeError, ValueError):
        return [message.SerializeToString()]
    pieces = []
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                pieces += _sized(field.number, serialize(inner))
        elif isinstance(value, bytes):
            pieces += _sized(field.number, [value])
        else:
            pieces.append(type(message)(**{field.name: value}).SerializeToString())
    return pieces


def fields(data: Data, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where it starts, its content starts, and it ends."""
    while (start := at) < end:
        tag, content = _read_varint(data, at)
        if tag & 7 == _VARINT:
            at = _read_varint(data, content)[1]
        elif tag & 7 == _SIZED:
            size, content = _read_varint(data, content)
            at = content + size
        else:
            at = content + _FIXED_SIZES.get(tag & 7, end)
        if at > end or tag < 8:
            raise ValueError(f"the field at byte {start} is incomplete")
        yield tag >> 3, start, content, at


def skim(data: Data) -> bytes:
    """The model, with each large tensor as external data at its place `INSIDE` this one.

    Raises `ValueError` or `IndexError` for what is no protobuf message.
    """

    def is_large(begin: int, end: int) -> bool:
        return end - begin > SMALL_BYTES

    return b"".join(_edit(data, is_large, partial(_without_data, data), "model", 0, len(data), 0))


def fill(model: bytes, data: Data) -> list[Piece]:
    """Undoes `skim` for a model that points into `data`. Protobuf would need thrice the memory."""

    def may_point(begin: int, end: int) -> bool:
        return model.find(INSIDE.encode(), begin, end) >= 0

    def with_data(begin: int, end: int) -> list[Piece] | None:
        tensor = _Tensor.FromString(model[begin:end])
        if location_of(tensor) != INSIDE:
            return None
        place = {entry.key: entry.value for entry in tensor.external_data}
        start, length = int(place["offset"]), int(place["length"])
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        return [
            tensor.SerializeToString(),
            *_sized(_RAW_DATA, [memoryview(data)[start : start + length]]),
        ]

    return _edit(model, may_point, with_data, "model", 0, len(model), 0)


def _edit(
    data: Data,
    wanted: Callable[[int, int], bool],
    change: Callable[[int, int], list[Piece] | None],
    kind: str,
    begin: int,
    end: int,
    depth: int,
) -> list[Piece]:
    """A message, with each tensor changed that the `wanted` fields lead to."""
    if kind == "tensor":
        return change(begin, end) or [data[begin:end]]
    pieces: list[Piece] = []
    for number, start, content, stop in fields(data, begin, end if depth < _DEEPEST else begin):
        if kind == "attribute" and number in _ATTRIBUTE_LISTS:
            break
        if number in _CHILDREN[kind] and wanted(content, stop):
            inner = _edit(data, wanted, change, _CHILDREN[kind][number], content, stop, depth + 1)
            pieces += data[begin:start], *_sized(number, inner)
            begin = stop
    return [*pieces, data[begin:end]]


def _without_data(data: Data, begin: int, end: int) -> list[Piece] | None:
    """None unless the elements stand in one piece, as they would in a file."""
    labels, found, element_type = [], None, 0
    for number, start, content, stop in fields(data, begin, end):
        if number in _LABELS:
            labels.append(data[start:stop])
            element_type = data[content] if number == _DATA_TYPE else element_type
        elif found is None and (number == _RAW_DATA or number in _AS_RAW):
            found = number, content, stop - content
        elif number != _DATA_LOCATION or data[content]:
            return None
    if found is None or found[2] <= SMALL_BYTES or element_type == _Tensor.STRING:
        return None
    number, offset, length = found
    if number in _AS_RAW and element_type not in _AS_RAW[number]:
        return None
    pointer = _Tensor(data_location=_Tensor.EXTERNAL)
    for key, value in ("location", INSIDE), ("offset", offset), ("length", length):
        pointer.external_data.add(key=key, value=str(value))
    return [*labels, pointer.SerializeToString()]


def demote_outputs(model: mmap.mmap, names: Collection[str]) -> None:
    """Turn these outputs of the main graph into mere declarations, in place."""
    graphs = [field for field in fields(model, 0, len(model)) if field[0] == _GRAPH]
    for number, start, content, stop in (x for g in graphs for x in fields(model, *g[2:])):
        if number == _OUTPUT and onnx.ValueInfoProto.FromString(model[content:stop]).name in names:
            model[start] = _VALUE_INFO << 3 | _SIZED
