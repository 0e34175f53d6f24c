"""A small transformer trained from scratch on 8-bit products: its loss, and the time of a step.

It predicts the bytes of WikiText-2. The validation text trains it, and the test text is scored.
Each row quantizes the linear layers of the blocks. Attention's own products and the head are float.
The rows of Qwix need `pip install qwix`.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import _timing
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import jqnn
from jqnn import ops

LENGTH, BATCH, HEAD = 64, 16, 32  # bytes in a window, windows in a step, and the width of a head
TRAINED_WIDTH, LAYERS, PEAK_RATE, SCORED_BATCHES = 128, 2, 5e-3, 64


class Block(nn.Module):
    dot_general: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        dense = functools.partial(nn.Dense, use_bias=False, dot_general=self.dot_general)
        width = x.shape[-1]
        heads = dense(3 * width)(nn.RMSNorm()(x)).reshape(*x.shape[:-1], 3, -1, HEAD)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
        x += dense(width)(mixed.reshape(x.shape))
        return x + dense(width)(nn.gelu(dense(4 * width)(nn.RMSNorm()(x))))


class Transformer(nn.Module):
    width: int
    dot_general: Any = None

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(256, self.width)(tokens)
        x += self.param("positions", nn.initializers.normal(0.1), (1, LENGTH, self.width))
        for _ in range(LAYERS):
            x = Block(self.dot_general)(x)
        return nn.Dense(256, name="head")(nn.RMSNorm()(x))


class Learner(NamedTuple):
    """What a row makes of the float model, its first parameters and a batch of tokens."""

    params: Any
    state: Any
    apply: Callable[[Any, Any, jax.Array], tuple[jax.Array, Any]]  # gives logits and a new state


def with_dot(dot_general: Any, model: Transformer, params: Any, tokens: np.ndarray) -> Learner:
    own = model.clone(dot_general=dot_general)
    return Learner(params, None, lambda params, state, tokens: (own.apply(params, tokens), state))


def with_qwix(rounding: str | None, model: Transformer, params: Any, tokens: np.ndarray) -> Learner:
    """Its default noise is one number for each example, which is its quickest."""
    import qwix

    types = dict.fromkeys(("weight_qtype", "act_qtype", "bwd_qtype"), jnp.int8)
    rule = qwix.QtRule(module_path="Block_./Dense_.", bwd_stochastic_rounding=rounding, **types)
    own = qwix.quantize_model(model, qwix.QtProvider([rule]))

    def apply(params: Any, key: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        key, used = jax.random.split(key)
        return own.apply(params, tokens, rngs={"stochastic_rounding": used}), key

    return Learner(params, jax.random.key(0), apply)


def with_qat(model: Transformer, params: Any, tokens: np.ndarray) -> Learner:
    """The unedited model, with the types of `w8a8-dynamic`."""
    default = {"activations": {"mode": "dynamic"}, "correct_bias": False}
    rules = [{"match": name, "skip": True} for name in (":head", ":embeddings")]
    recipe = {"default": default, "rules": rules}
    qat = jqnn.prepare_qat(model, [tokens], recipe, variables=params, backward="int8")
    return Learner(qat.params, qat.state, functools.partial(qat.apply, train=True))


def with_jqnn(forward: str | None, backward: str) -> Callable[..., Learner]:
    return functools.partial(
        with_dot, ops.quantized_dot_general(forward=forward, backward=backward)
    )


ROWS: dict[str, Callable[[Transformer, Any, np.ndarray], Learner]] = {
    "float": functools.partial(with_dot, None),
    "int8": with_jqnn("int8", "int8"),
    "qat-int8": with_qat,
    "fp8": with_jqnn("fp8", "fp8"),
    "qwix-int8": functools.partial(with_qwix, None),
    "qwix-int8-stochastic": functools.partial(with_qwix, "low_bit_uniform"),
}


def batches(file: Path, count: int, seed: int) -> np.ndarray:
    """Windows from random places, each with one more byte to predict."""
    text = np.frombuffer(file.read_bytes(), np.uint8)
    starts = np.random.default_rng(seed).integers(len(text) - LENGTH, size=(count, BATCH, 1))
    return text[starts + np.arange(LENGTH + 1)].astype(np.int32)


def prepared(row: str, width: int, batch: np.ndarray, seed: int, steps: int) -> tuple[Any, ...]:
    """What a step carries, the step, and the loss. For one seed, all rows start alike."""
    model, tokens = Transformer(width), batch[:, :-1]
    learner = ROWS[row](model, jax.jit(model.init)(jax.random.key(seed), tokens), tokens)
    rate = optax.warmup_cosine_decay_schedule(0, PEAK_RATE, steps // 10, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.95))

    def loss(params: Any, state: Any, batch: jax.Array) -> tuple[jax.Array, Any]:
        logits, state = learner.apply(params, state, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean(), state

    def step(carry: tuple[Any, ...], batch: jax.Array) -> tuple[Any, ...]:
        params, state, moments = carry
        gradients, state = jax.grad(loss, has_aux=True)(params, state, batch)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), state, moments

    carry = learner.params, learner.state, optimizer.init(learner.params)
    return carry, jax.jit(step, donate_argnums=0), jax.jit(loss)


def test_loss(row: str, wikitext: Path, seed: int, steps: int) -> float:
    training = batches(wikitext / "wiki.valid.tokens", steps, seed)
    carry, step, loss = prepared(row, TRAINED_WIDTH, training[0], seed, steps)
    for batch in training:
        carry = step(carry, batch)
    scored = batches(wikitext / "wiki.test.raw", SCORED_BATCHES, 0)
    return statistics.fmean(float(loss(*carry[:2], batch)[0]) for batch in scored)


def stepper(row: str, width: int, batch: np.ndarray) -> Callable[[], None]:
    carry, step, _ = prepared(row, width, batch, 0, 1000)

    def call() -> None:
        nonlocal carry
        carry = jax.block_until_ready(step(carry, batch))

    return call


def print_losses(options: argparse.Namespace) -> None:
    print("| Row | Test loss of each seed, nats per byte | Mean | Above the first row |")
    print("|---|---|---|---|", flush=True)
    means = []
    for row in options.rows:
        seeds = range(options.seeds)
        losses = [test_loss(row, options.wikitext, seed, options.steps) for seed in seeds]
        means.append(statistics.fmean(losses))
        each = ", ".join(f"{loss:.4f}" for loss in losses)
        print(
            f"| `{row}` | {each} | {means[-1]:.4f} | {means[-1] / means[0] - 1:+.2%} |", flush=True
        )
    print()


def print_times(options: argparse.Namespace) -> None:
    print(f"A step of {BATCH * LENGTH} tokens, on {options.cores} cores of {_timing.processor()}\n")
    print(f"| Width | {' | '.join(f'`{row}`' for row in options.rows)} |")
    print("|---" * (len(options.rows) + 1) + "|", flush=True)
    (batch,) = batches(options.wikitext / "wiki.valid.tokens", 1, 0)
    for width in options.widths:
        calls = {row: stepper(row, width, batch) for row in options.rows}
        times = list(_timing.median_ms(calls, options.rounds).values())
        cells = (f"{ms:.1f} ms, {ms / times[0]:.2f}×" for ms in times)
        print(f"| {width} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path, help="holds wiki.test.raw and wiki.valid.tokens")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--only", choices=("losses", "times"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--widths", nargs="+", type=int, default=[TRAINED_WIDTH, 512, 1024])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cores", type=int, default=2)
    options = parser.parse_args()
    _timing.pin(options.cores)
    if options.only != "times":
        print_losses(options)
    if options.only != "losses":
        print_times(options)


if __name__ == "__main__":
    main()
