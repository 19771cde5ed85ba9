"""A session's `OrtEp`: it claims nodes, and hands out kernels, memory and streams."""

from ctypes import c_size_t
from pathlib import Path

from ..fuse.context import stored
from . import claims, contexts
from .capi import api, native
from .capi.native import slot
from .custom import kernel
from .fused import FusedNode
from .provider_base import ProviderBase
from .registry import registry
from .slabs import Slabs
from .standalone.allocator import Allocator, Decoy
from .standalone.streams import Stream, Streams
from .state import State, Target

_BUILT_IN_DOMAINS = ("", "ai.onnx")


class Provider(ProviderBase):
    def __init__(
        self,
        target: Target,
        state: State,
        streams: Streams | None,
        memory_info: int,
        scratch_place: int,
    ) -> None:
        compatibility = f"ortgpu_helpers;format={stored.VERSION}"
        super().__init__(target, state, streams, GetCompiledModelCompatibilityInfo=compatibility)
        self._memory_info, self.scratch_place = memory_info, scratch_place
        self._slabs = Slabs()

    def release(self) -> None:
        super().release()
        if self.target.gpu:
            self._slabs.free(self.target.gpu)
            for stream in self.streams_used:
                self.target.gpu.release_pooled(stream)

    @slot("Sync")
    def sync(self) -> None:
        """What IOBinding waits through, if only our nodes touch its inputs or outputs."""
        if self.target.gpu:
            self.target.gpu.synchronize(None)

    @slot("GetKernelRegistry")
    def get_kernel_registry(self, out: int) -> None:
        api.put(out, registry(self.target.mode))

    @slot("GetCapability")
    def get_capability(self, graph: int, support: int) -> None:
        for node in api.get_list("Graph_GetNodes", graph):
            op_type = api.get_text("Node_GetOperatorType", node)
            domain = api.get_text("Node_GetDomain", node)
            if op_type == "If" and self._takes_if(node):
                api.call("EpGraphSupportInfo_AddSingleNode", support, node)
                continue
            if domain in _BUILT_IN_DOMAINS and op_type not in claims.FIRST_OPSETS:
                continue
            owner = api.get_text("Node_GetEpName", node)
            if owner == stored.SOURCE:
                continue
            if domain in _BUILT_IN_DOMAINS:
                outcome = claims.judge(node, op_type, owner, self.target, self.state)
                self.state.record(outcome)
                if outcome.path == "helpers":
                    api.call("EpGraphSupportInfo_AddSingleNode", support, node)
            elif (domain, op_type) == ("com.microsoft", "EPContext"):
                if not owner and contexts.is_ours(node):
                    nodes = (c_size_t * 1)(node)
                    api.call("EpGraphSupportInfo_AddNodesToFuse", support, nodes, 1, None)
                elif not owner and contexts.switch_of(node) in self.state.branches:
                    api.call("EpGraphSupportInfo_AddSingleNode", support, node)
            elif not owner and (found := api.get("EpGraphSupportInfo_LookUpKernel", support, node)):
                kernel.check_node(self, graph, node, found)
                api.call("EpGraphSupportInfo_AddSingleNode", support, node)

    def _takes_if(self, node: int) -> bool:
        """A switch's If would be the CPU provider's, and so take all its values to the host."""
        if self.target.mode != "standalone" or api.get_text("Node_GetEpName", node):
            return False
        name = api.get_text("Node_GetName", node)
        return any(branch.choice == name for branch in self.state.branches.values())

    @slot("Compile")
    def compile(self, graphs: int, fused: int, count: int, infos: int, saved: int) -> None:
        for index in range(count):
            graph, outer = api.word_at(graphs, index), api.word_at(fused, index)
            (node,) = api.get_list("Graph_GetNodes", graph)
            name, context = contexts.read(node, self._folder(graph))
            slabs = self._slabs if self.target.mode == "guest" else None
            self.fused[name] = FusedNode(self, name, context, node, outer, slabs).address
            api.put(infos, self.fused[name], index)
            if self.state.config.get("ep.context_enable") == "1":
                api.put(saved, contexts.save(name, context, node, outer, self.state), index)

    def _folder(self, graph: int) -> Path | None:
        model = api.get_text("Graph_GetModelPath", graph)
        model = model or self.state.config.get("ep.context_file_path", "")
        return self.state.folder or (Path(model).parent if model else None)

    @slot("ReleaseNodeComputeInfos", native.PLAIN)
    def release_compute_infos(self, infos: int, count: int) -> None:
        for info in api.words_at(infos, count):
            native.find(info).release()

    @slot("CreateAllocator")
    def create_allocator(self, _info: int, out: int) -> None:
        if self.streams:
            api.put(out, Allocator(self.streams.gpu, self.link, self._memory_info).address)
        else:
            api.put(out, Decoy(self._memory_info).address)

    @slot("CreateSyncStreamForDevice")
    def create_stream(self, _place: int, out: int) -> None:
        assert self.streams is not None  # Only then is the factory aware of streams.
        api.put(out, Stream(self.streams.gpu, self.link, self.counts).address)
