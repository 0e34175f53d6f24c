"""The float passes must not change what a function computes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from jqnn.frontend.models import traceable
from jqnn.frontend.trace import trace
from jqnn.graph.dims import Dim
from jqnn.graph.run import Runner
from tests.models import normal, weight


def random_step(x, rng):
    """One op with settings drawn for the shape at hand. The batch is never contracted."""
    fixed = [axis for axis, size in enumerate(x.shape) if isinstance(size, int)]
    if not fixed:
        return x[..., None]
    axis, order = int(rng.choice(fixed)), rng.permutation(x.ndim).tolist()
    size, seed = x.shape[axis], int(rng.integers(99))

    def on_axis(setting, idle):
        return [setting if other == axis else idle for other in range(x.ndim)]

    constant = normal(seed, *on_axis(size, 1))
    window = on_axis(min(2, size), 1), [1] * x.ndim, on_axis((1, 0), (0, 0))
    steps = [
        lambda: x.transpose(order),
        lambda: x.transpose(order),
        lambda: jnp.expand_dims(x, axis),
        lambda: x.squeeze(axis) if size == 1 else x.reshape(*x.shape[:axis], 1, *x.shape[axis:]),
        lambda: x * constant - constant,
        lambda: constant - x / (abs(constant) + 1),
        lambda: x + jnp.broadcast_to(constant, x.shape),
        lambda: jnp.clip(x, -1, 0.5) if seed % 2 else jax.nn.silu(jax.nn.relu(x)),
        lambda: x + jnp.tanh(x.mean(axis, keepdims=True)),
        lambda: x.max(axis) if seed % 2 else x.mean(axis),
        lambda: jnp.concatenate([x, jnp.sin(x)], axis),
        lambda: jnp.pad(x, on_axis((1, 0), (0, 0))),
        lambda: lax.slice_in_dim(x, size // 2, size, axis=axis),
        lambda: lax.reduce_window(x, -np.inf, lax.max, *window),
        lambda: lax.reduce_window(x, 0.0, lax.add, *window) / 2,
        lambda: jnp.tensordot(x, weight(seed, size, 3), (axis, 0)),
        lambda: jnp.tensordot(weight(seed, 2, size, 2), x, (1, axis)) + 1,
    ]
    return steps[rng.integers(len(steps))]() if x.ndim < 7 else x.sum(axis)


@pytest.mark.thorough
@given(st.integers(0, 2**32 - 1))
@settings(max_examples=60)
def test_random_programs_keep_their_meaning(seed):
    def program(x):
        rng, seen = np.random.default_rng(seed), [x]
        for _ in range(10):
            seen.append(random_step(seen[-1], rng))
        return seen[-1], seen[rng.integers(10)]

    x = normal(0, 2, 3, 1, 4)
    specs = jax.export.symbolic_args_specs((x,), "batch, ...")
    expected = jax.export.export(jax.jit(program))(*specs).call(x)
    traced = trace(traceable(program), (x,), "batch, ...")
    runner = Runner(traced.values.constants, {"batch": 2})
    for a, b in zip(jax.jit(lambda x: runner.run(traced.graph, x))(x), expected, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("text", "value"), [("floordiv(3*h + 1, 2)", 8), ("max(h - 7, 0)", 0), ("mod(h^2, 3) - h", -4)]
)
def test_size_expressions(text, value):
    assert Dim(text).evaluate({"h": 5}) == value


@pytest.mark.parametrize("text", ["print(h)", "h.real", "w", "9^9^9", "[h]"])
def test_size_expressions_are_only_arithmetic(text):
    with pytest.raises(ValueError, match="is not an expression of the sizes"):
        Dim(text).evaluate({"h": 5})
