"""`lift` against the same code on dequantized weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import jqnn
from jqnn import lift
from jqnn.core.qparams import with_scale
from tests.ops.test_float_io import weight
from tests.ops.test_weight_gradients import share_of_floats
from tests.params.common import assert_close, floats, largest_floats, reals

thorough, exhaustive = pytest.mark.thorough, pytest.mark.exhaustive
IDS = np.array([[5, 0, 63], [7, 7, -2]], np.int32)


@jax.custom_jvp
def steep(w, x):
    return x @ w


@steep.defjvp
def _(primals, tangents):
    return steep(*primals), 3 * tangents[1] @ primals[0]


@jax.custom_vjp
def flipped(w, x):
    return x @ w


flipped.defvjp(lambda w, x: (x @ w, (w.T, x)), lambda kept, g: (2 * kept[1].T @ g, -g @ kept[0]))


def scanned(w, x, step=lambda x, w: (jnp.tanh(x[:, :16] @ w)[:, ::3].repeat(2, 1), x.sum())):
    return lax.scan(step, x, w.reshape(4, 16, 96), reverse=True)


def carried(w, x):
    step = jax.checkpoint(lambda own, _: ((own[0], (own[1] @ own[0])[:, :64]), None))
    w, x = lax.scan(step, (w, x), length=2)[0]
    return x @ w


# Each takes a weight (64, 96) and an input (2, 64).
ON_CODES = {
    "matmul": lambda w, x: x @ w,
    "scan": scanned,
    "custom_vjp": flipped,
    "custom_jvp": steep,
    "tied table": lambda w, x: jnp.take(w, IDS, 0) @ w.T * x[:, None],
    "remat": jax.checkpoint(lambda w, x: jnp.sin(x @ w.astype(jnp.float32))),
    "weight first": lambda w, x: w.T @ x.T,
    "heads": lambda w, x: jnp.einsum("td,dhk->htk", x, w.reshape(64, 4, 24)),
    "batched heads": lambda w, x: jnp.einsum(
        "thk,hko->oth", x.reshape(2, 2, 32), w.reshape(2, 32, 96)
    ),
    "split": lambda w, x: [x @ part for part in jnp.split(w, 3, 1)],
    "inner jit": lambda w, x: jax.jit(jnp.dot)(x, jax.jit(jnp.transpose)(w.T)),
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: -x @ w),
    "inner grad": lambda w, x: jax.grad(jax.checkpoint(lambda x: jnp.sin(x @ w).sum()))(x),
    "inner vmap": lambda w, x: jax.vmap(lambda row, i: w @ w[i] * row)(x, IDS[0, :2]),
    "ragged": lambda w, x: lax.ragged_dot(
        x[:, :48].reshape(6, 16), w.reshape(4, 16, 96), np.int32([2, 0, 1, 2])
    ),
    "carry": carried,
    "stop_gradient": lambda w, x: x @ lax.stop_gradient(w) + lax.stop_gradient(x) @ w,
    "reordered axes": lambda w, x: jnp.einsum(
        "tba,abo->to", x.reshape(2, 16, 4), w.reshape(4, 16, 96)
    ),
    "vector": lambda w, x: x[0] @ w[:, 5],
    "slices": lambda w, x: x[:, :20] @ w[8:28, 1:8] + x[:, :32] @ w[32:, 8:22:2],
    "member": lambda w, x: x[:, :16] @ w.reshape(4, 16, 96)[jnp.argmax(x[0, :4])],
    "two indices": lambda w, x: w.reshape(8, 8, 96)[IDS % 8, IDS // 8] * x[0, 0],
    "columns": lambda w, x: jnp.einsum("td,dab->tab", x, w[:, IDS]),
    "filled": lambda w, x: jnp.take(w, IDS + 1, 0, fill_value=2) * x[0, 0],
    "unstack": lambda w, x: [x[:, :32] @ part for part in w.reshape(2, 32, 96)],
}
OTHERS = {
    "window": lambda w, x: x @ lax.dynamic_slice(w, (0, jnp.argmax(x[0])), (64, 40)),
    "across blocks": lambda w, x: x[:, :50] @ w[12:62, 10:91],
    "elementwise": lambda w, x: x @ (w * w + 1),
    "uneven reshape": lambda w, x: x[:, :20] @ w.reshape(96, 64).T[3:43:2, ::-1],
    "merged": lambda w, x: x @ w.T.ravel()[7 : 7 + 64 * 3].reshape(64, 3),
    "changed carry": lambda w, x: x @ lax.fori_loop(0, 2, lambda _, w: w / 2, w),
    "two weights": lambda w, x: x @ (w @ w[:5].T),
    "out of range": lambda w, x: jnp.isnan(jnp.take(w, IDS + 1, 0)).astype("f") * x[0, 0],
    "broadcast": lambda w, x: x[:, None] @ jnp.broadcast_to(w, (2, 64, 96)),
    "empty": lambda w, x: (x[:, :0] @ w[:0]) + 1,
    "conv": lambda w, x: lax.conv(x.reshape(1, 16, 8), w.reshape(64, 16, 6), (2,), "SAME"),
    "grouped conv": lambda w, x: lax.conv_general_dilated(
        x.reshape(1, 4, 32),
        w.reshape(4, 16, 96),
        (1,),
        [(3, -1)],
        (2,),
        None,
        ("NWC", "WIO", "NCW"),
        2,
    ),
    "transposed conv": lambda w, x: lax.conv_transpose(
        x.reshape(1, 4, 32), w.reshape(3, 64, 32), (2,), "SAME", transpose_kernel=True
    ),
}
LAYOUTS = [("nf4", 32, 0), ("int8", None, 0), ("uint4", 16, 1), ("mxfp4", 32, 0), ("fp8", None, 1)]


def tier(layout, function):
    if layout or (function > 3 and function % 2 == 0):
        return exhaustive
    return thorough if function > 3 else ()


def with_gradient(function):
    def run(w, x):
        y, pull = jax.vjp(functools.partial(function, w), x)
        return y, pull(jax.tree.map(jnp.ones_like, y))

    return run


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(name, layout, marks=tier(later, index))
        for later, layout in enumerate(LAYOUTS)
        for index, name in enumerate(ON_CODES | OTHERS)
    ],
    ids=str,
)
def test_values_and_gradients_are_those_of_the_floats(rng, name, layout):
    function, (dtype, block, axis) = (ON_CODES | OTHERS)[name], layout
    q, w = weight(rng, (64, 96), dtype, block, axis=axis, channel=1 - axis)
    x, lifted = floats(rng, 2, 64), with_gradient(lift(function))
    assert_close(jax.jit(lifted)(q, x), jax.jit(with_gradient(function))(np.float32(w), x))
    if name in ON_CODES:
        assert largest_floats(lifted, q, x) < 16 * 96


@thorough
@pytest.mark.parametrize("name", ["scan", "custom_vjp", "custom_jvp", "stop_gradient"])
def test_gradients_by_scales(rng, name):
    (q, _), x = weight(rng, (64, 96), "nf4", 32, axis=0), floats(rng, 2, 64)

    def loss(function, scale):
        w = jqnn.QTensor(q.values, with_scale(q.qparams, scale))
        return sum(map(jnp.sum, jax.tree.leaves(function(w, x))))

    gradient = jax.jit(jax.grad(loss, 1), static_argnums=0)
    wanted = gradient(lambda w, x: ON_CODES[name](reals(w), x), q.qparams.scale)
    assert_close(gradient(lift(ON_CODES[name]), q.qparams.scale), wanted)


@thorough
def test_eager_calls_forward_mode_and_while(rng):
    (q, _), x = weight(rng, (64, 96), "nf4", 32, axis=0), floats(rng, 2, 64)

    def function(w, x, *, times, name):
        def step(own):
            return own[0] + 1, steep(w, own[1])[:, :64]

        x = lax.while_loop(lambda own: own[0] < times, step, (0, x))[1]
        return jax.checkpoint(jnp.dot)(x, w) if name == "a" and times > 1 else None

    def run(function, w):
        return jax.jvp(lambda x: function(w, x, times=2, name="a"), (x,), (x,))

    assert_close(run(lift(function), q), run(function, reals(q)))


def test_a_returned_weight_stays_quantized(rng):
    q, _ = weight(rng, (4, 8), "int4")
    same, moved, text = lift(lambda w: (jax.jit(lambda w: w.T)(w).T, w.T, "text"))(q)
    assert same is q
    assert text == "text"
    assert_close(moved, reals(q).T)


def layer(x, own):
    return jnp.tanh(x @ own["w"] * own["g"][None] + own["b"][None]), None


def stacked_layers(rng, count, width):
    shapes = {"w": (count, width, width), "b": (count, width), "g": (count, width)}
    return {name: floats(rng, *shape) / 4 for name, shape in shapes.items()}


@pytest.mark.parametrize(
    "recipe",
    [
        "nf4",
        pytest.param("w8", marks=thorough),
        pytest.param({"default": {"weights": {"granularity": "tensor"}}}, marks=exhaustive),
    ],
)
def test_scan_and_vmap_take_a_stack_apart(rng, recipe):
    stack, x = jqnn.quantize_params(stacked_layers(rng, 3, 80), recipe), floats(rng, 2, 80)

    @jax.jit(static_argnums=0)
    def run(layer, stack):
        return lax.scan(layer, x, stack)[0], jax.vmap(layer, (None, 0))(x, stack)[0]

    assert_close(run(lift(layer), stack), run(layer, reals(stack)))


@thorough
@pytest.mark.parametrize("form", ["scan", "loop"])
def test_a_gradient_keeps_no_copy_of_a_stack(rng, form):
    stack = jqnn.quantize_params(stacked_layers(rng, 16, 256), "nf4")

    def loss(x, stack):
        if form == "scan":
            return lax.scan(layer, x, stack)[0].sum()
        for index in range(16):
            x, _ = layer(x, {name: own[index] for name, own in stack.items()})
        return x.sum()

    assert share_of_floats(lift(loss), floats(rng, 4, 256), stack, values=stack["w"].size) < 0.3


def test_the_type_of_the_other_floats_is_kept(rng):
    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), stacked_layers(rng, 2, 32))
    stack, x = jqnn.quantize_params(half, "w8"), floats(rng, 2, 32).astype(jnp.bfloat16)
    found = lift(lambda stack: lax.scan(layer, x, stack)[0])(stack)
    assert_close(found, lax.scan(layer, x, reals(stack, jnp.bfloat16))[0], 0.03)
    assert lift(lambda w: w.dtype, dtype=jnp.float16)(stack["w"]) == jnp.float16


@thorough
def test_symbolic_sizes(rng):
    q, _ = weight(rng, (64, 96), "int4", 32)

    def function(w, ids):
        return (w[ids] + w[None, : ids.shape[1]]) @ w.T

    shape = export.symbolic_shape("b, t", constraints=["t <= 64"])
    exported = export.export(jax.jit(lift(function)))(q, jax.ShapeDtypeStruct(shape, np.int32))
    assert_close(exported.call(q, IDS), function(reals(q), IDS))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 8), (8, 6)),
        pytest.param((8,), (8,), marks=thorough),
        pytest.param((2, 1, 3, 8), (4, 8, 6), marks=thorough),
        pytest.param((8,), (4, 8, 6), marks=exhaustive),
    ],
)
def test_the_matmul_operator(rng, left, right):
    (a, x), (b, y) = (weight(rng, shape, "int4") for shape in (left, right))
    x, y = np.float32(x), np.float32(y)
    for found in (x @ b, jnp.asarray(x) @ b, jax.jit(lambda x, b: x @ b)(x, b), a @ y):
        assert_close(found, x @ y)
    assert (jnp.asarray(x, jnp.bfloat16) @ b).dtype == jnp.bfloat16


@pytest.mark.parametrize(
    "use",
    [
        lambda x, q: jnp.einsum("i,io", x, q),
        lambda x, q: jnp.take(q, 0, 0),
        lambda x, q: lax.dot(x, q),
        lambda x, q: jnp.asarray(q),
        lambda x, q: q.astype(x.dtype),
        lambda x, q: x * q,
        lambda x, q: np.ones(8) + q,
        lambda x, q: lift(lambda x: jnp.dot(x, q))(x),
    ],
)
def test_a_bare_use_names_lift(rng, use):
    with pytest.raises((TypeError, AttributeError), match=r"jqnn\.lift"):
        use(jnp.ones(8), weight(rng, (8, 8), "nf4")[0])


def test_bad_input_is_named(rng):
    with pytest.raises(TypeError, match="function must be a function or a module, got 3"):
        lift(3)
    with pytest.raises(ValueError, match="dtype must be a float type, got int8"):
        lift(jnp.dot, dtype=jnp.int8)
    with pytest.raises(ValueError, match=r"cannot multiply the shapes \(2, 1\) and \(8, 8\)"):
        jnp.ones((2, 1)) @ weight(rng, (8, 8), "nf4")[0]


def test_a_gradient_has_a_repr(rng):
    q, _ = weight(rng, (8, 8), "nf4", 4)
    gradient = jax.grad(lambda q: (jnp.ones(8) @ q).sum(), allow_int=True)(q)
    assert "scale=float32[8, 2], zero_point=float0[8, 2]" in repr(gradient)
    for tree in (jax.tree.map(lambda _: None, q), jax.eval_shape(lambda: q)):
        assert repr(tree).startswith("QTensor(")
