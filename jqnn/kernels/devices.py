"""What a kernel can know, while it is traced, of where it will run."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax import lax

PREPACKED = "prepacked"  # a made-up platform, whose branch `graph/jaxpr/prepacking.py` selects


def if_prepacked(form: Callable[..., Any], otherwise: Callable[..., Any], *operands: Any) -> Any:
    """Run `form` in a model that caches what it derives from its weights, and else `otherwise`.

    `form` may transform the weight at any cost, and must use it as the right operand of its
    products.
    """
    return lax.platform_dependent(*operands, default=otherwise, **{PREPACKED: form})


@functools.cache
def lacks_int8_dots() -> bool:
    """Whether this is known to be an x86 CPU with neither VNNI nor AMX. Only Linux tells."""
    info = Path("/proc/cpuinfo")
    flags = info.read_text().split() if info.exists() else []
    return "avx2" in flags and not any(flag.endswith("vnni") for flag in flags)


def device_count(*operands: Any) -> int:
    """How many devices the operands may be split over."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(operands)]
    return max(
        math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)
        for mesh in {jax.sharding.get_abstract_mesh(), *meshes}
    )


def stripe_count(size: int, devices: int) -> int:
    """Equal stripes of an axis that each lie on one device, however the axis is split."""
    return math.gcd(size, devices)
