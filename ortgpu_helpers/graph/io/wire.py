"""Edits a serialised model in protobuf's wire format, so that its weights are never parsed.

Parsing would copy every embedded weight, and serialising would copy it twice more. So `skim` takes
a model's bytes, and gives a small model in which each large tensor only points at its data:

    tensor { name: "w", raw_data: <4 MB> }
    ->  tensor { name: "w", external_data: {location: INSIDE, offset: 812, length: 4194304} }

`fill` does the reverse. It gives a list of pieces to be written in order, of which the weights are
views of the original bytes.
"""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import NamedTuple

import onnx
from google.protobuf.message import EncodeError, Message
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from .weights import INSIDE, SMALL_BYTES, location_of

Data = bytes | mmap.mmap
Piece = bytes | memoryview

# A field starts with a tag: its number, and in the low three bits its wire type.
_WIRE_TYPE_BITS = 3
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # the bytes of each other wire type
_MAX_VARINT_BITS = 70  # Ten bytes of seven bits hold any 64-bit number.
_MAX_DEPTH = 100  # Protobuf refuses messages that nest deeper.

# For each type of message, these are the fields that can lead to a tensor, and their types.
_CHILDREN: dict[type[Message], dict[int, type[Message]]] = {
    ModelProto: {
        ModelProto.GRAPH_FIELD_NUMBER: GraphProto,
        ModelProto.FUNCTIONS_FIELD_NUMBER: FunctionProto,
    },
    FunctionProto: {FunctionProto.NODE_FIELD_NUMBER: NodeProto},
    GraphProto: {
        GraphProto.NODE_FIELD_NUMBER: NodeProto,
        GraphProto.INITIALIZER_FIELD_NUMBER: TensorProto,
    },
    NodeProto: {NodeProto.ATTRIBUTE_FIELD_NUMBER: AttributeProto},
    AttributeProto: {
        AttributeProto.T_FIELD_NUMBER: TensorProto,
        AttributeProto.G_FIELD_NUMBER: GraphProto,
        AttributeProto.GRAPHS_FIELD_NUMBER: GraphProto,
    },
}
# Each item of such a list is a field of its own, and a tree ensemble has millions.
_ATTRIBUTE_LISTS = (
    AttributeProto.FLOATS_FIELD_NUMBER,
    AttributeProto.INTS_FIELD_NUMBER,
    AttributeProto.STRINGS_FIELD_NUMBER,
)
# These fields describe a tensor, and so stay when its data is taken out.
_DESCRIPTIVE_FIELDS = (
    TensorProto.DIMS_FIELD_NUMBER,
    TensorProto.DATA_TYPE_FIELD_NUMBER,
    TensorProto.NAME_FIELD_NUMBER,
    TensorProto.DOC_STRING_FIELD_NUMBER,
    TensorProto.METADATA_PROPS_FIELD_NUMBER,
)
_RAW_DATA = TensorProto.RAW_DATA_FIELD_NUMBER
# For these element types, the typed field is laid out just as `raw_data` is.
_LIKE_RAW_DATA = {
    TensorProto.FLOAT_DATA_FIELD_NUMBER: (TensorProto.FLOAT, TensorProto.COMPLEX64),
    TensorProto.DOUBLE_DATA_FIELD_NUMBER: (TensorProto.DOUBLE, TensorProto.COMPLEX128),
}


class Field(NamedTuple):
    """One field of a message. The last three members are offsets into the model's bytes."""

    number: int
    start: int  # of its tag
    content: int  # after its tag, and after its length if it has one
    end: int


def fields(data: Data, start: int, end: int) -> Iterator[Field]:
    """Yield the fields of the message between two offsets. Raises `ValueError` or `IndexError`."""
    while start < end:
        tag, content = _read_varint(data, start)
        number, wire_type = divmod(tag, 1 << _WIRE_TYPE_BITS)
        if wire_type == _VARINT:
            _, stop = _read_varint(data, content)
        elif wire_type == _LENGTH_DELIMITED:
            length, content = _read_varint(data, content)
            stop = content + length
        else:
            stop = content + _FIXED_SIZES.get(wire_type, end)  # An unknown type overruns.
        if stop > end or number == 0:
            raise ValueError(f"the field at byte {start} is incomplete")
        yield Field(number, start, content, stop)
        start = stop


def serialize(message: Message) -> list[Piece]:
    """Return a message's bytes, in pieces. Unlike protobuf, this goes past 2 GiB."""
    with contextlib.suppress(EncodeError, ValueError):
        return [message.SerializeToString()]
    pieces = []
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                pieces += _length_delimited(field.number, serialize(inner))
        elif isinstance(value, bytes):
            pieces += _length_delimited(field.number, [value])
        else:
            pieces.append(type(message)(**{field.name: value}).SerializeToString())
    return pieces


def skim(data: Data) -> bytes:
    """Return the model with each large tensor as external data, at its place `INSIDE` this one.

    Raises `ValueError` or `IndexError` for what is no protobuf message.
    """

    def is_large(start: int, end: int) -> bool:
        return end - start > SMALL_BYTES

    editor = _TensorEditor(data, is_large, partial(_without_data, data))
    return b"".join(editor.edit(ModelProto, 0, len(data)))


def fill(model: bytes, data: Data) -> list[Piece]:
    """Undo `skim` for a model that points into `data`."""

    def may_point_inside(start: int, end: int) -> bool:
        return model.find(INSIDE.encode(), start, end) >= 0

    def with_data(start: int, end: int) -> list[Piece] | None:
        tensor = TensorProto.FromString(model[start:end])
        if location_of(tensor) != INSIDE:
            return None
        place = {entry.key: entry.value for entry in tensor.external_data}
        offset, length = int(place["offset"]), int(place["length"])
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        elements = memoryview(data)[offset : offset + length]
        return [tensor.SerializeToString(), *_length_delimited(_RAW_DATA, [elements])]

    return _TensorEditor(model, may_point_inside, with_data).edit(ModelProto, 0, len(model))


def demote_outputs(model: mmap.mmap, names: Collection[str]) -> None:
    """Turn these outputs of the main graph into `value_info`, by changing their tags in place."""
    # Both field numbers are below 16, for which protobuf writes a tag of one byte.
    (value_info_tag,) = _tag(GraphProto.VALUE_INFO_FIELD_NUMBER)
    for graph in fields(model, 0, len(model)):
        if graph.number != ModelProto.GRAPH_FIELD_NUMBER:
            continue
        for field in fields(model, graph.content, graph.end):
            if field.number == GraphProto.OUTPUT_FIELD_NUMBER:
                output = onnx.ValueInfoProto.FromString(model[field.content : field.end])
                if output.name in names:
                    model[field.start] = value_info_tag


class _TensorEditor(NamedTuple):
    """Changes the tensors in a model's bytes, and mends the lengths of the messages round them.

    Both functions take the offsets at which a message starts and ends.
    """

    data: Data
    should_enter: Callable[[int, int], bool]
    """Returns False for a message that surely holds no tensor to change."""
    change: Callable[[int, int], list[Piece] | None]
    """Returns a tensor's new bytes, or None to keep it."""

    def edit(self, kind: type[Message], start: int, end: int, depth: int = 0) -> list[Piece]:
        """Return the edited bytes of one message."""
        data = self.data
        if kind is TensorProto:
            return self.change(start, end) or [data[start:end]]
        if depth >= _MAX_DEPTH:
            return [data[start:end]]
        pieces: list[Piece] = []
        copied_up_to = start
        for field in fields(data, start, end):
            if kind is AttributeProto and field.number in _ATTRIBUTE_LISTS:
                break
            child = _CHILDREN[kind].get(field.number)
            if child and self.should_enter(field.content, field.end):
                inner = self.edit(child, field.content, field.end, depth + 1)
                pieces.append(data[copied_up_to : field.start])
                pieces += _length_delimited(field.number, inner)
                copied_up_to = field.end
        pieces.append(data[copied_up_to:end])
        return pieces


def _without_data(data: Data, start: int, end: int) -> list[Piece] | None:
    """Return a tensor that points at its elements, or None if those are not plain bytes."""
    description: list[Piece] = []
    elements, element_type = None, 0
    for field in fields(data, start, end):
        holds_elements = field.number == _RAW_DATA or field.number in _LIKE_RAW_DATA
        if field.number in _DESCRIPTIVE_FIELDS:
            description.append(data[field.start : field.end])
            if field.number == TensorProto.DATA_TYPE_FIELD_NUMBER:
                element_type, _ = _read_varint(data, field.content)
        elif holds_elements and elements is None:
            elements = field
        elif field.number != TensorProto.DATA_LOCATION_FIELD_NUMBER:
            return None  # Its elements are varints, strings, or in several pieces.
        elif _read_varint(data, field.content)[0] != TensorProto.DEFAULT:
            return None  # It is external already.
    if elements is None or element_type == TensorProto.STRING:
        return None
    length = elements.end - elements.content
    is_raw = elements.number == _RAW_DATA or element_type in _LIKE_RAW_DATA[elements.number]
    if length <= SMALL_BYTES or not is_raw:
        return None
    pointer = TensorProto(data_location=TensorProto.EXTERNAL)
    for key, value in ("location", INSIDE), ("offset", elements.content), ("length", length):
        pointer.external_data.add(key=key, value=str(value))
    return [*description, pointer.SerializeToString()]


def _read_varint(data: Data, offset: int) -> tuple[int, int]:
    """Return the number at an offset, and the offset after it.

    Each byte holds seven bits, lowest first. Its top bit says that another byte follows.
    """
    number = 0
    for shift in range(0, _MAX_VARINT_BITS, 7):
        byte = data[offset]
        offset += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, offset
    raise ValueError(f"the number before byte {offset} has no end")


def _varint(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _tag(number: int) -> bytes:
    """Return the tag of a length-delimited field."""
    return _varint(number << _WIRE_TYPE_BITS | _LENGTH_DELIMITED)


def _length_delimited(number: int, content: list[Piece]) -> list[Piece]:
    """Return a whole field: its tag, its length and its content."""
    return [_tag(number), _varint(sum(map(len, content))), *content]
