"""`prepare_qat`: quantization-aware training of any model."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn._util import PathLike, PyTree, Shapes
from jqnn.core import checks
from jqnn.core.qparams import QParams
from jqnn.model.qmodel import QModel, with_metadata
from jqnn.ops.products.backward.gradients import checked_backward
from jqnn.spec.recipe import Recipe, as_recipe
from jqnn.spec.specs import Spec
from jqnn.training.distillation import distillation_loss
from jqnn.training.fake import FakeModel, FakeQuantizer
from jqnn.training.modes import Modes, modes
from jqnn.training.prepared import Prepared, copied, require_finite, require_like
from jqnn.training.ranges import with_ranges
from jqnn.training.simulation import InitialFit, initial_fit
from jqnn.training.tracing.locations import TracedCall
from jqnn.training.tracing.quantizers import Quantizers, quantizer_names
from jqnn.training.tracing.runner import Simulator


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
    backward: str | None = None,
) -> "QAT":
    """Prepare a model for quantization-aware training (QAT). `model` itself does not change.

    Before the first step, `QAT.convert` returns the model that `quantize_model` makes of the same
    arguments, except that no rotation is folded into the weights. What calibration has fitted, such
    as GPTQ's corrections, stays fixed while the weights train. Layers that `quantize_model` leaves
    float train in float.

    The model's mode is set through the flags `train`, `training`, `is_training`, `deterministic`,
    `use_running_average` and `inference`, which are found by name, and as follows:

    - Flax NNX: `train()` or `eval()` is called on a copy. Dropout uses the model's own `Rngs`, or
      an argument `rngs`.
    - Flax Linen: a flag may be an argument or a field. For a method other than `__call__`, pass
      `functools.partial(module.apply, method="encode")`.
    - Equinox: `inference_mode` is applied, and an argument `key` gets a random key. Since
      `eqx.filter_vmap` passes no key, give a model with dropout as `variables`, to a function
      `(model, x, key)` that maps it over the examples and their keys.
    - A function `apply(params, x)`: an argument `key`, `rng`, `*_key` or `*_rng` gets a random key.

    Args:
        model: A Flax, Equinox or Keras model, a function of `variables`, or a float `QModel`.
        batches: Typical inputs to calibrate on, as for `quantize_model`.
        recipe: A preset's name, the path of a YAML file, a dict or a `Recipe`. It cannot ask for
            `equalize`. To resume training that began with "auto", pass the `summary().recipe` of
            its `quantize_model`, since other batches may lead to other repairs.
        variables: The weights of a Linen module, or the first argument of a function.
        flags: For any other argument or attribute that sets the mode, its value in evaluation and
            in training, as in `{"phase": ("test", "fit")}`.
        seed: The seed for dropout, unless the model holds its own random numbers.
        inputs: A function that picks the model's arguments from each batch, such as to drop labels.
        shapes: The symbolic shape of each argument, as in `quantize_model`.
        constraints: Bounds on the sizes that `shapes` names, such as `"t <= 1024"`.
        backward: "int8" or "fp8" computes the gradients of the quantized layers in that format,
            with stochastic rounding. By default they are float.

    Returns:
        The initial parameters and state, with methods to run and convert them.

    Examples:
        >>> import jax, jqnn
        >>> from flax import nnx
        >>> x = jax.random.normal(jax.random.key(0), (16, 8))
        >>> model = nnx.Linear(8, 2, rngs=nnx.Rngs(0))
        >>> qat = jqnn.prepare_qat(model, [x], {"default": {"weights": {"bits": 4}}})
        >>> def loss(params, state):
        ...     y, state = qat.apply(params, state, x, train=True)
        ...     return (y**2).mean(), state
        >>> grads, state = jax.jit(jax.grad(loss, has_aux=True))(qat.params, qat.state)
        >>> params = jax.tree.map(lambda p, g: p - 0.1 * g, qat.params, grads)
        >>> qat.convert(params, state).summary().integer_share
        1.0
    """
    recipe, seed = as_recipe(recipe), checks.integer("seed", seed)
    backward, found = checked_backward(backward), modes(model, variables, flags)
    initial = initial_fit(found, "weights", recipe, batches, inputs, shapes, constraints)
    return QAT(found, initial, seed, backward)


class QAT(Prepared):
    """A model that `prepare_qat` has made ready for quantization-aware training.

    Its methods are pure functions of `params` and `state`, so the object itself never changes.

    Training rounds every tensor that the converted model rounds. Weights are rounded as they will
    be once BatchNorm is folded in, and activations before any dropout. Each range is a statistic
    times a learned factor, unless the recipe has `learn: false`. The statistic is the moving
    average of the extremes for a static activation, and the present extremes for a weight.

    Attributes:
        params: The initial values of what is trained. `"model"` holds the model's parameters, and
            `"clips"` the logarithm of each range's factor. Those start at 0, where the range is
            that of the recipe's observer, so weight decay does them no harm.
        state: The initial state. `"model"` holds the model's own, such as BatchNorm's statistics,
            `"ranges"` the moving averages, and `"key"` the random key. `"shares"` and `"fitted"`
            hold what calibration has found, which with GPTQ takes two bytes for each weight.
    """

    _name = "qat"

    def __init__(self, model: Modes, initial: InitialFit, seed: int, backward: str | None) -> None:
        self._plan = plan = initial.calibration.plan
        super().__init__(model, initial, plan.sites)
        self._fake = FakeModel(initial, self._simulation.locations, backward)
        original, trained = self._simulation.original(plan), len(jax.tree.leaves(model.params))
        self._quantizers = Quantizers(plan, original, trained)
        leaves = [original.names.values.constants[leaf] for leaf in original.leaves]
        self._teacher = jax.tree.unflatten(jax.tree.structure((model.params, model.state)), leaves)
        self.params = {
            "model": copied(model.params),
            "clips": self._fake.clips | self._ranges.clips,
        }
        self.state = {
            "model": copied(model.state),
            **self._ranges.state,
            "fitted": self._fake.fitted,
            "key": jax.random.key_data(jax.random.key(seed)),
        }

    def distill(
        self,
        params: PyTree,
        state: PyTree,
        *args: Any,
        train: bool = True,
        teacher: PyTree = None,
        kind: str = "auto",
        temperature: float | Array | None = None,
        where: Array | None = None,
        **kwargs: Any,
    ) -> tuple[Array, Any]:
        """Compute a loss that draws the outputs towards those of the float model.

        It needs no labels, and fits `jax.grad(qat.distill, has_aux=True)`.

        Args:
            params: The trainable parameters, with the structure of `self.params`.
            state: The state, with the structure of `self.state`.
            *args: The model's inputs.
            train: Whether the quantized model is in training mode, as in `apply`.
            teacher: The float model's parameters, like `self.params`. The default is the original
                ones, which `jit` compiles in as constants, so pass those of a large model.
            kind: "kl" is the Kullback-Leibler divergence of logits along the last axis, and suits a
                classifier. "mse" is the squared error relative to the size of each output. "auto"
                is "kl" for the logits of a language model, and otherwise "mse".
            temperature: Softens the logits. Giving one implies "kl".
            where: A mask of the examples or tokens that count, for the outputs' leading axes.
            **kwargs: The model's inputs by name.

        Returns:
            The loss and the new state.
        """
        outputs, state = self.apply(params, state, *args, train=train, **kwargs)
        held = self._teacher
        if teacher is not None:
            require_like("teacher", teacher, self.params, "qat.params")
            held = teacher["model"], held[1]
        signature, sites = self._simulation.signature, self._plan.all_sites.layers
        given = signature.arguments.unflatten(signature.leaves(args, kwargs))
        targets, _ = self._model.call(
            *jax.tree.map(jnp.asarray, held), jax.random.key(0), False, *given
        )
        heads = (site for site in sites.values() if site.uses.keys() & self._plan.roles.heads)
        sizes = {site.weight.shape[-1] for site in heads}
        return distillation_loss(outputs, targets, sizes, kind, temperature, where), state

    def convert(self, params: PyTree, state: PyTree) -> QModel:
        """Convert trained parameters to a quantized model.

        Args:
            params: The trained parameters.
            state: The state after the last step.

        Returns:
            A `QModel` that computes what `apply` simulates in evaluation mode.

        Raises:
            ValueError: If `params` or `state` holds NaN or infinity.
        """
        self._check(params, state)
        require_finite(params, state)
        plan = self._plan_for(params["model"], state["model"], "weights")
        ends = self._ranges.ends(params["clips"], state)
        names, qparams = quantizer_names(plan), self._ranges.qparams(ends)

        def qparams_for(value: int, spec: Spec) -> QParams:
            own = qparams[names[value, spec]]
            zero_point = np.asarray(own.zero_point).round().astype(int)
            return QParams(own.scale, zero_point, own.dtype, bits=own.bits, narrow=own.narrow)

        fitted = self._fake.converted(plan, params["clips"], state["fitted"])
        qmodel = plan.lowered(functools.cache(qparams_for), with_ranges(fitted, plan, ends))
        return with_metadata(qmodel, self._model.metadata)

    def _trace(
        self, params: PyTree, state: PyTree, key: Array, data: list[Any], train: bool
    ) -> tuple[TracedCall, list[Any], Simulator]:
        held, clips = (params["model"], state["model"]), params["clips"]
        call = self._quantizers.insert(self._simulation.trace(held, key, data, train))
        leaves, ends = jax.tree.leaves(held), self._ranges.ends(clips, state)
        qparams = self._ranges.qparams(ends)
        simulator = FakeQuantizer(self._fake, leaves, clips, state["fitted"], ends, qparams)
        return self._simulation.with_layers(call), leaves, simulator
