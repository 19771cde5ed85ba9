"""Reductions, normalisations and matrix products. Half precision accumulates in float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate
from operator import add, mul

import onnx_ir as ir

from .... import symbolic as sym
from ....graph import ops
from ....symbolic import Int, Shape
from ...ir import expr
from ...ir.expr import Expr, Index, apply, cast, const, index, where, widen
from ...ir.program import NotFusable, space
from ..builder import Element, LazyTensor, LowerContext, Operator, ProgramBuilder, put, supported
from .elementwise import real
from .layout import chain

_MOST_PICKED = 8  # by a TopK, which makes two passes for each


@dataclass(frozen=True)
class _Along:
    """Some axes of a tensor. Each result keeps them, with size 1, so that it broadcasts back."""

    builder: ProgramBuilder
    x: LazyTensor
    axes: Sequence[int]

    def __call__(self, at: Index) -> Expr:
        return widen(self.x.at(at))

    @property
    def kept(self) -> Shape:
        return tuple(1 if k in self.axes else size for k, size in enumerate(self.x.shape))

    @property
    def count(self) -> Int:
        return sym.product(self.x.shape[k] for k in self.axes)

    def fold(self, fold: str, element: Element) -> Element:
        def whole(outer: Index, inner: Index) -> Expr:
            folded = dict(zip(self.axes, inner, strict=True))
            return element(tuple(folded.get(k, i) for k, i in enumerate(outer)))

        along = tuple(self.x.shape[k] for k in self.axes)
        return self.builder.reduce(fold, self.kept, along, whole).broadcast

    def total(self, of: Callable[[Expr], Expr]) -> Element:
        return self.fold("add", lambda at: of(self(at)))

    def mean(self, element: Element) -> Element:
        return _then(self.fold("add", element), lambda x: x / cast(index(self.count), x.dtype))

    def result(
        self, shape: Shape, element: Element, dtype: ir.DataType | None = None
    ) -> LazyTensor:
        return self.builder.compute(shape, lambda at: cast(element(at), dtype or self.x.dtype))


def _then(element: Element, change: Callable[[Expr], Expr]) -> Element:
    return lambda at: change(element(at))


def _square(x: Expr) -> Expr:
    return x * x


def _log_sum_exp(x: _Along) -> Element:
    top = x.fold("max", x)
    if x.x.dtype.is_floating_point():
        top = _then(top, lambda top: where(apply("isinf", top), 0, top))
    total = x.fold("add", lambda at: real("exp", x(at) - top(at)))
    return lambda at: apply("log", total(at)) + cast(top(at), total(at).dtype)


def _extreme(
    x: _Along, fold: str, last: bool = False, taken: Sequence[Element] = ()
) -> tuple[Element, Element]:
    """The extreme outside the `taken` places, and its place. As in NumPy, a NaN is the extreme."""
    (axis,) = x.axes

    def is_free(at: Index) -> Expr:
        return expr.every(~at[axis].equals(place(at)) for place in taken)

    best = x.fold(fold, lambda at: where(is_free(at), x(at), expr.identity(fold, x(at).dtype)))

    def candidate(at: Index) -> Expr:
        hit = x(at).equals(best(at))
        if x.x.dtype.is_floating_point():
            hit |= apply("isnan", x(at))
        return where(hit & is_free(at), at[axis], index(0 if last else x.count))

    return best, x.fold("max" if last else "min", candidate)


def _reduction(
    build: Callable[[_Along], Element], call: LowerContext, dtype: ir.DataType | None = None
) -> LazyTensor:
    axes = sorted({*ops.reduced_axes(call.node, call.facts, call[0].rank)})
    x = _Along(call.builder, call[0], axes)
    result = x.result(x.kept, build(x), dtype)
    return result if call.attribute("keepdims", 1) else result.without(axes)


def _arg(fold: str, call: LowerContext) -> LazyTensor:
    call.sizes.require(call[0].shape[call.axis()], 1, 2**63, "its axis is empty")
    last = call.attribute("select_last_index", 0)
    return _reduction(lambda x: _extreme(x, fold, last)[1], call, expr.INT64)


def _top_k(call: LowerContext) -> list[LazyTensor]:
    axis, fold = call.axis(-1), "max" if call.attribute("largest", 1) else "min"
    x = _Along(call.builder, call[0], [axis])
    (count,) = ops.constants(call.node, "k", call.facts) or ()
    if not 0 < count <= _MOST_PICKED:
        raise NotFusable(f"its k is not from 1 to {_MOST_PICKED}")
    call.sizes.require(x.count, count, 2**63, "its k is larger than its axis")
    values, places = [], list[Element]()
    for _ in range(count):
        value, place = _extreme(x, fold, taken=tuple(places))
        values.append(x.result(x.kept, value))
        places.append(place)
    return [chain(values, axis), chain([x.result(x.kept, p, expr.INT64) for p in places], axis)]


def _softmax_axes(call: LowerContext) -> _Along:
    axes = [call.axis(-1)] if call.builder.opset >= 13 else range(call.axis(1), call[0].rank)
    return _Along(call.builder, call[0], axes)


def _softmax(call: LowerContext) -> LazyTensor:
    x = _softmax_axes(call)
    top = x.fold("max", x)
    powers = call.builder.compute(x.x.shape, lambda at: apply("exp", x(at) - top(at)))
    total = x.fold("add", powers.at)
    if call.node.op_type == "LogSoftmax":
        return x.result(x.x.shape, lambda at: x(at) - top(at) - apply("log", total(at)))
    return x.result(x.x.shape, lambda at: powers.at(at) / total(at))


def _normalization(call: LowerContext) -> list[LazyTensor]:
    x = _Along(call.builder, call[0], range(call.axis(-1), call[0].rank))
    shape, scale, bias = x.x.shape, call[1], call.optional(2)
    wide = call.sizes.broadcast(shape, *(given.shape for given in (scale, bias) if given))
    call.sizes.same_shape(shape, wide, "its scale or bias is larger than its input")
    centred = call.node.op_type == "LayerNormalization"
    mean = x.mean(x) if centred else lambda at: const(0, x(at).dtype)
    variance = x.mean(lambda at: _square(x(at) - mean(at)))
    epsilon = call.attribute("epsilon", 1e-5)
    inverse = call.builder.compute(x.kept, lambda at: 1 / apply("sqrt", variance(at) + epsilon))

    def element(at: Index) -> Expr:
        normal = (x(at) - mean(at)) * inverse.broadcast(at)
        y = normal * cast(scale.broadcast(at), normal.dtype)
        return y if bias is None else y + widen(bias.broadcast(at))

    stash = supported(ir.DataType(call.attribute("stash_type", 1)))
    moments = [x.result(x.kept, moment, stash) for moment in (mean, inverse.at)]
    return [x.result(shape, element, scale.dtype), *moments]


def _cumulative_sum(call: LowerContext) -> LazyTensor:
    x, given = call[0], call[1].item.number
    if given is None:
        raise ops.Unknown("its axis is not constant")
    axis, strict = ops.axis(int(given), x.rank), call.attribute("exclusive", 0)
    # Each element sums its own prefix, which is quadratic.
    call.sizes.require(x.shape[axis], 0, 256, "its axis is longer than 256")

    def term(at: Index, inner: Index) -> Expr:
        a, b = (at[axis], inner[0]) if call.attribute("reverse", 0) else (inner[0], at[axis])
        value = widen(x.at(put(at, axis, inner[0])))
        return where(a < b if strict else a <= b, value, const(0, value.dtype))

    total = call.builder.reduce("add", x.shape, (x.shape[axis],), term)
    return call.builder.compute(x.shape, lambda at: cast(total.at(at), x.dtype))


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
    tested = element.args[0].symbols if element.op == "guard" else ()
    return builder.store(x) if any(axis.symbol in tested for axis in axes) else x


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
    operands = [(_plain(call.builder, x), labels) for x, labels in operands]

    def term(outer: Index, inner: Index) -> Expr:
        at = dict(zip([*result, *summed], outer + inner, strict=True))
        factors = (x.broadcast(tuple(at[label] for label in labels)) for x, labels in operands)
        return reduce(mul, map(widen, factors))

    shape, along = (tuple(sizes[label] for label in labels) for labels in (result, summed))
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


_REDUCTIONS: dict[str, Callable[[_Along], Element]] = {
    "ReduceL1": lambda x: x.total(partial(apply, "abs")),
    "ReduceL2": lambda x: _then(x.total(_square), partial(real, "sqrt")),
    "ReduceLogSum": lambda x: _then(x.fold("add", x), partial(real, "log")),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x: x.fold("max", x),
    "ReduceMean": lambda x: x.mean(x),
    "ReduceMin": lambda x: x.fold("min", x),
    "ReduceProd": lambda x: x.fold("mul", x),
    "ReduceSum": lambda x: x.fold("add", x),
    "ReduceSumSquare": lambda x: x.total(_square),
}

OPERATORS: dict[str, Operator] = {
    **{name: partial(_reduction, build) for name, build in _REDUCTIONS.items()},
    "ArgMax": partial(_arg, "max"),
    "ArgMin": partial(_arg, "min"),
    "CumSum": _cumulative_sum,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "LayerNormalization": _normalization,
    "LogSoftmax": _softmax,
    "MatMul": _matmul,
    "RMSNormalization": _normalization,
    "Softmax": _softmax,
    "TopK": _top_k,
}
