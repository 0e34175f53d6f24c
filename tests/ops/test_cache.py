import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from jqnn import KVCache
from tests.models import normal

Q, K, V = normal(0, 2, 7, 6, 8), normal(1, 2, 7, 2, 8), normal(2, 2, 7, 2, 8)


def reference(q, k, v):
    k, v = (np.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    weights = np.tril(np.exp(np.einsum("bthd,bshd->bhts", q, k) / np.sqrt(q.shape[-1])))
    return np.einsum("bhts,bshd->bthd", weights / weights.sum(-1, keepdims=True), v)


@jax.jit
def step(cache, q, k, v):
    cache = cache.append(k, v)
    return cache, cache.attend(q)


def rounded(x):
    scale = np.abs(x).max(-1, keepdims=True) / 127
    return np.round(x / scale) * scale


@pytest.mark.sampled(thorough=2)
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("dtype", "stored"),
    [
        ("float32", np.asarray),
        (jnp.bfloat16, lambda x: np.asarray(x).astype(jnp.bfloat16).astype(np.float32)),
        ("int8", rounded),
    ],
)
def test_a_prompt_then_single_tokens_are_causal_attention(dtype, stored):
    cache, found = KVCache.create(2, 9, 2, 8, dtype), []
    for part in (slice(5), slice(5, 6), slice(6, 7)):
        cache, y = step(cache, Q[:, part], K[:, part], V[:, part])
        found.append(y)
    assert (cache.keys.dtype, cache.length.tolist()) == (np.dtype(dtype), [7, 7])
    expected = reference(Q, stored(K), stored(V))
    np.testing.assert_allclose(np.concatenate(found, 1), expected, atol=1e-4)


def test_sequences_may_have_different_lengths():
    cache = KVCache.create(2, 9, 2, 8).append(K[:, :6], V[:, :6])
    rows, lengths = np.arange(2), np.int32([6, 3])
    _, y = step(cache._replace(length=lengths), *(x[rows, lengths][:, None] for x in (Q, K, V)))
    np.testing.assert_allclose(y[:, 0], reference(Q, K, V)[rows, lengths], atol=1e-4)


def test_a_full_cache_is_never_overwritten():
    cache = KVCache.create(2, 6, 2, 8).append(K[:, :5], V[:, :5])
    with pytest.raises(ValueError, match="capacity=6 and holds 5 tokens, so 2 more"):
        cache.append(K[:, 5:], V[:, 5:])
    cache, y = step(cache, Q[:, 5:], K[:, 5:], V[:, 5:])
    np.testing.assert_array_equal(cache.keys, K[:, :6].swapaxes(1, 2))
    np.testing.assert_allclose(y[:, 0], reference(Q, K, V)[:, 5], atol=1e-4)
    assert np.isnan(y[:, 1]).all()


@pytest.mark.thorough
def test_caches_stack_under_scan():
    stack = jax.vmap(lambda _: KVCache.create(2, 7, 2, 8, "int8"))(np.arange(2))
    values = np.stack([V, np.zeros_like(V)])
    _, (stack, y) = jax.lax.scan(lambda _, x: (_, step(x[0], Q, K, x[1])), 0, (stack, values))
    np.testing.assert_allclose(y[0], reference(Q, rounded(K), rounded(V)), atol=1e-4)
    assert not np.any(y[1])
    with pytest.raises(ValueError, match="map or scan over a stack"):
        stack.attend(Q)


@pytest.mark.thorough
def test_a_saved_model_takes_and_returns_a_cache(tmp_path):
    w = normal(3, 8, 8) / 4

    def model(q, k, cache):
        return step(cache, q, k, k @ w)

    empty = KVCache.create(2, 9, 2, 8, "int8")
    jqnn.save(jqnn.quantize_model(model, [(Q, K, empty)]), tmp_path / "m.jqnn")
    cache, y = jqnn.load(tmp_path / "m.jqnn")(Q, K, empty)
    assert (type(cache), cache.length.tolist()) == (KVCache, [7, 7])
    assert jqnn.compare(reference(Q, K, K @ w), y).sqnr_db > 25


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: KVCache.create(1, 0, 2, 8), "capacity"),
        (lambda c: KVCache.create(1, 4, 2, 8, "int4"), "dtype='int4'"),
        (lambda c: c.append(Q, Q), r"keys must be .* \(2, any, 2, 8\), got \(2, 7, 6, 8\)"),
        (lambda c: c.append(K, V[:, :2]), "values must be"),
        (lambda c: c.append(K.astype(np.int8), V), "keys must be an array of floats"),
        (lambda c: c.attend(Q[:, :, :3]), "3 heads, not a multiple"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(KVCache.create(2, 9, 2, 8))


def test_attention_takes_all_of_float32():
    """A CPU always does, but a GPU would round the operands to TF32."""
    text = jax.jit(KVCache.attend).lower(KVCache.create(2, 9, 2, 8), Q).as_text()
    assert "HIGHEST" in text
    assert "DEFAULT" not in text
