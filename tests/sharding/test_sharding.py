"""JAX fixes its devices when it starts, so the tests of sharding get a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.thorough
@pytest.mark.parametrize(
    "marks", ["not thorough", pytest.param("thorough", marks=pytest.mark.thorough)]
)
def test_on_four_devices(marks):
    file = Path(__file__).with_name("on_devices.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", marks, str(file)],
        env={**os.environ, "JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"},
        cwd=file.parents[2],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
