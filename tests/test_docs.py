import re
import runpy
from pathlib import Path

import jax
import pytest

import jqnn

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
SAMPLES = {
    name: samples
    for name, page in PAGES.items()
    if (samples := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", SAMPLES)
def test_the_samples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        exec("\n".join(SAMPLES[name]), {})


def test_links_lead_to_files():
    for page in PAGES.values():
        for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_every_public_name_is_in_the_docs():
    words = {
        word for page in PAGES.values() for word in re.findall(r"\w+", page.read_text("utf-8"))
    }
    modules = (jqnn.ops, jqnn.testing, jqnn.calibration, jqnn.interop, jqnn.nnx, jqnn.linen)
    for module in (jqnn, *modules):
        assert set(module.__all__) <= words


def test_the_operator_tables_are_those_of_the_importers():
    page = runpy.run_path(str(ROOT / "scripts" / "operator_tables.py"))["page"]
    assert PAGES["operators.md"].read_text("utf-8") == page()
