"""One layer under each preset: its operand types, kernels and temporary memory."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jqnn
from tests.gpu.programs import HOPPER, bfloat16, call, largest_floats
from tests.models import normal, unchecked

ROWS = (1, 16, 512)
# The operands at 512 rows. For each of ROWS: temporaries in the bytes of int8 weights, and kernels.
LIMITS = {
    "w8": ("bf16", (0.15, 0.15, 0.9), (4, 4, 4)),
    "w4": ("bf16", (0.15, 0.6, 1.3), (4, 4, 4)),
    "nf4": ("bf16", (0.15, 0.6, 1.3), (4, 4, 4)),
    "w8a8-dynamic": ("s8", (0.15, 0.15, 0.9), (5, 6, 6)),
    "fp8": ("f8e4m3fn", (0.15, 0.15, 0.9), (4, 5, 4)),
    "w4a8-dynamic": ("bf16", (0.15, 0.6, 1.6), (6, 7, 9)),
}
MORE_ON_AMPERE = 3  # kernels, since XLA fuses fewer small steps there


@functools.cache
def layer(recipe, depth=4096, out=4096, dtype=jnp.bfloat16, bias=False):
    model = nnx.Linear(depth, out, use_bias=bias, param_dtype=dtype, rngs=nnx.Rngs(0))
    return jqnn.quantize_model(
        model,
        [normal(0, 64, depth).astype(dtype)],
        recipe if recipe == "auto" else unchecked(recipe),
    )


@pytest.mark.parametrize("shape", [(4096, 4096), (3072, 8192)], ids=str)
@pytest.mark.parametrize("recipe", LIMITS)
def test_a_layer_is_lean(compiled, recipe, shape):
    dtype, *limits = LIMITS[recipe]
    for rows, memory, kernels in zip(ROWS, *limits, strict=True):
        for capability, program in compiled(call, layer(recipe, *shape), bfloat16(rows, shape[0])):
            case, is_ampere = (capability, rows), capability < HOPPER
            if recipe == "fp8" and is_ampere and rows > 1:  # which has no FP8 units
                assert program.operands == (("f16", "f16"),)
                continue
            assert program.temporary_bytes <= memory * shape[0] * shape[1], case
            assert len(program.kernels) <= kernels + MORE_ON_AMPERE * is_ampere, case
            assert rows < 512 or set(program.operands) == {(dtype, dtype)}, case


@pytest.mark.parametrize("recipe", ["auto", "w8a8", "w8a8-accurate", "w4a8", "w4-accurate"])
def test_the_other_presets_multiply_narrow_operands(compiled, recipe):
    for _, program in compiled(call, layer(recipe, 1024, 1024, bias=True), bfloat16(32, 1024)):
        assert set(program.operands) in ({("s8", "s8")}, {("bf16", "bf16")})
        assert largest_floats(program) <= 1024 * 1024 // 2
        assert not program.branches


@pytest.mark.parametrize(("dtype", "name"), [(jnp.float16, "f16"), (jnp.float32, "f32")])
def test_a_product_has_the_models_own_type(compiled, dtype, name):
    x = jax.ShapeDtypeStruct((64, 1024), dtype)
    for _, program in compiled(call, layer("w8", 1024, 1024, dtype), x):
        assert program.operands == ((name, name),)
        assert largest_floats(program) < 1024 * 1024


@pytest.mark.parametrize("recipe", ["w8", "w4", "nf4", "w8a8-dynamic"])
def test_the_backward_pass_decodes_as_it_multiplies(compiled, recipe):
    def gradient(model, x):
        return jax.grad(lambda x: model(x).astype(jnp.float32).var())(x)

    for _, program in compiled(gradient, layer(recipe), bfloat16(256, 4096)):
        assert set(program.operands) - {("s8", "s8")} == {("bf16", "bf16")}
        assert largest_floats(program) <= 4096 * 4096 // 2
