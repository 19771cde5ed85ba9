"""The planner's table. `python -m bench.kernels --sweep` times other values on a GPU."""

from dataclasses import dataclass

WIDTHS = (1, 2, 4, 8, 16)


@dataclass(frozen=True, eq=False)
class Tuning:
    """A tuple has one value for each of `WIDTHS`."""

    rows_threads: int = 256
    rows_unroll: tuple[int, ...] = (8, 8, 8, 8, 4)
    # Items along the source's inner axis and the output's.
    tile_shape: tuple[tuple[int, int], ...] = ((128, 128), (128, 128), (64, 64), (32, 64), (32, 32))
    box_bytes: tuple[int, ...] = (32768, 32768, 16384, 16384, 16384)
    box_slots: tuple[int, ...] = (64, 64, 48, 32, 16)
    pieces_threads: int = 256
    pieces_unroll: int = 4
    columns_threads: int = 256
    columns_passes: tuple[int, ...] = (64, 64, 16, 8, 4)
    # A kept inner axis of this many bytes needs no help from shared memory.
    long_run_bytes: int = 512
    # Up to this size the launch costs more than the work, so no time goes into choosing a box.
    small_bytes: int = 1 << 17


DEFAULT = Tuning()


def by_width(width: int) -> int:
    """Where that width's value stands in a tuple of `Tuning`."""
    return width.bit_length() - 1
