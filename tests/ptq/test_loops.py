"""Layers inside loops and branches."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jqnn
from tests import transformers as lm
from tests.models import unchecked

SLOW = pytest.mark.thorough
RANDOM = np.random.default_rng(0)
STACK = (RANDOM.normal(size=(2, 3, 16, 16)) / 4).astype(np.float32)
X, UNSEEN = RANDOM.normal(size=(2, 64, 16)).astype(np.float32)


def sqnr(expected, found):
    return jqnn.compare(expected, found).sqnr_db


def float_bytes(qmodel):
    return sum(x.nbytes for x in jax.tree.leaves(qmodel) if jnp.issubdtype(x.dtype, jnp.floating))


@pytest.mark.thorough
def test_stacked_blocks_stay_one_scan_with_scales_for_each(tmp_path):
    params, batches = lm.weights(), [lm.tokens(8, 16), lm.tokens(8, 9)]
    qmodel = jqnn.quantize_model(lm.scanned, batches, "w8a8", variables=params)
    assert list(qmodel.layers) == ["blocks/qkv", "blocks/up", "blocks/down", "table"]
    weight = qmodel.layers["blocks/up"].weight
    assert min(map(sqnr, params["blocks"]["up"], jqnn.dequantize(weight))) > 40
    assert float_bytes(qmodel) < 0.1 * sum(x.nbytes for x in jax.tree.leaves(params))

    unseen = lm.tokens(2, 21, seed=2)
    assert str(jax.make_jaxpr(qmodel)(unseen)).count("scan[") == 1
    assert sqnr(lm.scanned(params, unseen), qmodel(unseen)) > 25
    summary = qmodel.summary()
    assert summary.layers[1].multiply_adds == 9 * params["blocks"]["up"].size
    assert {op.reason for op in summary.float_ops if op.op == "dot"} == {
        "neither operand is a weight, and the recipe does not ask for products"
    }
    jqnn.save(qmodel, tmp_path / "model")
    np.testing.assert_array_equal(jqnn.load(tmp_path / "model")(unseen), qmodel(unseen))


@pytest.mark.exhaustive
@pytest.mark.parametrize("preset", ["w8a8-dynamic", "w4", "w4-accurate"])
def test_a_scan_is_as_accurate_as_its_unrolled_twin(preset):
    params, unseen = lm.weights(), lm.tokens(8, 16, seed=2)
    scanned, unrolled = (
        jqnn.quantize_model(model, [lm.tokens(32, 16)], preset, variables=params)
        for model in (lm.scanned, lm.unrolled)
    )
    expected = lm.scanned(params, unseen)
    qualities = sqnr(expected, scanned(unseen)), sqnr(expected, unrolled(unseen))
    assert min(qualities) > 10
    assert abs(qualities[0] - qualities[1]) < 1.5


@pytest.mark.exhaustive
def test_bfloat16_weights_and_casts_inside_a_scan():
    params = lm.weights()

    def model(p, tokens):
        def block(x, w):
            return lm.block(x, jax.tree.map(lambda w: w.astype(jnp.bfloat16), w))

        table = p["table"].astype(jnp.bfloat16)
        return jax.lax.scan(block, table[tokens], p["blocks"])[0] @ table.T

    qmodel = jqnn.quantize_model(model, [lm.tokens(8, 16)], "w8a8-dynamic", variables=params)
    unseen = lm.tokens(2, 16, seed=2)
    assert qmodel(unseen).dtype == jnp.bfloat16
    assert len(qmodel.layers) == 4
    assert sqnr(lm.scanned(params, unseen) > 0, qmodel(unseen) > 0) > 12


def layer(x, w):
    return jnp.tanh(x @ w), None


def nested(w, x):
    return jax.lax.scan(lambda x, w: jax.lax.scan(layer, x, w, reverse=True), x, w)[0]


def recurrent(w, x):
    def step(h, row):
        return jnp.tanh(h @ w[0, 0] + row @ w[0, 1]), h

    return jax.lax.scan(step, jnp.zeros(16, x.dtype), x)[1]


def repeated_stack(w, x):
    stack = w[0]
    return jax.lax.fori_loop(0, 2, lambda _, x: jax.lax.scan(layer, x, stack)[0], x)


def while_loop(w, x):
    def step(state):
        return state[0] + 1, layer(state[1], w[0, 0])[0]

    return jax.lax.while_loop(
        lambda state: state[0] < 2 + (x[0, 0] > 99).astype(int), step, (0, x)
    )[1]


@pytest.mark.sampled(thorough=2)
@pytest.mark.thorough
@pytest.mark.parametrize(
    "model",
    [nested, recurrent, *(pytest.param(m, marks=SLOW) for m in (repeated_stack, while_loop))],
)
def test_other_loops(model, tmp_path):
    qmodel = jqnn.quantize_model(model, [X], "w8a8", variables=STACK)
    assert qmodel.summary().integer_share == 1
    assert float_bytes(qmodel) < STACK[0, 0].nbytes
    assert sqnr(model(STACK, UNSEEN), qmodel(UNSEEN)) > 22
    jqnn.save(qmodel, tmp_path / "model")
    np.testing.assert_array_equal(jqnn.load(tmp_path / "model")(UNSEEN), qmodel(UNSEEN))


def test_a_branch_that_calibration_never_takes_is_named_and_still_right():
    def model(p, x):
        return jax.lax.cond(x.max() < 50, lambda: x @ p["usual"], lambda: x @ p["rare"])

    params = {"usual": STACK[0, 0], "rare": STACK[0, 1]}
    with pytest.warns(UserWarning, match="no calibration sample reaches layer 'rare'"):
        qmodel = jqnn.quantize_model(model, [X], "w8a8", variables=params)
    for x in (X, 100 * X):
        assert sqnr(model(params, x), qmodel(x)) > 32


def by_counter(w, x):
    return jax.lax.fori_loop(0, 3, lambda i, x: layer(x, w[2 - i] * (1 + w[i, :1]))[0], x)


def each_many_times(w, x):
    return jax.lax.fori_loop(0, 7, lambda i, x: x + layer(x, w[i % 3])[0], x)


def in_a_while_loop(w, x):
    def step(state):
        return state[0] + 1, layer(state[1], w[state[0]])[0]

    return jax.lax.while_loop(lambda state: state[0] < 3, step, (0, x))[1]


def in_a_branch(w, x):
    def step(x, w):
        return jax.lax.cond(x.sum() < 1e9, lambda: layer(x, w)[0], lambda: x), None

    return jax.lax.scan(step, x, w)[0]


@pytest.mark.sampled(quick=2)
@pytest.mark.parametrize("model", [by_counter, each_many_times, in_a_while_loop, in_a_branch])
def test_weights_that_a_loop_picks_are_held_once_as_codes(model):
    stack = jnp.asarray(STACK[0])
    qmodel = jqnn.quantize_model(model, [X], "w8", variables=stack)
    assert qmodel.nbytes < 0.35 * stack.nbytes
    assert sqnr(model(stack, UNSEEN), qmodel(UNSEEN)) > 30


def stacked(p, x):
    return jax.lax.scan(layer, x, p["stack"])[0]


def with_rule(**rule):
    return jqnn.quantize_model(stacked, [X], {"rules": [rule]}, variables={"stack": STACK[0]})


def test_a_rule_addresses_one_step_and_the_report_shows_it():
    qmodel = with_rule(match="stack@1", weights={"bits": 3})
    assert abs(qmodel.layers["stack"].weight.values).max((1, 2)).tolist() == [127, 3, 127]
    rows = jqnn.report(stacked, qmodel, [X], variables={"stack": STACK[0]}).layers
    assert (rows[0].name, rows[0].index, rows[0].weight_bits) == ("stack@1", 1, 3)
    assert rows[0].sqnr_alone_db < 20 < 35 < rows[1].sqnr_alone_db
    steps = qmodel.intermediates(X)["stack"]
    assert sqnr(X @ STACK[0, 0], steps[0]) > 35
    np.testing.assert_allclose(np.tanh(steps[2]), qmodel(X), atol=1e-6)


@pytest.mark.thorough
def test_steps_of_other_types_unroll_their_scan():
    qmodel = with_rule(match="stack@1", skip=True)
    dtypes = {name: str(each.weight.dtype) for name, each in qmodel.layers.items()}
    assert dtypes == {"stack@0": "int8", "stack@1": "float32", "stack@2": "int8"}
    found = jqnn.report(stacked, qmodel, [X], variables={"stack": STACK[0]})
    assert found.layers[-1].name == "stack@1"
    assert found.sqnr_db > 30
    with pytest.raises(ValueError, match="match='stack@3' fits no layer"):
        with_rule(match="stack@3", skip=True)


@SLOW
def test_one_step_of_nested_scans():
    recipe = {"rules": [{"match": "*@1@0", "weights": {"dtype": "int4"}}]}
    qmodel = jqnn.quantize_model(
        lambda p, x: nested(p["w"], x), [X], recipe, variables={"w": STACK}
    )
    assert [name for name, x in qmodel.layers.items() if x.weight.dtype == "int4"] == ["w@1@0"]
    assert sqnr(STACK[1, 0], jqnn.dequantize(qmodel.layers["w@1@0"].weight)) > 15
    assert sqnr(nested(STACK, X), qmodel(X)) > 12


def test_a_skipped_stack_stays_float():
    recipe, params = {"rules": [{"match": "stack", "skip": True}]}, {"stack": STACK[0]}
    qmodel = jqnn.quantize_model(stacked, [X], recipe, variables=params)
    np.testing.assert_array_equal(qmodel.layers["stack"].weight, STACK[0])
    assert sqnr(stacked(params, X), qmodel(X)) > 100


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        return x + linen.DenseGeneral(16, (-2, -1))(linen.DenseGeneral((2, 8))(x)), None


class LinenStack(linen.Module):
    @linen.compact
    def __call__(self, x):
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        return linen.scan(linen.remat(LinenBlock), **axes, length=3)(name="blocks")(x, None)[0]


class NnxStack(nnx.Module):
    def __init__(self):
        self.blocks = nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))(
            jax.random.split(jax.random.key(0), 3)
        )

    def __call__(self, x):
        run = nnx.scan(lambda x, block: x + block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return run(x, self.blocks)


@pytest.mark.thorough
def test_linen_scan():
    variables = LinenStack().init(jax.random.key(0), X)
    qmodel = jqnn.quantize_model(LinenStack(), [X], "w8", variables=variables)
    assert {name: layer.weight.shape for name, layer in qmodel.layers.items()} == {
        "blocks/DenseGeneral_1": (3, 16, 16),
        "blocks/DenseGeneral_0": (3, 16, 16),
    }
    assert sqnr(LinenStack().apply(variables, X), qmodel(X)) > 35


@pytest.mark.thorough
def test_nnx_scan():
    qmodel = jqnn.quantize_model(NnxStack(), [X], "w8")
    assert qmodel.layers["blocks"].weight.shape == (3, 16, 16)
    assert sqnr(NnxStack()(X), qmodel(X)) > 35


@SLOW
def test_sensitivity_shows_each_step():
    params = {"stack": STACK[0] * np.float32([1, 1, 4])[:, None, None]}
    found = jqnn.sensitivity(stacked, [X], "w8", variables=params)
    assert sorted(found.over["layer"]) == ["stack@0", "stack@1", "stack@2"]
    qmodel = jqnn.quantize_model(stacked, [X], found.recipes[0, 0], variables=params)
    assert np.sort(qmodel.layers["stack"].weight.qparams.bits.max((1, 2))).tolist() == [4, 8, 8]
    assert found.sqnr_db[0, 0] == pytest.approx(sqnr(stacked(params, X), qmodel(X)), abs=1)


def test_the_batch_of_a_stacked_cache_stays_open():
    def model(stack, x, caches):
        def step(x, own):
            y = jnp.tanh(x @ own[0]) + own[1]
            return y, y

        return jax.lax.scan(step, x, (stack, caches))

    caches = np.stack([UNSEEN] * 3)
    qmodel = jqnn.quantize_model(model, [(X, caches)], "w8", variables=STACK[0])
    assert sqnr(model(STACK[0], X[:2], caches[:, :2]), qmodel(X[:2], caches[:, :2])) > 35


@pytest.mark.parametrize("preset", ["w4", pytest.param("w8a8", marks=SLOW)])
def test_a_function_that_generates_holds_each_weight_once(preset):
    params = {"table": STACK[1].reshape(48, 16), "stack": STACK[0]}

    def following(p, tokens):
        return jax.lax.scan(layer, p["table"][tokens], p["stack"])[0] @ p["table"].T

    def generate(p, tokens):
        def step(logits, _):
            return following(p, logits.argmax(-1)), None

        return jax.lax.scan(step, following(p, tokens), length=2)[0]

    # One other token changes all the logits that follow, so they may be far from float.
    qmodel = jqnn.quantize_model(generate, [np.arange(48)], unchecked(preset), variables=params)
    codes = [x for x in jax.tree.leaves(qmodel) if x.size >= STACK[0].size // 2]
    assert sorted(x.nbytes for x in codes) == [384 if preset == "w4" else 768, 768]


def test_in_a_scan_over_constant_times_the_kernel_is_the_weight():
    def model(p, x):
        def step(x, time):
            return x + (jnp.sin(time * jnp.arange(16.0)) @ p["time"])[None], None

        return jax.lax.scan(step, x, np.float32([0.1, 0.5, 0.9]))[0]

    qmodel = jqnn.quantize_model(model, [X], "w8", variables={"time": STACK[0, 0]})
    assert {name: each.weight.shape for name, each in qmodel.layers.items()} == {"time": (16, 16)}
