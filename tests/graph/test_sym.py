"""Symbolic integers against Python's own."""

import operator
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortgpu_helpers import symbolic as sym

N = sym.symbol("n")
SYMBOLS = {"n": N, "i": sym.symbol("i", below=N), "m": sym.symbol("m", -50, 50)}
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sym.floordiv, operator.floordiv),
    (sym.mod, operator.mod),
    (sym.minimum, min),
    (sym.maximum, max),
    (sym.less, operator.lt),
    (sym.equal, operator.eq),
]
trees = st.recursive(
    st.sampled_from([*SYMBOLS]) | st.integers(-4, 6),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=7,
)
POINTS = [
    {"n": n, "i": i, "m": m} for n in (1, 2, 7) for i in {0, n // 2, n - 1} for m in (-3, 0, 5)
]


def compute(tree, leaves, which):
    if not isinstance(tree, tuple):
        return leaves.get(tree, tree)
    return tree[0][which](*(compute(side, leaves, which) for side in tree[1:]))


@settings(max_examples=300)
@given(trees, trees)
def test_values_bounds_and_proofs_hold(first, second):
    for point in POINTS:
        try:
            a, b = (int(compute(tree, point, 1)) for tree in (first, second))
        except ZeroDivisionError:
            continue
        x, y = (compute(tree, SYMBOLS, 0) for tree in (first, second))
        assert sym.evaluate(x, point) == a
        assert sym.bounds(x)[0] <= a <= sym.bounds(x)[1]
        assert a <= b or not sym.le(x, y)


def test_forms_are_canonical():
    i = SYMBOLS["i"]
    assert (N - 1) + 1 == N
    assert (N * 4 + 3) // 4 == N
    assert (N * i * 6) // (i * 2) == 3 * N
    assert sym.minimum(i + 1, N) - i == 1
    assert sym.le(0, N - 1 - i)
    assert not sym.le(1, N)


def test_equal_forms_are_one_object_even_after_pickling():
    x = sym.minimum(N * N + 3, SYMBOLS["i"]) // 2
    assert pickle.loads(pickle.dumps(x)) is x
    assert sym.Symbol("n") is sym.as_atom(N) is not sym.Symbol("n", 1)


def test_the_order_of_terms_does_not_depend_on_how_they_were_made():
    a, b, c = map(sym.symbol, "zyx")
    assert str(a + b * c + 2 + c) == str(c * b + c + a + 2) == "x*y + x + z + 2"


def test_an_expression_that_explodes_is_refused():
    with pytest.raises(OverflowError, match="too long"):
        sym.product(sym.fresh() + 1 for _ in range(40))
    size = N
    with pytest.raises(OverflowError, match="too long"):
        for _ in range(60):
            size = sym.broadcast(size // 2, size // 3)
