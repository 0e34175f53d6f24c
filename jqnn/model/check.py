"""What `quantize_model` measured of a model, and what it repaired."""

import dataclasses

from jqnn.spec.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Repair:
    """A change that the recipe did not ask for by name."""

    layer: str
    remedy: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Check:
    recipe: Recipe  # gives this model from the same batches, with no search
    sqnr_db: float | None = None  # None if nothing was measured
    checked_examples: int = 0
    is_held_out: bool = False
    repairs: tuple[Repair, ...] = ()
