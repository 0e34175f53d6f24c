"""Decoding at batch 1: tokens a second, and the temporary memory of the compiled step.

The rows of a model take turns in one run. Each step writes into a donated cache, and attends over
its whole capacity. The time is that of the step alone, without sampling.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import _language
import jax
import numpy as np
from _timing import median_ms, processor

import jqnn
from jqnn import zoo
from jqnn.zoo.generation import Decoder

TOKENS_IN_A_ROUND = 4


def stepper(model: Any, capacity: int) -> tuple[Callable[[], None], int]:
    """A call that decodes a few tokens, and the step's temporary bytes."""
    decoder, token = Decoder(model), np.int32([[262]])
    cache = decoder.cache(1, capacity)
    memory = decoder.lower(token, cache).compile().memory_analysis()

    def decode() -> None:
        nonlocal cache
        for _ in range(TOKENS_IN_A_ROUND):
            logits, cache = decoder(token, cache)
            logits.block_until_ready()
        if np.isnan(np.asarray(logits)[0, 0]):
            raise SystemExit("the logits are NaN")

    return decode, memory.temp_size_in_bytes


def main() -> None:
    parser = _language.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--capacity", type=int, default=128, help="of the cache, in tokens")
    options = parser.parse_args()
    if 2 * TOKENS_IN_A_ROUND * options.rounds > options.capacity:
        parser.error(f"each round takes {2 * TOKENS_IN_A_ROUND} tokens of the capacity")
    print(f"{processor()}, JAX {jax.__version__}, a cache of {options.capacity} tokens\n")
    print("| Model | Recipe | Tokens a second | Times float | Temporary memory, MB |")
    print("|---|---|---|---|---|", flush=True)
    for name in options.models:
        model, calls, temporary = zoo.load(_language.MODELS[name]), {}, {}
        for row in dict.fromkeys(("float", *options.rows)):
            if row == "float":
                own = model
            elif row in _language.QWIX:
                import _qwix

                own = _qwix.quantized(model, row, "step")
            else:
                with tempfile.TemporaryDirectory() as scratch:
                    own = jqnn.load(_language.saved(name, model, row, options, Path(scratch)))
            calls[row], temporary[row] = stepper(own, options.capacity)
        times = median_ms(calls, options.rounds)
        for row, ms in times.items():
            speed = f"{1000 * TOKENS_IN_A_ROUND / ms:.1f} | {times['float'] / ms:.2f}"
            print(f"| {name} | `{row}` | {speed} | {temporary[row] / 1e6:.1f} |", flush=True)


if __name__ == "__main__":
    main()
