"""The ops on their own, with traced parameters."""

import operator
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from jqnn import QParams, ops
from jqnn.testing import compile_for_gpu
from tests import experts
from tests.gpu.programs import HOPPER, bfloat16, call, largest_floats
from tests.models import normal, unchecked

OUT = QParams(0.1, 3)


def codes(*shape, dtype="int8", **granularity):
    def quantized(x):
        return jqnn.quantize(x, jqnn.choose_qparams(x, dtype, **granularity))

    return jax.eval_shape(quantized, jax.ShapeDtypeStruct(shape, jnp.float32))


def test_a_program_is_read(compiled):
    """A canary for the form of XLA's text."""

    def function(x, w, flag):
        y = jnp.matmul(x, w, preferred_element_type=jnp.int32)
        return jax.lax.cond(flag, jnp.sort, lambda y: jnp.cumsum(y, 1), y)

    x, w = (jax.ShapeDtypeStruct(shape, jnp.int8) for shape in ((256, 64), (64, 512)))
    for _, program in compiled(function, x, w, True):
        assert program.operands == (("s8", "s8"),)
        assert program.branches == 1
        assert sum(("s32", (256, 512)) in kernel for kernel in program.kernels) >= 2
    for _, program in compiled(lambda x: jnp.exp(x) + 1, bfloat16(7)):
        assert (program.kernels, program.temporary_bytes) == (((("bf16", (7,)),),), 0)


@pytest.mark.parametrize(
    "content", [None, b"", b"not a description", b"\xff\xfe\x00", b"cuda_compute_capability {"]
)
def test_a_bad_description_is_named(tmp_path, content):
    path = tmp_path / "gpu.txtpb"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises((FileNotFoundError, ValueError), match=f"{re.escape(str(path))}.*openxla"):
        compile_for_gpu(path, jnp.exp, bfloat16(7))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_linear(compiled, dtype):
    def linear(x, w, bias):
        return ops.linear(x, w, bias, out_qparams=OUT, activation="relu")

    x, w, bias = codes(512, 4096, dtype=dtype), codes(4096, 4096, axis=1), bfloat16(4096)
    for _, program in compiled(linear, x, w, bias):
        assert program.operands == (("s8", "s8"),)
        assert (
            program.temporary_bytes <= 1.6 * w.size
        )  # the sums, and the weight turned for the kernel
        assert not program.branches


@pytest.mark.parametrize(
    ("dtype", "block"), [("int8", None), ("fp8", None), ("int4", 128), ("nf4", 64), ("mxfp4", 32)]
)
def test_floats_times_a_flax_kernel(compiled, dtype, block):
    w = codes(4096, 4096, dtype=dtype, axis=0 if block else 1, block_size=block)
    for rows, memory in ((1, 0.15), (512, 1.3)):
        for capability, program in compiled(operator.matmul, bfloat16(rows, 4096), w):
            assert set(program.operands) <= {("bf16", "bf16")}
            if dtype != "fp8" or capability >= HOPPER:
                assert program.temporary_bytes <= memory * w.size


@pytest.mark.parametrize(("channels", "calls"), [(64, 1), (256, 3)])
def test_a_convolution_copies_no_windows(compiled, channels, calls):
    def conv(x, w):
        return ops.conv(x, w, padding="SAME", out_qparams=OUT)

    x = codes(8, 28, 28, channels)
    for _, program in compiled(conv, x, codes(3, 3, channels, 32, axis=3)):
        assert program.operands == (("s8", "s8"),) * calls
        assert program.text.count('custom_call_target="__cudnn') == calls
        assert program.temporary_bytes <= 5 * x.size  # its windows take nine times the codes
        assert not program.branches


def test_a_convolution_of_floats_has_their_type(compiled):
    for _, program in compiled(ops.conv, bfloat16(8, 28, 28, 64), codes(3, 3, 64, 64, axis=3)):
        assert program.operands == (("bf16", "bf16"),)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_attention_reads_an_int8_cache_as_it_lies(compiled, dtype):
    cache = jax.eval_shape(lambda: jqnn.KVCache.create(4, 4096, 8, 128, "int8"))
    queries = jax.ShapeDtypeStruct((4, 1, 32, 128), dtype)
    for _, program in compiled(jqnn.KVCache.attend, cache, queries):
        assert set(program.operands) == {({"bfloat16": "bf16", "float32": "f32"}[dtype],) * 2}
        assert program.temporary_bytes <= 0.3 * cache.keys.size
        assert len(program.kernels) <= 6


@pytest.mark.parametrize("recipe", ["w8", "w4"])
def test_experts_are_decoded_one_at_a_time(compiled, recipe):
    shapes = {"router": (1024, 4), "up": (4, 1024, 1024), "down": (4, 1024, 1024)}
    params = {name: jnp.bfloat16(normal(0, *shape) / 32) for name, shape in shapes.items()}
    x = normal(1, 64, 1024).astype(jnp.bfloat16)
    qmodel = jqnn.quantize_model(lambda x: experts.gathered(params, x), [x], unchecked(recipe))
    for rows in (1, 128):
        for _, program in compiled(call, qmodel, bfloat16(rows, 1024)):
            assert set(program.operands) <= {("bf16", "bf16")}
            assert largest_floats(program) < 1024 * 1024
            assert not program.branches


@pytest.mark.parametrize(("format", "name"), [("int8", "s8"), ("fp8", "f8e4m3fn")])
def test_training_multiplies_codes_in_both_passes(compiled, format, name):
    dot = ops.quantized_dot_general(forward=format, backward=format)

    def loss(x, w):
        return dot(x, w, (((1,), (0,)), ((), ()))).astype(np.float32).var()

    x, w = bfloat16(2048, 4096), bfloat16(4096, 4096)
    for capability, program in compiled(jax.grad(loss, (0, 1)), x, w):
        if format == "int8" or capability >= HOPPER:
            assert program.operands == ((name, name),) * 3
            assert (
                program.temporary_bytes <= 5.1 * w.size
            )  # the int32 sums of one gradient, and codes


@pytest.mark.parametrize(
    "sizes", [(256, 128, 10), (16, 2, 64), (256, 8, 64), (256, 128, 17), (16, 64, 16)], ids=str
)
def test_thin_float8_products_compile(compiled, sizes):
    dot, (rows, depth, out) = ops.quantized_dot_general(forward="fp8", backward="fp8"), sizes

    def loss(x, w):
        return (dot(x, w, (((1,), (0,)), ((), ()))) ** 2).sum()

    x, w = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((rows, depth), (depth, out)))
    for _, program in compiled(jax.grad(loss, (0, 1)), x, w):
        assert len(program.operands) == 3
