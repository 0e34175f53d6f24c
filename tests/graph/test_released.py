"""Every release opens the files of all earlier ones. Never write these samples again."""

from pathlib import Path

import numpy as np
import pytest

from jqnn.graph.run import FOREIGN, OPS
from jqnn.storage.file import FORMAT_VERSION
from tests.graph import exchange, released

FOLDERS = [Path(__file__).with_name(f"version_{n + 1}") for n in range(FORMAT_VERSION)]


@pytest.mark.parametrize(
    "file",
    [file for folder in FOLDERS for file in sorted(folder.glob("*.jqnn"))],
    ids=lambda file: f"{file.parent.name}/{file.stem}",
)
def test_models_give_what_they_gave(file):
    exchange.check_file(file, is_exact="float" not in file.name)


def test_every_op_that_a_file_may_hold_keeps_its_name():
    """The samples use only some ops. Add a new op to the list, and never remove one."""
    saved = set(Path(__file__).with_name("saved_ops.txt").read_text("utf-8").split())
    assert not saved - OPS.keys(), "saved files hold these ops"
    assert not OPS.keys() - saved - {FOREIGN}, "add these ops to saved_ops.txt"


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_checkpoints_hold_what_they_held(folder):
    with np.load(folder / "checkpoint.out.npz") as expected:
        found = released.checkpoint_values(folder)
        assert found.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_array_equal(found[name], values, strict=True)
