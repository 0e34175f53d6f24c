"""FP8 checkpoints, with a scale for each tensor, each row or each 2-D block."""

from jqnn.core.formats import FLOAT8
from jqnn.core.packed import PackedQTensor
from jqnn.zoo.reading.config import Config, Size
from jqnn.zoo.reading.quantized.layers import SCALES, LayerTensors, QuantMethod, by_row, real_scales
from jqnn.zoo.reading.weights import LazyTensor
from jqnn.zoo.rounding import InputRounding, Scheme


class FP8(QuantMethod):
    identifying_parts = ("weight_scale", "weight_scale_inv")  # both multiply the codes

    def __init__(self, config: Config) -> None:
        self._block = config.get("weight_block_size", tuple[Size, Size], None)
        self._inputs = config.choice("activation_scheme", ("dynamic", "static"), "dynamic")
        self._is_rounded = config.get("scale_fmt", str, "float") == "float"
        if not self._is_rounded:
            self.unapplied = (f"activation_scheme with scale_fmt={config.values['scale_fmt']!r}",)

    def entry(self, layer: LayerTensors) -> LazyTensor:
        codes = layer.take("weight", *FLOAT8, rank=2)
        scales = layer.take(
            next(filter(layer.__contains__, self.identifying_parts)), *SCALES, "uint8"
        )
        size = self._block[1] if self._block else codes.shape[1]

        def read() -> PackedQTensor:
            scale = by_row(real_scales(scales.whole()), codes.shape, self._block)
            return PackedQTensor.of(codes.whole(), codes.dtype.name, 8, size, scale=scale)

        if self._inputs == "static":
            part = "activation_scale" if "activation_scale" in layer else "input_scale"
            rounding = InputRounding(Scheme("float8_e4m3fn", 8, "static"), layer.scale(part))
        else:
            rounding = InputRounding(Scheme("float8_e4m3fn", 8, size if self._block else "token"))
        return LazyTensor(read, rounding if self._is_rounded else None)
