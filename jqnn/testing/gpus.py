"""Compiling for an NVIDIA GPU that need not be present, and reading the program."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

_SOURCE = "https://github.com/openxla/xla/tree/main/xla/backends/gpu/target_config/specs"
_COMPUTATION = re.compile(r"^(?:ENTRY )?%([\w.-]+) .*\{\n((?: .*\n)*)\}", re.MULTILINE)
_STEP = re.compile(r"^ +(?:ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)$", re.MULTILINE)
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
_LAUNCHES = ("fusion", "custom-call", "copy", "sort")


class Buffer(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class GpuProgram:
    """A program that XLA has compiled for a GPU, as `compile_for_gpu` returns it.

    Types have XLA's names, such as "s8", "bf16" and "f8e4m3fn".

    Attributes:
        kernels: For each kernel, the `dtype` and `shape` of the arrays that it writes. A kernel in
            a loop counts once.
        operands: The two operand types of each matrix product and convolution.
        branches: The number of conditionals. At each of them, the GPU waits for its host.
        temporary_bytes: The memory that the program needs besides its arguments and results.
        text: The whole program, as HLO.
    """

    kernels: tuple[tuple[Buffer, ...], ...]
    operands: tuple[tuple[str, str], ...]
    branches: int
    temporary_bytes: int
    text: str = dataclasses.field(repr=False)


def compile_for_gpu(
    description: str | os.PathLike[str], function: Callable[..., Any], *args: Any
) -> GpuProgram:
    """Compile a function for an NVIDIA GPU, on a machine that need not have one.

    This needs `jax[cuda13]`. Nothing is autotuned, so a real GPU may choose other kernels, and its
    libraries add working memory of their own.

    Args:
        description: The path of a `.txtpb` file that describes the GPU. XLA's repository has such
            files in `xla/backends/gpu/target_config/specs`.
        function: The function to compile.
        *args: Its arguments, as pytrees of arrays or of `jax.ShapeDtypeStruct`. Pass a model as one
            of them, so that its weights do not become constants.

    Returns:
        The program's kernels, operand types and temporary memory.

    Raises:
        FileNotFoundError: If `description` is not a file.
        ValueError: If it does not describe an NVIDIA GPU, or `jax[cuda13]` is missing.
    """
    if not (path := Path(description)).is_file():
        raise FileNotFoundError(f"description={str(path)!r} is not a file. Get one from {_SOURCE}")
    text = path.read_text("utf-8-sig", "replace")
    if "cuda_compute_capability" not in text:  # without it, XLA would end the process
        raise ValueError(f"description={str(path)!r} describes no NVIDIA GPU. See {_SOURCE}")
    try:
        sharding = jax.sharding.SingleDeviceSharding(_device(text))
    except (RuntimeError, NotImplementedError) as error:
        raise ValueError(
            f"XLA cannot compile for description={str(path)!r}. It needs jax[cuda13] installed, "
            f"and a file from {_SOURCE}"
        ) from error
    types = jax.eval_shape(lambda *given: given, *args)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), types
    )
    compiled = jax.jit(function).lower(*shapes).compile({"xla_gpu_autotune_level": 0})
    memory: Any = compiled.memory_analysis()
    return _read(compiled.as_text() or "", memory.temp_size_in_bytes)


@functools.cache
def _device(description: str) -> Any:
    options = {"platform": "cuda", "target_config": description, "topology": "1x1x1"}
    return topologies.get_topology_desc(**options).devices[0]


def _read(text: str, temporary_bytes: int) -> GpuProgram:
    inner = set(re.findall(r" fusion\(.*? calls=%([\w.-]+)", text))
    kernels, operands, branches = [], [], 0
    for name, body in _COMPUTATION.findall(text):
        steps = _STEP.findall(body)
        results = {step: _buffers(types) for step, types, *_ in steps}
        for step, _, op, rest in steps:
            is_library = re.search(r'custom_call_target="__(cublas|cudnn)', rest)
            if op in ("dot", "convolution") or is_library:
                a, b = (results[own][0].dtype for own in re.findall(r"%([\w.-]+)", rest)[:2])
                operands.append((a, b))
            if op in _LAUNCHES and name not in inner:
                kernels.append(results[step])
            branches += op == "conditional"
    return GpuProgram(tuple(kernels), tuple(operands), branches, temporary_bytes, text)


def _buffers(types: str) -> tuple[Buffer, ...]:
    found = _ARRAY.findall(types)
    return tuple(
        Buffer(dtype, tuple(map(int, re.findall(r"\d+", sizes)))) for dtype, sizes in found
    )
