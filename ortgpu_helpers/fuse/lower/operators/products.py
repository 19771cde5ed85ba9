"""Lowers MatMul, Gemm and Einsum, and gives other operators `contract` for their own products.

As in Einsum, each axis of an operand has a *label*. A product sums over the labels that its result
lacks. Half precision accumulates in float32.

    y[m, n] = add over k: a[m, k] * b[k, n]

The large operand, such as weights or a cache, is read where it lies. Three rewrites see to that:
`_split_at_concatenation`, `_repeated_axis` and `_factored_product`.
"""

from collections.abc import Iterator, Mapping, Sequence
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
from ..builder import LazyTensor, reindexed, splice
from ..call import LowerContext, Operator

# An operand that needs one of these for each element is stored, and not computed at every read.
_EXPENSIVE_OPS = frozenset(["exp", "log", "sigmoid", "tanh", "div", "sqrt", "pow"])
_MAX_SPLIT_PARTS = 4  # Of a concatenated operand. Each part costs a product of its own.
_NOMINAL_SIZE = 2  # Stands for a symbolic size when operands are compared, so fixed sizes decide.

Labelled = tuple[LazyTensor, Sequence[str]]
"""An operand, with a label for each of its axes."""


def contract(call: LowerContext, operands: Sequence[Labelled], result: Sequence[str]) -> LazyTensor:
    """Return the product of the operands, summed over each label that `result` lacks.

    The result of half-precision operands is in float32.
    """
    sizes: dict[str, Int] = {}
    for x, labels in operands:
        for label, size in zip(labels, x.shape, strict=True):
            (sizes[label],) = call.sizes.broadcast((sizes.get(label, 1),), (size,))
    summed = [label for label in sizes if label not in result]
    if not summed:
        return _sum_of_products(call, operands, sizes, result)
    if smaller_products := _split_at_concatenation(operands, summed):
        terms = [contract(call, smaller, result) for smaller in smaller_products]
        return call.builder.compute(
            terms[0].shape, lambda at: reduce(add, (term.at(at) for term in terms))
        )
    if repeated := _repeated_axis(operands, result):
        label, inner = repeated
        axis = result.index(label)
        grouped = [_split_axis(x, labels, label, inner) for x, labels in operands]
        product = contract(call, grouped, splice(result, axis, label, _inner_label(label)))
        return product.view(
            [sizes[label] for label in result],
            lambda at: splice(at, axis, at[axis] / inner, at[axis] % inner),
        )
    return _factored_product(call, operands, sizes, result)


def _sum_of_products(
    call: LowerContext,
    operands: Sequence[Labelled],
    sizes: Mapping[str, Int],
    result: Sequence[str],
) -> LazyTensor:
    """Emit the product as one statement, with no rewriting."""
    summed = [label for label in sizes if label not in result]

    def term(outer: Index, inner: Index) -> Expr:
        at = dict(zip([*result, *summed], outer + inner, strict=True))
        factors = (x.broadcast(tuple(at[label] for label in labels)) for x, labels in operands)
        return reduce(mul, map(widen, factors))

    shape = tuple(sizes[label] for label in result)
    if not summed:
        return call.builder.compute(shape, lambda at: term(at, ()))
    return call.builder.reduce("add", shape, tuple(sizes[label] for label in summed), term)


def _split_at_concatenation(
    operands: Sequence[Labelled], summed: Sequence[str]
) -> list[list[Labelled]]:
    """Return the operands of several products that add up to this one, or an empty list.

        Concat(x, h) @ W    becomes    x @ W[:n] + h @ W[n:]

    In a recurrent cell the first of those reads no state, so it can be taken out of the loop.
    """
    if len(operands) != 2:
        return []
    (x, x_labels), (weights, weight_labels) = operands
    if x.concatenation is None:
        return []
    axis, parts = x.concatenation
    label = x_labels[axis]
    if len(parts) > _MAX_SPLIT_PARTS or label not in summed:
        return []
    if x_labels.count(label) != 1 or weight_labels.count(label) != 1:
        return []
    weight_axis = weight_labels.index(label)
    if weights.shape[weight_axis] != x.shape[axis]:
        return []
    lengths = [part.shape[axis] for part in parts]
    starts = accumulate(lengths, initial=0)
    return [
        [(part, x_labels), (weights.sliced(weight_axis, start, length), weight_labels)]
        for part, start, length in zip(parts, starts, lengths, strict=False)
    ]


def _is_cheap_to_read(x: LazyTensor) -> bool:
    """Return whether a product, which reads each element many times, may read `x` unstored.

    It may if the elements lie at regular strides, and take no test and no expensive operation.
    Quantised weights always count as cheap, as a copy would be several times their size.
    """
    axes, element = space(x.shape)[0], x.element
    if not x.reads_locals and any(buffer.dtype.bitwidth == 8 for buffer, _ in element.loads()):
        return True
    index_symbols = {axis.symbol for axis in axes}
    if element.op == "guard" and element.args[0].symbols & index_symbols:
        return False
    if any(node.op in _EXPENSIVE_OPS and node.symbols & index_symbols for node in element.nodes()):
        return False
    return is_affine(element, axes)


def _inner_label(label: str) -> str:
    return f"{label}'"


def _split_axis(x: LazyTensor, labels: Sequence[str], label: str, inner: int) -> Labelled:
    """Return an operand with the axis of this label cut in two, the second of size `inner`."""
    if label not in labels:
        return x, labels
    axis = labels.index(label)
    sizes = (1, 1) if x.shape[axis] == 1 else (x.shape[axis] // inner, inner)
    split = x.view(
        splice(x.shape, axis, *sizes),
        lambda at: splice(at, axis, at[axis] * inner + at[axis + 1], drop=2),
    )
    return split, splice(labels, axis, label, _inner_label(label))


def _divisions_in_indices(x: LazyTensor) -> Iterator[tuple[Int, Int]]:
    """Yield the dividend and the divisor of each `//` and `%` in the indices at which `x` loads."""
    for _, at in x.element.loads():
        for i in at:
            if isinstance(i.symbolic, sym.Polynomial):
                for atoms, _ in i.symbolic.terms:
                    for atom in atoms:
                        if isinstance(atom, sym.Call) and atom.op in ("floordiv", "mod"):
                            yield atom.a, atom.b


def _repeated_axis(operands: Sequence[Labelled], result: Sequence[str]) -> tuple[str, int] | None:
    """Return a batch label along which an operand repeats, with a divisor; or None.

    Grouped-query attention repeats each head of its keys. Cutting that axis in two makes the index
    regular again, so the repeated keys need not be stored:

        q[h] * keys[h // 4]    becomes    q[4 * g + r] * keys[g]

    The same cut serves an operand that is tiled: `keys[h % 4]` becomes `keys[r]`. In either case
    the number returned is the divisor, which is the size of the new inner axis.
    """
    all_labels = [result, *(labels for _, labels in operands)]
    for x, labels in operands:
        for dividend, divisor in _divisions_in_indices(x):
            if not isinstance(divisor, int) or divisor <= 1 or dividend == 0:
                continue
            for label, i, size in zip(labels, space(x.shape)[1], x.shape, strict=True):
                if dividend != i.symbolic or size % divisor != 0:
                    continue
                is_batch = all(list(side).count(label) == 1 for side in all_labels)
                if (
                    is_batch
                    and not _is_cheap_to_read(x)
                    and _is_cheap_to_read(_split_axis(x, labels, label, divisor)[0])
                ):
                    return label, divisor
    return None


class _Factors(NamedTuple):
    """An operand as `(stored - zero) * scale`, where the last two are constant in each sum."""

    stored: LazyTensor
    zero: LazyTensor | None
    scale: LazyTensor | None


def _factor(
    operand: Labelled, summed: Sequence[str], *, split_zero: bool, split_scale: bool
) -> _Factors:
    """Split off what may be applied after the sum without changing its value or its range.

    That is the zero point of integers, whose arithmetic is exact, and the scale of a float16. In
    floats, `sum(a * b) - zero * sum(a)` would cancel, and an unscaled sum can overflow.
    """
    x, labels = operand
    summed_symbols = {
        symbol
        for i, label in zip(space(x.shape)[1], labels, strict=True)
        if label in summed
        for symbol in i.symbols
    }

    def is_constant(part: Expr) -> bool:
        return part.symbols.isdisjoint(summed_symbols)

    def as_tensor(element: Expr) -> LazyTensor:
        return LazyTensor(element.dtype, x.shape, partial(reindexed, element, x.shape))

    stored, zero, scale = x.element, None, None
    if split_scale and stored.op == "cast" and stored.args[0].op == "mul":
        left, right = stored.args[0].args
        if is_constant(right) and not is_constant(left):
            stored, scale = left, as_tensor(right)
        elif is_constant(left) and not is_constant(right):
            stored, scale = right, as_tensor(left)
    is_difference = stored.op == "sub" and stored.dtype.is_integer()
    if split_zero and is_difference and is_constant(stored.args[1]):
        stored, zero = stored.args[0], as_tensor(stored.args[1])
    return _Factors(as_tensor(stored) if zero or scale else x, zero, scale)


def _largest(operands: Sequence[Labelled]) -> int:
    """Return the position of the operand that it would cost most to copy.

    Weights outrank computed values, whatever the batch. A tie goes to the later operand, which is
    more likely to be the weights.
    """

    def rank(k: int) -> tuple[bool, int, int]:
        x = operands[k][0]
        return not x.reads_locals, typical(x.size, _NOMINAL_SIZE), k

    return max(range(len(operands)), key=rank)


def _factored_product(
    call: LowerContext,
    operands: Sequence[Labelled],
    sizes: Mapping[str, Int],
    result: Sequence[str],
) -> LazyTensor:
    """Emit a product with its zero point and scales taken out of the sum, where that is safe.

        sum(a * (b - zero) * scale)    becomes    (sum(a * b) - zero * sum(a)) * scale

    Operands that are not cheap to read are stored first.
    """
    summed = [label for label in sizes if label not in result]
    largest = _largest(operands)
    # No sum of products of float16 values leaves the range of the float32 that holds it.
    split_scale = all(x.dtype == FLOAT16 for x, _ in operands)
    factors: list[_Factors] = []
    in_sum: list[Labelled] = []
    for k, (x, labels) in enumerate(operands):
        split_zero = k == largest and len(operands) == 2
        factors.append(_factor((x, labels), summed, split_zero=split_zero, split_scale=split_scale))
        stored = factors[k].stored
        # Only the largest operand is worth dequantising or scaling again at every read.
        is_decoded = stored.element.op in ("sub", "mul")
        if not _is_cheap_to_read(stored) or (is_decoded and k != largest):
            stored = call.builder.store(stored)
        in_sum.append((stored, labels))
    total = _sum_of_products(call, in_sum, sizes, result)
    if not any(factor.zero or factor.scale for factor in factors):
        return total

    zero, other_sum = factors[largest].zero, None
    if zero:
        other, other_labels = in_sum[1 - largest]
        absent = {label: 1 for label in result if label not in other_labels}
        other_sum = _sum_of_products(call, [(other, other_labels)], {**sizes, **absent}, result)

    def element(at: Index) -> Expr:
        by_label = dict(zip(result, at, strict=True))
        # A scale or a zero point is the same all along the summed axes, so index 0 serves there.
        operand_indices = [
            tuple(by_label.get(label, expr.ZERO) for label in labels) for _, labels in operands
        ]
        y = total.at(at)
        if zero and other_sum:
            y -= zero.broadcast(operand_indices[largest]) * other_sum.broadcast(at)
        for factor, operand_index in zip(factors, operand_indices, strict=True):
            if factor.scale:
                y *= factor.scale.broadcast(operand_index)
        return y

    return call.builder.store(LazyTensor(total.dtype, total.shape, element))


def _in_input_type(call: LowerContext, x: LazyTensor) -> LazyTensor:
    return call.builder.compute(x.shape, lambda at: cast(x.at(at), call[0].dtype))


def _einsum(call: LowerContext) -> LazyTensor:
    """Lower Einsum, by contracting its operands two at a time from the left."""
    labels, result = ops.einsum_labels(call.attribute("equation"), [x.rank for x in call.operands])
    operands: list[Labelled] = list(zip(call.operands, labels, strict=True))
    while len(operands) > 2:
        first, second, *later = operands
        needed = {*result, *(label for _, later_labels in later for label in later_labels)}
        kept = [label for label in dict.fromkeys([*first[1], *second[1]]) if label in needed]
        operands = [(contract(call, [first, second], kept), kept), *later]
    return _in_input_type(call, contract(call, operands, result))


def _matrix_product(call: LowerContext, left: str, right: str, result: str) -> LazyTensor:
    """Contract inputs 0 and 1 by these Einsum terms. The summed label, "k", may not broadcast."""
    a, b = call[0], call[1]
    equation = f"{left},{right}->{result}"
    (a_labels, b_labels), result_labels = ops.einsum_labels(equation, [a.rank, b.rank])
    a_depth, b_depth = a.shape[a_labels.index("k")], b.shape[b_labels.index("k")]
    call.sizes.unify(a_depth, b_depth, "the inner sizes of its matrices differ")
    return contract(call, [(a, a_labels), (b, b_labels)], result_labels)


def _matmul(call: LowerContext) -> LazyTensor:
    """Lower MatMul, either of whose operands may be a vector."""
    m = "m" if call[0].rank > 1 else ""
    n = "n" if call[1].rank > 1 else ""
    return _in_input_type(call, _matrix_product(call, f"...{m}k", f"...k{n}", f"...{m}{n}"))


def _gemm(call: LowerContext) -> LazyTensor:
    """Lower Gemm, which is `alpha * A @ B + beta * C`."""
    if (call[0].rank, call[1].rank) != (2, 2):
        raise invalid("its operands are not matrices")
    left = "km" if call.attribute("transA") else "mk"
    right = "nk" if call.attribute("transB") else "kn"
    product, bias = _matrix_product(call, left, right, "mn"), call.optional(2)
    if bias is not None:
        shape = call.sizes.broadcast(product.shape, bias.shape)
        call.sizes.unify_shapes(product.shape, shape, "its bias is larger than the product")

    def scaled(x: Expr, attribute: str) -> Expr:
        factor = call.attribute(attribute, 1)
        if x.dtype.is_integer() and factor % 1 != 0:
            detail = f"its {attribute} is not whole, but its operands are integers"
            raise Refusal(Kind.UNUSUAL_FORM, detail)
        return x if factor == 1 else x * factor

    def element(at: Index) -> Expr:
        y = scaled(product.at(at), "alpha")
        if bias is not None and call.attribute("beta", 1) != 0:
            y += scaled(widen(bias.broadcast(at)), "beta")
        return cast(y, call[0].dtype)

    return call.builder.compute(product.shape, element)


OPERATORS: dict[str, Operator] = {"Einsum": _einsum, "Gemm": _gemm, "MatMul": _matmul}
