"""The zoo's language models as Qwix quantizes them. Needs `pip install qwix`.

Its rules cover the linear layers, and leave attention's own products in float, as jqnn does.
They do not reach a tied embedding table, which therefore stays float, head included. The row
"qwix-w8a8-head" makes that table int8 too, with Qwix's functions on arrays.
"""

import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint
import qwix
from flax import nnx


class _Table(nnx.Module):
    def __init__(self, table: jax.Array) -> None:
        self.codes = nnx.data(qwix.quantize(table, jnp.int8, channelwise_axes=[0]))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.codes.qvalue[tokens] * self.codes.scale[tokens]


def _with_int8_table(model: Any) -> Any:
    name = "wte" if hasattr(model, "wte") else "embed_tokens"

    class Tied(type(model)):
        def _table(self) -> jax.Array:
            return getattr(self, name).codes.scale  # only its length and type are read

        def _logits(self, x: jax.Array, is_valid: jax.Array) -> jax.Array:
            rows = x.reshape(-1, x.shape[-1])
            rows = qwix.quantize(rows, jnp.int8, channelwise_axes=[0], calibration_method="minmax")
            logits = qwix.einsum("td,vd->tv", rows, getattr(self, name).codes)
            return logits.reshape(*x.shape[:-1], -1)

    copy = nnx.clone(model)
    setattr(copy, name, _Table(model._table()))
    copy.__class__ = Tied
    return copy


def quantized(model: Any, row: str, method: str) -> Any:
    """A model whose `method`, "__call__" or "step", is quantized."""
    layers = r".*(c_attn|c_fc|_proj)"
    if row == "qwix-w4":
        # Groups must divide the depth. Asymmetric ranges are the more accurate at 4 bits.
        group = math.gcd(128, model._table().shape[1])
        settings = {
            "weight_qtype": "int4",
            "tile_size": group,
            "weight_calibration_method": "minmax",
        }
    else:
        settings = {"weight_qtype": "int8", "act_qtype": "int8", "act_calibration_method": "minmax"}
    provider = qwix.PtqProvider([qwix.QuantizationRule(module_path=layers, **settings)])
    tokens = np.zeros((1, 1), np.int32)
    inputs = (tokens, model.cache(1, 1)) if method == "step" else (tokens,)
    model = _with_int8_table(model) if row.endswith("-head") else model
    return qwix.quantize_model(model, provider, *inputs, methods=[method])


def file_bytes(model: Any, folder: Path) -> int:
    """The size of its Orbax checkpoint, which is compressed."""
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, jax.tree.leaves(model))
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
