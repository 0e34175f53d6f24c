"""The names and parameters of an imported model's inputs and outputs, kept as its metadata."""

from collections.abc import Iterable, Mapping

import msgspec

from jqnn.core.qparams import QParams, is_uniform
from jqnn.model.qmodel import QModel


class Port(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    scale: float | None = None  # of a tensor that the model takes or gives as codes
    zero_point: int | None = None
    key: str | None = None  # its name in a TFLite signature

    @classmethod
    def of(cls, name: str, qparams: QParams | None = None, key: str | None = None) -> "Port":
        if qparams is None or not is_uniform(qparams):
            return cls(name, key=key)
        return cls(name, qparams.scale.item(), int(qparams.zero_point.item()), key)


def described(inputs: Iterable[Port], outputs: Iterable[Port]) -> dict[str, str]:
    sides = {"inputs": list(inputs), "outputs": list(outputs)}
    return {side: msgspec.json.encode(ports).decode() for side, ports in sides.items()}


def ports(qmodel: QModel, side: str) -> list[Port]:
    """The "inputs" or the "outputs". A model that was not imported has none."""
    return ports_in(qmodel.metadata, side)


def ports_in(metadata: Mapping[str, str], side: str) -> list[Port]:
    try:
        return msgspec.json.decode(metadata.get(side, "[]"), type=list[Port])
    except msgspec.DecodeError:  # the user's own text under that key
        return []
