"""The execution provider (`OrtEp`) of one session.

While a session opens, ONNX Runtime (ORT) shows its provider each graph, and the provider claims
nodes. ORT then takes the kernel of a fused loop from `compile`, and all others from `registry`.
In standalone mode it also asks the provider for an allocator and for streams.
"""

from ctypes import c_size_t
from pathlib import Path

from ..fuse.context import stored
from . import claims, contexts
from .capi import api, native
from .capi.native import Returns, slot
from .custom import kernel
from .fused import FusedNode
from .provider_base import ProviderBase
from .registry import registry
from .slabs import Slabs
from .standalone.allocator import Allocator, PlaceholderAllocator
from .standalone.streams import Stream, Streams
from .state import State, Target

_ONNX_DOMAINS = ("", "ai.onnx")


class Provider(ProviderBase):
    """The slots that ORT calls on a provider. What its kernels need is in the base class."""

    def __init__(
        self,
        target: Target,
        state: State,
        streams: Streams | None,
        allocator_memory: int,
        device_memory: int,
    ) -> None:
        """The last two are the OrtMemoryInfos of its allocator, and of its kernels' memory."""
        super().__init__(
            target, state, streams, GetCompiledModelCompatibilityInfo=contexts.COMPATIBILITY_INFO
        )
        self.device_memory = device_memory
        self._allocator_memory = allocator_memory
        self._slabs = Slabs()

    def release(self) -> None:
        """Free the struct, and the GPU memory that was kept for this session's streams."""
        super().release()
        if self.target.gpu:
            self._slabs.free(self.target.gpu)
            for stream in self.streams_used:
                self.target.gpu.release_pooled(stream)

    @slot("Sync")
    def sync(self) -> None:
        """Wait for the GPU. An IOBinding calls this if only our nodes touch its values."""
        if self.target.gpu:
            self.target.gpu.synchronize(None)

    @slot("GetKernelRegistry")
    def get_kernel_registry(self, out: int) -> None:
        api.put(out, registry(self.target.mode))

    @slot("GetCapability")
    def get_capability(self, graph: int, support: int) -> None:
        """Claim the nodes of one graph that we will run, by adding them to `support`."""
        for node in api.get_list("Graph_GetNodes", graph):
            op_type = api.get_text("Node_GetOperatorType", node)
            domain = api.get_text("Node_GetDomain", node)
            if domain in _ONNX_DOMAINS:
                claimed = self._claims_onnx_node(node, op_type)
            elif _owner_of(node):
                claimed = False
            elif (domain, op_type) != (contexts.DOMAIN, contexts.OP_TYPE):
                claimed = self._claims_custom_op(graph, node, support)
            elif contexts.is_fused_loop(node):
                # ORT calls `compile` only for nodes that it has fused, so this is a group of one.
                nodes = (c_size_t * 1)(node)
                api.call("EpGraphSupportInfo_AddNodesToFuse", support, nodes, len(nodes), None)
                continue
            else:
                claimed = contexts.switched_loop(node) in self.state.branches
            if claimed:
                api.call("EpGraphSupportInfo_AddSingleNode", support, node)

    def _claims_onnx_node(self, node: int, op_type: str) -> bool:
        """Return whether we run a standard operator. For a loop, also record why or why not."""
        if op_type == "If":
            return self._claims_if(node)
        if op_type not in claims.FIRST_OPSETS:
            return False
        owner = _owner_of(node)
        if owner == stored.SOURCE:  # ORT may show a graph again, after we have claimed the node.
            return False
        outcome = claims.decide(node, op_type, owner, self.target, self.state)
        self.state.record(outcome)
        return outcome.path == "helpers"

    def _claims_if(self, node: int) -> bool:
        """Return whether an If is a switch's, in standalone mode.

        The CPU provider would otherwise take it, and all its values would go through the host.
        """
        if self.target.mode != "standalone" or _owner_of(node):
            return False
        name = api.get_text("Node_GetName", node)
        return any(branch.choice == name for branch in self.state.branches.values())

    def _claims_custom_op(self, graph: int, node: int, support: int) -> bool:
        """Return whether a node is one of our custom ops. Raise if it is, but cannot work."""
        definition = api.get("EpGraphSupportInfo_LookUpKernel", support, node)
        if definition:
            kernel.check_node(self, graph, node, definition)
        return bool(definition)

    @slot("Compile")
    def compile(
        self, graphs: int, fused_nodes: int, count: int, out_kernels: int, out_saved_nodes: int
    ) -> None:
        """Make the kernel of each fused loop. All arguments but `count` are arrays of that length.

        Each graph holds one EPContext node, which ORT has replaced with a fused node of its own.
        A session that compiles a model also gets the node to save in its place.
        """
        slabs = self._slabs if self.target.mode == "guest" else None
        for index in range(count):
            graph, fused_node = api.word_at(graphs, index), api.word_at(fused_nodes, index)
            (node,) = api.get_list("Graph_GetNodes", graph)
            name, context = contexts.read(node, self._model_folder(graph))
            self.fused_nodes[name] = FusedNode(self, name, context, node, fused_node, slabs).address
            api.put(out_kernels, self.fused_nodes[name], index)
            if self.state.config.get("ep.context_enable") == "1":
                saved = contexts.save(name, context, node, fused_node, self.state)
                api.put(out_saved_nodes, saved, index)

    def _model_folder(self, graph: int) -> Path | None:
        """Return the folder that holds the model's side files, or None if it has no path."""
        if self.state.folder:
            return self.state.folder
        path = api.get_text("Graph_GetModelPath", graph)
        path = path or self.state.config.get("ep.context_file_path", "")
        return Path(path).parent if path else None

    @slot("ReleaseNodeComputeInfos", Returns.PLAIN)
    def release_fused_nodes(self, kernels: int, count: int) -> None:
        for address in api.words_at(kernels, count):
            native.find(address).release()

    @slot("CreateAllocator")
    def create_allocator(self, _info: int, out: int) -> None:
        """Make the session's allocator. It is a real one only in standalone mode."""
        if self.streams:
            api.put(out, Allocator(self.streams.gpu, self.link, self._allocator_memory).address)
        else:
            api.put(out, PlaceholderAllocator(self._allocator_memory).address)

    @slot("CreateSyncStreamForDevice")
    def create_stream(self, _device: int, out: int) -> None:
        """Make a stream for the session's runs. ORT asks only in standalone mode."""
        assert self.streams is not None
        api.put(out, Stream(self.streams.gpu, self.link, self.counts).address)


def _owner_of(node: int) -> str:
    """Return the name of the provider that has already claimed a node, or nothing."""
    return api.get_text("Node_GetEpName", node)
