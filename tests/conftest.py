import gc
import itertools
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings

# jqnn follows these kernels of PyTorch. Its AVX-512 ones break some ties in pools otherwise.
os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")
os.environ["KERAS_BACKEND"] = "jax"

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

_FINISHED = itertools.count()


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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Sorts the cases of each test that is marked `sampled` into the three tiers."""
    for _, group in itertools.groupby(items, lambda item: item.nodeid.partition("[")[0]):
        cases = list(group)
        if marker := cases[0].get_closest_marker("sampled"):
            light = [case for case in cases if not case.get_closest_marker("thorough")]
            quick = _spread(light, marker.kwargs.get("quick"))
            others = [case for case in cases if case not in quick]
            in_ci = _spread(others, marker.kwargs.get("thorough"))
            for case in others:
                case.own_markers[:] = (own for own in case.own_markers if own.name != "thorough")
                case.add_marker("thorough" if case in in_ci else "exhaustive")


def _spread(cases, count):
    count = len(cases) if count is None else min(count, len(cases))
    return [cases[index * len(cases) // count] for index in range(count)]


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _without_skips((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _without_skips((yield))


def _without_skips(report):
    """In CI, a test that lacks its data or its runtime fails."""
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"in CI it must run: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def _room_for_programs():
    """Each compiled program takes memory maps, of which Linux gives a process about 65,000."""
    yield
    maps = Path("/proc/self/maps")
    if next(_FINISHED) % 8 == 0 and maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def both_widths(request):
    """Runs a test twice: with JAX's 64-bit mode off, and with it on."""
    with jax.enable_x64(request.param):
        yield


@pytest.fixture
def approximate_division(monkeypatch):
    """`lax.div` and `/` miss a float32 quotient by up to two floats, as they may on a GPU.

    It multiplies by a reciprocal, so dividing by a power of two stays exact.
    """
    divide, cast = jax.lax.div, jax.lax.bitcast_convert_type

    def approximate(a, b):
        y = divide(a, b)
        if y.dtype != np.float32:
            return y
        bits, digits = cast(y, np.int32), cast(jax.lax.full_like(y, 0) + b, np.int32) & 0x7FFFFF
        misses = (abs(y) > 2.0**-125) & (abs(y) < 2.0**127) & (digits != 0)
        return jax.numpy.where(misses, cast(bits + bits % 5 - 2, np.float32), y)

    monkeypatch.setattr(jax.lax, "div", approximate)
    monkeypatch.setattr("jax._src.lax.lax.div", approximate)  # where `/` finds it
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the evaluation data is not in ../shared/data")
    return folder
