import numpy as np
import pytest

import jqnn
from jqnn.spec.recipe import presets
from jqnn.spec.rules import Roles, layer_specs
from tests import models
from tests.models import normal

PICTURES = normal(0, 16, 8, 8, 3)
RULES = """
default:
  activations: {dtype: uint8}
rules:
  - match: "*"
    weights: {bits: 6, granularity: tensor}
  - match: block
    weights: {bits: 4}
    activations: {bits: 5}
  - {match: head, skip: true}
"""


@pytest.mark.thorough
def test_rules_apply_in_order(tmp_path):
    (tmp_path / "r.yaml").write_text(RULES)
    model = models.nnx_net()
    qmodel = jqnn.quantize_model(model, [PICTURES], tmp_path / "r.yaml")
    stem, block, head = (layer.weight for layer in qmodel.layers.values())
    assert (abs(stem.values).max(), abs(block.values).max(), head.dtype) == (31, 7, np.float32)
    assert block.qparams.axis is None
    # The shortcut reads the stem's output too, so it is not narrowed to the block's 5 bits.
    assert qmodel.intermediates(PICTURES)["stem"].dtype == np.uint8
    assert jqnn.compare(model(PICTURES), qmodel(PICTURES)).sqnr_db > 12


@pytest.mark.thorough
@pytest.mark.parametrize(("fuse", "lowest"), [("runtime", -3.0), ("all", -0.17)])
def test_activations_fuse_as_the_recipe_says(fuse, lowest):
    module, variables = models.linen_net()
    qmodel = jqnn.quantize_model(
        module, [3 * PICTURES], {"fuse_activations": fuse}, variables=variables
    )
    output = jqnn.dequantize(qmodel.intermediates(3 * PICTURES)["depthwise"])
    assert output.min() < lowest if fuse == "runtime" else output.min() > lowest - 0.05


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(tmp_path, encoding):
    (tmp_path / "a.yaml").write_text(RULES)
    (tmp_path / "b.yaml").write_text(RULES, encoding, newline="\r\n")
    assert jqnn.Recipe.load(tmp_path / "a.yaml") == jqnn.Recipe.load(tmp_path / "b.yaml")


def test_a_file_in_another_encoding_is_refused_by_name(tmp_path):
    (tmp_path / "r.yaml").write_text("rules: [{match: entrée, skip: true}]", "cp1252")
    with pytest.raises(ValueError, match=r"cannot read .*r\.yaml.* as YAML"):
        jqnn.Recipe.load(tmp_path / "r.yaml")


@pytest.mark.parametrize(
    "text",
    [
        "numerics: LiteRT\nSamples: 1e2\nRULES: [{Match: Fc, weights: {DType: UINT8, clip: 5e-1}}]",
        "numerics: litert\nsamples: 100.0\nrules:\n- match: Fc\n  weights:\n"
        "     dtype: uint8  # unsigned\n     clip: .5",
        "{numerics: litert, samples: 100, rules: [{<<: {match: Fc}, "
        "weights: {dtype: uint8, clip: '0.5'}}]}",
    ],
    ids=["letter case", "block style", "merge key"],
)
def test_recipes_as_people_type_them(tmp_path, text):
    (tmp_path / "r.yaml").write_text(text)
    rule = {"match": "Fc", "weights": {"dtype": "uint8", "clip": 0.5}}
    expected = jqnn.Recipe.from_dict({"numerics": "litert", "samples": 100, "rules": [rule]})
    assert jqnn.Recipe.load(tmp_path / "r.yaml") == expected
    assert jqnn.Recipe.load("W8A8") == jqnn.Recipe.load("w8a8")


def test_w8a8_spells_out_the_built_in_defaults():
    assert "w8a8" in presets()
    assert layer_specs(jqnn.Recipe.load("w8a8"), Roles(["x"])) == layer_specs(
        jqnn.Recipe(), Roles(["x"])
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defualt: {}", "unknown key 'defualt'. Did you mean 'default'"),
        (
            "rules: [{match: a, weights: {bit: 4}}]",
            r"'rules\[0\].weights.bit'. Did you mean 'bits'",
        ),
        ("default: {weights: {dtype: int9}}", "default.weights.dtype='int9' is not one of"),
        ("default: {weights: {bits: 17}}", "bits must be from 2 to 16, got 17.*default.weights"),
        ("default: {skip: maybe}", "default.skip must be true or false, got 'maybe'"),
        ("rules: [{skip: true}]", "missing required field `match`"),
        ("rules: {match: a}", "rules must be a list"),
        ("numerics: onxx", "Did you mean 'onnx'"),
        ("rules: []\nrules: []", "'rules' is given twice\n.*line 2"),
        ("default:\n  weights:\n\tskip: true", r"character '\\t' .*\n.*line 3, column 1"),
        ("Rules: []\nrules: []", "'rules' is given twice"),
        ("samples: 2.5", "samples must be a whole number, got 2.5"),
        ("samples: !!bool x", "cannot read"),
        ("3", "must have the keys"),
        ("", "must have the keys .*, got None"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        jqnn.Recipe.load(tmp_path / "r.yaml")


def test_unknown_recipes():
    with pytest.raises(ValueError, match=r"recipe='w8a9' .* Did you mean 'w8a8'"):
        jqnn.Recipe.load("w8a9")
    with pytest.raises(FileNotFoundError, match=r"'gone.yaml' does not exist"):
        jqnn.Recipe.load("gone.yaml")


def test_a_rule_that_matches_nothing_is_refused():
    with pytest.raises(
        ValueError, match=r"rules\[0\]: match='haed' fits no layer. Did you mean 'head'"
    ):
        jqnn.quantize_model(models.nnx_net(), [PICTURES], {"rules": [{"match": "haed"}]})
