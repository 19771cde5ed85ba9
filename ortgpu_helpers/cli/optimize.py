"""`optimize`: saves a model with its loops rewritten, and prints each rewrite."""

from argparse import Namespace

from .. import pipeline
from ..graph import io
from .output import busy, rewrites_table, show


def main(args: Namespace) -> int:
    with busy(f"Rewriting {args.model}"):
        source = io.Source(args.model)
        inputs = pipeline.files_of(source)
        io.refuse_overwrite([args.output], inputs)
        staged = pipeline.plain(source)
        io.save(staged.model, args.output, inputs)
    rewrites = staged.rewrites + staged.repairs
    text = f"{rewrites_table(rewrites)}\n\nSaved to {args.output}"
    show(args, {"output": str(args.output), "rewrites": rewrites}, text)
    return 0
