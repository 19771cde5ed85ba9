"""Rewrites that take a model from `io.load` and make its loops faster, in place and in plain ONNX.

Each rule has a module that shows the graph before and after. `engine` applies the rules in order.
`chain`, `stacking`, `writes` and `counters` hold what several rules share.

These terms are used throughout:

- A *state* is a value that a Loop or Scan carries from one iteration to the next.
- A *scan output* stacks one value from each iteration along a new axis.
- A *piece* is the tensor that an iteration adds to a scan output, a list or a growing tensor.
- A *reader* of a value is a node that takes the value as an input.

A rule raises `ops.Unknown` where it cannot prove what it needs. It does not remove the nodes that
it makes needless, or those that it built before giving up: `dead_state` removes both kinds.
"""

from .engine import hoist_input_products, rewrite, rewrite_unfused

__all__ = ["hoist_input_products", "rewrite", "rewrite_unfused"]
