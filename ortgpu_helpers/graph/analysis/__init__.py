"""Takes an ONNX graph, and gives a `Fact` for every value: its type, shape and integer elements.

    analysis = Analysis.of(model)
    analysis[value]                 # a Fact that holds wherever the value is computed
    analysis.loops[node]            # a loop's counter, trip count and induction variables

To supply the facts of the inputs yourself, call `Analysis(opsets).run(graph, facts)`. To evaluate
one node, put what it reads into `analysis.facts` and call `analysis.visit(node)`.

A fact about a value in a loop's body holds in every iteration. It is written in three kinds of
symbol: the sizes of the model's inputs, the counters of the enclosing loops, and unknowns that
stand for a size or an integer in the current iteration. `varies` tells whether an expression
changes from one iteration to the next.

Declared shapes can be stale, so only two kinds are read: those of the model's inputs, which the
runtime enforces, and the ranks of custom operators' outputs. A scan output is taken to have its
piece's shape even when no iteration runs, which `repair` makes true.

The modules, from the top down:

    evaluator       `Analysis`, which walks a graph and caches the result for each node
    control         the rules for If, Loop and Scan
    fixed_point     the iteration that makes a body's facts hold in every iteration
    state           the hypothesis about one loop-carried value
    infer           one node without subgraphs; its rules are in `infer_layout` and `infer_math`
    infer_layers    further shape rules; `schema` asks ONNX about all other operators
    site            what a rule is given
    store, scopes   where the facts and the symbols are kept
    overflow        whether an integer fits a type

`safety` uses the facts to prove that a node cannot fail.
"""

from .control import LoopFacts
from .evaluator import Analysis

__all__ = ["Analysis", "LoopFacts"]
