"""Seeded damage to model files and recipes. JQNN_FUZZ multiplies the number of trials."""

import os
import random
import shutil
from pathlib import Path

import pytest

import jqnn
from jqnn.spec.recipe import presets
from tests.graph.editing import edit_description

SAMPLES = Path(__file__).parent / "graph" / "version_1"
TIMES = int(os.environ.get("JQNN_FUZZ", "1"))
VALUES = (
    None,
    True,
    -1,
    0,
    1,
    3,
    2**20,
    2**70,
    0.5,
    "",
    "batch",
    "x",
    [],
    [0],
    {},
    {"size": "1/0"},
)
WORDS = ("\t", "\n", ": ", "- ", "&a ", "*a", "<<: ", "? ", "!!int ", "!!timestamp ", "!!set ")
WORDS += (*"[]{}'\"#%\0é", "1e999", ".nan", "2026-13-45", "---\n", "9" * 5000, "!!python/none ")


def places(node):
    """Each container with each of its keys."""
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    return [place for key in keys for place in ((node, key), *places(node[key]))]


@pytest.mark.parametrize(
    ("name", "load"),
    [("float-formats.jqnn", jqnn.load), ("checkpoint.safetensors", jqnn.load_checkpoint)],
)
def test_any_cut_and_any_changed_byte_is_noticed(name, load, tmp_path):
    content, draw = (SAMPLES / name).read_bytes(), random.Random(0)
    for trial in range(600 * TIMES):
        at = draw.randrange(len(content))
        changed = bytes([content[at] ^ 1 << draw.randrange(8)]) + content[at + 1 :]
        (tmp_path / name).write_bytes(content[:at] + (changed if trial % 4 else b""))
        with pytest.raises(ValueError, match=name):
            load(tmp_path / name)


@pytest.mark.parametrize("name", ["nnx", "float-formats", "float-everything"])
def test_any_description_loads_or_is_refused_by_name(name, tmp_path):
    draw, errors, trials = random.Random(0), [], 25 * TIMES

    def edit(model):
        node, key = draw.choice(places(model))
        if draw.random() < 0.2:
            del node[key]
        else:
            node[key] = draw.choice(VALUES)

    for _ in range(trials):
        edit_description(shutil.copyfile(SAMPLES / f"{name}.jqnn", tmp_path / "m.jqnn"), edit)
        try:
            jqnn.load(tmp_path / "m.jqnn")
        except ValueError as error:
            errors.append(str(error))
    assert len(errors) > trials / 2
    assert all("m.jqnn" in error for error in errors)


def test_any_recipe_round_trips_or_is_refused_by_name(tmp_path):
    draw, errors, file = random.Random(0), [], tmp_path / "r.yaml"
    texts = [jqnn.Recipe.load(name).to_yaml() for name in presets()]
    for _ in range(400 * TIMES):
        text = draw.choice(texts)
        for _ in range(draw.randint(1, 2)):
            starts = [at + 1 for at, letter in enumerate(text) if letter in " \n"]
            at = draw.choice(starts)
            text = text[:at] + draw.choice(WORDS) + text[at + draw.choice([0, 1, 4]) :]
        file.write_text(text, "utf-8")
        try:
            recipe = jqnn.Recipe.load(file)
        except ValueError as error:
            errors.append(str(error))
        else:
            recipe.save(file)
            assert jqnn.Recipe.load(file) == recipe
    assert errors
    assert all("r.yaml" in error for error in errors)
