import re
import runpy
from pathlib import Path

import jax
import pytest

import jqnn

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
SAMPLES = {
    name: samples
    for name, page in PAGES.items()
    if (samples := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}
HUGGING_FACE = "hugging-face.md"


def tiered(name):
    tier = pytest.mark.exhaustive if name == HUGGING_FACE else pytest.mark.thorough
    return pytest.param(name, marks=tier)


@pytest.mark.parametrize("name", list(map(tiered, SAMPLES)))
def test_the_samples_run(name, tmp_path, monkeypatch):
    if name == HUGGING_FACE:
        pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.debug_nans(True),
    ):
        exec("\n".join(SAMPLES[name]), {})


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    for page in PAGES.values():
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {name}#{anchor}"


def test_every_public_name_is_in_the_manual():
    pages = (page for name, page in PAGES.items() if name != "api.md")
    words = {word for page in pages for word in re.findall(r"\w+", page.read_text("utf-8"))}
    modules = (jqnn.ops, jqnn.testing, jqnn.calibration, jqnn.interop, jqnn.nnx, jqnn.linen)
    for module in (jqnn, *modules):
        assert set(module.__all__) <= words


@pytest.mark.parametrize(
    ("name", "script"), [("operators.md", "operator_tables.py"), ("api.md", "public_api.py")]
)
def test_generated_pages_are_current(name, script):
    page = runpy.run_path(str(ROOT / "scripts" / script))["page"]
    assert PAGES[name].read_text("utf-8") == page()
