"""A stored loop, and its program for each kind of input shapes."""

import threading
from functools import cached_property, lru_cache

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ..graph import ops
from .backend import Lowered
from .ir.program import NotFusable
from .ir.shapes import Shapes, Values
from .ir.verify import verify
from .lower import loop_of, lower
from .passes.simplify import simplify

_MOST_PROGRAMS = 32


class StoredLoop:
    def __init__(self, data: bytes) -> None:
        try:
            self.model = ir.from_proto(onnx.load_model_from_string(data))
        except DecodeError as error:
            raise ValueError(f"the stored loop is not an ONNX model ({error})") from None
        self._loop = loop_of(self.model.graph)
        self._programs: list[Lowered] = []
        self._lock = threading.RLock()

    @cached_property
    def declared(self) -> Lowered | NotFusable | None:
        """For the declared shapes, if every rank is declared."""
        if any(value.shape is None for value in self.model.graph.inputs):
            return None
        try:
            return self._lower(None)
        except NotFusable as reason:
            return reason.with_traceback(None)

    def for_shapes(self, shapes: Shapes) -> tuple[Lowered, Values]:
        """The program, and the value of each of its sizes."""
        with self._lock:
            for lowered in filter(None, [self.declared, *self._programs]):
                if isinstance(lowered, Lowered) and (
                    (sizes := lowered.signature.match(shapes)) is not None
                ):
                    return lowered, sizes
            lowered = self._lower(shapes)
            self._programs = [*self._programs[1 - _MOST_PROGRAMS :], lowered]
        sizes = lowered.signature.match(shapes)
        assert sizes is not None
        return lowered, sizes

    def _lower(self, shapes: Shapes | None) -> Lowered:
        whole, signature = lower(self.model, shapes)
        nodes = sum(node.op_type != "Constant" for node in ops.body(self._loop))
        return Lowered(simplify(verify(whole)), signature, nodes)


parse = lru_cache(maxsize=16)(StoredLoop)
"""A session judges a loop and then runs it, which should lower it only once."""
