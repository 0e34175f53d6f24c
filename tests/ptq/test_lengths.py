"""Lengths that stay open without `shapes=`, and the bounds that the model's code needs."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax

import jqnn
from jqnn.model.chunks import can_split
from jqnn.model.qmodel import parts
from tests.models import normal, weight

thorough = pytest.mark.thorough
WORDS, POSITIONS, W = (
    jnp.asarray(normal(0, 50, 16)),
    jnp.asarray(normal(1, 24, 16)),
    weight(2, 16, 16),
)


def tokens(count, length):
    return np.random.default_rng(length).integers(0, 50, (count, length), "int32")


def sliced(ids):
    return (WORDS[ids] + POSITIONS[None, : ids.shape[1]]) @ W


def shifted(ids):
    return (WORDS[ids] + POSITIONS[None, 2 : ids.shape[1] + 2]) @ W


def windowed(ids):
    return (WORDS[ids] + lax.dynamic_slice(POSITIONS, (0, 0), (ids.shape[1], 16))[None]) @ W


def cut(ids):
    return (WORDS[ids] + lax.slice(POSITIONS, (0, 0), (ids.shape[1], 16))[None]) @ W


def checked(ids):
    if ids.shape[1] >= 20:
        raise ValueError("too long")
    return WORDS[ids] @ W


def assert_like(model, qmodel, *args):
    assert jqnn.compare(model(*args), qmodel(*args)).sqnr_db > 30


@pytest.mark.parametrize(
    ("model", "lengths", "most"),
    [
        (sliced, [8], 24),
        pytest.param(sliced, [24], 24, marks=thorough),
        pytest.param(sliced, [8, 6], 24, marks=thorough),
        pytest.param(shifted, [8], 22, marks=thorough),
        pytest.param(windowed, [8], 24, marks=thorough),
        pytest.param(cut, [8], 24, marks=thorough),
        pytest.param(checked, [8], 19, marks=thorough),
    ],
)
def test_the_bound_is_found(model, lengths, most):
    # As many examples as tokens, which must not tie the two sizes.
    qmodel = jqnn.quantize_model(model, [tokens(8, length) for length in lengths], "w8")
    assert_like(model, qmodel, tokens(3, most))
    with pytest.raises(ValueError, match="the model needs length"):
        qmodel(tokens(3, most + 1))


@thorough
def test_a_size_that_varies_gets_its_bound_too():
    def model(x):
        return (x + POSITIONS[None, : x.shape[1]]) @ W

    qmodel = jqnn.quantize_model(model, [normal(0, 4, 8, 16), normal(1, 4, 6, 16)], "w8")
    assert_like(model, qmodel, normal(2, 1, 24, 16))
    with pytest.raises(ValueError, match="<= 24"):
        qmodel(normal(2, 1, 25, 16))


@thorough
def test_a_branch_keeps_to_the_side_of_the_data():
    def model(ids):
        return WORDS[ids] @ (W if ids.shape[1] > 4 else -W)

    qmodel = jqnn.quantize_model(model, [tokens(4, 8)], "w8")
    assert_like(model, qmodel, tokens(2, 5))
    with pytest.raises(ValueError, match="needs length >= 5"):
        qmodel(tokens(2, 4))


@thorough
def test_a_batch_past_the_bound_gets_the_models_own_error():
    with pytest.raises(ValueError, match=r"fails on batch 1.*too long"):
        jqnn.quantize_model(checked, [tokens(4, 8), tokens(4, 20)], "w8")


@thorough
def test_masks_follow_their_tokens_and_a_target_has_its_own_length():
    def model(source, mask, target, causal, style):
        memory = (WORDS[source] * mask[..., None]).sum(1, keepdims=True)
        return (causal @ WORDS[target] + memory) @ W + style.sum(1)[:, None, None]

    def batch(n, m):
        causal = np.tril(np.ones((2, m, m), "float32"))
        return tokens(2, n), normal(0, 2, n), tokens(2, m), causal, normal(1, 2, 3)

    assert_like(model, jqnn.quantize_model(model, [batch(8, 8)], "w8"), *batch(11, 5))


@thorough
def test_features_that_are_as_many_as_the_tokens_stay_fixed():
    def model(ids, features):
        return WORDS[ids].sum(1) @ W + features @ W

    qmodel = jqnn.quantize_model(model, [(tokens(4, 16), normal(0, 4, 16))], "w8")
    assert_like(model, qmodel, tokens(2, 5), normal(1, 2, 16))


@thorough
@pytest.mark.parametrize(
    "model",
    [
        lambda ids: WORDS[ids].reshape(ids.shape[0], 32) @ weight(0, 32, 4),
        lambda ids: sum(WORDS[ids[:, at]] for at in range(ids.shape[1])) @ W,
    ],
)
def test_a_model_of_one_length_keeps_it_without_a_warning(model):
    qmodel = jqnn.quantize_model(model, [tokens(4, 2)], "w8")
    assert_like(model, qmodel, tokens(3, 2))
    with pytest.raises(ValueError, match=r"the model takes \(batch, 2\)"):
        qmodel(tokens(3, 3))


@thorough
def test_an_open_length_still_lets_a_batch_be_split():
    program, _ = parts(jqnn.quantize_model(sliced, [tokens(4, 8)], "w8a8"))
    assert program.signature.guessed
    assert can_split(program.graph, program.signature)


@thorough
def test_a_length_that_onnx_cannot_leave_open_is_fixed_in_the_file(tmp_path):
    def rnn(ids):
        def step(state, x):
            return jnp.tanh((state + x) @ W), None

        return lax.scan(step, jnp.zeros((ids.shape[0], 16)), sliced(ids).swapaxes(0, 1))[0]

    jqnn.save(jqnn.quantize_model(rnn, [tokens(4, 3)], "w8"), tmp_path / "m.jqnn")
    qmodel = jqnn.load(tmp_path / "m.jqnn")
    assert_like(rnn, qmodel, tokens(2, 5))
    with pytest.warns(
        UserWarning, match=r"takes only int32\[batch, 3\]. With an open length.*scan"
    ):
        export = jqnn.interop.to_onnx(qmodel, tmp_path / "m.onnx")
    (found,) = onnxruntime.InferenceSession(export.path).run(None, {"input": tokens(2, 3)})
    np.testing.assert_allclose(found, jax.jit(qmodel)(tokens(2, 3)), atol=1e-5)
    varied = jqnn.quantize_model(rnn, [tokens(4, 3), tokens(4, 4)], "w8")
    with pytest.raises(ValueError, match="to_onnx cannot write"):
        jqnn.interop.to_onnx(varied, tmp_path / "m.onnx")


@thorough
@pytest.mark.parametrize("diagonal", [0, 1])
@pytest.mark.parametrize(
    "corner",
    [
        lambda mask, t: mask[:, :t, :t],
        lambda mask, t: lax.slice(mask, (0, 0, 0), (1, t, t)),
        lambda mask, t: lax.dynamic_slice(mask, (0, 0, 0), (1, t, t)),
        lambda mask, t: lax.dynamic_slice(mask, (0, 1, 0), (1, t, t)),
    ],
    ids=["index", "slice", "window", "lower window"],
)
def test_a_causal_mask_for_all_positions_is_not_kept(corner, diagonal, request):
    def model(ids):
        mask = corner(jnp.tri(256, k=diagonal, dtype=bool)[None], ids.shape[1])
        return (jnp.where(mask[..., None], WORDS[ids][:, None], 0).sum(2)) @ W

    qmodel = jqnn.quantize_model(model, [tokens(4, 8)], "w8")
    assert_like(model, qmodel, tokens(2, 5))
    assert (qmodel.nbytes < 256**2) == (diagonal == 0 and "lower" not in request.node.name)


@thorough
def test_a_table_that_each_layer_makes_anew_is_kept_once():
    def model(w, ids):
        x = WORDS[ids]
        for _ in range(3):
            x = (x @ w) * jnp.asarray(np.cos(normal(0, 128, 16)))[None, : ids.shape[1]]
        return x

    qmodel = jqnn.quantize_model(model, [tokens(4, 8)], "w8", variables=W)
    assert_like(lambda ids: model(W, ids), qmodel, tokens(2, 5))
    assert 128 * 16 * 4 < qmodel.nbytes < 2 * 128 * 16 * 4
