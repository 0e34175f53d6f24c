"""Static ranges of activations in training: a moving average of extremes, times learned factors."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.calibration.observers import Range
from jqnn.core.qparams import QParams
from jqnn.numerics.exact import as_float
from jqnn.ops.products.float_io import Parameters
from jqnn.ptq.plan import Plan
from jqnn.spec.specs import Spec
from jqnn.training.simulation import InitialFit
from jqnn.training.tracing.quantizers import quantizer_names
from jqnn.training.tracing.runner import Extremes

_SHARE_LIMITS = (2.0**-8, 2.0)


class _Quantizer(NamedTuple):
    """Its arrays are `(*steps, 2)`, for the low and the high end."""

    spec: Spec
    share: np.ndarray  # of a batch's usual extremes, that the observer keeps
    start: np.ndarray
    rate: np.ndarray  # at which it follows the data
    learns: np.ndarray


class Ranges:
    """The static ranges, both of codes between layers and of layers that round their own input."""

    def __init__(self, initial: InitialFit) -> None:
        self._quantizers = dict(_quantizers(initial))
        learned = {n: own for n, own in self._quantizers.items() if own.learns.any()}
        self.clips = {n: jnp.zeros(own.start.shape, jnp.float32) for n, own in learned.items()}
        self.state = {
            "ranges": {name: jnp.asarray(own.start) for name, own in self._quantizers.items()},
            "shares": {name: jnp.asarray(own.share) for name, own in self._quantizers.items()},
        }

    def ends(self, clips: Mapping[str, Array], state: Mapping[str, Any]) -> dict[str, Array]:
        found = {}
        for name, own in self._quantizers.items():
            found[name] = lax.stop_gradient(state["ranges"][name] * state["shares"][name])
            found[name] *= jnp.exp(clips[name] * own.learns) if name in clips else 1
        return found

    def qparams(self, ends: Mapping[str, Array]) -> dict[str, QParams]:
        """The parameters of each range, with gradients for its ends. Those in a scan are stacks."""
        by_spec: dict[Spec, list[str]] = {}
        for name, (spec, *_) in self._quantizers.items():
            by_spec.setdefault(Spec(spec.dtype, spec.bits, spec.symmetric), []).append(name)
        found = {}
        for spec, names in by_spec.items():  # together, they compile much faster
            rows = [ends[name].reshape(-1, 2) for name in names]
            leaves, static = _learned(Range(*jnp.concatenate(rows).T), spec).tree_flatten()
            parts = (jnp.split(x, np.cumsum([len(own) for own in rows])[:-1]) for x in leaves)
            for name, *own in zip(names, *parts, strict=True):
                own = [x.reshape(ends[name].shape[:-1]) for x in own]
                found[name] = QParams.tree_unflatten((static[0], None, None, static[3], 0), own)
        return found

    def unseen(self) -> Extremes:
        shapes = {name: own.start.shape[:-1] for name, own in self._quantizers.items()}
        return {
            name: Range(*(jnp.full(shape, end, jnp.float32) for end in (np.inf, -np.inf)))
            for name, shape in shapes.items()
        }

    def followed(self, averages: Mapping[str, Array], seen: Extremes) -> dict[str, Array]:
        """The moving averages after one more batch. A quantizer that did not run keeps its own."""
        found = {}
        for name, own in self._quantizers.items():
            (low, high), old = seen[name], averages[name]
            new = old + own.rate * (
                jnp.stack([jnp.minimum(low, 0), jnp.maximum(high, 0)], -1) - old
            )
            found[name] = jnp.where((low > high)[..., None], old, new)
        return found


def with_ranges(
    fitted: Mapping[str, Parameters], plan: Plan, ends: Mapping[str, Array]
) -> dict[str, Parameters]:
    """`fitted`, with the trained ranges of the layers that round their own input."""
    found = dict(fitted)
    for name in plan.sites.keys() - plan.layers.keys():
        ranges = {f"{each}_range": ends.get(f"{name}/{each}") for each in ("input", "other")}
        found[name] = found.get(name, Parameters())._replace(**ranges)
    return found


def _quantizers(initial: InitialFit) -> Iterator[tuple[str, _Quantizer]]:
    calibration, plan = initial.calibration, initial.calibration.plan
    for (value, spec), name in quantizer_names(plan).items():
        usual = calibration.range(value, spec.replace(clip=1.0, observer="moving_average"))
        yield name, _quantizer([spec], np.stack(calibration.range(value, spec)), np.stack(usual))
    for name, site in plan.sites.items():
        for operand in ("input", "other"):
            if (wanted := getattr(initial.fitted[name], f"{operand}_range")) is not None:
                usual_ends = [initial.extremes[use, operand] for use in site.uses]
                specs = [plan.specs[use].activations for use in site.uses]
                own = _quantizer(specs, np.asarray(wanted), np.reshape(usual_ends, wanted.shape))
                yield f"{name}/{operand}", own


def _quantizer(specs: Sequence[Spec], wanted: np.ndarray, usual: np.ndarray) -> _Quantizer:
    def each(name: str) -> Any:
        return np.float32([getattr(spec, name) for spec in specs]).reshape(*wanted.shape[:-1], 1)

    wanted, usual = (
        np.clip(x, [-np.inf, 0], [0, np.inf]).astype(np.float32) for x in (wanted, usual)
    )
    agree = np.sign(wanted) * np.sign(usual) > 0
    share = np.clip(np.divide(wanted, usual, np.ones_like(wanted), where=agree), *_SHARE_LIMITS)
    return _Quantizer(specs[0], share, wanted / share, 1 - each("momentum"), each("learn"))


def _learned(covered: Range, spec: Spec) -> QParams:
    """Parameters for the ranges of several tensors, with gradients for their ends."""
    (low, high), symmetric = covered, spec.symmetric or not spec.format.has_zero_point
    plain = lax.stop_gradient(covered).qparams(spec.dtype, symmetric=spec.symmetric, bits=spec.bits)
    span = jnp.maximum(-low, high) if symmetric else high - low
    scale = _with_gradients(plain, span, 0 * low).scale
    return _with_gradients(plain, span, 0 * low if symmetric else -low / scale)


def _with_gradients(qparams: QParams, span: Array, position: Array) -> QParams:
    """The same values, but the scale grows with `span` and the zero point follows `position`.

    Differentiating the exact arithmetic that found them would only cost time.
    """
    (scale, zero_point, bits), static = qparams.tree_flatten()
    fixed_span, fixed_position = lax.stop_gradient((span, position))
    scale *= 1 + (span - fixed_span) / jnp.where(fixed_span > 0, fixed_span, 1)
    return QParams.tree_unflatten(
        static, (scale, as_float(zero_point) + (position - fixed_position), bits)
    )
