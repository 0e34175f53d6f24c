"""`quantize_params` on the trees of each library, and running what it gives."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import linen as nn
from flax import nnx

import jqnn
from jqnn import lift, quantize_params, zoo
from tests.language import shallow
from tests.params.common import assert_close, coded, floats, is_codes, largest_floats, reals

thorough, exhaustive = pytest.mark.thorough, pytest.mark.exhaustive
TOKENS = np.array([[3, 1, 4]], np.int32)
BLOCKS = {"default": {"weights": {"dtype": "int4", "block_size": 16}}}


@pytest.fixture(autouse=True)
def _usual_promotion():
    """The libraries' layers rely on it."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def block_axes(tree):
    return {name: q.qparams.axis % q.ndim for name, q in coded(tree).items()}


def check(function, tree, *args):
    """The lifted function computes what the floats would, and never makes a weight of them."""
    arrays, rest = eqx.partition(tree, eqx.is_array)

    def run(function, arrays):
        return function(eqx.combine(arrays, rest), *args)

    found = jax.jit(functools.partial(run, lift(function)))(arrays)
    assert_close(found, jax.jit(functools.partial(run, function))(reals(arrays)))
    least = min(q.size // np.prod(q.qparams.stack_shape) for q in coded(tree).values())
    assert largest_floats(functools.partial(run, lift(function)), arrays) < least


class Block(nn.Module):
    has_bias: bool

    @nn.compact
    def __call__(self, x, _):
        x += nn.SelfAttention(2, use_bias=self.has_bias, name="attention")(nn.LayerNorm()(x))
        return x + nn.Dense(64, use_bias=self.has_bias, name="mlp")(nn.RMSNorm()(x)), None


class Language(nn.Module):
    has_bias: bool

    @nn.compact
    def __call__(self, tokens):
        table = nn.Embed(100, 64, name="table")
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
        blocks = nn.scan(nn.remat(Block), **options)(self.has_bias, name="blocks")
        return table.attend(blocks(table(tokens), None)[0])


@pytest.mark.parametrize(
    "has_bias", [pytest.param(True, marks=thorough), pytest.param(False, marks=exhaustive)]
)
def test_a_scanned_linen_transformer(rng, has_bias):
    model = Language(has_bias)
    shapes = jax.eval_shape(model.init, jax.random.key(0), TOKENS)
    tree = quantize_params(jax.tree.map(lambda x: floats(rng, *x.shape) / 8, shapes), BLOCKS)
    heads = {f"attention/{name}/kernel": 1 for name in ("query", "key", "value")}
    assert block_axes(tree["params"]["blocks"]) == heads | {
        "attention/out/kernel": 2,
        "mlp/kernel": 1,
    }
    assert block_axes(tree["params"]["table"]) == {"embedding": 1}
    assert_close(
        jax.jit(lift(model.apply))(tree, TOKENS), jax.jit(model.apply)(reals(tree), TOKENS)
    )
    assert largest_floats(lift(model.apply), tree, TOKENS) < 64 * 32


class Pictures(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(32, 32, (3, 3), use_bias=False, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.out = nnx.Linear(32, 8, rngs=rngs)
        self.again = self.out

    def __call__(self, x):
        x = self.drop(self.norm(self.conv(x))).mean((1, 2))
        self.sow(nnx.Intermediate, "features", x)
        return self.out(x) + self.again(-x * 2)


@thorough
def test_an_nnx_module_changes_as_it_would(rng):
    original, x = Pictures(nnx.Rngs(0)), floats(rng, 2, 3, 3, 32)
    model = quantize_params(original, BLOCKS)
    assert not coded(original)
    assert model.out is model.again
    graph, state = nnx.split(model)
    assert block_axes(state) == {"conv/kernel/value": 2, "again/kernel/value": 0}
    plain = nnx.merge(graph, reals(state), copy=True)
    for call in (lift(model), functools.partial(nnx.jit(lift(lambda m, x: m(x))), model)):
        assert_close(call(x), plain(x))
        assert_close(model.norm.mean[...], plain.norm.mean[...])
        assert_close(model.features.get_value(), plain.features.get_value())
    assert is_codes(model.out.kernel.get_value())
    with pytest.raises(TypeError, match=r"jqnn\.lift"):
        model.out(jnp.ones(32))


class Counting(nnx.Module):
    def __init__(self):
        self.layer, self.calls, self.last = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), 0, nnx.data(None)

    def __call__(self, x):
        self.calls, self.last = self.calls + 1, nnx.Cache(self.layer(x))


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_an_nnx_module_keeps_its_new_attributes(rng, wrap):
    model, x = quantize_params(Counting()), floats(rng, 2, 4)
    kernel = model.layer.kernel
    for _ in range(2):
        wrap(lift(lambda m, x: m(x)))(model, x)
    assert model.calls == 2
    assert model.layer.kernel is kernel
    assert is_codes(kernel.get_value())
    assert_close(model.last[...], reals(model.layer)(x))
    assert_close(jax.jit(lift(model.layer))(x), model.last[...])


def test_a_lifted_equinox_module_is_a_pytree(rng):
    model, x = quantize_params(eqx.nn.Linear(4, 4, key=jax.random.key(0))), floats(rng, 2, 4)
    assert len(coded(lift(model))) == 1
    assert_close(eqx.filter_jit(eqx.filter_vmap(lift(model)))(x), jax.vmap(reals(model))(x))


@thorough
def test_a_language_model_of_the_zoo_writes_and_is_scored():
    model, tokens = quantize_params(shallow()), np.arange(20)
    plain = reals(model)
    written = (zoo.generate(each, tokens[:4], 3, top_k=1) for each in (model, plain))
    np.testing.assert_array_equal(*written)
    assert zoo.perplexity(model, [tokens]) == pytest.approx(zoo.perplexity(plain, [tokens]), 1e-5)


@pytest.mark.parametrize(
    "weights",
    [
        {"dtype": "int4", "block_size": 16},
        *(
            pytest.param(each, marks=exhaustive)
            for each in (
                {"dtype": "int8"},
                {"dtype": "nf4"},
                {"dtype": "mxfp4"},
                {"dtype": "fp8", "granularity": "tensor"},
            )
        ),
    ],
)
def test_shapes_give_the_shapes_of_the_result(rng, weights):
    tree = {"w": floats(rng, 2, 75, 7), "conv": floats(rng, 3, 3, 4, 8), "b": floats(rng, 2, 7)}
    recipe = {"default": {"weights": weights}}
    found = quantize_params(jax.eval_shape(lambda: tree), recipe)
    wanted = jax.eval_shape(lambda: quantize_params(tree, recipe))
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert (type(a), a.shape, a.dtype) == (jax.ShapeDtypeStruct, b.shape, b.dtype)


@pytest.mark.parametrize("rows", [2, *(pytest.param(n, marks=exhaustive) for n in (1, 3))])
@pytest.mark.parametrize(
    "recipe", ["nf4", *(pytest.param(name, marks=exhaustive) for name in ("w4", "w8"))]
)
@pytest.mark.parametrize(("product", "out_axis"), [(jnp.dot, -1), (jnp.inner, 0)])
def test_a_product_with_few_rows_stores_no_float_weight(recipe, rows, product, out_axis):
    w, x = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((4096, 4096), (rows, 4096)))
    q = quantize_params(w, recipe, out_axis=out_axis)
    compiled = jax.jit(lift(product)).lower(x, q).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.3 * 4 * w.size


@exhaustive
def test_nnx_transforms_keep_the_codes(rng):
    stack = nnx.vmap(lambda key: nnx.Linear(64, 64, rngs=nnx.Rngs(key)))
    stack = quantize_params(stack(jax.random.split(jax.random.key(0), 3)), "nf4")

    @nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
    @nnx.remat
    def run(layer, x):
        return jnp.tanh(layer(x))

    x = floats(rng, 2, 64)
    check(run, stack, x)
    lift(nnx.jit(run))(stack, x)
    assert list(coded(nnx.state(stack))) == ["kernel/value"]


@exhaustive
def test_nnx_adapters_learn(rng):
    model = quantize_params(nnx.LoRALinear(32, 16, lora_rank=4, rngs=nnx.Rngs(0)), "nf4")
    assert list(coded(nnx.state(model))) == ["kernel/value"]
    x, plain = floats(rng, 2, 32), reals(model)

    def gradient(wrap, model):
        loss = wrap(lambda m: jnp.sin(m(x)).sum())
        return nnx.jit(nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam)))(model)

    assert_close(gradient(lift, model), gradient(lambda f: f, plain))


class Mixer(eqx.Module):
    table: eqx.nn.Embedding
    steps: tuple
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, key):
        def step(key):
            return eqx.nn.LayerNorm(48), eqx.nn.Linear(48, 48, key=key)

        self.table = eqx.nn.Embedding(100, 48, key=key)
        self.steps = eqx.filter_vmap(step)(jax.random.split(key, 2))
        self.attention = eqx.nn.MultiheadAttention(2, 48, key=key)
        self.mlp = eqx.nn.MLP(48, 48, 64, 1, key=key)

    def __call__(self, tokens):
        def step(x, own):
            return jax.vmap(lambda x: own[1](own[0](x)))(x), None

        x = jax.lax.scan(step, jax.vmap(self.table)(tokens), self.steps)[0]
        return jax.vmap(self.mlp)(self.attention(x, x, x))


def test_an_equinox_layer(rng):
    model, x = quantize_params(eqx.nn.Linear(32, 8, key=jax.random.key(0)), BLOCKS), floats(rng, 32)
    assert block_axes(model) == {"weight": 1}
    check(lambda m, x: m(x), model, x)


@exhaustive
def test_an_equinox_module(rng):
    model = quantize_params(Mixer(jax.random.key(0)), BLOCKS)
    assert len(coded(model)) == 8
    assert all(q.qparams.axis == -1 for q in coded(model).values())
    check(lambda m, x: m(x), model, TOKENS[0])
    assert_close(lift(model)(TOKENS[0]), reals(model)(TOKENS[0]))
    conv, x = (
        quantize_params(eqx.nn.Conv1d(32, 8, 3, key=jax.random.key(0)), BLOCKS),
        floats(rng, 32, 5),
    )
    assert block_axes(conv) == {"weight": 1}
    assert_close(lift(conv.__call__)(x), reals(conv)(x))


@pytest.mark.parametrize(
    ("shapes", "scales"),
    [
        ({"a": (32, 8), "b": (8, 32), "c": (8,)}, {"a": (8,), "b": (32,)}),
        ({"wte": (50, 32), "wq": (4, 32, 8), "n1": (4, 32)}, {"wte": (50,), "wq": (4, 8)}),
        ({"w": (12, 8, 8), "b": (12, 8)}, {"w": (12, 8)}),
        ({"kernel": (3, 3, 32, 8)}, {"kernel": (8,)}),
        ({"kernel": (5, 1, 8), "bias": (8,)}, {"kernel": (8,)}),
        ({"kernel": (2, 3, 3, 4, 8), "bias": (2, 8)}, {"kernel": (2, 8)}),
        ({"gating": (2, 2, 32, 8), "ln_1.weight": (2, 32)}, {"gating": (2, 2, 8)}),
        ({"tok_emb": (8, 32), "pos_emb": (1, 5, 32)}, {"tok_emb": (8,)}),
        ({"experts": (40, 32, 8)}, {"experts": (40, 8)}),
        ({"w_mean": (32, 8), "normal_fc": (32, 8)}, {"w_mean": (8,), "normal_fc": (8,)}),
        ({"fc.weight": (8, 32), "pos_embedding": (1, 5, 32)}, {"fc.weight": (8,)}),
    ],
)
def test_each_output_has_its_scale(rng, shapes, scales):
    tree = quantize_params({name: rng.normal(size=shape) for name, shape in shapes.items()}, "w8")
    assert {name: q.qparams.scale.shape for name, q in coded(tree).items()} == scales


@exhaustive
@pytest.mark.parametrize("out_axis", [0, -1])
def test_the_codes_are_those_of_a_checkpoint(rng, tmp_path, out_axis):
    shapes = {"wte": (50, 64), "fc": (64, 96), "conv": (16, 16, 16, 16)}
    tree = {name: np.float32(rng.normal(size=shape)) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tree, tmp_path / "in.safetensors")
    jqnn.quantize_checkpoint(
        tmp_path / "in.safetensors", tmp_path / "out", "nf4", out_axis=out_axis
    )
    found = quantize_params(tree, "nf4", out_axis=out_axis)
    jqnn.testing.assert_equal(found, jqnn.load_checkpoint(tmp_path / "out"))


def test_rules_match_paths(rng):
    shapes = {"embed": (20, 8), "a": (8, 8), "b": (8, 8), "c": (8, 8), "head": (8, 20)}
    leaf = {name: "embedding" if name == "embed" else "kernel" for name in shapes}
    tree = {"params": {n: {leaf[n]: rng.normal(size=shape)} for n, shape in shapes.items()}}
    rules = [
        {"match": "a", "skip": True},
        {"match": "params/b/kernel", "weights": {"dtype": "fp8"}},
        {"match": ":head", "weights": {"dtype": "int16"}},
        {"match": ":embeddings", "weights": {"dtype": "uint8", "symmetric": False}},
    ]
    found = coded(quantize_params(tree, {"rules": rules})["params"])
    assert {name.split("/")[0]: str(q.dtype) for name, q in found.items()} == {
        "b": "float8_e4m3fn", "c": "int8", "embed": "uint8", "head": "int16",
    }  # fmt: skip


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"recipe": "w8a8"}, ValueError, "'w' static int8 activations, which needs the model"),
        ({"recipe": "w4a8-dynamic"}, ValueError, "dynamic int8 activations"),
        ({"recipe": "w4-accurate"}, ValueError, "rounding: gptq and rescale: awq"),
        ({"recipe": "auto"}, ValueError, "repair: all"),
        ({"recipe": {"rules": [{"match": "v", "skip": True}]}}, ValueError, "Did you mean 'w'"),
        ({"out_axis": 1}, ValueError, "out_axis must be 0 .* got 1"),
        ({"embeddings": ["x"]}, ValueError, "'x' fits no matrix"),
        ({"params": jnp.dot}, TypeError, "params must be a tree of arrays"),
        ({"params": {"w": np.full((4, 4), np.nan)}}, ValueError, "cannot quantize 'w': .* got nan"),
        ({"params": {"w": np.ones(4)}}, UserWarning, "nothing was quantized"),
    ],
)
def test_what_cannot_be_done_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        quantize_params(**{"params": {"w": np.ones((4, 4))}, "recipe": "w8", **change})
