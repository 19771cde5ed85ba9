"""Runs a stored loop on a device.

It takes a loop's ONNX, a back end and the shapes of a run's inputs. It gives launch plans, which
the C shim replays with no help from Python, and it finishes the runs that the shim cannot.

    planned_loop one node's answers for each set of shapes, and the runs that Python finishes
    fused_loop   such a node that chooses by estimates, and waits for the compiler
    loaded       a candidate's kernels on the device
    job          the plan for any span of steps, at one set of shapes
    plan         such a plan as plain data, and as the shim's structs
    driver       the launches of a long run; `watch` stops one that may never end
    executor     the shim's side of a run; `replay` starts one with no ONNX Runtime
"""

from ..ir.program import NotFusable
from .executor import Executor
from .fused_loop import FusedLoop
from .planned_loop import PlannedLoop

__all__ = ["Executor", "FusedLoop", "NotFusable", "PlannedLoop"]
