"""What `from_tflite` gives, without LiteRT."""

import jax
import numpy as np
import pytest

import jqnn
from jqnn.interop.ports import Port, ports
from jqnn.interop.tflite_in import from_tflite
from tests.interop.tflite_draws import Draw
from tests.interop.tflite_files import File, Tensor, constant, write
from tests.interop.tflite_lstm_cases import lstm
from tests.interop.tflite_sparse_cases import pruned, sparse

RNG = np.random.default_rng(0)
X = RNG.integers(-128, 128, (5, 4, 4, 2), np.int8)
KERNEL, BIAS = RNG.integers(-9, 9, (3, 2, 2, 2), np.int8), np.int32([40, -300, 7])
SCALES = np.float32([0.25, 0.125, 0.5])


def reference(x):
    """The network in NumPy. Its multipliers are powers of two, so each rounding is easy."""
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(int) - 3, (2, 2), (1, 2))
    sums = np.einsum("nyxchw,ohwc->nyxo", windows, KERNEL.astype(int)) + BIAS
    halves = np.floor(sums / 2 + 0.5) * (2 * 0.5 * SCALES / 2)
    return np.clip(np.floor(halves + 0.5) - 100, -100, 127).astype(np.int8)


@pytest.fixture(scope="module")
def network():
    f = File()
    x = f.input(X, 0.5, 3, name="picture")
    weights = [constant(KERNEL, SCALES), constant(BIAS, SCALES / 2)]
    options = {"padding": "VALID", "stride_h": 1, "stride_w": 1}
    out = Tensor("int8", 2.0, -100, name="block/Relu;block/Conv2D")
    y = f.op("CONV_2D", [x, *weights], out, fused_activation_function="RELU", **options)
    f.op("RESHAPE", [y, [1, 27]], Tensor("int8", 2.0, -100, name="flat"))
    return f


@pytest.fixture(scope="module")
def path(network, tmp_path_factory):
    return network.write(tmp_path_factory.mktemp("tflite") / "network.tflite")


@pytest.fixture(scope="module")
def qmodel(path):
    return from_tflite(path)


@pytest.mark.thorough
def test_a_file_for_one_example_runs_at_any_batch_size(qmodel):
    expected = reference(X).reshape(5, 27)
    assert len(np.unique(expected)) > 30
    np.testing.assert_array_equal(qmodel(X), expected, strict=True)
    np.testing.assert_array_equal(jax.vmap(qmodel)(X[:, None])[:, 0], expected)


def test_layers_and_ports_are_named_after_tensors(qmodel):
    assert list(qmodel.layers) == ["block/Relu"]
    assert "block/Relu" in str(qmodel.summary())
    weight = qmodel.layers["block/Relu"].weight
    np.testing.assert_array_equal(weight.values, KERNEL.transpose(1, 2, 3, 0))
    assert ports(qmodel, "inputs") == [Port("picture", 0.5, 3)]
    assert ports(qmodel, "outputs") == [Port("flat", 2.0, -100)]


def test_it_survives_saving(qmodel, tmp_path):
    jqnn.save(qmodel, tmp_path / "model.jqnn")
    np.testing.assert_array_equal(jqnn.load(tmp_path / "model.jqnn")(X), qmodel(X))


def test_weights_can_follow_the_flatbuffer(network, qmodel, tmp_path):
    path = network.write(tmp_path / "large.tflite", by_offset=True)
    assert path.read_bytes().endswith(np.int32([1, 27]).tobytes())
    np.testing.assert_array_equal(from_tflite(path)(X), qmodel(X))


def test_float_io_converts_inside_the_model(path):
    qmodel = from_tflite(path, outputs=["block/Relu;block/Conv2D"], float_io=True)
    (y,) = qmodel((X.astype(np.float32) - 3) / 2)
    np.testing.assert_array_equal(y, (reference(X).astype(np.float32) + 100) * 2, strict=True)
    assert ports(qmodel, "inputs") == [Port("picture")]


@pytest.mark.parametrize(
    ("outputs", "error", "message"),
    [
        (["falt"], ValueError, "'falt'.*Did you mean 'flat'"),
        (["block/Relu"], ValueError, "Did you mean 'block/Relu;block/Conv2D'"),
        ([], ValueError, "at least one"),
        ("flat", TypeError, "list of tensor names, got 'flat'"),
    ],
)
def test_bad_outputs_are_refused(path, outputs, error, message):
    with pytest.raises(error, match=message):
        from_tflite(path, outputs=outputs)


def test_empty_and_repeated_names_become_unique(tmp_path):
    f = File()
    x = f.input(np.float32([[1.5, -2]]), name="x")
    for operator, name in [("NEG", "x"), ("ABS", ""), ("FLOOR", "x#1")]:
        f.op(operator, [x], Tensor("float32", name=name))
    qmodel = from_tflite(f.write(tmp_path / "names.tflite"))
    assert [port.name for port in ports(qmodel, "outputs")] == ["x#1#", "tensor#2", "x#1"]
    assert [y.tolist() for y in qmodel(*f.feeds)] == [[[-1.5, 2]], [[1.5, 2]], [[1, -2]]]


def test_each_example_gets_what_it_would_alone(tmp_path, both_widths):
    f = File()
    x = f.input(np.float32([[1, 5, 2], [9, 0, 3]]))
    f.op("SUM", [x, [0, 1]], keep_dims=False)
    f.op("ARG_MAX", [x, 1], "int64", output_type=4)
    sums, places = from_tflite(f.write(tmp_path / "sums.tflite"))(*f.feeds)
    assert (sums.tolist(), places.tolist()) == ([8, 12], [1, 0])


def test_a_file_for_several_examples_keeps_its_shapes(tmp_path):
    f = File()
    f.op("SUM", [f.input(np.ones((2, 3), np.float32), shape=(2, 3)), [0, 1]], keep_dims=False)
    assert from_tflite(f.write(tmp_path / "fixed.tflite"))(*f.feeds).tolist() == 6


def test_dynamic_sizes_stay_open_or_else_warn(tmp_path):
    f, signature = File(), {"shape_signature": np.int32([1, -1])}
    x = f.input(np.float32([[1, 2]]), fields=signature)
    y = f.op("ADD", [x, f.input(np.float32([[3, 5]]), fields=signature)])
    longer = np.ones((3, 7), np.float32)
    np.testing.assert_array_equal(from_tflite(f.write(tmp_path / "a"))(longer, longer), longer * 2)
    f.op("RESHAPE", [y, [1, 2, 1]])
    with pytest.warns(UserWarning, match=r"dynamic sizes, but the model keeps them as in \(1, 2\)"):
        qmodel = from_tflite(f.write(tmp_path / "b"))
    assert qmodel(*f.feeds).tolist() == [[[4], [7]]]


@pytest.fixture(scope="module")
def signatures(network, tmp_path_factory):
    f = File()
    f.op("SUB", [f.input(np.float32([[5, 1]]), name=name) for name in ("a:0", "b:0")])
    path = tmp_path_factory.mktemp("tflite") / "signatures.tflite"
    return write(path, [network, f], ["classify", "subtract"])


def test_each_signature_is_an_entry_point(signatures, qmodel, tmp_path):
    jqnn.save(from_tflite(signatures), tmp_path / "model.jqnn")
    entries, a, b = jqnn.load(tmp_path / "model.jqnn"), np.float32([[5, 1]]), np.float32([[2, 2]])
    assert list(entries) == ["classify", "subtract"]
    np.testing.assert_array_equal(entries["classify"](inputs_0=X), qmodel(X))
    subtract = entries["subtract"]
    for y in (
        subtract(a, inputs_1=b),
        subtract({"inputs_1": b, "inputs_0": a}),
        subtract(**{"b:0": b, "a:0": a}),
    ):
        assert y.tolist() == [[3, -1]]
    with pytest.raises(TypeError, match="one input under two of the names"):
        subtract(inputs_0=a, inputs_1=b, **{"a:0": a})


def test_one_signature_can_be_chosen(signatures, path):
    qmodel = from_tflite(signatures, signature="subtract", outputs=["outputs_0"])
    assert ports(qmodel, "outputs") == [Port("sub_0_0", key="outputs_0")]
    with pytest.raises(ValueError, match=r"'substract'.*Did you mean 'subtract'"):
        from_tflite(signatures, signature="substract")
    with pytest.raises(ValueError, match="outputs needs signature="):
        from_tflite(signatures, outputs=["flat"])
    with pytest.raises(ValueError, match="has no signatures"):
        from_tflite(path, signature="classify")


@pytest.mark.thorough
def test_an_lstm_goes_on_from_the_states_that_it_gave(tmp_path):
    f = Draw("int8", 2)
    x = f.x(6, 3)
    x.fields = {"shape_signature": np.int32([1, -1, 3])}
    out, path = lstm(f, x, 5, "cifg"), f.write(tmp_path / "lstm.tflite")
    whole, (codes,) = from_tflite(path), f.feeds
    assert "Nothing stayed float" in str(whole.summary())
    streaming = from_tflite(path, states=True)
    states, parts = (np.full((4, 5), out.zero_point, np.int8), np.zeros((4, 5), np.int16)), []
    for part in np.split(codes, 2, axis=1):
        y, *states = streaming(part, *states)
        parts.append(y)
    np.testing.assert_array_equal(np.concatenate(parts, 1), whole(codes))
    assert np.any(parts[1] != whole(codes)[:, :3])


@pytest.mark.parametrize(
    "form",
    [("ds",), ("ss", (), (1, 0), "uint8"), ("sddd", ((1, 4), (0, 2)), (0, 1, 3, 2), "uint16")],
)
def test_a_sparse_weight_is_held_dense(form, tmp_path):
    f = Draw("int8", 0)
    dense = pruned(f, (6, 8), 2)
    w = f.op("DENSIFY", [sparse(dense, *form, scale=0.01)])
    f.op("FULLY_CONNECTED", [f.x(8), w, None])
    (layer,) = from_tflite(f.write(tmp_path / "sparse.tflite")).layers.values()
    np.testing.assert_array_equal(layer.weight.values, dense.T)


def test_a_vector_quantized_along_a_missing_axis_warns_once(network, qmodel, tmp_path, monkeypatch):
    monkeypatch.setattr(network.nodes[0][1][2], "axis", 3)
    with pytest.warns(
        UserWarning, match="1 one-dimensional tensor a quantized_dimension"
    ) as caught:
        repaired = from_tflite(network.write(tmp_path / "micro.tflite"))
    assert len(caught) == 1
    np.testing.assert_array_equal(repaired(X), qmodel(X))


def test_the_person_detector_opens_with_one_warning(shared_data):
    with pytest.warns(UserWarning, match="14 one-dimensional tensors") as caught:
        from_tflite(shared_data / "models" / "tflm_person_detect.tflite", outputs=["input"])
    assert len(caught) == 1


@pytest.mark.thorough
def test_a_real_model_gives_the_sine_that_it_learned(shared_data):
    qmodel = from_tflite(shared_data / "models" / "tflm_hello_world_int8.tflite", float_io=True)
    x = np.linspace(0.5, 5.5, 20, dtype=np.float32)[:, None]
    np.testing.assert_allclose(qmodel(x), np.sin(x), atol=0.2)
