"""Lowers RNN, GRU and LSTM by unrolling them.

Exporters write a recurrent cell inside a loop as a whole layer over a sequence of length 1. So only
short sequences are taken. The weights of all gates lie one after another along an axis, in ONNX's
order of the gates.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from ....symbolic import Int
from ...ir import expr
from ...ir.expr import Expr, Index, apply, cast, index, widen
from ...refusal import Kind, Refusal, invalid
from ..builder import Element, LazyTensor, splice
from ..call import LowerContext, Operator
from .layout import concatenated
from .products import contract

_MAX_STEPS = 4  # Each is a copy of the cell's code, and ORT's own kernel suits a longer sequence.

# The inputs, in ONNX's order.
_X, _W, _R, _BIAS, _SEQUENCE_LENGTHS, _INITIAL_H, _INITIAL_C, _PEEPHOLES = range(8)

_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "Relu": lambda x: apply("max", x, 0),
    "Sigmoid": lambda x: apply("sigmoid", x),
    "Tanh": lambda x: apply("tanh", x),
}
_RUNS_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class _GruGate(IntEnum):
    UPDATE = 0
    RESET = 1
    CANDIDATE = 2


class _LstmGate(IntEnum):
    INPUT = 0
    OUTPUT = 1
    FORGET = 2
    CANDIDATE = 3


def _select(x: LazyTensor, axis: int, position: int) -> LazyTensor:
    """Return the slice at one position of an axis, without that axis."""
    return x.sliced(axis, position, 1).squeezed([axis])


def _stack(parts: list[LazyTensor], axis: int) -> LazyTensor:
    """Return the parts side by side along a new axis."""
    unsqueezed = [
        x.view(splice(x.shape, axis, 1, drop=0), lambda at: splice(at, axis)) for x in parts
    ]
    return concatenated(unsqueezed, axis)


@dataclass(frozen=True)
class Cell:
    """One direction of a recurrent layer."""

    call: LowerContext
    direction: int
    activations: list[str]
    """ONNX calls them f, g and h."""
    state_shape: tuple[Int, Int]
    """[batch, hidden]"""

    def project(self, x: LazyTensor, weights_input: int, gates: range) -> list[Element]:
        """Return, for each of these gates, `x` times its weights plus its bias.

        `weights_input` is `_W` for the step's input, and `_R` for the hidden state.
        """
        hidden = self.state_shape[1]
        weights = _select(self.call[weights_input], 0, self.direction)
        rows = weights.sliced(0, gates.start * hidden, len(gates) * hidden)
        sums = contract(self.call, [(x, "mk"), (rows, "nk")], "mn")
        bias = self.call.optional(_BIAS)
        bias_start = gates.start * hidden
        if weights_input == _R:  # The biases for R follow those for W.
            bias_start += weights.shape[0]

        def of_gate(k: int) -> Element:
            def element(at: Index) -> Expr:
                column = at[1] + index(k * hidden)
                total = sums.at((at[0], column))
                if bias is None:
                    return total
                return total + widen(bias.at((index(self.direction), column + index(bias_start))))

            return element

        return [of_gate(k) for k in range(len(gates))]

    def activate(self, k: int, x: Expr, *, clipped: bool = True) -> Expr:
        """Apply the layer's k-th activation, after its `clip` if it has one."""
        limit = self.call.attribute("clip")
        if clipped and limit is not None:
            x = expr.clamp(x, -limit, limit)
        return _ACTIVATIONS[self.activations[k]](x)

    def state(self, element: Element) -> LazyTensor:
        """Return a new state, rounded to the layer's type."""
        dtype = self.call[_X].dtype
        return self.call.builder.compute(self.state_shape, lambda at: cast(element(at), dtype))


def _rnn_step(cell: Cell, x: LazyTensor, h: LazyTensor) -> list[LazyTensor]:
    (from_x,) = cell.project(x, _W, range(1))
    (from_h,) = cell.project(h, _R, range(1))
    return [cell.state(lambda at: cell.activate(0, from_x(at) + from_h(at)))]


def _gru_step(cell: Cell, x: LazyTensor, h: LazyTensor) -> list[LazyTensor]:
    """Return the new hidden state. The reset gate scales either `h @ R` or `h` itself."""
    linear_before_reset = cell.call.attribute("linear_before_reset", 0)
    all_gates = range(len(_GruGate))
    from_x = cell.project(x, _W, all_gates)
    from_h = cell.project(h, _R, all_gates if linear_before_reset else all_gates[:-1])

    def gate(k: _GruGate, at: Index) -> Expr:
        return cell.activate(0, from_x[k](at) + from_h[k](at))

    if not linear_before_reset:
        reset_h = cell.state(lambda at: gate(_GruGate.RESET, at) * widen(h.at(at)))
        from_h += cell.project(reset_h, _R, all_gates[-1:])

    def new_h(at: Index) -> Expr:
        recurrent_part = from_h[_GruGate.CANDIDATE](at)
        if linear_before_reset:
            recurrent_part *= gate(_GruGate.RESET, at)
        candidate = cell.activate(1, from_x[_GruGate.CANDIDATE](at) + recurrent_part)
        update = gate(_GruGate.UPDATE, at)
        return (1 - update) * candidate + update * widen(h.at(at))

    return [cell.state(new_h)]


def lstm_step(cell: Cell, x: LazyTensor, h: LazyTensor, c: LazyTensor) -> list[LazyTensor]:
    """Return the new hidden state and the new cell state."""
    all_gates = range(len(_LstmGate))
    from_x = cell.project(x, _W, all_gates)
    from_h = cell.project(h, _R, all_gates)
    peepholes, hidden = cell.call.optional(_PEEPHOLES), cell.state_shape[1]

    def gate(k: _LstmGate, at: Index, peeped: LazyTensor) -> Expr:
        total = from_x[k](at) + from_h[k](at)
        if peepholes is not None:
            weight = peepholes.at((index(cell.direction), at[1] + index(k.value * hidden)))
            total += widen(weight) * widen(peeped.at(at))
        return cell.activate(0, total)

    def c_element(at: Index) -> Expr:
        k = _LstmGate.CANDIDATE
        candidate = cell.activate(1, from_x[k](at) + from_h[k](at))
        kept = gate(_LstmGate.FORGET, at, c) * widen(c.at(at))
        return kept + gate(_LstmGate.INPUT, at, c) * candidate

    new_c = cell.state(c_element)

    def h_element(at: Index) -> Expr:
        activated = cell.activate(2, widen(new_c.at(at)), clipped=False)
        return gate(_LstmGate.OUTPUT, at, new_c) * activated

    return [cell.state(h_element), new_c]


@dataclass(frozen=True)
class Layer:
    """One kind of recurrent layer. Calling it lowers a node of that kind."""

    step: Callable[..., list[LazyTensor]]
    """Takes a `Cell`, the step's input and the states, and returns the new states."""
    gates: int
    states: int
    default_activations: tuple[str, ...]

    def __call__(self, call: LowerContext) -> list[LazyTensor]:
        """Return the hidden state after every step, and then each state after the last."""
        runs_backwards = _RUNS_BACKWARDS[call.attribute("direction", "forward")]
        directions = len(runs_backwards)
        activations = list(call.attribute("activations", self.default_activations * directions))
        is_unusual = any(name not in _ACTIVATIONS for name in activations)
        if call.optional(_SEQUENCE_LENGTHS) or call.attribute("input_forget") or is_unusual:
            detail = "it has sequence_lens, input_forget or an unusual activation"
            raise Refusal(Kind.UNUSUAL_FORM, detail)
        # With `layout` 1 the batch comes first, before the steps of X and the states' directions.
        x, time_axis = call[_X], call.attribute("layout", 0)
        length, batch, hidden = x.shape[time_axis], x.shape[1 - time_axis], call[_R].shape[2]
        if not isinstance(length, int) or not 0 < length <= _MAX_STEPS:
            detail = f"its own sequence is not fixed at up to {_MAX_STEPS} steps"
            raise Refusal(Kind.LARGE_LAYER, detail)
        initial_shape = splice((batch, hidden), time_axis, directions, drop=0)
        self._check_shapes(call, directions, hidden, initial_shape)
        zeros = LazyTensor.filled(initial_shape, expr.const(0, x.dtype))
        initial = [call.optional(_INITIAL_H + k) or zeros for k in range(self.states)]

        sequences, finals = [], []
        for direction, backwards in enumerate(runs_backwards):
            first_activation = direction * len(self.default_activations)
            cell = Cell(call, direction, activations[first_activation:], (batch, hidden))
            states = [_select(state, time_axis, direction) for state in initial]
            hidden_states = {}
            for t in sorted(range(length), reverse=backwards):
                states = self.step(cell, _select(x, time_axis, t), *states)
                hidden_states[t] = states[0]
            sequences.append(_stack([hidden_states[t] for t in range(length)], time_axis))
            finals.append(states)
        last = [_stack(list(by_direction), time_axis) for by_direction in zip(*finals, strict=True)]
        return [_stack(sequences, time_axis + 1), *last]

    def _check_shapes(
        self, call: LowerContext, directions: int, hidden: Int, initial_shape: tuple[Int, ...]
    ) -> None:
        expected = {
            _W: (directions, self.gates * hidden, call[_X].shape[2]),
            _R: (directions, self.gates * hidden, hidden),
            _BIAS: (directions, 2 * self.gates * hidden),
            _INITIAL_H: initial_shape,
            _INITIAL_C: initial_shape,
            _PEEPHOLES: (directions, 3 * hidden),
        }
        for k, shape in expected.items():
            if (x := call.optional(k)) is not None:
                call.sizes.unify_shapes(x.shape, shape, invalid("input {} should be {}", k, shape))


LSTM = Layer(lstm_step, gates=4, states=2, default_activations=("Sigmoid", "Tanh", "Tanh"))

OPERATORS: dict[str, Operator] = {
    "GRU": Layer(_gru_step, gates=3, states=1, default_activations=("Sigmoid", "Tanh")),
    "LSTM": LSTM,
    "RNN": Layer(_rnn_step, gates=1, states=1, default_activations=("Tanh",)),
}
