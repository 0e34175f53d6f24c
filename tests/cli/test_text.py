import base64
import json
import zlib

import numpy as np
import pytest

import jqnn
from jqnn import zoo
from jqnn.cli import sources
from tests import language
from tests.interop import language_models
from tests.zoo import gguf_files

MODEL = "tests.language:shallow"


@pytest.fixture(autouse=True)
def text(tmp_path):
    (tmp_path / "a.txt").write_text(language.TEXT * 2, "utf-8-sig")
    (tmp_path / "b.txt").write_text(language.TEXT, "utf-8")


@pytest.mark.thorough
def test_a_saved_language_model_scores_and_generates(command, tmp_path):
    status, out, err = command(f"quantize {MODEL} --data a.txt --out m.jqnn --int8-cache --json")
    assert status == 0, err
    found, model, entries = json.loads(out), language.shallow(), jqnn.load("m.jqnn")
    windows = model.tokenizer.encode(language.TEXT * 2)[:120].reshape(5, 24)
    assert found["recipe"] == "auto"
    assert (found["calibration_windows"], found["evaluation_windows"]) == (2, 3)
    assert found["float_perplexity"] == pytest.approx(zoo.perplexity(model, windows[2:]))
    assert found["quantized_perplexity"] == pytest.approx(zoo.perplexity(entries, windows[2:]))

    scored = f"perplexity {zoo.perplexity(entries, windows):.2f} on 5 windows of 24 tokens\n"
    assert command("run m.jqnn --data a.txt")[1] == scored
    np.save("tokens.npy", windows[:1])
    assert command("run m.jqnn --data tokens.npy --out y.npy")[0] == 0
    np.testing.assert_array_equal(np.load("y.npy"), entries["score"](windows[:1]))

    new = zoo.generate(entries, model.tokenizer.encode("café"), 5, seed=3)
    expected = "café" + model.tokenizer.decode(new) + "\n"
    assert command("generate m.jqnn café --tokens 5 --seed 3")[1] == expected

    assert list(json.loads(command("inspect m.jqnn --json")[1])) == ["score", "step"]
    assert "h/0/mlp/c_fc" in command("inspect m.jqnn --entry step")[1]
    assert "h/0/mlp/c_fc" in command(f"report {MODEL} m.jqnn --data a.txt")[1]
    assert command("export m.jqnn copy.jqnn")[0] == 0
    assert command("run copy.jqnn --data a.txt")[1] == scored
    for line, message in {
        "export m.jqnn m.onnx": "pick one with --entry",
        "inspect m.jqnn --entry stop": "Did you mean 'step'",
        "quantize m.jqnn --data a.txt": "already quantized",
        "run m.jqnn --data a.txt --out y.npy": "--out y.npy does not apply to a text",
        "generate m.jqnn café": "24",
    }.items():
        status, _, err = command(line)
        assert (status, message in err) == (1, True), err


@pytest.mark.thorough
def test_a_language_model_goes_to_gguf_and_to_a_checkpoint(command, tmp_path):
    line = "quantize tests.cli.test_text:with_bytes --data a.txt --window 16"
    assert json.loads(command(f"{line} --out m.gguf --json")[1])["recipe"] == "gguf-q8"
    assert command(f"{line} --recipe gguf-q8 --out m.jqnn")[0] == 0
    assert command("export m.jqnn again.gguf")[0] == 0
    assert (tmp_path / "again.gguf").read_bytes() == (tmp_path / "m.gguf").read_bytes()
    texts = [command(f"generate m.{kind} the --tokens 4 --top-k 1") for kind in ("gguf", "jqnn")]
    assert texts[0][:2] == (0, texts[1][1])
    assert "for zoo.load and jqnn generate" in command("inspect m.gguf")[2]

    assert command("export m.jqnn folder --compressed-tensors")[0] == 0
    tokens = np.int32([[1, 2, 3]])
    expected = jqnn.load("m.jqnn")["score"](tokens)
    assert jqnn.compare(expected, zoo.load("folder")(tokens)).sqnr_db > 80


@pytest.mark.parametrize("source", ["folder", "folder/m.gguf", "other.gguf"])
def test_a_float_gguf_file_is_never_replaced(source, command, tmp_path):
    (tmp_path / "folder").mkdir()
    for name in ("folder/m.gguf", "other.gguf"):
        jqnn.interop.to_gguf(with_bytes(), name)
    status, _, err = command(f"quantize {source} --data a.txt --out folder/m.gguf")
    assert (status, "would overwrite" in err) == (1, True), err


def test_generate_puts_the_start_token_first(command, monkeypatch):
    model, prompts = with_bytes(), []
    model.tokenizer.adds_start = True
    jqnn.interop.to_gguf(model, "m.gguf")
    monkeypatch.setattr(zoo, "generate", lambda _, x, *a, **k: prompts.append(x.tolist()) or x[:0])
    assert command("generate m.gguf the")[1] == "the\n"
    assert prompts == [[model.tokenizer.start, *model.tokenizer.encode("the").tolist()]]


def test_a_quantized_model_is_quantized_again_only_on_request(command):
    keys, tensors, reals = gguf_files.quantized("Q8_0", width=32)
    gguf_files.write("m.gguf", keys, tensors)
    assert "give --dequantize" in command("quantize m.gguf --data x.npy")[2]
    assert "--dequantize is for" in command(f"report {MODEL} --data a.txt --dequantize")[2]
    table = sources.load_float_model("m.gguf", True)[0].embed_tokens.embedding[...]
    np.testing.assert_array_equal(table, reals["token_embd.weight"])


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [("auto", "quantizes activations"), ("w4", "has float32"), ("w4-accurate", "rotates")],
)
def test_a_recipe_that_gguf_cannot_hold_is_refused_before_loading(command, recipe, reason):
    status, _, err = command(f"quantize gone:model --data a.txt --recipe {recipe} --out m.gguf")
    assert (status, f"--recipe {recipe} {reason}" in err) == (1, True), err


@pytest.mark.parametrize(
    "settings",
    [
        "default: {skip: true}",
        "default: {weights: {dtype: mxfp4}, activations: {mode: float}}",
        "rules: [{match: '*', weights: {scale_dtype: float16}, activations: {mode: float}}]",
    ],
)
def test_other_recipes_are_left_to_the_gguf_writer(command, tmp_path, settings):
    (tmp_path / "r.yaml").write_text(settings)
    err = command("quantize gone:model --data a.txt --recipe r.yaml --out m.gguf")[2]
    assert "importing 'gone' failed" in err


def with_bytes():
    return language_models.llama(depth=1)


def test_a_file_with_the_tokenizer_in_its_own_metadata_still_reads_text(command):
    model = language.shallow()
    windows = model.tokenizer.encode(language.TEXT * 2)[:120].reshape(5, 24)
    entries = jqnn.quantize_model({"score": model}, {"score": [windows]}, "w8")
    packed = base64.b85encode(zlib.compress(model.tokenizer.definition.encode())).decode()
    text = json.dumps({"tokenizer": packed, "end": model.tokenizer.end, "window": 24})
    jqnn.save(entries, "m.jqnn", metadata={"language": text})
    found = json.loads(command("run m.jqnn --data a.txt --json")[1])
    assert found["perplexity"] == pytest.approx(zoo.perplexity(entries, windows))


@pytest.mark.sampled(quick=1)
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"quantize {MODEL} --data a.txt --window 25", "--window 25 is more than"),
        (f"quantize {MODEL} --data a.txt --calibration-windows 5", "needs 6 windows of 24 tokens"),
        (f"quantize {MODEL} --data a.txt --eval-data gone", "the text 'gone' does not exist"),
        (f"quantize {MODEL} --data a.txt --mean 1", "--mean 1 does not apply to a text"),
        (f"quantize {MODEL} --data pictures", "is a folder"),
        (f"quantize {MODEL} --data pictures/00.png", "is not text"),
        (f"quantize {MODEL} --data x --eval-data a.txt --out a.txt", "would overwrite"),
        ("quantize tests.models:nnx_net --data x.npy --int8-cache", "--int8-cache is for a lang"),
        (f"quantize {MODEL} --data a.txt --out m.onnx", "use jqnn export with --entry"),
        (f"quantize {MODEL} --data a.txt --eval-data a.txt", "is --data itself"),
        (
            f"quantize {MODEL} --data a.txt --eval-data b.txt --calibration-windows 6",
            "--calibration-windows 6 is more than the 5 windows",
        ),
        ("generate tests.models:nnx_net hello", "is not a language model"),
    ],
)
def test_bad_options_give_one_message(command, line, message):
    status, out, err = command(line)
    assert (status, out) == (1, "")
    assert message in err


@pytest.mark.parametrize("prepare", [jqnn.prepare_lora, jqnn.prepare_qat])
def test_a_tuned_language_model_keeps_its_tokenizer(command, prepare):
    model = language.shallow()
    windows = model.tokenizer.windows("a.txt", 24)
    tuned = prepare(model, [windows[:2]], "w8")
    jqnn.save(tuned.convert(tuned.params, tuned.state), "m.jqnn")
    loaded = jqnn.load("m.jqnn")
    assert zoo.tokenizer_of(loaded).decode(windows[0]) == language.TEXT[:24]

    scored = f"perplexity {zoo.perplexity(loaded, windows):.2f} on 5 windows of 24 tokens\n"
    assert command("run m.jqnn --data a.txt")[1] == scored
    np.save("tokens.npy", windows[:1])
    assert command("run m.jqnn --data tokens.npy --out y.npy")[0] == 0
    new = json.loads(command("generate m.jqnn the --tokens 4 --top-k 1 --json")[1])["tokens"]
    assert (
        new == zoo.generate(loaded, windows[0, :3], 4, top_k=1, stop=model.tokenizer.end).tolist()
    )
