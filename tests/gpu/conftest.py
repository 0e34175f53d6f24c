"""These tests compile for GPUs that need not be present. `scripts/run.py gpu` runs them."""

import functools
from pathlib import Path

import jax
import pytest

from jqnn.testing import compile_for_gpu

_USUAL = Path(__file__).resolve().parents[3] / "shared" / "data" / "gpu"
_HELP = (
    "a .txtpb file that describes a GPU, such as a100_sxm_80, h100_sxm or b200 from "
    "xla/backends/gpu/target_config/specs in github.com/openxla/xla"
)

jax.config.update("jax_platforms", "cpu")  # on which the models are quantized


def pytest_addoption(parser):
    parser.addoption("--gpu", action="append", type=Path, metavar="FILE", help=_HELP)


def pytest_configure(config):
    config.option.gpu = config.option.gpu or sorted(_USUAL.glob("*.txtpb"))
    if not config.option.gpu:
        raise pytest.UsageError(f"give --gpu FILE: {_HELP}")


@pytest.fixture
def compiled(request):
    """For each GPU, its compute capability and the program of `function(*args)`."""

    def run(function, *args):
        for path in request.config.option.gpu:
            yield _capability(path), compile_for_gpu(path, function, *args)

    return run


@functools.cache
def _capability(path):
    return int(path.read_text().partition("major:")[2].split()[0])
