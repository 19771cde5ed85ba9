"""The planner's adjustable constants. `python -m bench.kernels --sweep` times other values."""

from dataclasses import dataclass

WIDTHS = (1, 2, 4, 8, 16)


@dataclass(frozen=True, eq=False)
class Tuning:
    """One value for each constant. Where a field is a tuple, it has an entry for each of `WIDTHS`.

    Tunings compare by identity, so they are cheap as keys of the plan caches.
    """

    rows_threads: int = 256
    """Threads in a block. Several such blocks fit a multiprocessor of any GPU."""
    rows_unroll: tuple[int, ...] = (8, 8, 8, 8, 4)
    """Loads that a thread has in flight. More hide latency better, but take more registers."""
    tile_shape: tuple[tuple[int, int], ...] = ((128, 128), (128, 128), (64, 64), (32, 64), (32, 32))
    """Items along the source's inner axis and the output's. Each side has at least 128 bytes."""
    box_bytes: tuple[int, ...] = (32768, 32768, 16384, 16384, 16384)
    """The size that a box aims for. A larger one has longer runs, but fewer fit shared memory."""
    box_slots: tuple[int, ...] = (64, 64, 48, 32, 16)
    """The most accesses that a thread makes on one side of a box. They share its setup cost."""
    pieces_threads: int = 256
    """Threads in a block, as for `rows_threads`."""
    pieces_unroll: int = 4
    """Vectors that a thread has in flight. With 4, a warp's chunk is 2 KiB."""
    columns_threads: int = 256
    """The most threads in a block, and so the most items in one pass."""
    columns_passes: tuple[int, ...] = (64, 64, 16, 8, 4)
    """Items that a thread moves. They share the cost of the search for the thread's input."""
    long_run_bytes: int = 512
    """A kept inner axis of this size fills a warp's accesses, so it needs no shared memory."""
    small_bytes: int = 128 << 10
    """Up to this size the launch costs more than the work, so no time is spent choosing a box."""


DEFAULT = Tuning()


def width_index(width: int) -> int:
    """Return the position of `width` in `WIDTHS`, and so in the tuples of a `Tuning`."""
    return width.bit_length() - 1
