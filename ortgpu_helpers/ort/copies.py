"""Copies between host and GPU, which the shim makes: ORT's data transfer, and the copy nodes."""

from typing import ClassVar

from ..device import Gpu
from ..device.native import DeviceLink
from .capi import native, values
from .capi.native import Struct, hook, slot


class _Copier(Struct):
    def __init__(self, gpu: Gpu, way: DeviceLink) -> None:
        super().__init__()
        self._name = gpu.name
        self.set_own(way, self.refuse, gpu.vendor_id, gpu.index)

    @hook()
    def refuse(self, source: int, target: int) -> None:
        both = map(values.tensor, (source, target))
        raise ValueError("{} cannot be copied to {} on {}".format(*both, self._name))

    @slot("Release", native.PLAIN)
    def release(self) -> None:
        super().release()


class Transfer(_Copier):
    layout = "OrtDataTransferImpl"
    in_shim: ClassVar = {"CanCopy": "can_copy", "CopyTensors": "copy_tensors"}


class CopyNode(_Copier):
    layout = "OrtKernelImpl"
    in_shim: ClassVar = {"Compute": "copy_node"}
