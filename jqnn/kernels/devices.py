"""What a kernel can know of sharding while it is traced."""

import math
from typing import Any

import jax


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
