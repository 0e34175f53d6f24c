"""Float steps, faulty inputs and newer fields of TFLite files."""

import numpy as np
import pytest
import tflite

from jqnn.interop import from_tflite
from tests.interop.tflite_files import File, Tensor, constant
from tests.interop.tflite_measure import pairs

PIXELS = np.arange(256, dtype="float32").reshape(2, 128)
PLAIN = {"fused_activation_function": "NONE"}
f32 = np.float32


def scaled_pixels():
    f = File()
    x = f.input(PIXELS)
    quotient = f.op("DIV", [x, f32(255)], **PLAIN)
    centred = f.op("SUB", [f.op("MUL", [x, f32(1 / 127.5)], **PLAIN), f32(1)], **PLAIN)
    folded = f.op("ADD", [quotient, f.op("DIV", [PIXELS[0], f32(255)], **PLAIN)], **PLAIN)
    for y in (quotient, centred, folded):
        f.op("QUANTIZE", [y], Tensor("int8", 2 / 255))
    return f


def test_steps_before_a_quantizer_round_one_by_one(tmp_path):
    f = scaled_pixels()
    reals = PIXELS * f32(1 / 127.5) - 1, PIXELS / 255 + PIXELS[0] / 255
    found = from_tflite(f.write(tmp_path / "scaled.tflite"))(PIXELS)
    for codes, y in zip(found, (PIXELS / 255, *reals), strict=True):
        steps = np.float64(y / f32(2 / 255))
        expected = np.trunc(steps + np.copysign(0.5, steps)).clip(-128, 127)
        np.testing.assert_array_equal(codes, expected)


@pytest.mark.oracles
def test_float_steps_and_casts_are_the_runtimes(tmp_path):
    pytest.importorskip("ai_edge_litert")
    f = scaled_pixels()
    x, odd = f.input(PIXELS / 50 + 0.1), f.input(f32([[np.nan, -2.5, 300.7, 3e9]] * 2))
    f.op("HARD_SWISH", [x])
    f.op("RSQRT", [x])
    for dtype in ("int8", "uint8", "int32"):
        f.op("CAST", [odd], dtype)
    for name, (found, expected) in pairs(f, tmp_path).items():
        np.testing.assert_array_equal(found, expected, name)


@pytest.mark.parametrize("operator", ["GATHER", "GATHER_ND", "EMBEDDING_LOOKUP"])
def test_an_index_past_a_table_spoils_its_example_alone(operator, tmp_path):
    f, ids = File(), np.int32([[2], [3], [-1], [0]])
    table = constant(np.int8([[1, 2], [3, 4], [5, 6]]), 0.5)
    given = f.input(ids[:, 0] if operator == "EMBEDDING_LOOKUP" else ids)
    operands = [given, table] if operator == "EMBEDDING_LOOKUP" else [table, given]
    f.op("DEQUANTIZE", [f.op(operator, operands, table.like())], "float32")
    found = from_tflite(f.write(tmp_path / "table.tflite"))(*f.feeds).reshape(4, 2)
    np.testing.assert_array_equal(found, [[2.5, 3], [np.nan] * 2, [np.nan] * 2, [0.5, 1]])


@pytest.mark.parametrize("operator", ["MUL", "SQRT", "FLOOR_DIV"])
def test_other_inputs_without_a_result_spoil_their_example(operator, tmp_path):
    f = File()
    if operator == "SQRT":
        y = f.op("SQRT", [f.input(np.int8([[1], [-1]]), 1.0)])
    else:
        x = f.input(np.int64([[1], [70_000 if operator == "MUL" else 0]]))
        y = f.op(operator, [x, x])
    f.op("CAST", [y], "float32")
    found = from_tflite(f.write(tmp_path / "faulty.tflite"))(*f.feeds)
    np.testing.assert_array_equal(found, [[1], [np.nan]])


@pytest.mark.parametrize(
    ("kind", "place", "named"),
    [
        ("FullyConnectedOptions", 5, "the field quant_spec"),
        ("FullyConnectedOptions", 6, "the unknown field 6 of FullyConnectedOptions"),
        ("Tensor", 10, "the field external_buffer"),
        ("Tensor", 11, "the unknown field 11 of Tensor"),
        ("QuantizationParameters", 7, "the unknown field 7 of QuantizationParameters"),
    ],
)
def test_a_field_of_a_newer_schema_is_refused(kind, place, named, tmp_path, monkeypatch):
    def start(builder):
        content = builder.CreateByteVector(b"spec")
        builder.StartObject(place + 1)
        builder.PrependUOffsetTRelativeSlot(place, content, 0)

    f = File()
    x = f.input(np.ones((1, 2), "int8"), 0.5)
    f.op("FULLY_CONNECTED", [x, constant(np.ones((3, 2), "int8"), 0.5), None], **PLAIN)
    with monkeypatch.context() as patch:
        patch.setattr(tflite, f"{kind}Start", start)
        path = f.write(tmp_path / "newer.tflite")
    with pytest.raises(ValueError, match=f"FULLY_CONNECTED with {named}, at 'fully_connected_0_0'"):
        from_tflite(path)
