"""The temporary memory of a compiled step of decoding, at batch 1. `speed.py` has its time."""

import tempfile
from pathlib import Path

import _language
import jax
import numpy as np
from _timing import processor

import jqnn
from jqnn import zoo
from jqnn.zoo.generation import Decoder


def main() -> None:
    parser = _language.parser(__doc__)
    parser.add_argument("--capacity", type=int, default=128, help="of the cache, in tokens")
    options = parser.parse_args()
    print(f"{processor()}, JAX {jax.__version__}, a cache of {options.capacity} tokens\n")
    print("| Model | Recipe | Temporary memory, MB |")
    print("|---|---|---|", flush=True)
    for name in options.models:
        model = zoo.load(_language.MODELS[name])
        for row in options.rows:
            if row == "float":
                own = model
            elif row in _language.QWIX:
                import _qwix

                own = _qwix.quantized(model, row, "step")
            else:
                with tempfile.TemporaryDirectory() as scratch:
                    own = jqnn.load(_language.saved(name, model, row, options, Path(scratch)))
            decoder = Decoder(own)
            step = decoder.lower(np.int32([[262]]), decoder.cache(1, options.capacity)).compile()
            size = step.memory_analysis().temp_size_in_bytes
            print(f"| {name} | `{row}` | {size / 1e6:.1f} |", flush=True)


if __name__ == "__main__":
    main()
