"""For your own tests: assertions built on chex, and a look at what a GPU would run."""

from jqnn.testing.gpus import GpuProgram, compile_for_gpu
from jqnn.testing.programs import assert_runs_on_integers
from jqnn.testing.tensors import assert_equal, assert_valid, assert_within_steps

__all__ = [
    "GpuProgram",
    "assert_equal",
    "assert_runs_on_integers",
    "assert_valid",
    "assert_within_steps",
    "compile_for_gpu",
]
