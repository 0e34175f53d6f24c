"""The configs that timm writes: the name of an architecture, and changes to its arguments."""

import re
from typing import Any, Literal

from jqnn.data.pictures import Preprocessing
from jqnn.zoo.mobilenet import MobileNet
from jqnn.zoo.reading.config import Config, Count, Positive, Size
from jqnn.zoo.reading.weights import Blueprint
from jqnn.zoo.resnet import ResNet

# A ResNet's number gives the blocks of its stages, and whether they are bottlenecks.
_DEPTHS = {
    "10": ((1, 1, 1, 1), False),
    "14": ((1, 1, 1, 1), True),
    "18": ((2, 2, 2, 2), False),
    "26": ((2, 2, 2, 2), True),
    "34": ((3, 4, 6, 3), False),
    "50": ((3, 4, 6, 3), True),
    "101": ((3, 4, 23, 3), True),
    "152": ((3, 8, 36, 3), True),
    "200": ((3, 24, 36, 3), True),
}
_RESNET = re.compile(
    rf"(?:(?P<wide>wide_)?resnet|(?P<next>resnext))(?P<depth>{'|'.join(_DEPTHS)})(?P<letter>[cdst]?)"
    r"(?(wide)_2)(?(next)_(?P<groups>\d+)x(?P<each>\d+)d)"
)
_MOBILENET = re.compile(
    r"mobilenetv2_(?P<v2>\d{3}|1[12]0d)"
    r"|(?P<tf>tf_)?mobilenetv3_(?P<size>small|large)(?P<minimal>_minimal)?_(?P<v3>\d{3})"
)
_FOR_TRAINING = ("drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last", "bn_momentum")


def blueprint(config: Config) -> Blueprint:
    name, arguments = config.get("architecture", str), config.section("model_args")
    # Early configs have no section for the pictures.
    pictures = config.section("pretrained_cfg") if "pretrained_cfg" in config.values else config
    model: Any
    if match := _RESNET.fullmatch(name):
        model, options = ResNet, _resnet(match, arguments)
    elif match := _MOBILENET.fullmatch(name):
        model, options = MobileNet, _mobilenet(match, arguments)
    else:
        config.refuse(
            "architecture",
            "but of timm's models the zoo has only those such as resnet50, resnet50d, "
            "wide_resnet50_2, resnext50_32x4d, mobilenetv2_100 and mobilenetv3_small_100",
        )
    config.require(global_pool="avg")
    arguments.require(global_pool="avg", output_stride=32)
    pictures.require(label_offset=0)
    classes = config.get("num_classes", Count, pictures.get("num_classes", Count, 1000))
    channels, height, width = pictures.get("input_size", tuple[Size, Size, Size], (3, 224, 224))
    channels = arguments.get("in_chans", Size, channels)
    options |= {
        "num_classes": arguments.get("num_classes", Count, classes),
        "channels": channels,
        "preprocessing": _pictures(pictures, channels, height, width),
    }
    arguments.require_no_others(*_FOR_TRAINING)
    return Blueprint(lambda dtype, rngs: model(**options, rngs=rngs), r"\.num_batches_tracked$")


def _resnet(name: re.Match[str], arguments: Config) -> dict[str, Any]:
    (depths, bottleneck), letter = _DEPTHS[name["depth"]], name["letter"]
    usual = {"": "", "t": "deep_tiered"}.get(letter, "deep")
    kind = arguments.get("stem_type", Literal["", "deep", "deep_tiered"], usual)
    stem = arguments.get("stem_width", Size, 64 if letter in ("", "s") else 32)
    first = 3 * (stem // 4) if kind == "deep_tiered" else stem
    each = arguments.get("base_width", Size, int(name["each"] or (128 if name["wide"] else 64)))
    return {
        "depths": arguments.get("layers", tuple[Size, Size, Size, Size], depths),
        "bottleneck": bottleneck,
        "width": arguments.get("channels", tuple[Size, Size, Size, Size], 64),
        "stem": (first, stem, 2 * stem) if kind else (64,),
        "groups": arguments.get("cardinality", Size, int(name["groups"] or 1)),
        "group_share": each / 64,
        "pools_shortcuts": arguments.get("avg_down", bool, letter in ("d", "t")),
    }


def _mobilenet(name: re.Match[str], arguments: Config) -> dict[str, Any]:
    width = name["v2"] or name["v3"]
    padding = arguments.get("pad_type", Literal["", "same"], "same" if name["tf"] else "")
    return {
        "version": "v2" if name["v2"] else f"v3-{name['size']}",
        "width": int(width[:3]) / 100,
        "depth": {"110d": 1.2, "120d": 1.4}.get(width, 1.0),
        "minimal": bool(name["minimal"]),
        "same_padding": padding == "same",
        "epsilon": arguments.get("bn_eps", Positive, 1e-3 if name["tf"] else 1e-5),
    }


def _pictures(config: Config, channels: int, height: int, width: int) -> Preprocessing | None:
    mean = config.get("mean", tuple[float, ...], (0.485, 0.456, 0.406))
    std = config.get("std", tuple[float, ...], (0.229, 0.224, 0.225))
    if channels not in (1, 3) or len(mean) != channels:
        return None
    fraction = config.get("crop_pct", Positive, 0.875)
    crop = (config.get("crop_mode", str, None), fraction) != ("squash", 1)
    if crop:
        config.require(crop_mode="center")
    size = height if height == width else (height, width)
    interpolation = config.get("interpolation", str, "bicubic")
    return Preprocessing(size, fraction, mean, std, interpolation, crop=crop)
