"""Groups input shapes into size classes, and shortens a run for a trial."""

from ... import symbolic as sym
from ..ir.shapes import Shapes, Values
from ..outline import Outline

SizeClass = tuple[tuple[int, ...], ...]
"""Input shapes in which each size is rounded up to the end of its range."""

_RATIO_BITS = 2  # Each range ends at 4 times the last, within which the best way seldom changes.
_LARGEST = 1 << 16  # From here on more of a size changes nothing, as no cache holds the tensors.


def size_class(shapes: Shapes) -> SizeClass:
    """Round each size up to 0, 1, 4, 16, 64 and so on. It needs no lowering."""
    return tuple(tuple(map(_round_up, shape)) for shape in shapes)


def _round_up(size: int) -> int:
    if size <= 1:
        return size
    bits = -(-(size - 1).bit_length() // _RATIO_BITS) * _RATIO_BITS
    return min(1 << bits, _LARGEST)


def shortened(outline: Outline, shapes: Shapes, sizes: Values, limit: int) -> Shapes | None:
    """Return the shapes of a run in which no size that sets the trip count is over `limit`.

    Such an input is then the start of the real one's memory, so it needs no copy. Return None if
    the program does not take those shapes, or would take no step.
    """
    lengths = sym.symbols(outline.lowered.program.loop.counter.extent)
    short_sizes = {**sizes, **{length.name: min(sizes[length.name], limit) for length in lengths}}
    signature = outline.lowered.signature
    short = [tuple(sym.evaluate(size, short_sizes) for size in shape) for shape in signature.shapes]
    fits_in_memory = all(
        0 <= new <= old
        for new_shape, old_shape in zip(short, shapes, strict=True)
        for new, old in zip(new_shape, old_shape, strict=True)
    )
    if not fits_in_memory or signature.match(short) is None:
        return None
    return short if outline.trip_count(short_sizes) > 0 else None
