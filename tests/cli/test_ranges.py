"""The notice of data outside the calibrated range."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from tests.models import mlp, weight

PIXELS = np.random.default_rng(0).uniform(0, 1, (32, 16)).astype(np.float32)
FIRST = weight(3, 16, 16)
STATIC_IN_BLOCKS = {"default": {"weights": {"dtype": "int4", "block_size": 8}}}


def recurrent(x):
    def step(state, row):
        return jnp.tanh(row @ FIRST[:4] + state @ FIRST), None

    return jax.lax.scan(step, jnp.zeros_like(x), x.reshape(-1, 4, 4).swapaxes(0, 1))[0]


def stacked(x):
    return jax.lax.scan(lambda x, w: (x @ w, None), x, np.stack([FIRST / 9, FIRST.T]))[0]


def notices(command, line):
    status, out, err = command(f"{line} --json")
    assert status == 0, err
    found = json.loads(out)["out_of_range"]
    assert err.count("lie outside the range") == len(found)
    return found


@pytest.mark.sampled(thorough=3)
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model", "recipe", "is_later"),
    [
        (mlp, "w8a8", False),
        (lambda x: mlp(jnp.log1p(x) - 0.3), "w8a8", True),
        (
            lambda x: mlp(jax.nn.relu(x @ FIRST)),
            {"rules": [{"match": ":first", "skip": True}]},
            True,
        ),
        (mlp, STATIC_IN_BLOCKS, False),
        (mlp, {"default": {"activations": {"dtype": "fp8", "symmetric": True}}}, False),
        (recurrent, "w8a8", False),
        (stacked, "w8a8", False),
    ],
    ids=["plain", "float steps", "float layer", "mixed layer", "fp8", "recurrent", "stacked"],
)
def test_run_notices_pixels_of_another_scale(command, model, recipe, is_later):
    jqnn.save(jqnn.quantize_model(model, [PIXELS], recipe), "m.jqnn")
    np.save("x.npy", PIXELS[:20])
    assert notices(command, "run m.jqnn --data x.npy") == []
    np.save("x.npy", 255 * PIXELS[:20])
    (found,) = notices(command, "run m.jqnn --data x.npy")
    assert (found["input"], found["after_float_steps"]) == ("input 0", is_later)
    assert found["share"] > 0.9


def test_the_share_and_the_range(command):
    jqnn.save(jqnn.quantize_model(mlp, [PIXELS], "w8a8"), "m.jqnn")
    np.save("x.npy", np.float32(np.where(np.arange(20)[:, None] < 15, 3, PIXELS[:20])))
    (found,) = notices(command, "run m.jqnn --data x.npy")
    assert [found[key] for key in ("share", "low", "high")] == pytest.approx(
        [0.75, 0, PIXELS.max()]
    )
    np.save("x.npy", 1.5 * PIXELS)
    assert notices(command, "run m.jqnn --data x.npy") == []


@pytest.mark.sampled(quick=1)
@pytest.mark.parametrize(
    ("model", "recipe"),
    [(lambda x: mlp(jax.nn.relu(x)), "w8a8"), (mlp, "w8a8-dynamic")],
    ids=["relu", "dynamic"],
)
def test_values_that_lose_nothing_are_not_noticed(command, model, recipe):
    jqnn.save(jqnn.quantize_model(model, [PIXELS], recipe), "m.jqnn")
    np.save("x.npy", PIXELS - 0.9)
    assert notices(command, "run m.jqnn --data x.npy") == []


def test_a_narrow_input_beside_a_wide_one(command):
    wide, narrow = PIXELS[:, :12], PIXELS[:, 12:]
    qmodel = jqnn.quantize_model(
        lambda a, b: mlp(jnp.concatenate([a, b], 1)), [(wide, narrow)], "w8a8"
    )
    jqnn.save(qmodel, "m.jqnn")
    np.savez("x.npz", user=wide, age=100 * narrow)
    assert [each["input"] for each in notices(command, "run m.jqnn --data x.npz")] == [
        "input 'age'"
    ]


@pytest.mark.thorough
def test_quantize_and_report_notice_it_in_the_held_out_examples(command):
    Path("net.py").write_text("from tests.models import mlp\nmake = lambda: mlp\n")
    np.save("x.npy", np.where(np.arange(32)[:, None] % 8, 255 * PIXELS, PIXELS))
    assert len(notices(command, "quantize net.py:make --data x.npy --out m.jqnn")) == 1
    assert len(notices(command, "report net.py:make m.jqnn --data x.npy")) == 1
