"""A rough model of a GPU, for choices that no analysis can settle. It is reasoned, not measured."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from ... import symbolic as sym
from ...device.base import Limits
from .. import cpu_cost
from ..analysis import work
from ..backend import Lowered
from ..ir import program
from ..ir.expr import DOUBLE, HALVES, Buffer, Expr
from ..ir.program import Assign, Loop, Program
from ..ir.shapes import Values, value
from .cards import architecture


@dataclass
class CostParams:
    """All that `bench.hardware.prices` measures on a card. The rest comes from its `Limits`."""

    node: float = 5e-6  # seconds for ORT's CUDA provider to launch a node
    iteration: float = 15e-6  # and to end an iteration
    library_share: float = 0.35  # of the data sheet's rate, that cuBLAS reaches in a step
    grid_barrier: float = 1.5e-6  # seconds
    block_barrier: float = 40  # cycles
    round_trip: float = 300  # cycles for a load from L2
    lone_issue: float = 3  # cycles for each instruction of a warp, which waits for its own results
    issue: float = 2  # and of a scheduler that has several warps
    block_bytes: float = 48  # a cycle, that one multiprocessor can take from L2


PRICES = CostParams()

LONG = dict.fromkeys(("exp", "div", "sqrt"), 10)
LONG |= dict.fromkeys(("sigmoid", "tanh", "log", "erf", "sin", "cos", "rem", "mod", "pow"), 20)


@dataclass(frozen=True)
class Cost:
    """What some code asks of each thread that runs it."""

    instructions: float = 0
    waits: float = 0  # cycles
    nbytes: float = 0  # to and from global memory

    def __add__(self, other: Cost) -> Cost:
        return Cost(
            self.instructions + other.instructions,
            self.waits + other.waits,
            self.nbytes + other.nbytes,
        )

    def __mul__(self, times: float) -> Cost:
        return Cost(self.instructions * times, self.waits * times, self.nbytes * times)


def instructions(x: Expr, card: Limits) -> float:
    """For its arithmetic, in float32 instructions."""
    arch, nodes = architecture(card.arch), set(x.nodes())
    return sum(
        LONG.get(node.op, 1) * (arch.lanes / arch.double_lanes if node.dtype == DOUBLE else 1)
        for node in nodes
        if node.args and node.buffer is None
    )


def cycles(task_cost: Cost, threads: int, tasks: float, at_once: int, card: Limits) -> float:
    """For so many tasks, each on a block of `threads`, of which `at_once` run together."""
    issue = task_cost.instructions * PRICES.lone_issue
    busy = task_cost.instructions * PRICES.issue * threads / architecture(card.arch).lanes
    moving = task_cost.nbytes * threads / PRICES.block_bytes
    each, used = task_cost.waits + max(issue, busy) + moving, min(at_once, card.multiprocessors)
    return max(each * -(-tasks // at_once), max(busy, moving) * -(-tasks // used))


def memory_seconds(loop_program: Program, card: Limits, values: Values) -> float:
    """For the bytes of a step that no cache can hold. Every way of running it must move them."""
    touched = defaultdict[Buffer, int](int)
    step, streamed = loop_program.loop.counter.symbol, set()
    for assign in program.assignments(loop_program.loop.body):
        for load in (*assign.value.nodes(), assign.target[assign.at]):
            if (buffer := load.buffer) and (
                buffer.kind != "local" or buffer in loop_program.states
            ):
                axes = (a for a in assign.axes + assign.reduce_axes if a.symbol in load.symbols)
                count = value(sym.product(program.extents(axes)), values)
                touched[buffer] += count * int(buffer.dtype.itemsize)
                streamed |= {buffer} if step in load.symbols and buffer.kind != "local" else set()
    sizes = {b: min(nbytes, value(b.nbytes, values)) for b, nbytes in touched.items()}
    held = sum(n * (1 + (b in loop_program.states)) for b, n in sizes.items() if b not in streamed)
    return (sum(sizes[b] for b in streamed) + held * (held > card.cache_bytes)) / card.bandwidth


def step_by_step(lowered: Lowered, card: Limits, values: Values, on_cpu: bool) -> float:
    """Return the seconds of a step on ORT's CUDA provider or, if `on_cpu`, on its CPU provider.

    The CUDA provider's launches overlap the work of its kernels.
    """
    arch, nodes, iterations = architecture(card.arch), lowered.nodes, 1
    products = passes = 0.0
    for found, repeats in work.execution_counts(lowered.program.loop.body):
        times = value(repeats, values)
        if isinstance(found, Loop) and not found.scatters:
            iterations += times * (trips := value(work.trip_count(found), values))
            nodes += times * trips * len(found.body)
        elif isinstance(found, Assign):
            count = times * value(found.work, values)
            if not found.is_product:  # Each operation reads two tensors, and writes one.
                passes += count * max(3 * found.value.operations, 1) * found.value.dtype.itemsize
                continue
            types = {x.dtype for x in found.value.nodes()}
            lanes = arch.half_lanes if types & {*HALVES} else arch.tensor_lanes
            products += count / (arch.double_lanes if DOUBLE in types else lanes)
    if on_cpu:
        return cpu_cost.ort_step_seconds(lowered.program.loop.body, nodes, values)
    kernels = products / (PRICES.library_share * card.multiprocessors * card.hertz)
    kernels += passes / card.bandwidth + memory_seconds(lowered.program, card, values)
    return iterations * PRICES.iteration + max(nodes * PRICES.node, kernels)
