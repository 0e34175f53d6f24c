import dataclasses
import gc
import math
import re
import weakref
from html.parser import HTMLParser
from xml.etree import ElementTree

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jqnn
from jqnn.analysis import report_meter
from jqnn.analysis.report import LayerReport
from jqnn.calibration import fidelity
from tests import models
from tests.models import normal, weight

thorough = pytest.mark.thorough
SHAPES = {"a": (16, 32), "b": (32, 32), "c": (32, 4)}
PARAMS = {
    name: {"kernel": weight(seed, *shape), "bias": normal(seed + 5, 1, shape[1]) / 4}
    for seed, (name, shape) in enumerate(SHAPES.items())
}
CALIBRATION, ROWS = normal(10, 64, 16), normal(11, 50, 16)


def net(params, x, activation=jax.nn.relu):
    for name in SHAPES:
        x = x @ params[name]["kernel"] + params[name]["bias"]
        x = x if name == "c" else activation(x)
    return x


def quantized(*rules, model=net, **recipe):
    recipe = {"rules": list(rules), **recipe}
    return jqnn.quantize_model(model, [CALIBRATION], recipe, variables=PARAMS)


def by_name(report):
    return {layer.name: layer for layer in report.layers}


def db(exact, found):
    return 10 * np.log10(np.square(exact).sum() / np.square(exact - found).sum())


def reals(q):
    codes, zero_point = np.asarray(q.values, float), np.asarray(q.qparams.zero_point, float)
    return (codes - zero_point) * np.asarray(q.qparams.scale, float)


def float_tensors(x):
    """The input of each layer of `net`, and its output."""
    tensors = [x.astype(float)]
    for name in SHAPES:
        y = tensors[-1] @ PARAMS[name]["kernel"] + PARAMS[name]["bias"]
        tensors.append(y if name == "c" else np.maximum(y, 0))
    return tensors


def rounded(x, seen):
    """`x` on the 256 levels that span what calibration has seen, and the share past them."""
    low, high = min(seen.min(), 0), max(seen.max(), 0)
    scale = (high - low) / 255
    first, steps = np.round(low / scale), np.round(x / scale)
    kept = np.clip(steps, first, first + 255)
    return kept * scale, np.mean(kept != steps)


@pytest.fixture(scope="module")
def qmodel():
    return quantized({"match": "b", "weights": {"bits": 3}})


@pytest.fixture(scope="module")
def result(qmodel):
    return jqnn.report(net, qmodel, [ROWS * 1.5], variables=PARAMS)


def test_every_figure_against_numpy(qmodel, result):
    tensors, seen = float_tensors(ROWS * 1.5), float_tensors(CALIBRATION)
    accumulated, _ = rounded(tensors[0], seen[0])
    for index, name in enumerate(SHAPES):
        found, held = by_name(result)[name], qmodel.layers[name]
        x, input_clipped = rounded(tensors[index], seen[index])
        alone, accumulated = (v @ reals(held.weight) + reals(held.bias) for v in (x, accumulated))
        output_clipped = None
        if name != "c":
            alone = np.maximum(alone, 0)
            accumulated, _ = rounded(np.maximum(accumulated, 0), seen[index + 1])
            _, output_clipped = rounded(tensors[index + 1], seen[index + 1])
        assert found.sqnr_alone_db == pytest.approx(db(tensors[index + 1], alone), abs=1e-3)
        assert found.sqnr_accumulated_db == pytest.approx(
            db(tensors[index + 1], accumulated), abs=1e-3
        )
        assert found.input_clipped == input_clipped > 0
        assert found.output_clipped == output_clipped
        bits, (depth, width) = 3 if name == "b" else 8, SHAPES[name]
        assert (found.index, found.op, found.weight_bits, found.input_bits) == (
            index,
            "linear",
            bits,
            8,
        )
        # Each channel has a weight scale and zero point, and a bias with its own two.
        assert found.packed_nbytes == depth * width * bits // 8 + width * (4 + 1 + 3 * 4)
    assert result.sqnr_db == pytest.approx(db(tensors[-1], accumulated), abs=1e-3)
    assert result.agreement == np.mean(tensors[-1].argmax(1) == accumulated.argmax(1)) < 1
    assert (result.examples, result.packed_nbytes) == (50, qmodel.packed_nbytes)
    alone = [layer.sqnr_alone_db for layer in result.layers]
    assert alone == sorted(alone)


@pytest.mark.sampled(quick=0, thorough=1)
@pytest.mark.parametrize(
    ("name", "part", "activation"),
    [
        ("b", "activations", jax.nn.relu),
        pytest.param("b", "weights", jax.nn.relu, marks=thorough),
        pytest.param("a", "weights", jax.nn.gelu, marks=thorough),
        pytest.param("c", "activations", jax.nn.leaky_relu, marks=thorough),
    ],
)
def test_the_damaged_layer_ranks_first_and_its_neighbours_are_clean(name, part, activation):
    def model(params, x):
        return net(params, x, activation)

    qmodel = quantized({"match": name, part: {"bits": 3}}, model=model, check=False)
    worst, *others = jqnn.report(model, qmodel, [CALIBRATION], variables=PARAMS).layers
    assert worst.name == name
    assert worst.sqnr_alone_db < 20 < 35 < others[0].sqnr_alone_db


def assert_same(a, b):
    assert dataclasses.astuple(a)[1:] == pytest.approx(dataclasses.astuple(b)[1:], abs=1e-3)
    for x, y in zip(a.layers, b.layers, strict=True):
        assert dataclasses.asdict(x) == pytest.approx(dataclasses.asdict(y), abs=1e-3)


@pytest.mark.thorough
def test_a_saved_model_streams_in_pieces_of_one_size(qmodel, result, tmp_path, monkeypatch):
    monkeypatch.setattr(report_meter, "_MOST_INPUT_BYTES", ROWS[:8].nbytes)
    measure, sizes, given = report_meter.ReportMeter._measure, [], []
    monkeypatch.setattr(
        report_meter.ReportMeter, "_measure", lambda *a: sizes.append(len(a[-1])) or measure(*a)
    )

    def batches():
        for rows in np.split(ROWS * 1.5, [23, 23, 24, 40]):
            gc.collect()
            assert not any(earlier() is not None for earlier in given[:-2])
            given.append(weakref.ref(batch := rows.copy()))
            yield batch, "labels"

    jqnn.save(qmodel, tmp_path / "m.jqnn")
    loaded = jqnn.load(tmp_path / "m.jqnn")
    assert_same(
        jqnn.report(net, loaded, batches(), variables=PARAMS, inputs=lambda b: b[0]), result
    )
    assert sizes == [8]


@pytest.mark.thorough
def test_a_skipped_layer_adds_nothing_of_its_own():
    found = jqnn.report(net, quantized({"match": "b", "skip": True}), [ROWS], variables=PARAMS)
    last = found.layers[-1]
    assert (last.name, last.sqnr_alone_db, last.packed_nbytes) == ("b", math.inf, 4 * 33 * 32)
    assert 20 < last.sqnr_accumulated_db < 50
    assert {last.weight_bits, last.input_bits, last.input_clipped, last.output_clipped} == {None}
    assert re.search(r"\nb +1 +inf +[\d.]+ +- +- +float +4,224\n", str(found))


def _fused(activation):
    model = lambda params, x: net(params, x, activation)  # noqa: E731
    return model, PARAMS, CALIBRATION, {"fuse_activations": "all"}


def _half(x):
    w = jnp.asarray(weight(0, 16, 16), jnp.bfloat16)
    return jax.nn.relu(x.astype(jnp.bfloat16) @ w) @ w


# Each has its own colour. Pooled noise is all offset, which a report does not count as signal.
PICTURES = normal(0, 8, 8, 8, 3) + normal(1, 8, 1, 1, 3)
FIRST = PICTURES.transpose(0, 3, 1, 2)
CASES = {
    "nnx": lambda: (models.nnx_net(), None, PICTURES, "w8a8"),
    "linen": lambda: (*models.linen_net(), PICTURES, "w8a8"),
    "equinox": lambda: (eqx.filter_vmap(models.equinox_net()), None, FIRST, "w8a8"),
    "channels first": lambda: (models.residual_cnn(True), None, FIRST, "w8a8"),
    "several inputs": lambda: (models.everything, None, models.everything_batch(32), "w8a8"),
    "fused leaky_relu": lambda: _fused(jax.nn.leaky_relu),
    "fused gelu": lambda: _fused(jax.nn.gelu),
    "litert": lambda: (net, PARAMS, CALIBRATION, {"numerics": "litert"}),
    "equalized": lambda: (net, PARAMS, CALIBRATION, "w8a8-accurate"),
    "bfloat16": lambda: (_half, None, CALIBRATION, "w8a8"),
}


@pytest.mark.sampled(quick=0, thorough=1)
@pytest.mark.parametrize("case", CASES)
def test_any_model(case):
    model, variables, batch, recipe = CASES[case]()
    qmodel = jqnn.quantize_model(model, [batch], recipe, variables=variables)
    found = jqnn.report(model, qmodel, [batch], variables=variables)
    assert sorted(found.layers, key=lambda layer: layer.index)[0].name == next(iter(qmodel.layers))
    assert by_name(found).keys() == qmodel.layers.keys()
    assert 30 < found.layers[0].sqnr_alone_db <= found.layers[-1].sqnr_alone_db < 60

    args = batch if isinstance(batch, tuple) else (batch,)
    call = getattr(model, "apply", model)
    outputs = (call(*args) if variables is None else call(variables, *args), qmodel(*args))
    direct = fidelity.Fidelity()
    direct.add(fidelity.output_sums(*map(jax.tree.leaves, outputs)))
    assert found.sqnr_db == pytest.approx(direct.sqnr_db, abs=0.5 if case == "bfloat16" else 0.01)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Two:
    z: jax.Array
    a: jax.Array


@pytest.mark.exhaustive
def test_classes_that_saving_reorders_and_sizes_that_vary(tmp_path):
    def model(two):
        y = two.z @ weight(0, 16, 4)
        return Two(jnp.where(jnp.arange(4)[None, None] == 0, -jnp.inf, y), two.a @ weight(1, 6, 1))

    batches = [Two(normal(t, 3, t, 16), normal(t, 3, 6)) for t in (5, 7)]
    qmodel = jqnn.quantize_model(model, batches, "w8a8")
    with pytest.warns(UserWarning, match="cannot hold the class"):
        jqnn.save(qmodel, tmp_path / "m.jqnn")
    found = jqnn.report(model, jqnn.load(tmp_path / "m.jqnn"), batches)
    assert_same(found, jqnn.report(model, qmodel, batches))
    assert (30 < found.sqnr_db < 60, found.examples) == (True, 6)
    assert found.agreement > 0.9


@thorough
def test_a_scalar_argument_tied_weights_and_a_bounded_size():
    w, positions = weight(0, 16, 16), normal(1, 1, 32, 16)

    def model(gain, x):
        return gain * (jax.nn.relu((x + jnp.asarray(positions)[:, : x.shape[1]]) @ w) @ w)

    batches = [(2.0, normal(0, 2, 9, 16)), (3.0, normal(1, 3, 4, 16))]
    qmodel = jqnn.quantize_model(
        model, batches, "w8a8", shapes=("", "b, t, 16"), constraints=["t <= 32"]
    )
    found = jqnn.report(model, qmodel, batches)
    exact, own = (np.concatenate([f(*b).ravel() for b in batches]) for f in (model, qmodel))
    assert found.sqnr_db == pytest.approx(db(exact, own), abs=0.01)
    assert (found.examples, len(found.layers)) == (5, 2)


@thorough
def test_a_layer_whose_sums_fit_only_by_its_weights():
    w, x = weight(0, 40_000, 3), normal(0, 2, 40_000)

    def model(x):
        return x @ w

    qmodel = jqnn.quantize_model(model, [x], "w8a8")
    (layer,) = jqnn.report(model, qmodel, [x]).layers
    assert layer.sqnr_alone_db == pytest.approx(db(x.astype(float) @ w, qmodel(x)), abs=0.01)


def _with(name, **changes):
    return {**PARAMS, name: {**PARAMS[name], **changes}}


OTHERS = {n: {**PARAMS[n], "kernel": weight(20, *SHAPES[n])} for n in SHAPES}
WIDER = _with("c", kernel=weight(0, 32, 5), bias=normal(0, 1, 5))


@pytest.mark.parametrize(
    ("model", "variables", "message"),
    [
        (models.mlp, None, "only model has layers 'linear_0', 'linear_1', and only qmodel has"),
        (net, WIDER, r"layer 'c' has shape \(32, 5\) in model, but \(32, 4\) in qmodel"),
        (net, OTHERS, "unrelated weights in layers 'a', 'b', 'c'"),
        (lambda p, x: {"y": net(p, x)}, PARAMS, "model returns .*'y'"),
        (lambda p, x: net(p, x)[:, :2], PARAMS, r"the outputs have shapes \[\(50, 2\)\] in model"),
        (lambda p, x: net(p, x[:1]), PARAMS, "input and output of layer 'a'"),
        (lambda p, x: net(p, x[:, :3]), PARAMS, "qmodel takes batch 0, but the model fails"),
    ],
)
def test_models_that_do_not_belong_together(qmodel, model, variables, message):
    with pytest.raises(ValueError, match=f"do not belong together: .*{message}"):
        jqnn.report(model, qmodel, [ROWS], variables=variables)


def test_weights_that_were_trained_further_warn(qmodel):
    variables = _with("a", kernel=PARAMS["a"]["kernel"] + 0.3 * OTHERS["a"]["kernel"])
    with pytest.warns(UserWarning, match="other weights in layer 'a', by more"):
        jqnn.report(net, qmodel, [ROWS], variables=variables)


@pytest.mark.parametrize(
    ("batches", "error", "message"),
    [
        ([], ValueError, "batches is empty"),
        ([ROWS[:0]], ValueError, "batches is empty"),
        (ROWS, TypeError, r"pass \[batch\]"),
        ([(ROWS, ROWS)], TypeError, "batch 0 does not fit qmodel: .* To drop labels"),
        ([ROWS[:, :3]], ValueError, r"batch 0 does not fit qmodel: input 0 has shape \(50, 3\)"),
        ([ROWS, ROWS * 1e30], ValueError, "batch 1 makes the model compute .* in layer 'a'"),
    ],
)
def test_bad_batches(qmodel, batches, error, message):
    with pytest.raises(error, match=message):
        jqnn.report(net, qmodel, batches, variables=PARAMS)


def test_bad_models(qmodel):
    with pytest.raises(ValueError, match=r"^the model is in training mode"):
        jqnn.report(nnx.BatchNorm(16, rngs=nnx.Rngs(0)), qmodel, [ROWS])
    with pytest.raises(TypeError, match="model must be the float model, got QModel"):
        jqnn.report(qmodel, net, [ROWS])
    with pytest.raises(TypeError, match=r"qmodel must be a QModel, got .*m\.jqnn"):
        jqnn.report(net, "m.jqnn", [ROWS])


NAMES = [
    "</title></svg><script>alert(\"&\")</script><img src=x onerror='y'>",
    "\x1b[2J\n\u202e\ud800",
    "block/" * 60 + "end",
]


def made_up(names, figures):
    layers = [
        LayerReport(name, "conv", index, sqnr, sqnr, 1e-9, None, 8, 8, 10**index)
        for index, (name, sqnr) in enumerate(zip(names, figures, strict=True))
    ]
    return jqnn.Report(tuple(layers), math.inf, None, 1, 100)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, data):
        self.texts.append(data)


def test_names_are_escaped_everywhere(tmp_path):
    report, plain = made_up(NAMES, [1.0, 2.0, 3.0]), made_up("abc", [1.0, 2.0, 3.0])
    report.save_html(tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text("utf-8")
    assert report._repr_html_() in text
    found, expected = Page(report._repr_html_()), Page(plain._repr_html_())
    assert (found.tags, found.attributes) == (expected.tags, expected.attributes)
    assert {NAMES[0], r"\x1b[2J\n\u202e\ud800", NAMES[2]} <= set(found.texts)
    assert not {"script", "link", "img"} & Page(text).tags
    assert not {"src", "href"} & Page(text).attributes
    assert "url(" not in text

    lines = str(report).split("\n")
    assert len(lines) == 6
    assert all(line.isprintable() and len(line) < 140 for line in lines)
    assert "block/end " in lines[3]
    assert "<0.01%" in lines[3]


@pytest.mark.parametrize(
    "figures", [[-math.inf, -3.0, 250.0, math.inf], [math.inf] * 2, [30.0], [30.0, 30.0]]
)
def test_marks_stay_inside_the_plot_and_in_order(figures):
    text = made_up("abcd"[: len(figures)], figures)._repr_html_()
    svg = ElementTree.fromstring(re.search("<svg.*</svg>", text, re.DOTALL)[0])
    places = [float(dot.get("cx")) for dot in svg.iter("circle") if dot.get("r") == "3.5"]
    assert all(0 < x < float(svg.get("width")) for x in places)
    np.testing.assert_array_equal(
        *(np.unique(x, return_inverse=True)[1] for x in (places, figures))
    )


def test_no_layers_and_no_folder(tmp_path):
    report = made_up([], [])
    assert "0 layers" in str(report)
    assert "svg" not in Page(report._repr_html_()).tags
    with pytest.raises(FileNotFoundError, match="its folder does not exist"):
        report.save_html(tmp_path / "gone" / "page.html")
