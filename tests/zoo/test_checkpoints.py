"""GPTQ, AWQ, compressed-tensors and FP8 checkpoints keep their codes and their values."""

import copy
import json
import os
import random

import jax
import numpy as np
import pytest

import jqnn
from jqnn import zoo
from tests.test_fuzzing import VALUES, places
from tests.zoo import checkpoints, references
from tests.zoo.references import write

TIMES = int(os.environ.get("JQNN_FUZZ", "1"))
UP = "model.layers.0.mlp.up_proj"
run = jax.jit(lambda model, *x: model(*x))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.sampled(quick=2, thorough=6)
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("gptq", {"desc_act": True}),
        ("gptq", {"bits": 3, "desc_act": True, "group_size": 24}),
        ("compressed-tensors", {}),
        ("gptq", {"bits": 8, "group_size": -1}),
        ("awq", {}),
        ("gptq", {"bits": 2, "checkpoint_format": "gptq_v2"}),
        ("fp8", {"weight_block_size": [24, 48]}),
        ("fp8", {"by_row": True}),
        ("fp8", {"activation_scheme": "static"}),
    ],
    ids=str,
)
def test_weights_have_the_values_of_their_codes(tmp_path, method, options):
    config, tensors, reals = checkpoints.quantized(method, **options)
    model = zoo.load(write(tmp_path, config, tensors))
    kernel, expected = model.layers[0].mlp.up_proj.kernel[...], reals[f"{UP}.weight"].T
    np.testing.assert_array_equal(jqnn.dequantize(kernel), expected, strict=True)
    x = np.random.default_rng(0).normal(size=(3, 64)).astype("f")
    assert_close(x @ kernel, x @ expected)
    size = (tmp_path / "model.safetensors").stat().st_size
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(model)) < 1.1 * size


@pytest.mark.parametrize(
    ("method", "file", "settings"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_settings_may_have_a_file_of_their_own(tmp_path, method, file, settings):
    config, tensors, reals = checkpoints.quantized(method)
    write(tmp_path, config | {"quantization_config": None}, tensors)
    (tmp_path / file).write_text(json.dumps(settings))
    kernel = zoo.load(tmp_path).layers[0].mlp.up_proj.kernel[...]
    np.testing.assert_array_equal(jqnn.dequantize(kernel), reals[f"{UP}.weight"].T)


@pytest.mark.sampled(quick=0, thorough=2)
@pytest.mark.parametrize("case", ["bert", "gpt2", "qwen2", "vit"])
def test_each_family_runs_on_its_codes(tmp_path, case):
    config, tensors, reals = checkpoints.quantized("gptq", case, group_size=8, desc_act=True)
    model = zoo.load(write(tmp_path / "codes", config, tensors))
    floats = zoo.load(write(tmp_path / "floats", config | {"quantization_config": None}, reals))
    assert sum(x.nbytes for x in jax.tree.leaves(model)) < sum(x.nbytes for x in reals.values())
    assert_close(run(model, *references.inputs(config)), run(floats, *references.inputs(config)))


@pytest.mark.parametrize(
    "options", [{"activation_scheme": "static"}, {}, {"weight_block_size": [32, 32]}], ids=str
)
def test_fp8_rounds_each_input(tmp_path, options):
    config, tensors, reals = checkpoints.quantized("fp8", **options)
    x = np.random.default_rng(0).normal(size=(3, 64)).astype("f")
    groups = x.reshape(3, -1, options.get("weight_block_size", [64])[0])
    scale = abs(groups).max(-1, keepdims=True) / 448
    scale = np.float32(0.01) if "activation_scheme" in options else scale
    rounded = np.float32((groups / scale).astype("float8_e4m3fn")) * scale
    layer = zoo.load(write(tmp_path, config, tensors)).layers[0].mlp.up_proj
    found = jax.jit(lambda layer: jqnn.lift(layer)(x))(layer)
    assert_close(found, rounded.reshape(x.shape) @ reals[f"{UP}.weight"].T)
    plain = zoo.load(tmp_path, dequantize=True).layers[0].mlp.up_proj
    assert_close(plain(x), x @ reals[f"{UP}.weight"].T)


def test_a_quantized_cache_is_not_dropped_silently(tmp_path):
    config, tensors, _ = checkpoints.quantized("compressed-tensors")
    config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float"}
    tensors["model.layers.0.self_attn.k_scale"] = np.ones(1, "f")
    with pytest.warns(UserWarning, match=r"leaves float.*kv_cache_scheme and .*k_scale"):
        zoo.load(write(tmp_path, config, tensors))


def test_a_layer_may_have_its_own_bits_and_a_bias_of_zeros(tmp_path):
    config, tensors, _ = checkpoints.quantized("gptq")
    _, wide, reals = checkpoints.quantized("gptq", bits=8, group_size=16)
    tensors |= {name: x for name, x in wide.items() if name.startswith(UP)}
    config["quantization_config"]["dynamic"] = {".*up_proj": {"bits": 8, "group_size": 16}}
    model = zoo.load(write(tmp_path, config, tensors | {f"{UP}.bias": np.zeros(64, "e")}))
    found = jqnn.dequantize(model.layers[0].mlp.up_proj.kernel[...])
    np.testing.assert_array_equal(found, reals[f"{UP}.weight"].T)


ONLINE = {"config_groups": {"u": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("method", "settings", "tensors", "message"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, {}, "quant_method='bitsandbytes'"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "checkpoint_format='marlin'"),
        ("gptq", {"bits": 8}, {}, "8-bit codes"),
        ("gptq", {"group_size": 16}, {}, "groups of 16"),
        ("gptq", {}, {"qzeros": None}, "up_proj .* has no qzeros"),
        ("gptq", {}, {"scales": np.full((2, 64), np.inf, "e")}, "scale must be finite"),
        ("gptq", {}, {"bias": np.ones(64, "e")}, "hold model.layers.0.mlp.up_proj.bias"),
        ("gptq", {}, {"weight": np.ones((64, 64), "e")}, "up_proj.weight twice"),
        ("awq", {"version": "gemv"}, {}, "version='gemv'"),
        ("awq", {"quant_method": "fp8"}, {}, "hold no quantized layer"),
        ("fp8", {}, {"weight": np.ones((64, 64), "e")}, r"weight is .*float16\[64, 64\]"),
        ("fp8", {"activation_scheme": "static"}, {}, "has no input_scale"),
        ("compressed-tensors", {"format": "marlin-24"}, {}, "format='marlin-24'"),
        ("compressed-tensors", {"sparsity_config": {"format": "sparse-bitmask"}}, {}, "bitmask"),
        ("compressed-tensors", {"transform_config": ONLINE}, {}, "transform no activations"),
        ("compressed-tensors", {"config_groups": {}}, {}, "targets of no group"),
        ("compressed-tensors", {}, {"input_scale": np.ones(1, "f")}, "up_proj.input_scale"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, method, settings, tensors, message):
    config, held, _ = checkpoints.quantized(method)
    config["quantization_config"] |= settings
    held |= {f"{UP}.{part}": x for part, x in tensors.items()}
    with pytest.raises(ValueError, match=message) as raised:
        zoo.load(write(tmp_path, config, {name: x for name, x in held.items() if x is not None}))
    assert str(tmp_path) in str(raised.value)


@pytest.mark.sampled(quick=0)
@pytest.mark.filterwarnings("ignore:.*leaves float")
@pytest.mark.parametrize("method", ["gptq", "awq", "fp8", "compressed-tensors"])
def test_any_setting_and_any_tensor_loads_or_is_refused_by_name(tmp_path, method):
    blocks = {"weight_block_size": [32, 32], "activation_scheme": "static"}
    options = blocks if method == "fp8" else {}
    (sound, tensors, _), draw = checkpoints.quantized(method, **options), random.Random(0)
    errors, types = [], ("i1", "u1", "i4", "i8", "e", "f", "d", "?", "float8_e4m3fn")
    for trial in range(40 * TIMES):
        config, held = json.loads(json.dumps(sound)), dict(tensors)
        if trial % 2:
            node, key = draw.choice(places(config["quantization_config"]))
            node[key] = copy.deepcopy(draw.choice(VALUES))
        else:
            x = held[name := draw.choice([name for name in held if name.startswith(UP)])]
            with np.errstate(all="ignore"):
                changed = [
                    x.T,
                    x.ravel(),
                    x[None],
                    np.ravel(x)[:0],
                    np.atleast_1d(x)[1:],
                    -x,
                    x * 0,
                ]
                changed = draw.choice([*changed, np.float64(x).astype(draw.choice(types))])
            held[name] = np.asarray(changed, order="C")
        try:
            zoo.load(write(tmp_path, config, held))
        except ValueError as error:
            errors.append(str(error))
    assert len(errors) > 15 * TIMES
    assert all(str(tmp_path) in error for error in errors)
