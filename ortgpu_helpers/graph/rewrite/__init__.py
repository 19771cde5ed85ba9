"""The rewrites: a file for each rule, and the engine that applies them."""

from .engine import rewrite

__all__ = ["rewrite"]
