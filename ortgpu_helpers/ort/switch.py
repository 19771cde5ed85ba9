"""The kernel of a switch node, which asks a fused node's plans whether they take a run's shapes."""

from ctypes import c_int64
from typing import ClassVar

from ..fuse.context.switch import ShapeSource
from .capi import native
from .capi.native import Struct, slot


class SwitchNode(Struct):
    layout = "OrtKernelImpl"
    in_shim: ClassVar = {"Compute": "switch_node"}

    def __init__(self, fused: int, sources: list[ShapeSource]) -> None:
        super().__init__()
        words = [n for x in sources for n in ((~x,) if isinstance(x, int) else (len(x), *x))]
        self.set_own(fused, (c_int64 * len(words))(*words))

    @slot("Release", native.PLAIN)
    def release(self) -> None:
        super().release()
