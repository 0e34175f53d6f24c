"""Each layer computes what Flax's does. On whole numbers nothing rounds, so exactly."""

import itertools

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jqnn
from jqnn import QParams, QTensor
from jqnn import linen as qlinen
from jqnn import nnx as qnnx

thorough = pytest.mark.thorough
FLOATS = {"outputs": None}


def whole(*shape):
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(np.float32)


def coded(x):
    return QTensor(np.int16(x) + 100, QParams(1.0, 100, "uint8"))


def weights(shape, channel_axis=-1):
    """Each channel reaches 127 times a power of two of its own, which is then its scale."""
    w = np.moveaxis(whole(*shape), channel_axis, -1).copy()
    w.reshape(-1, w.shape[-1])[0] = 127
    return np.moveaxis(w * 2.0 ** (np.arange(w.shape[-1]) % 3), -1, channel_axis).astype("f4")


def with_nnx(kind, options, x):
    layer = getattr(nnx, kind)(
        *(x.shape[-1], 6),
        kernel_init=lambda _, shape, __: weights(shape, -1 - options.get("transpose_kernel", 0)),
        bias_init=lambda _, shape, __: whole(*shape),
        rngs=nnx.Rngs(0),
        **options,
    )
    trainable = getattr(qnnx, kind).from_float(layer, **FLOATS)
    return layer(x), trainable(coded(x)), qnnx.to_integer(trainable)(coded(x))


def with_linen(kind, options, x):
    kind = kind.replace("Linear", "Dense")
    layer = getattr(nn, kind)(6, **options)
    params = jax.eval_shape(layer.init, jax.random.key(0), x)["params"]
    params = {name: whole(*x.shape) for name, x in params.items()}
    params["kernel"] = weights(params["kernel"].shape, -1 - options.get("transpose_kernel", 0))
    bound = layer.bind({"params": params})
    module, variables = getattr(qlinen, kind).from_float(bound, **FLOATS)
    training, _ = module.apply(variables, coded(x), mutable="ranges")
    return (
        bound(x),
        training,
        module.apply(qlinen.to_integer(module, variables, coded(x)), coded(x)),
    )


def mask(*shape):
    keep = whole(*shape) > 0
    keep[0] = True  # where the scale is set
    return keep.astype(np.float32)


def case(framework, kind, shape, marks=thorough, **options):
    shown = {name: "given" if name == "mask" else value for name, value in options.items()}
    name = f"{framework.__name__}-{kind}{shape}{shown}"
    return pytest.param(framework, kind, shape, options, id=name, marks=marks)


GROUPED = {"kernel_size": (3, 2), "strides": 2, "feature_group_count": 2}
FLIPPED = {"kernel_size": (4,), "strides": (2,), "transpose_kernel": True}

# The frameworks share the geometry, so each case runs in one.
CASES = [
    case(with_nnx, "Linear", (2, 3, 5), ()),
    case(with_linen, "Linear", (5,), use_bias=False),
    case(with_nnx, "Conv", (5, 6, 4), (), **GROUPED),
    case(with_nnx, "Conv", (2, 2, 7, 2), kernel_size=3, padding="CAUSAL", kernel_dilation=2),
    case(
        with_linen, "Conv", (1, 5, 4, 2), kernel_size=(4, 2), padding="CIRCULAR", kernel_dilation=2
    ),
    case(with_linen, "Conv", (1, 6, 2), kernel_size=4, padding="REFLECT", mask=mask(4, 2, 6)),
    case(with_linen, "Conv", (1, 6, 6), kernel_size=2, padding="SAME_LOWER", feature_group_count=6),
    case(with_nnx, "Conv", (1, 4, 2), kernel_size=2, padding=[(2, -1)], input_dilation=2),
    case(with_linen, "Conv", (1, 3, 4, 3, 2), kernel_size=(2, 3, 1), strides=(1, 1, 2)),
    case(with_linen, "ConvTranspose", (1, 3, 2), (), **FLIPPED),
    case(with_nnx, "ConvTranspose", (3, 2, 2), kernel_size=(2, 3), strides=3, padding="VALID"),
    case(with_nnx, "ConvTranspose", (1, 4, 2), kernel_size=(3,), padding=2, mask=mask(3, 2, 6)),
    case(
        with_linen,
        "ConvTranspose",
        (1, 3, 2, 2),
        kernel_size=(3, 5),
        strides=(2, 1),
        padding="CIRCULAR",
    ),
]


@pytest.mark.sampled(thorough=4)
@pytest.mark.parametrize(("framework", "kind", "shape", "options"), CASES)
def test_layers_with_a_kernel(framework, kind, shape, options):
    expected, *found = jax.jit(lambda: framework(kind, options, whole(*shape)))()
    for y in found:
        np.testing.assert_array_equal(y, expected, strict=True)


@thorough
@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_circular_transposed_convolutions_of_many_sizes(transpose_kernel):
    fixed = {"padding": "CIRCULAR", "transpose_kernel": transpose_kernel}

    def run(window, stride):
        options = {"kernel_size": (window,), "strides": (stride,), **fixed}
        return with_nnx("ConvTranspose", options, whole(1, 2, 2))[:2]

    for expected, found in jax.jit(
        lambda: [run(*n) for n in itertools.product((2, 3, 6), (1, 2, 3))]
    )():
        np.testing.assert_array_equal(found, expected, strict=True)


def both_forms(name, arguments, options, *inputs):
    """The results in each framework: on codes, and on the values of trainable layers."""
    fixed = QParams(1.0, 100, "uint8")
    layer, module = (getattr(q, name)(*arguments, **options) for q in (qnnx, qlinen))
    results = []
    for given in ([*map(coded, inputs)], [qnnx.Quantize(fixed)(x) for x in inputs]):
        results += [layer(*given), module.init_with_output(jax.random.key(0), *given)[0]]
    if hasattr(layer, "is_integer"):
        results.append(qnnx.to_integer(layer)(*map(coded, inputs)))
    return jax.tree.map(
        lambda y: qnnx.Dequantize()(y) if hasattr(y, "qparams") else y,
        results,
        is_leaf=lambda y: hasattr(y, "qparams"),
    )


def top_two(x):
    order = np.argsort(x, 1, kind="stable")[:, :2]
    return np.take_along_axis(x, order, 1), order


POOL = ((3, 2), (2, 1), "SAME")
WEIGHTLESS = [
    ("MaxPool", POOL, {}, lambda x: nn.max_pool(x, *POOL)),
    ("MaxPool", (2,), {}, lambda x: nn.max_pool(x, (2,))),
    ("AvgPool", POOL, FLOATS, lambda x: nn.avg_pool(x, *POOL)),
    ("AvgPool", (*POOL, False), FLOATS, lambda x: nn.avg_pool(x, *POOL, False)),
    ("GlobalAvgPool", (), FLOATS, lambda x: x.mean((1, 2))),
    ("Activation", (("leaky_relu", 2),), {"outputs": QParams(0.5)}, lambda x: nn.leaky_relu(x, 2)),
    ("Activation", (lambda x: -x,), FLOATS, lambda x: -x),
    ("TopK", (2,), {"axis": 1, "largest": False}, top_two),
]


@pytest.mark.sampled(thorough=4)
@thorough
@pytest.mark.parametrize(("name", "arguments", "options", "reference"), WEIGHTLESS)
def test_layers_without_weights(name, arguments, options, reference):
    x = whole(2, 5, 4, 3)
    with jax.numpy_dtype_promotion("standard"):
        expected = reference(x)
    for found in jax.jit(lambda: both_forms(name, arguments, options, x))():
        np.testing.assert_allclose(found, expected, rtol=1e-6)


@thorough
def test_add_broadcasts():
    a, b, options = whole(2, 3), whole(3), {"activation": "relu", "outputs": QParams(0.5)}
    for found in jax.jit(lambda: both_forms("Add", (), options, a, b))():
        np.testing.assert_array_equal(found, np.maximum(a + b, 0))


def test_an_embedding_and_its_output_head_share_one_table():
    table, ids, query = weights((5, 4), 0), np.int32([[4, 0], [2, 2]]), whole(3, 4)

    def both(layer):
        return layer(ids), layer.attend(coded(query))

    def run():
        source = nnx.Embed(5, 4, embedding_init=lambda *_: table, rngs=nnx.Rngs(0))
        layer = qnnx.Embed.from_float(source, **FLOATS)
        bound = nn.Embed(5, 4).bind({"params": {"embedding": table}})
        module, variables = qlinen.Embed.from_float(bound, **FLOATS)
        integer = qlinen.to_integer(module, variables, method=both)
        results = [both(layer), both(qnnx.to_integer(layer))]
        return results + [module.apply(v, method=both) for v in (variables, integer)], integer

    results, integer = jax.jit(run)()
    assert [x.dtype for x in jax.tree.leaves(integer) if x.ndim == 2] == [np.int8]
    for rows, logits in results:
        np.testing.assert_array_equal(rows, table[ids])
        np.testing.assert_array_equal(logits, query @ table.T)


def test_a_trainable_result_moves_like_an_array():
    x = whole(2, 3, 4)

    def moved(x):
        return x.reshape(6, 4).T[1:, ::2].transpose(1, 0)

    fake = jax.jit(lambda x: moved(qnnx.Quantize(QParams(1.0))(x)))(x)
    np.testing.assert_array_equal(fake.reals, moved(x))
    np.testing.assert_array_equal(jqnn.dequantize(fake.codes), moved(x))
    with pytest.raises(TypeError, match="use a Dequantize layer"):
        np.asarray(fake)
    with pytest.raises(TypeError, match="q must be a QTensor"):
        jqnn.ops.relu(fake)
