"""A loop as an EPContext node: cutting it out, storing it, and putting it back."""
