"""A Darknet-style network with 4-bit weights and activations, before and after QAT.

Every layer has 4 bits, the first and the last too. 6,000 digits train, and the rest are scored.
"""

import argparse
import functools
from pathlib import Path

import _darknet
import numpy as np

import jqnn

CODES = {"bits": 4, "observer": "mse"}
RECIPE = {"default": {"weights": CODES, "activations": CODES}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("digits", type=Path, help="a .npz file with the MNIST test digits x and y")
    train, (x, y) = _darknet.digits(parser.parse_args().digits)
    model, batches = _darknet.trained(train), np.split(train[0][:1000], 1000 // _darknet.BATCH)

    qat = jqnn.prepare_qat(model, batches, RECIPE)
    apply = functools.partial(qat.apply, train=True)
    params, state = _darknet.fit(apply, qat.params, qat.state, train, epochs=5, rate=2e-3)
    choices = {
        "float": model(x),
        "4 bits, calibrated only": jqnn.quantize_model(model, batches, RECIPE)(x),
        "4 bits after QAT, simulated": qat.apply(params, state, x)[0],
        "4 bits after QAT, on integers": qat.convert(params, state)(x),
    }
    choices = {name: np.argmax(logits, 1) for name, logits in choices.items()}
    print("| Model | Accuracy |\n|---|---|")
    for name, chosen in choices.items():
        print(f"| {name} | {np.mean(chosen == y):.2%} |")
    simulated, converted = list(choices.values())[-2:]
    print(f"\nThe last two agree on {np.mean(simulated == converted):.2%} of {len(y):,} digits.")


if __name__ == "__main__":
    main()
