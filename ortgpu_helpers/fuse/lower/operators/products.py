"""Matrix products. Half precision accumulates in float32."""

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from operator import add, mul

from ....graph import ops
from ....symbolic import Int
from ...ir.expr import Expr, Index, cast, widen
from ...ir.program import NotFusable, is_affine, space
from ..builder import LazyTensor, LowerContext, Operator, ProgramBuilder

_COSTLY = frozenset(["exp", "log", "sigmoid", "tanh", "div", "sqrt", "pow"])

Labelled = tuple[LazyTensor, Sequence[str]]


def _pieces(operands: Sequence[Labelled], summed: Sequence[str]) -> list[list[Labelled]]:
    """`[x, h] @ W` is `x @ W[:n] + h @ W[n:]`, of which the first needs no state."""
    (x, labels), *others = operands
    axis, parts = x.joined or (0, ())
    if not (1 < len(parts) <= 4 and len(others) == 1 and labels[axis] in summed):
        return []
    ((weights, theirs),), label = others, labels[axis]
    if labels.count(label) != 1 or theirs.count(label) != 1:
        return []
    along, lengths = theirs.index(label), [part.shape[axis] for part in parts]
    if weights.shape[along] != x.shape[axis]:
        return []
    return [
        [(part, labels), (weights.part(along, start, length), theirs)]
        for part, start, length in zip(parts, accumulate(lengths, initial=0), lengths, strict=False)
    ]


def _plain(builder: ProgramBuilder, x: LazyTensor) -> LazyTensor:
    """A product reads each element many times, so one that has to be looked for is stored first."""
    axes, at = space(x.shape)
    element = x.at(at)
    own = {axis.symbol for axis in axes}
    tested = element.args[0].symbols if element.op == "guard" else frozenset()
    costly = any(found.op in _COSTLY and found.symbols & own for found in element.nodes())
    plain = not costly and not tested & own and is_affine(element, axes)
    return x if plain else builder.store(x)


def contract(call: LowerContext, operands: Sequence[Labelled], result: Sequence[str]) -> LazyTensor:
    """The product of the operands, summed over each label that the result lacks."""
    sizes: dict[str, Int] = {}
    for x, labels in operands:
        for label, size in zip(labels, x.shape, strict=True):
            (sizes[label],) = call.sizes.broadcast((sizes.get(label, 1),), (size,))
    summed = [label for label in sizes if label not in result]
    if len(pieces := _pieces(operands, summed)) > 1:
        sums = [contract(call, piece, result) for piece in pieces]
        return call.builder.compute(sums[0].shape, lambda at: reduce(add, (x.at(at) for x in sums)))
    if summed:
        operands = [(_plain(call.builder, x), labels) for x, labels in operands]

    def term(outer: Index, inner: Index) -> Expr:
        at = dict(zip([*result, *summed], outer + inner, strict=True))
        factors = (x.broadcast(tuple(at[label] for label in labels)) for x, labels in operands)
        return reduce(mul, map(widen, factors))

    shape, along = (tuple(sizes[label] for label in labels) for labels in (result, summed))
    if not summed:
        return call.builder.compute(shape, lambda at: term(at, ()))
    return call.builder.reduce("add", shape, along, term)


def _rounded(call: LowerContext, x: LazyTensor) -> LazyTensor:
    return call.builder.compute(x.shape, lambda at: cast(x.at(at), call[0].dtype))


def _einsum(call: LowerContext) -> LazyTensor:
    labels, result = ops.einsum_labels(call.attribute("equation"), [x.rank for x in call.operands])
    waiting: list[Labelled] = list(zip(call.operands, labels, strict=True))
    while len(waiting) > 2:
        needed = {*result, *(label for _, later in waiting[2:] for label in later)}
        kept = [
            label for label in dict.fromkeys([*waiting[0][1], *waiting[1][1]]) if label in needed
        ]
        waiting[:2] = [(contract(call, waiting[:2], kept), kept)]
    return _rounded(call, contract(call, waiting, result))


def _product(call: LowerContext, left: str, right: str, result: str) -> LazyTensor:
    labels, out = ops.einsum_labels(f"{left},{right}->{result}", [call[0].rank, call[1].rank])
    a, b = (call[k].shape[labels[k].index("k")] for k in (0, 1))
    call.sizes.same(a, b, "the inner sizes of its matrices differ")
    return contract(call, [(call[0], labels[0]), (call[1], labels[1])], out)


def _matmul(call: LowerContext) -> LazyTensor:
    m, n = "m" * (call[0].rank > 1), "n" * (call[1].rank > 1)
    return _rounded(call, _product(call, f"...{m}k", f"...k{n}", f"...{m}{n}"))


def _gemm(call: LowerContext) -> LazyTensor:
    if (call[0].rank, call[1].rank) != (2, 2):
        raise NotFusable("its operands are not matrices")
    left, right = (
        "km" if call.attribute("transA") else "mk",
        "nk" if call.attribute("transB") else "kn",
    )
    product, bias = _product(call, left, right, "mn"), call.optional(2)
    if bias is not None:
        wide = call.sizes.broadcast(product.shape, bias.shape)
        call.sizes.same_shape(product.shape, wide, "its bias is larger than the product")

    def scaled(x: Expr, name: str) -> Expr:
        factor = call.attribute(name, 1)
        if x.dtype.is_integer() and factor % 1:
            raise NotFusable(f"its {name} is not whole, but its operands are integers")
        return x if factor == 1 else x * factor

    def element(at: Index) -> Expr:
        y = scaled(product.at(at), "alpha")
        if bias is not None and call.attribute("beta", 1) != 0:
            y += scaled(widen(bias.broadcast(at)), "beta")
        return cast(y, call[0].dtype)

    return call.builder.compute(product.shape, element)


OPERATORS: dict[str, Operator] = {"Einsum": _einsum, "Gemm": _gemm, "MatMul": _matmul}
