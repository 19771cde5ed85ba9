"""An IOBinding whose outputs may lie in the memory of its inputs.

ORT's Scan writes while it still reads, and a rewrite can change when a loop does either. So such an
output is computed elsewhere, and copied into place once the run is over.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from ..device import Device, Gpu
from ..ort import loader
from ..ort.capi import values

if TYPE_CHECKING:
    import onnxruntime
else:
    onnxruntime = loader.runtime()

_NOWHERE = range(0)


def _addresses(value: Any) -> range:
    """Return the addresses of an OrtValue's bytes, or none unless it is a tensor of numbers."""
    if not (value.has_value() and value.is_tensor()) or value.data_type() == "tensor(string)":
        return _NOWHERE
    start = value.data_ptr()
    return range(start, start + value.tensor_size_in_bytes())


def _overlap(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)


class Binding(onnxruntime.IOBinding):  # type: ignore[misc]
    """An IOBinding that notes where its inputs lie, since ORT's own cannot be asked that."""

    def __init__(self, session: Any, device: Device) -> None:
        super().__init__(session)
        self._device = device
        self._locate_input: dict[str, Callable[[], range]] = {}
        self._output_names: dict[str, None] = {}  # in ORT's order
        self._on_inputs: dict[str, Any] | None = None  # None until worked out for these bindings

    def _note_input(self, name: str, locate: Callable[[], range]) -> None:
        self._locate_input[name] = locate
        self._on_inputs = None

    def _note_output(self, name: str) -> None:
        self._output_names[name] = None
        self._on_inputs = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        def locate() -> range:
            if not isinstance(arr_on_cpu, np.ndarray):
                return _NOWHERE
            return range(*np.lib.array_utils.byte_bounds(arr_on_cpu))

        super().bind_cpu_input(name, arr_on_cpu)
        self._note_input(name, locate)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Any,
        buffer_ptr: int,
    ) -> None:
        def locate() -> range:
            is_onnx_type = isinstance(element_type, int)
            dtype = values.dtype_of(element_type) if is_onnx_type else np.dtype(element_type)
            return range(buffer_ptr, buffer_ptr + count * dtype.itemsize)

        super().bind_input(name, device_type, device_id, element_type, shape, buffer_ptr)
        count = prod(map(int, shape))
        self._note_input(name, locate)

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        super().bind_ortvalue_input(name, ortvalue)
        self._note_input(name, lambda: _addresses(ortvalue))

    def bind_output(self, name: str, *args: Any, **keywords: Any) -> None:
        super().bind_output(name, *args, **keywords)
        self._note_output(name)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        super().bind_ortvalue_output(name, ortvalue)
        self._note_output(name)

    def clear_binding_inputs(self) -> None:
        super().clear_binding_inputs()
        self._locate_input, self._on_inputs = {}, None

    def clear_binding_outputs(self) -> None:
        super().clear_binding_outputs()
        self._output_names, self._on_inputs = {}, None

    def outputs_on_inputs(self) -> dict[str, Any]:
        """Return, by name, the OrtValues of the outputs that overlap an input."""
        if self._on_inputs is None:
            self._on_inputs = self._find_outputs_on_inputs()
        return self._on_inputs

    def _find_outputs_on_inputs(self) -> dict[str, Any]:
        # Outputs that an earlier run allocated count too, as ORT writes into them again. The vector
        # is indexed, as iterating over it would give values that change with the next binding.
        vector = self.get_outputs_as_ortvaluevector()
        outputs = zip(self._output_names, (vector[k] for k in range(len(vector))), strict=False)
        allocated = [(name, value) for name, value in outputs if value.has_value()]
        inputs = [locate() for locate in self._locate_input.values()] if allocated else []
        overlapping = {}
        for name, value in allocated:
            written = _addresses(value)
            if any(_overlap(written, read) for read in inputs):
                can_copy = value.device_name().lower() == "cpu" or isinstance(self._device, Gpu)
                if can_copy:
                    overlapping[name] = onnxruntime.OrtValue(value)
        return overlapping

    @contextmanager
    def outputs_apart(self) -> Iterator[None]:
        """Have the run inside the block write overlapping outputs elsewhere, and then copy them.

        If the run fails, those outputs are left as they were.
        """
        targets, device = self.outputs_on_inputs(), self._device
        try:
            elsewhere = {name: self._redirect(name, value) for name, value in targets.items()}
            yield
            self.synchronize_outputs()  # The run's options may have told it not to wait.
            for name, value in targets.items():
                address, _owner = elsewhere[name]
                copy = value.data_ptr(), address, value.tensor_size_in_bytes()
                if value.device_name() == "cpu":
                    ctypes.memmove(*copy)
                else:
                    device.copy(*copy, 0)
                    device.synchronize(0)
        finally:
            for name, value in targets.items():
                super().bind_ortvalue_output(name, value)

    def _redirect(self, name: str, value: Any) -> tuple[int, object]:
        """Bind an output to new memory, and return that memory's address and its owner."""
        device, nbytes = self._device, value.tensor_size_in_bytes()
        owner: Any
        if isinstance(device, Gpu) and device.is_cuda and value.device_name() != "cpu":
            owner = device.allocate(nbytes, 0)
            device.synchronize(0)  # The pool's last user of it may still be at work.
            address, place = owner.ptr, ("cuda", device.index)
        else:
            owner = np.empty(nbytes, np.uint8)
            address, place = owner.ctypes.data, ("cpu", 0)
        super().bind_output(name, *place, value.element_type(), value.shape(), address)
        return address, owner
