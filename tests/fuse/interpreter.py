"""Runs the intermediate form in NumPy, which tells a lowering fault from a scheduling fault."""

import itertools
import math

import numpy as np

from ortgpu_helpers.fuse.ir import program
from ortgpu_helpers.fuse.ir.shapes import over, value

MOST_STEPS = 1000
SEEDS = itertools.count(12345)


def divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def integer_power(a, n):
    return np.where(n < 0, np.where(abs(a) == 1, a ** (n % 2), 0), a ** np.maximum(n, 0))


def order(x):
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


def function(name):
    return FUNCTIONS.get(name) or getattr(np, name)


class Interpreter:
    def __init__(self, whole, values, inputs):
        self.whole, self.values = whole, dict(values)
        self.memory = dict(zip(whole.inputs, inputs, strict=True))

    def array(self, buffer):
        if buffer not in self.memory:
            shape = [value(size, self.values) for size in buffer.shape]
            if buffer in self.whole.stacked:
                shape[0] = min(shape[0], MOST_STEPS)
            made = np.array(buffer.table) if buffer.table else np.full(math.prod(shape), 77)
            self.memory[buffer] = made.astype(buffer.dtype.numpy()).reshape(shape)
        return self.memory[buffer]

    def place(self, buffer, at, active):
        """The index of each active element, which must be in range."""
        at = [np.broadcast_to(self.evaluate(i, active), active.shape)[active] for i in at]
        for i, size in zip(at, self.array(buffer).shape, strict=True):
            assert ((i >= 0) & (i < size)).all(), f"a stray access to {buffer}"
        return tuple(at)

    def evaluate(self, x, active):
        dtype = x.dtype.numpy()
        if x.buffer is not None:
            found = np.zeros(active.shape, dtype)
            found[active] = self.array(x.buffer)[self.place(x.buffer, x.args, active)]
            return found
        if not x.args:
            return np.asarray(
                x.number if x.symbolic is None else over(x.symbolic, self.values)
            ).astype(dtype)
        if x.op in ("where", "guard"):
            condition = self.evaluate(x.args[0], active)
            masks = (active & condition, active & ~condition) if x.op == "guard" else (active,) * 2
            return np.where(condition, *map(self.evaluate, x.args[1:], masks))
        args = [self.evaluate(arg, active) for arg in x.args]
        return np.asarray(args[0] if x.op == "cast" else function(x.op)(*args)).astype(dtype)

    def single(self, x):
        return self.evaluate(x, np.ones(1, bool)).item()

    def assign(self, assign):
        axes = assign.axes + assign.reduce_axes
        shape = [1, *(value(axis.extent, self.values) for axis in axes)]
        grids = np.indices(shape, sparse=True)[1:]
        self.values.update((axis.symbol.name, i) for axis, i in zip(axes, grids, strict=True))
        active = np.ones(shape, bool)
        active &= self.evaluate(assign.predicate, active)
        found = np.broadcast_to(self.evaluate(assign.value, active), shape)
        if assign.reduce_op:
            along = tuple(range(len(assign.axes) + 1, len(shape)))
            start = self.single(program.expr.identity(assign.reduce_op, assign.value.dtype))
            fold = function(assign.reduce_op)
            if assign.reduce_op in program.ARG_OPS:
                found = fold(found, -1, keepdims=True)
            else:
                found = fold.reduce(found, along, found.dtype, keepdims=True, initial=start)
            active = np.ones(found.shape, bool)
        if assign.target.kind == "fault" and active.any():
            fault = self.whole.faults[assign.target]
            limit = value(fault.limit, self.values)
            raise fault.error(fault.message.format(value=found[active][0], limit=limit))
        if assign.target.kind != "fault" and active.any():
            at = self.place(assign.target, assign.at, active)
            self.array(assign.target)[at] = found[active] if at else found[active][-1]

    def block(self, block):
        for statement in block:
            if isinstance(statement, program.Assign):
                self.assign(statement)
            elif isinstance(statement, program.If):
                self.block(
                    statement.then if self.single(statement.condition) else statement.otherwise
                )
            else:
                name, count = statement.counter.symbol.name, self.single(statement.count)
                self.values[name] = 0
                while self.values[name] < count and self.single(statement.go):
                    self.check(statement)
                    self.block(statement.body)
                    self.values[name] += 1
                    self.grow(statement, self.values[name])

    def check(self, loop):
        for c in self.whole.conditions if loop is self.whole.loop else ():
            if not c.low <= value(c.size, self.values) <= c.high:
                raise program.NotFusable(f"in step {self.values['t']:,}, {c.otherwise}")

    def grow(self, loop, step):
        for size in loop.growing:
            ends = (value(size.at(t), self.values) for t in (0, self.values["last"]))
            self.values[size.symbol.name] = value(size.at(step), self.values)
            self.values[str(size.room)] = max(ends)
        for buffer in [b for b in self.memory if loop.varying & program.sym.symbols(b.size)]:
            del self.memory[buffer]


def interpret(whole, values, inputs):
    interpreter = Interpreter(whole, values, inputs)
    interpreter.values["seed"] = next(SEEDS)
    interpreter.values["last"] = min(value(whole.loop.counter.extent, values), MOST_STEPS)
    interpreter.grow(whole.loop, 0)
    with np.errstate(all="ignore"):
        interpreter.block(whole.block)
    steps = interpreter.values[whole.loop.counter.symbol.name]
    results = map(interpreter.array, whole.outputs)
    return [
        x[:steps] if b in whole.stacked else x for b, x in zip(whole.outputs, results, strict=True)
    ]
