"""Folding the gains and shifts of layers' inputs into the norm or layer that comes before."""

from collections.abc import Iterator

import numpy as np

from jqnn.interop.language.weights import HEAD, ModelWeights, Part

_HINT = "Use rescale: foldable, or none"
# Within a block: a step, and all the layers that read its result. The gate only multiplies that.
_READERS: dict[str, dict[str, tuple[str, ...]]] = {
    "gpt2": {"ln_1": ("attn/c_attn",), "ln_2": ("mlp/c_fc",)},
    "llama": {
        "input_layernorm": ("self_attn/q_proj", "self_attn/k_proj", "self_attn/v_proj"),
        "post_attention_layernorm": ("mlp/gate_proj", "mlp/up_proj"),
        "mlp/up_proj": ("mlp/down_proj",),
    },
}


def fold_rescaling(weights: ModelWeights) -> None:
    """Afterwards no layer changes its input. Every code stays as it is."""
    for source, readers in _sources(weights):
        gain, shift = readers[0].input_gain, readers[0].input_shift
        for reader in readers:
            pairs = (reader.input_gain, gain), (reader.input_shift, shift)
            if not all(np.array_equal(*pair) for pair in pairs):  # type: ignore[arg-type]
                reader.refuse(
                    f"rescales its input otherwise than {readers[0].name!r}, so that cannot be "
                    f"folded into {source.name!r}, which both read. {_HINT}"
                )
            if shift is not None and weights.architecture.family == "llama":
                reader.refuse(f"shifts its input, and {source.name!r} cannot do that. {_HINT}")
            reader.input_gain = reader.input_shift = None
        if shift is not None:
            source.bias = source.bias - shift
        if gain is not None:
            source.divide_outputs(gain)
    for part in weights.parts.values():
        if part.input_gain is not None or part.input_shift is not None:
            part.refuse(f"rescales its input, and no step before it can take that over. {_HINT}")


def _sources(weights: ModelWeights) -> Iterator[tuple[Part, list[Part]]]:
    parts, family = weights.parts, weights.architecture.family
    for index in range(weights.architecture.depth):
        block = f"{'h' if family == 'gpt2' else 'layers'}/{index}"
        for source, readers in _READERS[family].items():
            yield parts[f"{block}/{source}"], [parts[f"{block}/{name}"] for name in readers]
    if HEAD in parts:
        yield parts["ln_f" if family == "gpt2" else "norm"], [parts[HEAD]]
