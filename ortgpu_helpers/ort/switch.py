"""The kernel of a switch node, which tells an If whether a fused node takes this run's shapes.

fuse/context/switch.py adds such nodes to a model, and native/run/node.c runs them.
"""

from ctypes import c_int64
from typing import ClassVar

from ..fuse.context.switch import ShapeSource
from .capi import fields
from .capi.native import Returns, Struct, slot


class SwitchNode(Struct):
    """Looks a run's shapes up in the plans of a fused node."""

    layout = "OrtKernelImpl"
    shim_slots: ClassVar = {"Compute": "switch_node"}

    def __init__(self, fused_node: int, sources: list[ShapeSource]) -> None:
        """`sources` says where to find the shape of each input of that `FusedNode`."""
        super().__init__()
        words: list[int] = []
        for source in sources:
            if isinstance(source, int):  # a position among the switch's inputs
                words.append(~source)
            else:  # the shape of a constant
                words += len(source), *source
        self.set_fields(
            fields.Switch, fused_node=fused_node, sources=(c_int64 * len(words))(*words)
        )

    @slot("Release", Returns.PLAIN)
    def release(self) -> None:
        super().release()
