"""Takes the ONNX of one stored loop, and gives its program for any input shapes.

One program serves all shapes that differ only in sizes which stay kernel arguments. Another is
lowered where a rank differs, or where a size that the program relied on does, such as a 1 that
broadcasts.
"""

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

_MAX_PROGRAMS = 32
"""The programs kept for one loop. Real models need two or three, so this only bounds the memory."""


class StoredLoop:
    """A loop as an EPContext node stores it, with the programs that have been lowered from it."""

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
        """The program or the refusal for the declared shapes, or None if a rank is not declared."""
        if any(value.shape is None for value in self.model.graph.inputs):
            return None
        try:
            return self._lower(None)
        except NotFusable as reason:
            return reason.with_traceback(None)

    def for_shapes(self, shapes: Shapes) -> tuple[Lowered, Values]:
        """Return a program that is right for these shapes, and the value of each of its sizes."""
        with self._lock:
            for lowered in self.declared, *self._programs:
                if isinstance(lowered, Lowered):
                    sizes = lowered.signature.match(shapes)
                    if sizes is not None:
                        return lowered, sizes
            lowered = self._lower(shapes)
            self._programs = [*self._programs[1 - _MAX_PROGRAMS :], lowered]
        sizes = lowered.signature.match(shapes)
        assert sizes is not None
        return lowered, sizes

    def _lower(self, shapes: Shapes | None) -> Lowered:
        program, signature = lower(self.model, shapes)
        nodes = sum(node.op_type != "Constant" for node in ops.body(self._loop))
        return Lowered(simplify(verify(program)), signature, nodes)


parse = lru_cache(maxsize=16)(StoredLoop)
"""Returns the `StoredLoop` for some bytes. Judging a loop and running it then lower it once."""
