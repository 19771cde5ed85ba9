"""The `OrtCustomOp` of a declared op. ORT keeps pointers to these, so they last for good."""

import ctypes
from collections.abc import Mapping, Sequence
from functools import cache

from ...fuse.context.stored import SOURCE
from ..capi import api, native
from ..capi.native import Struct, slot
from . import CustomOp, OpArg, element_type, shapes
from .kernel import OpKernel

_REQUIRED, _OPTIONAL, _VARIADIC = range(3)
_HOST_INPUT = -2 & 0xFFFFFFFF


def _characteristic(arg: OpArg) -> int:
    return _VARIADIC if arg.variadic else _OPTIONAL if arg.optional else _REQUIRED


class OpStruct(Struct):
    layout = "OrtCustomOp"

    def __init__(self, op: CustomOp) -> None:
        last_input, last_output = (op.inputs or op.outputs)[-1], op.outputs[-1]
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
        self.lent_maps: dict[int, object] = {}  # arrays that ORT has yet to release
        for name, address in _kernel_slots().items():
            self.fill(name, address)
        unused = ("CreateKernel", "KernelCompute")
        for name in unused if op.kernel_api == 2 else (f"{name}V2" for name in unused):
            self.fill(name, 0)
        if not shapes.can_infer(op):
            self.fill("InferOutputShapeFn", 0)
        self._offer_map("MayInplace", op.inplace)
        self._offer_map("AliasMap", op.aliases)

    def _offer_map(self, name: str, pairs: Mapping[int, int]) -> None:
        """These slots get no `this`, so each op has functions of its own."""

        def get(inputs: int, outputs: int) -> int:
            arrays = [(ctypes.c_int * len(pairs))(*side) for side in (pairs, pairs.values())]
            self.lent_maps[ctypes.addressof(arrays[0])] = arrays
            api.put(inputs, ctypes.addressof(arrays[0]))
            api.put(outputs, ctypes.addressof(arrays[1]))
            return len(pairs)

        def release(inputs: int, _outputs: int) -> int:
            self.lent_maps.pop(inputs, None)
            return 0

        if pairs:
            self.fill(f"Get{name}", native.c_function(get, 2))
            self.fill(f"Release{name}", native.c_function(release, 2))

    @slot("GetInputType", native.PLAIN)
    def input_type(self, index: int) -> int:
        return element_type(self.op.inputs[index])

    @slot("GetOutputType", native.PLAIN)
    def output_type(self, index: int) -> int:
        return element_type(self.op.outputs[index])

    @slot("GetInputCharacteristic", native.PLAIN)
    def input_characteristic(self, index: int) -> int:
        return _characteristic(self.op.inputs[index])

    @slot("GetOutputCharacteristic", native.PLAIN)
    def output_characteristic(self, index: int) -> int:
        return _characteristic(self.op.outputs[index])

    @slot("GetInputMemoryType", native.PLAIN)
    def input_memory(self, index: int) -> int:
        return _HOST_INPUT if self.op.inputs[index].host else 0

    @slot("InferOutputShapeFn")
    def infer_shapes(self, context: int) -> None:
        shapes.infer(self.op, context)

    @slot("CreateKernel", native.PLAIN)
    def create_kernel_v1(self, _api: int, info: int) -> int:
        """It has no status: an error reaches the session that is being made, which then fails."""
        return _adopt(OpKernel(self.op, info))

    @slot("CreateKernelV2")
    def create_kernel(self, _api: int, info: int, out: int) -> None:
        api.put(out, _adopt(OpKernel(self.op, info)))


_kernels: dict[int, OpKernel] = {}


def _adopt(kernel: OpKernel) -> int:
    _kernels[id(kernel)] = kernel
    return id(kernel)


def _destroy(handle: int) -> None:
    if handle:
        _kernels.pop(handle).close()


@cache
def _kernel_slots() -> dict[str, int]:
    """The slots whose first parameter is the kernel, not the op."""
    return {
        "KernelCompute": native.gate(lambda k, c: _kernels[k].compute_v1(c), 2, native.PLAIN),
        "KernelComputeV2": native.gate(lambda k, c: _kernels[k].compute(c), 2),
        "KernelDestroy": native.gate(_destroy, 1, native.PLAIN),
    }


@cache
def struct_of(op: CustomOp) -> OpStruct:
    return OpStruct(op)


@cache
def _domain(name: str, ops: tuple[CustomOp, ...]) -> int:
    domain = api.get("CreateCustomOpDomain", name.encode())
    for op in ops:
        api.call("CustomOpDomain_Add", domain, struct_of(op).address)
    return domain


def domains_of(ops: Sequence[CustomOp]) -> list[int]:
    names = dict.fromkeys(op.domain for op in ops)
    return [_domain(name, tuple(op for op in ops if op.domain == name)) for name in names]
