"""Saves models in one process and checks them in another, which may run another JAX.

python -m tests.graph.exchange save|check FOLDER
"""

import sys
from pathlib import Path

import jax
import numpy as np

import jqnn


def save(folder):
    from tests import models

    pictures, (linen, variables) = models.normal(0, 8, 8, 8, 3), models.linen_net()
    for name, model, args, options in (
        ("nnx", models.nnx_net(), (pictures,), {}),
        ("first", models.residual_cnn(True), (pictures.transpose(0, 3, 1, 2),), {}),
        ("float-linen", linen, (pictures,), {"variables": variables, "shapes": "b, h, w, 3"}),
        ("float-everything", models.everything, models.everything_batch(8), {}),
    ):
        write(folder, name, jqnn.quantize_model(model, [args], "w8a8", **options), args)


def write(folder, name, model, args):
    jqnn.save(model, folder / f"{name}.jqnn", metadata={"jax": jax.__version__})
    inputs = [np.asarray(x[:3]) for x in jax.tree.leaves(args)]
    np.savez(folder / f"{name}.in.npz", *inputs)
    np.savez(folder / f"{name}.out.npz", *outputs_of(model, inputs))


def outputs_of(model, inputs):
    args = (inputs[0], *({"token": x} for x in inputs[1:]))
    if isinstance(model, jqnn.EntryPoints):
        from jqnn.zoo.generation import Decoder

        logits, cache = model["step"](*args, Decoder(model).cache(*args[0].shape))
        return [model["score"](*args), logits, cache[0].length]
    return jax.tree.leaves(model(*args))


def check_file(file, is_exact):
    with (
        np.load(file.with_suffix(".in.npz")) as inputs,
        np.load(file.with_suffix(".out.npz")) as outputs,
    ):
        found = outputs_of(jqnn.load(file), list(inputs.values()))
        for a, b in zip(found, outputs.values(), strict=True):
            np.testing.assert_allclose(a, b, *((0, 0) if is_exact else (1e-5, 1e-5)))


def check(folder):
    files = sorted(folder.glob("*.jqnn"))
    assert files, f"{folder} holds no models"
    version = jqnn.load(files[0]).metadata["jax"]
    for file in files:
        # Float ops such as exp may round differently in another release of XLA.
        check_file(file, is_exact=version == jax.__version__ or "float" not in file.name)
    assert not {"flax", "equinox", "tests.models"} & sys.modules.keys()
    print(f"{len(files)} models from JAX {version} run on JAX {jax.__version__}")


if __name__ == "__main__":
    {"save": save, "check": check}[sys.argv[1]](Path(sys.argv[2]))
