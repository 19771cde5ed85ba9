"""Layers that exporters put in a body whole: a recurrent cell, a stencil, a normalisation."""

from collections.abc import Callable
from dataclasses import dataclass

from .... import symbolic as sym
from ....symbolic import Int
from ...ir import expr
from ...ir.expr import Expr, Index, apply, cast, guard, index, widen
from ...refusal import Kind, Refusal, invalid
from ..builder import Element, LazyTensor
from ..call import LowerContext, Operator
from .layout import chain
from .products import contract

_MOST_STEPS = 4  # of a recurrent layer, which is unrolled
_MOST_TAPS = 64  # terms in one element of a convolution; cuDNN should win past that

_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "Relu": lambda x: apply("max", x, 0),
    "Sigmoid": lambda x: apply("sigmoid", x),
    "Tanh": lambda x: apply("tanh", x),
}


def _pick(x: LazyTensor, axis: int, k: int) -> LazyTensor:
    return x.part(axis, k, 1).without([axis])


def _stack(parts: list[LazyTensor], axis: int) -> LazyTensor:
    def widened(x: LazyTensor) -> LazyTensor:
        shape = (*x.shape[:axis], 1, *x.shape[axis:])
        return x.view(shape, lambda at: at[:axis] + at[axis + 1 :])

    return chain([*map(widened, parts)], axis)


@dataclass(frozen=True)
class Cell:
    """One direction of an RNN, a GRU or an LSTM. States are [batch, hidden]."""

    call: LowerContext
    way: int
    activations: list[str]
    shape: tuple[Int, Int]

    def product(self, x: LazyTensor, side: int, first: int, count: int) -> list[Element]:
        """For `count` gates, `x` times their weights plus their bias. Side 1 is the recurrent."""
        hidden, weights = self.shape[1], _pick(self.call[1 + side], 0, self.way)
        rows = weights.part(0, first * hidden, count * hidden)
        sums, bias = contract(self.call, [(x, "mk"), (rows, "nk")], "mn"), self.call.optional(3)

        def gate(k: int) -> Element:
            def element(at: Index) -> Expr:
                column = at[1] + index(k * hidden)
                total = sums.at((at[0], column))
                column += index(first * hidden + side * weights.shape[0])
                return total if bias is None else total + widen(bias.at((index(self.way), column)))

            return element

        return [gate(k) for k in range(count)]

    def squash(self, k: int, x: Expr, *, clipped: bool = True) -> Expr:
        if clipped and (limit := self.call.attribute("clip")) is not None:
            x = expr.clamp(x, -limit, limit)
        return _ACTIVATIONS[self.activations[k]](x)

    def state(self, element: Element) -> LazyTensor:
        dtype = self.call[0].dtype
        return self.call.builder.compute(self.shape, lambda at: cast(element(at), dtype))


def _rnn(cell: Cell, x: LazyTensor, h: LazyTensor) -> list[LazyTensor]:
    (a,), (b,) = cell.product(x, 0, 0, 1), cell.product(h, 1, 0, 1)
    return [cell.state(lambda at: cell.squash(0, a(at) + b(at)))]


def _gru(cell: Cell, x: LazyTensor, h: LazyTensor) -> list[LazyTensor]:
    linear_first = cell.call.attribute("linear_before_reset", 0)
    given, held = cell.product(x, 0, 0, 3), cell.product(h, 1, 0, 3 if linear_first else 2)

    def gate(k: int, at: Index) -> Expr:
        return cell.squash(0, given[k](at) + held[k](at))

    if not linear_first:
        held += cell.product(cell.state(lambda at: gate(1, at) * widen(h.at(at))), 1, 2, 1)

    def element(at: Index) -> Expr:
        recalled = held[2](at) * gate(1, at) if linear_first else held[2](at)
        kept = gate(0, at)
        return (1 - kept) * cell.squash(1, given[2](at) + recalled) + kept * widen(h.at(at))

    return [cell.state(element)]


def lstm(cell: Cell, x: LazyTensor, h: LazyTensor, c: LazyTensor) -> list[LazyTensor]:
    given, held = cell.product(x, 0, 0, 4), cell.product(h, 1, 0, 4)
    peepholes = cell.call.optional(7)

    def gate(k: int, at: Index, seen: LazyTensor) -> Expr:
        """The input, output and forget gates are 0, 1 and 2."""
        total = given[k](at) + held[k](at)
        if peepholes is not None:
            weight = peepholes.at((index(cell.way), at[1] + index(k * cell.shape[1])))
            total += widen(weight) * widen(seen.at(at))
        return cell.squash(0, total)

    def memory(at: Index) -> Expr:
        candidate = cell.squash(1, given[3](at) + held[3](at))
        return gate(2, at, c) * widen(c.at(at)) + gate(0, at, c) * candidate

    new = cell.state(memory)
    return [
        cell.state(lambda at: gate(1, at, new) * cell.squash(2, widen(new.at(at)), clipped=False)),
        new,
    ]


def recurrent(step: Callable[..., list[LazyTensor]], gates: int, *usual: str) -> Operator:
    states = 2 if gates == 4 else 1

    def lower(call: LowerContext) -> list[LazyTensor]:
        time, direction = call.attribute("layout", 0), call.attribute("direction", "forward")
        backwards = {"forward": [0], "reverse": [1], "bidirectional": [0, 1]}[direction]
        activations = list(call.attribute("activations", usual * len(backwards)))
        if call.optional(4) or call.attribute("input_forget") or {*activations} - {*_ACTIVATIONS}:
            raise Refusal(
                Kind.UNUSUAL_FORM, "it has sequence_lens, input_forget or an unusual activation"
            )
        length, batch, hidden = call[0].shape[time], call[0].shape[1 - time], call[2].shape[2]
        if not isinstance(length, int) or not 0 < length <= _MOST_STEPS:
            raise Refusal(
                Kind.LARGE_LAYER, f"its own sequence is not fixed at up to {_MOST_STEPS} steps"
            )
        ways = len(backwards)
        start = (batch, ways, hidden) if time else (ways, batch, hidden)
        wanted = {
            1: (ways, gates * hidden, call[0].shape[2]),
            2: (ways, gates * hidden, hidden),
            3: (ways, 2 * gates * hidden),
            5: start,
            6: start,
            7: (ways, 3 * hidden),
        }
        for k, shape in wanted.items():
            if (given := call.optional(k)) is not None:
                call.sizes.same_shape(
                    given.shape, shape, invalid("input {} should be {}", k, shape)
                )
        zeros = LazyTensor.filled(start, expr.const(0, call[0].dtype))
        sequences, finals = [], []
        for way, reverse in enumerate(backwards):
            cell = Cell(call, way, activations[way * len(usual) :], (batch, hidden))
            state = [_pick(call.optional(5 + k) or zeros, time, way) for k in range(states)]
            outputs = {}
            for t in sorted(range(length), reverse=bool(reverse)):
                state = step(cell, _pick(call[0], time, t), *state)
                outputs[t] = state[0]
            sequences.append(_stack([outputs[t] for t in range(length)], time))
            finals.append(state)
        last = (_stack(list(each), time) for each in zip(*finals, strict=True))
        return [_stack(sequences, 1 + time), *last]

    return lower


def _convolution(call: LowerContext) -> LazyTensor:
    x, weights, bias, groups = call[0], call[1], call.optional(2), call.attribute("group", 1)
    (filters, channels, *window), count = weights.shape, x.rank - 2
    if not sym.le(channels * sym.product(window), _MOST_TAPS):
        raise Refusal(
            Kind.LARGE_LAYER,
            f"each element sums more than {_MOST_TAPS} terms, or an unknown number",
        )
    call.sizes.same(x.shape[1], channels * groups, "its weights do not fit its input")
    call.sizes.same(filters % groups, 0, "its filters do not divide into its groups")
    if bias is not None:
        call.sizes.same_shape(bias.shape, (filters,), "its bias does not fit its weights")
    strides, gaps = (call.attribute(name) or [1] * count for name in ("strides", "dilations"))
    pads, mode = call.attribute("pads") or [0] * 2 * count, call.attribute("auto_pad", "NOTSET")
    shape, starts = [x.shape[0], filters], []
    for k, (size, taps) in enumerate(zip(x.shape[2:], window, strict=True)):
        reach, before, both = gaps[k] * (taps - 1) + 1, pads[k], pads[k] + pads[count + k]
        if mode.startswith("SAME"):
            both = sym.maximum((sym.ceildiv(size, strides[k]) - 1) * strides[k] + reach - size, 0)
            before = (both + (mode == "SAME_LOWER")) // 2
        call.sizes.require(size + both - reach, 0, 2**63, "its window is larger than its input")
        shape.append((size + both - reach) // strides[k] + 1)
        starts.append(-before)

    def term(at: Index, inner: Index) -> Expr:
        channel = inner[0] + (
            at[1] / index(filters // groups) * index(channels) if groups > 1 else 0
        )
        place = [
            index(starts[k]) + at[2 + k] * strides[k] + inner[1 + k] * gaps[k] for k in range(count)
        ]
        inside = expr.every(
            (i >= 0) & (i < index(n)) for i, n in zip(place, x.shape[2:], strict=True)
        )
        value = guard(inside, x.at((at[0], channel, *place)))
        return widen(value) * widen(weights.at((at[1], *inner)))

    sums = call.builder.reduce("add", tuple(shape), (channels, *window), term)

    def element(at: Index) -> Expr:
        return cast(sums.at(at) if bias is None else sums.at(at) + widen(bias.at(at[1:2])), x.dtype)

    return call.builder.compute(sums.shape, element)


def _batch_normalization(call: LowerContext) -> LazyTensor:
    x, *parameters = call.operands
    if call.attribute("training_mode") or len(call.node.outputs) > 1:
        raise Refusal(Kind.TRAINING, "it is in training mode")
    for given in parameters:
        call.sizes.same_shape(given.shape, (x.shape[1],), "its parameters do not fit its channels")

    def element(at: Index) -> Expr:
        value = widen(x.at(at))
        scale, bias, mean, variance = (cast(p.at(at[1:2]), value.dtype) for p in parameters)
        spread = apply("sqrt", variance + call.attribute("epsilon", 1e-5))
        return cast((value - mean) / spread * scale + bias, x.dtype)

    return call.builder.compute(x.shape, element)


OPERATORS: dict[str, Operator] = {
    "BatchNormalization": _batch_normalization,
    "Conv": _convolution,
    "GRU": recurrent(_gru, 3, "Sigmoid", "Tanh"),
    "LSTM": recurrent(lstm, 4, "Sigmoid", "Tanh", "Tanh"),
    "RNN": recurrent(_rnn, 1, "Tanh"),
}
