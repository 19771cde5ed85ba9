"""Packs the structs of kernels/common.cuh, and C arrays, into the bytes of a kernel's geometry."""

import struct
from collections.abc import Iterable, Sequence

from .axes import MoveAxis
from .hardware import ceil_div

INDEX_LIMIT = 1 << 31  # A `Divisor` is exact for numbers below this.
DIVISOR_BYTES = 12
MAX_WALK_RANK = 16  # The length of a kernel's array of `Axis`, which common.cuh calls RANK.
_AXIS_BYTES = 32


def divisor(value: int) -> bytes:
    """Return a `Divisor`, with which a kernel divides by `value` using a multiply and a shift."""
    shift = (value - 1).bit_length()
    magic = ceil_div(INDEX_LIMIT << shift, value)
    return struct.pack("3I", value, magic, shift)


def zero_padded(records: Iterable[bytes], nbytes: int) -> bytes:
    """Return a C array of `nbytes` bytes that holds these records, followed by zeros."""
    return b"".join(records).ljust(nbytes, b"\0")


def number_array(code: str, values: Sequence[int], length: int) -> bytes:
    """Return a C array of `length` numbers that starts with `values`. `code` is as for `struct`."""
    return zero_padded(
        [struct.pack(f"{len(values)}{code}", *values)], length * struct.calcsize(code)
    )


def axis_array(axes: Iterable[MoveAxis]) -> bytes:
    """Return a full-length array of `Axis` that starts with these axes."""
    records = (divisor(axis.extent) + struct.pack("=4x2q", axis.src, axis.dst) for axis in axes)
    return zero_padded(records, _AXIS_BYTES * MAX_WALK_RANK)
