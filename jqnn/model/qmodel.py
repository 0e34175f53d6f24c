"""`QModel`: a quantized model as a callable pytree."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import DictKey

from jqnn import _limits as limits
from jqnn.core import checks
from jqnn.core.packing import packed_nbytes
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.core.sharding import explicit_mesh, following, on_auto_axes, spec_of
from jqnn.graph import control
from jqnn.graph.builder import on_device
from jqnn.graph.ir import Graph, Node
from jqnn.graph.run import Runner, Watcher, prepare_all
from jqnn.graph.signature import Signature
from jqnn.kernels.devices import device_count
from jqnn.kernels.lanes import materialized
from jqnn.model import chunks, drift, straight_through
from jqnn.model.check import Check
from jqnn.model.executables import LIMIT, Executables, Function, is_at_hand
from jqnn.model.layers import Layer, Layers
from jqnn.model.parameters import Paths, held_by_layers, nested, paths_of, with_literals_shared
from jqnn.model.summary import Summary, summarize
from jqnn.model.work import Call


@dataclasses.dataclass(frozen=True)
class Program:
    """The static half of a model."""

    graph: Graph
    signature: Signature
    metadata: tuple[tuple[str, str], ...] = ()
    gains: tuple[tuple[str, int], ...] = ()  # the constant of each layer's `Layer.gain`
    folded: tuple[str, ...] = ()  # the layers whose inputs other layers' weights have rotated

    @functools.cached_property
    def paths(self) -> Paths:
        return paths_of(self.graph, self.gains)


@jax.tree_util.register_pytree_with_keys_class
class QModel:
    """A quantized model, made by `quantize_model` or `load`.

    Call it as the original was called. It compiles on the first call with each shape, works under
    `jit`, `vmap` and `grad`, and is a pytree. Its leaves are its parameters, under paths such as
    `["fc"]["weight"].qparams.scale`.
    """

    # For layers that `with_weights` has changed, the weights that the ranges were made for.
    _calibrated: Mapping[str, Any] = MappingProxyType({})
    # No part of the pytree, since it would no longer hold once the leaves have changed.
    _check: Check | None = None
    _limit = LIMIT

    def __init__(self, program: Program, constants: Mapping[int, Any]) -> None:
        self._program = program
        self._tree = on_device(nested(program.paths, constants))
        self._prepared  # noqa: B018 (it refuses weights whose sums could overflow)

    @functools.cached_property
    def _constants(self) -> dict[int, Any]:
        return {v: self._tree[layer][name] for v, (layer, name) in self._program.paths.items()}

    @functools.cached_property
    def _is_traced(self) -> bool:
        return checks.is_traced(jax.tree.leaves(self._tree))

    @functools.cached_property
    def _prepared(self) -> dict[int, Any]:
        """Multipliers and folded biases. They are kept only for leaves that cannot change."""
        leaves = jax.tree.leaves(self._tree)
        if self._is_traced or not all(isinstance(x, Array) for x in leaves):
            return {}
        if any(len(x.devices()) > 1 for x in leaves):
            return {}
        with jax.ensure_compile_time_eval():
            return prepare_all(
                self._program.graph, self._constants, dict(self._program.signature.example)
            )

    @functools.cached_property
    def _executables(self) -> Executables | None:
        if not all(map(is_at_hand, jax.tree.leaves(self._tree))):
            return None
        program = self._program
        graph = with_literals_shared(program.graph, program.paths, self._constants)
        twin = with_constants(dataclasses.replace(program, graph=graph), self._constants)
        return Executables((twin, self._prepared), self._limit)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        signature = parts(self)[0].signature
        inputs = signature.leaves(args, kwargs)
        if (outputs := own_call(self, _whole_call, *inputs)) is None:
            # A custom derivative makes JAX pass XLA the leaves that `_prepared` has replaced, too.
            run = _differentiable if self._is_traced or checks.is_traced(inputs) else _plain
            outputs = _outputs(run, self, self._prepared, *inputs)
        return signature.results.unflatten(outputs)

    def intermediates(self, *args: Any, **kwargs: Any) -> dict[str, QTensor | Array]:
        """The output of each layer: channels last, and after a fused activation.

        Each scan around a layer adds a leading axis. Branches and while loops are left out.
        """
        found = _on_mesh(_layer_outputs, self, self._program.signature.leaves(args, kwargs))
        return dict(zip(_with_layer_outputs(self._program.graph)[1], found, strict=True))

    @property
    def layers(self) -> Mapping[str, Layer]:
        """The layers by name, in the order in which they run."""
        return Layers(self._program.graph, self._constants, dict(self._program.gains))

    def with_weights(self, weights: Mapping[str, QTensor | Array]) -> "QModel":
        """A copy in which these layers have other weights, each like its `Layer.weight`.

        It works under `jit` and `vmap`. Biases and the activations' ranges stay as they are, so
        weights that no longer suit those ranges are refused. If they are traced, the model's float
        outputs are NaN instead.
        """
        program, constants = parts(self)
        layers = Layers(program.graph, constants, {})
        changed = {**constants, **layers.stored(weights)}
        present = {name: layers[name].weight for name in (*self._calibrated, *weights)}
        calibrated = {**present, **self._calibrated}
        pairs = {name: (calibrated[name], weights.get(name, w)) for name, w in present.items()}
        if (suits := drift.suits_ranges(program.graph, constants, pairs)) is not None:
            inputs = program.signature.example_inputs()
            outputs = jax.eval_shape(lambda model, *x: model._run(x), _abstract(self), *inputs)
            defined = (value for node in program.graph.walk() for value in node.outputs)
            flag = 1 + max(*defined, *program.graph.inputs, *constants)
            graph = drift.with_nan_outputs(program.graph, list(map(checks.is_float, outputs)), flag)
            program, changed[flag] = dataclasses.replace(program, graph=graph), ~suits
        model = QModel(program, changed)
        model._calibrated, model._limit = calibrated, self._limit
        return model

    def with_prepacking(self, limit: int) -> "QModel":
        """The same model, which may keep `limit` bytes beside its parameters instead of 96 MiB.

        On a CPU, a plain call keeps a copy of the weights for each shape, in the layout that XLA's
        kernels read. A shape whose copy does not fit has its weights packed at every call.
        """
        model = with_constants(*parts(self))
        model._calibrated, model._check = self._calibrated, self._check
        model._limit = checks.integer("limit", limit, minimum=0)
        return model

    @property
    def prepacked_nbytes(self) -> int:
        """How much its calls so far have kept beside the parameters. See `with_prepacking`."""
        return self._executables.nbytes if self._executables else 0

    @property
    def nbytes(self) -> int:
        """The size of the weights, biases and quantization parameters."""
        return sum(constant.nbytes for constant in self._constants.values())

    @property
    def packed_nbytes(self) -> int:
        """The same as `save` writes them, where a code of 4 `bits` takes half a byte."""
        return sum(map(packed_nbytes, self._constants.values()))

    @property
    def metadata(self) -> Mapping[str, str]:
        """The text that was passed to `save`."""
        return MappingProxyType(dict(self._program.metadata))

    def summary(self) -> Summary:
        """Each layer's types and size, the share of integer work, and what stayed float and why.

        It also has what `quantize_model` measured and repaired, until the parameters are changed.
        """
        calls = self._calls(parts(self)[0].signature.example_inputs())
        graph, get = self._program.graph, self._constants.get
        held = {n.layer: {k: get(v) for k, v in own.items()} for n, own in held_by_layers(graph)}
        given = graph, self._program.signature, calls, self._constants, self.nbytes, held
        return summarize(*given, self._check)

    def __repr__(self) -> str:
        inputs = ", ".join(map(str, self._program.signature.types))
        return f"QModel({inputs}; {len(self.layers)} layers)"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Program]:
        return [(DictKey(name), own) for name, own in sorted(self._tree.items())], self._program

    @classmethod
    def tree_unflatten(cls, program: Program, children: Iterable[Any]) -> Self:
        names = sorted({layer for layer, _ in program.paths.values()})
        model = object.__new__(cls)
        model._program, model._tree = program, dict(zip(names, children, strict=True))
        return model

    def _run(
        self, inputs: Sequence[Array], prepared: Any = None, watch: Watcher | None = None
    ) -> list[Array]:
        sizes = self._program.signature.sizes([x.shape for x in inputs])
        # Under `jax.jit(qmodel)` the weights are constants, which XLA would fold for minutes.
        constants, prepared = materialized((self._constants, prepared))
        return Runner(constants, sizes, prepared, watch).run(self._program.graph, *inputs)

    def _calls(self, inputs: Sequence[Any]) -> list[Call]:
        """Each node with the shapes and types that it takes and gives."""
        calls: list[Call] = []

        def watch(node: Node, arguments: list[Any], results: list[Any]) -> None:
            for array in jax.tree.leaves(results):
                limits.require_shape(array.shape)
            calls.append((node, _abstract(arguments), _abstract(results)))

        held = _abstract((self, self._prepared))
        jax.eval_shape(lambda model, prepared, *x: model._run(x, prepared, watch), *held, *inputs)
        return calls


def parts(model: QModel) -> tuple[Program, Mapping[int, Any]]:
    """All that defines a model, which must be one and not a stack."""
    program, constants = model._program, model._constants
    for content in constants.values():
        if isinstance(qparams := getattr(content, "qparams", content), QParams):
            if qparams.stack_shape:
                raise TypeError(
                    f"this is a stack of {qparams.stack_shape[0]} models. Run it as "
                    "jax.vmap(lambda qmodel: qmodel(x))(stack)"
                )
            break
    return program, constants


def require_qmodel(qmodel: Any, wanted: str = "a QModel") -> QModel:
    if isinstance(qmodel, QModel):
        return qmodel
    libraries = {".".join(kind.__module__.split(".")[:2]) for kind in type(qmodel).__mro__}
    hint = "; see jqnn.quantize_model and jqnn.load"
    if "flax.nnx" in libraries:
        hint = (
            ". A module does not know the shapes of its inputs. For one of jqnn's layers, pass "
            "jqnn.nnx.to_integer(model, x) with a typical input x. Else see jqnn.quantize_model"
        )
    elif "flax.linen" in libraries or (isinstance(qmodel, Mapping) and "integer" in qmodel):
        hint = ". Pass jqnn.quantize_model(module, [x], variables=variables) for a typical input x"
    raise TypeError(f"qmodel must be {wanted}, got {checks.brief(qmodel)}{hint}")


def with_check(model: QModel, check: Check | None) -> QModel:
    """A model that has just been made, with what is known of it."""
    model._check = check
    return model


def own_call(model: QModel, function: Function, *args: Any, donated: int | None = None) -> Any:
    """`function((model, prepared), *args)` by the model's own executable, if one can serve."""
    return model._executables and model._executables.call(function, *args, donated=donated)


def flat_call(model: QModel, inputs: Sequence[Any]) -> list[Array]:
    """The leaves of its results for the leaves of its arguments, from the program of a call."""
    return _outputs(_plain, model, model._prepared, *inputs)


def with_constants(program: Program, constants: Mapping[int, Any]) -> QModel:
    """A model whose constants are not looked at, so they may be stacks or stand-ins."""
    tree = nested(program.paths, constants)
    return QModel.tree_unflatten(program, map(tree.get, sorted(tree)))


@functools.partial(jax.jit, static_argnums=0)
def _outputs(run: Callable[..., Any], model: QModel, prepared: Any, *inputs: Array) -> list[Array]:
    if device_count(model, inputs) > 1:
        return _on_mesh(_whole_batch, model, inputs)
    program = model._program
    sizes = program.signature.sizes([x.shape for x in inputs]).values()
    is_concrete = all(isinstance(size, int) for size in sizes)
    if is_concrete and chunks.can_split(program.graph, program.signature) and len(inputs[0]) > 1:
        batch = len(inputs[0])
        sums = (results[0] for node, _, results in model._calls(inputs) if node.layer)
        size = chunks.chunk_size(batch, 4 * max((y.size for y in sums), default=0), model.nbytes)
        if size < batch:
            once = prepared or prepare_all(
                program.graph, model._constants, dict(program.signature.example)
            )
            return chunks.in_chunks(functools.partial(run, model, once), inputs, size)
    return run(model, prepared, *inputs)


def _whole_call(weights: tuple[QModel, Any], *inputs: Array) -> list[Array]:
    return _outputs(_plain, *weights, *inputs)


@jax.jit
def _whole_batch(model: QModel, *inputs: Array) -> list[Array]:
    return _differentiable(model, {}, *inputs)


def _plain(model: QModel, prepared: Any, *inputs: Array) -> list[Array]:
    return model._run(inputs, prepared)


def _differentiable(model: QModel, prepared: Any, *inputs: Array) -> list[Array]:
    run = _rounding if straight_through.applies(model._program.graph) else _plain
    return run(model, prepared, *inputs)


_rounding = jax.custom_jvp(_plain)


@functools.partial(_rounding.defjvp, symbolic_zeros=True)
def _rounding_jvp(primals: Any, tangents: Any) -> Any:
    (leaves, structure), slopes = jax.tree.flatten(primals), jax.tree.leaves(tangents)
    moving = [place for place, slope in enumerate(slopes) if not isinstance(slope, SymbolicZero)]

    def run(*moved: Array) -> list[Array]:
        given = dict(enumerate(leaves)) | dict(zip(moving, moved, strict=True))
        model, prepared, *inputs = jax.tree.unflatten(structure, given.values())
        program, prepared = model._program, lax.stop_gradient(prepared)
        sizes = program.signature.sizes([x.shape for x in inputs])
        runner = straight_through.StraightThrough(materialized(model._constants), sizes, prepared)
        return runner.run(program.graph, *inputs)

    return jax.jvp(run, [leaves[at] for at in moving], [slopes[at] for at in moving])


def _on_mesh(run: Callable[..., list[Any]], model: QModel, inputs: Sequence[Array]) -> list[Any]:
    """`run(model, *inputs)`, where `Explicit` axes need to be told how each result is split."""
    mesh = explicit_mesh((model, inputs))
    if mesh is None:
        return run(model, *inputs)

    def sharding(y: Any) -> Any:
        # A state, such as a cache, stays as it came. Any other result follows the batch.
        alike = (spec_of(x) for x in inputs if (x.shape, x.dtype) == (y.shape, y.dtype))
        batched = (spec_of(x)[:1] for x in inputs if x.shape[:1] == y.shape[:1])
        spec = next(itertools.chain(alike, batched), ())
        return following(y, NamedSharding(mesh, PartitionSpec(*spec)))

    return on_auto_axes(run, (model, *inputs), mesh, lambda ys: list(map(sharding, ys)))


@jax.jit
def _layer_outputs(model: QModel, *inputs: Array) -> list[Any]:
    program = dataclasses.replace(
        model._program, graph=_with_layer_outputs(model._program.graph)[0]
    )
    return with_constants(program, model._constants)._run(inputs)


def _with_layer_outputs(graph: Graph) -> tuple[Graph, list[str]]:
    def output(node: Node, graph: Graph) -> int:
        guards = (n for n in graph.readers[node.output] if n is not None and n.op == "nan_where")
        return next(guards, node).output

    graph, outputs = control.exposed(graph, output, itertools.count(-1, -1))
    return graph.giving(outputs.values()), list(outputs)


_abstract = functools.partial(jax.tree.map, lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype))
