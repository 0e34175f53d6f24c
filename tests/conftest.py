import os
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# jqnn follows these kernels of PyTorch. Its AVX-512 ones break some ties in pools otherwise.
os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    # Most of the tests' time goes to compiling small programs. The environment carries these
    # settings to the processes that tests start.
    cache = {
        "jax_compilation_cache_dir": str(config.rootpath / ".jax_cache"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in cache.items():
        given = os.environ.setdefault(name.upper(), str(value))
        jax.config.update(name, type(value)(given))
    # XLA sets up a compiler for each core that it sees, for every program.
    if hasattr(config, "workerinput") and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        worker = int(config.workerinput["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[worker % len(cores) :: config.workerinput["workercount"]])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def both_widths(request):
    """Runs a test twice: with JAX's 64-bit mode off, and with it on."""
    with jax.enable_x64(request.param):
        yield


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the evaluation data is not in ../shared/data")
    return folder
