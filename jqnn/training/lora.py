"""`prepare_lora`: low-rank adapters on a frozen, quantized base (Hu et al., 2021)."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn._util import PathLike, PyTree, Shapes, suggest, without_steps
from jqnn.core import checks
from jqnn.core.convert import as_real, to_reals
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import member
from jqnn.graph import trees
from jqnn.graph.ir import Node
from jqnn.graph.passes.rules import group_count
from jqnn.model.qmodel import QModel, with_metadata
from jqnn.ops.products.float_io import CHANGES, Parameters, rescaled
from jqnn.ptq.plan import Plan
from jqnn.spec.recipe import Recipe, Rule, as_recipe
from jqnn.training import adapters
from jqnn.training.layers import LayerOp, at_steps, in_float32, product, rounded
from jqnn.training.modes import Modes, modes
from jqnn.training.prepared import Prepared, copied, require_finite
from jqnn.training.ranges import with_ranges
from jqnn.training.simulation import InitialFit, initial_fit
from jqnn.training.tracing.locations import TracedCall
from jqnn.training.tracing.rewrite import without_weights
from jqnn.training.tracing.runner import Observe, Simulator, Steps


def prepare_lora(
    model: Callable[..., Any],
    batches: Iterable[Any],
    recipe: Recipe | PathLike = "nf4",
    *,
    rank: int = 8,
    alpha: float | None = None,
    match: str | Sequence[str] | None = None,
    variables: PyTree = None,
    flags: Mapping[str, tuple[Any, Any]] | None = None,
    seed: int = 0,
    inputs: Callable[[Any], Any] | None = None,
    shapes: Shapes = None,
    constraints: Sequence[str] = (),
) -> "LoRA":
    """Quantize and freeze a model, and add low-rank adapters (LoRA) to train.

    An adapter adds `alpha / rank * (x @ a) @ b` to its layer's result, and `b` starts at 0. The
    uses of one weight share an adapter. A layer that the recipe skips stays float, and can have one
    too. `model` itself does not change, and its mode is set as in `prepare_qat`.

    Args:
        model: A float model, as for `prepare_qat`.
        batches: Typical inputs to calibrate on, as for `quantize_model`.
        recipe: How the base is quantized: a preset's name, the path of a YAML file, a dict or a
            `Recipe`. The default has 4-bit NormalFloat weights, as in QLoRA.
        rank: The inner size of each adapter.
        alpha: Scales the adapters' results. The default is twice the rank.
        match: The layers that get adapters, as one or more patterns like a rule's `match`. The
            default is all but an output head, grouped convolutions and fixed matrices such as a
            Fourier transform.
        variables: The weights of a Linen module, or the first argument of a function.
        flags: The names and values of unusual flags for the model's mode, as in `prepare_qat`.
        seed: The seed for the adapters and for dropout.
        inputs: A function that picks the model's arguments from each batch, such as to drop labels.
        shapes: The symbolic shape of each argument, as in `quantize_model`.
        constraints: Bounds on the sizes that `shapes` names, such as `"t <= 1024"`.

    Returns:
        The initial adapters and the frozen state, with methods to run and convert them.

    Examples:
        >>> import jax, jqnn
        >>> x = jax.random.normal(jax.random.key(0), (16, 64))
        >>> weights = {"proj": jax.random.normal(jax.random.key(1), (64, 8))}
        >>> lora = jqnn.prepare_lora(lambda w, x: x @ w["proj"], [x], rank=2, variables=weights)
        >>> jax.tree.map(lambda x: x.shape, lora.params)
        {'proj': {'a': (64, 2), 'b': (2, 8)}}
        >>> list(lora.convert(lora.params, lora.state).layers)
        ['proj', 'proj/lora_a', 'proj/lora_b']
    """
    recipe, seed = as_recipe(recipe), checks.integer("seed", seed)
    rank, patterns = checks.integer("rank", rank, minimum=1), _patterns(match)
    alpha = 2 * rank if alpha is None else alpha
    if not isinstance(alpha, int | float | np.number) or not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be a positive number, got {alpha!r}")
    found = modes(model, variables, flags)
    initial = initial_fit(found, "adapters", recipe, batches, inputs, shapes, constraints)
    scales = _scales(initial.calibration.plan, patterns, alpha / rank)
    return LoRA(found, initial, scales, rank, seed)


class LoRA(Prepared):
    """A frozen, quantized model with trainable adapters, as `prepare_lora` returns it.

    Its methods are pure functions of `params` and `state`, so the object itself never changes.
    Nothing here holds a float copy of a quantized weight: the backward pass decodes it again.

    Attributes:
        params: The initial adapters: the matrices `"a"` and `"b"` under each layer's name. For a
            scan or for experts, they are stacks.
        state: The initial state. `"base"` holds the quantized layers, `"frozen"` the model's other
            parameters, `"model"` its own state, and `"key"` the random key. `"ranges"` and
            `"shares"` hold any static ranges, which follow the data but are not learned.
    """

    _name = "lora"

    def __init__(
        self,
        model: Modes,
        initial: InitialFit,
        scales: Mapping[str, np.ndarray],
        rank: int,
        seed: int,
    ) -> None:
        plan, sites = initial.calibration.plan, initial.calibration.plan.all_sites.layers
        super().__init__(model, initial, (*plan.sites, *scales))
        self._scales = scales
        # The uses of one weight share an adapter.
        first: dict[Any, str] = {}
        self._owners = {
            name: first.setdefault((sites[name].node.operands[1], own.tobytes()), name)
            for name, own in scales.items()
        }
        self._layers = {name: LayerOp.of(plan, name) for name in plan.sites}
        self._is_frozen: dict[str, bool] = {}
        for name in sites:
            whole = without_steps(name)
            self._is_frozen[whole] = self._is_frozen.get(whole, True) and name in plan.sites
        # Only the shapes and types of the parameters are kept here. Codes replace most of them.
        self._types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), model.params)
        self._names = [f"{at}:{name}" for at, name in enumerate(trees.leaf_names(model.params))]
        original = self._simulation.with_layers(self._simulation.original(plan))
        read = without_weights(original.graph, self._is_frozen).constants
        unread = original.graph.constants - read
        leaves = zip(self._names, jax.tree.leaves(model.params), original.leaves, strict=False)

        key, *keys = jax.random.split(jax.random.key(seed), 1 + len(first))
        pairs = zip(first.values(), keys, strict=True)
        self.params = {name: adapters.initial(sites[name], rank, own) for name, own in pairs}
        self.state = {
            "model": copied(model.state),
            "frozen": copied({name: x for name, x, value in leaves if value not in unread}),
            "base": {name: _base(plan, name, own) for name, own in initial.fitted.items()},
            **self._ranges.state,
            "key": jax.random.key_data(key),
        }

    def convert(
        self, params: PyTree, state: PyTree, *, merge: bool | Mapping[str, Any] = False
    ) -> QModel:
        """Convert the base and trained adapters to a quantized model.

        Args:
            params: The trained adapters.
            state: The state after the last step.
            merge: False keeps each adapter beside its layer, in floats. True adds it to the weight
                and rounds the sum to int8. Settings like a recipe's `weights`, such as
                `{"dtype": "nf4", "block_size": 64}`, choose another format. The base's own format
                is rounded stochastically, or most codes would not change.

        Returns:
            The `QModel`.

        Raises:
            ValueError: If `params` or `state` holds NaN or infinity.
        """
        self._check(params, state)
        require_finite(params, state)
        spec = adapters.merged_spec(merge)
        # No pass reads the values of a weight that codes stand for.
        ones = (np.ones(like.shape, like.dtype) for like in jax.tree.leaves(self._types))
        leaves = [
            state["frozen"].get(name, one) for name, one in zip(self._names, ones, strict=True)
        ]
        held = jax.tree.unflatten(jax.tree.structure(self._types), leaves)
        plan = self._plan_for(held, state["model"], "adapters")
        fitted = {name: _with_own_bias(plan, name, own) for name, own in state["base"].items()}
        fitted = with_ranges(fitted, plan, self._ranges.ends({}, state))
        base, scaled = plan.lowered(_no_codes_pass, fitted), self._adapters(params)
        if spec is None:
            return with_metadata(adapters.beside(base, scaled), self._model.metadata)
        return with_metadata(adapters.merged(base, scaled, spec), self._model.metadata)

    def _check(self, params: PyTree, state: PyTree) -> None:
        super()._check(params, state)
        for name, own in self.params.items():
            wanted, given = (jax.tree.map(np.shape, dict(x)) for x in (own, params[name]))
            if given != wanted:
                raise ValueError(
                    f"params[{name!r}] must have the shapes {wanted}, got {given}. "
                    "Prepare the model with the rank that these adapters were trained with"
                )

    def _adapters(self, params: PyTree) -> dict[str, adapters.Adapter]:
        own = {name: adapters.scaled(each, self._scales[name]) for name, each in params.items()}
        return {name: own[owner] for name, owner in self._owners.items()}

    def _trace(
        self, params: PyTree, state: PyTree, key: Array, data: list[Any], train: bool
    ) -> tuple[TracedCall, list[Any], Simulator]:
        call = self._simulation.trace((self._types, state["model"]), key, data, train)
        graph = without_weights(self._simulation.with_layers(call).graph, self._is_frozen)
        leaves = [state["frozen"].get(name) for name in self._names]
        for name, leaf, value in zip(self._names, leaves, graph.inputs, strict=False):
            if leaf is None and graph.readers.get(value):
                raise ValueError(
                    f"this call reads {name.partition(':')[2]!r} outside its layer, but only its "
                    "codes are kept. Leave that layer float, with skip: true"
                )
        ends, scaled = self._ranges.ends({}, state), self._adapters(params)
        simulator = _Adapted(self._layers, state["base"], ends, self._ranges.qparams(ends), scaled)
        return call._replace(graph=graph), [*leaves, *jax.tree.leaves(state["model"])], simulator


@dataclasses.dataclass(frozen=True)
class _Adapted:
    """A `Simulator` that runs the base's codes, and the adapters beside them."""

    layers: Mapping[str, LayerOp]
    base: Mapping[str, Mapping[str, Any]]
    ends: Mapping[str, Array]  # of each static range
    qparams: Mapping[str, QParams]
    adapters: Mapping[str, adapters.Adapter]

    def table(self, name: str, table: Array | None) -> Array:
        return rescaled(
            to_reals(self.base[name]["weight"]), None, self.base[name].get("input_gain")
        )

    def layer(
        self, name: str, at: Steps, node: Node, inputs: dict[str, Any], observe: Observe
    ) -> Array:
        if name in self.layers:
            y = self._quantized(name, at, node, inputs, observe)
        else:
            y = product(node, inputs)
        if name not in self.adapters:
            return y
        for part, weight in zip(adapters.nodes(node), self.adapters[name], strict=True):
            inputs = inputs | {"weight": weight[at]}
            inputs["input"] = product(part, inputs)
        return y + inputs["input"]

    def _quantized(
        self, name: str, at: Steps, node: Node, inputs: dict[str, Any], observe: Observe
    ) -> Array:
        operation, operands, base = self.layers[name], {}, self.base[name]
        held = inputs | at_steps({key: x for key, x in base.items() if key != "weight"}, at)
        for operand, format in operation.formats.items():
            x = rescaled(inputs[operand], *map(held.get, CHANGES))
            observe(key := f"{name}/{operand}", at, x)
            operands[operand] = rounded(
                x, node, operand, format, at_steps(self.qparams.get(key), at)
            )
            held |= {f"{operand}_range": self.ends[key][at]} if key in self.ends else {}

        def weight() -> Any:
            return functools.reduce(member, at, [base.get("weight")])[0]

        def multiplied(x: Array) -> Array:
            given = {
                "input": x,
                "weight": weight(),
                "bias": held.get("bias"),
                "route": held.get("route"),
            }
            return operation.run(node, given, codes=None)

        if node.op == "dot":
            y = as_real(product(in_float32(node), operands), node.options["dtype"])
        else:  # `checkpoint` keeps a scan from holding a copy of each step's codes
            y = (jax.checkpoint(multiplied, prevent_cse=False) if at else multiplied)(
                operands["input"]
            )
        return (
            operation.exact(node, held | {"weight": weight()}, y) if operation.rounds_inputs else y
        )

    def activation(self, name: str, x: Array) -> Array:
        return _no_codes_pass()


def _no_codes_pass(*_: Any) -> Any:
    raise AssertionError("layers that may get adapters take and give floats")


def _patterns(match: Any) -> list[str] | None:
    patterns = [match] if isinstance(match, str) else match
    is_list = isinstance(patterns, list | tuple) and all(isinstance(p, str) for p in patterns)
    if match is not None and not (is_list and patterns):
        raise TypeError(f"match must be a pattern or a list of patterns, got {match!r}")
    return patterns


def _scales(plan: Plan, patterns: Sequence[str] | None, scale: float) -> dict[str, np.ndarray]:
    """For each layer with an adapter, its factor at each step: 0 where none is asked for."""
    roles, sites = plan.roles, plan.all_sites.layers
    able = {
        use
        for site in sites.values()
        if site.weight is not None and site.weight.size and group_count(site.node) == 1
        for use in site.uses
    }
    chosen = {use for use in able.difference(roles.heads) if not roles.is_fixed(use)}
    if patterns is not None:
        chosen = set()
        for pattern in patterns:
            if not (own := able.intersection(roles.matched(Rule(match=pattern)))):
                is_inner = able.intersection(roles.matched(Rule(match=f"*/{pattern}")))
                raise ValueError(
                    f"match={pattern!r} fits no matrix or ungrouped convolution. "
                    f"{suggest(pattern, [f'*/{pattern}'] if is_inner else sorted(able))}"
                )
            chosen |= own
    if not chosen:
        raise ValueError(
            "the model has no layer that gets an adapter by default: name one in match="
        )
    return {
        name: np.float32([scale * (use in chosen) for use in site.uses]).reshape(site.steps)
        for name, site in sites.items()
        if not chosen.isdisjoint(site.uses)
    }


def _base(plan: Plan, name: str, fitted: Parameters) -> dict[str, Any]:
    """A layer's frozen parameters, without the ranges and the bias that BatchNorm can change."""
    fitted = fitted._replace(input_range=None, other_range=None)
    if name in plan.sites and (own := plan.bias(name)) is not None:
        fitted = fitted._replace(bias=fitted.bias - own.astype(np.float32))
    return {key: x for key, x in fitted._asdict().items() if x is not None}


def _with_own_bias(plan: Plan, name: str, held: Mapping[str, Any]) -> Parameters:
    fitted = Parameters(**held)
    if name in plan.sites and (own := plan.bias(name)) is not None:
        return fitted._replace(bias=fitted.bias + jnp.asarray(own, jnp.float32))
    return fitted
