import numpy as np
import onnx
import pytest

from jqnn.interop import from_onnx
from tests.interop.onnx_files import Net, cnn, in_runtime

X = np.ones((2, 3, 16, 16), "float32")
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1234\n"


def test_one_error_lists_all_that_is_unsupported(tmp_path):
    net = Net()
    x = net.input([1, 1, 4, 4])
    outputs = [
        net.NonZero(x, name="find"),
        net.NonZero(x, name="find again"),
        net.ms_Whatever(x, name="custom"),
        net.Resize(x, None, np.float32([1, 1, 2, 2]), antialias=1, name="shrink"),
        net.Relu(x, sharpness=2, name="odd"),
        net.MaxPool(x, kernel_shape=[2, 2], results=2, name="pool")[1],
        net.Identity(np.array(["text"], object), name="words"),
    ]
    with pytest.raises(ValueError, match="uses 6 operators that jqnn does not support") as raised:
        from_onnx(net.save(tmp_path / "many.onnx", *outputs))
    for line in (
        "NonZero, at 'find', 'find again'",
        "com.microsoft.Whatever, at 'custom'",
        "Resize with antialias=1, at 'shrink'",
        "Relu with the attribute 'sharpness', at 'odd'",
        "MaxPool with outputs=2, at 'pool'",
        "Identity with the type object, at 'words'",
    ):
        assert line in str(raised.value)


def test_a_file_cut_anywhere_says_so(tmp_path):
    whole = cnn(path := tmp_path / "cut.onnx").read_bytes()
    for length in (
        *range(1, 12),
        *range(12, len(whole), 97),
        *range(len(whole) - 24, len(whole) - 19),
    ):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cut short"):
            from_onnx(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "It is empty"),
        (POINTER, "Git LFS pointer"),
        (b"\x1c\0\0\0TFL3" + bytes(40), "It is a TFLite model: use from_tflite"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"hello", "is not an ONNX model"),
    ],
)
def test_other_files_are_named(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        from_onnx(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda net, x: net.Reshape(x, net.Cast(x, to=7)), "shape must follow from constants"),
        (lambda net, x: net.Add(x, "nowhere"), "nothing defines the tensor 'nowhere'"),
        (lambda net, x: net.Add(net.Cast(x, to=7), 2**40), "within int32, got 1099511627776"),
        (lambda net, x: net.Mul(net.Cast(x, to=7), 1_000_003), "by up to 1,000,003.*X64"),
        (lambda net, x: net.Div(net.Cast(x, to=6), np.int32(0)), "divides an integer by zero"),
        (lambda net, x: net.Gather(x, 2), "indices 2 pass 2 values"),
        (lambda net, x: net.QuantizeLinear(x, 0.0), "scale must be positive"),
    ],
)
def test_a_node_that_cannot_run_is_named(tmp_path, make, message):
    net = Net()
    path = net.save(tmp_path / "bad.onnx", make(net, net.input([2])))
    with pytest.raises(ValueError, match=f"cannot import node '{net.nodes[-1].name}'.*{message}"):
        from_onnx(path)


def test_what_may_differ_from_the_runtime_warns(tmp_path):
    net = Net()
    codes = net.input([2, 1, 3, 3], "uint8")
    grown = net.Resize(codes, None, np.float32([1, 1, 2, 2]), mode="linear")
    path = net.save(tmp_path / "near.onnx", grown)
    with pytest.warns(UserWarning, match="step off"):
        model = from_onnx(path)
    x = net.codes(2, 1, 3, 3, dtype="uint8")
    np.testing.assert_allclose(model(x).astype(int), in_runtime(path, x)[0], atol=1)


def test_an_open_size_times_an_uneven_scale_is_refused(tmp_path):
    net = Net()
    y = net.Resize(net.input([2, "t"]), None, np.float32([1, 0.7]))
    with pytest.raises(ValueError, match=r"0\.7 times the open size t.*shapes="):
        from_onnx(net.save(tmp_path / "uneven.onnx", y))


def test_float64_is_not_narrowed_silently(tmp_path):
    net = Net()
    with pytest.warns(UserWarning, match="runs as float32"):
        from_onnx(net.save(tmp_path / "wide.onnx", net.Neg(net.input([2], "float64"))))


@pytest.fixture
def split(tmp_path):
    (tmp_path / "model").mkdir()
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    return cnn(tmp_path / "model" / "cnn.onnx", **options)


def relocated(path, location):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    path.write_bytes(model.SerializeToString())


def test_external_data_is_read_also_through_a_caches_links(split, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for file in split.parent.iterdir():
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    model = from_onnx(tmp_path / "snapshot" / split.name)
    np.testing.assert_allclose(model(X), *in_runtime(split, X), atol=1e-5)


def test_external_data_must_lie_in_the_models_folder(split, tmp_path):
    outside = split.with_name("weights.bin").rename(tmp_path / "weights.bin")
    split.with_name("link.bin").symlink_to(outside)
    for location in ("../weights.bin", str(outside), "link.bin"):
        relocated(split, location)
        with pytest.raises(ValueError, match="outside the model's folder"):
            from_onnx(split)


def test_broken_external_data_says_how(split):
    data = split.with_name("weights.bin")
    for content, message in ((data.read_bytes()[:-1], "cut short"), (POINTER, "LFS pointer")):
        data.write_bytes(content)
        with pytest.raises(ValueError, match=f"external data 'weights.bin'.*{message}"):
            from_onnx(split)
    data.unlink()
    with pytest.raises(FileNotFoundError, match=r"weights\.bin.*does not exist"):
        from_onnx(split)
