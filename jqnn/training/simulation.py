"""What QAT and adapters share: the recipe's start, and one call of the model in either mode."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jqnn._text import Progress
from jqnn.core import checks
from jqnn.frontend.shapes import Tracer
from jqnn.graph import jaxpr, trees
from jqnn.graph.builder import Training, Values, on_device
from jqnn.graph.ir import Graph
from jqnn.ops.products.float_io import Parameters
from jqnn.ptq.calibrate import Calibration, Calibrator
from jqnn.ptq.fitting.fitter import Fits, Fitter
from jqnn.ptq.plan import Plan
from jqnn.ptq.repair.search import repaired
from jqnn.spec.recipe import Recipe
from jqnn.training.modes import Modes
from jqnn.training.tracing.places import Call, Names, Places
from jqnn.training.tracing.rewrite import named, rewritten
from jqnn.training.tracing.runner import Rounding, Seen, TrainingRunner


class Start(NamedTuple):
    """What `quantize_model` would build its model from."""

    calibration: Calibration
    fitted: Mapping[str, Parameters]
    extremes: Mapping[tuple[str, str], np.ndarray]  # as `Fitter` has them


def start(
    model: Modes,
    training: Training,
    recipe: Recipe,
    batches: Iterable[Any],
    inputs: Callable[[Any], Any] | None,
    *sizes: Any,
) -> Start:
    """`sizes` are the shapes and constraints. A recipe like `auto` makes its repairs first."""
    tracer = Tracer(model.evaluated(model.params, model.state, training), *sizes)
    say = Progress(None, is_expected=True) if recipe.repair == "all" else None
    (calibration,) = Calibrator(tracer, [recipe], say=say)(batches, inputs)
    calibration = calibration if say is None else repaired(calibration, say)
    fitter = Fitter(calibration, Fits())
    fitter.fit_layers(functools.cache(calibration.qparams))
    return Start(calibration, fitter.parameters(), fitter.extremes)


class Simulation:
    """Finds the `wanted` layers of a plan, and its tables, in each call. It holds no weights."""

    def __init__(self, model: Modes, plan: Plan, wanted: Iterable[str]) -> None:
        assert plan.traced.original is not None
        graph, values, leaves = plan.traced.original
        self._call, self._trained = model.call, len(jax.tree.leaves(model.params))
        self.signature = plan.traced.signature
        names = Names(graph, values, graph.inputs, leaves, self._trained, {})
        self.places = Places(plan, names, wanted)

    def original(self, plan: Plan) -> Call:
        """The trace that the plan was made from. Its leaves are constants."""
        assert plan.traced.original is not None
        graph, values, leaves = plan.traced.original
        return self._named(graph, values.copy(), graph.inputs, leaves, len(graph.outputs), None)

    def trace(self, held: tuple[Any, Any], key: Array, data: list[Any], train: bool) -> Call:
        """`held` has the model's parameters and state."""

        def call(held: Any, key: Array, data: list[Any]) -> Any:
            args = self.signature.arguments.unflatten(data)
            results, changed = self._call(*held, key, train, *args)
            return results, changed if train else None

        closed, shapes = jax.make_jaxpr(call, return_shape=True)(held, key, data)
        graph = jaxpr.read(closed, [], values := Values(), keeps_gradients=True)
        count, results = (len(jax.tree.leaves(each)) for each in (held, shapes[0]))
        leaves, inputs = graph.inputs[:count], graph.inputs[count + 1 :]
        return self._named(graph, values, inputs, leaves, results, jax.tree.structure(shapes))

    def _named(
        self, graph: Graph, values: Values, data: Sequence[int], leaves: Sequence[int], *rest: Any
    ) -> Call:
        names = Names(graph, values, data, leaves, self._trained, self.places.formulas)
        return Call(named(graph, names, self.places), names, data, leaves, *rest)

    def with_layers(self, call: Call) -> Call:
        return call._replace(graph=rewritten(call.graph, call.names, self.places))

    def run(
        self, call: Call, inputs: Sequence[Any], rounding: Rounding, seen: Seen
    ) -> tuple[Any, Any, Seen]:
        """The results, the model's new state, and `seen` with the extremes of this call."""
        constants = {value: call.names.values.constants[value] for value in call.graph.constants}
        # A `QModel` takes them as arguments, so XLA must not divide by them in another way here.
        floats = {value: x for value, x in constants.items() if call.names.values.is_float(value)}
        constants = on_device(constants) | lax.optimization_barrier(on_device(floats))
        runner = TrainingRunner(constants, self.places, rounding, seen)
        results, changed = call.structure.unflatten(runner.run(call.graph, *inputs))
        return results, changed, runner.seen


def copied(tree: Any) -> Any:
    """A training step may donate what it is given, which must leave the model's own arrays."""
    return jax.tree.map(lambda x: x.copy(), tree)


def require_like(name: str, given: Any, own: Mapping[str, Any], like: str) -> None:
    if not isinstance(given, Mapping) or given.keys() != own.keys():
        got = list(given) if isinstance(given, Mapping) else checks.brief(given)
        raise TypeError(f"{name} must be like {like}, with the keys {list(own)}, got {got}")


def require_static(train: Any) -> bool:
    if checks.is_traced(train):
        raise TypeError("train must be True or False, got a traced value: make it static in jit")
    return bool(train)


def require_finite(params: Any, state: Any) -> None:
    names, leaves = trees.leaf_names((params, state)), jax.tree.leaves((params, state))
    for name, leaf in zip(names, leaves, strict=True):
        if checks.is_float(leaf) and not checks.is_traced(leaf) and not np.isfinite(leaf).all():
            raise ValueError(f"{name[2:]!r} holds NaN or infinity: training has diverged")
