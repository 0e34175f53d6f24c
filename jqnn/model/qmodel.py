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
    """The static part of a `QModel`: everything but its parameters."""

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
    """A quantized model that is called like the float model that it was made from.

    You get one from `quantize_model`, `load` or an importer, and never construct it yourself. It is
    immutable, compiles on its first call with each shape, and works under `jax.jit`, `jax.vmap` and
    `jax.grad`. The gradient passes straight through each rounding that does not clamp. It is the
    derivative of what the model computes, so a `stop_gradient` or a custom rule in the original has
    no effect on it.

    A `QModel` is a pytree whose leaves are its parameters, under paths such as
    `["fc"]["weight"].qparams.scale`. After `jax.tree.map`, it computes with the new leaves, and
    nothing is calibrated again. A parameter that two layers share is under the first of them, and
    constants that belong to no layer are under `":others"`. A layer can have these keys:

    - `weight`, `bias`: a `QTensor` or an array. Weight-only and dynamic layers, and any other layer
      with float inputs and outputs, store the weight as `(out, in)`.
    - `input`, `output`: the `QParams` of the codes that the layer reads and returns.
    - `input_range`, `other_range`: the ends of a static range, if the layer rounds floats itself.
    - `input_shift`, `input_gain`, `input_rotation`, `gain`: as in `Layer`.

    Examples:
        >>> import numpy as np
        >>> import jqnn
        >>> rng = np.random.default_rng(0)
        >>> params = {"fc": rng.normal(size=(16, 4)).astype("float32")}
        >>> x = rng.normal(size=(8, 16)).astype("float32")
        >>> qmodel = jqnn.quantize_model(lambda p, x: x @ p["fc"], [x], "w8a8", variables=params)
        >>> qmodel(x[:3]).shape
        (3, 4)
        >>> print(qmodel.layers["fc"].weight.dtype)
        int8
        >>> qmodel.summary().integer_share
        1.0
    """

    # For layers that `with_weights` has changed, the weights that the ranges were made for.
    _calibrated: Mapping[str, Any] = MappingProxyType({})
    # Not part of the pytree, since it does not hold for other leaves.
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
        shared = with_constants(dataclasses.replace(program, graph=graph), self._constants)
        return Executables((shared, self._prepared), self._limit)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model.

        A call needs every argument that the calibration batches had, even an optional one. It may
        also spell out a `None`, `True` or `False` that the original had anyway, such as
        `train=False`.

        Codes cannot hold NaN, so the model notes where NaN or infinity was rounded and returns NaN
        in the float outputs that depend on it. Other examples in the batch are not affected.

        Args:
            *args: The original model's arguments by position, or one dict that holds all of them.
            **kwargs: Its arguments by name, whichever form the batches had.

        Returns:
            The original model's outputs, in the same structure and types.

        Raises:
            TypeError: If an argument is missing, unknown or of another kind, such as integers for
                floats.
            ValueError: If a shape differs in a size that is not open, or breaks a constraint.
        """
        signature = parts(self)[0].signature
        inputs = signature.leaves(args, kwargs)
        if (outputs := own_call(self, _whole_call, *inputs)) is None:
            # A custom derivative makes JAX pass XLA the leaves that `_prepared` has replaced, too.
            run = _differentiable if self._is_traced or checks.is_traced(inputs) else _plain
            outputs = _outputs(run, self, self._prepared, *inputs)
        return signature.results.unflatten(outputs)

    def intermediates(self, *args: Any, **kwargs: Any) -> dict[str, QTensor | Array]:
        """Run the model and return the output of each layer.

        Args:
            *args: As for a call of the model.
            **kwargs: As for a call of the model.

        Returns:
            The outputs by layer name, with channels last and after any fused activation. Each scan
            around a layer adds a leading axis. Layers inside branches and while loops are left out.
        """
        found = _on_mesh(_layer_outputs, self, self._program.signature.leaves(args, kwargs))
        return dict(zip(_with_layer_outputs(self._program.graph)[1], found, strict=True))

    @property
    def layers(self) -> Mapping[str, Layer]:
        """A mapping from each layer's name to its `Layer`, in the order in which they run."""
        return Layers(self._program.graph, self._constants, dict(self._program.gains))

    def with_weights(self, weights: Mapping[str, QTensor | Array]) -> "QModel":
        """Return a copy of the model in which some layers have other weights.

        This works under `jit` and `vmap`. Biases and activation ranges are not calibrated again, so
        the new weights must stay near the old ones, as rounded, pruned or slightly perturbed
        weights do.

        Args:
            weights: The new weights by layer name. Each has the shape and type of its
                `Layer.weight`.

        Returns:
            The new model.

        Raises:
            ValueError: If a weight is too far from the one that the ranges were calibrated with.
                For a traced weight, the new model's float outputs are NaN instead.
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
        """Return the same model with another limit on the memory that it keeps for speed.

        On a CPU, a call outside `jit` keeps a copy of the weights for each input shape, in the
        layout that XLA's kernels read. A shape whose copy does not fit the limit has its weights
        packed at every call. The limit is not part of the pytree or of a saved file. Each thread
        that calls at the same moment can add one more copy.

        For each shape, a weight of an integer layer costs 1 byte, or 2 in a dynamic convolution, or
        4 if it has 16 bits. On x86 without VNNI, a 3x3 convolution of up to 600,000 weights costs
        15 bytes more for each. A small convolution with float inputs costs 8 bytes, and a float
        layer its own size. Other layers with float inputs, large weights in blocks and layers that
        read one token keep only a few vectors.

        Args:
            limit: The most bytes to keep beside the parameters. A model starts with 96 MiB.

        Returns:
            A model that shares this one's parameters.
        """
        model = with_constants(*parts(self))
        model._calibrated, model._check = self._calibrated, self._check
        model._limit = checks.integer("limit", limit, minimum=0)
        return model

    @property
    def prepacked_nbytes(self) -> int:
        """The bytes that calls so far have kept beside the parameters. See `with_prepacking`."""
        return self._executables.nbytes if self._executables else 0

    @property
    def nbytes(self) -> int:
        """The bytes that the weights, biases and quantization parameters take in memory."""
        return sum(constant.nbytes for constant in self._constants.values())

    @property
    def packed_nbytes(self) -> int:
        """The bytes that those parameters take in a saved file, where codes are fully packed."""
        return sum(map(packed_nbytes, self._constants.values()))

    @property
    def metadata(self) -> Mapping[str, str]:
        """The read-only strings that were passed to `save`, or that an importer has added."""
        return MappingProxyType(dict(self._program.metadata))

    def summary(self) -> Summary:
        """Describe the layers, the measured accuracy, and what stayed float and why.

        Returns:
            A `Summary`, which prints as a table.
        """
        calls = self._calls(parts(self)[0].signature.example_inputs())
        graph, get = self._program.graph, self._constants.get
        held = {n.layer: {k: get(v) for k, v in own.items()} for n, own in held_by_layers(graph)}
        given = graph, self._program.signature, calls, self._constants
        return summarize(*given, self.nbytes, self.packed_nbytes, held, self._check)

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
    """The program and the constants of a model. A stack of models is refused."""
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
    if "jqnn.training" in libraries:
        hint = ". Pass what its convert(params, state) returns"
    elif "flax.nnx" in libraries:
        hint = (
            ". Quantize it first with jqnn.quantize_model. For a model of jqnn's own layers, pass "
            "jqnn.nnx.to_integer(model, x) with a typical input x"
        )
    elif "flax.linen" in libraries or (isinstance(qmodel, Mapping) and "integer" in qmodel):
        hint = ". Pass jqnn.quantize_model(module, [x], variables=variables) for a typical input x"
    is_object = any(name.startswith(("flax.", "jqnn.training")) for name in libraries)
    got = f"a {type(qmodel).__name__}" if is_object else checks.brief(qmodel)
    raise TypeError(f"qmodel must be {wanted}, got {got}{hint}")


def with_check(model: QModel, check: Check | None) -> QModel:
    """Attach what `quantize_model` measured to a model that has just been made."""
    model._check = check
    return model


def own_call(model: QModel, function: Function, *args: Any, donated: int | None = None) -> Any:
    """Run `function((model, prepared), *args)` on prepacked weights, or else return None."""
    return model._executables and model._executables.call(function, *args, donated=donated)


def flat_call(model: QModel, inputs: Sequence[Any]) -> list[Array]:
    """Call the model on the leaves of its arguments, with the program that `jit` compiles."""
    return _outputs(_plain, model, model._prepared, *inputs)


def with_metadata(model: QModel, metadata: Iterable[tuple[str, str]]) -> QModel:
    """The same model with these entries added to its metadata."""
    program, constants = parts(model)
    program = dataclasses.replace(program, metadata=(*program.metadata, *metadata))
    return with_check(with_constants(program, constants), model._check)


def with_constants(program: Program, constants: Mapping[int, Any]) -> QModel:
    """Build a model without checking its constants, which may be stacks or abstract values."""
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
    changing = [place for place, slope in enumerate(slopes) if not isinstance(slope, SymbolicZero)]

    def run(*moved: Array) -> list[Array]:
        given = dict(enumerate(leaves)) | dict(zip(changing, moved, strict=True))
        model, prepared, *inputs = jax.tree.unflatten(structure, given.values())
        program, prepared = model._program, lax.stop_gradient(prepared)
        sizes = program.signature.sizes([x.shape for x in inputs])
        runner = straight_through.StraightThrough(materialized(model._constants), sizes, prepared)
        return runner.run(program.graph, *inputs)

    return jax.jvp(run, [leaves[at] for at in changing], [slopes[at] for at in changing])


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
