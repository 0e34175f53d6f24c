"""`from_torch`: check the module, record it at a few sizes, and repeat that in JAX."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import export
from jax.typing import ArrayLike

from jqnn._util import Shapes, first_line, warn
from jqnn.core import checks
from jqnn.core.qtensor import QTensor
from jqnn.frontend.trace import open_shapes
from jqnn.graph.builder import Values
from jqnn.graph.ir import Graph
from jqnn.graph.jaxpr import plain
from jqnn.graph.signature import solve
from jqnn.interop.building import build, build_for_any_batch
from jqnn.interop.operators import NodeError, require_supported
from jqnn.interop.ports import Port, described
from jqnn.interop.torch_in import exported
from jqnn.interop.torch_in.engines import Engine, find_engine
from jqnn.interop.torch_in.examples import other_shapes, resized
from jqnn.interop.torch_in.fake_sizes import FakeSizes, far_sizes
from jqnn.interop.torch_in.interpreter import have_same_constants, replay
from jqnn.interop.torch_in.operators.decomposed import CONVERSIONS
from jqnn.interop.torch_in.recording import record
from jqnn.interop.torch_in.sizes import Formulas
from jqnn.interop.torch_in.steps import Run, leaves, mapped
from jqnn.interop.torch_in.tensors import from_any, pytorch, tensor_to_torch
from jqnn.interop.torch_in.weights import decoded_layers, keep_codes
from jqnn.model.qmodel import QModel
from jqnn.numerics.pytorch import Pt2e

if TYPE_CHECKING:
    import torch

# By name, since torchao has classes of its own.
_OBSERVERS = ("ObserverBase", "FakeQuantizeBase", "AffineQuantizedObserverBase")


def from_torch(
    module: "torch.nn.Module | torch.export.ExportedProgram",
    *example_inputs: "torch.Tensor | ArrayLike",
    numerics: str | None = None,
    shapes: Shapes = None,
    constraints: Sequence[str] = (),
) -> QModel:
    """Import a quantized PyTorch module as a `QModel`.

    The model returns the same integers as the engine that packed the module's weights. PyTorch runs
    the layers of a PT2E model in floats, so there jqnn's exact sums differ in rare rounding ties.
    It needs the extra `torch`.

    jqnn runs the module a few times to record its operators, and leaves it unchanged. The batch
    size stays open if jqnn can prove how the code uses it. Otherwise, as with `len(x)` or
    `if n < 100`, the model keeps the example's shapes, with a warning.

    Python hides some uses of a size, such as `range(0, n, 64)`. To find those, jqnn also runs the
    code while it reports other sizes, from 1 to 65,537. It misses a hidden test that holds at none
    of those sizes, such as `0.5 * n == 25`.

    Args:
        module: The result of `convert_pt2e`, `convert_fx`, `convert` or `quantize_dynamic` in
            evaluation mode, or an `ExportedProgram`, which may be in core ATen.
        *example_inputs: The module's arguments, all by position: tensors, arrays or `QTensor`s, or
            containers of them. An `ExportedProgram` brings its own.
        numerics: "torch-fbgemm", "torch-qnnpack" or "torch-x86". The default is the engine that
            packed the weights, or the current engine if there are none. A PT2E model always has
            "torch-pt2e".
        shapes: The shape of each argument in the notation of `jax.export`, such as "b, t, 64".
            Passing it also allows the code to call `len` and `int` on those sizes. An exported
            module has the `dynamic_shapes` of its export by default.
        constraints: Bounds on the sizes that `shapes` names, such as "t <= 512".

    Returns:
        A `QModel` that takes and returns what the module does, in PyTorch's layout, with arrays for
        tensors and `QTensor`s for quantized tensors. Each layer is named by its module's path, and
        `metadata["numerics"]` holds the engine's arithmetic.

    Raises:
        TypeError: If the module is TorchScript.
        ValueError: If the module was never converted, is in training mode, or uses operators that
            jqnn does not support.
    """
    if isinstance(module, pytorch().export.ExportedProgram):
        module, example_inputs = exported.unwrapped(module, example_inputs)
    _require_converted(module)
    constraints = (constraints,) if isinstance(constraints, str) else tuple(constraints)
    if constraints and shapes is None:
        raise ValueError(f"constraints={constraints!r} needs shapes=, to name the sizes")
    with warnings.catch_warnings():
        # Whoever is leaving PyTorch's quantized tensors need not hear that they are deprecated.
        warnings.filterwarnings("ignore", ".*quantiz.*deprecated")
        examples = mapped(_tensor, example_inputs)
        engine = find_engine(module, numerics)
        importer = _Importer(module, examples, engine)
        if numerics is not None and (numerics == Pt2e.name) != importer.is_pt2e:
            kind = "a PT2E model, which no engine runs" if importer.is_pt2e else "no PT2E model"
            raise ValueError(f"numerics={numerics!r} does not fit, since the module is {kind}")
        model, why_fixed = importer.open_model(shapes, constraints)
        for caveat in engine.caveats(importer.first):
            warn(caveat)
    is_float = not any(x.qparams for x in importer.first.inputs)
    if is_float and not any("quantiz" in step.operator for step in importer.first.steps):
        warn("the module has no quantized operator, so the model computes in float")
    if importer.decoded:
        warn(
            f"these convolutions multiply floats: {', '.join(importer.decoded)}. Integer sums need "
            "8-bit codes, with one scale for the input and at most one for each output channel"
        )
    if why_fixed:
        warn(f"the model takes only the shapes of the example, since {why_fixed}")
    return model


class _Importer:
    def __init__(self, module: Any, examples: tuple[Any, ...], engine: Engine) -> None:
        self._module, self._engine = module, engine
        self._args = mapped(from_any, examples)
        self._examples = examples
        self._shapes = [tuple(t.shape) for t in jax.tree.leaves(examples)]
        if not self._shapes:
            raise TypeError("from_torch needs example_inputs: the tensors that the module takes")
        self.first = self._record(self._shapes)
        if exported.is_exported(module):
            exported.require_evaluation(self.first.refusals)
        require_supported("the module", self.first.refusals)
        self._require_all_seen()
        self.is_pt2e = any(step.operator in CONVERSIONS for step in self.first.steps)
        self.decoded: list[str] = []  # convolutions whose quantized weights become floats

    def _require_all_seen(self) -> None:
        """Values that leave PyTorch unseen come back looking like constants."""
        args = mapped(lambda t: resized(t, tuple(t.shape), alters_values=True), self._examples)
        try:
            other = record(self._module, args, self._engine.name)
        except Exception:  # the module need not accept those values
            return
        if not have_same_constants(self.first, other):
            raise ValueError(
                "the module computes with its input outside PyTorch's operators, where jqnn "
                "cannot follow, or draws random numbers of its own"
            )

    def open_model(self, shapes: Any, constraints: tuple[str, ...]) -> tuple[QModel, str]:
        """The model, and why its sizes are fixed if they are."""
        if shapes is not None:
            choices = [self._each_shape(shapes)]
        elif exported.is_exported(self._module):
            return self._as_exported()
        else:
            choices = list(open_shapes([self._shapes]))
        causes = []
        for choice in choices:
            try:
                return self._build(choice, constraints, trusts_runs=shapes is not None), ""
            except Exception as error:  # a fault of the module itself is raised again below
                causes.append(_cause(error))
        fixed = self._build([None] * len(self._shapes), (), False)
        if shapes is not None:
            raise ValueError(
                f"the module cannot be imported with shapes={shapes!r} and "
                f"constraints={constraints!r}, since {causes[0]}"
            )
        return fixed, "".join(causes[:1])

    def _as_exported(self) -> tuple[QModel, str]:
        fixed = [None] * len(self._shapes)
        if exported.has_fixed_sizes(self._module):
            return self._build(fixed, (), False, any_batch=True), ""
        for joins in (False, True)[: len(self._shapes)]:
            try:
                return self._build(*exported.declared_sizes(self._module, joins), True), ""
            except Exception as error:  # a fault of the module itself is raised again below
                cause = _cause(error)
        return self._build(fixed, (), False), cause

    def _each_shape(self, shapes: Any) -> list[Any]:
        """One shape for each tensor, from a prefix of the arguments."""
        shapes = tuple(shapes) if isinstance(shapes, list) else shapes
        try:
            spread = jax.tree.map(
                lambda shape, part: [shape] * len(leaves(part)),
                *(shapes, self._examples),
                is_leaf=lambda x: x is None,
            )
        except ValueError:
            raise ValueError(
                f"shapes={shapes!r} needs one entry for each of the {len(self._examples)} inputs"
            ) from None
        return jax.tree.leaves(spread, is_leaf=lambda x: x is None)

    def _build(
        self,
        shapes: list[Any],
        constraints: tuple[str, ...],
        trusts_runs: bool,
        any_batch: bool = False,
    ) -> QModel:
        """With `any_batch`, fixed shapes for one example take any number, one by one."""
        args, structure = jax.tree.flatten(self._args, is_leaf=_is_coded)
        scope = export.SymbolicScope(constraints)
        symbolic = [
            plain(export.symbolic_shape(shape, scope=scope, like=x.shape))
            for shape, x in zip(shapes, args, strict=True)
        ]
        others = other_shapes(symbolic, self._shapes, constraints)
        runs = [self.first, *map(self._record, others)]
        formulas = Formulas(trusts_runs)

        def function(*inputs: Any) -> Any:
            tensors = jax.tree.leaves(inputs, is_leaf=_is_coded)
            return replay(runs, self._engine.numerics, formulas, tensors)

        # The parameters of a quantized input have no open sizes.
        specs = [
            QTensor.tree_unflatten(None, (shape, None)) if _is_coded(x) else shape
            for shape, x in zip(shapes, args, strict=True)
        ]
        metadata = {"format": "torch", "numerics": self._engine.numerics}
        if names := exported.argument_names(self._module):
            metadata |= described(map(Port, names), ())
        options: dict[str, Any] = {"metadata": metadata}
        if self.is_pt2e:
            metadata["numerics"] = Pt2e.name
            options |= {"fuse_as": Pt2e.name, "finish": self._finish}
        if any_batch and names:
            return build_for_any_batch(function, self._args, **options)
        model = build(
            function, self._args, jax.tree.unflatten(structure, specs), constraints, **options
        )
        if any(map(export.is_symbolic_dim, formulas.reads)):
            for sizes in far_sizes(solve(symbolic, self._shapes), constraints, self.first.literals):
                self._require_same_steps(formulas, sizes)
        return model

    def _finish(self, graph: Graph, values: Values) -> Graph:
        self.decoded = decoded_layers(graph)
        return keep_codes(graph, values)

    def _require_same_steps(self, formulas: Formulas, sizes: dict[str, int]) -> None:
        fake_sizes = FakeSizes(self.first, formulas, sizes)
        args = mapped(lambda t: resized(t, tuple(t.shape)), self._examples)
        try:
            run = record(self._module, args, self._engine.name, fake_sizes)
            is_same = fake_sizes.repeats(run) and have_same_constants(self.first, run)
        except Exception:  # the module need not accept those sizes
            is_same = True
        if fake_sizes.has_diverged or not is_same:
            shown = ", ".join(f"{name}={size}" for name, size in sizes.items())
            raise ValueError(f"the code takes other steps at other sizes, such as {shown}")

    def _record(self, shapes: Sequence[tuple[int, ...]]) -> Run:
        # JAX lists a dict's values by their keys, but the module may depend on their own order.
        sizes = dict(zip(map(id, jax.tree.leaves(self._examples)), shapes, strict=True))
        args = mapped(lambda t: resized(t, sizes[id(t)]), self._examples)
        try:
            return record(self._module, args, self._engine.name)
        except Exception as error:  # the module's own code can raise anything
            shown = ", ".join(map(str, shapes))
            raise ValueError(
                f"the module fails in PyTorch on inputs of shape {shown}: {first_line(error)}"
            ) from error


def _require_converted(module: Any) -> None:
    torch = pytorch()
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {checks.brief(module)}")
    nn = torch.nn.modules
    for path, child in module.named_modules():
        name = f"the module's {path!r}" if path else "the module"
        if isinstance(child, torch.jit.ScriptModule):
            raise TypeError(
                f"{name} is TorchScript, which jqnn cannot read: pass the module from before "
                "torch.jit.script or torch.jit.trace"
            )
        if any(base.__name__ in _OBSERVERS for base in type(child).__mro__):
            raise ValueError(
                f"{name} is an observer, so the module was prepared but never converted: call "
                "convert_pt2e, convert_fx or convert after calibrating it"
            )
    for path, child in module.named_modules():
        # Other layers behave the same in both modes, and so do the quantized forms of these.
        matters = isinstance(child, nn.dropout._DropoutNd | nn.batchnorm._NormBase)
        if child.training and matters and not type(child).__module__.startswith("torch.ao."):
            name = f"the module's {path!r}" if path else "the module"
            raise ValueError(f"{name} is in training mode: call module.eval() first")


def _tensor(x: Any) -> Any:
    torch = pytorch()
    if isinstance(x, QTensor):
        return tensor_to_torch(x)
    if isinstance(x, np.ndarray | jax.Array):
        return torch.from_numpy(np.array(x))
    if not isinstance(x, torch.Tensor):
        raise TypeError(
            f"example_inputs must be tensors, got {checks.brief(x)}. To fix a setting, wrap the "
            "module in one that passes it"
        )
    return x.detach()


def _is_coded(x: Any) -> bool:
    return isinstance(x, QTensor)


def _cause(error: Exception) -> str:
    if isinstance(error, NodeError):
        return str(error).replace("cannot import node", "at", 1)
    return first_line(error).removeprefix("ValueError: ")
