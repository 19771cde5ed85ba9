"""The IR's values mean the same in another process, whose strings and objects hash differently."""

import os
import pickle
import subprocess
import sys

from ortgpu_helpers.fuse.ir import expr, program
from ortgpu_helpers.fuse.ir.verify import verify
from ortgpu_helpers.fuse.kernel import buffer_parameters, number_parameters
from ortgpu_helpers.fuse.loop import StoredLoop
from ortgpu_helpers.fuse.passes.simplify import simplify
from tests.fuse.support import parse, wrapped

# It has a growing state, an index that is checked, a reduction and a NaN.
MODEL = """
    g (int64 n, float[P, B] start, float[V, B] table, int64[T] tokens)
        => (float[?, B] cache, float[?, B] peaks) {
      cache, peaks = Loop(n, , start) <body = step (int64 t, bool go, float[?, B] past)
          => (bool again, float[?, B] present, float[B] peak) {
        again = Identity(go)
        axes = Constant <value_ints = [0]> ()
        position = Unsqueeze(t, axes)
        token = Gather(tokens, position)
        row = Gather(table, token)
        present = Concat <axis = 0> (past, row)
        largest = ReduceMax <keepdims = 0> (present, axes)
        is_infinite = IsInf(largest)
        missing = Constant <value = float {nan}> ()
        peak = Where(is_infinite, missing, largest)
      }>
    }"""

CHILD = """
import pickle, sys
from tests.fuse.test_pickling import facts
values = pickle.load(sys.stdin.buffer)
pickle.dump((facts(*values), values), sys.stdout.buffer)
"""


def parameters_of(loop_program):
    block = loop_program.block
    buffers = buffer_parameters(loop_program, program.buffers(block))
    return buffers + number_parameters(loop_program, block)


def facts(loop_program, signature, parameters, shapes):
    """Check the values against ones that this process makes, and return what follows from them."""
    statements = list(program.walk(loop_program.block))
    nodes = [node for s in statements for x in s.expressions for node in x.nodes()]
    for x in nodes:
        assert x in {expr.Expr(x.op, x.dtype, x.args, x.number, x.symbolic, x.buffer)}
    assert any(assign.predicate == expr.TRUE for assign in program.assignments(statements))
    counter = loop_program.loop.counter
    assert counter == program.Axis.named(program.STEP, counter.extent)
    assert parameters == parameters_of(loop_program)
    assert set(loop_program.faults) <= set(program.writes(loop_program.block))
    simplified = simplify(verify(loop_program))
    return str(loop_program), str(simplified), len(set(nodes)), signature.match(shapes)


def test_a_program_survives_the_way_to_another_process_and_back():
    _, _, (data,) = wrapped(parse(MODEL))
    stored = StoredLoop(data)
    sizes = {"P": 2, "B": 5, "V": 7, "T": 3}
    shapes = [
        tuple(size if isinstance(size, int) else sizes.get(size.value, 3) for size in value.shape)
        for value in stored.model.graph.inputs
    ]
    lowered, symbol_values = stored.for_shapes(shapes)  # This fills the signature's cache.
    assert lowered.program.loop.growing and lowered.program.faults and "nan" in str(lowered.program)
    values = lowered.program, lowered.signature, parameters_of(lowered.program), shapes
    expected = facts(*values)
    assert expected[-1] == symbol_values

    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    child = subprocess.run(
        [sys.executable, "-c", CHILD],
        input=pickle.dumps(values),
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONHASHSEED": seed, "PYTHONPATH": os.pathsep.join(sys.path)},
        check=True,
    )
    childs_facts, returned = pickle.loads(child.stdout)
    assert childs_facts == expected
    assert facts(*returned) == expected
    assert returned[1] == lowered.signature
