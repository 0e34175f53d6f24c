import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jqnn
from tests.ptq.peer import BATCHES, GPTQ, HISTOGRAMS, model, outcome

ROOT = Path(__file__).parents[2]
ON_CPU = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"} | {
    "JAX_PLATFORMS": "cpu",
    "no_proxy": "*",
}


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    """What each of two real processes gets in each case."""
    folder = tmp_path_factory.mktemp("peers")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.ptq.peer", address]
    processes = [subprocess.Popen([*command, i, folder], cwd=ROOT, env=ON_CPU) for i in "01"]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [pickle.loads((folder / index).read_bytes()) for index in "01"]


def assert_same_leaves(found, expected, rtol=0):
    assert not isinstance(found, str), found
    for a, b in zip(found[0], expected[0], strict=True):
        if a.dtype == np.float32:
            np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol)
        else:  # a bias has fine steps
            np.testing.assert_allclose(a, b, atol=1 if rtol and a.itemsize > 1 else 0)


@pytest.mark.thorough
def test_two_processes_calibrate_as_one(peers):
    expected = {
        "unequal": (outcome(BATCHES), 0),
        "histograms": (outcome(BATCHES, HISTOGRAMS), 0),
        "global": (outcome(BATCHES), 1e-5),  # other batch sizes, so other float sums
        "lengths": (outcome([BATCHES[0][:, :3], *(x[:, :4] for x in BATCHES[1:])]), 1e-5),
    }
    for case, (alone, rtol) in expected.items():
        assert_same_leaves(peers[1][case], peers[0][case])
        assert_same_leaves(peers[0][case], alone, rtol)
    assert not np.array_equal(peers[0]["unequal"][1], outcome(BATCHES[:1])[1])

    # The kept samples are the same, in another order.
    assert jqnn.compare(outcome(BATCHES, GPTQ)[1], peers[0]["gptq"][1]).sqnr_db > 35
    assert peers[0]["auto"][1] > 25
    for case in ("gptq", "few samples", "auto"):
        assert_same_leaves(peers[1][case], peers[0][case])

    for case, (failing, message) in {
        "empty": (0, "batches is empty"),
        "nan": (1, "batch 0, input 0 must be finite"),
        "no recipe": (1, "recipe='nonsense'"),
    }.items():
        own, other = peers[failing][case], peers[1 - failing][case]
        assert own.startswith(f"ValueError: {message}")
        assert other == f"RuntimeError: calibration failed in process {failing}: {own}"
    for found in peers:
        assert "needs the same recipe in every process" in found["recipes"]
        assert "needs the same weights in every process" in found["weights"]
        assert "shard only its first axis" in found["columns"]
        assert "with distributed=True" in found["not asked"]


SHARDED = """
import contextlib, jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
jax.config.update("jax_num_cpu_devices", 4)
from jqnn.ptq.statistics import Collector
from tests.ptq.peer import BATCHES, jqnn, outcome

run, used = Collector._run, []
def spy(*arguments):
    results = run(*arguments)
    used.extend(x.sharding.shard_shape(x.shape)[0] for x, _ in results[2].values())
    return results

def check(kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    batches = jax.device_put(BATCHES, NamedSharding(mesh, P("a")))
    with jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
        assert jqnn.compare(expected, outcome(batches)[1]).sqnr_db > 50

expected = outcome(BATCHES)[1]
Collector._run = spy
check(AxisType.Auto)
check(AxisType.Explicit)
assert set(used) == {1}, used
"""


@pytest.mark.thorough
def test_each_device_takes_its_share_of_a_sharded_batch():
    subprocess.run([sys.executable, "-c", SHARDED], cwd=ROOT, env=ON_CPU, check=True, timeout=600)


def test_one_process_alone_may_be_distributed():
    assert_same_leaves(outcome(BATCHES), outcome(BATCHES, distributed=False))
    with pytest.raises(TypeError, match="distributed must be True or False, got 2"):
        jqnn.quantize_model(model, BATCHES, distributed=2)
