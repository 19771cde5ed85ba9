"""The benchmark's loops for JAX, named as their graphs. Each takes feeds and weights by name."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import sigmoid, softplus


def _time_first(x: Any) -> Any:
    return jnp.swapaxes(x, 0, 1)


def lstm(x: Any, h0: Any, c0: Any, W: Any, U: Any, bias: Any, **_: Any) -> Any:
    def step(state: Any, xt: Any) -> Any:
        i, f, g, o = jnp.split(xt @ W.T + bias + state[0] @ U.T, 4, 1)
        c = sigmoid(f) * state[1] + sigmoid(i) * jnp.tanh(g)
        return (h := sigmoid(o) * jnp.tanh(c), c), h

    (h, c), y = lax.scan(step, (h0, c0), _time_first(x))
    return h, c, _time_first(y)


def gru(x: Any, h0: Any, W: Any, U: Any, bias: Any) -> Any:
    def step(h: Any, xt: Any) -> Any:
        (ar, az, an), (br, bz, bn) = jnp.split(xt @ W + bias, 3, 1), jnp.split(h @ U, 3, 1)
        n = jnp.tanh(an + sigmoid(ar + br) * bn)
        return (n + sigmoid(az + bz) * (h - n),) * 2

    return lax.scan(step, h0, x)


def mamba(u: Any, dt: Any, B: Any, C: Any, h0: Any, A: Any, **_: Any) -> Any:
    def step(h: Any, given: Any) -> Any:
        ut, dtt, bt, ct = given
        d = softplus(dtt)
        h = jnp.exp(d[..., None] * A) * h + (d * ut)[..., None] * bt[:, None]
        return h, jnp.einsum("bdn,bn->bd", h, ct)

    h, y = lax.scan(step, h0, tuple(map(_time_first, (u, dt, B, C))))
    return h, _time_first(y)


def advantages(rewards: Any, values: Any, ends: Any, gamma: Any, decay: Any, **_: Any) -> Any:
    def step(a: Any, given: Any) -> Any:
        r, v, w, e = given
        return (r + w * gamma * (1 - e) - v + (1 - e) * decay * a,) * 2

    given = rewards, values[:-1], values[1:], ends
    return lax.scan(step, jnp.zeros_like(rewards[0]), given, reverse=True)[1:]


def viterbi(x: Any, s0: Any, moves: Any, **_: Any) -> Any:
    def step(s: Any, xt: Any) -> Any:
        paths = s[:, :, None] + moves
        return paths.max(1) + xt, paths.argmax(1)

    return lax.scan(step, s0, _time_first(x))


def average(x: Any, m0: Any, rate: Any) -> Any:
    arrange: Callable[[Any], Any] = _time_first if len(x) == len(m0) else lambda y: y
    m, y = lax.scan(lambda m, xt: (m + (xt - m) * rate,) * 2, m0, arrange(x))
    return m, arrange(y)


def pendulum(q0: Any, p0: Any, dt: Any, count: Any) -> Any:
    def step(state: Any, _: None) -> Any:
        p = state[1] - jnp.sin(state[0]) * dt
        return (state[0] + p * dt, p), None

    return lax.scan(step, (q0, p0), length=int(count))[0]


def solve(b: Any, gain: Any, tolerance: Any, **_: Any) -> Any:
    def step(state: Any) -> Any:
        x = jnp.tanh(state[0] * gain + b)
        return x, jnp.abs(x - state[0]).max() > tolerance

    return lax.while_loop(lambda state: state[1], step, (b, True))[:1]


def jitted(name: str, feeds: dict[str, Any], weights: dict[str, Any]) -> Callable[[], Any]:
    """The weights are constants to the compiler, and the feeds are on the device already."""
    function, given = globals()[name], jax.device_put(feeds)
    compiled = jax.jit(lambda given: function(**given, **weights))
    return lambda: jax.block_until_ready(compiled(given))
