"""Which array of a .npz file goes to which input."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from jqnn.data.names import InputNames, matched
from tests.interop.onnx_files import Net
from tests.models import mlp, normal

USER, ITEM = normal(0, 16, 16), normal(1, 16, 16)


def towers(a, b):
    return mlp(a - 0.5 * b)


@pytest.fixture(autouse=True)
def arrays(command):
    np.savez("ordered.npz", user=USER, item=ITEM)
    np.savez("swapped.npz", item=ITEM, user=USER)
    np.savez("other.npz", product=ITEM, person=USER)


def factory(model):
    Path("net.py").write_text(
        "from flax import linen\nfrom tests.cli.test_names import towers\n"
        "class Towers(linen.Module):\n"
        "    def __call__(self, user, item, train=False):\n"
        "        return towers(user, item)\n"
        f"make = lambda: {model}\n"
    )
    return "net.py:make"


def outputs(command, line):
    status, _, err = command(f"run {line} --out y.npy")
    assert status == 0, err
    return np.load("y.npy")


@pytest.mark.thorough
def test_a_saved_model_matches_arrays_by_name(command):
    model = factory("towers")
    assert command(f"quantize {model} --data ordered.npz --out m.jqnn")[0] == 0
    expected = jqnn.load("m.jqnn")(USER, ITEM)
    assert jqnn.compare(towers(USER, ITEM), expected).sqnr_db > 10
    np.savez("unnamed.npz", USER, ITEM)
    np.savez("more.npz", age=ITEM, item=ITEM, user=USER)
    np.savez("parameters.npz", b=ITEM, a=USER)
    for data in ("swapped", "unnamed", "more", "parameters"):
        np.testing.assert_array_equal(outputs(command, f"m.jqnn --data {data}.npz"), expected)
    picked = outputs(command, "m.jqnn --data other.npz --key person --key product")
    np.testing.assert_array_equal(picked, expected)

    reports = [command(f"report {model} m.jqnn --data {d}.npz")[:2] for d in ("ordered", "swapped")]
    assert reports[0] == reports[1] != (1, "")
    assert command("export m.jqnn m.onnx")[0] == 0
    np.testing.assert_allclose(outputs(command, "m.onnx --data swapped.npz"), expected, atol=1e-5)
    for line in ("run m.jqnn", f"report {model} m.jqnn", "run m.onnx", "verify m.onnx"):
        status, _, err = command(f"{line} --data other.npz")
        assert (status, "the model's inputs are ['user', 'item']" in err) == (1, True), err


@pytest.mark.parametrize(
    "model",
    [
        "lambda user, item: towers(user, item)",
        pytest.param("(lambda w, user, item: towers(user, item), {})", marks=pytest.mark.thorough),
        pytest.param("(Towers(), {})", marks=pytest.mark.thorough),
    ],
)
def test_a_factorys_parameters_name_its_arrays(command, model):
    np.savez("swapped.npz", item=ITEM + 20, user=USER)
    assert command(f"quantize {factory(model)} --data swapped.npz --out m.jqnn")[0] == 0
    assert jqnn.compare(towers(USER, ITEM + 20), jqnn.load("m.jqnn")(USER, ITEM + 20)).sqnr_db > 20


@pytest.mark.thorough
def test_the_keys_of_a_dict_name_its_arrays(command):
    batch = {"user": USER, "item": ITEM}
    qmodel = jqnn.quantize_model(lambda x: towers(x["user"], x["item"]), [batch], "w8a8")
    jqnn.save(qmodel, "m.jqnn")
    np.testing.assert_array_equal(outputs(command, "m.jqnn --data ordered.npz"), qmodel(batch))


def test_a_model_without_names_takes_the_arrays_in_order(command):
    jqnn.save(qmodel := jqnn.quantize_model(towers, [(USER, ITEM)], "w8a8"), "m.jqnn")
    np.testing.assert_array_equal(outputs(command, "m.jqnn --data ordered.npz"), qmodel(USER, ITEM))


def test_an_imported_model_refuses_other_names(command):
    net = Net()
    net.save("less.onnx", net.Sub(net.input(["n", 16]), net.input(["n", 16])))
    assert "the model's inputs are ['x0', 'x1']" in command("run less.onnx --data other.npz")[2]


def parameters(*names, optional=0):
    return [InputNames(names, optional, is_binding=False)]


@pytest.mark.parametrize(
    ("held", "known", "expected"),
    [
        (["y", "x"], parameters("x", "y"), ["x", "y"]),
        (["y", "x"], parameters("x", "y", optional=1), ["x"]),
        (["x", "m"], parameters("x", "mask", optional=1), ["x", "m"]),
        (["x", "m"], parameters("x", "", optional=1), ["x", "m"]),
        (["mask", "x"], parameters("x", "mask", "train", optional=1), ["x", "mask"]),
        (["labels", "pictures"], [InputNames(["x"])], ["pictures"]),
        (["arr_10", "arr_2"], [InputNames(["a", "b"])], ["arr_2", "arr_10"]),
    ],
)
def test_labels_optional_inputs_and_unnamed_arrays(held, known, expected):
    assert matched("it", held, (), known, lambda _: True) == expected


@pytest.mark.parametrize("held", [["item", "person"], ["user", "age"], ["item", "arr_0"]])
def test_a_parameters_name_in_another_place_is_refused(held):
    with pytest.raises(ValueError, match="give --key once for each input"):
        matched("it", held, (), parameters("user", "item", "age", optional=1), lambda _: True)


def test_keys_keep_their_order_but_not_silently():
    with pytest.warns(UserWarning, match=r"but the model takes \['a', 'b'\]"):
        assert matched("it", ["a", "b"], ["b", "a"], parameters("a", "b"), bool) == ["b", "a"]


@pytest.mark.thorough
@pytest.mark.parametrize("batch", [(USER, ITEM), {"item": ITEM, "user": USER}])
def test_a_model_saved_from_python_knows_its_parameters(command, batch):
    qmodel = jqnn.quantize_model(lambda user, item: towers(user, item), [batch], "w8")
    jqnn.save(qmodel, "m.jqnn")
    np.savez("unnamed.npz", USER, ITEM)
    for data in ("swapped.npz", "unnamed.npz"):
        np.testing.assert_array_equal(outputs(command, f"m.jqnn --data {data}"), qmodel(USER, ITEM))


@pytest.mark.thorough
def test_tokens_of_64_bits_run_without_a_warning(command):
    tokens, table = np.arange(12, dtype=np.int64).reshape(3, 4), jnp.asarray(USER)
    jqnn.save(
        jqnn.quantize_model(lambda ids: mlp(table[ids].sum(1)), [{"ids": tokens}], "w8"), "m.jqnn"
    )
    np.savez("tokens.npz", ids=tokens[:, :3])
    status, _, err = command("run m.jqnn --data tokens.npz --out y.npy")
    assert (status, "warning" in err) == (0, False), err
