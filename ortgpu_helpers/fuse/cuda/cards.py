"""Holds what the data sheets say of each GPU architecture, and of a typical card that has it."""

from dataclasses import replace
from typing import NamedTuple

from ...device.base import Limits

# These limits of one multiprocessor are assumed for every architecture.
_REGISTERS = 65536
_MAX_RESIDENT_BLOCKS = 32
_DRIVER_SHARED_BYTES = 1024  # of shared memory, that the driver reserves for each block


class Architecture(NamedTuple):
    """The figures of one architecture. Its `lanes` are multiply-adds a cycle and multiprocessor."""

    shared_kib: int
    """The shared memory that one block can opt in to."""
    slices: int
    """Weights are cut for this many blocks, on all cards that share machine code."""
    lanes: int
    """For float32."""
    double_lanes: int
    tensor_lanes: int
    """For float32 on cuBLAS, which uses TF32 where the card has it."""
    half_lanes: int
    """For 16-bit floats on cuBLAS."""
    # The remaining figures are those of the typical card.
    multiprocessors: int
    gigahertz: float
    gigabytes_a_second: int
    cache_mib: int


_ARCHITECTURES = {
    "sm_75": Architecture(64, 40, 64, 2, 64, 512, 40, 1.59, 320, 4),  # T4
    "sm_80": Architecture(163, 108, 64, 32, 512, 1024, 108, 1.41, 2039, 40),  # A100
    "sm_86": Architecture(99, 64, 128, 2, 256, 512, 72, 1.7, 600, 6),  # A10
    "sm_87": Architecture(163, 16, 128, 2, 512, 1024, 16, 1.3, 205, 4),  # Jetson AGX Orin
    "sm_89": Architecture(99, 64, 128, 2, 128, 512, 142, 2.52, 864, 96),  # L40S
    "sm_90": Architecture(227, 128, 128, 64, 1024, 2048, 132, 1.98, 3350, 50),  # H100 SXM
    "sm_100": Architecture(227, 144, 128, 64, 2048, 4096, 148, 1.97, 8000, 126),  # B200
    "sm_103": Architecture(227, 144, 128, 2, 2048, 4096, 148, 1.97, 8000, 126),  # B300
    "sm_110": Architecture(227, 20, 128, 2, 2048, 4096, 20, 1.57, 273, 32),  # Jetson Thor
    "sm_120": Architecture(99, 64, 128, 2, 128, 512, 170, 2.41, 1792, 96),  # RTX 5090
}


def number_of(arch: str) -> int:
    """Return 90 for "sm_90"."""
    return int(arch.removeprefix("sm_"))


def architecture(arch: str) -> Architecture:
    """Return the figures of an architecture or, if it is not listed, of the last one before it."""
    older = [name for name in _ARCHITECTURES if number_of(name) <= number_of(arch)]
    return _ARCHITECTURES[older[-1] if older else "sm_75"]


def limits_of(arch: str) -> Limits:
    """Return the limits of an architecture's typical card."""
    card = architecture(arch)
    hertz, bandwidth = 1e9 * card.gigahertz, 1e9 * card.gigabytes_a_second
    shared_bytes, cache_bytes = card.shared_kib << 10, card.cache_mib << 20
    return Limits(arch, card.multiprocessors, shared_bytes, hertz, bandwidth, cache_bytes)


def with_typical_figures(limits: Limits) -> Limits:
    """Return the limits with the typical card's figure wherever the driver has given 0."""
    typical = limits_of(limits.arch)
    return replace(
        limits,
        hertz=limits.hertz or typical.hertz,
        bandwidth=limits.bandwidth or typical.bandwidth,
        cache_bytes=limits.cache_bytes or typical.cache_bytes,
    )


def resident_blocks(limits: Limits, threads: int, shared_bytes: int, registers: int = 32) -> int:
    """Estimate how many blocks a card holds at once, if each thread takes so many `registers`.

    This serves estimates only. A launch uses the number that the driver gives.
    """
    by_registers = _REGISTERS // (threads * registers)
    by_memory = (limits.shared_bytes + _DRIVER_SHARED_BYTES) // (
        shared_bytes + _DRIVER_SHARED_BYTES
    )
    return limits.multiprocessors * max(min(by_registers, by_memory, _MAX_RESIDENT_BLOCKS), 1)
