"""Tuning a language model on WikiText-2: QAT at 4 bits, or adapters on a 4-bit base.

The validation text calibrates and trains, and the test text is scored. Tuning lowers the perplexity
by itself, so each quantized row has a float control that is tuned with the same steps.
"""

import argparse
import functools
import resource
import sys
import time
from pathlib import Path
from typing import Any

import _language
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jqnn
from jqnn import zoo

_SPARE = 6  # windows of the validation text that nothing is trained on


def fitted(**weights: Any) -> dict[str, Any]:
    """`w4` with AWQ and plain GPTQ, which are quicker to make than `w4-accurate`."""
    recipe = jqnn.Recipe.load("w4").to_dict()
    recipe["default"] |= {"rescale": "awq", "correct_bias": True}
    own = {"observer": "mse", "rounding": jqnn.calibration.GPTQ(reads="inputs")}
    recipe["default"]["weights"] |= own | weights
    recipe["rules"][0]["weights"]["rounding"] = "nearest"
    return recipe


NF4_ACCURATE = fitted(dtype="nf4", symmetric=True, block_size=64)
FLOAT = {"default": {"skip": True}}
# For each row, how its model is prepared, and whether it learns from the float model's logits.
ROWS = {
    "qat": {
        "int4": (functools.partial(jqnn.prepare_qat, recipe=fitted()), False),
        "distilled": (functools.partial(jqnn.prepare_qat, recipe=fitted()), True),
        "float": (functools.partial(jqnn.prepare_qat, recipe=FLOAT), False),
    },
    "lora": {
        "nf4": (functools.partial(jqnn.prepare_lora, recipe="nf4"), False),
        "nf4-accurate": (functools.partial(jqnn.prepare_lora, recipe=NF4_ACCURATE), False),
        "float": (functools.partial(jqnn.prepare_lora, recipe=FLOAT), False),
    },
}


def optimizer_for(options: argparse.Namespace) -> optax.GradientTransformation:
    def adam(rate: float) -> optax.GradientTransformation:
        return optax.adam(optax.warmup_cosine_decay_schedule(0, rate, 5, options.steps), b2=0.95)

    if options.method == "lora":
        own = adam(options.rate or 1e-3)
    else:
        parts = {"model": adam(options.rate or 5e-5), "clips": adam(options.clip_rate)}
        own = optax.multi_transform(parts, {name: name for name in parts})
    return optax.chain(optax.clip_by_global_norm(1.0), own)


def text_loss(logits: jax.Array, tokens: jax.Array, unknown: np.ndarray) -> jax.Array:
    """The validation text has "<unk>" for rare words, which a model should not learn to write."""
    following = jnp.roll(tokens, -1, 1)
    counts = ~jnp.isin(following, unknown) & (jnp.arange(tokens.shape[1]) < tokens.shape[1] - 1)
    return optax.softmax_cross_entropy_with_integer_labels(logits, following).mean(where=counts)


def tuned(
    trainable: Any,
    text: np.ndarray,
    unknown: np.ndarray,
    distills: bool,
    options: argparse.Namespace,
) -> Any:
    optimizer, random = optimizer_for(options), np.random.default_rng(0)

    def loss(params: Any, state: Any, tokens: jax.Array, teacher: Any) -> Any:
        if distills:
            return trainable.distill(params, state, tokens, teacher=teacher)
        logits, state = trainable.apply(params, state, tokens, train=True)
        return text_loss(logits, tokens, unknown), state

    @jax.jit(donate_argnums=(0, 2))
    def step(params: Any, state: Any, moments: Any, tokens: jax.Array, teacher: Any) -> Any:
        (value, state), gradients = jax.value_and_grad(loss, has_aux=True)(
            params, state, tokens, teacher
        )
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(params, updates), state, moments, value

    params, state = jax.tree.map(jnp.copy, trainable.params), trainable.state
    moments, teacher = optimizer.init(params), trainable.params if distills else None
    windows = text[: len(text) // options.length * options.length].reshape(-1, 1, options.length)
    order, start = np.resize(random.permutation(len(windows)), options.steps), time.perf_counter()
    for index, tokens in enumerate(windows[order]):
        params, state, moments, value = step(params, state, moments, tokens, teacher)
        if index % 10 == 0:
            value, seconds = float(value), time.perf_counter() - start
            print(f"step {index}: loss {value:.3f}, {seconds:.0f} s", file=sys.stderr)
    return params, state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path, help="holds wiki.test.raw and wiki.valid.tokens")
    parser.add_argument("method", choices=ROWS)
    parser.add_argument("--model", choices=_language.MODELS, default="smollm2")
    parser.add_argument("--rows", nargs="+")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--length", type=int, default=1024, help="of a window in training")
    parser.add_argument("--rate", type=float)
    parser.add_argument("--clip-rate", type=float, default=1e-3)
    parser.add_argument("--windows", type=int, default=40, help="how many to score")
    parser.add_argument(
        "--trial", action="store_true", help="to try settings, score spare validation text instead"
    )
    options = parser.parse_args()
    model = zoo.load(_language.MODELS[options.model])
    windows = model.tokenizer.windows(options.wikitext / "wiki.valid.tokens", 1024)
    test = model.tokenizer.windows(options.wikitext / "wiki.test.raw", 1024, options.windows)
    unknown = model.tokenizer.encode(" <unk>")

    def perplexity(own: Any) -> float:
        if not options.trial:
            return zoo.perplexity(own, test)
        return np.exp(np.mean([text_loss(own(x), x, unknown) for x in windows[-_SPARE:, None]]))

    batches, text = [own[None] for own in windows[:8]], np.ravel(windows[:-_SPARE])
    sizes = {"shapes": "batch, length", "constraints": [f"length <= {model.context}"]}
    print("| Row | Perplexity before | After | Minutes | Peak GB so far |\n|---|---|---|---|---|")
    for row in options.rows or ROWS[options.method]:
        (prepare, distills), start = ROWS[options.method][row], time.perf_counter()
        trainable = prepare(model, batches, **sizes)
        qmodel = trainable.convert(*tuned(trainable, text, unknown, distills, options))
        minutes = (time.perf_counter() - start) / 60
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        first = trainable.convert(trainable.params, trainable.state)
        before, after = map(perplexity, (first, qmodel))
        print(f"| {row} | {before:.3f} | {after:.3f} | {minutes:.1f} | {peak:.1f} |", flush=True)


if __name__ == "__main__":
    main()
