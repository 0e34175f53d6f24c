"""The remedies, their prices, and the cheapest mix of them that is expected to be accurate."""

import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jqnn._text import percent
from jqnn._util import digest
from jqnn.model.check import Repair
from jqnn.model.qmodel import QModel
from jqnn.ptq.plan import Plan
from jqnn.ptq.repair.costs import Costs
from jqnn.spec.effects import STATIC_KEYS
from jqnn.spec.recipe import Recipe
from jqnn.spec.rules import changed, explicit_keys, undotted, with_layers

GOOD_DB, AIM_DB = 30, 33  # the aim leaves room for the error of the estimates
_AHEAD_DB, _URGENCY = 2, 4
_NEGLIGIBLE_DB = 9  # the layers that are not examined stay this far above the aim, together
# Wide or float weights may bring a model to this share of float's bytes, and take this share of the
# multiply-adds out of integers. Below so many bytes neither matters.
_MOST_BYTES, _MOST_FLOAT_WORK, _SMALL = 0.29, 0.08, 250_000


class Remedy(NamedTuple):
    text: str
    price: float  # about how much slower it makes a layer
    settings: Mapping[str, Any]

    def plus(self, other: "Remedy") -> "Remedy":
        text = ", ".join(filter(None, (self.text, other.text)))
        return Remedy(text, self.price + other.price, {**self.settings, **other.settings})


_NOTHING, _FLOAT = Remedy("", 0, {}), Remedy("float", 30, {"skip": True})
_CHANNEL = Remedy("a range for each channel", 1, {"rescale": "channel"})
_TOKEN = Remedy("a range for each token", 1.5, {"activations.mode": "dynamic"})
_SMOOTH = Remedy("smoothed", 0.5, {"rescale": "smooth"})
_WIDE = Remedy("16-bit inputs", 6, {"activations.mode": "dynamic", "activations.dtype": "int16"})
_FOR_INPUTS = (
    _NOTHING,
    _CHANNEL.plus(Remedy("", 0, {"activations.clip": 1.25})),
    *(a.plus(b) for a in (_TOKEN, _WIDE) for b in (_NOTHING, _SMOOTH, _CHANNEL)),
)
_FOR_WEIGHTS = (
    _NOTHING,
    Remedy("error-compensating rounding", 2, {"weights.rounding": "gptq"}),
    Remedy("16-bit weights", 10, {"weights.dtype": "int16"}),
)
# LiteRT passes codes from layer to layer. Its 16-bit kernels are many times slower than its others,
# so they are only for a model that would stay below this.
_ENOUGH_IN_LITERT_DB = 17
_IN_LITERT = (
    (
        _NOTHING,
        Remedy("16-bit activations", 30, {"activations.dtype": "int16", "activations.clip": 2.0}),
    ),
    _FOR_WEIGHTS[:2],
)


class _Group(NamedTuple):
    """Layers that get the same remedy, since they share a name or a weight."""

    names: list[str]
    remedies: list[Remedy]
    costs: np.ndarray  # for each remedy, the noise of the activations and that of the weights
    share: float  # of the multiply-adds
    size: int  # of the weight

    def are(self, test: Callable[[Remedy], bool]) -> np.ndarray:
        return np.array(list(map(test, self.remedies)))


class Choice(NamedTuple):
    remedies: tuple[int, ...]  # an index for each group of layers
    noise: float

    @property
    def db(self) -> float:
        return -10 * math.log10(max(self.noise, 1e-30))


class Remedies:
    """What each remedy would do for each layer of a model, or of all its entry points."""

    def __init__(
        self,
        plans: Sequence[Plan],
        costs: Sequence[Costs],
        qmodels: Sequence[QModel],
        aim_db: float | None,
    ) -> None:
        """Estimate the costs. If `aim_db` is None, only those of the layers as they are."""
        self._plans, self._costs, self._aim_db = plans, costs, aim_db or -math.inf
        self._explicit = [explicit_keys(plan.recipe, plan.roles) for plan in plans]
        layers = (layer for qmodel in qmodels for layer in qmodel.summary().layers)
        self._work = {layer.name: layer.multiply_adds for layer in layers}
        groups, negligible = _tied_layers(plans), 10 ** (-(self._aim_db + _NEGLIGIBLE_DB) / 10)
        self._groups = [self._group(own, negligible / len(groups)) for own in groups]
        held = (x.nbytes for x in plans[0].traced.values.constants.values())
        self._spare_bytes = _MOST_BYTES * sum(held) - qmodels[0].nbytes
        self.unchanged = self._choice([0] * len(self._groups))

    def choose(
        self, overestimate_db: float, offset_db: float, db_per_price: float, has_limits: bool
    ) -> Choice:
        """Pick the best mix of remedies, taking the estimates to be `overestimate_db` too high.

        Slowing all the layers by a price of 1 has to gain `db_per_price` decibels. Gains past the
        aim count for nothing. They count twice while even the plain SQNR, which is `offset_db`
        higher, is not good, and far more until the mix clearly beats dynamic quantization.
        """
        allowed: Container[int] = self._affordable() if has_limits else range(len(self._groups))
        is_large = _is_large
        if self._plans[0].for_litert:
            quick = [group.costs.sum(1)[~group.are(_is_wide)].min() for group in self._groups]
            is_enough = (
                has_limits and Choice((), sum(quick)).db - overestimate_db >= _ENOUGH_IN_LITERT_DB
            )
            allowed, is_large = () if is_enough else range(len(self._groups)), _is_wide
        costs = [group.costs.sum(1) for group in self._groups]
        prices = []
        for index, group in enumerate(self._groups):
            weight = (group.share + 1 / len(costs)) / 2
            own = (
                r.price if index in allowed or not is_large(r) else np.inf for r in group.remedies
            )
            prices.append(weight * np.array(list(own)))

        plain = self._choice(list(map(_for_each_token, self._groups)))
        floor = min(plain.db + _AHEAD_DB, self._aim_db - (AIM_DB - GOOD_DB))

        def merit(choice: Choice) -> float:
            price = sum(own[at] for own, at in zip(prices, choice.remedies, strict=True))
            figures = choice.db - overestimate_db + np.array([0, offset_db])
            gain = np.minimum(figures, [self._aim_db, GOOD_DB]).sum()
            return gain + _URGENCY * min(choice.db, floor) - db_per_price * price

        rates = max(self.unchanged.noise, 1e-30) * 2.0 ** np.arange(10, -80, -0.25)[:, None]
        picks = [(a + rates * b).argmin(1) for a, b in zip(costs, prices, strict=True)]
        mixes = dict.fromkeys(zip(*(own.tolist() for own in picks), strict=True))
        return max((self.unchanged, *map(self._choice, mixes)), key=merit)

    def recipe(self, choice: Choice) -> Recipe:
        recipe = self._plans[0].recipe
        settings = {
            name: undotted(group.remedies[at].settings)
            for group, at in zip(self._groups, choice.remedies, strict=True)
            for name in group.names
        }
        for plan in self._plans:
            own = {name: settings[name] for name in _weights(plan) if name in settings}
            recipe = with_layers(recipe, plan.roles, own)
        return recipe

    def repairs(self, choice: Choice) -> Iterator[Repair]:
        for group, at in zip(self._groups, choice.remedies, strict=True):
            for name in group.names if at else ():
                yield Repair(name, group.remedies[at].text, self._reason(group))

    def worst(self, choice: Choice, count: int) -> list[str]:
        """The layers that cost the most, each with its share of the noise."""
        pairs = list(zip(self._groups, choice.remedies, strict=True))
        pairs.sort(key=lambda pair: -pair[0].costs[pair[1]].sum())
        shares = (
            (group, group.costs[at].sum() / (choice.noise or 1)) for group, at in pairs[:count]
        )
        return [f"{group.names[0]!r} ({share:.0%})" for group, share in shares if share >= 0.01]

    def _reason(self, group: _Group) -> str:
        inputs, weights = group.costs[0]  # without a remedy
        part = "activations" if inputs >= weights else "weights"
        alone = Choice((), inputs + weights).db
        share = percent((inputs + weights) / (self.unchanged.noise or 1))
        return f"{share} of the noise ({alone:.0f} dB by itself), mostly from its {part}"

    def _choice(self, picks: Sequence[int]) -> Choice:
        pairs = zip(self._groups, picks, strict=True)
        return Choice(tuple(picks), float(sum(group.costs[at].sum() for group, at in pairs)))

    def _affordable(self) -> set[int]:
        """Find the groups that may have 16-bit or float weights: those that gain most per byte."""

        def gain(index: int) -> float:
            group = self._groups[index]
            return group.costs.sum(1)[~group.are(_is_large)].min() / group.size

        found, nbytes, work = set[int](), 0, 0.0
        for index in sorted(range(len(self._groups)), key=gain, reverse=True):
            more = nbytes + 3 * self._groups[index].size, work + self._groups[index].share
            is_small = self._spare_bytes < 0 and more[0] <= _SMALL > 3 * self._size
            if is_small or (more[0] <= self._spare_bytes and more[1] <= _MOST_FLOAT_WORK):
                found.add(index)
                nbytes, work = more
        return found

    @property
    def _size(self) -> int:
        return sum(group.size for group in self._groups)

    def _group(self, members: Sequence[tuple[int, str]], negligible: float) -> _Group:
        layers = [(at, name) for at, name in members if name in self._plans[at].sites]
        uses = [(at, use) for at, name in layers for use in self._plans[at].sites[name].uses]
        uses = uses or list(members)
        kept = set[str]().union(*(self._explicit[at][use] for at, use in uses))
        is_table = any(name in self._plans[at].all_sites.tables for at, name in members)

        def costs(remedies: Sequence[Remedy]) -> np.ndarray:
            def of(at: int, use: str) -> list[tuple[float, float]]:
                specs = (changed(self._plans[at].specs[use], each.settings) for each in remedies)
                return [self._costs[at].of(use, spec) for spec in specs]

            with np.errstate(all="ignore"):
                total = np.sum(list(itertools.starmap(of, uses)), 0)
            return np.nan_to_num(total, nan=1e30, posinf=1e30)

        remedies, ops = [_NOTHING], {self._plans[at].sites[name].node.op for at, name in layers}
        if costs(remedies).sum() > negligible:
            remedies = list(_remedies(kept, is_table, ops, self._plans[0].for_litert))
        work = sum(self._work.get(name, 0) for name in {name for _, name in layers})
        return _Group(
            list(dict.fromkeys(name for _, name in layers or members)),
            remedies,
            costs(remedies),
            work / max(sum(self._work.values()), 1),
            _weights(self._plans[members[0][0]])[members[0][1]].size,
        )


def _remedies(kept: set[str], is_table: bool, ops: set[str], for_litert: bool) -> Iterator[Remedy]:
    """Yield the remedies that leave the `kept` settings alone, from the cheapest."""
    for side in ("weights", "activations"):
        if kept & {f"{side}.bits", f"{side}.dtype"}:
            kept = kept | {f"{side}.bits", f"{side}.dtype"}
    for_inputs, for_weights = _IN_LITERT if for_litert else (_FOR_INPUTS, _FOR_WEIGHTS)
    for inputs, weights in itertools.product(for_inputs if ops else [_NOTHING], for_weights):
        settings = (remedy := inputs.plus(weights)).settings
        # These would suit a table's product, but spoil the rows that are looked up.
        spoils = is_table and ("weights.rounding" in settings or "channel" in settings.values())
        # A dynamic range would leave a static one's settings unread.
        unread = "activations.mode" in settings and kept.intersection(STATIC_KEYS)
        is_for_tokens = "conv" in ops and "smooth" in settings.values()
        if not (spoils or unread or is_for_tokens or kept & settings.keys()):
            yield remedy
    if not (kept or for_litert):
        yield _FLOAT


def _for_each_token(group: _Group) -> int:
    """The remedy that is nearest to the preset `w8a8-dynamic`."""
    found = (group.remedies.index(r) for r in (_TOKEN.plus(_SMOOTH), _TOKEN) if r in group.remedies)
    return next(found, 0)


def _is_large(remedy: Remedy) -> bool:
    return "skip" in remedy.settings or "weights.dtype" in remedy.settings


def _is_wide(remedy: Remedy) -> bool:
    return "activations.dtype" in remedy.settings


def _weights(plan: Plan) -> dict[str, np.ndarray]:
    tables = {name: table.lookups[0].weight.T for name, table in plan.tables.items()}
    return tables | {n: site.weight for n, site in plan.sites.items() if site.weight is not None}


def _tied_layers(plans: Sequence[Plan]) -> list[list[tuple[int, str]]]:
    """Group the layers and tables of all plans that share a name or a weight."""
    groups: list[tuple[set[Any], list[tuple[int, str]]]] = []
    for at, plan in enumerate(plans):
        for name, weight in _weights(plan).items():
            keys, members = {name, digest(weight)}, [(at, name)]
            for other in [group for group in groups if group[0] & keys]:
                groups.remove(other)
                keys, members = other[0] | keys, other[1] + members
            groups.append((keys, members))
    return [members for _, members in groups]
