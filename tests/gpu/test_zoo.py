"""The zoo's architectures, with random weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jqnn
from jqnn import zoo
from tests.gpu.programs import bfloat16, call, largest_floats
from tests.models import normal, unchecked

TOKENS = np.random.default_rng(0).integers(0, 2048, (2, 32), np.int32)
SIZES = {"width": 256, "hidden": 512, "depth": 1, "heads": 4, "dtype": jnp.bfloat16}


def in_bfloat16(model):
    return jax.tree.map(lambda w: w.astype(jnp.bfloat16), model)


def test_resnet18_needs_no_more_memory_than_in_bfloat16(compiled):
    model = zoo.ResNet((2, 2, 2, 2), rngs=nnx.Rngs(0))
    model.eval()
    qmodel = jqnn.quantize_model(model, [normal(0, 2, 224, 224, 3)], unchecked())
    ours = compiled(call, qmodel, jax.ShapeDtypeStruct((32, 224, 224, 3), jnp.float32))
    halves = compiled(call, in_bfloat16(model), bfloat16(32, 224, 224, 3))
    for (_, program), (_, half) in zip(ours, halves, strict=True):
        assert set(program.operands) == {("s8", "s8")}
        assert program.temporary_bytes <= 1.25 * half.temporary_bytes
        assert len(program.kernels) <= 400
        assert not program.branches


def test_mobilenet(compiled):
    model = zoo.MobileNet("v3-small", minimal=True, rngs=nnx.Rngs(0))
    model.eval()
    qmodel = jqnn.quantize_model(model, [normal(0, 2, 64, 64, 3)], unchecked("w8"))
    for _, program in compiled(call, qmodel, jax.ShapeDtypeStruct((8, 64, 64, 3), jnp.float32)):
        assert len(program.kernels) <= 6 * len(qmodel.layers)
        assert not program.branches


@pytest.mark.parametrize("recipe", ["w8", "w4", "nf4", "w8a8-dynamic", "w4a8-dynamic", "fp8"])
def test_a_decoding_step_holds_no_float_copy_of_a_weight(compiled, recipe):
    """One layer of SmolLM2-135M, whose smallest weight is 576 × 192."""
    sizes = {"width": 576, "hidden": 1536, "heads": 9, "key_heads": 3}
    model = zoo.Llama(vocabulary=2048, context=128, depth=1, **sizes, rngs=nnx.Rngs(0))
    step = zoo.quantize(model, TOKENS, unchecked(recipe))["step"]
    for _, program in compiled(call, step, TOKENS[:1, :1], model.cache(1, 64)):
        assert largest_floats(program) < 576 * 192 // 4
        assert program.temporary_bytes < 576 * 192
        assert len(program.kernels) <= 80


@pytest.mark.parametrize("name", ["GPT2", "BERT", "ViT"])
def test_transformers_multiply_int8_in_their_layers(compiled, name):
    if name == "ViT":
        model = zoo.ViT(size=32, patch=4, **SIZES, rngs=nnx.Rngs(0))
        x = normal(0, 2, 32, 32, 3).astype(jnp.bfloat16)
    else:
        sizes = {key: size for key, size in SIZES.items() if name == "BERT" or key != "hidden"}
        model, x = (
            getattr(zoo, name)(vocabulary=2048, context=32, **sizes, rngs=nnx.Rngs(0)),
            TOKENS,
        )
    qmodel = jqnn.quantize_model(model, [x], unchecked("w8a8-dynamic"))
    products = sum(layer.op != "embed" for layer in qmodel.layers.values())
    for _, program in compiled(call, qmodel, x):
        assert program.operands.count(("s8", "s8")) == products
        assert len(program.operands) == products + 2  # those of attention
        assert len(program.kernels) <= 12 * len(program.operands)
        assert not program.branches
