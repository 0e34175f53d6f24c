"""Applying a recipe's rules to the layers of a model, and writing rules for given settings."""

import dataclasses
import glob
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from jqnn._util import suggest, without_steps
from jqnn.core.formats import format_of
from jqnn.spec.methods import plain
from jqnn.spec.recipe import Recipe, Rule, Settings
from jqnn.spec.specs import LayerSpec, Spec

S = TypeVar("S", Spec, LayerSpec)
Specs = dict[str, LayerSpec]


class Roles(NamedTuple):
    """The names in a model that rules can match. A layer in a scan has one for each step."""

    layers: Sequence[str]  # in the order in which they run
    embeddings: Sequence[str] = ()
    heads: Sequence[str] = ()  # the layers that score each entry of an embedding table
    products: Sequence[str] = ()  # of two activations
    is_fixed: Callable[[str], bool] = lambda name: False  # whether its matrix is no parameter

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys((*self.layers, *self.embeddings, *self.products)))

    @property
    def special(self) -> dict[str, Sequence[str]]:
        def like(ends: Sequence[str]) -> list[str]:
            return [n for n in self.layers if without_steps(n) in map(without_steps, ends)]

        ends = {":first": like(self.layers[:1]), ":last": like(self.layers[-1:])}
        return ends | {
            ":head": self.heads,
            ":embeddings": self.embeddings,
            ":products": self.products,
        }

    def matched(self, rule: Rule) -> Sequence[str]:
        if rule.match.startswith(":") and rule.match in self.special:
            return self.special[rule.match]
        return list(filter(rule.matches, self.names))


def layer_specs(recipe: Recipe, roles: Roles, is_whole: bool = True) -> Specs:
    """Resolve each layer's settings. If the model `is_whole`, every rule must match a layer."""
    *_, (_, _, specs) = sections(recipe, roles, is_whole)
    if recipe.target == "litert":  # LiteRT's 16-bit codes have no zero point
        wide = {n: s for n, s in specs.items() if s.activations.dtype == "int16"}
        specs = specs | {n: changed(s, {"activations.symmetric": True}) for n, s in wide.items()}
    return specs


def sections(
    recipe: Recipe, roles: Roles, is_whole: bool = True
) -> Iterator[tuple[Settings, Sequence[str], Specs]]:
    """Yield the default and each rule, with its layers and all the settings after it."""
    specs = dict.fromkeys(roles.names, _merged(LayerSpec(), recipe.default))
    if (weights := _merged(LayerSpec(), recipe.default).weights).bits < 8:
        wide = weights.replace(dtype="int8", bits=8)
        fixed = filter(roles.is_fixed, roles.layers)
        specs |= {name: dataclasses.replace(specs[name], weights=wide) for name in fixed}
    yield recipe.default, list(specs), specs
    for index, rule in enumerate(recipe.rules):
        matched = roles.matched(rule)
        if is_whole and not matched and rule.match not in roles.special:
            hint = suggest(rule.match, specs) or "The model has no layers."
            raise ValueError(f"recipe rules[{index}]: match={rule.match!r} fits no layer. {hint}")
        specs = specs | {name: _merged(specs[name], rule) for name in matched}
        yield rule, matched, specs


def explicit_keys(recipe: Recipe, roles: Roles) -> dict[str, set[str]]:
    """For each layer, the keys that the recipe spells out."""
    found: dict[str, set[str]] = {name: set() for name in roles.names}
    for section, names, _ in sections(recipe, roles, is_whole=False):
        for name in names:
            found[name].update(dotted(section))
    return found


def dotted(settings: Settings | LayerSpec) -> dict[str, Any]:
    """Flatten the settings that are given, as in `{"weights.bits": 4}`."""
    found: dict[str, Any] = {}
    for name, value in plain(settings).items():
        if isinstance(value, dict):
            found |= {f"{name}.{key}": inner for key, inner in value.items()}
        elif name != "match":
            found[name] = value
    return found


def undotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The reverse of `dotted`."""
    found: dict[str, Any] = {}
    for key, value in settings.items():
        part, _, name = key.rpartition(".")
        (found.setdefault(part, {}) if part else found)[name] = value
    return found


def changed(spec: LayerSpec, settings: Mapping[str, Any]) -> LayerSpec:
    """`spec` after a rule with these dotted settings."""
    return _merged(spec, msgspec.convert(undotted(settings), Settings))


def with_layers(recipe: Recipe, roles: Roles, changes: Mapping[str, Any]) -> Recipe:
    """Add rules to `recipe` that apply `changes` to the layers that they name, and to no others."""
    content, current = recipe.to_dict(), layer_specs(recipe, roles, is_whole=False)
    given = {name: changes.get(name, changes.get(without_steps(name), {})) for name in current}
    wanted = {n: _merged(spec, msgspec.convert(given[n], Settings)) for n, spec in current.items()}
    # A name also matches the layers and steps within it, whose own rules come later.
    for name in sorted({*current, *changes}):
        own = name if name in current else next(n for n in current if without_steps(n) == name)
        if change := _difference(current[own], wanted[own]):
            content["rules"].append({"match": glob.escape(name), **change})
            rule = msgspec.convert(content["rules"][-1], Rule)
            current |= {other: _merged(current[other], rule) for other in roles.matched(rule)}
    return Recipe.from_dict(content)


def with_default(recipe: Recipe, change: Settings) -> Recipe:
    """`recipe`, with its default changed as a rule would change it."""
    old, given = _merged(LayerSpec(), recipe.default), plain(change)
    given.pop("match", None)
    content = overlaid(plain(recipe.default), given)
    content = overlaid(content, _difference(old, _merged(old, change)))
    return msgspec.structs.replace(recipe, default=msgspec.convert(content, Settings))


def overlaid(base: Mapping[str, Any], change: Mapping[str, Any]) -> dict[str, Any]:
    """Merge nested dicts of settings, with `change` taking precedence."""
    inner = {k: overlaid(base.get(k, {}), v) for k, v in change.items() if isinstance(v, Mapping)}
    return {**base, **change, **inner}


def _difference(old: S, new: S) -> dict[str, Any]:
    """Find the settings that turn `old` into `new`, spelling out any that they imply."""
    changed = {key: value for key, value in vars(new).items() if value != getattr(old, key)}
    for key, implied in (("dtype", "bits"), ("block_size", "granularity")):
        changed |= {implied: getattr(new, implied)} if key in changed else {}
    if "dtype" in changed and isinstance(new, Spec) and new.format.is_coarse:
        changed["observer"] = new.observer
    inner = {k: _difference(getattr(old, k), v) for k, v in changed.items() if isinstance(v, Spec)}
    return changed | inner


def _merged(base: S, change: msgspec.Struct) -> S:
    changed: dict[str, Any] = {}
    for name, old in vars(base).items():
        if (new := getattr(change, name, msgspec.UNSET)) is not msgspec.UNSET:
            changed[name] = _merged(old, new) if isinstance(old, Spec) else new
    if isinstance(base, Spec):
        changed = _implied(base, changed, is_input := hasattr(change, "mode")) | changed
        spec = dataclasses.replace(base, **changed)
        if spec.format.block and is_input and spec.mode == "static":
            raise ValueError(
                f"activations.mode='static' does not fit {spec.dtype}, whose blocks are scaled as "
                "the model runs"
            )
    return dataclasses.replace(base, **changed)


def _implied(base: Spec, changed: Mapping[str, Any], is_input: bool) -> dict[str, Any]:
    """Find the other settings that have to change for the `changed` ones to have an effect."""
    implied: dict[str, Any] = {"granularity": "block"} if "block_size" in changed else {}
    old, new = base.format, format_of(changed.get("dtype", base.dtype))
    if new.bits != old.bits or not new.is_integer:
        implied["bits"] = new.bits
    elif old.is_integer and (bits := changed.get("bits", 0)) > old.bits:
        implied["dtype"] = f"{'u' * base.dtype.startswith('u')}int{8 if bits <= 8 else 16}"
    if "dtype" in changed and new.block:
        implied |= {"mode": "dynamic"} if is_input and base.mode == "static" else {}
        implied |= {} if is_input else {"scale_dtype": "float32"}
    is_observed = changed.get("mode", base.mode) == "static"
    if "dtype" in changed and new.is_coarse and is_observed and base.observer == "minmax":
        implied["observer"] = "mse"
    return implied
