"""Seeded convolutions and matmuls of every kind: jqnn's time over float32's, on one pinned core.

Each goes from codes to codes, with its weights as arguments. Shapes that float32 runs in under
50 µs are drawn again.
"""

import argparse
import collections
import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import _timing
import numpy as np

KINDS = ("matmul", "2-D", "1-D", "3-D", "transposed", "grouped", "depthwise", "channels first")
_MOST_PRODUCTS, _SHORTEST_MS = 3e8, 0.05


def drawn(kind: str, random: np.random.Generator) -> dict[str, Any]:
    def between(low: int, high: int) -> int:
        return round(math.exp(random.uniform(math.log(low), math.log(high))))

    def channels(high: int) -> int:
        count = between(3, high)
        return count if random.random() < 0.4 else -(-count // 16) * 16

    dtype = str(random.choice(["int8", "uint8"]))
    if kind == "matmul":
        depth = channels(4096)
        return {"x": (between(1, 1024), depth), "w": (depth, channels(4096)), "dtype": dtype}
    rank, groups = {"1-D": 1, "3-D": 3}.get(kind, 2), 1
    inputs, outputs = channels(256), channels(256)
    if kind == "grouped":
        groups = int(random.choice([2, 3, 4, 8, 32]))
        inputs, outputs = (groups * max(2, count // groups) for count in (inputs, outputs))
    elif kind == "depthwise":
        groups = outputs = inputs
    space = (between(*[(64, 4096), (7, 112), (6, 24)][rank - 1]),) * rank
    size = int(random.choice([2, 3, 4] if kind == "transposed" else [1, 3, 3, 3, 5, 7][: 7 - rank]))
    return {
        "x": (between(1, 8), *space, inputs),
        "w": (*(size,) * rank, inputs // groups, outputs),
        "dtype": dtype,
        "stride": 2 if kind == "transposed" else int(random.choice([1, 1, 2])),
        "groups": groups,
    }


def calls(kind: str, case: dict[str, Any]) -> dict[str, Callable[[], object]]:
    import jax
    from jax import lax

    import jqnn

    random, rank, is_first = np.random.default_rng(0), len(case["x"]) - 2, kind == "channels first"
    x, w, bias = (
        random.standard_normal(s, np.float32) for s in (case["x"], case["w"], case["w"][-1:])
    )
    strides, layout = (case.get("stride", 1),) * rank, "DHW"[3 - rank :]
    numbers = (f"N{layout}C", f"{layout}IO", f"N{layout}C")
    if is_first:
        x, w, numbers = x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), ("NCHW", "OIHW", "NCHW")
    geometry = {"strides": strides, "padding": "SAME"}
    if kind == "matmul":
        plain, op = jax.numpy.matmul, jqnn.ops.linear
    elif kind == "transposed":
        plain = functools.partial(lax.conv_transpose, **geometry)
        op = functools.partial(jqnn.ops.conv_transpose, **geometry)
    else:
        plain = functools.partial(
            lax.conv_general_dilated,
            window_strides=strides,
            padding="SAME",
            dimension_numbers=numbers,
            feature_group_count=case["groups"],
        )
        op = functools.partial(
            jqnn.ops.conv, **geometry, groups=case["groups"], channels_first=is_first
        )

    def codes(reals: np.ndarray, qparams: jqnn.QParams) -> jqnn.QTensor:
        return jqnn.QTensor(random.integers(0, 127, reals.shape).astype(qparams.dtype), qparams)

    own = jqnn.QParams(0.03, 5, case["dtype"])
    scales = jqnn.QParams(np.full(len(bias), 1e-3, np.float32), axis=0 if is_first else w.ndim - 1)
    floats = (x, w, bias[:, None, None] if is_first else bias)
    integers = (codes(x, own), codes(w, scales), bias, own)

    def timed(function: Callable[..., Any], operands: Any) -> Callable[[], object]:
        leaves, structure = jax.tree.flatten(jax.device_put(operands))
        flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*structure.unflatten(leaves)))[0])
        return lambda: flat(*leaves).block_until_ready()

    return {
        "float": timed(lambda x, w, bias: plain(x, w) + bias, floats),
        "jqnn": timed(lambda x, w, bias, out: op(x, w, bias, out_qparams=out), integers),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    options = parser.parse_args()
    _timing.pin(1)
    ratios = collections.defaultdict(list)
    for index in range(options.count):
        random, ms = np.random.default_rng([options.seed, index]), {"float": 0.0}
        if (kind := KINDS[index % len(KINDS)]) not in options.kinds:
            continue
        while ms["float"] < _SHORTEST_MS:
            case = drawn(kind, random)
            if 1e5 < math.prod(case["x"][:-1]) * math.prod(case["w"]) < _MOST_PRODUCTS:
                ms = _timing.median_ms(calls(kind, case), 7)
        ratios[kind].append(ratio := ms["jqnn"] / ms["float"])
        print(f"{ratio:.2f} of {ms['float']:.3f} ms: {kind}, {case}", flush=True)
    ratios["all"] = [ratio for own in ratios.values() for ratio in own]
    print(f"\n{_timing.processor()}\n")
    print("| Kind | Shapes | Geometric mean | Worst | Above 1.5 |\n|---|---|---|---|---|")
    for kind, own in ratios.items():
        figures = f"{statistics.geometric_mean(own):.2f} | {max(own):.2f}"
        print(f"| {kind} | {len(own)} | {figures} | {sum(ratio > 1.5 for ratio in own)} |")


if __name__ == "__main__":
    main()
