"""Calls a stage's routine from a grid's kernel, and tells which stages can share a routine.

Two layers of a decoder differ only in their buffers and in a few floats. Those are the stage's
*arguments*. Stages with the same *signature*, which is all else, call the same function:

    stage0(x, w1, a);  grid_barrier(status);
    stage0(a, w2, b);  grid_barrier(status);
"""

from collections.abc import Hashable, Set

from ..analysis.dependence import local_accesses
from ..ir.expr import Buffer, Expr
from ..ir.shapes import Values
from .actions import Action, ThreadAccess
from .code import Code
from .cost import Cost
from .routine import Argument, Routine, StageOptions
from .stages import GridStage


def stage_signature(stage: GridStage, options: StageOptions) -> tuple[Hashable, list[Argument]]:
    """Return a stage's signature, and its arguments in the order in which it first uses them."""
    numbers: dict[Argument, int] = {}

    def pattern(x: Expr) -> Hashable:
        """Return the expression with each buffer and float replaced by its argument's number."""
        if x.op == "const" and x.dtype.is_floating_point():
            return x.dtype, numbers.setdefault(x, len(numbers))
        buffer_number = None if x.buffer is None else numbers.setdefault(x.buffer, len(numbers))
        return x.op, x.dtype, x.symbolic, x.number, buffer_number, *map(pattern, x.args)

    members = []
    for assign, tiled_axes, _ in stage.members:
        patterns = map(pattern, (assign.target[assign.at], *assign.expressions))
        members.append((assign.axes, assign.reduce_op, assign.reduce_axes, tiled_axes, *patterns))
    roles = stage.private, options.uniform, options.invariant
    buffers = [
        (buffer.kind, buffer.shape, *(buffer in role for role in roles))
        for buffer in numbers
        if isinstance(buffer, Buffer)
    ]
    cut = stage.extents, *stage.tile_sizes, stage.is_product, stage.has_rows, stage.is_replicated
    return (cut, *members, *buffers), list(numbers)


class StageCall(Action):
    """The action that runs a stage. The grid sets its other attributes once it has all stages."""

    arguments: list[Argument]
    routine: Routine
    first_block = 0
    """The block that takes a product's first task, so that the products of a level spread out."""
    weights_offset = 0
    """Where the stage keeps its weights in shared memory, in bytes."""

    def __init__(self, stage: GridStage, uniform: Set[Buffer]) -> None:
        self.stage = stage
        accesses = (
            ThreadAccess(buffer, writes)
            for member in stage.members
            for buffer, _, writes in local_accesses(member.assign)
            if buffer not in uniform and buffer not in stage.private
        )
        self.accesses = list(dict.fromkeys(accesses))

    @property
    def slice_variable(self) -> str:
        """The C++ variable that says which slice of the stage's weights the block has on chip."""
        return f"held{self.weights_offset}"

    def emit(self, code: Code) -> None:
        trailing = [str(self.first_block)] if self.stage.is_product else []
        if self.routine.hoister.kept:
            trailing += [str(self.weights_offset), self.slice_variable]
            call = self.routine.call(code, self.arguments, trailing)
            code.line(f"{self.slice_variable} = {call};")
        else:
            code.line(f"{self.routine.call(code, self.arguments, trailing)};")

    def cost(self, values: Values) -> Cost:
        return Cost(waits=self.routine.cycles(values))
