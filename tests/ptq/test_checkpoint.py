import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from safetensors.numpy import save_file

import jqnn
from jqnn.calibration import slabs
from tests.models import normal

BLOCKS = {"dtype": "int4", "granularity": "block", "block_size": 8}


def recipe(*rules, **weights):
    return {"default": {"weights": weights or BLOCKS}, "rules": list(rules)}


@pytest.fixture
def source(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def result(tmp_path):
    return tmp_path / "quantized.safetensors"


@pytest.fixture
def through(source, result):
    def run(tensors, *arguments, **options):
        save_file(tensors, source)
        jqnn.quantize_checkpoint(source, result, *arguments, **options)
        return jqnn.load_checkpoint(result)

    return run


def in_blocks(w, axis):
    """±7 steps for each 8 values along `axis`."""
    parts = np.split(np.float32(w), range(8, w.shape[axis], 8), axis)
    scales = [abs(part).max(axis, keepdims=True) / 7 for part in parts]
    return np.concatenate([np.round(p / s) * s for p, s in zip(parts, scales, strict=True)], axis)


def assert_holds(q, expected):
    np.testing.assert_allclose(jqnn.dequantize(q), expected, rtol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("shape", "out_axis", "in_axis"),
    [
        ((11, 21), 0, 1),
        ((21, 11), -1, 0),
        pytest.param((5, 21, 3, 1), 0, 1, marks=pytest.mark.thorough),
        pytest.param((3, 21, 5), -1, 1, marks=pytest.mark.thorough),
    ],
)
def test_blocks_run_along_the_inputs_across_slabs(through, monkeypatch, shape, out_axis, in_axis):
    monkeypatch.setattr(slabs, "SLAB", 90)
    w = normal(0, *shape)
    q = through({"w": w}, recipe(), out_axis=out_axis)["w"]
    assert (q.qparams.axis % len(shape), q.qparams.block_size) == (in_axis, 8)
    assert_holds(q, in_blocks(w, in_axis))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("weights", "out_axis", "over"),
    [
        (BLOCKS, 0, (1, 2, 3)),  # too few input channels for blocks
        ({"bits": 4}, -1, (0, 1, 2)),
        ({"dtype": "int4", "granularity": "tensor"}, -1, None),
    ],
)
def test_scales_for_channels_and_tensors(through, monkeypatch, weights, out_axis, over):
    monkeypatch.setattr(slabs, "SLAB", 90)
    w = normal(0, 5, 3, 2, 7)
    scale = abs(w).max(over, keepdims=True) / 7
    q = through({"w": w}, recipe(**weights), out_axis=out_axis)["w"]
    assert q.qparams.scale.size == scale.size
    assert_holds(q, np.round(w / scale) * scale)


@pytest.mark.sampled(thorough=2)
@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["uint2", "nf4", "float8_e5m2", "mxfp4", "mxfp8"])
def test_every_format_comes_back_as_it_was_rounded(through, dtype):
    w, settings = normal(0, 11, 21), BLOCKS | {"dtype": dtype, "symmetric": dtype != "uint2"}
    expected = jqnn.fake_quantize(w, jqnn.choose_qparams(w, dtype, axis=1, block_size=8))
    assert_holds(through({"w": w}, recipe(**settings))["w"], np.asarray(expected))


def test_half_floats_are_quantized_and_the_rest_is_copied(through, result):
    w = normal(0, 11, 21)
    halves = {"half": w.astype(np.float16), "brain": w.astype(ml_dtypes.bfloat16)}
    copied = {
        'odd "name"\\ é\n': w[0].astype(ml_dtypes.bfloat16),
        "token": w[None, :1],
        "steps": np.array(2**40),
        "ids": np.arange(6).reshape(2, 3),
        "mask": w > 0,
        "empty": np.zeros((0, 2, 3), np.float32),
        "block.0.kept.weight": w,
    }
    found = through(halves | copied, recipe({"match": "block.*.kept", "skip": True}))
    assert found.keys() == halves.keys() | copied.keys()
    for name, tensor in halves.items():
        error = abs(np.asarray(jqnn.dequantize(found[name])) - np.float32(tensor))
        assert found[name].dtype == ml_dtypes.int4
        assert (error <= abs(w).max(1, keepdims=True) / 13.5).all()
    for name, tensor in copied.items():
        np.testing.assert_array_equal(found[name], tensor, strict=True)
    np.testing.assert_array_equal(safetensors.numpy.load_file(result)["ids/copy"], copied["ids"])


def test_tables_keep_their_layout_and_a_tied_one_is_the_head(through):
    wide = recipe({"match": ":head", "weights": {"dtype": "int8"}})
    tensors = {"wte.weight": normal(0, 11, 21), "wpe.weight": normal(1, 4, 21)}
    found = through(tensors, wide, out_axis=-1)
    assert found["wte.weight"].dtype == np.int8
    assert_holds(found["wpe.weight"], in_blocks(tensors["wpe.weight"], 1))

    tensors = {"words": tensors["wte.weight"], "lm_head/kernel": normal(1, 21, 11)}
    found = through(tensors, wide, out_axis=-1, embeddings=["words"])
    assert found["lm_head/kernel"].dtype == np.int8
    assert_holds(found["words"], in_blocks(tensors["words"], 1))


def test_w4_takes_few_bits_and_holds_neither_source_nor_result(source, result, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB", 2**15)
    save_file({"w": normal(0, 32, 1024)}, source)
    jqnn.quantize_checkpoint(source, result)  # compiles
    save_file({"w": normal(0, 4096, 1024)}, source)
    tracemalloc.start()
    try:
        jqnn.quantize_checkpoint(source, result)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < result.stat().st_size < 4096 * 1024 * 4.7 / 8


def test_shards_by_folder_and_by_index(tmp_path, result):
    tensors = {"a": normal(0, 11, 21), "b": normal(1, 11, 21)}
    for name, tensor in tensors.items():
        save_file({name: tensor}, tmp_path / f"{name}.safetensors")

    def check(source):
        jqnn.quantize_checkpoint(source, result, recipe())
        found = jqnn.load_checkpoint(result)
        assert found.keys() == tensors.keys()
        assert_holds(found["b"], in_blocks(tensors["b"], 1))

    def index(**places):
        file = tmp_path / "model.safetensors.index.json"
        file.write_text(json.dumps({"weight_map": places}))
        return file

    check(tmp_path)
    check(tmp_path)  # now beside its result
    save_file(tensors, tmp_path / "whole.safetensors")
    with pytest.raises(ValueError, match="tensor 'a' is in both"):
        check(tmp_path)
    check(index(a="a.safetensors", b="b.safetensors"))
    check(tmp_path)
    with pytest.raises(ValueError, match=r"tensor 'b' in 'a\.safetensors', which lacks it"):
        check(index(b="a.safetensors"))
    with pytest.raises(ValueError, match="outside its own folder"):
        check(index(b="../b.safetensors"))
    with pytest.raises(FileNotFoundError, match=r"the shard .*c\.safetensors"):
        check(index(c="c.safetensors"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": recipe(rounding="gptq")}, "tensor 'w' rounding: gptq, which needs"),
        ({"recipe": recipe({"match": "w", "rescale": "awq"})}, "rescale: awq"),
        ({"recipe": recipe({"match": ":last", "skip": True})}, "which layer is ':last'"),
        ({"recipe": recipe({"match": "v", "skip": True})}, "match='v' fits no"),
        ({"recipe": {"default": {"activations": {"bits": 4}}}}, "activations.bits=4 has no effect"),
        ({"recipe": recipe({"match": "w", "correct_bias": True})}, "correct_bias=True has no"),
        ({"recipe": recipe() | {"numerics": "litert"}}, "numerics=.* has no effect"),
        ({"recipe": recipe(granularity="tensor", block_size=8)}, "block_size=8 has no effect"),
        ({"recipe": recipe({"match": "b", "weights": {"bits": 3}})}, "fits no float matrix"),
        ({"out_axis": 1}, "out_axis must be 0 .* got 1"),
        ({"embeddings": ["v"]}, "embeddings: 'v' fits no matrix"),
    ],
)
def test_bad_arguments_are_named(through, result, options, message):
    with pytest.raises(ValueError, match=message):
        through({"w": normal(0, 11, 21), "b": normal(1, 11)}, **options)
    assert not result.exists()


def test_a_failure_leaves_the_files_as_they_were(through, source, result, tmp_path):
    w = normal(0, 11, 21)
    through({"a": w}, recipe())
    before = result.read_bytes()
    with pytest.raises(ValueError, match=r"cannot quantize tensor 'b'.*finite"):
        through({"a": w, "b": w * np.inf}, recipe())
    with pytest.raises(ValueError, match="would overwrite the input"):
        jqnn.quantize_checkpoint(source, source)
    with pytest.raises(ValueError, match="it is quantized"):
        jqnn.quantize_checkpoint(result, source)
    assert result.read_bytes() == before
    assert set(tmp_path.iterdir()) == {source, result}
    with pytest.warns(UserWarning, match="nothing was quantized"):
        through({"bias": w[0]})


def test_the_destination_is_no_input_and_no_other_format(source, tmp_path):
    save_file({"w": normal(0, 11, 21)}, source)
    index, settings = tmp_path / "model.safetensors.index.json", tmp_path / "recipe"
    index.write_text(text := json.dumps({"weight_map": {"w": source.name}}))
    settings.write_text("rules: []")
    with pytest.raises(ValueError, match="would overwrite the input"):
        jqnn.quantize_checkpoint(tmp_path, index)
    with pytest.raises(ValueError, match="would overwrite the input"):
        jqnn.quantize_checkpoint(source, settings, settings)
    with pytest.raises(ValueError, match=r"names the format \.gguf"):
        jqnn.quantize_checkpoint(source, tmp_path / "model.gguf")
    assert (index.read_text(), settings.read_text()) == (text, "rules: []")


def test_other_and_damaged_files_are_refused(through, source, result):
    through({"w": normal(0, 11, 21)}, recipe())
    with pytest.raises(ValueError, match=r"not from jqnn\.quantize_checkpoint"):
        jqnn.load_checkpoint(source)
    whole = result.read_bytes()
    for content, message in [
        (whole[:-1], "cut short"),
        (whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], "damaged"),
        (whole.replace(b"int4", b"int2"), "damaged"),
        (whole.replace(b'version":"1"', b'version":"2"'), "version '2'.*Upgrade"),
    ]:
        result.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            jqnn.load_checkpoint(result)
