"""Choosing an implementation by platform, at the time when a program is lowered.

`otherwise` is correct on any platform. A traced graph holds that one, so a saved model does not
depend on the machine that made it.
"""

from collections.abc import Callable
from typing import Any

from jax import lax

PORTABLE = "jqnn"  # a made-up platform, by which the graph's reader recognizes these choices


def if_accelerator(form: Callable[..., Any], otherwise: Callable[..., Any], *operands: Any) -> Any:
    """`form(*operands)` on a GPU or TPU."""
    forms = dict.fromkeys(("cuda", "rocm", "tpu", PORTABLE), form)
    return lax.platform_dependent(*operands, default=otherwise, **forms)


def if_cpu(form: Callable[..., Any], otherwise: Callable[..., Any], *operands: Any) -> Any:
    """`form(*operands)` on a CPU."""
    forms = dict.fromkeys(("cpu", PORTABLE), form)
    return lax.platform_dependent(*operands, default=otherwise, **forms)
