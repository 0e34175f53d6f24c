"""Helpers for code that walks a jaxpr. They hide what differs between JAX releases."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core


def unclosed(closed: Any) -> Any:
    """The plain jaxpr of one that may be closed over constants."""
    return getattr(closed, "jaxpr", closed)


def constants(closed: Any) -> dict[Any, Any]:
    """The constants that a jaxpr is closed over, by their variables."""
    return dict(zip(unclosed(closed).constvars, getattr(closed, "consts", ()), strict=True))


def variables(atoms: Iterable[Any]) -> list[Any]:
    """The operands that are not literals, each once."""
    return list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, core.Literal)))


def run_alone(jaxpr: Any, eqn: Any, *operands: Any) -> list[Any]:
    """Let JAX run one equation of `jaxpr`."""
    pairs = zip(eqn.invars, operands, strict=True)
    given = {var: x for var, x in pairs if not isinstance(var, core.Literal)}
    alone = jaxpr.replace(constvars=[], invars=[*given], outvars=eqn.outvars, eqns=[eqn])
    return jax.core.eval_jaxpr(alone, [], *given.values())


def scan_counts(eqn: Any) -> tuple[int, int]:
    """How many operands of a scan stay fixed, and how many are carried.

    JAX releases count them differently, so this tells the stacked ones by their ranks.
    """
    body = eqn.params["jaxpr"].jaxpr
    unstacked, carried = (
        sum(var.aval.ndim == own.aval.ndim for var, own in zip(*both, strict=True))
        for both in ((eqn.invars, body.invars), (eqn.outvars, body.outvars))
    )
    return unstacked - carried, carried


def while_operands(eqn: Any, operands: Sequence[Any]) -> tuple[Sequence[Any], ...]:
    """Split a while loop's operands into those of its test, those of its body, and its state."""
    first = eqn.params["cond_nconsts"]
    end = first + eqn.params["body_nconsts"]
    return operands[:first], operands[first:end], operands[end:]


def by_platform(eqn: Any, branches: Iterable[Any]) -> dict[str, Any]:
    """The branches of a `lax.platform_dependent`, by the keywords that it takes."""
    pairs = zip(eqn.params["branches_platforms"], branches, strict=True)
    return {name: branch for names, branch in pairs for name in names or ["default"]}


def remat_keywords(params: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `jax.checkpoint`. A `prevent_cse` for each operand becomes one for all."""
    return {"policy": params["policy"], "prevent_cse": bool(np.any(params["prevent_cse"]))}
