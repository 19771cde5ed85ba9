"""`compile`: saves a model with machine code for its loops, and prints how each is stored."""

import json
from argparse import Namespace

from .. import pipeline
from ..compiling import compile_model
from ..fuse import aot
from ..fuse.context import stored
from ..tables import table
from .output import busy, show


def main(args: Namespace) -> int:
    archs = aot.architectures(args.arch and ",".join(args.arch).split(","))
    with busy(f"Compiling for {', '.join(archs)}"):
        compile_model(
            args.model,
            args.output,
            arch=archs,
            embed=args.embed,
            external_initializers=args.external_initializers,
            loops=args.loops,
            optimize=args.optimize,
        )
    written = pipeline.load(args.output)
    kernels = {}  # how many each fused loop has, over all architectures
    for node in filter(stored.is_ours, written.model.graph.all_nodes()):
        by_arch = stored.read_node(node, written.folder).binaries
        kernels[stored.name_of(node)] = sum(map(len, by_arch.values()))
    unfused = json.loads(written.model.metadata_props.get(pipeline.PREPARED_KEY, "{}"))
    rows = [(name, f"fused, with {count} compiled kernels") for name, count in kernels.items()]
    rows += [(name, f"an ordinary node: {why}") for name, why in unfused.items()]
    loops = table(("node", "stored as"), rows) if rows else "There is no Loop or Scan."
    data = {"output": str(args.output), "arch": archs, "fused": kernels, "unfused": unfused}
    show(args, data, f"{loops}\n\nSaved to {args.output}, for {', '.join(archs)}")
    return 0
