import re
import runpy
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    page.relative_to(ROOT).as_posix(): page
    for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}
SAMPLES = {
    name: samples
    for name, page in PAGES.items()
    if (samples := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}
HUGGING_FACE = "docs/guides/hugging-face.md"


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


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_links_from_outside_the_site_lead_somewhere(page):
    links = re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", PAGES[page].read_text("utf-8"))
    broken = [
        f"{name}#{anchor}"
        for name, anchor in links
        if not (ROOT / name).exists() or (anchor and anchor not in anchors(ROOT / (name or page)))
    ]
    assert links
    assert not broken


def test_the_operator_tables_are_current():
    page = runpy.run_path(str(ROOT / "scripts" / "operator_tables.py"))["page"]
    assert PAGES["docs/reference/operators.md"].read_text("utf-8") == page()
