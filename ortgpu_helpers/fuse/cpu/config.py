"""The tile sizes of the CPU back end, as one value that each candidate carries and prints.

To try other sizes, give `CpuBackend` another `TileConfig`.
"""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class TileConfig:
    """Says how large the tiles of rows, the blocks of steps and the panels of weights are."""

    l1_bytes: int = 24 << 10
    """The scratch that one tile may fill. It leaves a quarter of a 32 KiB L1 cache to inputs."""
    product_rows: int = 96
    """The rows from which on a product gains no more by reusing weights that come from L2."""
    strided_rows: int = 8
    """The rows of a tile that reads or writes a separate cache line for each row.

    All of those lines may fall into one set of the cache, which has 8 ways.
    """
    transposed_rows: int = 32
    """The rows of a tile whose inputs or outputs are transposed. They fill two AVX-512 vectors."""
    transposed_steps: int = 128
    """The steps that such a tile transposes at once. 32 x 128 floats are 16 KiB, and fit in L1."""
    max_uncut_extent: int = 64
    """A row axis, other than the first, is not cut if it is known to have at most so many rows.

    The loops along it then have a constant length.
    """
    max_panel_vectors: int = 4
    """The vectors across a panel of weights. With over 4, the sums would not fit in registers."""

    def __post_init__(self) -> None:
        for field in fields(self):
            size = getattr(self, field.name)
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{field.name} must be a positive integer, not {size!r}")
        if self.max_panel_vectors not in (1, 2, 4):
            raise ValueError(f"max_panel_vectors must be 1, 2 or 4, not {self.max_panel_vectors}")


DEFAULT_CONFIG = TileConfig()
