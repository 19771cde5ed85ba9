"""The kernel of a switch node, which asks a fused node's plans whether they take a run's shapes."""

from ctypes import c_int64
from typing import ClassVar

from .capi import native
from .capi.native import Struct, slot


class SwitchNode(Struct):
    layout = "OrtKernelImpl"
    in_shim: ClassVar = {"Compute": "switch_node"}

    def __init__(self, fused: int, fixed: list[tuple[int, ...] | None]) -> None:
        super().__init__()
        words = [n for shape in fixed for n in ((-1,) if shape is None else (len(shape), *shape))]
        self.set_own(fused, (c_int64 * len(words))(*words))

    @slot("Release", native.PLAIN)
    def release(self) -> None:
        super().release()
