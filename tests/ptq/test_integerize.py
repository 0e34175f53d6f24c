import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import export, lax

import jqnn
from jqnn import QParams, QTensor, dequantize, fake_quantize, integerize, ops, quantize
from jqnn.testing import assert_equal, assert_runs_on_integers, assert_within_steps
from tests.models import normal, weight
from tests.reference import random_qtensor

OUT, HIDDEN = QParams(0.11, 3), QParams(0.04, -5)
IDS = np.array([3, 0, 9])


def rewritten(fn, *args, **options):
    """The results of `fn` and of its integer form, once that is known to be one."""
    on_integers = integerize(fn, strict=True, **options)
    assert_runs_on_integers(on_integers, *args)
    return jax.jit(lambda *args: (fn(*args), on_integers(*args)))(*args)


def fake_weight(w, axis=-1):
    return fake_quantize(w, jqnn.choose_qparams(w, symmetric=True, axis=axis))


def top_k_cases():
    for k, axis, largest, own in itertools.product((0, 1, 5), (0, 1), (True, False), (True, False)):
        marks = () if (k, axis) == (5, 0) else pytest.mark.thorough
        yield pytest.param(k, axis, largest, own, marks=marks)


@pytest.mark.sampled(thorough=5)
@pytest.mark.parametrize(("k", "axis", "largest", "own"), list(top_k_cases()))
def test_top_k_runs_on_codes(rng, k, axis, largest, own):
    def best(codes):
        x = dequantize(QTensor(codes, QParams(2.0)))
        if own:
            values, indices = ops.top_k(x, k, axis=axis, largest=largest)
        else:
            values, indices = lax.top_k(x if largest else -x, k, axis=axis)
            values = values if largest else -values
        return quantize(values, QParams(2.0)), indices

    codes = rng.integers(-128, 128, (20, 100), np.int8)
    assert_equal(*rewritten(best, codes))
    text = str(jax.make_jaxpr(integerize(best))(codes))
    assert "quantize" in str(jax.make_jaxpr(best)(codes))
    assert not any(word in text for word in ("quantize", " mul ", " div "))


MOVES = {
    "rearranging": lambda x: jnp.flip(x.T.reshape(3, 8)[1:, ::2], 1)[None],
    "splitting": lambda x: jnp.tile(jnp.split(x, 2, 1)[1], (2, 1)),
    "padding": lambda x: jnp.pad(jnp.pad(x, ((1, 0), (0, 0))), 1, constant_values=1.3),
    "joining": lambda x: jnp.concatenate([x, x[::-1], jnp.ones((1, 6))]),
    "updating": lambda x: lax.dynamic_update_slice(x, x[:1], (2, 0)).at[IDS[:2]].set(x[1:3]),
    "looking up": lambda x: jnp.take(x, IDS, 0),
    "gathering": lambda x: x[:, IDS[:2]],
    "maximum": lambda x: jax.nn.relu(x).max(0),
    "pooling": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2, 1), (2, 1), "VALID"),
    "sorting": lambda x: jnp.take_along_axis(jnp.sort(x, 0), jnp.argsort(x, descending=True), 1),
    "argmax": lambda x: x[:, x[0].argmax()],
    "choosing": lambda x: jnp.where(x > x[::-1], x, 0),
}


@pytest.mark.sampled(quick=5, thorough=6)
@pytest.mark.parametrize("axis", [None, pytest.param(1, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", MOVES)
def test_moves_give_identical_codes(rng, name, axis):
    q = random_qtensor(rng, (4, 6), np.uint8, axis)
    assert_equal(
        *rewritten(lambda q: quantize(MOVES[name](dequantize(q)), OUT), q, numerics="litert")
    )


def conv(x, w):
    return lax.conv_general_dilated(x, fake_weight(w, 0), (1,), "SAME")


COMPUTING = {
    "conv": lambda x: jax.nn.relu(conv(x, weight(0, 5, 4, 3)) + normal(1, 1, 5, 1))[..., ::2],
    "residual": lambda x: jax.nn.relu6(conv(x, weight(0, 4, 4, 3) / 4) + x),
    "dense": lambda x: jax.nn.gelu(x @ fake_weight(weight(0, 6, 3)) + normal(1, 1, 1, 3)),
    "attention": lambda x: jnp.einsum("bik,bjk->bij", x, x) / 20,
    "add": lambda x: jax.nn.leaky_relu(x + x[::-1], 0.2),
    "subtract": lambda x: x - x[:, :1],
    "multiply": lambda x: x * x[::-1],
    "gate": lambda x: x * jax.nn.sigmoid(x[::-1]) + x[:1],
    "activations": lambda x: jnp.tanh(jnp.minimum(x, 1)),
    "mean": lambda x: x.mean(1, keepdims=True),
    "sum": lambda x: x.sum(0),
    "pool": lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2, 1), (1, 2, 1), "VALID") / 2,
    "circular": lambda x: conv(jnp.pad(x, ((0, 0), (0, 0), (1, 1)), "wrap"), weight(0, 5, 4, 3)),
    "embeddings": lambda x: jnp.take(x, IDS[:2], 1) + x[:, :2],
    "relu of a mean": lambda x: jax.nn.relu(x.mean(1)),
    "picked weight": lambda x: x @ fake_weight(weight(0, 3, 6, 2))[x.argmax() % 3],
    "scanned": lambda x: lax.map(lambda row: fake_quantize(row, HIDDEN), x).mean(0),
    "softmax": lambda x: jax.nn.softmax(x, 1),
}


@pytest.mark.sampled(quick=2, thorough=6)
@pytest.mark.parametrize("name", COMPUTING)
def test_other_ops_are_within_a_step(rng, name):
    q = random_qtensor(rng, (2, 4, 6), scale=0.03)
    assert_within_steps(*rewritten(lambda q: quantize(COMPUTING[name](dequantize(q)), OUT), q))


@pytest.mark.parametrize("numerics", ["torch-fbgemm", "litert"])
def test_a_layer_gives_the_runtimes_integers(rng, numerics):
    x, w = (
        QTensor(rng.integers(-9, 9, (64, 8)), QParams(0.1)),
        QTensor(rng.integers(-9, 9, (8, 16)), QParams(0.3)),
    )
    bias, out = np.float32(rng.integers(-9, 9, 16) * 0.03), QParams(0.06)

    def layer(x, w, bias):
        return quantize(jax.nn.relu(dequantize(x) @ dequantize(w) + bias[None]), out)

    expected = ops.linear(x, w, bias, out_qparams=out, activation="relu", numerics=numerics)
    assert_equal(integerize(layer, numerics=numerics)(x, w, bias), expected)


def test_a_bias_finer_than_the_sums_is_not_rounded():
    def layer(x, w):
        return quantize(dequantize(x) @ dequantize(w) + jnp.array([[0.4]]), QParams(0.01))

    assert_within_steps(*rewritten(layer, *[QTensor([[0]], QParams(1.0))] * 2))


def layer(h, w):
    return fake_quantize(jnp.tanh(h @ w), HIDDEN)


STACK = weight(0, 3, 8, 8)
CONTROL = {
    "inside scan": lambda h: lax.scan(
        lambda h, w: (layer(fake_quantize(h, HIDDEN), fake_weight(w)), None), h, STACK
    )[0],
    "across scan": lambda h: lax.scan(
        lambda h, w: (layer(h, w),) * 2, fake_quantize(h, HIDDEN), fake_weight(STACK)
    )[1],
    "while": lambda h: lax.while_loop(
        lambda state: state[0] < 2,
        lambda state: (state[0] + 1, layer(state[1], fake_weight(STACK[0]))),
        (0, fake_quantize(h, HIDDEN)),
    )[1],
    "cond": lambda h: lax.cond(
        h[0, 0] > 0,
        lambda h: layer(h, fake_weight(STACK[0])),
        lambda h: h[::-1],
        fake_quantize(h, HIDDEN),
    ),
}


@pytest.mark.sampled(quick=1)
@pytest.mark.parametrize("name", CONTROL)
def test_loops_and_branches(name):
    x = abs(normal(0, 4, 8))
    assert_within_steps(*rewritten(lambda x: quantize(CONTROL[name](x), HIDDEN), x))


@pytest.mark.thorough
def test_it_composes_with_jax(both_widths):
    def model(x, w, scale):
        return layer(fake_quantize(x, QParams(scale)), fake_weight(w))

    x, w, scales = normal(0, 4, 8), STACK[0], np.float32([0.02, 0.05])
    fn = integerize(model, strict=True)
    expected = np.stack([fn(x, w, scale=jnp.asarray(scale)) for scale in scales])
    np.testing.assert_allclose(expected[0], model(x, w, scales[0]), atol=0.0401)
    closing = jax.vmap(lambda scale: integerize(lambda x: model(x, w, scale))(x))
    np.testing.assert_array_equal(jax.jit(closing)(scales), expected)
    specs = export.symbolic_args_specs((x, w, scales[0]), ("b, _", "...", ""))
    np.testing.assert_array_equal(
        export.export(jax.jit(fn))(*specs).call(x, w, scales[0]), expected[0]
    )
    gradients = [jax.jit(jax.grad(lambda w, f=f: f(x, w, scales[0]).sum()))(w) for f in (model, fn)]
    assert np.any(gradients[0])
    np.testing.assert_allclose(*gradients, rtol=1e-5)


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (lambda x: jnp.cumsum(x, 0), "cumsum would stay float"),
        (lambda x: x @ normal(0, 4, 4), "dot would stay float"),
        (lambda x: x.T @ x, "a must have the same parameters all along axis 1"),
        (lambda x: lax.map(jnp.linalg.norm, x), "reduce_sum"),
    ],
)
def test_what_cannot_be_converted_stays_right_or_raises(rng, middle, message):
    def fn(q):
        return quantize(middle(dequantize(q)), OUT)

    q = random_qtensor(rng, (4, 4), axis=0, scale=0.01)
    assert_equal(fn(q), integerize(fn)(q))
    with pytest.raises(ValueError, match=message):
        integerize(fn, strict=True)(q)


def test_a_window_of_padding_alone_is_still_the_lowest_code():
    def fn(q):
        return quantize(
            lax.reduce_window(dequantize(q), -jnp.inf, lax.max, (2,), (2,), [(2, 0)]), OUT
        )

    assert integerize(fn)(QTensor([1, 2], HIDDEN)).values[0] == -128


@pytest.mark.parametrize("numerics", ["torch-x86", "litert"])
def test_nan_keeps_its_code(numerics):
    fn = integerize(lambda q: quantize(jnp.sqrt(dequantize(q)), OUT), numerics=numerics)
    assert fn(QTensor([-9, -9], HIDDEN)).values.tolist() == [-128, -128]


def test_a_concrete_k_stays_concrete(rng):
    fn = integerize(lambda q, k: quantize(ops.top_k(dequantize(q), k)[0], OUT), strict=True)
    assert fn(random_qtensor(rng, (4, 6)), np.float32([2])).shape == (4, 2)


def test_a_change_to_a_module_is_not_lost_in_silence():
    fn, dropout = integerize(lambda module, x: module(x)), nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="the function changes its argument 0/rngs/count"):
        fn(dropout, STACK)


@pytest.mark.thorough
def test_a_scan_and_noise_of_symbolic_length():
    def fn(x):
        rows = lax.map(lambda row: layer(fake_quantize(row, HIDDEN), fake_weight(STACK[0])), x)
        return rows + jax.random.normal(jax.random.key(0), x.shape)

    x = normal(0, 5, 8)
    exported = export.export(jax.jit(integerize(fn)))(*export.symbolic_args_specs((x,), "b, _"))
    np.testing.assert_allclose(exported.call(x), fn(x), atol=0.0401)


def test_ties_that_a_narrow_float_makes_are_kept():
    def fn(q):
        return lax.top_k(dequantize(q, jnp.bfloat16), 1)[1]

    q = QTensor([1000, 1001], QParams(1.0, 0, "int16"))
    assert integerize(fn)(q).tolist() == fn(q).tolist() == [0]


def test_a_model_that_quantizes_by_itself_can_be_saved(tmp_path):
    def model(x):
        return ops.top_k(fake_quantize(x @ weight(0, 8, 8), HIDDEN), 2)

    x = normal(0, 16, 8)
    qmodel = jqnn.quantize_model(model, [x], "w8a8")
    jqnn.save(qmodel, tmp_path / "model.jqnn")
    assert jqnn.compare(qmodel(x), jqnn.load(tmp_path / "model.jqnn")(x)).match_ratio == 1
    np.testing.assert_allclose(qmodel(x)[0], model(x)[0], atol=0.0401)
