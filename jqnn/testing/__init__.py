"""Assertions for your own tests, built on chex. Each raises `AssertionError`."""

from jqnn.testing.programs import assert_runs_on_integers
from jqnn.testing.tensors import assert_equal, assert_valid, assert_within_steps

__all__ = ["assert_equal", "assert_runs_on_integers", "assert_valid", "assert_within_steps"]
