"""Matrix products. Half precision accumulates in float32.

A large operand is read where it lies, once. It is dequantised or scaled as it is read, and heads
that share their keys get an axis of their own.
"""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from itertools import accumulate
from operator import add, mul
from typing import NamedTuple

from .... import symbolic as sym
from ....graph import ops
from ....symbolic import Int
from ...ir import expr
from ...ir.expr import FLOAT16, Expr, Index, cast, widen
from ...ir.program import is_affine, space
from ...ir.shapes import typical
from ...refusal import Kind, Refusal, invalid
from ..builder import LazyTensor, moved, put
from ..call import LowerContext, Operator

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


def _is_plain(x: LazyTensor) -> bool:
    """A product reads each element many times, so one that has to be looked for is stored first.

    Quantised weights are not, as their copy would be several times their size.
    """
    axes, element = space(x.shape)[0], x.element
    own, read = {axis.symbol for axis in axes}, [buffer for buffer, _ in element.loads()]
    if all(b.kind != "local" for b in read) and any(b.dtype.bitwidth == 8 for b in read):
        return True
    tested = element.args[0].symbols if element.op == "guard" else frozenset()
    costly = any(found.op in _COSTLY and found.symbols & own for found in element.nodes())
    return not costly and not tested & own and is_affine(element, axes)


def _grouped(x: LazyTensor, labels: Sequence[str], label: str, group: int) -> Labelled:
    """With that axis cut into groups of this length."""
    if label not in labels:
        return x, labels
    k = labels.index(label)
    sizes = (1, 1) if x.shape[k] == 1 else (x.shape[k] // group, group)
    return (
        x.view(put(x.shape, k, *sizes), lambda at: put(at, k, at[k] * group + at[k + 1], drop=2)),
        put(labels, k, label, f"{label}'"),
    )


def _groups(operands: Sequence[Labelled], result: Sequence[str]) -> tuple[str, int] | None:
    """A label of the batch along which an operand repeats, and the length of its groups."""
    for x, labels in operands:
        indices = [i.symbolic for _, at in x.element.loads() for i in at if i.symbolic]
        terms = [term for i in indices if not isinstance(i, int) for term, _ in i.terms]
        for atom in (atom for term in terms for atom in term if isinstance(atom, sym.Call)):
            for label, i, size in zip(labels, space(x.shape)[1], x.shape, strict=True):
                if (
                    atom.a == i.symbolic != 0
                    and isinstance(atom.b, int)
                    and atom.b > 1
                    and size % atom.b == 0
                    and all(
                        list(each).count(label) == 1 for each in (result, *(b for _, b in operands))
                    )
                    and not _is_plain(x)
                    and _is_plain(_grouped(x, labels, label, atom.b)[0])
                ):
                    return label, atom.b
    return None


class _Parts(NamedTuple):
    """An operand as `(stored - zero) * scale`, where the last two are constant in each sum."""

    stored: LazyTensor
    zero: LazyTensor | None
    scale: LazyTensor | None


def _parts(
    x: LazyTensor, labels: Sequence[str], summed: Sequence[str], *, centre: bool, unscale: bool
) -> _Parts:
    """Split off what may be applied after the sum without changing its value or its range.

    That is the zero point of integers, whose arithmetic is exact, and with `unscale` the scale of a
    float16. In floats, `sum(a * b) - zero * sum(a)` would cancel, and an unscaled sum can overflow.
    """
    inner, at = x.element, space(x.shape)[1]
    along = {s for i, label in zip(at, labels, strict=True) if label in summed for s in i.symbols}
    zero = scale = None
    if unscale and along and inner.op == "cast" and inner.args[0].op == "mul":
        factors = inner.args[0].args
        for varying, constant in factors, factors[::-1]:
            if constant.symbols.isdisjoint(along) and not varying.symbols.isdisjoint(along):
                inner, scale = varying, constant
    is_difference = inner.op == "sub" and inner.dtype.is_integer()
    if centre and is_difference and inner.args[1].symbols.isdisjoint(along):
        inner, zero = inner.args

    def tensor(element: Expr) -> LazyTensor:
        return LazyTensor(element.dtype, x.shape, partial(moved, element, x.shape))

    return _Parts(
        tensor(inner) if zero or scale else x,
        tensor(zero) if zero else None,
        tensor(scale) if scale else None,
    )


def _sum(
    call: LowerContext,
    operands: Sequence[Labelled],
    sizes: Mapping[str, Int],
    result: Sequence[str],
) -> LazyTensor:
    summed = [label for label in sizes if label not in result]

    def term(outer: Index, inner: Index) -> Expr:
        at = dict(zip([*result, *summed], outer + inner, strict=True))
        factors = (x.broadcast(tuple(at[label] for label in labels)) for x, labels in operands)
        return reduce(mul, map(widen, factors))

    shape, along = (tuple(sizes[label] for label in labels) for labels in (result, summed))
    if not summed:
        return call.builder.compute(shape, lambda at: term(at, ()))
    return call.builder.reduce("add", shape, along, term)


def contract(call: LowerContext, operands: Sequence[Labelled], result: Sequence[str]) -> LazyTensor:
    """The product of the operands, summed over each label that the result lacks."""
    builder, sizes = call.builder, dict[str, Int]()
    for x, labels in operands:
        for label, size in zip(labels, x.shape, strict=True):
            (sizes[label],) = call.sizes.broadcast((sizes.get(label, 1),), (size,))
    summed = [label for label in sizes if label not in result]
    if not summed:
        return _sum(call, operands, sizes, result)
    if len(pieces := _pieces(operands, summed)) > 1:
        sums = [contract(call, piece, result) for piece in pieces]
        return builder.compute(sums[0].shape, lambda at: reduce(add, (x.at(at) for x in sums)))
    if found := _groups(operands, result):
        (label, group), k = found, result.index(found[0])
        cut = [_grouped(*operand, label, group) for operand in operands]
        return contract(call, cut, put(result, k, label, f"{label}'")).view(
            [sizes[label] for label in result], lambda at: put(at, k, at[k] / group, at[k] % group)
        )
    return _factored(call, operands, sizes, result)


def _factored(
    call: LowerContext,
    operands: Sequence[Labelled],
    sizes: Mapping[str, Int],
    result: Sequence[str],
) -> LazyTensor:
    """Sum `a * (b - zero) * scale` as `(sum(a * b) - zero * sum(a)) * scale`, where safe."""
    summed = [label for label in sizes if label not in result]
    # Of operands that are alike in size, the later is more likely to be the weights.
    largest = max(reversed(range(len(operands))), key=lambda k: _bulk(operands[k][0]))
    # No sum of products of float16 values leaves the range of the float32 that holds it.
    unscale = all(x.dtype == FLOAT16 for x, _ in operands)
    parts, factors = [], []
    for k, (x, labels) in enumerate(operands):
        centre = k == largest and len(operands) == 2
        parts.append(_parts(x, labels, summed, centre=centre, unscale=unscale))
        stored = parts[-1].stored
        decodes = stored.element.op in ("sub", "mul")
        plain = _is_plain(stored) and (k == largest or not decodes)
        factors.append((stored if plain else call.builder.store(stored), labels))
    total, rest = _sum(call, factors, sizes, result), None
    if not any(zero or scale for _, zero, scale in parts):
        return total
    if parts[largest].zero:
        other = factors[1 - largest]
        rest = _sum(call, [other], {**sizes, **{n: 1 for n in result if n not in other[1]}}, result)

    def element(at: Index) -> Expr:
        y, known = total.at(at), dict(zip(result, at, strict=True))
        places = [tuple(known.get(label, expr.ZERO) for label in labels) for _, labels in operands]
        if rest and (zero := parts[largest].zero):
            y -= zero.broadcast(places[largest]) * rest.broadcast(at)
        scales = (p.scale.broadcast(i) for p, i in zip(parts, places, strict=True) if p.scale)
        return reduce(mul, scales, y)

    return call.builder.store(LazyTensor(total.dtype, total.shape, element))


def _bulk(x: LazyTensor) -> tuple[bool, int]:
    """Weights come first, whatever the batch."""
    return all(b.kind != "local" for b, _ in x.element.loads()), typical(x.size, 2)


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
        raise invalid("its operands are not matrices")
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
            raise Refusal(
                Kind.UNUSUAL_FORM, f"its {name} is not whole, but its operands are integers"
            )
        return x if factor == 1 else x * factor

    def element(at: Index) -> Expr:
        y = scaled(product.at(at), "alpha")
        if bias is not None and call.attribute("beta", 1) != 0:
            y += scaled(widen(bias.broadcast(at)), "beta")
        return cast(y, call[0].dtype)

    return call.builder.compute(product.shape, element)


OPERATORS: dict[str, Operator] = {"Einsum": _einsum, "Gemm": _gemm, "MatMul": _matmul}
