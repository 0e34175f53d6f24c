import runpy
from pathlib import Path

import griffe
import pytest

SCRIPT = runpy.run_path(str(Path(__file__).parents[1] / "scripts" / "check_api.py"))
INNER = """
def save(model, path='a'): ...
def helper(): ...
class QModel:
    def summary(self): 'Its layers.'
"""


def package(source):
    start = "from example.inner import QModel, save\n__all__ = ['QModel', 'save']"
    files = {"__init__.py": start, "inner.py": source}
    with griffe.temporary_visited_package("example", files, resolve_aliases=True) as found:
        return found


def breaks(inner, steps=""):
    changelog = f"### Upgrading\n{steps}\n### New\n`save` has a `path`, and `QModel` a `summary`."
    return SCRIPT["unlisted"](package(INNER), package(inner), changelog)


@pytest.mark.parametrize(
    ("old", "new", "step"),
    [
        ("path='a'", "path='b'", "| call `save` without a `path` |"),
        (", path='a'", "", "| pass `path` to `save` |"),
        ("summary", "describe", "| call `QModel.summary` |"),
    ],
)
def test_a_break_needs_an_upgrade_step_of_its_own(old, new, step):
    changed = INNER.replace(old, new)
    assert breaks(changed)
    assert breaks(changed, "| call `save` on a `QModel` |")
    assert not breaks(changed, step)


@pytest.mark.parametrize(("old", "new"), [("helper", "other"), ("path='a'", "path='a', more=1")])
def test_inner_names_and_additions_are_no_break(old, new):
    assert not breaks(INNER.replace(old, new))
