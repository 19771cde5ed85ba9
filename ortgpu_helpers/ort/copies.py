"""The structs through which ONNX Runtime (ORT) copies tensors between the host and the GPU.

native/copies.c makes the copies. Python only words the error for a copy that cannot be made.
"""

from typing import ClassVar

from ..device import Gpu
from ..device.native import DeviceLink
from .capi import fields, values
from .capi.native import Returns, Struct, hook, slot


class _Copier(Struct):
    """The fields and the error that both kinds of struct share."""

    def __init__(self, gpu: Gpu, link: DeviceLink) -> None:
        super().__init__()
        self._device_name = gpu.name
        self.set_fields(
            fields.Copier,
            link=link,
            refuse=self.refuse,
            vendor_id=gpu.vendor_id,
            device_id=gpu.index,
        )

    @hook()
    def refuse(self, source: int, target: int) -> None:
        """Raise the error for two OrtValues that differ in size, or hold strings."""
        raise ValueError(
            f"{values.tensor(source)} cannot be copied to {values.tensor(target)} "
            f"on {self._device_name}"
        )

    @slot("Release", Returns.PLAIN)
    def release(self) -> None:
        super().release()


class Transfer(_Copier):
    """Copies a run's inputs and outputs, and a model's weights, in standalone mode."""

    layout = "OrtDataTransferImpl"
    shim_slots: ClassVar = {"CanCopy": "can_copy", "CopyTensors": "copy_tensors"}


class CopyNode(_Copier):
    """The kernel of MemcpyFromHost and MemcpyToHost, which ORT puts between providers' nodes."""

    layout = "OrtKernelImpl"
    shim_slots: ClassVar = {"Compute": "copy_node"}
