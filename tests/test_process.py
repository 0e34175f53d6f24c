"""How jqnn behaves in someone else's process."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jqnn
from jqnn import zoo
from jqnn.spec.recipe import presets
from tests import models

ROWS = models.normal(0, 64, 16)
EXTRAS = {"onnx", "onnxruntime", "tflite", "ai_edge_litert", "torch", "matplotlib"}
SLOW_TO_IMPORT = {"flax", "optax", "sklearn", "huggingface_hub", "tokenizers", "typer"}


@pytest.mark.thorough
def test_importing_starts_no_back_end_and_loads_no_extra():
    program = "import jqnn, sys; print(*sys.modules); from jqnn import nnx, linen, zoo, cli"
    # Starting a back end that does not exist would fail.
    environment = {**os.environ, "JAX_PLATFORMS": "missing"}
    loaded = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert "jqnn.interop" in loaded.split()
    assert not (EXTRAS | SLOW_TO_IMPORT) & set(loaded.split())


@pytest.mark.thorough
@pytest.mark.sampled(thorough=1)
@pytest.mark.parametrize(
    "preset",
    [
        pytest.param(name, marks=[] if name in ("w8a8", "w4") else pytest.mark.thorough)
        for name in presets()
    ],
)
def test_debug_nans_finds_nothing(preset, tmp_path):
    rows = np.concatenate([ROWS, np.zeros_like(ROWS[:1])])
    with jax.debug_nans(True):
        qmodel = jqnn.quantize_model(models.mlp, [rows], preset)
        jqnn.save(qmodel, tmp_path / "m.jqnn")
        found = jqnn.load(tmp_path / "m.jqnn")(rows)
        assert jqnn.report(models.mlp, qmodel, [rows]).sqnr_db > 10
    np.testing.assert_array_equal(found, qmodel(rows))


@pytest.mark.sampled(thorough=1)
@pytest.mark.thorough
@pytest.mark.parametrize("preset", ["w8a8", "w8a8-accurate", "w8a8-dynamic"])
def test_debug_nans_passes_over_a_nan_that_only_marks_bad_input(preset, tmp_path):
    def model(x):
        is_good = x[:, :1] < 100
        y = models.mlp(jnp.where(is_good, x, jnp.nan)) + jnp.take(ROWS[:1], np.arange(4), axis=1)
        return jnp.where(is_good, y, jnp.nan)

    with jax.debug_nans(True):
        jqnn.save(jqnn.quantize_model(model, [ROWS], preset), tmp_path / "m.jqnn")
        qmodel = jqnn.load(tmp_path / "m.jqnn")
        assert jqnn.report(model, qmodel, [ROWS]).sqnr_db > 10
        with pytest.raises(FloatingPointError):
            qmodel(ROWS + 200)


@pytest.mark.sampled(quick=5)
@pytest.mark.parametrize("dtype", ["int8", "uint4", "nf4", "fp8", "mxfp4"])
@pytest.mark.parametrize("scale", [0, 1])
def test_debug_nans_finds_nothing_in_conversions(dtype, scale):
    x = ROWS[:2] * np.float32(scale)
    with jax.debug_nans(True):
        qparams = jqnn.choose_qparams(x, dtype)
        y, slope = jax.value_and_grad(lambda x: jqnn.fake_quantize(x, qparams).sum())(x)
        reals = jqnn.dequantize(jqnn.quantize(x, qparams))
    np.testing.assert_allclose(y, reals.sum(), atol=1e-5)
    assert slope.max() == 1


@pytest.mark.thorough
def test_threads_get_what_one_would(tmp_path):
    def job(index):
        qmodel = jqnn.quantize_model(models.mlp, [ROWS * (index + 1)], ("w8a8", "w4")[index % 2])
        jqnn.save(qmodel, tmp_path / "the same.jqnn")
        assert jqnn.load(tmp_path / "the same.jqnn")(ROWS).shape == qmodel(ROWS).shape
        return qmodel(ROWS), shared(ROWS[: index + 1])

    shared = jqnn.quantize_model(models.mlp, [ROWS])
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(job, range(4)))
    jax.tree.map(np.testing.assert_array_equal, together, list(map(job, range(4))))


@pytest.fixture(scope="module")
def writers(tmp_path_factory):
    qmodel, source = jqnn.quantize_model(models.mlp, [ROWS]), tmp_path_factory.mktemp("in") / "x"
    safetensors.numpy.save_file({"fc.weight": ROWS}, source)
    return {
        "save": lambda path: jqnn.save(qmodel, path),
        "checkpoint": lambda path: jqnn.quantize_checkpoint(source, path),
        "recipe": jqnn.Recipe.load("w8a8").save,
        "report": lambda path: jqnn.report(models.mlp, qmodel, [ROWS]).save_html(path),
        "onnx": lambda path: jqnn.interop.to_onnx(qmodel, path, external_data=True),
        "stablehlo": lambda path: jqnn.interop.to_stablehlo(qmodel, path, platforms=["cpu"]),
    }


@pytest.mark.sampled(quick=1)
@pytest.mark.parametrize("name", ["save", "checkpoint", "recipe", "report", "onnx", "stablehlo"])
def test_a_full_disk_or_ctrl_c_leaves_the_old_file_alone(writers, name, tmp_path, monkeypatch):
    (file := tmp_path / "out").write_text("old")
    for failure in (OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()):

        def fail(_, failure=failure):
            raise failure

        monkeypatch.setattr(os, "fsync", fail)
        with pytest.raises(type(failure)):
            writers[name](file)
        assert [(f.name, f.read_text()) for f in tmp_path.iterdir()] == [("out", "old")]


def test_a_failed_download_names_its_file(monkeypatch):
    def fail(*_):
        raise ConnectionError("reset")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(OSError, match=r"cannot download config\.json of 'timm/resnet18.*reset"):
        zoo.load("timm/resnet18.a1_in1k")
