"""Files that `from_tflite` has to refuse."""

import contextlib
import dataclasses
import random
import warnings

import numpy as np
import pytest

from jqnn.interop.tflite_in import from_tflite
from jqnn.interop.tflite_in.reading import read
from tests.interop.tflite_draws import Draw
from tests.interop.tflite_files import Tensor, constant, write
from tests.interop.tflite_lstm_cases import lstm
from tests.interop.tflite_sparse_cases import sparse
from tests.test_fuzzing import TIMES


def small_file():
    f = Draw("float32", 0)
    x = f.x(3, 3, 2)
    y = f.op("CONV_2D", [x, *f.layer(x, (2, 2, 2, 2), 0)], **f.window(padding="SAME"))
    f.op("ADD", [f.op("RESIZE_BILINEAR", [y, [2, 2]]), f.op("TILE", [f.fixed(1), [2]])])
    return f


def newer_file(path, has_lstm=True):
    """It has signatures, int16 codes, an int64 bias and sparse weights."""
    first, second = Draw("int16", 0), Draw("int8", 0)
    x = first.x(4)
    _, bias = first.layer(x, (4, 4), 0, False)
    w = sparse(np.eye(4, dtype=np.int8), "dsd", ((1, 2),), index_type="uint8", scale=0.1)
    first.op("FULLY_CONNECTED", [x, first.op("DENSIFY", [w]), bias], **first.fused())
    x = second.x(2, 2)
    if has_lstm:
        lstm(second, x, 2, "cifg")
    else:
        second.op("RESHAPE", [x, [1, 4]])
    return write(path, [first, second], ["first", "second"])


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
    f.op("UNIDIRECTIONAL_SEQUENCE_LSTM", [x], Tensor("float32", name="h"))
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
        "  UNIDIRECTIONAL_SEQUENCE_LSTM with output_type='float32', input_type='float32', at 'h';",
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


@pytest.mark.parametrize(
    ("level", "changes", "message"),
    [
        (None, {"traversal_order": np.int32([0, 2, 1])}, r"the traversal order \[0, 2, 1\]"),
        (None, {"block_map": np.int32([2])}, r"the block map \[2\]"),
        (0, {"dense_size": 5}, "5 entries for 4"),
        (2, {"dense_size": 3}, "blocks of 3 along axis 1"),
        (1, {"format": 7}, "an unknown format"),
        (1, {"array_segments": [0, 1, 2, 4]}, "segments that do not divide"),
        (1, {"array_segments": [0, 3, 2, 3, 4]}, "segments that do not divide"),
        (1, {"array_indices": [0, 0, 1, 2]}, "an index outside an axis of 2"),
        (1, {"array_indices": [0, 0, 1, -1]}, "an index outside an axis of 2"),
        (1, {"array_segments": [0, 2, 2, 3, 4]}, "an index twice"),
        (1, {"array_segments": [0, 2, 3, 4, 5], "array_indices": [0, 1, 0, 1, 1]}, "has 8 bytes"),
    ],
)
def test_a_sparse_tensor_that_makes_no_sense_is_named(level, changes, message, tmp_path):
    f, w = Draw("int8", 0), sparse(np.eye(4, dtype=np.int8), "dsd", ((1, 2),))
    fields = w.fields["sparsity"][1]
    fields = fields if level is None else fields["dim_metadata"][level][1]
    for key, value in changes.items():
        fields[key] = ("Int32Vector", {"values": np.int32(value)}) if "array" in key else value
    f.op("DENSIFY", [w])
    with pytest.raises(ValueError, match=f"model.tflite.* corrupted: .*'t0'.* {message}"):
        from_tflite(f.write(tmp_path / "model.tflite"))


def test_a_small_file_cannot_stand_for_huge_weights(tmp_path):
    f = Draw("int8", 0)
    for _ in range(3):  # each of them alone is within the limit
        f.op("DENSIFY", [w := sparse(np.int8([[1]]), "ss")])
        w.shape = (2**12, 2**11)
    with pytest.raises(
        ValueError, match=r"model.tflite.*'t2', is past .* 16,777,216 bytes for a file"
    ):
        from_tflite(f.write(tmp_path / "model.tflite"))


@pytest.mark.parametrize(
    ("place", "changes", "message"),
    [
        (19, {"scale": 0.001}, "the cell's scale 0.001.* must be a power of two"),
        (19, {"scale": 2.0**-8}, "must be a power of two, 2..-15 to 2..-9"),
        (18, {"type": "int16"}, "must be variables of int8 and int16"),
        (3, {"type": "uint8"}, r"must be a constant int8\[4, 3\]"),
        (7, {"shape": (2, 4)}, r"must be a constant int8\[4, 4\]"),
        (14, None, "it lacks its input 14"),
    ],
)
def test_an_lstm_that_makes_no_sense_is_named(place, changes, message, tmp_path):
    f = Draw("int8", 0)
    lstm(f, f.x(2, 3), 4)
    inputs = f.nodes[0][1]
    inputs[place] = changes and dataclasses.replace(inputs[place], **changes)
    with pytest.raises(ValueError, match=rf"\(UNIDIRECTIONAL_SEQUENCE_LSTM\): .*{message}"):
        from_tflite(f.write(tmp_path / "model.tflite"))


def test_two_signatures_cannot_share_a_key(tmp_path):
    with pytest.raises(ValueError, match="corrupted: it has two signatures called 'same'"):
        from_tflite(write(tmp_path / "model.tflite", [small_file()] * 2, ["same"] * 2))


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


@pytest.mark.parametrize(
    ("load", "trials"), [(read, 300), pytest.param(from_tflite, 40, marks=pytest.mark.thorough)]
)
def test_damage_to_the_newer_parts_loads_or_gives_a_value_error(load, trials, tmp_path):
    path, draw = newer_file(tmp_path / "model.tflite", has_lstm=load is read), random.Random(0)
    content, loaded = path.read_bytes(), 0
    for trial in range(trials * TIMES):
        at = draw.randrange(8, len(content))
        changed = bytes([draw.choice([0, 1, 2, 0x7F, 0xFF])]) + content[at + 1 :]
        path.write_bytes(content[:at] + (changed if trial % 8 else b""))
        with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
            load(path)
            loaded += 1
    assert 0 < loaded < trials * TIMES
