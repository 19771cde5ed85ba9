"""What the data sheets say of each architecture, and of a typical card that has it."""

from dataclasses import replace
from typing import NamedTuple

from ...device.base import Limits


class Architecture(NamedTuple):
    shared_kib: int  # for one block, with the opt-in
    slices: int  # Weights are cut for this many blocks. Cards that share machine code agree.
    lanes: int  # float32 multiply-adds a cycle, on one multiprocessor
    double_lanes: int
    tensor_lanes: int  # the same on cuBLAS, which takes TF32 where it can
    half_lanes: int
    multiprocessors: int  # This and the rest are the typical card's.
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
    return int(arch.removeprefix("sm_"))


def architecture(arch: str) -> Architecture:
    """One that is not listed is taken for the last before it."""
    older = [name for name in _ARCHITECTURES if number_of(name) <= number_of(arch)]
    return _ARCHITECTURES[older[-1] if older else "sm_75"]


def limits_of(arch: str) -> Limits:
    card = architecture(arch)
    speeds = 1e9 * card.gigahertz, 1e9 * card.gigabytes_a_second
    return Limits(arch, card.multiprocessors, card.shared_kib << 10, *speeds, card.cache_mib << 20)


def completed(limits: Limits) -> Limits:
    """Some drivers give 0 for a clock or a size. The typical card's figure then stands for it."""
    typical = limits_of(limits.arch)
    return replace(
        limits,
        hertz=limits.hertz or typical.hertz,
        bandwidth=limits.bandwidth or typical.bandwidth,
        cache_bytes=limits.cache_bytes or typical.cache_bytes,
    )


def resident_blocks(limits: Limits, threads: int, shared_bytes: int, registers: int = 32) -> int:
    """How many blocks a card should hold at once. Only its driver knows."""
    by_memory = (limits.shared_bytes + 1024) // (shared_bytes + 1024)
    return limits.multiprocessors * max(min(65536 // (threads * registers), by_memory, 32), 1)
