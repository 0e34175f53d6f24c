"""The gain and the bias that conversion will fold into a layer, for the present parameters."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.graph.dims import resolve
from jqnn.graph.ir import Graph
from jqnn.graph.passes.constants import inline_kept
from jqnn.graph.run import Runner
from jqnn.numerics.exact import as_float
from jqnn.ptq.plan import Plan


class FoldedAffine:
    """The steps that follow a layer in evaluation mode, such as BatchNorm, as far as they fold.

    Training rounds a weight with their gain, and takes the gain out again. So BatchNorm can go on
    using the batch's statistics.
    """

    def __init__(self, plan: Plan, name: str, weight_first: bool) -> None:
        assert plan.traced.original is not None
        graph, values, self._leaves = plan.traced.original
        site, known = plan.sites[name], plan.traced.values
        result, end = known.products[name], known.sources.get(site.node.output, site.node.output)
        others = tuple(node for node in graph.nodes if result not in node.outputs)
        self._steps = inline_kept(Graph((result,), others, (end,)).pruned(), values)
        self._constants = {value: values.constants[value] for value in self._steps.constants}
        self._sizes, self._weight_first = dict(plan.traced.signature.example), weight_first
        self._result, self._features = values.types[result], site.weight.shape[-1]
        folded = (n for n in self._steps.nodes if n.output in self._steps.from_inputs)
        self.has_gain = any(node.op in ("mul", "div", "neg", "sub") for node in folded)

    def __call__(self, leaves: Sequence[Array]) -> tuple[Array, Array]:
        """The gain and the bias of each channel. They are found by gradient, in any layout."""
        held = dict(zip(self._leaves, lax.stop_gradient(leaves), strict=True))
        runner, features = Runner(self._constants | held, self._sizes), self._features
        zeros = jnp.zeros(resolve(self._result.shape, self._sizes), self._result.dtype)
        shifts, pull_back = jax.vjp(lambda y: runner.run(self._steps, y)[0], zeros)

        def by_channel(cotangent: Array) -> Array:
            y = as_float(pull_back(cotangent)[0])
            return (
                y.reshape(features, -1)[:, 0] if self._weight_first else y.reshape(-1, features)[0]
            )

        gain = by_channel(jnp.ones_like(shifts))
        return gain, by_channel(shifts) / jnp.where(gain == 0, 1, gain)
