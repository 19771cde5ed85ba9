"""Shows declared custom ops to ONNX Runtime (ORT), as `OrtCustomOp` structs grouped in domains.

ORT keeps pointers to these and never releases them, so each is made once and lasts for good.
"""

import ctypes
from collections.abc import Mapping, Sequence
from functools import cache

from ...fuse.context.stored import SOURCE
from ..capi import api, native
from ..capi.native import Returns, Struct, slot
from . import CustomOp, OpArg, element_type, shapes
from .kernel import OpKernel

_REQUIRED, _OPTIONAL, _VARIADIC = range(3)  # OrtCustomOpInputOutputCharacteristic
_DEFAULT_MEMORY, _HOST_INPUT = 0, -2 & 0xFFFFFFFF  # OrtMemType, as the 32 bits that C returns
_KERNEL_SLOTS = {1: ("CreateKernel", "KernelCompute"), 2: ("CreateKernelV2", "KernelComputeV2")}
"""The slots of each `kernel_api`. Those of the other must be null."""


def _characteristic(arg: OpArg) -> int:
    if arg.variadic:
        return _VARIADIC
    return _OPTIONAL if arg.optional else _REQUIRED


class OpStruct(Struct):
    """Answers ORT's questions about one op, and makes the kernels of its nodes."""

    layout = "OrtCustomOp"

    def __init__(self, op: CustomOp) -> None:
        last_output = op.outputs[-1]
        last_input = op.inputs[-1] if op.inputs else last_output  # With no input, ORT never asks.
        super().__init__(
            GetName=op.name,
            GetExecutionProviderType=SOURCE,
            GetInputTypeCount=len(op.inputs),
            GetOutputTypeCount=len(op.outputs),
            GetVariadicInputMinArity=last_input.min_arity,
            GetVariadicInputHomogeneity=last_input.homogeneous,
            GetVariadicOutputMinArity=last_output.min_arity,
            GetVariadicOutputHomogeneity=last_output.homogeneous,
            GetStartVersion=op.versions[0],
            GetEndVersion=op.versions[1],
        )
        self.op = op
        self.lent_maps: dict[int, object] = {}  # the arrays that ORT has yet to release, by address
        for name, gate in _kernel_gates().items():
            self.fill(name, gate)
        for name in _KERNEL_SLOTS[1 if op.kernel_api == 2 else 2]:
            self.fill(name, 0)
        if not shapes.can_infer(op):
            self.fill("InferOutputShapeFn", 0)
        self._offer_map("MayInplace", op.inplace)
        self._offer_map("AliasMap", op.aliases)

    def _offer_map(self, name: str, pairs: Mapping[int, int]) -> None:
        """Fill the two slots that lend ORT a map from inputs to outputs, and take it back.

        ORT does not pass these slots the struct, so each op needs C functions of its own.
        """

        def get(out_inputs: int, out_outputs: int) -> int:
            inputs = (ctypes.c_int * len(pairs))(*pairs.keys())
            outputs = (ctypes.c_int * len(pairs))(*pairs.values())
            self.lent_maps[ctypes.addressof(inputs)] = inputs, outputs
            api.put(out_inputs, ctypes.addressof(inputs))
            api.put(out_outputs, ctypes.addressof(outputs))
            return len(pairs)

        def release(inputs: int, _outputs: int) -> int:
            self.lent_maps.pop(inputs, None)
            return 0

        if pairs:
            self.fill(f"Get{name}", native.c_function(get, 2))
            self.fill(f"Release{name}", native.c_function(release, 2))

    @slot("GetInputType", Returns.PLAIN)
    def input_type(self, index: int) -> int:
        return element_type(self.op.inputs[index])

    @slot("GetOutputType", Returns.PLAIN)
    def output_type(self, index: int) -> int:
        return element_type(self.op.outputs[index])

    @slot("GetInputCharacteristic", Returns.PLAIN)
    def input_characteristic(self, index: int) -> int:
        return _characteristic(self.op.inputs[index])

    @slot("GetOutputCharacteristic", Returns.PLAIN)
    def output_characteristic(self, index: int) -> int:
        return _characteristic(self.op.outputs[index])

    @slot("GetInputMemoryType", Returns.PLAIN)
    def input_memory(self, index: int) -> int:
        return _HOST_INPUT if self.op.inputs[index].host else _DEFAULT_MEMORY

    @slot("InferOutputShapeFn")
    def infer_shapes(self, context: int) -> None:
        shapes.infer(self.op, context)

    @slot("CreateKernel", Returns.PLAIN)
    def create_kernel_v1(self, _api: int, info: int) -> int:
        """Return a kernel's handle. This slot has no status, but our sessions raise its error."""
        return _adopt(OpKernel(self.op, info))

    @slot("CreateKernelV2")
    def create_kernel(self, _api: int, info: int, out: int) -> None:
        api.put(out, _adopt(OpKernel(self.op, info)))


_kernels: dict[int, OpKernel] = {}  # by the handles that ORT has for them


def _adopt(kernel: OpKernel) -> int:
    """Keep a kernel alive until ORT destroys it, and return the handle to give to ORT."""
    _kernels[id(kernel)] = kernel
    return id(kernel)


def _compute(handle: int, context: int) -> None:
    _kernels[handle].compute(context)


def _compute_v1(handle: int, context: int) -> None:
    _kernels[handle].compute_v1(context)


def _destroy(handle: int) -> None:
    if handle:  # It is null if `create_kernel_v1` has failed.
        _kernels.pop(handle).close()


@cache
def _kernel_gates() -> dict[str, int]:
    """Return the functions of the slots whose first parameter is a kernel's handle, not the op."""
    return {
        "KernelCompute": native.gate(_compute_v1, 2, Returns.PLAIN),
        "KernelComputeV2": native.gate(_compute, 2),
        "KernelDestroy": native.gate(_destroy, 1, Returns.PLAIN),
    }


@cache
def struct_of(op: CustomOp) -> OpStruct:
    """Return the one struct of an op."""
    return OpStruct(op)


@cache
def _domain(name: str, ops: tuple[CustomOp, ...]) -> int:
    domain = api.get("CreateCustomOpDomain", name.encode())
    for op in ops:
        api.call("CustomOpDomain_Add", domain, struct_of(op).address)
    return domain


def domains_of(ops: Sequence[CustomOp]) -> list[int]:
    """Return an OrtCustomOpDomain for each domain that these ops are in."""
    names = dict.fromkeys(op.domain for op in ops)
    return [_domain(name, tuple(op for op in ops if op.domain == name)) for name in names]
