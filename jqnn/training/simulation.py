"""Fitting a recipe before training, and tracing and running one call of the model."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jqnn._text import Progress
from jqnn.frontend.shapes import Tracer
from jqnn.graph import jaxpr
from jqnn.graph.builder import Training, Values, on_device
from jqnn.graph.ir import Graph
from jqnn.ops.products.float_io import Parameters
from jqnn.ptq.calibrate import Calibration, Calibrator
from jqnn.ptq.fitting.fitter import Fits, Fitter
from jqnn.ptq.plan import Plan
from jqnn.ptq.repair.search import repaired
from jqnn.spec.recipe import Recipe
from jqnn.training.modes import Modes
from jqnn.training.tracing.locations import Locations, TracedCall, TraceIndex
from jqnn.training.tracing.rewrite import named, rewritten
from jqnn.training.tracing.runner import Extremes, Simulator, TrainingRunner


class InitialFit(NamedTuple):
    """The calibration and parameters from which `quantize_model` would build its model."""

    calibration: Calibration
    fitted: Mapping[str, Parameters]
    extremes: Mapping[tuple[str, str], np.ndarray]  # as `Fitter` has them


def initial_fit(
    model: Modes,
    training: Training,
    recipe: Recipe,
    batches: Iterable[Any],
    inputs: Callable[[Any], Any] | None,
    *sizes: Any,
) -> InitialFit:
    """`sizes` are the shapes and constraints. A recipe like `auto` makes its repairs first."""
    tracer = Tracer(model.evaluated(model.params, model.state, training), *sizes)
    say = Progress(None, is_expected=True) if recipe.repair == "all" else None
    (calibration,) = Calibrator(tracer, [recipe], say=say)(batches, inputs)
    calibration = calibration if say is None else repaired(calibration, say)
    fitter = Fitter(calibration, Fits())
    fitter.fit_layers(functools.cache(calibration.qparams))
    return InitialFit(calibration, fitter.parameters(), fitter.extremes)


class Simulation:
    """Finds the `wanted` layers of a plan, and its tables, in each call. It holds no weights."""

    def __init__(self, model: Modes, plan: Plan, wanted: Iterable[str]) -> None:
        assert plan.traced.original is not None
        graph, values, leaves = plan.traced.original
        self._call, self._trained = model.call, len(jax.tree.leaves(model.params))
        self.signature = plan.traced.signature
        names = TraceIndex(graph, values, graph.inputs, leaves, self._trained, {})
        self.locations = Locations(plan, names, wanted)

    def original(self, plan: Plan) -> TracedCall:
        """The trace that the plan was made from. Its leaves are constants."""
        assert plan.traced.original is not None
        graph, values, leaves = plan.traced.original
        return self._named(graph, values.copy(), graph.inputs, leaves, len(graph.outputs), None)

    def trace(self, held: tuple[Any, Any], key: Array, data: list[Any], train: bool) -> TracedCall:
        """Trace one call. `held` is the pair of the model's parameters and its state."""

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
    ) -> TracedCall:
        names = TraceIndex(graph, values, data, leaves, self._trained, self.locations.formulas)
        return TracedCall(named(graph, names, self.locations), names, data, leaves, *rest)

    def with_layers(self, call: TracedCall) -> TracedCall:
        return call._replace(graph=rewritten(call.graph, call.names, self.locations))

    def run(
        self, call: TracedCall, inputs: Sequence[Any], simulator: Simulator, seen: Extremes
    ) -> tuple[Any, Any, Extremes]:
        """The results, the model's new state, and `seen` with the extremes of this call."""
        constants = {value: call.names.values.constants[value] for value in call.graph.constants}
        # A `QModel` takes them as arguments, so XLA must not divide by them in another way here.
        floats = {value: x for value, x in constants.items() if call.names.values.is_float(value)}
        constants = on_device(constants) | lax.optimization_barrier(on_device(floats))
        runner = TrainingRunner(constants, self.locations, simulator, seen)
        results, changed = call.structure.unflatten(runner.run(call.graph, *inputs))
        return results, changed, runner.seen
