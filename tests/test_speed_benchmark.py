"""The arithmetic and the bookkeeping of `benchmarks/speed.py`. No test here depends on a time."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return lambda name: importlib.import_module(f"_speed.{name}")


def test_a_token_leaves_out_the_prompt(module, monkeypatch):
    rounds, clock = module("rounds"), [0.0]

    def generate(count):
        clock[0] += 100 + 3 * (count - 1)

    token, prompt = (
        rounds.generating(module("workloads").WORKLOADS[f"SmolLM2, {job}"], generate)
        for job in ("each token", "prompt of 128")
    )
    with monkeypatch.context() as patch:
        patch.setattr(rounds.time, "perf_counter", lambda: clock[0])
        found = rounds.seconds_per_call(token), rounds.seconds_per_call(prompt)
        best = rounds.quickest([prompt, token])
    assert found == (3, 100)
    assert best is token


def test_each_ratio_is_to_the_right_peer(module):
    results, token = module("results"), "SmolLM2, each token"

    def result(workload, engine, ms, cores=1):
        return results.Result(workload, cores, engine, "v", ms / 1000, 0, 5.5, 0)

    found = [
        result(token, "jqnn, w8a8-dynamic", 6),
        result(token, "jqnn, w4a8-dynamic", 5),
        result(token, "llama.cpp Q8_0", 4),
        result(token, "llama.cpp Q4_0", 2),
        result("MobileNetV2", "jqnn", 10),
        result("MobileNetV2", "jqnn, from ONNX", 12),
        result("MobileNetV2", "jqnn", 8, cores=2),
    ]
    pair = result(token, "jqnn, nf4", 3), result(token, "float JAX", 4)
    presets = {(token, "nf4"): pair, (token, "w4"): [], (token, "w4a8-dynamic"): pair}
    page = results.page(found, presets, "Z80", 2)
    one, two, of_presets = page.split("\n## ")[1:]
    assert "| Work | jqnn | llama.cpp | First call, s | Peak, MB |" in one
    assert f"| {token}, w8a8-dynamic | 6 | 4 (1.50) | 5.5 | 0 |" in one
    assert f"| {token}, w4a8-dynamic | 5 | 2 (2.50) | 5.5 | 0 |" in one
    assert "| MobileNetV2, from ONNX | 12 |  | 5.5 | 0 |" in one
    assert "| MobileNetV2 | 8 |" in two
    assert "| `nf4` | 0.75 |\n| `w4` | fails |\n| `w4a8-dynamic` | – |" in of_presets
    assert "Z80" in page


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark pins cores")
def test_retiming_keeps_the_models(tmp_path):
    def run(*options):
        command = [sys.executable, BENCHMARKS / "speed.py", "--keep", tmp_path, "--only", "3-D CNN"]
        command += ["--cores", "1", "--rounds", "2", "--presets", "w8", "--engines", *options]
        assert "| `w8` |" in subprocess.check_output(command, text=True)
        (model,), (times,) = tmp_path.glob("*.jqnn"), tmp_path.glob("times/*")
        return model.stat().st_mtime_ns, times.stat().st_mtime_ns

    first, reused, again = run(), run(), run("--retime")
    assert reused == first
    assert again[0] == first[0]
    assert again[1] > first[1]
