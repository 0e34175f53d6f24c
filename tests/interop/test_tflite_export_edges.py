"""What `to_tflite` does with float steps, other recipes, open sizes and bad input."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jqnn
from jqnn.graph.run import OPS
from jqnn.interop.building import build
from jqnn.interop.tflite_out import OPERATORS
from jqnn.model.qmodel import parts
from tests import models
from tests.interop.litert_running import Written
from tests.interop.random_programs import program
from tests.models import normal, weight

ROWS, TABLE = normal(0, 32, 16), normal(5, 7, 4)
LITERT = {"numerics": "litert", "target": "litert", "check": False}


def functions(x):
    positive, halves = abs(x) + 0.5, jnp.round(x * 4) / 2
    on_any = (jnp.sin, jnp.cos, jnp.exp, jnp.exp2, jnp.floor, jnp.ceil, jnp.sign, lax.erf, lax.erfc)
    named = (jax.nn.softplus, jax.nn.gelu, jax.nn.elu, jax.nn.relu6, jax.nn.silu, jax.nn.hard_swish)
    return [
        *(f(x) for f in (*on_any, *named, jnp.cbrt, jnp.expm1, jax.nn.leaky_relu)),
        *(f(positive) for f in (jnp.log, jnp.log1p, jnp.sqrt, lax.rsqrt)),
        *(x**3, positive**-2, positive**x, x % 0.7, jnp.tan(x / 4), jnp.clip(x, -0.5, 2)),
        *(
            lax.round(halves),
            jnp.round(halves),
            jnp.arctan2(x, positive),
            jnp.isfinite(jnp.log(halves)),
        ),
        *((1e10 * x).astype(jnp.int16), jax.nn.softmax(x, 1), jax.nn.standardize(x)),
    ]


def integers(x):
    n = (x * 50).astype(jnp.int8)
    wide, mask = n.astype(jnp.int32), x > 0
    return [
        *(n + n, n * n, -n, abs(n), wide // 7, wide % -5, n.max(1), n != 0, n <= 3),
        *(mask & (x < 1), mask ^ ~mask[:, ::-1], mask.any(1), mask.all(3), jnp.where(mask, n, -n)),
        *(jnp.pad(n, 1, constant_values=-3), lax.select_n(wide % 3, x, -x, x * 2), mask.argmax(1)),
    ]


def moves(x):
    t, ids = x.transpose(0, 3, 1, 2), (x[:, :, 0, 0] * 5).astype(jnp.int32)
    start = ids[0, 0]
    return [
        *(t.reshape(x.shape[0], -1), t[:, 1:, ::2, ::-1], *jnp.split(t, [1], 1), x[:, -1]),
        *(jnp.tile(t, (1, 2, 1, 3)), jnp.repeat(x, 2, 1), jnp.concatenate([t, t * 2], 2)),
        lax.pad(t, 1.5, [(0, 0, 0), (1, -1, 2), (0, 2, 1), (-1, 0, 0)]),
        jnp.broadcast_to(TABLE, (x.shape[0], *TABLE.shape)),
        *(jax.image.resize(x, (x.shape[0], 6, 9, 4), how) for how in ("nearest", "linear")),
        *(jnp.asarray(TABLE)[ids], jnp.take(TABLE, ids, 0), jnp.take(x, ids[0], 2, mode="clip")),
        lax.dynamic_slice_in_dim(x, start, 2, 2),
        lax.dynamic_update_slice_in_dim(x, -x[:, :, :2], start, 2),
        *(jnp.floor(t).argmax(1), t.argmin(3), *lax.top_k(t, 3), t.cumsum(2), t.prod(1), t.min()),
    ]


def windows(x):
    def pool(x, start, op, window, strides, padding):
        return lax.reduce_window(x, start, op, window, strides, padding)

    def conv(strides, padding, gaps=None, groups=1):
        kernel, layout = weight(0, 3, 2, 4 // groups, 8), ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, kernel, strides, padding, gaps, None, layout, groups)

    square, wide = (1, 2, 2, 1), [(0, 0), (1, 0), (1, 1), (0, 0)]
    return [
        pool(x, -np.inf, lax.max, (1, 3, 2, 1), square, "SAME"),
        pool(x, -np.inf, lax.max, (1, 2, 2, 2), (1, 1, 2, 1), wide),
        pool(x[0, 0, :, 0], np.inf, lax.min, (3,), (2,), "SAME"),
        pool(x, 0.0, lax.add, square, square, wide),
        pool(x, 0.0, lax.add, (1, 3, 3, 1), square, "SAME")
        / pool(jnp.ones_like(x), 0.0, lax.add, (1, 3, 3, 1), square, "SAME"),
        *(conv((2, 2), "SAME", groups=4), conv((1, 2), [(4, 1), (1, 1)], (2, 2), groups=2)),
        *(jnp.einsum("bhwc,bkwc->wbkh", x, x), jnp.einsum("bhwc,c->hb", x, TABLE[0])),
    ]


@pytest.mark.oracles
@pytest.mark.parametrize("ops", [functions, integers, moves, windows])
def test_float_steps_agree_with_jax(ops, tmp_path):
    model = build(ops, (normal(0, 2, 6, 5, 4),), ("b, 6, 5, 4",), metadata={})
    Written(model, tmp_path, sizes={"b": 3}).assert_close(normal(1, 3, 6, 5, 4))


def test_every_rule_is_for_an_op_of_the_graph():
    assert OPERATORS.keys() <= OPS.keys()


@pytest.mark.oracles
@pytest.mark.sampled(quick=0, thorough=6)
@pytest.mark.parametrize("seed", range(48))
def test_random_programs(seed, tmp_path):
    drawn = program(seed)
    wide = {"default": {"activations": {"dtype": "int16"}}} if seed % 3 == 2 else {}
    x = drawn.calibration
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        qmodel = jqnn.quantize_model(drawn.function, [x], LITERT | wide, shapes="b, ...")
    ops = {node.op for node in parts(qmodel)[0].graph.walk()}
    if lacking := [op for op in ops if op.startswith(("scatter", "sort"))]:
        with pytest.raises(ValueError, match=f"  {min(lacking)}: "):
            Written(qmodel, tmp_path)
        return
    written = Written(qmodel, tmp_path, sizes={"b": len(x)})
    ((y, wanted),) = written.pairs(x)
    if written.result.float_ops:  # the last bit of a float can turn a code
        assert np.mean(abs(y - wanted) > 1e-4 * abs(wanted).max(initial=0)) < 0.02 + 0.2 * bool(
            wide
        )
    else:
        np.testing.assert_array_equal(y, wanted, strict=True)


@pytest.mark.oracles
@pytest.mark.parametrize("recipe", ["w8", "w4"])
def test_weights_alone_stay_codes_in_the_file(recipe, tmp_path):
    table, w = normal(0, 600, 40), weight(1, 40, 200)
    ids = np.arange(24, dtype=np.int32).reshape(4, 6)

    def model(ids):
        return jnp.tanh(jnp.asarray(table)[ids] @ w)

    written = Written(jqnn.quantize_model(model, [ids], recipe), tmp_path)
    written.assert_close(ids[:3, :5] * 20)
    assert written.result.nbytes < (table.nbytes + w.nbytes) / 2


@pytest.mark.oracles
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"rescale": "channel"},
        {"activations": {"dtype": "uint8"}, "weights": {"symmetric": False}},
    ],
    ids=["w8a8", "rescaled", "unsigned"],
)
def test_other_recipes_are_near_and_say_so(settings, tmp_path):
    x = normal(0, 8, 8, 8, 3)
    qmodel = jqnn.quantize_model(models.residual_cnn(False), [x], {"default": settings})
    with pytest.warns(UserWarning, match="rounds as 'onnx'.* in float: .*linear_0.*'litert'"):
        written = Written(qmodel, tmp_path)
    assert jqnn.compare(qmodel(x), written.run(x)[0]).sqnr_db > 35


@pytest.mark.oracles
def test_pictures_may_have_any_size_that_needs_no_other_padding(tmp_path):
    def model(x, stride):
        layout = ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(x, weight(0, 3, 3, 3, 4), stride, "SAME", None, None, layout)
        return y.mean((1, 2))

    x, options = normal(0, 4, 8, 8, 3), {"shapes": "n, h, w, 3"}
    for stride in (1, 2):
        qmodel = jqnn.quantize_model(lambda x, s=stride: model(x, (s, s)), [x], LITERT, **options)
        ((y, wanted),) = Written(qmodel, tmp_path).pairs(normal(1, 2, 11, 6, 3))
        np.testing.assert_array_equal(y, wanted)


def test_a_size_that_the_file_cannot_keep_open_is_fixed_with_a_warning(tmp_path):
    def model(x):
        return (x + jnp.arange(x.shape[1], dtype=x.dtype)[None, :, None]) @ weight(0, 4, 4)

    def shape():
        entry = written.root.Subgraphs(0).Tensors(0)
        return entry.ShapeAsNumpy().tolist(), entry.ShapeSignatureAsNumpy().tolist()

    qmodel = jqnn.quantize_model(model, [normal(0, 8, 5, 4)], LITERT, shapes="n, t, 4")
    with pytest.warns(
        UserWarning, match=r"only float32\[n, 5, 4\].*sizes={'t': 5}. The cause: iota"
    ):
        written = Written(qmodel, tmp_path)
    assert shape() == ([1, 5, 4], [-1, 5, 4])
    written = Written(qmodel, tmp_path, sizes={"t": 9})
    assert shape() == ([1, 9, 4], [-1, 9, 4])

    qmodel = jqnn.quantize_model(lambda x: models.mlp(x) if x.size != 0 else x, [ROWS], LITERT)
    written = Written(qmodel, tmp_path)
    assert shape() == ([1, 16], [-1, 16])

    options = {"shapes": "n, 16", "constraints": ["n >= 2"]}
    qmodel = jqnn.quantize_model(models.mlp, [ROWS], LITERT, **options)
    with pytest.warns(UserWarning, match="cannot check the model's constraints"):
        Written(qmodel, tmp_path)
    with pytest.raises(ValueError, match="needs n >= 2"):
        Written(qmodel, tmp_path, sizes={"n": 1})


def test_one_error_names_all_that_cannot_be_written(tmp_path):
    def model(x):
        y = jnp.sort(x @ weight(0, 16, 8)) @ weight(1, 8, 8)
        return lax.while_loop(lambda y: y.max() < 9, lambda y: y + 1, y)

    (file := tmp_path / "m.tflite").write_text("the old file")
    qmodel = jqnn.quantize_model(model, [ROWS], models.unchecked("w8a8-dynamic"))
    with pytest.raises(ValueError, match="to_tflite cannot write") as caught:
        jqnn.interop.to_tflite(qmodel, file)
    for part in ("sort: after linear_0", "while", "use the recipe 'litert'): linear_0, linear_1"):
        assert part in str(caught.value)
    assert file.read_text() == "the old file"
    with pytest.raises(ValueError, match="no weights of the type nf4"):
        jqnn.interop.to_tflite(jqnn.quantize_model(models.mlp, [ROWS], "nf4"), file)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"input_dtype": "int4"}, ValueError, "input_dtype='int4'"),
        ({"input_dtype": "int8"}, ValueError, "input 'input', which the model reads as floats"),
        ({"output_dtype": "uint8"}, ValueError, "output 'output', which the model does not round"),
        ({"sizes": {"batsh": 1}}, ValueError, "Did you mean 'batch'"),
        ({"sizes": {"batch": 0}}, ValueError, r"sizes\['batch'\] must be at least 1, got 0"),
        ({"sizes": 1}, TypeError, "sizes must map"),
        ({"metadata": {"a": 1}}, TypeError, "metadata must map strings"),
        ({"input_names": ["a", "b"]}, ValueError, "input_names="),
    ],
)
def test_bad_arguments(options, error, message, tmp_path):
    qmodel = jqnn.quantize_model(lambda x: jnp.sqrt(abs(models.mlp(x * x))), [ROWS], LITERT)
    with pytest.raises(error, match=message):
        jqnn.interop.to_tflite(qmodel, tmp_path / "m.tflite", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"numerics": "onnx"}, "target: litert needs numerics: litert, got onnx"),
        ({"fuse_activations": "all"}, "needs fuse_activations: runtime"),
        ({"default": {"activations": {"mode": "dynamic"}}}, "'linear_0' with dynamic activations"),
        ({"default": {"weights": {"symmetric": False}}}, "weights with a zero point"),
        ({"rules": [{"match": ":last", "rescale": "channel"}]}, "'linear_1' with a rescaled input"),
    ],
)
def test_the_target_refuses_settings_without_a_kernel(change, message):
    with pytest.raises(ValueError, match=message):
        jqnn.quantize_model(models.mlp, [ROWS], LITERT | change)


def test_the_preset_repairs_with_sixteen_bits_and_saves(tmp_path):
    units = np.float32([[1, 1, 1, 200, 1, 1, 1, 1]])
    first, x = weight(0, 8, 32), normal(1, 256, 8)

    def model(x):
        y = jax.nn.relu(x @ (first[:, :8] * units)) @ (first * (units.T == 1))
        return jax.nn.hard_swish(y) @ weight(2, 32, 4)

    plain = jqnn.quantize_model(model, [x], LITERT)
    qmodel = jqnn.quantize_model(model, [x], "litert")
    assert jqnn.compare(model(x), plain(x)).sqnr_db < 15
    assert jqnn.compare(model(x), qmodel(x)).sqnr_db > jqnn.compare(model(x), plain(x)).sqnr_db + 8
    assert "16-bit activations" in {each.remedy.split(",")[0] for each in qmodel.summary().repairs}
    again = jqnn.quantize_model(model, [x], qmodel.summary().recipe)
    jqnn.save(again, tmp_path / "m.jqnn")
    written = Written(jqnn.load(tmp_path / "m.jqnn"), tmp_path)
    assert not written.result.float_ops
    np.testing.assert_array_equal(jqnn.interop.from_tflite(written.path)(x), qmodel(x))
