import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import export

from jqnn import QParams, QTensor, ops
from jqnn.kernels.order import order, plain_order
from tests.reference import random_qtensor, reals


def expected_order(x, axis, largest):
    return np.argsort(-x if largest else x, axis, stable=True)


@pytest.mark.thorough
@given(st.integers(0, 2**32 - 1), st.sampled_from(["int8", "uint8", "int16"]), st.booleans())
def test_top_k_follows_the_real_values(seed, dtype, largest):
    rng = np.random.default_rng(seed)
    shape, axis = tuple(rng.choice([0, 1, 6, 40, 40], 2)), int(rng.integers(-2, 2))
    q = random_qtensor(rng, shape, dtype, rng.choice([None, 0, 1]))
    q, k = QTensor(q.values // 32 * 32, q.qparams), int(rng.integers(0, shape[axis] + 1))
    values, indices = jax.jit(lambda q: ops.top_k(q, k, axis=axis, largest=largest))(q)
    expected = expected_order(np.float32(reals(q)), axis, largest).take(
        range(k or shape[axis]), axis
    )
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_array_equal(reals(values), np.take_along_axis(reals(q), expected, axis))


@pytest.mark.sampled(quick=2)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "float32", "bfloat16"])
def test_the_tuned_order_is_the_plain_one(rng, dtype):
    is_integer = "int" in dtype
    odd = (
        [jnp.iinfo(dtype).min, jnp.iinfo(dtype).max]
        if is_integer
        else [np.nan, -np.nan, -0.0, -np.inf]
    )
    x = jnp.asarray(rng.choice([0, 1, 2, *odd], (3, 40)), dtype)
    settings = [(k, largest) for k in (None, 1, 30) for largest in (False, True)]
    found = jax.jit(lambda x: [[form(x, *s) for s in settings] for form in (order, plain_order)])(x)
    chex.assert_trees_all_equal(*found)


@pytest.mark.parametrize(("dtype", "low", "high"), [("uint8", 0, 255), ("int8", -128, 127)])
def test_the_smallest_codes_are_not_found_by_negating(dtype, low, high):
    q = QTensor([3, low, high, low], QParams(1.0, 0, dtype))
    assert ops.top_k(q, 2, largest=False, returns="indices").tolist() == [1, 3]


@pytest.mark.parametrize("k", [2, np.int64(2), jnp.array([2.0]), np.float32([2])], ids=repr)
def test_a_concrete_k_gives_the_exact_shape(both_widths, k):
    x = jnp.float32([1, 7, 3, 7])
    values, indices = jax.jit(lambda x: ops.top_k(x, k, index_dtype="float32"))(x)
    assert (values.tolist(), indices.tolist(), indices.dtype) == ([7, 7], [1, 3], np.float32)


def test_a_traced_k_compiles_once_and_pads():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def best(q, k):
        return ops.top_k(q, k), ops.top_k(q, k, max_k=2, returns="indices")

    q = QTensor([1, 9, 5], QParams(2.0, 3))
    for k, expected, capped in (
        (1, [1, -1, -1], [1, -1]),
        (3, [1, 2, 0], [1, 2]),
        (0, [1, 2, 0], [1, 2]),
    ):
        (values, indices), few = best(q, np.float32([k]))
        assert (indices.tolist(), few.tolist()) == (expected, capped)
        assert reals(values).tolist() == [0 if i < 0 else reals(q)[i] for i in expected]


def test_a_symbolic_axis_needs_a_bound():
    x, best = np.float32([[1, 7, 3, 5]]), jax.jit(lambda x: ops.top_k(x, 2, returns="values"))
    specs = export.symbolic_args_specs((x,), "b, n", constraints=["n >= 2"])
    assert export.export(best)(*specs).call(x).tolist() == [[7, 5]]
    with pytest.raises(ValueError, match="add the constraint 'n >= 2'"):
        export.export(best)(*export.symbolic_args_specs((x,), "b, n"))


def test_sorting_and_extremes_when_scales_vary_along_the_axis():
    q = QTensor([[10, 4, 3]], QParams([0.1, 1.0, 2.0], axis=1))
    assert reals(ops.sort(q, descending=True)).round(6).tolist() == [[6, 4, 1]]
    assert ops.argsort(q).tolist() == [[0, 1, 2]]
    assert (ops.argmax(q).tolist(), ops.argmin(q, axis=None).tolist()) == ([2], 0)


def test_top_k_of_an_array_has_a_gradient():
    gradient = jax.grad(lambda x: ops.top_k(x, 2, returns="values").sum())(jnp.float32([1, 7, 3]))
    assert gradient.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"k": 301}, "k=301 is more than the 300 values that axis=0 has"),
        ({"k": 1.5}, "k must be a whole number, got 1.5"),
        ({"k": [1, 2]}, r"k must be a single number, got \[1, 2\]"),
        ({"k": 3, "max_k": 2}, "k=3 is more than the 2 values that max_k allows"),
        ({"k": 1, "axis": 1}, "axis=1 is out of range"),
        ({"k": 1, "returns": "value"}, "returns='value' .* Did you mean 'values'"),
        ({"k": 1, "index_dtype": "uint8"}, "index_dtype=uint8 can index"),
    ],
)
def test_bad_arguments_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        ops.top_k(np.zeros(300, np.float32), **settings)
