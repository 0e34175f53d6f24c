"""Checkpoints whose `config.json` has a `quantization_config`."""

from jqnn._util import warn
from jqnn.zoo.reading.config import Config
from jqnn.zoo.reading.files import Files
from jqnn.zoo.reading.quantized.compressed import CompressedTensors
from jqnn.zoo.reading.quantized.fp8 import FP8
from jqnn.zoo.reading.quantized.gptq import AWQ, GPTQ
from jqnn.zoo.reading.quantized.layers import LayerTensors, QuantMethod
from jqnn.zoo.reading.weights import LazyTensor, WeightReader, plain_entries, stored_tensors

_METHODS: dict[str, type[QuantMethod]] = {
    "gptq": GPTQ,
    "awq": AWQ,
    "compressed-tensors": CompressedTensors,
    "fp8": FP8,
}
_EARLY_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}
# Scales of attention's operands and of results. The zoo's models do not round those.
_UNROUNDED = tuple(
    f"{what}_{part}"
    for what in ("q", "k", "v", "kv", "prob", "output")
    for part in ("scale", "zero_point", "global_scale")
)


def _in_own_file(files: Files) -> Config | None:
    """The settings where AutoGPTQ and AutoAWQ first saved them in a folder."""
    for file, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if files.folder is not None and files.find(file):
            own = files.config(file)
            values = {_EARLY_KEYS.get(key, key): value for key, value in own.values.items()}
            return Config(own.where, {"quant_method": method, **values})
    return None


def weights(config: Config, files: Files) -> WeightReader:
    """A model's safetensors, with the tensors of each quantized layer joined into its weight."""
    key = "compression_config" if config.values.get("compression_config") else "quantization_config"
    section = _in_own_file(files) if config.values.get(key) is None else config.section(key)
    if section is None:
        return WeightReader(files.name, lambda: plain_entries(stored_tensors(files)))
    if section.values.get("quant_method") is None:
        config.refuse(key, "which names no quant_method")
    method = _METHODS[section.choice("quant_method", _METHODS)](section)

    def index() -> dict[str, LazyTensor]:
        tensors, joined = stored_tensors(files), {}
        unapplied = list(method.unapplied)
        if scales := [name for name in tensors if name.rpartition(".")[2] in _UNROUNDED]:
            unapplied.append(f"the scales such as {scales[0]}")
        tensors = {name: tensor for name, tensor in tensors.items() if name not in scales}
        owners = (name.rpartition(".") for name in tensors)
        for name in dict.fromkeys(
            owner for owner, _, part in owners if part in method.identifying_parts
        ):
            try:
                joined[f"{name}.weight"] = method.entry(LayerTensors(name, tensors))
            except (ValueError, TypeError) as error:
                raise ValueError(f"cannot read {name} of {files.name!r}: {error}") from error
        if not joined and not unapplied:
            config.refuse(key, "but its weights hold no quantized layer")
        if twice := joined.keys() & tensors.keys():
            raise ValueError(f"the weights of {files.name!r} hold {min(twice)} twice")
        if unapplied:
            warn(
                f"{files.name!r} quantizes values that jqnn leaves float, so its results differ a "
                f"little from those of a runtime that follows {' and '.join(unapplied)}"
            )
        return plain_entries(tensors) | joined

    return WeightReader(files.name, index, is_compact=True)
