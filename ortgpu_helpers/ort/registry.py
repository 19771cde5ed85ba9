"""The kernels that the provider offers by operator name."""

from collections.abc import Callable
from functools import cache

from ..fuse.context.stored import SOURCE
from ..fuse.context.switch import HOST_POSITIONS
from . import claims, copies
from .capi import api, native, values
from .helpers import LoopHelper, ScanHelper
from .provider_base import ProviderBase, provider_of
from .state import Mode
from .switch import SwitchNode

_LAST_OPSET = 1000  # With no end, a kernel matches only its first opset.
_HOST_INPUT, _HOST_OUTPUT = -2, -1  # OrtMemType


class UncopyableError(RuntimeError):
    """ORT gave us a copy node for something other than a tensor."""


def _control_flow(provider: ProviderBase, op_type: str, info: int) -> int:
    where = f"{op_type} {api.get_bytes('KernelInfo_GetNodeName', info).decode(errors='replace')!r}"
    state = provider.state
    kind = LoopHelper if op_type == "Loop" else ScanHelper
    device, way = provider.target.device, provider.link
    helper = kind(device, where, state.counts, provider.working, way, state.threads)
    try:
        return api.get(f"Create{op_type}Kernel", info, helper.address)
    except api.OrtError:
        helper.release()
        raise


def _if(_provider: ProviderBase, _op_type: str, info: int) -> int:
    return api.get("CreateIfKernel", info)


def _copy(provider: ProviderBase, op_type: str, info: int) -> int:
    type_info = api.get("KernelInfo_GetInputTypeInfo", info, 0)
    kind = values.read_type(type_info)
    api.value("ReleaseTypeInfo", type_info)
    if isinstance(kind, str):
        raise UncopyableError(
            f"a copy between host and GPU carries {kind}, which only the CUDA provider can copy: "
            "put CUDAExecutionProvider first"
        )
    assert provider.target.gpu is not None
    return copies.CopyNode(provider.target.gpu, provider.link).address


def _switch(provider: ProviderBase, _op_type: str, info: int) -> int:
    name = api.get_bytes("KernelInfoGetAttribute_string", info, b"partition_name")
    text = name.decode(errors="replace")
    return SwitchNode(provider.fused[text], provider.state.branches[text].sources).address


_Maker = Callable[[ProviderBase, str, int], int]
# Each operator's maker, first opset, and the inputs and outputs that stay on the host.
_KERNELS: dict[str, tuple[_Maker, int, tuple[int, ...], tuple[int, ...]]] = {
    "Loop": (_control_flow, claims.FIRST_OPSETS["Loop"], (0, 1), ()),
    "Scan": (_control_flow, claims.FIRST_OPSETS["Scan"], (), ()),
    "If": (_if, 1, (0,), ()),
    # ORT gives every copy node to the first provider that is not on the CPU.
    "MemcpyFromHost": (_copy, 1, (0,), ()),
    "MemcpyToHost": (_copy, 1, (), (0,)),
    "EPContext": (_switch, 1, (), ()),
}


def _create(index: int, info: int, out: int) -> None:
    op_type = list(_KERNELS)[index]
    api.put(out, _KERNELS[op_type][0](provider_of(info), op_type, info))


@cache
def _create_gate() -> int:
    return native.gate(_create, 3)


@cache
def registry(mode: Mode) -> int:
    """An `OrtKernelRegistry` that lasts as long as the process."""
    made = api.get("CreateKernelRegistry")
    for index, (op_type, (maker, first, inputs, outputs)) in enumerate(_KERNELS.items()):
        if maker is _copy and mode == "host":
            continue
        if maker is _switch and mode == "standalone":  # The CPU provider reads its answer.
            inputs, outputs = tuple(HOST_POSITIONS), (0,)
        builder = api.get("CreateKernelDefBuilder")
        api.call("KernelDefBuilder_SetOperatorType", builder, op_type.encode())
        api.call("KernelDefBuilder_SetDomain", builder, b"com.microsoft" * (maker is _switch))
        api.call("KernelDefBuilder_SetSinceVersion", builder, first, _LAST_OPSET)
        api.call("KernelDefBuilder_SetExecutionProvider", builder, SOURCE.encode())
        for position in inputs:
            api.call("KernelDefBuilder_SetInputMemType", builder, position, _HOST_INPUT)
        for position in outputs:
            api.call("KernelDefBuilder_SetOutputMemType", builder, position, _HOST_OUTPUT)
        definition = api.get("KernelDefBuilder_Build", builder)
        api.call("KernelRegistry_AddKernel", made, definition, _create_gate(), index)
        api.value("ReleaseKernelDef", definition)
        api.value("ReleaseKernelDefBuilder", builder)
    return made
