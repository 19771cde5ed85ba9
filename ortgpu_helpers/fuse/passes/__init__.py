"""Passes, which take a program and give one that computes the same. They know no device.

`simplify` runs on every lowered program. Each back end calls the others that it wants. A module's
docstring shows its IR before and after, in the printed form that `ir.program` explains, but with
`a + b` for `add(a, b)`, and without the extents that do not matter.
"""
