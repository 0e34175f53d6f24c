"""A model gives float's result at each size, or refuses that size."""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from flax import linen as nn
from jax import export

import jqnn
from jqnn.frontend.models import traceable
from jqnn.frontend.shapes import Tracer
from tests.models import normal, weight

A, B = weight(0, 16, 32), weight(1, 32, 4)
X = normal(2, 101, 16)


def mlp(x):
    return jax.nn.relu(x @ A) @ B


def centred(x):
    return mlp(x) if x.shape[0] == 1 else mlp(x) - mlp(x).mean(0, keepdims=True)


class Settings:
    def __init__(self):
        self.gains = {2: -1, 7: 3}
        self.by_mode = {"test": {"gains": {7: 3}}}


SETTINGS = Settings()


def refused_sizes(model, qmodel, inputs):
    refused = []
    for size, x in inputs.items():
        try:
            found = qmodel(x)
        except ValueError as error:
            assert "another branch" in str(error)  # noqa: PT017
            refused.append(size)
        else:
            assert jqnn.compare(model(x), found).sqnr_db > 25, size
    return refused


@pytest.mark.thorough
def test_a_branch_for_one_row():
    qmodel = jqnn.quantize_model(centred, [X[:64]], "w8a8")
    assert refused_sizes(centred, qmodel, {n: X[:n] for n in (1, 2, 64)}) == [1]
    assert qmodel.summary().integer_share == 1


@pytest.mark.sampled(quick=2)
@pytest.mark.parametrize(
    ("gain", "refused"),
    [
        (lambda n: 1 if n != 7 else 1.1, [7]),
        (lambda n: -1 if n in (2, 100) else 1, [2, 100]),
        (lambda n: -1 if n in {1, 7} else 1, [1, 7]),
        (lambda n: SETTINGS.gains.get(n, 1), [2, 7]),
        (lambda n, mode="test": SETTINGS.by_mode[mode]["gains"].get(n, 1), [7]),
        (lambda n: 1 if n % 2 else -1, [2, 100]),
        (lambda n: -1 if n % 2 == 0 and n > 50 else 1, [2, 100]),
        (lambda n: 1 if n - 1 else -1, [1]),
        (lambda n: -1 if n % 50 == 0 else 1, [100]),
        (lambda n: -1 if (n, 16) == (2.0, 16) else 1, [2]),
    ],
)
def test_ways_to_test_a_size(gain, refused):
    def model(x):
        return mlp(x) * jax.jit(lambda x: gain(x.shape[0]) * 1.0)(x)

    qmodel = jqnn.quantize_model(model, [X], "w8a8")
    assert refused_sizes(model, qmodel, {n: X[:n] for n in (1, 2, 7, 100)}) == refused


@pytest.mark.parametrize(
    "is_special",
    [
        lambda batch, height, width: height == width and batch == 3,
        lambda *sizes: sizes[1:] == (2, 2),
        lambda *sizes: not any(size - 2 for size in sizes[1:]),
    ],
)
def test_sizes_that_matter_only_together(is_special):
    def model(x):
        return mlp(x) * (-1 if is_special(*x.shape[:3]) else 1)

    qmodel = jqnn.quantize_model(model, [normal(0, 8, 4, 5, 16)], "w8a8", shapes="b, h, w, 16")
    inputs = {shape: normal(1, *shape, 16) for shape in [(3, 2, 2), (3, 3, 4)]}
    assert refused_sizes(model, qmodel, inputs) == [(3, 2, 2)]


@pytest.mark.parametrize("has_past", [lambda t: t > 0, bool])
def test_a_branch_for_nothing(has_past):
    def model(x, past):
        return mlp(x + past.sum(1) + 1 if has_past(past.shape[1]) else x)

    qmodel = jqnn.quantize_model(
        model, [(X, normal(0, 101, 3, 16))], "w8a8", shapes=("b, 16", "b, t, 16")
    )
    with pytest.raises(ValueError, match="needs t != 0"):
        qmodel(X, np.zeros((101, 0, 16), "float32"))


@pytest.mark.thorough
def test_flax_layers_refuse_nothing():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.MultiHeadDotProductAttention(2)(nn.Conv(8, (3,), (2,))(x))
            return nn.RNN(nn.GRUCell(4))(nn.GroupNorm(2)(x))

    x = normal(0, 4, 6, 16)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        variables = Net().init(jax.random.key(0), x)
        traced = Tracer(traceable(Net(), variables), "b, 2*t, 16", ()).for_batch(0, (x,))
    assert traced.signature.constraints == ()


@pytest.mark.thorough
def test_branches_that_change_nothing_refuse_nothing():
    def model(x):
        length = x.shape[1]
        if extra := -length % 4:
            x = jnp.pad(x, ((0, 0), (0, extra), (0, 0)))
        y = mlp(x)[:, :length]
        return y if length == 1 else jnp.cumsum(y, 1)

    qmodel = jqnn.quantize_model(model, [normal(0, 16, 8, 16)], "w8a8", shapes="b, t, 16")
    assert refused_sizes(model, qmodel, {t: normal(1, 8, t, 16) for t in (1, 4, 5)}) == []


def masked_mean(x, mask):
    y = mlp(x) if x.shape[1] == 1 else mlp(x) * mask[..., None]
    return y.mean(1)


def idle_clip(x, _):
    return mlp(x if x.shape[1] == 1 else jnp.clip(x, -50, 50))


def shifted(x, past):
    return mlp(x if x.shape[1] == 1 else x + past.astype("float32"))


@pytest.mark.parametrize(
    ("model", "idle", "spec"),
    [
        (masked_mean, np.ones((8, 5), "float32"), "b, t"),
        (idle_clip, np.int32(0), ""),
        (shifted, np.int32(0), ""),
    ],
)
def test_branches_that_agree_only_on_the_calibration_data(model, idle, spec):
    x = normal(0, 8, 5, 16)
    qmodel = jqnn.quantize_model(model, [(x, idle)], "w8a8", shapes=("b, t, 16", spec))
    with pytest.raises(ValueError, match="needs t != 1"):
        qmodel(x[:, :1], idle[:, :1] if spec else idle)


def padded_to(length):
    return lambda x: mlp(jnp.pad(x, ((0, 0), (0, length(x.shape[1])), (0, 0)))).mean(1)


def pyramid(x):
    for _ in range(3):
        x = jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, (2 - x.shape[2] % 2) % 2), (0, 0)))
        x = nn.max_pool(x, (2, 2), (2, 2), "SAME")
    return mlp(x).mean((1, 2))


def with_a_crop(x):
    y = jnp.repeat(nn.max_pool(x, (2,), (2,), "SAME"), 2, 1)
    return mlp(x + (y if y.shape == x.shape else y[:, : x.shape[1]]))


NAMES = dict.fromkeys(range(1000), "a class")


def with_a_memo(x):
    memo = {}
    gain = memo.setdefault(x.shape[1], 2.0)
    return mlp(x).mean(1) * gain * len(NAMES[0])


@pytest.mark.parametrize(
    ("model", "shapes", "constraints"),
    [
        (padded_to(lambda t: 600 - t), "b, t, 16", ["t <= 600"]),
        (padded_to(lambda t: -t % 320), "b, t, 16", []),
        (with_a_crop, "b, t, 16", []),
        (with_a_memo, "b, t, 16", []),
        pytest.param(pyramid, "b, h, w, 16", [], marks=pytest.mark.thorough),
    ],
)
def test_arithmetic_on_sizes_refuses_nothing(model, shapes, constraints):
    x = normal(0, 2, *(8,) * (shapes.count(",") - 1), 16)
    traced = Tracer(traceable(model, None), shapes, constraints).for_batch(0, (x,))
    assert list(map(str, traced.signature.constraints)) == constraints


@pytest.mark.thorough
def test_every_copy_of_the_model_refuses(tmp_path):
    qmodel = jqnn.quantize_model(centred, [X], "w8a8")
    jqnn.save(qmodel, tmp_path / "model.jqnn")
    session = onnxruntime.InferenceSession(jqnn.interop.to_onnx(qmodel, tmp_path / "m.onnx").path)
    for run in (
        jqnn.load(tmp_path / "model.jqnn"),
        jqnn.interop.to_stablehlo(qmodel, platforms=["cpu"]).call,
        lambda x: session.run(None, {"input": x})[0],
    ):
        np.testing.assert_allclose(run(X[:2]), qmodel(X[:2]), atol=1e-5)
        with pytest.raises(Exception, match="batch"):
            run(X[:1])
    assert jqnn.report(centred, qmodel, [X]).sqnr_db > 25


def test_symbolic_sizes_have_to_meet_the_constraints():
    qmodel = jqnn.quantize_model(centred, [X], "w8a8")

    def result(*constraints):
        shape = export.symbolic_shape("n, 16", constraints=constraints)
        return jax.eval_shape(qmodel, jax.ShapeDtypeStruct(shape, "float32"))

    assert str(result("n >= 2").shape) == "(n, 4)"
    with pytest.raises(ValueError, match="needs batch != 1"):
        result()


@pytest.mark.parametrize("constraint", ["t == b + 1", "u <= 3"])
def test_a_constraint_on_a_size_that_no_shape_keeps(constraint):
    with pytest.raises(ValueError, match=f"no shape is left with '{constraint[0]}'"):
        jqnn.quantize_model(
            mlp, [normal(0, 4, 5, 16)], "w8a8", shapes="b, t, 16", constraints=[constraint]
        )


def test_jax_still_shows_its_comparisons():
    """The canary: JAX does not promise that these are calls of Python functions."""
    from jqnn.graph.jaxpr.comparisons import watching

    (n,), before = export.symbolic_shape("n"), sys.gettrace()
    with watching(n) as found:
        answers = [n == 3, n != 4, n > 0, bool(n % 2), n in {5, 6}, n + 1 == 0]
    assert answers == [False, True, True, True, False, False]
    assert set(found) >= {("n", k) for k in "03456"} | {("mod(n, 2)", "0")}
    assert sys.gettrace() is before


def test_sizes_are_fixed_if_the_code_cannot_be_watched():
    def model(x):
        sys.settrace(None)
        return centred(x)

    before = sys.gettrace()
    try:
        with pytest.warns(UserWarning, match=r"takes only float32\[101, 16\].*could not watch"):
            jqnn.quantize_model(model, [X], "w8a8")
    finally:
        sys.settrace(before)


def causal(x):
    q, k, v = (x @ weight(seed, 16, 16) for seed in range(3))
    is_seen = jnp.tril(jnp.ones((1, x.shape[1], x.shape[1]), bool))
    return jax.nn.softmax(jnp.where(is_seen, q @ k.mT / 4, -jnp.inf)) @ v @ A


def with_computed_positions(x):
    angles = jnp.arange(x.shape[1], dtype="float32")[None, :, None] * np.float32([[A[0, :16]]])
    return mlp(x + jnp.sin(angles) @ A[:, :16]) / x.shape[1]


@pytest.mark.thorough
@pytest.mark.parametrize(("model", "container"), [(causal, iter), (with_computed_positions, list)])
def test_a_length_that_varies_stays_open(model, container):
    with warnings.catch_warnings(action="error"):
        batches = [normal(0, 8, 11, 16), normal(1, 8, 7, 16)]
        qmodel = jqnn.quantize_model(model, container(batches), "w8a8")
    x = batches[0][:3, :9]
    assert jqnn.compare(model(x), qmodel(x)).sqnr_db > 28
