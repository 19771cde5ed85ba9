"""The sizes that every NVIDIA GPU shares, and rounding to them."""

WARP_THREADS = 32
VECTOR_BYTES = 16  # The widest access that one thread can make.
SECTOR_BYTES = 32  # The smallest amount that global memory transfers.
WORD_BYTES = 4  # A register, and also one bank of shared memory.
SHARED_LINE_BYTES = 128  # One word from each bank. Shared memory serves this much at a time.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up_to_warps(threads: int) -> int:
    return WARP_THREADS * ceil_div(threads, WARP_THREADS)


def word_bytes(width: int) -> int:
    """Return the size of an access to shared memory, where narrow items are packed into words."""
    return max(width, WORD_BYTES)


def items_per_word(width: int) -> int:
    """Return how many items one such access moves."""
    return max(1, WORD_BYTES // width)
