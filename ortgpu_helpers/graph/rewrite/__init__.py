"""The rewrites: a file for each rule, and the engine that applies them."""

from .engine import hoist_input_products, rewrite, rewrite_unfused

__all__ = ["hoist_input_products", "rewrite", "rewrite_unfused"]
