"""What each method of `w4-accurate` adds, and learned rounding on top, at 4 and at 3 bits.

Each row has the methods of those above it. The validation text calibrates, and the test text is
scored. KL is the mean divergence of the predictions from the float model's.
"""

import time
from collections.abc import Iterator
from typing import Any

import _language
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jqnn
from jqnn import zoo

PLAIN = {"rescale": "none", "transform": "none", "correct_bias": False}
METHODS: dict[str, dict[str, Any]] = {
    "nearest": PLAIN | {"weights": {"observer": "minmax", "rounding": "nearest"}},
    "awq": {"rescale": "awq", "correct_bias": True, "weights": {"observer": "mse"}},
    "gptq": {"weights": {"rounding": jqnn.calibration.GPTQ(reads="inputs")}},
    "floats": {"weights": {"rounding": "gptq"}},
    "hadamard": {"transform": "hadamard"},
    "learned": {"weights": {"rounding": "learned"}},
}


def recipes(bits: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """The tables and the head are the same in all."""
    default = jqnn.Recipe.load("w4-accurate").to_dict()["default"]
    rules = [{"match": role, "skip": True} for role in (":embeddings", ":head")]
    for name, change in METHODS.items():
        weights = default["weights"] | change.get("weights", {}) | {"bits": bits}
        default = default | change | {"weights": weights}
        yield name, {"default": default, "rules": rules, "check": False, "repair": "none"}


@jax.jit
def costs(exact: jax.Array, found: jax.Array, tokens: jax.Array) -> jax.Array:
    """How much more the next tokens surprise it, and the divergence."""
    exact, found = (jax.nn.log_softmax(logits[0, :-1]) for logits in (exact, found))
    surprise = jnp.take_along_axis(exact - found, tokens[1:, None], 1).mean()
    return jnp.stack([surprise, (jnp.exp(exact) * (exact - found)).sum(1).mean()])


def main() -> None:
    parser = _language.text_parser(__doc__, ["distilgpt2"])
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 3])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--windows", type=int, default=16, help="how many to score")
    options, apply = parser.parse_args(), nnx.jit(lambda model, x: model(x))
    print("| Model | Bits | Method | Perplexity above float | KL | Seconds |")
    print("|---|---|---|---|---|---|", flush=True)
    for name in options.models:
        model = zoo.load(_language.MODELS[name])
        batches = [window[None] for window in _language.calibration(model, options)]
        text = options.wikitext / "wiki.test.raw"
        windows = model.tokenizer.windows(text, options.window, options.windows)
        exact = [apply(model, window[None]) for window in windows]
        for bits in options.bits:
            for method, recipe in (each for each in recipes(bits) if each[0] in options.methods):
                start = time.perf_counter()
                qmodel = jqnn.quantize_model(model, batches, recipe)
                seconds = time.perf_counter() - start
                each = [costs(y, qmodel(x[None]), x) for x, y in zip(windows, exact, strict=True)]
                surprise, divergence = np.mean(each, 0)
                cells = f"{np.expm1(surprise):+.2%} | {divergence:.4f} | {seconds:.0f}"
                print(f"| {name} | {bits} | {method} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
