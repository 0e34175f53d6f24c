import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import jqnn
from jqnn.cli.output import show
from tests.models import linen_net, mlp, normal

PICTURES = normal(0, 40, 8, 8, 3)


@pytest.mark.thorough
def test_quantize_inspect_and_run(command):
    np.savez("xy.npz", y=np.arange(40), x=PICTURES)
    status, out, err = command("quantize tests.models:linen_net --data xy.npz --out m.jqnn --json")
    report = json.loads(out)
    assert (status, report["calibration_examples"], report["evaluation_examples"]) == (0, 5, 35)
    (model, variables), others = linen_net(), np.delete(PICTURES, np.s_[::8], 0)
    qmodel = jqnn.load("m.jqnn")
    assert jqnn.compare(model.apply(variables, others), qmodel(others)).sqnr_db > 25
    expected = jqnn.report(model, qmodel, [others], variables=variables)
    assert report["sqnr_db"] == pytest.approx(expected.sqnr_db, abs=1e-2)
    assert report["agreement"] > 0.8
    assert "Calibrating on 5 examples" in err

    assert "100.0% of" in command("inspect m.jqnn")[1]
    assert json.loads(command("inspect m.jqnn --json")[1])["layers"][1]["name"] == "depthwise"
    assert command("run m.jqnn --data x.npy --out y.npy")[0] == 0
    np.testing.assert_array_equal(np.load("y.npy"), jqnn.load("m.jqnn")(PICTURES))
    assert "does not say how pictures" in command("run m.jqnn --data pictures")[2]


@pytest.mark.thorough
def test_pictures_are_prepared_alike_for_quantizing_and_running(command, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from jqnn.zoo import Preprocessing\n"
        "from tests.models import nnx_net\n"
        "def make():\n"
        "    model = nnx_net()\n"
        "    model.preprocessing = Preprocessing(8, mean=(0.5,) * 3)\n"
        "    return model\n"
    )
    status, out, _ = command("quantize mine:make --data pictures --out m.jqnn")
    assert (status, out.count("\n")) == (0, 8)
    found = json.loads(command("run m.jqnn --data pictures/03.png --json")[1])["outputs"]["output"]
    pixels = np.asarray(Image.open("pictures/03.png"), np.float32)[None] / 255 - 0.5
    np.testing.assert_array_equal(np.float32(found), jqnn.load("m.jqnn")(pixels))
    assert command("run m.jqnn --data pictures")[1].count(".png") == 18


@pytest.mark.thorough
def test_run_finds_the_axis_of_examples(command):
    rows = normal(0, 7, 16)
    np.save("x.npy", rows)
    qmodel = jqnn.quantize_model(lambda x: mlp(x).T, [rows], "w8a8")
    jqnn.save(qmodel, "m.jqnn")
    assert command("run m.jqnn --data x.npy --batch-size 4 --out y.npy")[0] == 0
    np.testing.assert_array_equal(np.load("y.npy"), qmodel(rows))
    jqnn.save(jqnn.quantize_model(lambda x: mlp(x).sum(0), [rows], "w8a8"), "m.jqnn")
    assert "has no axis of examples" in command("run m.jqnn --data x.npy --batch-size 4")[2]


def test_run_does_not_fill_a_batch_whose_examples_affect_each_other(command):
    rows = normal(0, 7, 16)
    np.save("x.npy", rows)
    jqnn.save(
        qmodel := jqnn.quantize_model(lambda x: mlp(x - x.max(0)[None]), [rows], "w8a8"), "m.jqnn"
    )
    assert command("run m.jqnn --data x.npy --batch-size 4 --out y.npy")[0] == 0
    np.testing.assert_array_equal(np.load("y.npy")[4:], qmodel(rows[4:]))


@pytest.mark.thorough
def test_batches_have_the_size_asked_for_and_none_ends_alone(command, tmp_path):
    np.save("x.npy", normal(0, 33, 16))
    (tmp_path / "mine.py").write_text(
        "from tests.models import mlp\n"
        "make = lambda: lambda x: mlp(x) if x.shape[0] == 1 else mlp(x - x.mean(0)[None])\n"
    )
    status, out, err = command("quantize mine.py:make --data x.npy --batch-size 4 --out m.jqnn")
    assert status == 0, err
    status, out, err = command("report mine.py:make m.jqnn --data x.npy")
    assert (status, "on 33 examples" in out) == (0, True), err
    out = command("quantize mine.py:make --data x.npy --batch-size 12 --json")[1]
    assert json.loads(out)["batch_size"] == 12


@pytest.mark.thorough
def test_report_of_a_recipe_and_of_its_file(command, tmp_path):
    np.save("x.npy", normal(0, 40, 16))
    (tmp_path / "mine.py").write_text("from tests.models import mlp\nmake = lambda: mlp\n")
    (tmp_path / "r.yaml").write_text("rules: [{match: linear_1, weights: {bits: 3}}]")
    made = "mine.py:make --data x.npy --recipe r.yaml"
    sizes = json.loads(command(f"quantize {made} --out m.jqnn --json")[1])
    assert sizes["quantized_bytes"] - sizes["packed_bytes"] == 32 * 4 * 5 // 8

    found = json.loads(command(f"report {made} --json")[1])
    assert [layer["weight_bits"] for layer in found["layers"]] == [3, 8]
    assert (found["examples"], found["packed_nbytes"]) == (35, sizes["packed_bytes"])
    assert found["sqnr_db"] == pytest.approx(sizes["sqnr_db"], abs=1e-3)

    status, out, _ = command("report mine.py:make m.jqnn --data x.npy --html r.html")
    assert (status, out.splitlines()[1].split()[0]) == (0, "linear_1")
    assert "on 40 examples" in out
    assert "linear_1" in (tmp_path / "r.html").read_text("utf-8")


@pytest.mark.exhaustive
def test_report_prepares_pictures_as_the_file_remembers(command):
    command("quantize tests.models:linen_net --data pictures --image-size 6 --out m.jqnn")
    status, out, _ = command("report tests.models:linen_net m.jqnn --data pictures")
    assert (status, "on 18 examples" in out) == (0, True)
    assert (
        "do not belong together" in command("report tests.models:nnx_net m.jqnn --data pictures")[2]
    )


@pytest.mark.thorough
def test_report_gives_whole_batches_to_a_model_of_fixed_size(command, tmp_path):
    np.save("x.npy", normal(0, 40, 16))
    (tmp_path / "mine.py").write_text(
        "from tests.models import mlp\nmake = lambda: lambda x: mlp(x[: len(x)])\n"
    )
    status, out, _ = command("report mine.py:make --data x.npy --calibrate-every 10 --batch-size 9")
    assert (status, "on 36 examples" in out) == (0, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("m.jqnn --recipe w8a8", "--recipe w8a8 cannot change 'm.jqnn'"),
        ("m.jqnn --calibrate-every 2", "--calibrate-every 2 cannot change 'm.jqnn'"),
        ("m.jqnn", "the model file 'm.jqnn' does not exist"),
        ("--html x.npy", "--html 'x.npy' would overwrite the input"),
        ("--html gone/r.html", "its folder does not exist"),
    ],
)
def test_report_checks_its_options_before_it_loads_the_model(command, options, message):
    status, out, err = command(f"report no_such_module:make {options} --data x.npy")
    assert (status, out) == (1, "")
    assert message in err


def with_value(value):
    pictures = PICTURES.copy()
    pictures[9, 0, 0, 0] = value
    return pictures


@pytest.mark.sampled(quick=7)
@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (PICTURES[:0], "", "holds no examples"),
        (PICTURES[:1], "", "holds 1 example"),
        (with_value(np.nan), "", "example 9 of 'x.npy' has NaN or infinity"),
        (with_value(np.inf), "", "example 9 of 'x.npy' has NaN or infinity"),
        (PICTURES[..., :2], "", "input 0 of shape (5, 8, 8, 2)"),
        (np.array([{}, {}]), "", "cannot read 'x.npy'"),
        (PICTURES, "--data gone", "the data 'gone' does not exist"),
        (PICTURES, "--data pictures", "cannot read the picture 'pictures/08.png'"),
        (PICTURES, "--recipe gone.yaml", "the recipe 'gone.yaml' does not exist"),
        (PICTURES, "--out ./x.npy", "would overwrite the input 'x.npy'"),
        (PICTURES.astype(float) * 1e300, "", "has NaN or infinity as float32"),
        (PICTURES, "--out gone/m.jqnn", "its folder does not exist"),
    ],
)
def test_bad_data_gives_one_message(command, tmp_path, data, options, message):
    np.save("x.npy", data)
    (tmp_path / "pictures/08.png").write_bytes(b"not a picture")
    status, out, err = command(f"quantize tests.models:nnx_net --data x.npy --out m.jqnn {options}")
    assert (status, out, err.count("error: ")) == (1, "", 1)
    assert message in err.splitlines()[-1]
    assert not (tmp_path / "m.jqnn").exists()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("tests.models:NnxNet", "the model is in training mode"),
        ("tests.models:nnx_nett", "Did you mean 'nnx_net'"),
        ("tests.models:mlp", "must be a function that takes nothing"),
        ("no_such_module:make", "importing 'no_such_module' failed"),
        ("resnet18", "Did you mean 'timm/resnet18.a1_in1k'"),
    ],
)
def test_bad_models_give_one_message(command, model, message):
    status, _, err = command(f"quantize {model} --data x.npy")
    assert status == 1
    assert message in err.splitlines()[-1]


@pytest.mark.thorough
def test_constant_data_warns(command):
    np.save("x.npy", np.zeros_like(PICTURES))
    status, _, err = command("quantize tests.models:nnx_net --data x.npy")
    assert status == 0
    assert "warning: input 0 is constant (0)" in err


@pytest.mark.thorough
def test_a_real_process_shows_no_traceback():
    done = subprocess.run(
        [sys.executable, "-m", "jqnn", "inspect", "gone"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (1, "error: the model file 'gone' does not exist\n")


@pytest.mark.exhaustive
def test_demo(command):
    status, out, _ = command("demo --json")
    report = json.loads(out)
    assert (status, report["integer_share"], report["float_ops"]) == (0, 1.0, 0)
    assert report["agreement"] > 0.99
    assert report["float_bytes"] > 3.5 * report["quantized_bytes"]


def test_json_tells_the_worst_sqnr_from_the_best(capsys):
    show({"layers": [{"sqnr_db": np.inf}, {"sqnr_db": -np.inf}]}, as_json=True)
    assert json.loads(capsys.readouterr().out)["layers"] == [{"sqnr_db": None}, {"sqnr_db": "-inf"}]
