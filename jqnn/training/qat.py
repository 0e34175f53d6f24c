"""`prepare_qat`, and the pure functions that it gives."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn._layers.tensor import simulated
from jqnn._util import PathLike, PyTree, Shapes
from jqnn.calibration.observers import MinMax, Range
from jqnn.calibration.weights import chosen, observed_clip
from jqnn.core import checks
from jqnn.core.convert import quantize
from jqnn.core.qparams import QParams
from jqnn.frontend.shapes import Tracer
from jqnn.frontend.trace import retrace
from jqnn.graph import jaxpr, trees
from jqnn.graph.builder import Values, on_device
from jqnn.graph.ir import Node
from jqnn.graph.run import Runner
from jqnn.model.qmodel import QModel
from jqnn.ops.products.float_io import Parameters
from jqnn.ptq.calibrate import Calibration, Calibrator
from jqnn.ptq.effects import require_effects
from jqnn.ptq.plan import Plan, Planner
from jqnn.spec.recipe import Recipe, as_recipe
from jqnn.spec.specs import Spec
from jqnn.training.chains import Chains
from jqnn.training.modes import Modes, modes
from jqnn.training.quantizers import Quantizers, quantizer_names
from jqnn.training.simulate import FakeLayer, learned

# Training does the work of these, and does it better.
_UNUSED = {"correct_bias": False, "equalize": False, "weights": {"rounding": "nearest"}}
_SHARE_LIMITS = (2.0**-8, 2.0)


def prepare_qat(
    model: Callable[..., Any],
    batches: Iterable[Any],
    recipe: Recipe | PathLike = "w8a8",
    *,
    variables: PyTree = None,
    flags: Mapping[str, tuple[Any, Any]] | None = None,
    seed: int = 0,
    inputs: Callable[[Any], Any] | None = None,
    shapes: Shapes = None,
    constraints: Sequence[str] = (),
) -> "QAT":
    """Make `model` trainable with its quantization simulated. `model` itself does not change.

    `batches` give the ranges to start from. The other arguments are those of `quantize_model`.

    Args:
        flags: For each argument or attribute that sets the model's mode, its value in evaluation
            and in training, as in `{"phase": ("test", "fit")}`. Usual names such as `train` and
            `deterministic` are found without it.
        seed: Starts the random numbers for dropout, unless the model holds its own.
    """
    given, seed = as_recipe(recipe), checks.integer("seed", seed)
    if given.repair == "all":
        raise ValueError(
            f"recipe={recipe!r} chooses each layer's types by measuring, which training cannot do. "
            "Give a recipe such as 'w8a8'"
        )
    content = given.to_dict()
    recipe = Recipe.from_dict(content | {"rules": [*content["rules"], {"match": "*", **_UNUSED}]})
    found = modes(model, variables, flags)
    tracer = Tracer(found.evaluated(found.params, found.state), shapes, constraints)
    review = functools.partial(require_effects, recipe=given)
    (calibration,) = Calibrator(tracer, [recipe], "training", review)(batches, inputs)
    return QAT(found, calibration, seed)


class QAT:
    """A model in training, as pure functions of `params` and `state`, which start as those here.

    `params["model"]` holds the model's parameters, and `params["clips"]` the logarithm of what
    training has multiplied each range by. `state` holds the model's state, the moving average of
    each activation's extremes, and a random key.
    """

    def __init__(self, model: Modes, calibration: Calibration, seed: int) -> None:
        plan, original = calibration.plan, calibration.plan.traced.original
        assert original is not None
        self._model, self._plan, self._names = model, plan, quantizer_names(plan)
        self._trained = len(jax.tree.leaves(model.params))
        graph, values, weights = original
        chains = Chains(
            graph, values, graph.inputs, self._positions(weights), len(graph.outputs), {}
        )
        self._anchors, self._quantizers = chains.names, Quantizers(plan, chains)
        sizes = dict(plan.traced.signature.example)
        self._layers = {
            name: FakeLayer(original, node, end, node.input not in chains.active, sizes)
            for name, (node, end) in self._quantizers.folded.items()
        }
        self._shares, clips = dict[str, Any](), {}
        for name in plan.layers:
            rows, spec = _rows(plan, name), plan.specs[name].weights
            self._shares[f"{name}/weight"] = observed_clip(rows, spec) * np.float32(spec.clip)
            if spec.learn and self._owner(name) == name:
                clips[f"{name}/weight"] = jnp.zeros(
                    () if spec.axis is None else len(rows), jnp.float32
                )
        ranges = {}
        for (value, spec), name in self._names.items():
            self._shares[name], ranges[name] = _start(calibration, value, spec)
            if spec.learn:
                clips[name] = jnp.zeros(2, jnp.float32)
        self.params = {"model": model.params, "clips": clips}
        key = jax.random.key_data(jax.random.key(seed))
        self.state = {"model": model.state, "ranges": ranges, "key": key}
        self._compiled = jax.jit(self._apply, static_argnums=3)

    def apply(
        self, params: Any, state: Any, *args: Any, train: bool = False, **kwargs: Any
    ) -> tuple[Any, Any]:
        """The model's outputs with its quantization simulated, and the new state.

        The model's arguments go by position or by name. With `train`, BatchNorm and dropout are in
        training mode and the ranges follow the data. Without it nothing in `state` changes, and the
        outputs are those of `convert`.
        """
        self._check(params, state)
        if checks.is_traced(train):
            raise TypeError(
                "train must be True or False, got a traced value: make it static in jit"
            )
        leaves = self._plan.traced.signature.leaves(args, kwargs)
        outputs, changed = self._compiled(params, state, leaves, bool(train))
        return outputs, changed if train else state

    def convert(self, params: Any, state: Any) -> QModel:
        """The integer model."""
        self._check(params, state)
        for name, leaf in zip(
            trees.leaf_names((params, state)), jax.tree.leaves((params, state)), strict=True
        ):
            if checks.is_float(leaf) and not checks.is_traced(leaf) and not np.isfinite(leaf).all():
                raise ValueError(f"{name[2:]!r} holds NaN or infinity: training has diverged")
        model = self._model.evaluated(params["model"], state["model"])
        plan = Plan(
            Planner(retrace(model, self._plan.traced.signature), "training"), self._plan.recipe
        )
        names, qparams = quantizer_names(plan), self._qparams(params, state)

        def qparams_for(value: int, spec: Spec) -> QParams:
            own = qparams[names[value, spec]]
            zero_point = np.asarray(own.zero_point).round().astype(int)
            return QParams(own.scale, zero_point, own.dtype, bits=own.bits, narrow=own.narrow)

        @functools.cache
        def rounded(name: str) -> Any:
            rows = _rows(plan, name)
            own = chosen(rows, self._weight_spec(params, name))
            return quantize(rows, own, numerics=plan.recipe.numerics)

        fitted = {n: Parameters(rounded(self._owner(n)), plan.bias(n)) for n in plan.layers}
        return plan.lowered(functools.cache(qparams_for), fitted)

    def _apply(self, params: Any, state: Any, leaves: list[Any], train: bool) -> tuple[Any, Any]:
        plan, qparams, seen = self._plan, self._qparams(params, state), dict[str, Range]()
        key, next_key = jax.random.split(jax.random.wrap_key_data(state["key"]))
        held = (params["model"], state["model"])
        weights, args = jax.tree.leaves(held), plan.traced.signature.arguments.unflatten(leaves)

        def call(held: Any, key: Array, args: Any) -> Any:
            results, changed = self._model.call(*held, key, train, *args)
            return results, changed if train else None

        def fake_quantize(name: str, x: Array) -> Array:
            seen[name] = MinMax().update(seen.get(name, MinMax().init()), x)
            return simulated(x, qparams[name], plan.recipe.numerics)

        def run_layer(name: str, node: Node, *inputs: Any) -> Array:
            own = qparams[self._names[plan.placement.input_of(plan.layers[name])]]
            spec = self._weight_spec(params, name)
            return self._layers[name](node, inputs, weights, own, plan.recipe.numerics, spec)

        closed, shapes = jax.make_jaxpr(call, return_shape=True)(held, key, args)
        values = Values()
        graph = jaxpr.read(closed, [], values, keeps_gradients=True)
        data, results = graph.inputs[len(weights) + 1 :], len(jax.tree.leaves(shapes[0]))
        chains = Chains(graph, values, data, self._positions(graph.inputs), results, self._anchors)
        graph = self._quantizers.insert(chains, fake_quantize, run_layer)
        outputs = Runner(on_device(values.constants), {}).run(graph, *weights, key, *leaves)
        outputs, changed = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
        if not train:
            return outputs, None
        ranges = dict(state["ranges"])
        for (_, spec), name in self._names.items():
            if name in seen:
                ranges[name] += (1 - spec.momentum) * (_around_zero(seen[name]) - ranges[name])
        return outputs, {"model": changed, "ranges": ranges, "key": jax.random.key_data(next_key)}

    def _qparams(self, params: Any, state: Any) -> dict[str, QParams]:
        """Each activation's parameters, with gradients for its clips."""
        by_spec: dict[Spec, list[str]] = {}
        for (_, spec), name in self._names.items():
            by_spec.setdefault(Spec(spec.dtype, spec.bits, spec.symmetric), []).append(name)
        found = {}
        for spec, names in by_spec.items():  # together, they compile much faster
            extremes = lax.stop_gradient(jnp.stack([state["ranges"][name] for name in names]))
            low, high = (extremes * jnp.stack([self._share(params, name) for name in names])).T
            own = learned(Range(low, high), spec)
            for index, name in enumerate(names):
                leaves = own.scale[index], own.zero_point[index], own.dtype
                found[name] = QParams(*leaves, bits=spec.bits, narrow=own.narrow)
        return found

    def _share(self, params: Any, name: str) -> Array:
        share, learned = jnp.asarray(self._shares[name]), params["clips"].get(name)
        return share if learned is None else share * jnp.exp(learned)

    def _weight_spec(self, params: Any, name: str) -> Spec:
        """With the range as training has it."""
        share = self._share(params, f"{self._owner(name)}/weight")
        return self._plan.specs[name].weights.replace(observer="minmax", clip=share)

    def _owner(self, name: str) -> str:
        """The first layer with the same weight and settings, whose clip serves them all."""
        layers, settings = self._plan.layers, self._plan.specs
        own = layers[name].inputs[1], settings[name].weights
        return next(
            other for other, n in layers.items() if (n.inputs[1], settings[other].weights) == own
        )

    def _positions(self, weights: Sequence[int]) -> dict[int, int]:
        return {value: position for position, value in enumerate(weights[: self._trained])}

    def _check(self, params: Any, state: Any) -> None:
        for name, given, own in (("params", params, self.params), ("state", state, self.state)):
            if not isinstance(given, Mapping) or given.keys() != own.keys():
                got = list(given) if isinstance(given, Mapping) else checks.brief(given)
                raise TypeError(
                    f"{name} must be like qat.{name}, with the keys {list(own)}, got {got}"
                )


def _rows(plan: Plan, name: str) -> np.ndarray:
    weight = plan.sites[name].weight
    return weight.reshape(-1, weight.shape[-1]).T.astype(np.float32)


def _start(calibration: Calibration, value: int, spec: Spec) -> tuple[Array, Array]:
    """The share of a batch's usual extremes that the observer keeps, and those extremes."""
    wanted, usual = (
        _around_zero(calibration.range(value, each))
        for each in (spec, spec.replace(clip=1.0, observer="moving_average"))
    )
    agree = wanted * usual > 0
    share = jnp.clip(jnp.where(agree, wanted, 1) / jnp.where(agree, usual, 1), *_SHARE_LIMITS)
    return share, wanted / share


def _around_zero(extremes: Range) -> Array:
    return jnp.stack([jnp.minimum(extremes.low, 0), jnp.maximum(extremes.high, 0)])
