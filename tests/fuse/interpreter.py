"""Runs a program of the IR in NumPy, with no schedule and no generated code.

If a fused loop gives a wrong result and the interpreter gives the same, the fault is in lowering or
in `simplify`. If the interpreter is right, the fault is in a back end.

Each assignment is evaluated for its whole index space at once. A boolean array called `active`
marks the elements for which the predicate and all enclosing guards hold. Only those touch memory,
and each of their indices must be in range.
"""

import itertools
import math

import numpy as np

from ortgpu_helpers import symbolic as sym
from ortgpu_helpers.fuse.ir import expr
from ortgpu_helpers.fuse.ir.program import ARG_OPS, STEP, Assign, If, NotFusable, all_axes
from ortgpu_helpers.fuse.ir.shapes import evaluate_on_arrays, value

MAX_STEPS = 1000  # that a scan output can hold, since a loop that stops itself has a huge count
UNWRITTEN = 77  # fills new buffers, so that reading an element too early gives a wrong result
SEEDS = itertools.count(12345)


def divide(a, b):
    """Divide as the IR does: integers round towards zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def integer_power(a, n):
    """Return `a ** n`, rounded towards zero. A negative `n` gives 0 unless `a` is 1 or -1."""
    reciprocal = np.where(abs(a) == 1, a ** (n % 2), 0)
    return np.where(n < 0, reciprocal, a ** np.maximum(n, 0))


def order(x):
    """Return integers that sort as these floats do, with NaN last."""
    bits = np.abs(x).view(f"i{x.itemsize}")
    return np.where(np.isnan(x), np.iinfo(bits.dtype).max, np.where(x < 0, -bits, bits))


FUNCTIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": divide,
    "rem": np.fmod,
    "neg": np.negative,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "ipow": integer_power,
    "erf": np.vectorize(math.erf, otypes="d"),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "rounded": lambda x: x,
    "order": order,
}


def function(op):
    """Return the function for an operation. One that is not listed has the same name in NumPy."""
    return FUNCTIONS.get(op) or getattr(np, op)


class Interpreter:
    """One run of a program. `values` has each symbol's value, and `memory` each buffer's array."""

    def __init__(self, loop_program, values, inputs):
        self.program = loop_program
        self.values = dict(values)
        self.memory = dict(zip(loop_program.inputs, inputs, strict=True))

    def array(self, buffer):
        """Return a buffer's array, which is allocated at its first use."""
        if buffer not in self.memory:
            shape = [value(size, self.values) for size in buffer.shape]
            if buffer in self.program.stacked:
                shape[0] = min(shape[0], MAX_STEPS)
            flat = np.array(buffer.table) if buffer.table else np.full(math.prod(shape), UNWRITTEN)
            self.memory[buffer] = flat.astype(buffer.dtype.numpy()).reshape(shape)
        return self.memory[buffer]

    def checked_index(self, buffer, at, active):
        """Return the NumPy index of the active elements, after asserting that it is in range."""
        at = [np.broadcast_to(self.evaluate(i, active), active.shape)[active] for i in at]
        for i, size in zip(at, self.array(buffer).shape, strict=True):
            assert ((i >= 0) & (i < size)).all(), f"a stray access to {buffer}"
        return tuple(at)

    def evaluate(self, x, active):
        """Return an expression's values, as an array that broadcasts to the shape of `active`."""
        dtype = x.dtype.numpy()
        if x.buffer is not None:
            loaded = np.zeros(active.shape, dtype)
            loaded[active] = self.array(x.buffer)[self.checked_index(x.buffer, x.args, active)]
            return loaded
        if not x.args:
            leaf = x.number if x.symbolic is None else evaluate_on_arrays(x.symbolic, self.values)
            return np.asarray(leaf).astype(dtype)
        if x.op in ("where", "guard"):
            condition = self.evaluate(x.args[0], active)
            is_guard = x.op == "guard"
            then = self.evaluate(x.args[1], active & condition if is_guard else active)
            otherwise = self.evaluate(x.args[2], active & ~condition if is_guard else active)
            return np.where(condition, then, otherwise)
        args = [self.evaluate(arg, active) for arg in x.args]
        return np.asarray(args[0] if x.op == "cast" else function(x.op)(*args)).astype(dtype)

    def scalar(self, x):
        """Return the value of an expression that uses no axis, as a Python number."""
        return self.evaluate(x, np.ones(1, bool)).item()

    def run_assignment(self, assign):
        """Evaluate an assignment over its index space, and then store or raise its results."""
        axes = all_axes(assign)
        # The leading 1 keeps the arrays from having rank 0 when there are no axes.
        shape = [1, *(value(axis.extent, self.values) for axis in axes)]
        grids = np.indices(shape, sparse=True)[1:]
        self.values.update((axis.symbol.name, i) for axis, i in zip(axes, grids, strict=True))
        active = np.ones(shape, bool)
        active &= self.evaluate(assign.predicate, active)
        results = np.broadcast_to(self.evaluate(assign.value, active), shape)
        if assign.reduce_op:
            results = self.reduce(assign, results)
            active = np.ones(results.shape, bool)
        if not active.any():
            return
        if assign.target.kind == "fault":
            fault = self.program.faults[assign.target]
            limit = value(fault.limit, self.values)
            raise fault.error(fault.message.format(value=results[active][0], limit=limit))
        at = self.checked_index(assign.target, assign.at, active)
        self.array(assign.target)[at] = results[active] if at else results[active][-1]

    def reduce(self, assign, terms):
        """Return the terms reduced along the assignment's reduced axes, which keep a size of 1."""
        operation = function(assign.reduce_op)
        if assign.reduce_op in ARG_OPS:
            return operation(terms, -1, keepdims=True)
        along = tuple(range(len(assign.axes) + 1, terms.ndim))
        initial = self.scalar(expr.identity(assign.reduce_op, assign.value.dtype))
        return operation.reduce(terms, along, terms.dtype, keepdims=True, initial=initial)

    def run_block(self, block):
        for statement in block:
            if isinstance(statement, Assign):
                self.run_assignment(statement)
            elif isinstance(statement, If):
                holds = self.scalar(statement.condition)
                self.run_block(statement.then if holds else statement.otherwise)
            else:
                self.run_loop(statement)

    def run_loop(self, loop):
        counter, count = loop.counter.symbol.name, self.scalar(loop.count)
        self.values[counter] = 0
        while self.values[counter] < count and self.scalar(loop.go):
            if loop is self.program.loop:
                self.check_conditions()
            self.run_block(loop.body)
            self.values[counter] += 1
            self.prepare_step(loop, self.values[counter])

    def check_conditions(self):
        """Refuse the step if a size is outside its range, as the runtime would before a launch."""
        for condition in self.program.conditions:
            if not condition.low <= value(condition.size, self.values) <= condition.high:
                raise NotFusable(f"in step {self.values[STEP]:,}, {condition.otherwise}")

    def prepare_step(self, loop, step):
        """Set the growing sizes for a step, and free the buffers whose shapes change with it."""
        for size in loop.growing:
            ends = (value(size.at(t), self.values) for t in (0, self.values["last"]))
            self.values[size.symbol.name] = value(size.at(step), self.values)
            self.values[str(size.capacity)] = max(ends)
        for buffer in list(self.memory):
            if loop.varying & sym.symbols(buffer.size):
                del self.memory[buffer]


def interpret(loop_program, values, inputs):
    """Return the program's outputs for these input arrays. `values` has the value of each size."""
    loop = loop_program.loop
    interpreter = Interpreter(loop_program, values, inputs)
    interpreter.values["seed"] = next(SEEDS)
    interpreter.values["last"] = min(value(loop.counter.extent, values), MAX_STEPS)
    interpreter.prepare_step(loop, 0)
    with np.errstate(all="ignore"):
        interpreter.run_block(loop_program.block)
    steps = interpreter.values[loop.counter.symbol.name]
    outputs = []
    for buffer in loop_program.outputs:
        array = interpreter.array(buffer)
        outputs.append(array[:steps] if buffer in loop_program.stacked else array)
    return outputs
