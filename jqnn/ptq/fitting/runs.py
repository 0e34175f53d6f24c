"""Stepping one sample through the quantized model and the float model side by side."""

import collections
import contextlib
from collections.abc import Container
from typing import Any

import jax
import numpy as np
from jax import Array

from jqnn.calibration.fit import Sample
from jqnn.graph.interpreter import Pause, Run
from jqnn.graph.passes.rules import addend_before_relu
from jqnn.numerics.exact import as_float
from jqnn.ops.products.convolution import Geometry
from jqnn.ptq.statistics import as_far_as_it_matters


class PausedRun:
    """A run of a model that pauses at each layer.

    It runs the `pooled` layers in floats without pausing, and records the `kept` ones' inputs.
    """

    def __init__(self, run: Run, pooled: Container[str] = (), kept: Container[str] = ()) -> None:
        self._run, self._pooled, self._kept = run, pooled, kept
        self.seen: dict[str, list[Pause]] = collections.defaultdict(list)
        self.pause: Pause | None = None  # before its start, and after its end

    def resume(self, y: Any = None) -> None:
        """Go on to the next layer, with `y` as the result of this one."""
        self.pause = None
        with contextlib.suppress(StopIteration):
            while (name := (pause := self._run.send(y)).name) in self._pooled:
                self.seen[name] += [pause._replace(live={})] if name in self._kept else []
                y = pause.results()
            self.pause = pause

    def at(self, name: str | None) -> Any:
        """Run in floats up to the named layer and return its pause, or None at the model's end."""
        if self.pause is None:
            self.resume()
        while self.pause is not None and self.pause.name != name:
            self.resume(self.pause.results())
        return self.pause


def sample_at(pause: Pause, exact: Pause | None = None) -> Sample:
    """Collect a layer's input, and its input in the float model if `exact` is given."""
    inputs, geometry = pause.inputs, pause.runner.options(pause.node).get("geometry")
    x, route = as_float(inputs["input"]), inputs.get("route")
    if "route" in inputs:
        route = np.arange(len(x)).reshape(-1, *(1,) * (x.ndim - 2)) if route is None else route
        route = np.broadcast_to(route, x.shape[:-1])
    sample = Sample(x, geometry and Geometry(*geometry), route=route)
    if exact is None:
        return sample
    return sample._replace(exact=as_float(exact.inputs["input"]), addends=_addends(pause, exact))


def _addends(pause: Pause, exact: Pause) -> tuple[Array, Array] | None:
    """The tensor to which the layer's result is added, such as a residual stream, in both runs."""
    add = exact.graph.sole_reader(exact.node.output)
    if add is None or add.op != "add" or exact.node.op == "experts":
        return None
    place, own = 1 - add.inputs.index(exact.node.output), pause.graph.producers.get(add.output)
    if own is None or (wanted := exact.live.get(add.operands[place])) is None:
        return None
    found = pause.live.get(own.operands[place])
    if found is None or wanted.shape != jax.eval_shape(exact.results)[0].shape:
        return None
    found, wanted = as_float(found), as_float(wanted)
    if addend_before_relu(exact.node.output, exact.graph) is None:
        return found, wanted
    # A range clips on purpose what would not pass the ReLU. That is no error to undo.
    (y,) = exact.results()
    return as_far_as_it_matters(found, y), as_far_as_it_matters(wanted, y)
