"""The kernels that our provider offers to ONNX Runtime (ORT) by operator name.

ORT looks here for each node that the provider has claimed singly, and for the copy nodes that it
adds by itself. Fused loops and custom ops get their kernels elsewhere. To offer another kernel,
add a row to `_KERNELS`, and claim its nodes in `Provider.get_capability`.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, get_args

from ..fuse.context.stored import SOURCE
from ..fuse.context.switch import HOST_POSITIONS
from . import claims, contexts, copies
from .capi import api, native, values
from .helpers import LoopHelper, ScanHelper
from .provider_base import ProviderBase, provider_of
from .state import Mode
from .switch import SwitchNode

_LAST_OPSET = 1000  # Any finite number will do. With no end, a kernel matches only its first opset.
_HOST_INPUT, _HOST_OUTPUT = -2, -1  # OrtMemType


class UncopyableError(RuntimeError):
    """ORT gave us a copy node for something other than a tensor."""


class _Kernel(NamedTuple):
    """One row of the registry."""

    op_type: str
    create: Callable[[ProviderBase, str, int], int]
    """Given the provider, `op_type` and an OrtKernelInfo, it returns an OrtKernelImpl."""
    domain: str = ""
    first_opset: int = 1
    host_inputs: Sequence[int] = ()
    """The positions of the inputs that stay in host memory, even on a GPU."""
    host_outputs: Sequence[int] = ()
    modes: Sequence[Mode] = get_args(Mode)
    """The modes in which it is offered."""


def _create_loop(provider: ProviderBase, op_type: str, info: int) -> int:
    """Return ORT's own Loop or Scan kernel, with a new helper of ours, which that kernel owns."""
    helper_class = LoopHelper if op_type == "Loop" else ScanHelper
    helper = helper_class(
        provider.target.device,
        f"{op_type} {values.node_name(info)!r}",
        counts=provider.state.counts,
        using_stream=provider.using_stream,
        link=provider.link,
        threads=provider.state.threads,
    )
    try:
        return api.get(f"Create{op_type}Kernel", info, helper.address)
    except api.OrtError:
        helper.release()
        raise


def _create_if(_provider: ProviderBase, _op_type: str, info: int) -> int:
    return api.get("CreateIfKernel", info)


def _create_copy(provider: ProviderBase, _op_type: str, info: int) -> int:
    """Return the kernel of a copy node. Raise `UncopyableError` unless it carries a tensor."""
    type_info = api.get("KernelInfo_GetInputTypeInfo", info, 0)
    value_type = values.read_type(type_info)
    api.value("ReleaseTypeInfo", type_info)
    if isinstance(value_type, str):
        raise UncopyableError(
            f"a copy between host and GPU carries {value_type}, which only the CUDA provider can "
            "copy: put CUDAExecutionProvider first"
        )
    assert provider.target.gpu is not None
    return copies.CopyNode(provider.target.gpu, provider.link).address


def _create_switch(provider: ProviderBase, _op_type: str, info: int) -> int:
    encoded_name = api.get_bytes("KernelInfoGetAttribute_string", info, b"partition_name")
    name = encoded_name.decode(errors="replace")
    return SwitchNode(provider.fused_nodes[name], provider.state.branches[name].sources).address


_GPU_MODES: Sequence[Mode] = "guest", "standalone"
_KERNELS = (
    # ORT reads a Loop's trip count and condition, and an If's condition, on the host.
    _Kernel("Loop", _create_loop, first_opset=claims.FIRST_OPSETS["Loop"], host_inputs=(0, 1)),
    _Kernel("Scan", _create_loop, first_opset=claims.FIRST_OPSETS["Scan"]),
    _Kernel("If", _create_if, host_inputs=(0,)),
    # ORT gives every copy node to the first provider that is not on the CPU.
    _Kernel("MemcpyFromHost", _create_copy, host_inputs=(0,), modes=_GPU_MODES),
    _Kernel("MemcpyToHost", _create_copy, host_outputs=(0,), modes=_GPU_MODES),
    _Kernel(contexts.OP_TYPE, _create_switch, contexts.DOMAIN, modes=("guest", "host")),
    # In standalone mode it is the CPU provider that reads a switch's answer.
    _Kernel(
        contexts.OP_TYPE,
        _create_switch,
        contexts.DOMAIN,
        host_inputs=HOST_POSITIONS,
        host_outputs=(0,),
        modes=("standalone",),
    ),
)


def _create_kernel(row: int, info: int, out: int) -> None:
    """ORT calls this for each node, with the row of `_KERNELS` that matches the node."""
    kernel = _KERNELS[row]
    api.put(out, kernel.create(provider_of(info), kernel.op_type, info))


@cache
def _create_kernel_gate() -> int:
    return native.gate(_create_kernel, 3)


def _definition(kernel: _Kernel) -> int:
    """Return a new OrtKernelDef, which says what nodes a kernel matches."""
    builder = api.get("CreateKernelDefBuilder")
    api.call("KernelDefBuilder_SetOperatorType", builder, kernel.op_type.encode())
    api.call("KernelDefBuilder_SetDomain", builder, kernel.domain.encode())
    api.call("KernelDefBuilder_SetSinceVersion", builder, kernel.first_opset, _LAST_OPSET)
    api.call("KernelDefBuilder_SetExecutionProvider", builder, SOURCE.encode())
    for position in kernel.host_inputs:
        api.call("KernelDefBuilder_SetInputMemType", builder, position, _HOST_INPUT)
    for position in kernel.host_outputs:
        api.call("KernelDefBuilder_SetOutputMemType", builder, position, _HOST_OUTPUT)
    definition = api.get("KernelDefBuilder_Build", builder)
    api.value("ReleaseKernelDefBuilder", builder)
    return definition


@cache
def registry(mode: Mode) -> int:
    """Return the OrtKernelRegistry of a mode. It lasts as long as the process."""
    address = api.get("CreateKernelRegistry")
    for row, kernel in enumerate(_KERNELS):
        if mode in kernel.modes:
            definition = _definition(kernel)
            api.call("KernelRegistry_AddKernel", address, definition, _create_kernel_gate(), row)
            api.value("ReleaseKernelDef", definition)
    return address
