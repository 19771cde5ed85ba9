"""Takes a list of size formulas, and gives one Python function that evaluates them all.

Each new set of input shapes needs the value of many formulas, and straight-line code finds them
much faster than a walk over each formula would. For `[n + 1, 2 * min(n, m)]` it is roughly

    v0 = values[name1]; v1 = v0 + 1; v2 = values[name2]; v3 = v2 if v2 < v0 else v0; v4 = v3 * 2
    return (v1, v4)
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ... import symbolic as sym
from ...symbolic import Int
from .program import NotFusable

Formulas = Callable[[Mapping[str, int]], tuple[int, ...]]
"""A function from the value of each symbol, by name, to the value of each formula."""

_CALLS = {
    "floordiv": "{0} // {1}",
    "mod": "{0} % {1}",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
    "broadcast": "{1} if {0} == 1 else {0}",
}
_FRAME = """def formulas(values):
 try:
  {}
  return ({})
 except ZeroDivisionError:
  raise NotFusable("a size is divided by a size of 0") from None"""


def compiled(formulas: Iterable[Int]) -> Formulas:
    """Return a function that evaluates the formulas. It raises `NotFusable` on a division by 0.

    Only numbers reach the generated source. The names of symbols are passed in as globals.
    """
    lines: list[str] = []
    variables: dict[object, str] = {}
    scope: dict[str, Any] = {"NotFusable": NotFusable}

    def variable(x: Int | sym.Atom) -> str:
        """Return the literal or the variable that holds `x`. Equal parts are computed once."""
        if isinstance(x, int):
            return f"({int(x)})"
        if x not in variables:
            if isinstance(x, sym.Symbol):
                global_name = f"name{len(scope)}"
                scope[global_name] = x.name
                code = f"values[{global_name}]"
            elif isinstance(x, sym.Call):
                code = _CALLS[x.op].format(variable(x.a), variable(x.b))
            else:
                code = " + ".join(product(*term) for term in x.terms)
            variables[x] = f"v{len(lines)}"
            lines.append(f"{variables[x]} = {code}")
        return variables[x]

    def product(atoms: sym.Monomial, coefficient: int) -> str:
        factors = [variable(atom) for atom in atoms]
        if coefficient != 1 or not atoms:
            factors.append(variable(coefficient))
        return " * ".join(factors)

    results = "".join(f"{variable(x)}, " for x in formulas)
    # Given text, `exec` would make Python forget that it is exiting on Ctrl-C.
    exec(compile(_FRAME.format("; ".join(lines), results), "<formulas>", "exec"), scope)
    function: Formulas = scope["formulas"]
    return function
