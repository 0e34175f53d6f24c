"""Tests that need four devices. `test_sharding.py` runs them in a process that has those."""

import contextlib
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jqnn
from jqnn import QParams, QTensor, ops
from jqnn.ops.products import float_io
from tests.ptq.patterns import PATTERNS, A, B

thorough = pytest.mark.thorough
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
both_kinds = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])


def line(kind):
    mesh = jax.make_mesh((4,), ("m",), axis_types=(kind,))
    return lambda *spec: NamedSharding(mesh, P(*spec))


def quantized(w, dtype, axis, block=None):
    return jqnn.quantize(w, jqnn.choose_qparams(w, dtype, axis=axis, block_size=block))


def compiled(function, *args, weight):
    """The result, once it is known that no exchange is as large as a device's part of a weight."""
    program = jax.jit(function).lower(*args).compile()
    exchanges = r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\("
    for types in re.findall(exchanges, program.as_text()):
        for shape in re.findall(r"\w\[([\d,]+)\]", types):
            assert math.prod(map(int, shape.split(","))) < weight.data.size // 4, types
    return program(*args)


def assert_near(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_a_gather_would_be_seen(rng):
    on, w = line(AUTO), quantized(rng.normal(size=(8, 8)), "int8", 0)
    with pytest.raises(AssertionError, match=r"s8\[8,8\]"):
        compiled(lambda w: jqnn.shard(w, on()), jqnn.shard(w, on("m")), weight=w)


@pytest.mark.parametrize(
    ("codes", "dtype", "block", "tokens", "layout"),
    [
        ("dynamic", "uint4", 128, 1, "rows"),
        *(
            pytest.param(*case, marks=thorough)
            for case in [
                ("uint8", "int8", None, 1, "linear"),
                ("dynamic", "int8", None, 1, "rows"),
                ("dynamic", "int4", None, 9, "rows"),
                (None, "int4", 128, 9, "rows"),
                (None, "int8", None, 1, "linear"),
            ]
        ),
    ],
)
@pytest.mark.parametrize(
    ("kind", "split"),
    [
        (AUTO, "depth"),
        (EXPLICIT, "out"),
        pytest.param(EXPLICIT, "depth", marks=thorough),
        pytest.param(AUTO, "out", marks=thorough),
    ],
)
def test_a_layer_is_the_same_on_four_devices(rng, kind, split, codes, dtype, block, tokens, layout):
    on = line(kind)
    x = rng.normal(size=(tokens, 768)).astype(np.float32)  # six blocks, so devices share some
    w = quantized(rng.normal(size=(3072, 768)), dtype, 1 if block else 0, block)
    spec = ("m", None) if split == "out" else (None, "m")
    if layout == "linear":
        w, spec = w.T, spec[::-1]

    def run(x, w):
        if codes == "dynamic":
            x = float_io.per_token(x, "int8", symmetric=False)
        elif codes is not None:
            x = jqnn.quantize(x, QParams(0.03, 120, codes))
        return ops.linear(x, w) if layout == "linear" else float_io.project(x, w)

    expected = jax.jit(run)(x, w)
    y = compiled(run, jax.device_put(x, on(None, "m")), jqnn.shard(w, on(*spec)), weight=w)
    if codes is not None and block is None:
        np.testing.assert_array_equal(y, expected)  # one exact sum, then the same scaling
    assert_near(y, expected)
    if kind == EXPLICIT:
        assert y.sharding.is_equivalent_to(on(None, "m" if split == "out" else None), 2)


@both_kinds
def test_parameters_and_packed_codes_follow(rng, kind):
    on, w = line(kind), rng.normal(size=(8, 96)).astype(np.float32)

    def parts(q):
        return [leaf.addressable_shards[0].data.shape for leaf in (q.data, q.qparams.scale)]

    blocks, shared, channels = (quantized(w, "int4", *how) for how in [(1, 8), (1, 16), (0,)])
    assert parts(jqnn.shard(blocks, on(None, "m"))) == [(8, 12), (8, 3)]
    assert parts(jqnn.shard(shared, on(None, "m"))) == [(8, 12), (8, 6)]
    assert parts(jqnn.shard(channels, on("m"))) == [(2, 48), (2,)]
    assert parts(jqnn.shard(channels, on(None, "m"))) == [(8, 12), (8,)]
    with jax.set_mesh(on().mesh):
        assert parts(jax.jit(lambda q: jqnn.shard(q, on("m")))(channels)) == [(2, 48), (2,)]

    rows = ops.embedding(jqnn.shard(blocks, on("m")), np.int32([7, 2]))
    np.testing.assert_array_equal(
        jqnn.dequantize(rows), np.asarray(jqnn.dequantize(blocks))[[7, 2]]
    )

    there = quantized(jax.device_put(w, on(None, "m")), "int4", 1, 8)
    assert parts(there) == [(8, 12), (8, 3)]
    np.testing.assert_array_equal(there.values, blocks.values)
    reals = jqnn.dequantize(there)
    assert reals.sharding.is_equivalent_to(on(None, "m"), 2)
    np.testing.assert_array_equal(reals, jqnn.dequantize(blocks))


@both_kinds
@pytest.mark.parametrize("sets_mesh", [pytest.param(True, marks=thorough), False])
def test_out_sharding(rng, kind, sets_mesh):
    on, out = line(kind), QParams(np.full(8, 0.1), axis=1)
    x, w = (
        quantized(rng.normal(size=(4, 16)), "int8", 0),
        quantized(rng.normal(size=(16, 8)), "int8", 1),
    )
    expected = ops.linear(x, w, out_qparams=out).values
    x, w = jqnn.shard(x, on(None, "m")), jqnn.shard(w, on("m"))
    with jax.set_mesh(on().mesh) if sets_mesh else contextlib.nullcontext():
        results = [
            ops.linear(x, w, out_qparams=out, out_sharding=P("m")),
            ops.einsum("bi,io->bo", x, w, out_qparams=out, out_sharding=on("m")),
            jax.jit(
                lambda x, w: ops.dot_general(
                    x, w, (((1,), (0,)), ((), ())), out_qparams=out, out_sharding=P("m")
                )
            )(x, w),
        ]
    for y in results:
        assert y.data.sharding.is_equivalent_to(on("m"), 2)
        np.testing.assert_array_equal(y.values, expected)


@thorough
@pytest.mark.parametrize(("kind", "x_dtype"), [(AUTO, "int8"), (EXPLICIT, None)])
def test_a_convolution_on_two_mesh_axes(rng, kind, x_dtype):
    mesh = jax.make_mesh((2, 2), ("d", "m"), axis_types=(kind,) * 2)
    x, w = (
        rng.normal(size=(2, 5, 5, 32)).astype("f"),
        quantized(rng.normal(size=(3, 3, 32, 64)), "int8", 3),
    )

    def run(x, w):
        return ops.conv(x if x_dtype is None else jqnn.quantize(x, QParams(0.03)), w)

    there = (
        jax.device_put(x, NamedSharding(mesh, P("d"))),
        jqnn.shard(w, NamedSharding(mesh, P(None, None, None, "m"))),
    )
    y = compiled(run, *there, weight=w)
    assert y.sharding.is_equivalent_to(NamedSharding(mesh, P("d", None, None, "m")), 4)
    assert_near(y, jax.jit(run)(x, w))


@thorough
def test_a_layer_under_shard_map(rng):
    on, x = line(AUTO), rng.normal(size=(9, 512)).astype(np.float32)
    rows = quantized(rng.normal(size=(4400, 512)), "int4", 1, 128)  # two tiles for each device

    def run(x, rows):
        return float_io.project(float_io.per_token(x, "int8", symmetric=True), rows)

    mapped = jax.shard_map(run, mesh=on().mesh, in_specs=(P(), P("m")), out_specs=P(None, "m"))
    assert_near(jax.jit(mapped)(x, rows), run(x, rows))


@thorough
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT, "shard_map"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_lifted_layer_and_its_gradient(rng, kind, axis):
    on = line(AUTO if kind == "shard_map" else kind)
    w = quantized(rng.normal(size=(512, 4608)), "int4", axis, 64)  # two tiles for each device
    x = rng.normal(size=(9, 512)).astype(np.float32)
    layer = jqnn.lift(lambda x, w: jnp.sin(x @ w / 32))

    def gradient(layer, x, w):
        return jax.grad(lambda x: layer(x, w).sum())(x)

    wanted = gradient(layer, x, jqnn.dequantize(w))
    if kind == "shard_map":
        layer = jax.shard_map(layer, in_specs=(P(), P(None, "m")), out_specs=P(None, "m"))
    with jax.set_mesh(on().mesh):
        there = jqnn.shard(w, on(None, "m"))
        assert_near(compiled(lambda *given: gradient(layer, *given), x, there, weight=w), wanted)


def mlp(weights, x):
    return (
        jax.nn.relu(x @ weights["up"] + lax.broadcast_to_rank(weights["bias"], x.ndim))
        @ weights["down"]
    )


def mlp_weights(rng, *steps):
    shapes = {"up": (256, 512), "bias": (512,), "down": (512, 256)}
    return {name: rng.normal(0, 0.05, steps + shape).astype("f") for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        (EXPLICIT, "w8a8"),
        pytest.param(AUTO, "w8a8", marks=thorough),
        pytest.param(AUTO, "w4a8-dynamic", marks=thorough),
    ],
)
def test_a_model_is_the_same_on_four_devices(rng, kind, recipe):
    on, x = line(kind), rng.normal(size=(4, 256)).astype(np.float32)
    qmodel = jqnn.quantize_model(mlp, [x], recipe, variables=mlp_weights(rng))
    there = jqnn.shard(qmodel, {"*": on("m", None), "up": on(None, "m")})
    assert (
        sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(there)) < qmodel.nbytes / 2
    )
    weight = qmodel.layers["up"].weight
    assert_near(compiled(lambda model, x: model(x), there, x, weight=weight), qmodel(x))
    jqnn.testing.assert_equal(there.layers["up"].weight, weight)
    assert there.summary().nbytes == qmodel.nbytes

    y = jax.device_put(qmodel, on())(jax.device_put(x, on("m")))
    assert y.sharding.is_equivalent_to(on("m"), 2)
    assert_near(y, qmodel(x))


@thorough
def test_entry_points_with_a_scan_and_a_tied_table(rng, tmp_path):
    on, ids = line(EXPLICIT), rng.integers(0, 512, (1, 6)).astype(np.int32)
    weights = {"blocks": mlp_weights(rng, 2), "table": rng.normal(size=(512, 256)).astype("f")}

    def model(weights, ids):
        x = jnp.asarray(weights["table"])[ids]
        x, _ = lax.scan(lambda x, block: (x + mlp(block, x), None), x, weights["blocks"])
        return x @ weights["table"].T

    entries = jqnn.quantize_model(
        {"prefill": model, "decode": model},
        {"prefill": [ids], "decode": [ids[:, :1]]},
        "w4",
        variables=weights,
    )
    rules = {"*up": on(None, None, "m"), "*down": on(None, "m"), "table": on("m")}
    there, weight = jqnn.shard(entries, rules), entries["decode"].layers["blocks/up"].weight[0]
    jqnn.save(there, tmp_path / "model")
    for name, given in (("prefill", ids), ("decode", ids[:, :1])):
        y = compiled(
            lambda entries, ids, name=name: entries[name](ids), there, given, weight=weight
        )
        assert_near(y, jqnn.load(tmp_path / "model")[name](given))


@thorough
@both_kinds
def test_a_sharded_model_can_be_quantized(rng, kind, tmp_path):
    on, weights = line(kind), mlp_weights(rng)
    x = rng.normal(size=(4, 256)).astype(np.float32)
    specs = {"up": on(None, "m"), "bias": on("m"), "down": on("m")}

    def model(weights, x):
        hidden = jax.nn.relu(x @ weights["up"] + weights["bias"][None])
        if kind == AUTO:
            return lax.with_sharding_constraint(hidden, on(None, "m")) @ weights["down"]
        hidden = jax.sharding.reshard(hidden, P(None, "m"))
        return jnp.dot(hidden, weights["down"], out_sharding=P())

    with jax.set_mesh(on().mesh):
        qmodel = jqnn.quantize_model(model, [x], "w8a8", variables=jax.device_put(weights, specs))
        y = qmodel(x)
    jqnn.save(qmodel, tmp_path / "model")
    expected = mlp(weights, x)
    assert np.abs(np.asarray(y) - expected).max() < 0.05 * np.abs(expected).max()
    assert all(isinstance(layer.weight, QTensor) for layer in qmodel.layers.values())


@thorough
@both_kinds
def test_a_sharded_model_is_repaired(kind):
    on, pattern = line(kind), PATTERNS["a large feature"]
    weights = jax.device_put(A / np.where(np.arange(16) == 3, 5e4, 1)[:, None], on(None, "m"))

    def model(first, x):
        hidden = jax.nn.relu(x @ first)
        return hidden @ B if kind == AUTO else jnp.dot(hidden, B, out_sharding=P())

    with jax.set_mesh(on().mesh):
        qmodel = jqnn.quantize_model(model, pattern.batches(), variables=weights)
        found = qmodel(pattern.unseen)
    assert jqnn.compare(pattern.model(pattern.unseen), np.asarray(found)).sqnr_db > 25


@thorough
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT, "shard_map"])
@pytest.mark.parametrize("specs", [(P("m"), P(), P("m")), (P(), P(None, "m"), P(None, "m"))])
def test_training_on_8_bit_products(rng, kind, specs):
    on = line(AUTO if kind == "shard_map" else kind)
    arrays = [rng.normal(size=shape).astype("f") for shape in ((64, 32), (32, 48), (64, 48))]

    def layer(x, w):
        return jnp.einsum("mk,kn->mn", x, w, _dot_general=ops.quantized_dot_general())

    def gradients(layer, x, w, g):
        y, pull = jax.vjp(layer, x, w)
        return y, *pull(g)

    alone, (x, w, g) = gradients(layer, *arrays), arrays
    if kind == "shard_map":
        layer = jax.shard_map(layer, in_specs=specs[:2], out_specs=specs[2])
    with jax.set_mesh(on().mesh):
        split = jax.device_put(arrays, [on(*spec) for spec in specs])
        found = jax.jit(gradients, static_argnums=0)(layer, *split)
    for got, own, exact in zip(found, alone, (x @ w, g @ w.T, x.T @ g), strict=True):
        assert jqnn.compare(exact, np.asarray(got)).sqnr_db > 35
        if kind != "shard_map":  # there each device has its own scales
            assert_near(got, own)


@thorough
@both_kinds
@pytest.mark.parametrize("backward", ["int8", None])
def test_8_bit_products_sum_across_devices(rng, kind, backward):
    on, dot = line(kind), ops.quantized_dot_general(backward=backward)
    x, w = (rng.normal(size=shape).astype("f") for shape in ((64, 32), (32, 48)))

    def loss(x, w, **options):
        return (dot(x, w, (((1,), (0,)), ((), ())), **options) ** 2).sum()

    options = {"out_sharding": P("m")} if kind == EXPLICIT else {}
    with jax.set_mesh(on().mesh):
        split = jax.device_put((x, w), (on(None, "m"), on("m")))
        found = jax.jit(jax.grad(lambda x, w: loss(x, w, **options), (0, 1)))(*split)
    for got, expected in zip(found, jax.grad(loss, (0, 1))(x, w), strict=True):
        assert_near(got, expected)


def test_bad_shardings_are_named(rng):
    on, q = line(AUTO), quantized(rng.normal(size=(4, 12)), "int4", 0)
    with pytest.raises(ValueError, match="12 values, packed in 6 bytes, into 4 equal parts"):
        jqnn.shard(q, on(None, "m"))
    with pytest.raises(ValueError, match=r"more axes than the shape \(4, 12\)"):
        jqnn.shard(q, on(None, None, "m"))
    with pytest.raises(ValueError, match=r"out_sharding=.* has no mesh"):
        ops.linear(np.ones((4, 4)), q, out_sharding=P("m"))
    qmodel = jqnn.quantize_model(mlp, [np.ones((1, 256), "f")], "w8", variables=mlp_weights(rng))
    with pytest.raises(ValueError, match=r"sharding\['dawn'\] fits no layer. Did you mean 'down'"):
        jqnn.shard(qmodel, {"dawn": on("m")})
    with pytest.raises(TypeError, match="sharding must map patterns of layer names"):
        jqnn.shard(qmodel, on("m"))
