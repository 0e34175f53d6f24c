"""Running nodes on shapes alone. An op's own checks then decide whether it can be used."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jqnn.core.convert import has_kernels
from jqnn.core.qparams import QParams, is_uniform
from jqnn.core.qtensor import QTensor
from jqnn.graph.builder import Values
from jqnn.graph.dims import Sizes, resolve
from jqnn.graph.ir import Node
from jqnn.graph.ops.op import Kind
from jqnn.graph.outline import outline
from jqnn.graph.run import Runner, kind


class DryRun:
    """Infers the shapes and formats of nodes' results, without running them on data.

    Unless it `compares_values`, its answers hold for any values of the same constants.
    """

    def __init__(self, values: Values, sizes: Sizes, compares_values: bool = True) -> None:
        self._values, self._sizes, self._compares_values = values, sizes, compares_values
        self.forms: dict[int, Any] = {}  # `QTensor`s and `QParams` whose leaves are only shapes
        self._origins: dict[int, tuple[int, bool]] = {}  # uniform parameters, and if negated
        self.refusals: dict[int, str] = {}  # for a float value, why its integer op cannot be used

    def form(self, value: int) -> Any:
        if value in self.forms:
            return self.forms[value]
        if value in self._values.constants:
            return jax.eval_shape(lambda: self._values.constants[value])
        shape, dtype = self._values.types[value]
        return jax.ShapeDtypeStruct(resolve(shape, self._sizes), dtype)

    def accepts(self, node: Node, subject: int) -> bool:
        """Whether `node` can run. If not, the reason is kept for `subject`."""
        try:
            self.run(node)
        except (TypeError, ValueError) as error:
            self.refusals[subject] = str(error).splitlines()[0]
            return False
        return True

    def run(self, node: Node) -> None:
        constants = self._values.constants

        def call(given: dict[int, Any]) -> list[Any]:
            arguments: list[Any] = [
                None if v is None else given.get(v, constants.get(v)) for v in node.inputs
            ]
            runner = Runner(constants, self._sizes)
            if node.op == "q.map" and _are_plain(q := arguments[0], out := arguments[1]):
                return [QTensor(jnp.zeros(q.shape, out.format.codes), out)]
            y = outline(node.op, arguments, runner.options(node))
            return runner.call(node, arguments) if y is None else [y]

        given = {value: self.form(value) for value in node.operands if value not in constants}
        self.forms.update(zip(node.outputs, jax.eval_shape(call, given), strict=True))
        if kind(node) is Kind.INTEGER:
            if (out := node.inputs[-1]) is not None and is_uniform(self.form(out)):
                self._origins[node.output] = out, False
        elif node.input in self._origins and not node.subgraphs:
            qparams, is_negated = self._origins[node.input]
            origin = qparams, is_negated != (node.op == "q.neg")
            self._origins.update(dict.fromkeys(node.outputs, origin))

    def qparams_of(self, codes: int) -> int | None:
        """The uniform parameters that `codes` are known to have."""
        qparams, is_negated = self._origins.get(codes, (None, False))
        return None if is_negated else qparams

    def share_grid(self, tensors: list[int]) -> bool:
        qparams = self.qparams_of(tensors[0])
        return qparams is not None and all(self.has_grid(codes, qparams) for codes in tensors)

    def has_grid(self, codes: int, qparams: int) -> bool:
        """Whether `codes` are known to have the scale and zero point of `qparams`."""
        if (own := self.qparams_of(codes)) is None:
            return False
        a, b = (self._values.constants.get(value) for value in (own, qparams))
        if not (self._compares_values and isinstance(a, QParams) and isinstance(b, QParams)):
            return own == qparams
        pairs = ((a.scale, b.scale), (a.zero_point, b.zero_point))
        return a.dtype == b.dtype and all(np.array_equal(x, y) for x, y in pairs)


def _are_plain(q: Any, out: Any) -> bool:
    """Between such codes, any activation that a pass has found can run."""
    return out is not None and has_kernels(q.qparams, out) and is_uniform(out)
