"""Replaces each fusable Loop and Scan by one node that holds its ONNX."""

from dataclasses import dataclass

import onnx_ir as ir


@dataclass(frozen=True)
class Verdict:
    """What became of one Loop or Scan."""

    name: str
    op_type: str
    fused: bool
    reason: str


def wrap(model: ir.Model, force: bool = False) -> list[Verdict]:
    """Wrap in place, outermost first."""
    return [
        Verdict(node.name or "", node.op_type, False, "no operator is fused yet")
        for node in model.graph.all_nodes()
        if node.op_type in ("Loop", "Scan") and node.domain == ""
    ]
