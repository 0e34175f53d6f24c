"""Products with a stack of weights: mixtures of experts, and weights for each head."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jqnn
from tests import experts
from tests.experts import EXPERTS, PARAMS, TOKENS, UNSEEN, WIDTH
from tests.models import normal

SLOW = pytest.mark.thorough


def sqnr(expected, found):
    return jqnn.compare(expected, found).sqnr_db


def quantized(model, preset="w8a8", x=TOKENS, params=PARAMS):
    recipe = jqnn.Recipe.load(preset).to_dict()
    rules = [rule for rule in recipe["rules"] if rule["match"] not in (":first", ":last")]
    recipe["rules"] = [*rules, {"match": "router", "skip": True}]
    return jqnn.quantize_model(model, [x], recipe, variables=params)


@pytest.mark.sampled(quick=1)
@pytest.mark.parametrize(
    "model",
    [experts.stacked, experts.gathered, experts.ragged, pytest.param(experts.mapped, marks=SLOW)],
)
def test_each_form_at_8_bits(model, tmp_path):
    qmodel = quantized(model)
    assert qmodel.nbytes < 0.3 * sum(w.nbytes for w in PARAMS.values())
    assert qmodel.summary().integer_share > 0.95
    found = qmodel(UNSEEN)
    assert sqnr(model(PARAMS, UNSEEN), found) > 30
    jqnn.save(qmodel, tmp_path / "model")
    np.testing.assert_array_equal(jqnn.load(tmp_path / "model")(UNSEEN), found)


@pytest.mark.sampled(quick=0, thorough=2)
@pytest.mark.parametrize(
    ("model", "preset", "least"),
    [
        (experts.stacked, "w4a8-dynamic", 15),
        (experts.gathered, "w4-accurate", 15),
        (experts.gathered, "fp8", 24),
        (experts.ragged, "w4a8", 15),
    ],
)
def test_other_presets_also_for_one_token(model, preset, least):
    qmodel = quantized(model, preset)
    found = qmodel(UNSEEN)
    assert sqnr(model(PARAMS, UNSEEN), found) > least
    assert sqnr(found[:1], qmodel(UNSEEN[:1])) > 40


@SLOW
def test_each_expert_is_rounded_for_its_own_rows():
    """The experts read inputs that vary along different directions."""
    mixing = normal(5, 2, 16, 16) * np.float32(0.6 ** np.arange(16))[None, :, None]
    x, unseen = np.einsum("sthd,hde->sthe", normal(6, 2, 512, 2, 16), mixing)
    w = normal(7, 2, 16, 16)

    def quality(rounding):
        settings = {"weights": {"bits": 3, "rounding": rounding}, "activations": {"mode": "float"}}
        qmodel = jqnn.quantize_model(
            lambda x: jnp.einsum("thd,hde->the", x, w), [x], {"default": settings}
        )
        return sqnr(np.einsum("thd,hde->the", unseen, w), qmodel(unseen))

    assert quality("gptq") > quality("nearest") + 5


@pytest.mark.thorough
def test_an_expert_that_calibration_never_meets_and_an_index_past_the_last():
    def model(w, x, chosen):
        return jnp.einsum("td,tdf->tf", x, w[chosen])

    seen, chosen = np.zeros(200, np.int32), np.arange(200, dtype=np.int32) % 5
    qmodel = jqnn.quantize_model(model, [(TOKENS, seen)], "w8a8", variables=PARAMS["up"])
    found, is_valid = np.asarray(qmodel(TOKENS, chosen)), chosen < experts.EXPERTS
    assert sqnr(model(PARAMS["up"], TOKENS, chosen)[is_valid], found[is_valid]) > 35
    assert np.isnan(found[~is_valid]).all()


def test_rows_past_the_last_group_are_zero():
    sizes = np.int32([70, 0, 90, 30])
    qmodel = jqnn.quantize_model(
        lambda w, x: lax.ragged_dot(x, w, sizes), [TOKENS], "w8", variables=PARAMS["up"]
    )
    expected = lax.ragged_dot(UNSEEN, PARAMS["up"], sizes)
    assert sqnr(expected, qmodel(UNSEEN)) > 40
    assert not qmodel(UNSEEN)[190:].any()


@SLOW
def test_experts_in_a_scan_report_each_step_and_have_a_gradient():
    params = jax.tree.map(lambda w: jnp.stack([w, w[::-1]]), PARAMS)

    def model(p, x):
        return lax.scan(lambda x, p: (x + experts.stacked(p, x), None), x, p)[0]

    qmodel = quantized(model, "w8a8-dynamic", params=params)
    assert qmodel.layers["down"].weight.shape == params["down"].shape
    rows = {row.name: row for row in jqnn.report(model, qmodel, [UNSEEN], variables=params).layers}
    assert 35 < rows["down@1"].sqnr_alone_db < 50
    slopes = (
        jax.grad(lambda x, f=f: f(x).sum())(UNSEEN) for f in (lambda x: model(params, x), qmodel)
    )
    assert sqnr(*slopes) > 20


@pytest.mark.sampled(quick=1, thorough=3)
@pytest.mark.parametrize("seed", range(12))
def test_any_arrangement_of_axes_keeps_the_function(seed):
    """`t` and `k` are the axes of the indices, and `e`, `d` and `f` those of the stack."""
    random, sizes = (
        np.random.default_rng(seed),
        {"t": 5, "k": seed % 3 + 1, "e": 4, "d": 6, "f": 7, "s": 2},
    )

    def some(always, maybe=""):
        return "".join(random.permutation([*always, *(a for a in maybe if random.random() < 0.5)]))

    stack, is_gathered = some("edf"), seed % 4 > 0
    own = stack.replace("e", "tk") if is_gathered else stack
    given = some("td", "ks" if is_gathered else "es")
    result = some(
        "f" + "".join(a for a in sorted({*own} ^ {*given}) if a != "f"),
        sorted({*own} & {*given} - {"d"}),
    )
    w, x = (normal(seed, *map(sizes.get, axes)) for axes in (stack, given))
    chosen = random.integers(0, 4, (5, sizes["k"]), np.int32)

    def model(x, chosen):
        picked = jnp.take(w, chosen, stack.index("e")) if is_gathered else w
        operands = [(given, x), (own, picked)][:: 1 if seed % 2 else -1]
        return jnp.einsum(
            f"{operands[0][0]},{operands[1][0]}->{result}", operands[0][1], operands[1][1]
        )

    shapes = tuple(", ".join(map(str, each.shape)) for each in (x, chosen))
    qmodel = jqnn.quantize_model(model, [(x, chosen)], {"default": {"skip": True}}, shapes=shapes)
    assert len(qmodel.layers) == 1
    np.testing.assert_allclose(qmodel(x, chosen), model(x, chosen), atol=1e-5)


def each(x, w):
    return jnp.einsum("td,tkdf->tkf", x, w)


PICKED = {
    "split": lambda p, x, i: jnp.multiply(*(each(x, w) for w in jnp.split(p["up"][i], 2, -1))),
    "sliced": lambda p, x, i: each(x, p["up"][i][..., 8::2] / 8),
    "halves": lambda p, x, i: each(x, p["up"][i][..., :48]) * each(x, p["up"][i][..., 48:]),
    "one choice": lambda p, x, i: jnp.einsum("td,tdf->tf", x, 3 * p["up"][i][:, 1]),
    "two indices": lambda p, x, i: each(x, p["up"].reshape(2, 2, WIDTH, -1)[i // 2, i % 2]),
    "in a loop": lambda p, x, i: lax.fori_loop(
        0,
        2,
        lambda at, h: each(h, p["up"][..., :WIDTH].reshape(2, 2, WIDTH, -1)[at, i % 2])[:, 0],
        x,
    ),
    "a bias": lambda p, x, i: each(x, p["up"][i]) + 50 * p["up"][:, 0][i],
}


@pytest.mark.sampled(quick=0, thorough=2)
@pytest.mark.parametrize("name", PICKED)
def test_what_is_done_to_gathered_weights_leaves_them_experts(name):
    def model(p, x):
        return PICKED[name](p, x, lax.top_k(x[:, :EXPERTS], 2)[1])

    qmodel = jqnn.quantize_model(model, [TOKENS], "w8a8-dynamic", variables=PARAMS)
    assert {layer.op for layer in qmodel.layers.values()} == {"experts"}
    assert qmodel.summary().integer_share == 1
    assert sqnr(model(PARAMS, UNSEEN), qmodel(UNSEEN)) > 35


def gated_first(p, x):
    gates, chosen = lax.top_k(jax.nn.softmax(x[:, :EXPERTS]), 2)
    return jax.nn.softmax(each(x, p["up"][chosen] * gates[..., None, None]))


def gathered_for_each_head(p, x):
    weights = p["up"].reshape(EXPERTS, 2, WIDTH // 2, -1)[x[:, :EXPERTS].argmax(-1)]
    return jnp.einsum("thd,thdf->thf", x.reshape(-1, 2, WIDTH // 2), weights)


def picked_kernel(p, x):
    kernel = p["up"].reshape(EXPERTS, 2, WIDTH // 2, -1)[x[0, :EXPERTS].argmax()]
    x, layout = x.reshape(-1, 2, WIDTH // 2), ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x, kernel, (1,), "SAME", dimension_numbers=layout)


@SLOW
@pytest.mark.parametrize("model", [gated_first, gathered_for_each_head, picked_kernel])
def test_a_stack_that_is_no_layer_of_experts_is_a_table_and_says_so(model):
    with pytest.warns(UserWarning, match="'up' are quantized, but their product runs in floats"):
        qmodel = jqnn.quantize_model(model, [TOKENS], "w8", variables=PARAMS)
    assert qmodel.nbytes < 0.3 * PARAMS["up"].nbytes
    assert sqnr(model(PARAMS, UNSEEN), qmodel(UNSEEN)) > 35


@SLOW
def test_ragged_weights_in_another_layout():
    def model(w, x):
        numbers = lax.RaggedDotDimensionNumbers((((1,), (2,)), ((), ())), [0], [0])
        return lax.ragged_dot_general(x, w, jnp.array([50, 0, 70, 80], "int32"), numbers)

    w = PARAMS["up"].swapaxes(1, 2)
    qmodel = jqnn.quantize_model(model, [TOKENS], "w8a8-dynamic", variables=w, shapes="200, 64")
    assert qmodel.summary().integer_share == 1
    assert sqnr(model(w, UNSEEN), qmodel(UNSEEN)) > 35


@SLOW
def test_part_of_a_table_before_a_gate():
    def model(p, x):
        return (x + p["places"][None, : x.shape[1], :WIDTH]) * jax.nn.sigmoid(x @ p["gate"])

    p = {"places": jnp.asarray(normal(0, 512, 2 * WIDTH)), "gate": normal(1, WIDTH, WIDTH) / 8}
    x, sizes = TOKENS.reshape(4, 50, WIDTH), {"shapes": "b, t, 64", "constraints": ["t <= 512"]}
    qmodel = jqnn.quantize_model(model, [x], "w8", variables=p, **sizes)
    assert set(qmodel.layers) == set(p)
    assert sqnr(model(p, x[:, :9]), qmodel(x[:, :9])) > 35
