"""The same examples, as people's loaders give them."""

import collections

import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from tests import models

ROWS = models.normal(0, 20, 16)
PARTS = [ROWS[:8], ROWS[8:16], ROWS[16:]]
RECIPE = {"default": {"correct_bias": False}}  # its sums depend on how the rows are split


def named(batch):
    return models.mlp(batch["x"])


@pytest.fixture(scope="module")
def expected():
    return jqnn.quantize_model(models.mlp, [ROWS], RECIPE)(ROWS)


@pytest.mark.sampled(quick=2)
@pytest.mark.parametrize(
    "batches",
    [
        lambda: PARTS,
        lambda: (part.astype(np.float64) for part in PARTS),
        lambda: [jnp.asarray(part) for part in PARTS],
        lambda: [[np.asfortranarray(part)] for part in PARTS],
        lambda: [part.astype(">f4") for part in PARTS],
    ],
    ids=["a short last batch", "a generator of float64", "JAX", "by columns", "big-endian"],
)
def test_arrays(batches, expected):
    np.testing.assert_array_equal(
        jqnn.quantize_model(models.mlp, batches(), RECIPE)(ROWS), expected
    )


@pytest.mark.parametrize("kind", [dict, collections.UserDict])
def test_mappings(kind, expected):
    qmodel = jqnn.quantize_model(named, [kind(x=part) for part in PARTS], RECIPE)
    np.testing.assert_array_equal(qmodel(kind(x=ROWS)), expected)


@pytest.mark.oracles
def test_pytorch_loaders(expected):
    torch = pytest.importorskip("torch")
    rows = torch.tensor(ROWS, dtype=torch.float64, requires_grad=True)
    pairs = torch.utils.data.TensorDataset(rows, torch.arange(20))
    loader = torch.utils.data.DataLoader(pairs, batch_size=8)
    qmodel = jqnn.quantize_model(models.mlp, loader, RECIPE, inputs=lambda batch: batch[0])
    np.testing.assert_array_equal(qmodel(rows), expected)
    half = rows.bfloat16()
    np.testing.assert_array_equal(qmodel(half), qmodel(half.float().detach().numpy()))
    with pytest.raises((TypeError, ValueError), match="inputs="):
        jqnn.quantize_model(models.mlp, loader)
