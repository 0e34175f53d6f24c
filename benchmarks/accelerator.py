"""On a GPU or TPU: the tests of the ops, and then jqnn's speed beside bfloat16 JAX.

It needs the `test` extra and JAX's own extra for the device. Its weights are random. With
`--compile-for` it needs no device, and gives each program's temporary memory and kernels instead.
"""

import argparse
import concurrent.futures
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import jqnn
from jqnn import zoo
from jqnn.spec.recipe import as_recipe
from jqnn.testing import compile_for_gpu

ROOT = Path(__file__).resolve().parents[1]
_TESTS = ("oracles", "numerics", "kernels", "core", "ops")
_RECIPES = ("w8", "w4", "nf4", "w8a8-dynamic", "w4a8-dynamic", "fp8")
_WIDTH = 4096
# Rows, and how many layers one call runs. So many weights fit no cache, and hide a call's overhead.
_CHAINS = {1: 48, 16: 48, 512: 12, 4096: 4}
_FLOAT = "bfloat16"


class Work(NamedTuple):
    name: str
    engine: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    count: int = 1  # of the layers by which its time is divided


def _chain(layers: list[Any], x: jax.Array) -> jax.Array:
    for layer in layers:
        x = jax.lax.optimization_barrier(layer(x))
    return x


def _call(model: Any, x: jax.Array) -> jax.Array:
    return model(x)


def _normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)


def _quantized(model: Any, x: jax.Array, recipe: str) -> Any:
    with jax.default_device(cpu := jax.devices("cpu")[0]):  # which compiles small programs sooner
        unchecked = as_recipe(recipe).to_dict() | {"check": False}  # random weights round badly
        qmodel = jqnn.quantize_model(*jax.device_put((model, [x]), cpu), unchecked)
    return jax.device_put(qmodel, jax.devices()[0])


def layers() -> Iterator[Work]:
    layer = nnx.Linear(_WIDTH, _WIDTH, use_bias=False, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    for engine in (_FLOAT, *_RECIPES):
        own = layer if engine == _FLOAT else _quantized(layer, _normal(64, _WIDTH), engine)
        copies = [jax.tree.map(jnp.copy, own) for _ in range(max(_CHAINS.values()))]
        for rows, count in _CHAINS.items():
            arguments = copies[:count], _normal(rows, _WIDTH)
            yield Work(f"{_WIDTH}² layer, {rows} × {_WIDTH}", engine, _chain, arguments, count)


def resnet() -> Iterator[Work]:
    model, x = zoo.ResNet((2, 2, 2, 2), rngs=nnx.Rngs(0)), _normal(32, 224, 224, 3)
    model.eval()
    name, wide = "ResNet-18, batch 32", x.astype(jnp.float32)
    yield Work(name, "w8a8", _call, (_quantized(model, wide[:2], "w8a8"), wide))
    yield Work(name, _FLOAT, _call, (jax.tree.map(lambda w: w.astype(x.dtype), model), x))


def compiled(work: Work) -> Callable[[], Any]:
    leaves, structure = jax.tree.flatten(work.arguments)
    flat = jax.jit(lambda *leaves: work.function(*structure.unflatten(leaves)))
    program = flat.lower(*leaves).compile()
    return lambda: program(*leaves)


def seconds(call: Callable[[], Any], calls: int = 20) -> float:
    jax.block_until_ready(call())
    start = time.perf_counter()
    jax.block_until_ready([call() for _ in range(calls)])
    return (time.perf_counter() - start) / calls


def speed(rounds: int) -> None:
    with concurrent.futures.ThreadPoolExecutor() as pool:
        works = [(work, pool.submit(compiled, work)) for work in (*resnet(), *layers())]
    turns = [[seconds(call.result()) / work.count for work, call in works] for _ in range(rounds)]
    times: dict[str, dict[str, float]] = {}
    for (work, _), own in zip(works, zip(*turns, strict=True), strict=True):
        times.setdefault(work.name, {})[work.engine] = statistics.median(own)
    engines = (*_RECIPES, "w8a8")
    print(f"| Work | {_FLOAT}, µs | {' | '.join(f'`{engine}`' for engine in engines)} |")
    print("|---" * (2 + len(engines)) + "|")
    for name, row in times.items():
        ratios = (f"{row[e] / row[_FLOAT]:.2f}" if e in row else "" for e in engines)
        print(f"| {name} | {1e6 * row[_FLOAT]:.1f} | {' | '.join(ratios)} |")


def programs(description: Path) -> None:
    print("| Work | Engine | Operands | Temporaries, MB | Kernels |\n" + "|---" * 5 + "|")
    for work in (*resnet(), *layers()):
        model, x = work.arguments
        model = model[0] if work.count > 1 else model
        program = compile_for_gpu(description, _call, model, x)
        operands = ", ".join(sorted({dtype for pair in program.operands for dtype in pair}))
        figures = f"{program.temporary_bytes / 1e6:.2f} | {len(program.kernels)}"
        print(f"| {work.name} | {work.engine} | {operands} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("tests", "speed"))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--compile-for", type=Path, metavar="FILE", help="a GPU's description")
    options, failed = parser.parse_args(), False
    if options.compile_for:
        return programs(options.compile_for)
    # Asked in a process of its own, and timed last, since a TPU serves one process at a time.
    probe = "import jax; device = jax.devices()[0]; print(device.platform, device.device_kind)"
    device = subprocess.check_output([sys.executable, "-c", probe], text=True).strip()
    if device.startswith("cpu"):
        sys.exit('JAX finds only a CPU. For an NVIDIA GPU, run: pip install "jax[cuda13]"')
    print(f"On {device}, with JAX {jax.__version__}", flush=True)
    if options.only != "speed":
        tests = [sys.executable, "-m", "pytest", "--quiet", *(f"tests/{name}" for name in _TESTS)]
        failed = subprocess.call(tests, cwd=ROOT) != 0
    if options.only != "tests":
        speed(options.rounds)
    sys.exit(failed)


if __name__ == "__main__":
    main()
