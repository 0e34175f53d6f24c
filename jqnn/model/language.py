"""The metadata from which exporters rebuild a zoo language model for other runtimes."""

import zlib
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from jqnn import _limits as limits
from jqnn._util import digest, first_line
from jqnn.core import checks
from jqnn.core.qtensor import QTensor
from jqnn.data.text import Tokenizer
from jqnn.model.entries import EntryPoints
from jqnn.model.parameters import OTHERS
from jqnn.model.qmodel import QModel, parts

SCORE, STEP = "score", "step"
KEY = "language_model"  # in the metadata
_Size = Annotated[int, msgspec.Meta(ge=1)]


class Architecture(msgspec.Struct, frozen=True, kw_only=True):
    """The arguments that a `zoo.GPT2` or `zoo.Llama` was made with."""

    family: Literal["gpt2", "llama"]
    vocabulary: _Size
    context: _Size
    width: _Size
    hidden: _Size
    depth: _Size
    heads: _Size
    key_heads: _Size
    head_size: _Size
    activation: str
    epsilon: float
    dtype: str
    scales: tuple[float | None, ...] = ()
    windows: tuple[int | None, ...] = ()
    rope_base: float = 1.0
    rope_stretch: tuple[float, ...] = ()
    rope_gain: float = 1.0
    # The settings of transformers that give the last two, if any do.
    rope_scaling: tuple[tuple[str, str | int | float], ...] = ()

    def __post_init__(self) -> None:
        name, own = ("scales", self.scales) if self.family == "gpt2" else ("windows", self.windows)
        if len(own) != self.depth:
            raise ValueError(f"depth={self.depth} needs as many {name}, got {len(own)}")
        if self.family == "llama" and 2 * len(self.rope_stretch) != self.head_size:
            raise ValueError(f"rope_stretch must have one number for each pair of {self.head_size}")


class Description(msgspec.Struct):
    """A language model's metadata. It holds no parameter, so it outlasts changes to them."""

    architecture: Architecture
    # For each parameter that no layer holds: its name among the other constants, the one value
    # that fills it, or None if the graph has it only in another form.
    places: dict[str, str | float | None]
    definition: bytes | None = None  # of the tokenizer, compressed
    settings: dict[str, str | int | bool | None] = {}  # the tokenizer's other arguments

    def tokenizer(self) -> Tokenizer | None:
        if self.definition is None:
            return None
        settings: dict[str, Any] = self.settings
        try:
            text = zlib.decompressobj().decompress(self.definition, limits.TOKENIZER_BYTES.most + 1)
            limits.TOKENIZER_BYTES.require("it", len(text))
            return Tokenizer(text.decode(), **settings)
        except (zlib.error, TypeError, ValueError) as error:
            raise ValueError(f"the model's tokenizer is damaged: {first_line(error)}") from error


def description_of(entries: EntryPoints | QModel) -> Description | None:
    """Read the description that `metadata_of` has put into a model's metadata, if any."""
    if KEY not in entries.metadata:
        return None
    try:
        return msgspec.json.decode(entries.metadata[KEY], type=Description)
    except msgspec.DecodeError as error:
        raise ValueError(f"the model's metadata {KEY!r} is damaged: {error}") from error


def metadata_of(model: Any, score: QModel | None = None) -> tuple[tuple[str, str], ...]:
    """The description of one of the zoo's language models, or nothing for any other model.

    With the model's quantized `score`, it also says where exporters find the other parameters.
    """
    if not isinstance(getattr(model, "architecture", None), Architecture):
        return ()
    description = Description(model.architecture, {} if score is None else _places(score, model))
    if model.tokenizer is not None:
        public = {key: x for key, x in vars(model.tokenizer).items() if not key.startswith("_")}
        description.definition = zlib.compress(public.pop("definition").encode())
        description.settings = public
    return ((KEY, msgspec.json.encode(description, enc_hook=np.generic.item).decode()),)


def parameters_of(model: Any) -> dict[str, Any]:
    """The arrays and `QTensor`s of an NNX module, by names such as "h/0/ln_1/scale"."""
    from flax import nnx

    state = nnx.to_flat_state(nnx.state(model))
    return {"/".join(map(str, path)): variable.get_value() for path, variable in state}


def other_constants(qmodel: QModel) -> dict[str, Any]:
    program, constants = parts(qmodel)
    paths = program.paths.items()
    return {name: constants[value] for value, (layer, name) in paths if layer == OTHERS}


def _places(qmodel: QModel, model: Any) -> dict[str, str | float | None]:
    """Find the parameters outside layers by their values, since tracing keeps no names."""

    def flat(x: Any) -> np.ndarray:
        return np.asarray(x, np.float32).ravel()

    others = other_constants(qmodel).items()
    floats = (pair for pair in others if not isinstance(pair[1], QTensor))
    known = {digest(flat(x)): name for name, x in floats if checks.is_float(x) and x.size > 1}

    def place(x: Any) -> str | float | None:
        if isinstance(x, QTensor):
            return None
        values = flat(x)
        return known.get(digest(values), float(values[0]) if np.ptp(values) == 0 else None)

    layers = qmodel.layers
    return {
        name: place(x)
        for name, x in parameters_of(model).items()
        if name not in layers and name.rpartition("/")[0] not in layers
    }
