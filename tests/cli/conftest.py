import sys

import numpy as np
import pytest
from PIL import Image

from jqnn.cli import main
from tests.models import normal


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    np.save("x.npy", normal(0, 40, 8, 8, 3))
    (tmp_path / "pictures").mkdir()
    for index, pixels in enumerate(
        np.random.default_rng(0).integers(0, 256, (18, 8, 8, 3), np.uint8)
    ):
        Image.fromarray(pixels).save(f"pictures/{index:02}.png")

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code, *capsys.readouterr()

    return run
