"""Files that `from_tflite` has to refuse."""

import contextlib
import warnings

import numpy as np
import pytest

from jqnn.interop.tflite_in import from_tflite
from jqnn.interop.tflite_in.reading import read
from tests.interop.tflite_draws import Draw
from tests.interop.tflite_files import Tensor, constant


def small_file():
    f = Draw("float32", 0)
    x = f.x(3, 3, 2)
    y = f.op("CONV_2D", [x, *f.layer(x, (2, 2, 2, 2), 0)], **f.window(padding="SAME"))
    f.op("ADD", [f.op("RESIZE_BILINEAR", [y, [2, 2]]), f.op("TILE", [f.fixed(1), [2]])])
    return f


def test_one_error_lists_all_that_is_unsupported(tmp_path):
    f = Draw("float32", 0)
    x = f.x(4)
    hidden = f.op("NEG", [x], Tensor("float32", name="hidden"))
    for name in ("first", "second"):
        f.op("LSTM", [hidden], Tensor("float32", name=f"{name};fused"))
    f.op("TFLite_Detection_PostProcess", [hidden], Tensor("float32", name="boxes"))
    f.op("ADD", [x, x], fused_activation_function="TANH")
    f.op("ELU", [f.input(np.zeros((1, 4), np.int16), 0.1)])
    f.op("MUL", [x, Tensor("float32", shape=(4,), fields={"is_variable": True})])
    f.op("SUB", [x, Tensor("float32", shape=(4,), fields={"sparsity": ("SparsityParameters", {})})])
    f.op("CAST", [x], "complex64")
    f.op("CAST", [np.int64([2**40])], "float32")
    with pytest.raises(ValueError, match="uses 9 operators that jqnn does not support") as caught:
        from_tflite(f.write(tmp_path / "model.tflite", subgraphs=2))
    assert str(caught.value).splitlines()[1:] == [
        "  LSTM, at 'first', 'second';",
        "  the custom operator TFLite_Detection_PostProcess, at 'boxes';",
        "  ADD with fused_activation_function='TANH', at 'add_4_0';",
        "  ELU with output_type='int16', at 'elu_5_0';",
        "  MUL with a variable tensor, at 'mul_6_0';",
        "  SUB with a sparse tensor, at 'sub_7_0';",
        "  CAST with a tensor of type complex64, at 'cast_8_0';",
        "  CAST with int64 constants that need JAX's 64-bit mode, at 'cast_9_0';",
        "  more than one subgraph, at 'subgraph 1'",
    ]
    (y,) = from_tflite(f.write(tmp_path / "model.tflite"), outputs=["hidden"])(
        *f.feeds[:1], np.zeros((4, 4), np.int16)
    )
    np.testing.assert_array_equal(y, -f.feeds[0])


@pytest.mark.parametrize(
    ("operator", "operand", "message"),
    [
        ("RESHAPE", [5], r"node 'reshape_0_0' \(RESHAPE\)"),
        ("RESHAPE", Tensor("int32", shape=(1,)), "corrupted: nothing gives 't1' a value"),
        ("TILE", [2**20, 2**10], r"corrupted: .* would need the shape \(1048576, 4096\)"),
        ("GATHER", [1], "its indices .1. pass 1 values"),
        ("ADD", Tensor("float32", shape=(9**9,), data=b"1234"), "corrupted: .* has 4 bytes"),
        ("ADD", constant(np.int8([[1, 2]]), [1, 2], axis=0), "corrupted: .* 2 scales for axis 0"),
        ("ADD", constant(np.int8([1]), np.nan), "corrupted: .* not finite"),
    ],
)
def test_a_node_that_makes_no_sense_is_named(operator, operand, message, tmp_path):
    f = Draw("float32", 0)
    f.op(operator, [f.x(4), operand])
    with pytest.raises(ValueError, match=message):
        from_tflite(f.write(tmp_path / "model.tflite"))


def test_a_shape_cannot_depend_on_the_data(tmp_path):
    f = Draw("float32", 0)
    f.op("RESHAPE", [f.x(4), f.input(np.int32([4]), name="size")])
    with pytest.raises(ValueError, match="'size' must not depend on the data"):
        from_tflite(f.write(tmp_path / "model.tflite"))


def test_another_format_is_named(tmp_path):
    (path := tmp_path / "model.tflite").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match="Git LFS pointer"):
        from_tflite(path)


@pytest.mark.parametrize("by_offset", [False, True])
def test_a_file_cut_anywhere_is_called_truncated(by_offset, tmp_path):
    path = small_file().write(tmp_path / "model.tflite", by_offset=by_offset)
    content = path.read_bytes()
    # Zeros at the very end only pad the last string.
    for length in range(8, len(content) if by_offset else len(content.rstrip(b"\0"))):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="is truncated or corrupted"):
            from_tflite(path)


@pytest.mark.parametrize(
    ("load", "stride"), [(read, 5), pytest.param(from_tflite, 7, marks=pytest.mark.thorough)]
)
def test_a_changed_byte_loads_or_gives_a_value_error(load, stride, tmp_path):
    path = small_file().write(tmp_path / "model.tflite")
    content, places, loaded = path.read_bytes(), range(8, path.stat().st_size, stride), 0
    for place in places:
        path.write_bytes(content[:place] + b"\x7f" + content[place + 1 :])
        with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
            load(path)
            loaded += 1
    assert 0 < loaded < len(places)
