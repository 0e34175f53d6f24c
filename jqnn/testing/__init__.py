"""Helpers for testing your own quantized code.

`assert_equal`, `assert_within_steps` and `assert_valid` check quantized tensors, or pytrees of
them. `assert_runs_on_integers` checks that a function really computes on integers.
`compile_for_gpu` shows what an NVIDIA GPU would run, on a machine that has none.
"""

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
