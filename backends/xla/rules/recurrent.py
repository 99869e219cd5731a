"""cuDNN's recurrent layers, as a scan over time."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .registry import Inexpressible, Ints, Site, lowers, wide

_RELU, _LSTM, _GRU = 0, 2, 3


def _cell(mode: int, from_input: Array, from_hidden: Array, h: Array, c: Array) -> tuple[Array, Array]:
    if mode == _LSTM:
        write, forget, candidate, show = jnp.split(from_input + from_hidden, 4, -1)
        c = lax.logistic(forget) * c + lax.logistic(write) * jnp.tanh(candidate)
        return lax.logistic(show) * jnp.tanh(c), c
    if mode == _GRU:
        reset, keep, _ = jnp.split(lax.logistic(from_input + from_hidden), 3, -1)
        size = h.shape[-1]
        return (1 - keep) * jnp.tanh(from_input[:, -size:] + reset * from_hidden[:, -size:]) + keep * h, c
    return (jax.nn.relu if mode == _RELU else jnp.tanh)(from_input + from_hidden), c


def _direction(mode: int, x: Array, weights: Sequence[Array], h: Array, c: Array, reverse: bool) -> Any:
    input_weight, hidden_weight, *biases = weights
    input_bias, hidden_bias = biases or (0, 0)

    def step(state: tuple[Array, Array], from_input: Array) -> tuple[tuple[Array, Array], Array]:
        state = _cell(mode, from_input, state[0] @ hidden_weight.T + hidden_bias, *state)
        return state, state[0]

    return lax.scan(step, (h, c), x @ input_weight.T + input_bias, reverse=reverse)


def _layers(
    x: Array,
    hx: Array,
    cx: Array,
    weights: Sequence[Array],
    mode: int,
    hidden_size: int,
    projection: int,
    layers: int,
    batch_first: bool,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_sizes: Ints,
) -> tuple[Array, Array, Array]:
    if projection or batch_sizes or (dropout and train and layers > 1):
        raise Inexpressible("projections, packed sequences or dropout")
    directions, each = 1 + bidirectional, len(weights) // len(hx)
    x = x.swapaxes(0, 1) if batch_first else x
    finals = []
    for layer in range(layers):
        outputs = []
        for n in range(layer * directions, (layer + 1) * directions):
            final, output = _direction(mode, x, weights[n * each : (n + 1) * each], hx[n], cx[n], n % directions == 1)
            finals.append(final)
            outputs.append(output)
        x = jnp.concatenate(outputs, -1)
    hy, cy = zip(*finals, strict=True)
    return x.swapaxes(0, 1) if batch_first else x, jnp.stack(hy), jnp.stack(cy)


def _widened(x: Array, hx: Array, cx: Array | None, weights: Sequence[Array]) -> tuple[Any, ...]:
    return wide(x), wide(hx), wide(hx if cx is None else cx), [wide(weight) for weight in weights]


@lowers("_cudnn_rnn")
def rnn(site: Site, x: Array, weights: Any, stride: int, buffer: Any, hx: Array, cx: Any, *options: Any) -> Any:
    """The last two results have cuDNN's private layout."""
    output, hy, cy = _layers(*_widened(x, hx, cx, weights), *options[:-1])
    return output, hy, jnp.zeros(0) if cx is None else cy, None, None


@lowers("_cudnn_rnn_backward")
def rnn_backward(site: Site, x: Array, weights: Any, stride: int, buffer: Any, hx: Array, cx: Any, *rest: Any) -> Any:
    """The forward pass runs again, since only cuDNN can read what it saved."""
    grads, options = rest[1:4], rest[4:-3]
    results, backward = jax.vjp(lambda *args: _layers(*args, *options), *_widened(x, hx, cx, weights))
    pairs = zip(results, grads, strict=True)
    return backward(tuple(jnp.zeros_like(result) if grad is None else wide(grad) for result, grad in pairs))
