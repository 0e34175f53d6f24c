"""Every op gives the same integers however JAX transforms it."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import jqnn
from jqnn import QParams, QTensor, ops
from jqnn.graph import jaxpr
from jqnn.graph.builder import Values
from jqnn.graph.run import FOREIGN
from tests.compiled import as_on_accelerators
from tests.oracles.cases import RUNTIMES
from tests.reference import random_codes, random_qtensor


def weight(*shape):
    codes = random_codes(np.random.default_rng(1), shape)
    return QTensor(codes, QParams(np.linspace(0.002, 0.004, shape[-1]), 2, axis=-1))


BIAS = np.float32([0.3, -1.0, 2.0, 0.0])

# Each takes codes of shape (batch, length, 4), and `out_qparams` and `numerics`.
OPS = {
    "quantize": lambda q, out_qparams, **k: jqnn.quantize(jqnn.dequantize(q), out_qparams, **k),
    "requantize": lambda q, out_qparams, **k: jqnn.requantize(q, out_qparams, **k),
    **{
        name: getattr(ops, name)
        for name in (
            *("relu", "relu6", "leaky_relu", "elu", "gelu", "silu", "sigmoid", "tanh"),
            *("hardswish", "softmax", "layer_norm", "rms_norm", "global_avg_pool"),
        )
    },
    "clip": lambda q, **k: ops.clip(q, -1, 2, **k),
    "prelu": lambda q, **k: ops.prelu(q, BIAS, **k),
    "elementwise": lambda q, **k: ops.elementwise(q, jnp.square, **k),
    "conv": lambda q, **k: ops.conv(q, weight(3, 2, 4), BIAS, groups=2, padding="SAME", **k),
    "conv-reflect": lambda q, **k: ops.conv(
        q, weight(3, 1, 4), groups=4, padding=1, padding_mode="reflect", activation="elu", **k
    ),
    "conv_transpose": lambda q, **k: ops.conv_transpose(q, weight(3, 4, 4), strides=2, **k),
    "linear": lambda q, **k: ops.linear(q, weight(4, 4), BIAS, activation="relu", **k),
    "einsum": lambda q, **k: ops.einsum("bik,bil->bkl", q, q, **k),
    "add": lambda q, **k: ops.add(q, weight(4), **k),
    "subtract": lambda q, **k: ops.subtract(q, q[:, :1], **k),
    "multiply": lambda q, **k: ops.multiply(q, q, **k),
    "concatenate": lambda q, **k: ops.concatenate([q, q], 1, **k),
    "avg_pool": lambda q, **k: ops.avg_pool(q, 3, strides=2, padding=1, ceil_mode=True, **k),
    "adaptive_avg_pool": lambda q, **k: ops.adaptive_avg_pool(q, 4, **k),
    "mean": lambda q, **k: ops.mean(q, (0, 1), **k),
    "resize": lambda q, **k: ops.resize(q, 2 * q.shape[1], method="linear", **k),
    "embedding": lambda q, **k: ops.embedding(q[0], [[1, 0]], **k),
}
MOVES = {
    "max_pool": lambda q: ops.max_pool(q, 2, padding="SAME"),
    "adaptive_max_pool": lambda q: ops.adaptive_max_pool(q, 4),
    "global_max_pool": ops.global_max_pool,
    "nearest": lambda q: ops.resize(q, 11),
    "pad": lambda q: ops.pad(q, ((0, 0), (1, 2), (0, 1)), value=0.5),
    "shapes": lambda q: ops.flip(q.reshape(-1, 2).T[None], 1),
    "top_k": lambda q: ops.top_k(q, 2, axis=1, largest=False),
    "sort": lambda q: (ops.sort(q, axis=1), ops.argsort(q, axis=1, descending=True)),
    "argmax": lambda q: (ops.argmax(q, axis=1), ops.argmin(q, axis=None)),
}
QUICK = {"conv": "litert", "einsum": "onnx", "avg_pool": "torch-x86", "top_k": "onnx"}


def cases():
    others = itertools.cycle(RUNTIMES[1:])
    for name in (*OPS, *MOVES):
        for numerics, dtype in (("onnx", "int8"), (QUICK.get(name) or next(others), "uint8")):
            is_quick = name in QUICK and dtype == "uint8"
            yield pytest.param(
                name, numerics, dtype, marks=() if is_quick else pytest.mark.thorough
            )


def assert_same(a, b):
    def plain(tree):
        leaves = jax.tree.leaves(tree, lambda node: isinstance(node, QTensor))
        return [jqnn.dequantize(x) if isinstance(x, QTensor) else x for x in leaves]

    chex.assert_trees_all_equal(plain(a), plain(b))


@pytest.mark.sampled(quick=0, thorough=6)
@pytest.mark.parametrize(("name", "numerics", "dtype"), list(cases()))
def test_jit_vmap_scan_and_export_agree(rng, name, numerics, dtype):
    def run(codes, scale):
        q = QTensor(codes, QParams(scale, 7, dtype))
        if name in MOVES:
            return MOVES[name](q)
        return OPS[name](q, out_qparams=QParams(2 * scale, 100, dtype), numerics=numerics)

    codes, scales = random_codes(rng, (3, 2, 7, 4), dtype), np.float32([0.03, 0.03, 0.07])
    one, stack = jax.jit(run), lambda *rows: jnp.stack(rows)

    def expected(codes, scales):
        return jax.tree.map(stack, *map(one, codes, scales))

    @jax.jit
    def transformed(codes, scales):
        return (
            jax.vmap(run, (0, None))(codes, scales[0]),
            jax.vmap(run, (None, 0))(codes[0], scales),
            lax.map(lambda pair: run(*pair), (codes, scales)),
        )

    over_data, over_scales, scanned = transformed(codes, scales)
    assert_same(over_data, expected(codes, scales[[0, 0, 0]]))
    assert_same(over_scales, expected(codes[[0, 0, 0]], scales))
    assert_same(scanned, expected(codes, scales))
    specs = export.symbolic_args_specs(
        (codes[0], scales[0]), ("b, n, 4", ""), constraints=["n >= 3"]
    )
    exported = export.export(one, platforms=["cpu", "cuda", "tpu"])(*specs)
    assert_same(exported.call(codes[0], scales[0]), one(codes[0], scales[0]))
    for found in as_on_accelerators(run, codes[0], scales[0]):
        assert_same(found, one(codes[0], scales[0]))


@pytest.mark.parametrize("name", [*OPS, *MOVES])
def test_an_empty_batch(name):
    q = QTensor(np.zeros((0, 7, 4), np.int8), QParams(0.1))
    run = MOVES.get(name) or (lambda q: OPS[name](q, out_qparams=QParams(0.2), numerics="onnx"))
    if name in ("mean", "argmax", "embedding"):  # these need a value
        with pytest.raises((ValueError, IndexError), match=r"no values|out of bounds"):
            jax.eval_shape(run, q)
    else:
        assert {y.size for y in jax.tree.leaves(jax.eval_shape(run, q)) if y.ndim} == {0}


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_the_example_of_two_rows(self):
        x, qparams = np.float32([[0, 2, 4, 6], [0, 1, 2, 3]]), QParams([2, 1], [4, 5], axis=0)
        q = self.variant(jqnn.quantize)(x, qparams)
        assert q.values.tolist() == [[4, 5, 6, 7], [5, 6, 7, 8]]
        np.testing.assert_array_equal(self.variant(jqnn.dequantize)(q), x)


def test_parameters_per_row_with_a_symbolic_last_axis():
    def both(x):
        q = jqnn.quantize(x, QParams([2, 1], [4, 5], axis=0))
        return q.values, jqnn.dequantize(q)

    x = np.float32([[0, 2, 4], [0, 1, 2]])
    codes, reals = export.export(jax.jit(both))(*export.symbolic_args_specs((x,), "2, n")).call(x)
    assert (codes.tolist(), reals.tolist()) == ([[4, 5, 6], [5, 6, 7]], x.tolist())


def test_a_quantized_tensor_can_leave_an_exported_function():
    exported = export.export(jax.jit(lambda x: jqnn.quantize(x, QParams([0.5, 2], axis=0))))
    again = export.deserialize(exported(jnp.ones(2)).serialize())
    jqnn.testing.assert_equal(
        again.call(jnp.full(2, 4.0)), QTensor([8, 2], QParams([0.5, 2], axis=0))
    )


def test_the_forms_for_a_gpu_stay_out_of_a_graph(rng):
    """A choice of platform would be a foreign step, which no file can hold."""
    x, w = random_qtensor(rng, (4, 6)), random_qtensor(rng, (6, 3))

    def layer(x):
        return ops.linear(x, w, out_qparams=QParams(9.0))

    jqnn.testing.assert_runs_on_integers(layer, x)
    graph = jaxpr.read(jax.make_jaxpr(layer)(x), [], Values())
    assert FOREIGN not in {node.op for node in graph.walk()}
