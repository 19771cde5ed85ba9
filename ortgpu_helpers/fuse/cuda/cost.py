"""Estimates the time of a step on a GPU, for the choices that no analysis can settle.

The model is rough, and its constants are reasoned, not measured. Generated code is priced by a
`Cost`: the instructions, waits and bytes of one thread. The alternative, which is to leave the loop
to ONNX Runtime (ORT), is priced by `step_by_step`.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from ...device.base import Limits
from .. import cpu_cost
from ..analysis import work
from ..backend import Lowered
from ..ir import program
from ..ir.expr import DOUBLE, HALVES, Buffer, Expr
from ..ir.program import Assign, Loop, Program, all_axes
from ..ir.shapes import Values, value
from .cards import architecture
from .sizes import ceil_div, volume


@dataclass
class CostParams:
    """The constants that `bench.hardware.prices` measures. A card's `Limits` give the rest."""

    node: float = 5e-6  # seconds for ORT's CUDA provider to launch a node
    iteration: float = 15e-6  # seconds for that provider to end an iteration
    library_share: float = 0.35  # the part of the data sheet's rate that cuBLAS reaches in a step
    grid_barrier: float = 1.5e-6  # seconds
    block_barrier: float = 40  # cycles
    round_trip: float = 300  # cycles for a load from L2
    lone_issue: float = 3  # cycles an instruction, for a warp that waits for its own results
    issue: float = 2  # cycles an instruction, for a scheduler that has several warps
    block_bytes: float = 48  # bytes a cycle that one multiprocessor can take from L2


COST_PARAMS = CostParams()

SLOW_OPS = dict.fromkeys(("exp", "div", "sqrt"), 10)
"""The instructions of each operation that takes more than one."""
SLOW_OPS |= dict.fromkeys(("sigmoid", "tanh", "log", "erf", "sin", "cos", "rem", "mod", "pow"), 20)

SHUFFLE_CYCLES = 25  # from a shuffle to its result
ACCESS_INSTRUCTIONS = 2  # for a plain load or store, with its address
FETCH_INSTRUCTIONS = 3  # for one load into a pack, with its address and its test
_TENSORS_PER_OPERATION = 3  # An ORT kernel reads two tensors, and writes one.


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
    """Return the arithmetic of an expression, as a number of float32 instructions."""
    arch = architecture(card.arch)
    double_slowdown = arch.lanes / arch.double_lanes
    return sum(
        SLOW_OPS.get(node.op, 1) * (double_slowdown if node.dtype == DOUBLE else 1)
        for node in set(x.nodes())
        if node.args and node.buffer is None
    )


def cycles(task_cost: Cost, threads: int, tasks: int, at_once: int, card: Limits) -> float:
    """Return the cycles of so many tasks, each on a block of `threads`, `at_once` at a time.

    Either the latency of a task sets the pace, or the throughput of the multiprocessors does.
    """
    one_warp = task_cost.instructions * COST_PARAMS.lone_issue
    all_warps = task_cost.instructions * COST_PARAMS.issue * threads / architecture(card.arch).lanes
    transfer = task_cost.nbytes * threads / COST_PARAMS.block_bytes
    latency = task_cost.waits + max(one_warp, all_warps) + transfer
    multiprocessors = min(at_once, card.multiprocessors)
    return max(
        latency * ceil_div(tasks, at_once),
        max(all_warps, transfer) * ceil_div(tasks, multiprocessors),
    )


def memory_seconds(loop_program: Program, card: Limits, values: Values) -> float:
    """Return the time to move those bytes of a step that no cache can hold, however it is run.

    Inputs and outputs that move on with the step are always streamed. Weights and states are
    streamed only if together they overflow the cache.
    """
    counter, states = loop_program.loop.counter.symbol, loop_program.states
    touched_bytes, streamed = defaultdict[Buffer, int](int), set[Buffer]()
    for assign in program.assignments(loop_program.loop.body):
        for access in (*assign.value.nodes(), assign.target[assign.at]):
            buffer = access.buffer
            if buffer is None or (buffer.kind == "local" and buffer not in states):
                continue
            axes = tuple(axis for axis in all_axes(assign) if axis.symbol in access.symbols)
            touched_bytes[buffer] += value(volume(axes), values) * int(buffer.dtype.itemsize)
            if counter in access.symbols and buffer.kind != "local":
                streamed.add(buffer)

    streamed_bytes = reused_bytes = 0
    for buffer, touched in touched_bytes.items():
        nbytes = min(touched, value(buffer.nbytes, values))
        if buffer in streamed:
            streamed_bytes += nbytes
        else:  # A state is both read and written.
            reused_bytes += 2 * nbytes if buffer in states else nbytes
    if reused_bytes > card.cache_bytes:
        streamed_bytes += reused_bytes
    return streamed_bytes / card.bandwidth


def step_by_step(lowered: Lowered, card: Limits, values: Values, on_cpu: bool) -> float:
    """Return the seconds of a step on ORT's CUDA provider or, if `on_cpu`, on its CPU provider.

    The CUDA provider's launches overlap the work of its kernels.
    """
    body, nodes, iterations = lowered.program.loop.body, lowered.nodes, 1
    product_cycles = elementwise_bytes = 0.0
    for statement, repeats in work.execution_counts(body):
        times = value(repeats, values)
        if isinstance(statement, Loop) and not statement.is_within_operator:
            trips = times * value(work.trip_count(statement), values)
            iterations += trips
            nodes += trips * len(statement.body)
        elif isinstance(statement, Assign):
            elements = times * value(statement.work, values)
            if statement.is_product:
                product_cycles += elements / _library_lanes(statement, card)
            else:
                tensors = max(_TENSORS_PER_OPERATION * statement.value.operations, 1)
                elementwise_bytes += elements * tensors * statement.value.dtype.itemsize
    if on_cpu:
        return cpu_cost.ort_step_seconds(body, nodes, values)
    kernels = product_cycles / (COST_PARAMS.library_share * card.multiprocessors * card.hertz)
    kernels += elementwise_bytes / card.bandwidth + memory_seconds(lowered.program, card, values)
    return iterations * COST_PARAMS.iteration + max(nodes * COST_PARAMS.node, kernels)


def _library_lanes(product: Assign, card: Limits) -> int:
    """Return the multiply-adds a cycle and multiprocessor that cuBLAS has for a product's types."""
    arch, dtypes = architecture(card.arch), {x.dtype for x in product.value.nodes()}
    if DOUBLE in dtypes:
        return arch.double_lanes
    return arch.tensor_lanes if dtypes.isdisjoint(HALVES) else arch.half_lanes
