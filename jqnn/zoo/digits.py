"""A small CNN trained on the spot on the 8×8 handwritten digits that scikit-learn ships.

The digits are the UCI optical recognition set, by E. Alpaydin and C. Kaynak.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array

_WIDTH, _BATCH, _EPOCHS, _TRAINING_EXAMPLES = 64, 50, 10, 1000


class DigitsNet(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        sizes = [(1, _WIDTH), (_WIDTH, _WIDTH), (_WIDTH, _WIDTH)]
        self.convs = nnx.List([nnx.Conv(*s, (3, 3), use_bias=False, rngs=rngs) for s in sizes])
        self.norms = nnx.List([nnx.BatchNorm(_WIDTH, momentum=0.9, rngs=rngs) for _ in sizes])
        self.head = nnx.Linear(_WIDTH, 10, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = nnx.relu(self.norms[0](self.convs[0](x)))
        y = nnx.relu(self.norms[1](self.convs[1](x)))
        x = nnx.relu(x + self.norms[2](self.convs[2](y)))
        return self.head(nnx.max_pool(x, (2, 2), (2, 2)).mean((1, 2)))


def train(track: Callable[[Iterable[int]], Iterable[int]] = iter) -> tuple[DigitsNet, np.ndarray]:
    """The model in evaluation mode, and the pictures that it did not train on."""
    from sklearn.datasets import load_digits

    digits, random = load_digits(), np.random.default_rng(0)
    order = random.permutation(len(digits.target))
    pictures = (digits.images[order, :, :, None] / 16).astype(np.float32)
    labels = digits.target[order].astype(np.int32)

    model = DigitsNet(nnx.Rngs(0))
    schedule = optax.cosine_decay_schedule(5e-3, _EPOCHS * _TRAINING_EXAMPLES // _BATCH)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    for _ in track(range(_EPOCHS)):
        for batch in random.permutation(_TRAINING_EXAMPLES).reshape(-1, _BATCH):
            _step(model, optimizer, pictures[batch], labels[batch]).block_until_ready()
    model.eval()
    return model, pictures[_TRAINING_EXAMPLES:]


@nnx.jit
def _step(model: DigitsNet, optimizer: Any, pictures: Array, labels: Array) -> Array:
    def loss(model: DigitsNet) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(pictures), labels).mean()

    value, gradients = nnx.value_and_grad(loss)(model)
    with jax.numpy_dtype_promotion("standard"):  # Adam raises a float to an integer power
        optimizer.update(model, gradients)
    return value
