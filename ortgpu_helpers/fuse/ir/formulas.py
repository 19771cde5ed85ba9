"""Formulas that are worked out for every new shape, as one Python function."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ... import symbolic as sym
from ...symbolic import Int
from .program import NotFusable

Formulas = Callable[[Mapping[str, int]], tuple[int, ...]]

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
    """It gives the `value` of each. Only numbers reach its source: even names stay outside."""
    lines: list[str] = []
    variables: dict[object, str] = {}
    scope: dict[str, Any] = {"NotFusable": NotFusable}

    def variable(x: Int | sym.Atom) -> str:
        if isinstance(x, int):
            return f"({int(x)})"
        if x not in variables:
            if isinstance(x, sym.Symbol):
                scope[key := f"name{len(scope)}"] = x.name
                code = f"values[{key}]"
            elif isinstance(x, sym.Call):
                code = _CALLS[x.op].format(variable(x.a), variable(x.b))
            else:
                terms = ([*atoms, *[scale][: scale != 1 or not atoms]] for atoms, scale in x.terms)
                code = " + ".join(" * ".join(map(variable, factors)) for factors in terms)
            variables[x] = f"v{len(lines)}"
            lines.append(f"{variables[x]} = {code}")
        return variables[x]

    results = "".join(f"{variable(x)}, " for x in formulas)
    # Given text, `exec` would make Python forget that it is exiting on Ctrl-C.
    exec(compile(_FRAME.format("; ".join(lines), results), "<formulas>", "exec"), scope)
    function: Formulas = scope["formulas"]
    return function
